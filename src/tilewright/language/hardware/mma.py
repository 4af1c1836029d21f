"""Single tensor-core instructions, on registers that the program arranges itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.ir import dtypes as ir_dtypes
from tilewright.ir.arithmetic import ZERO, cast, index
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Address, Const, Expr, Load
from tilewright.ir.statements import Store
from tilewright.language import dtypes
from tilewright.language.buffers.tensors import following
from tilewright.language.builder import Builder, error, inside_kernel
from tilewright.language.control.loops import counted
from tilewright.language.hardware.lane_maps import mma_store_index_map
from tilewright.language.keywords import to_flag
from tilewright.language.threads.external import address
from tilewright.language.values.scalars import Integer, to_index, to_int
from tilewright.layout import Layout
from tilewright.nvidia.base import WARP
from tilewright.nvidia.moves import LoadMatrix, VectorMove
from tilewright.nvidia.tensor_core import K_BYTES, DoubleMma, Mma, multiplies
from tilewright.nvidia.volta import QuadPairMma

ABBREVIATIONS = {
    "fp16": ir_dtypes.FLOAT16,
    "bf16": ir_dtypes.BFLOAT16,
    "fp64": ir_dtypes.FLOAT64,
    "fp32": ir_dtypes.FLOAT32,
    "tf32": ir_dtypes.FLOAT32,
    "e4m3": ir_dtypes.FLOAT8_E4M3,
    "e5m2": ir_dtypes.FLOAT8_E5M2,
}


_IN_BYTES = {ir_dtypes.INT4: "int8", ir_dtypes.UINT4: "uint8"}


def by_warps(what: str) -> Builder:
    if (builder := inside_kernel(what)).block.in_parallel:
        raise error(f"whole warps run {what}, so it cannot be inside a parallel loop", "use T.serial or T.unroll")
    return builder


def _named(name: Any) -> DType:
    """A dtype, or PTX's abbreviation of one."""
    return ABBREVIATIONS.get(str(name)) or dtypes.to_ir(name)


def abbreviated(dtype: DType) -> str:
    return next((name for name, meant in ABBREVIATIONS.items() if meant is dtype), str(dtype))


def operand_types(*names: Any) -> list[DType]:
    """Those of A, B and C."""
    a, b, c = found = list(map(_named, names))
    if not multiplies(a, b, c):
        raise error(f"no single instruction is supported that multiplies {a} by {b} into {c}", "use T.gemm")
    return found


def registers_at(pointer: Any, offset: Expr, size_bytes: int, dtype: DType | None = None) -> Address:
    """The calling thread's registers from `offset` elements past the pointer on, as elements of `dtype`."""
    first, kernel = address(pointer), inside_kernel("a tensor-core instruction").in_kernel("it")
    buffer = first.buffer
    if buffer.scope is Scope.FRAGMENT:
        layout, _ = kernel.layouts.get(buffer, (None, None))
        if not isinstance(layout, Layout) or dtype not in (None, buffer.dtype):
            raise error(
                f"it is not known which registers hold the {dtype or buffer.dtype} elements of `{buffer.name}`",
                "give the fragment that dtype and, before this line, a layout; or use T.alloc_local",
            )
        start, room = offset + layout.register(first.args), layout.register_count * buffer.dtype.bytes
    elif buffer.scope is Scope.LOCAL:
        start, room = offset + buffer.offset(first.args), buffer.size_bytes
    else:
        raise error(f"`{buffer.name}` is {buffer.scope.value}, where registers are needed", "use T.alloc_local")
    bits = start * buffer.dtype.bits
    if bits.low // 8 + size_bytes > room or (bits.low == bits.high and bits.low % 32):
        raise error(
            f"this takes {size_bytes} bytes of whole registers from element {start} of `{buffer.name}`, "
            f"of which a thread has {room} bytes"
        )
    if buffer.scope is Scope.FRAGMENT:
        return buffer.address(*layout.element(ZERO + layout.first_thread, start))
    if dtype in (None, buffer.dtype):
        return buffer.address(*buffer.indices(start))
    return buffer.view(f"{buffer.name}_as_{dtype}", [room // dtype.bytes], dtype).address(bits // dtype.bits)


def emit_mma(
    builder: Builder,
    types: list[DType],
    operands: tuple[tuple[Any, Integer | Expr], ...],
    k_bytes: int = K_BYTES,
    metadata: Address | None = None,
    **options: Any,
) -> None:
    """`operands` are A, B and C, each as a pointer and an index."""
    sizes = k_bytes // 2, k_bytes // (2 if metadata else 4), 4 * types[2].bytes
    a, b, c = (
        registers_at(pointer, offset if isinstance(offset, Expr) else to_index(offset), size, dtype)
        for (pointer, offset), size, dtype in zip(operands, sizes, types)
    )
    builder.emit(Mma(c, a, b, k_bytes, metadata, **options, at=builder.at))


def _k_bytes(shape: str, layouts: tuple[str, str], inputs: DType, allowed: tuple[int, ...]) -> int:
    shapes = {f"m{8 if inputs.bits == 64 else 16}n8k{8 * size // inputs.bits}": size for size in allowed}
    if shape not in shapes:
        raise error(f"the shape for {inputs} must be {' or '.join(shapes)}, not {shape!r}")
    if layouts != ("row", "col"):
        raise error(f'the layouts of A and B must be "row" and "col", not {layouts[0]!r} and {layouts[1]!r}')
    return shapes[shape]


def ptx_mma(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Integer,
    multiplicand_b: Any,
    b_index: Integer,
    accumulator: Any,
    c_index: Integer,
    saturate: bool = False,
    operator: None = None,
) -> None:
    """One `mma.sync` of a warp. Each operand is a thread's own array, and the index of its first element there."""
    builder, a, b, c = by_warps("T.ptx_mma"), *map(_named, (A_dtype, B_dtype, C_dtype))
    if operator is not None:
        raise error("`operator` is for products of single bits, which are not supported")
    operands = (multiplicand_a, a_index), (multiplicand_b, b_index), (accumulator, c_index)
    is_double, in_halves = {a, b, c} == {ir_dtypes.FLOAT64}, {a, b} <= _IN_BYTES.keys()
    types = [a, b, c] if is_double else operand_types(*(_IN_BYTES[x] if in_halves else str(x) for x in (a, b)), str(c))
    depths = (K_BYTES,) if a.is_float and a.bits in (8, 64) else (K_BYTES // 2, K_BYTES)
    k_bytes, saturates = _k_bytes(shape, (A_layout, B_layout), a, depths), _saturates(saturate, types)
    if is_double:
        left, right, sums = (registers_at(p, to_index(i), size, a) for (p, i), size in zip(operands, (8, 8, 16)))
        builder.emit(DoubleMma(sums, left, right, at=builder.at))
    else:
        emit_mma(builder, types, operands, k_bytes, saturates=saturates, in_halves=in_halves)


def to_selector(value: Any, shape: str, inputs: DType) -> int:
    """Which lanes give a sparse instruction its metadata."""
    if (selector := to_int(value, "the selector")) not in ((0,) if inputs.bits == 8 else (0, 1)):
        raise error(f"{shape} has no selector {selector}")
    return selector


def ptx_mma_sp(
    dtype: Any,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Integer,
    multiplicand_b: Any,
    b_index: Integer,
    accumulator: Any,
    c_index: Integer,
    metadata: Any,
    meta_index: Integer,
    sparse_selector: int = 0,
    saturate: bool = False,
) -> None:
    """`T.ptx_mma` with a 2:4 sparse A. One register of `metadata` says where its elements belong."""
    builder, types = by_warps("T.ptx_mma_sp"), operand_types(A_dtype, B_dtype, C_dtype)
    _k_bytes(shape, (A_layout, B_layout), types[0], (2 * K_BYTES,))
    selector = to_selector(sparse_selector, shape, types[0])
    operands = (multiplicand_a, a_index), (multiplicand_b, b_index), (accumulator, c_index)
    held = registers_at(metadata, to_index(meta_index), 4)
    emit_mma(builder, types, operands, K_BYTES, held, selector=selector, saturates=_saturates(saturate, types))


def ptx_mma_sm70(
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: Any,
    B_dtype: Any,
    C_dtype: Any,
    multiplicand_a: Any,
    a_index: Integer,
    multiplicand_b: Any,
    b_index: Integer,
    accumulator: Any,
    c_index: Integer,
) -> None:
    """Volta's `mma.sync`, in which each eight lanes multiply 8 x 4 by 4 x 8. Either layout is "row" or "col"."""
    builder, types = by_warps("T.ptx_mma_sm70"), operand_types(A_dtype, B_dtype, C_dtype)
    if shape != "m16n16k4" or types[0] is not ir_dtypes.FLOAT16:
        raise error(f"T.ptx_mma_sm70 has the shape m16n16k4 and float16 operands, not {shape!r} and {types[0]}")
    if not {A_layout, B_layout} <= {"row", "col"}:
        raise error(f'the layouts of A and B must be "row" or "col", not {A_layout!r} and {B_layout!r}')
    operands = (multiplicand_a, a_index, 4), (multiplicand_b, b_index, 4), (accumulator, c_index, 8)
    a, b, c = (registers_at(p, to_index(i), n * dtype.bytes, dtype) for (p, i, n), dtype in zip(operands, types))
    builder.emit(QuadPairMma(c, a, b, A_layout, B_layout, at=builder.at))


def mma_fill(dtype: Any, local_size: int, local_ptr: Any, offset: Integer) -> None:
    """Clears `local_size` of the thread's own elements, from `offset` on."""
    builder, first = inside_kernel("T.mma_fill"), to_index(offset)
    sums, size = address(local_ptr).buffer.dtype, to_int(local_size, "local_size")
    if size * sums.bits % 32:
        raise error(f"T.mma_fill clears whole registers, and not {size} of {sums}")
    zeros = Buffer.of("zeros", [1], ir_dtypes.UINT32, Scope.LOCAL, builder.at)
    builder.emit(Store(zeros.load(0), Const(0, zeros.dtype), at=builder.at))
    registers_at(local_ptr, first, size * sums.bytes)
    with counted(builder, "register", index(size * sums.bits // 32), "unrolled") as n:
        held = registers_at(local_ptr, first + n * 32 // sums.bits, 4)
        builder.emit(VectorMove(held, zeros.address(0), 4, at=builder.at))


def mma_store(dtype: Any, m: int, n: int, dst_ptr: Any, src_ptr: Any, src_offset: Integer, dst_stride: Integer) -> None:
    """A warp stores its 16 x 16 result, in rows that are `dst_stride` elements apart."""
    builder, corner, sums = by_warps("T.mma_store"), address(dst_ptr), address(src_ptr).buffer.dtype
    if (to_int(m, "m"), to_int(n, "n")) != (16, 16):
        raise error(f"T.mma_store stores 16 x 16 elements, not {m} x {n}")
    lane, stride = builder.in_kernel("T.mma_store").thread % WARP, to_index(dst_stride)

    def place(i: Expr) -> Load:
        row, column = mma_store_index_map(lane, i)
        return following(Load(corner.buffer, corner.args), row * stride + column)

    store_sums(builder, src_ptr, to_index(src_offset), 8, sums, place)


def store_sums(
    builder: Builder, held: Any, first: Expr, count: int, dtype: DType, place: Callable[[Expr], Load]
) -> None:
    """Stores a thread's accumulator elements, of which each two are neighbours."""
    pair, at = Buffer.of("pair", [2], dtype, Scope.LOCAL, builder.at), builder.at
    with counted(builder, "pair", index(count // 2), "unrolled") as n:
        builder.emit(VectorMove(pair.address(0), registers_at(held, first + n * 2, 4, dtype), pair.size_bytes, at=at))
        with counted(builder, "v", index(2), "vectorized") as v:
            target = place(n * 2 + v)
            builder.emit(Store(target, cast(pair.load(v), target.dtype), at=at))


def _saturates(saturate: Any, types: list[DType]) -> bool:
    if (wanted := to_flag(saturate, "saturate")) and types[2].is_float:
        raise error(f"only integer sums can saturate, not {types[2]}")
    return wanted


def ptx_ldmatrix(trans: bool, num: int, src_access_ptr: Any, dst_access_ptr: Any) -> None:
    """A warp loads `num` matrices of 8 rows of 16 bytes, each into a register. Lane `8 j + r` points to a row."""
    builder, count, row = by_warps("T.ptx_ldmatrix"), to_int(num, "the number of matrices"), address(src_access_ptr)
    if count not in (1, 2, 4):
        raise error(f"T.ptx_ldmatrix loads 1, 2 or 4 matrices, not {count}")
    if row.buffer.scope is not Scope.SHARED:
        raise error(f"T.ptx_ldmatrix reads shared memory, but `{row.buffer.name}` is {row.buffer.scope.value}")
    held = registers_at(dst_access_ptr, ZERO, 4 * count)
    builder.emit(LoadMatrix(held, row, count, to_flag(trans, "trans"), at=builder.at))
