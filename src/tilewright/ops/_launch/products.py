"""Launches the matrix products, plain and grouped, and their gradients."""

from __future__ import annotations

from tilewright.ir.dtypes import DTYPES
from tilewright.kernel.replay import replayed
from tilewright.kernel.torch_op import imported
from tilewright.ops import _product_tiles, _settings, _tiles
from tilewright.ops._arrays import (
    Array,
    as_rows,
    contiguous,
    dtype_of,
    empty,
    is_contiguous,
    optional_dtype,
    stridable,
)
from tilewright.ops._launch.kernels import kernel_of
from tilewright.ops.programs import grouped_gemm as programs
from tilewright.ops.programs.gemm import gemm


def _stored(matrix: Array) -> tuple[Array, bool]:
    """The matrix or its transpose, whichever is contiguous, and whether that is the transpose."""
    if is_contiguous(matrix):
        return matrix, False
    return (transpose, True) if is_contiguous(transpose := matrix.T) else (contiguous(matrix), False)


@replayed
def matmul(
    a: Array, b: Array, bias: Array, scale: Array, activation: str | None, out_dtype: str, fast: bool | None = None
) -> Array:
    """`a` may have any axes before its last, so that autograd need not follow a reshaping."""
    out, a = empty(a, (*a.shape[:-1], b.shape[1]), out_dtype), as_rows(a)
    (m, k), n, dtype = a.shape, b.shape[1], dtype_of(a)
    if m and n:
        if fast is None:
            fast = dtype == "float32" and _settings.allows_tf32(a)
        card, size = _tiles.card_of(a), DTYPES[dtype].bytes
        if _tiles.repays_transposing(card, m, n, size, fast):
            a, b = contiguous(a), contiguous(b.T).T
        (a, transpose_a), (b, transpose_b) = _stored(a), _stored(b)
        tiles = _tiles.matmul(card, m, n, size, DTYPES[out_dtype].bytes, fast)
        options = (dtype, out_dtype, transpose_a, transpose_b, scale is not None, optional_dtype(bias), activation)
        # K is shared out, or not, alike for exact and dynamic sizes, so that the bits do not depend on earlier calls.
        row_tiles = None if transpose_a else _tiles.few_row_tiles(card, m, n, tiles)
        tiles = tiles | {"row_tiles": row_tiles, "keeps_k_whole": not row_tiles}
        # The size that follows the number of tokens is the one that A is stored by.
        if transpose_a:
            (k,) = _tiles.exact_or_dynamic((gemm, m, n, options), k)
        else:
            (m,) = _tiles.exact_or_dynamic((gemm, n, k, options), m)
        kernel_of(gemm, m, n, k, *options, **tiles)(a, b, as_rows(out), scale, contiguous(bias))
    return out


@replayed
def grouped_matmul(
    a: Array, b: Array, offsets: Array, gather: Array, scatter: Array, a_scales: Array, b_scales: Array, out_dtype: str
) -> Array:
    rows, (groups, k, n) = (a if gather is None else gather).shape[0], b.shape
    out = empty(a, (rows, n), out_dtype)
    if 0 in (*a.shape, *out.shape):
        out[...] = 0
        return out
    transpose_b = a_scales is not None or (not is_contiguous(b) and is_contiguous(b.swapaxes(1, 2)))
    scales = (None, None) if a_scales is None else (stridable(a_scales), contiguous(b_scales.swapaxes(1, 2)))
    options = (groups, n, k, dtype_of(a), out_dtype, transpose_b, optional_dtype(gather), optional_dtype(scatter))
    tiles = _product_tiles.grouped_matmul(_tiles.card_of(a), rows, groups, n, DTYPES[dtype_of(a)].bytes)
    kernel = kernel_of(programs.grouped_gemm, None, None, *options, **tiles)
    kernel(*map(contiguous, (a, b.swapaxes(1, 2) if transpose_b else b, out, offsets, gather, scatter)), *scales)
    return out


@replayed
def grouped_outer(left: Array, right: Array, offsets: Array, left_rows: Array, right_rows: Array) -> Array:
    """For each group, `left[left_rows].T @ right[right_rows]` over its rows."""
    out = empty(left, (offsets.shape[0], left.shape[1], right.shape[1]))
    if 0 in (*left.shape, *right.shape):
        out[...] = 0
        return out
    options = (*out.shape, dtype_of(left), optional_dtype(left_rows), optional_dtype(right_rows))
    tiles = _product_tiles.grouped_outer(_tiles.card_of(left), right.shape[1])
    kernel = kernel_of(programs.grouped_outer, None, None, None, *options, **tiles)
    kernel(*map(contiguous, (left, right, out, offsets, left_rows, right_rows)))
    return out


def sum_rows(x: Array, places: Array, count: int) -> Array:
    """Adds each row to the one of `count` that its place names, in a fixed order. It uses PyTorch's sort."""
    torch, out = imported("torch"), empty(x, (count, x.shape[1]))
    places, order = places.sort(stable=True)
    starts = torch.searchsorted(places, torch.arange(count + 1, dtype=places.dtype, device=x.device), out_int32=True)
    if x.shape[1]:
        kernel_of(programs.sum_rows, x.shape[1], dtype_of(x))(contiguous(x), order, starts, out)
    return out
