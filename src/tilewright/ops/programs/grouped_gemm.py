"""The product of groups of rows, each with a matrix of its own, as in a mixture of experts; and its gradients.

Group `g` ends before row `offsets[g]`. Row `r` may be read from `gather[r]`, and written to `scatter[r]`.
"""

import math

import tilewright
import tilewright.language as T

from .fp8_gemm import BLOCK, FP8, PASS_ROWS, sum_scaled
from .grid import LARGEST_SIDE, Grid


def within(index, count):
    """As an int32, or -1, where reads give zeros and stores are dropped."""
    return T.int32(T.if_then_else(T.And(index >= 0, index < count), index, -1))


@T.macro
def group_ends(offsets, rows):
    """In shared memory, after a zero. Wrong offsets neither fall nor lead past the rows."""
    ends = T.alloc_shared((offsets.shape[0] + 1,), "int32")
    for group in T.Parallel(ends.shape[0]):
        ends[group] = T.max(T.min(offsets[group - 1], rows), 0)
    T.cummax(ends)
    return ends


@T.macro
def find_tile(ends, tile, block_m):
    """A tile's group, first row and group's end. Each group starts a tile. Spare tiles have no rows."""
    groups = ends.shape[0] - 1
    tiles_before = T.alloc_shared((groups + 1,), "int32")
    is_before, count = T.alloc_fragment((groups,), "int32"), T.alloc_fragment((1,), "int32")
    for at in T.Parallel(groups + 1):
        tiles_before[at] = T.ceildiv(ends[at] - ends[T.max(at - 1, 0)], block_m)
    T.cumsum(tiles_before)
    for at in T.Parallel(groups):
        is_before[at] = T.int32(tiles_before[at + 1] <= tile)
    T.reduce_sum(is_before, count, dim=0)
    group = T.min(count[0], groups - 1)
    return group, ends[group] + (tile - tiles_before[group]) * block_m, ends[group + 1]


@T.macro
def clear_rows(C, first, count, is_unused):
    unused, how_many = T.alloc_fragment((count,), "int32"), T.alloc_fragment((1,), "int32")
    for i in T.Parallel(count):
        unused[i] = T.int32(first + i < C.shape[0] and is_unused(first + i))
    T.reduce_sum(unused, how_many, dim=0)
    if how_many[0] > 0:
        for i, j in T.Parallel(count, C.shape[1]):
            if is_unused(first + i):
                C[first + i, j] = 0


@tilewright.jit
def grouped_gemm(
    a_rows,
    rows,
    groups,
    n,
    k,
    dtype="bfloat16",
    out_dtype="bfloat16",
    transpose_b=True,
    gather_dtype=None,
    scatter_dtype=None,
    block_m=128,
    block_n=256,
    block_k=64,
    stages=3,
    threads=256,
    flat_grid=False,
    halves=False,
):
    """C[scatter[r]] = A[gather[r]] @ op(B[group of r]), and zeros in C's other rows. `a_rows` and `rows` may be None.

    fp8 has scales as in `fp8_gemm`, but those of A with any strides. A first launch deals the rows out to tiles. With
    `halves`, a 16-bit tile that is at most half full is multiplied at half its height.
    """
    rows = T.dynamic("rows") if rows is None else rows
    a_rows = rows if not gather_dtype else T.dynamic("a_rows") if a_rows is None else a_rows
    steps, is_scaled = -(-k // BLOCK), dtype == FP8
    panel = math.gcd(block_n, 64 if out_dtype == "float32" else 128)  # a whole tile of C would cost a stage
    tiles = T.min(rows // block_m + groups, rows)
    grid = Grid(T.ceildiv(n, block_n), tiles, flat=flat_grid)

    @T.prim_func
    def grouped_gemm(
        A: T.Tensor((a_rows, k), dtype),
        B: T.Tensor((groups, n, k) if transpose_b else (groups, k, n), dtype),
        C: T.Tensor((rows, n), out_dtype),
        offsets: T.Tensor((groups,), "int32"),
        gather: T.Tensor((rows,), gather_dtype or "int32"),
        scatter: T.Tensor((rows,), scatter_dtype or "int32"),
        A_scales: T.StridedTensor((a_rows, steps), T.dynamic("row_stride, step_stride"), "float32"),
        B_scales: T.Tensor((groups, -(-n // BLOCK), steps), "float32"),
    ):
        spans = T.alloc_global((tiles, 3), "int32")
        sources, targets = (T.alloc_global((tiles, block_m), "int32") for _ in range(2))
        if is_scaled:
            tile_scales = T.alloc_global((tiles, steps, block_m), "float32")
        if scatter_dtype:
            written = T.alloc_global((rows,), "int32")
            for row in T.Parallel(rows):
                written[row] = 0

        with T.Kernel(tiles, threads=256) as tile:
            ends = group_ends(offsets, rows)
            group, first, end = find_tile(ends, tile, block_m)
            spans[tile, 0], spans[tile, 1], spans[tile, 2] = group, first, end

            def named(index, i, count):
                row = first + i if index is None else within(index[first + i], count)
                return T.if_then_else(first + i < end, row, -1)

            def source(i):
                return named(gather if gather_dtype else None, i, a_rows)

            for i in T.Parallel(block_m):
                target = named(scatter if scatter_dtype else None, i, rows)
                sources[tile, i], targets[tile, i] = source(i), target
                if scatter_dtype and target >= 0:
                    T.atomic_max(written[target], 1)
            if is_scaled:
                for step, i in T.Parallel(steps, block_m):
                    tile_scales[tile, step, i] = A_scales[source(i), step]
            if not scatter_dtype:
                clear_rows(C, tile * block_m, block_m, lambda row: row >= ends[groups])

        if scatter_dtype:
            with T.Kernel(T.ceildiv(rows, 32), threads=128) as block:
                clear_rows(C, block * 32, 32, lambda row: written[row] == 0)

        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, tile = grid.place(block)
            group, first, end, column = spans[tile, 0], spans[tile, 1], spans[tile, 2], bx * block_n
            T.use_swizzle(8)

            def load_a(step, start, a):
                for i, j in T.Parallel(*a.shape):
                    a[i, j] = A[sources[tile, start + i] if gather_dtype else first + start + i, step * a.shape[1] + j]

            def load_others(step, b, a_scales):
                T.copy(B[group, column, step * BLOCK], b)
                T.copy(tile_scales[tile, step, 0], a_scales)

            c = T.alloc_shared((min(block_m, PASS_ROWS), panel), out_dtype)

            @T.macro
            def store(start, total):
                for left in list(range(0, block_n, panel)):
                    T.copy(total[:, left : left + panel], c[: total.shape[0], :])
                    for i, j in T.Parallel(total.shape[0], panel):
                        C[targets[tile, start + i], column + left + j] = c[i, j]

            @T.macro
            def multiply(a, b, height):
                acc = T.alloc_fragment((height, block_n), "float32")
                T.clear(acc)
                for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                    load_a(step, 0, a)
                    b_at = (group, column, step * block_k) if transpose_b else (group, step * block_k, column)
                    T.copy(B[b_at], b)
                    T.gemm(a[:height, :], b, acc, transpose_B=transpose_b)
                store(0, acc)

            if first < end:
                if is_scaled:
                    loads = load_a, load_others
                    for start, total in sum_scaled(block_m, block_n, column, 0, steps, stages, *loads, B_scales, group):
                        store(start, total)
                else:
                    a = T.alloc_shared((block_m, block_k), dtype)
                    b = T.alloc_shared((block_n, block_k) if transpose_b else (block_k, block_n), dtype)
                    if halves and end - first <= block_m // 2:
                        multiply(a, b, block_m // 2)
                    else:
                        multiply(a, b, block_m)

    return grouped_gemm


@tilewright.jit
def grouped_outer(
    left_rows,
    right_rows,
    rows,
    groups,
    m,
    n,
    dtype="bfloat16",
    left_dtype=None,
    right_dtype=None,
    block_m=128,
    block_n=256,
    block_k=64,
    stages=3,
    threads=256,
):
    """C[g] = L[left[rows of g]].T @ R[right[rows of g]], the gradient of the matrices. Counts of rows may be None.

    No other group's rows may be loaded, since zero would not hide their NaNs. So a group's last tile ends where the
    group does, and its first starts at a negative row, as a packed sequence's tiles do in attention.
    """
    rows = T.dynamic("rows") if rows is None else rows
    left_rows = rows if not left_dtype else T.dynamic("left_rows") if left_rows is None else left_rows
    right_rows = rows if not right_dtype else T.dynamic("right_rows") if right_rows is None else right_rows
    grid = Grid(T.ceildiv(n, block_n), T.ceildiv(m, block_m), groups, flat=groups > LARGEST_SIDE)

    @T.prim_func
    def grouped_outer(
        L: T.Tensor((left_rows, m), dtype),
        R: T.Tensor((right_rows, n), dtype),
        C: T.Tensor((groups, m, n), dtype),
        offsets: T.Tensor((groups,), "int32"),
        left: T.Tensor((rows,), left_dtype or "int32"),
        right: T.Tensor((rows,), right_dtype or "int32"),
    ):
        ends = T.alloc_global((groups + 1,), "int32")
        with T.Kernel(1, threads=128):
            T.copy(group_ends(offsets, rows), ends)

        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, by, group = grid.place(block)
            a = T.alloc_shared((block_k, block_m), dtype)
            b = T.alloc_shared((block_k, block_n), dtype)
            acc = T.alloc_fragment((block_m, block_n), "float32")
            first, length = ends[group], ends[group + 1] - ends[group]

            def load(matrix, index, row, column, tile):
                if index is None:
                    width = matrix.shape[1]
                    from_row = T.Tensor((rows, rows, width), dtype, data=matrix.data, strides=(width, width, 1))
                    T.copy(from_row[first, row, column], tile)
                else:
                    for i, j in T.Parallel(*tile.shape):
                        tile[i, j] = matrix[T.if_then_else(row + i >= 0, index[first + row + i], -1), column + j]

            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(length, block_k), num_stages=stages):
                row = step * block_k - -length % block_k
                load(L, left if left_dtype else None, row, by * block_m, a)
                load(R, right if right_dtype else None, row, bx * block_n, b)
                T.gemm(a, b, acc, transpose_A=True)
            T.copy(acc, C[group, by * block_m, bx * block_n])

    return grouped_outer


@tilewright.jit
def sum_rows(cols, dtype="bfloat16", block_cols=2048, threads=256):
    """Y[t] is the sum of the rows of X that `order[starts[t] : starts[t + 1]]` names: the gradient of a gather."""
    rows, sums = T.dynamic("rows, sums")

    @T.prim_func
    def sum_rows(
        X: T.Tensor((rows, cols), dtype),
        order: T.Tensor((rows,), "int64"),
        starts: T.Tensor((sums + 1,), "int32"),
        Y: T.Tensor((sums, cols), dtype),
    ):
        with T.Kernel(sums, T.ceildiv(cols, block_cols), threads=threads) as (row, by):
            total = T.alloc_fragment((block_cols,), "float32")
            T.clear(total)
            for at in T.serial(starts[row], starts[row + 1]):
                for j in T.Parallel(block_cols):
                    total[j] += X[order[at], by * block_cols + j]
            T.copy(total, Y[row, by * block_cols])

    return sum_rows
