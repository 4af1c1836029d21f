"""Softmax and the norms of long or unaligned rows, each of which waits in shared memory so that it is read once.

A block's tiles start up to seven elements before its row, where 16-byte accesses can. Each thread gathers its own
share of a maximum or a sum over all the tiles, so the block reduces only once for each.
"""

from functools import partial

import tilewright
import tilewright.language as T

from .accuracy import approximate_for


def tiles_over(cols: int, block_cols: int) -> int:
    return -(-(cols + 7 * bool(cols % 8)) // block_cols)


def aligned_start(row, cols):
    """Where a row's tiles start in the flat tensor, and by how many elements that is early."""
    return T.int64(row) * cols // 8 * 8, row % 8 * cols % 8


@T.macro
def stage(flat, held, start, early, cols, filler, is_part=False):
    """Loads a row or a part of one, with `filler` on both sides of the row."""
    size = held.shape[0]
    T.copy(flat[start], held)
    if not is_part:
        for j in T.Parallel(size - cols):
            held[T.if_then_else(j < early, j, cols + j)] = filler
    elif early > 0 or early + cols < size:
        for j in T.Parallel(size):
            if j < early or j >= early + cols:
                held[j] = filler


@T.macro
def join_parts(peak, total, blocks):
    """From the maximum and the sum of exponentials of each block of a cluster, to those of the whole."""
    own, parts = T.alloc_shared((2,), "float32"), T.alloc_shared((blocks, 2), "float32")
    ranks, landed = list(range(blocks)), T.alloc_cluster_barrier(blocks)
    own[0], own[1] = peak[0], total[0]
    for rank in ranks:
        T.copy_cluster(own, parts[T.block_rank_in_cluster(), :], dst_block=rank, remote_barrier=landed)
    T.mbarrier_wait_parity(landed, 0)
    T.cluster_arrive_relaxed()  # nothing more will reach this block. The caller waits, before it ends
    peak[0] = max(parts[rank, 0] for rank in ranks)
    total[0] = sum(parts[rank, 1] * T.exp(parts[rank, 0] - peak[0]) for rank in ranks)


@tilewright.jit
def staged_softmax(rows, cols, dtype="bfloat16", threads=512, blocks=1):
    """`rows` may be None. With several `blocks`, which needs clusters, each holds a part of a row."""
    rows = T.dynamic("rows") if rows is None else rows
    block_cols = 8 * threads
    tiles = tiles_over(cols, blocks * block_cols)
    launch = partial(T.ClusterKernel, cluster_dims=blocks) if blocks > 1 else T.Kernel

    @T.prim_func
    def staged_softmax(X: T.Tensor((rows, cols), dtype), Y: T.Tensor((rows, cols), dtype)):
        approximate_for(dtype)
        flat_x, flat_y = T.view(X, (rows * cols,)), T.view(Y, (rows * cols,))
        with launch(rows * blocks, threads=threads) as block:
            held = T.alloc_shared((tiles * block_cols,), dtype)
            parts = T.alloc_fragment((block_cols,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")

            start, early = aligned_start(block // blocks, cols)
            skipped = block % blocks * held.shape[0]
            start, early = start + skipped, early - skipped
            stage(flat_x, held, start, early, cols, -T.infinity(dtype), is_part=blocks > 1)
            T.fill(parts, -T.max_value("float32"))  # finite, so that a part that is all masked gives no NaN
            for tile in T.serial(tiles):
                for j in T.Parallel(block_cols):
                    parts[j] = T.max(parts[j], held[tile * block_cols + j])
            T.reduce_max(parts, peak, dim=0)
            T.clear(parts)
            for tile in T.serial(tiles):
                for j in T.Parallel(block_cols):
                    parts[j] += T.exp(held[tile * block_cols + j] - peak[0])
            T.reduce_sum(parts, total, dim=0)
            if blocks > 1:
                join_parts(peak, total, blocks)
            for tile in T.serial(tiles):
                for j in T.Parallel(block_cols):
                    at = tile * block_cols + j
                    if at >= early and at < early + cols:
                        flat_y[start + at] = T.exp(held[at] - peak[0]) * (1 / total[0])
            if blocks > 1:
                T.cluster_wait()

    return staged_softmax


@tilewright.jit
def staged_norm(rows, cols, dtype="bfloat16", weight_dtype=None, bias_dtype=None, eps=1e-5, centre=True, threads=512):
    """Layer normalisation, or without `centre` the root-mean-square one. The rest is as in `layer_norm`."""
    rows = T.dynamic("rows") if rows is None else rows
    block_cols = 8 * threads
    tiles = tiles_over(cols, block_cols)

    @T.prim_func
    def staged_norm(
        X: T.Tensor((rows, cols), dtype),
        weight: T.Tensor((cols,), weight_dtype or dtype),
        bias: T.Tensor((cols,), bias_dtype or dtype),
        Y: T.Tensor((rows, cols), dtype),
    ):
        flat_x, flat_y = T.view(X, (rows * cols,)), T.view(Y, (rows * cols,))
        with T.Kernel(rows, threads=threads) as row:
            held = T.alloc_shared((tiles * block_cols,), dtype)
            parts = T.alloc_fragment((block_cols,), "float32")
            mean = T.alloc_fragment((1,), "float32")
            factor = T.alloc_fragment((1,), "float32")

            start, early = aligned_start(row, cols)
            stage(flat_x, held, start, early, cols, 0)
            T.clear(mean)
            if centre:
                T.clear(parts)
                for tile in T.serial(tiles):
                    for j in T.Parallel(block_cols):
                        parts[j] += held[tile * block_cols + j]
                T.reduce_sum(parts, mean, dim=0)
                mean[0] /= cols
            if centre and dtype == "float32":  # as in `subtract_mean`
                T.clear(parts)
                for tile in T.serial(tiles):
                    for j in T.Parallel(block_cols):
                        at = tile * block_cols + j
                        if at >= early and at < early + cols:
                            parts[j] += held[at] - mean[0]
                T.reduce_sum(parts, factor, dim=0)
                mean[0] += factor[0] / cols
            T.clear(parts)
            for tile in T.serial(tiles):
                for j in T.Parallel(block_cols):
                    at = tile * block_cols + j
                    if not centre or (at >= early and at < early + cols):
                        parts[j] += (held[at] - mean[0]) * (held[at] - mean[0])
            T.reduce_sum(parts, factor, dim=0)
            factor[0] = T.rsqrt(factor[0] / cols + eps)
            for tile in T.serial(tiles):
                for j in T.Parallel(block_cols):
                    at = tile * block_cols + j
                    if at >= early and at < early + cols:
                        scaled = (held[at] - mean[0]) * factor[0] * (weight[at - early] if weight_dtype else 1)
                        flat_y[start + at] = scaled + (bias[at - early] if bias_dtype else 0)

    return staged_norm
