"""Single `wgmma` instructions, which the program fences, commits and awaits itself."""

from __future__ import annotations

from typing import Any

from tilewright.ir.arithmetic import ZERO
from tilewright.ir.dtypes import UINT16, DType
from tilewright.ir.expr import Expr
from tilewright.language.builder import error
from tilewright.language.hardware.matrix_descriptors import MatrixDescriptor, descriptor_of
from tilewright.language.hardware.mma import by_warps, operand_types, registers_at, to_selector
from tilewright.language.keywords import to_flag
from tilewright.language.values.scalars import Integer, Operand, to_condition, to_index
from tilewright.nvidia.tensor_core import K_BYTES, Wgmma, wgmma_widths

Source = tuple[Any, Expr]
"""A descriptor and the chunks past its start, or registers and the elements past theirs."""


def emit_wgmma(
    types: list[DType],
    n: int,
    operands: tuple[Source, Source, Source],
    accumulate: Expr,
    flips: tuple[bool, bool],
    metadata: Source | None = None,
    **options: Any,
) -> None:
    """`flips` says of A and B whether K is their rows."""
    builder, ((left, a_offset), (right, b_offset), sums) = by_warps("a wgmma"), operands
    if any(flips) and types[0].bits != 16:
        raise error(f"wgmma reads {types[0]} only with K last", "store A as M x K, and B as N x K")
    if isinstance(left, MatrixDescriptor):
        a, a_bits, a_shift = left._operand(builder, types[0], a_offset)
    else:
        a, a_bits, a_shift = registers_at(left, a_offset, 16, types[0]), 0, ZERO
    b, b_bits, b_shift = descriptor_of(right)._operand(builder, types[1], b_offset)
    c = registers_at(*sums, n // 2 * types[2].bytes, types[2])
    options |= {"metadata": metadata and registers_at(*metadata, 4, UINT16), "shifts": (a_shift, b_shift)}
    builder.emit(Wgmma(c, a, b, n, accumulate, a_bits, b_bits, *flips, **options, at=builder.at))


def _single(
    shape: str,
    k_major: tuple[Any, Any],
    names: tuple[Any, Any, Any],
    operands: tuple[tuple[Any, Integer], ...],
    scales: tuple[Operand, Any, Any],
    sparse: tuple[Any, Integer, int] | None = None,
) -> None:
    types, spread = operand_types(*names), 2 if sparse else 1
    depth, widths = K_BYTES * spread // types[0].bytes, wgmma_widths(types[0])
    if (n := {f"m64n{n}k{depth}": n for n in widths}.get(shape)) is None:
        raise error(
            f"the shape for {types[0]} must be m64nNk{depth} with N of {str(widths[:5])[1:-1]} ... 256, not {shape!r}"
        )
    negated = to_flag(scales[1], "scale_in_a") != to_flag(scales[2], "scale_in_b")
    if negated and not types[0].is_float:
        raise error(f"wgmma cannot negate {types[0]}", "pass True for scale_in_a and scale_in_b")
    selector = to_selector(sparse[2], shape, types[0]) if sparse else 0
    a, b, c = ((pointer, to_index(offset, "an offset")) for pointer, offset in operands)
    flips = not to_flag(k_major[0], "a_is_k_major"), not to_flag(k_major[1], "b_is_k_major")
    metadata = sparse and (sparse[0], to_index(sparse[1], "an offset"))
    emit_wgmma(types, n, (a, b, c), to_condition(scales[0]), flips, metadata, selector=selector, negated=negated)


def ptx_wgmma_ss(
    dtype: Any,
    wgmma_prefix: str,
    a_is_k_major: bool,
    b_is_k_major: bool,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_desc: MatrixDescriptor,
    A_offset: Integer,
    B_desc: MatrixDescriptor,
    B_offset: Integer,
    C_data: Any,
    C_offset: Integer,
    scale_out: Operand,
    scale_in_a: bool,
    scale_in_b: bool,
) -> None:
    """Starts one `wgmma` on two shared operands. A descriptor's offset counts 16 bytes.

    The product is added where `scale_out` holds, and else replaces C. A false `scale_in` negates its operand.
    """
    names = a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv
    operands = (descriptor_of(A_desc), A_offset), (B_desc, B_offset), (C_data, C_offset)
    _single(wgmma_prefix, (a_is_k_major, b_is_k_major), names, operands, (scale_out, scale_in_a, scale_in_b))


def ptx_wgmma_rs(
    dtype: Any,
    wgmma_prefix: str,
    b_is_k_major: bool,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_buf: Any,
    A_offset: Integer,
    B_desc: MatrixDescriptor,
    B_offset: Integer,
    C_data: Any,
    C_offset: Integer,
    scale_out: Operand,
    scale_in_a: bool,
    scale_in_b: bool,
) -> None:
    """`T.ptx_wgmma_ss` with A in four registers of each thread."""
    names = a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv
    operands = (A_buf, A_offset), (B_desc, B_offset), (C_data, C_offset)
    _single(wgmma_prefix, (True, b_is_k_major), names, operands, (scale_out, scale_in_a, scale_in_b))


def ptx_wgmma_sp_ss(
    dtype: Any,
    wgmma_prefix: str,
    a_is_k_major: bool,
    b_is_k_major: bool,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_desc: MatrixDescriptor,
    A_offset: Integer,
    E_data: Any,
    E_offset: Integer,
    sparse_selector: int,
    B_desc: MatrixDescriptor,
    B_offset: Integer,
    C_data: Any,
    C_offset: Integer,
    scale_out: Operand,
    scale_in_a: bool,
    scale_in_b: bool,
) -> None:
    """`T.ptx_wgmma_ss` with a 2:4 sparse A. One register of `E_data` says where its elements belong."""
    names, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    operands = (descriptor_of(A_desc), A_offset), (B_desc, B_offset), (C_data, C_offset)
    _single(wgmma_prefix, (a_is_k_major, b_is_k_major), names, operands, scales, (E_data, E_offset, sparse_selector))


def ptx_wgmma_sp_rs(
    dtype: Any,
    wgmma_prefix: str,
    b_is_k_major: bool,
    a_dtype_abbrv: Any,
    b_dtype_abbrv: Any,
    accum_dtype_abbrv: Any,
    A_buf: Any,
    A_offset: Integer,
    E_buf: Any,
    E_offset: Integer,
    sparse_selector: int,
    B_desc: MatrixDescriptor,
    B_offset: Integer,
    C_data: Any,
    C_offset: Integer,
    scale_out: Operand,
    scale_in_a: bool,
    scale_in_b: bool,
) -> None:
    """`T.ptx_wgmma_sp_ss` with A in four registers of each thread."""
    names, scales = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_out, scale_in_a, scale_in_b)
    operands = (A_buf, A_offset), (B_desc, B_offset), (C_data, C_offset)
    _single(wgmma_prefix, (True, b_is_k_major), names, operands, scales, (E_buf, E_offset, sparse_selector))
