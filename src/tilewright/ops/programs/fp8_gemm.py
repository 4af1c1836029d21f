"""The product of fp8 matrices that have a float32 scale for each block, and the cast that makes them."""

import math

import tilewright
import tilewright.language as T

from .attention import BY_ROWS
from .epilogue import Epilogue, merge
from .grid import Grid, share_of

FP8, BLOCK = "float8_e4m3fn", 128
LARGEST, LEAST_PEAK = 448.0, 1e-4
PASS_ROWS = 128
"""A taller tile is multiplied in passes, which share the registers of their partial sums."""
WINDOW_STEPS = 256
"""The scales of B are loaded for this many steps at once: one that is read from a tensor would hold up its MMA."""


def row_scales(rows, steps):
    """The scales of 1x128 blocks, with those of one step side by side and aligned for TMA."""
    return T.StridedTensor((steps, rows), (T.ceildiv(rows, 4) * 4, 1), "float32")


@tilewright.jit
def quantize_rows(rows, cols, dtype="bfloat16", block_rows=32, threads=128):
    """With a scale for each 1x128 block. `rows` may be None."""
    rows = T.dynamic("rows") if rows is None else rows
    grid = Grid(-(-cols // BLOCK), T.ceildiv(rows, block_rows), flat=True)

    @T.prim_func
    def quantize_rows(
        X: T.Tensor((rows, cols), dtype), Y: T.Tensor((rows, cols), FP8), scales: row_scales(rows, grid.sides[0])
    ):
        with T.Kernel(*grid.extents, threads=threads) as block:
            step, by = grid.place(block)
            x = T.alloc_fragment((block_rows, BLOCK), "float32")
            peak = T.alloc_fragment((block_rows,), "float32")

            T.copy(X[by * block_rows, step * BLOCK], x)
            T.fill(peak, LEAST_PEAK)
            T.reduce_absmax(x, peak, dim=1, clear=False)
            for i, j in T.Parallel(block_rows, BLOCK):
                Y[by * block_rows + i, step * BLOCK + j] = x[i, j] * (LARGEST / peak[i])
            for i in T.Parallel(block_rows):
                scales[step, by * block_rows + i] = peak[i] / LARGEST

    return quantize_rows


@tilewright.jit
def quantize_squares(count, rows, cols, dtype="bfloat16", threads=512):
    """Of `count` matrices, with a scale for each 128x128 block. `count` and `rows` may be None."""
    count, rows = (T.dynamic(name) if size is None else size for name, size in (("count", count), ("rows", rows)))
    grid = Grid(-(-cols // BLOCK), T.ceildiv(rows, BLOCK), count, flat=True)

    @T.prim_func
    def quantize_squares(
        X: T.Tensor((count, rows, cols), dtype),
        Y: T.Tensor((count, rows, cols), FP8),
        scales: T.Tensor(grid.sides[::-1], "float32"),
    ):
        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, by, matrix = grid.place(block)
            x = T.alloc_fragment((BLOCK, BLOCK), "float32")
            row_peak = T.alloc_fragment((BLOCK,), "float32")
            peak = T.alloc_fragment((1,), "float32")

            T.copy(X[matrix, by * BLOCK, bx * BLOCK], x)
            T.reduce_absmax(x, row_peak, dim=1)
            T.fill(peak, LEAST_PEAK)
            T.reduce_max(row_peak, peak, dim=0, clear=False)
            for i, j in T.Parallel(BLOCK, BLOCK):
                Y[matrix, by * BLOCK + i, bx * BLOCK + j] = x[i, j] * (LARGEST / peak[0])
            scales[matrix, by, bx] = peak[0] / LARGEST

    return quantize_squares


@T.macro
def sum_scaled(block_m, block_n, column, first, end, stages, load_a, load_others, B_scales, *matrix):
    """A tile's sums over a range of steps along K, as pairs of a pass's first row and its fragment.

    `load_a(step, first_row, a)` and `load_others(step, b, a_scales)` fill the shared tiles. `column` is a multiple
    of the tile's width, and `B_scales[matrix]` has the scales of B. Each step is scaled and added in float32.
    """
    rows, run = min(block_m, PASS_ROWS), math.gcd(block_n, BLOCK)
    starts, window = list(range(0, block_m, rows)), min(-(-B_scales.shape[-1] // 32) * 32, WINDOW_STEPS)
    a_passes = [T.alloc_shared((rows, BLOCK), FP8) for _ in starts]
    b = T.alloc_shared((block_n, BLOCK), FP8)
    a_scales = T.alloc_shared((block_m,), "float32")
    b_scales = T.alloc_shared((-(-(block_n + BLOCK - run) // BLOCK), window), "float32")
    part = T.alloc_fragment((rows, block_n), "float32")
    totals = [T.alloc_fragment((rows, block_n), "float32") for _ in starts]
    factor = T.alloc_fragment((rows, block_n // run), "float32")

    for total in totals:
        T.clear(total)
    for start_step in T.serial(0, B_scales.shape[-1], window):
        T.copy(B_scales[(*matrix, column // BLOCK, start_step)], b_scales)
        for step in T.Pipelined(T.max(first, start_step), T.min(end, start_step + window), num_stages=stages):
            for start, a in zip(starts, a_passes):
                load_a(step, start, a)
            load_others(step, b, a_scales)
            for start, a, total in zip(starts, a_passes, totals):
                T.gemm(a, b, part, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, at in T.Parallel(*factor.shape):
                    b_scale = b_scales[(column % BLOCK + at * run) // BLOCK, step - start_step]
                    factor[i, at] = a_scales[start + i] * b_scale
                for i, j in T.Parallel(rows, block_n):
                    total[i, j] += part[i, j] * factor[i, j // run]
    return list(zip(starts, totals))


@tilewright.jit
def fp8_gemm(m, n, k, epilogue=None, block_m=128, block_n=128, stages=4, threads=256, splits=1, flat_grid=False):
    """C = epilogue(A @ B.T), where A has scales for 1x128 blocks and B for 128x128 ones. `m` may be None."""
    m = T.dynamic("m") if m is None else m
    epilogue, steps = epilogue or Epilogue(), -(-k // BLOCK)
    grid = Grid(T.ceildiv(n, block_n), T.ceildiv(m, block_m), splits, flat=flat_grid)

    @T.prim_func
    def fp8_gemm(
        A: T.Tensor((m, k), FP8),
        B: T.Tensor((n, k), FP8),
        A_scales: row_scales(m, steps),
        B_scales: T.Tensor((-(-n // BLOCK), steps), "float32"),
        C: T.Tensor((m, n), epilogue.out_dtype),
        scale: T.Tensor((1,), "float32"),
        bias: T.Tensor((n,), epilogue.bias_dtype or "float32"),
    ):
        if splits > 1:
            parts = T.alloc_global((splits, m, n), "float32")
        with T.Kernel(*grid.extents, threads=threads) as block:
            if splits > 1:
                T.pdl_trigger()
            bx, by, split = grid.place(block)
            row, column = by * block_m, bx * block_n
            T.use_swizzle(8)

            def load_a(step, start, a):
                T.copy(A[row + start, step * BLOCK], a)

            def load_others(step, b, a_scales):
                T.copy(B[column, step * BLOCK], b)
                T.copy(A_scales[step, row], a_scales)

            first, end = share_of(steps, split, splits)
            passes = sum_scaled(block_m, block_n, column, first, end, stages, load_a, load_others, B_scales)
            for i, j in T.Parallel(*passes[0][1].shape):
                for start, total in passes:
                    if splits > 1:
                        parts[split, row + start + i, column + j] = total[i, j]
                    else:
                        C[row + start + i, column + j] = epilogue.apply(total[i, j], column + j, scale, bias)
        if splits > 1:
            merge(parts, C, epilogue, scale, bias)

    return fp8_gemm
