"""A row sum is held by many threads, yet each trip of a parallel loop over it happens once:
its atomic add and its in-place add to global memory are not repeated per holder."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def fold(blocks, rows, cols):
    @T.prim_func
    def main(
        src: T.Tensor((blocks, rows, cols), "float32"),
        overall: T.Tensor((rows,), "float32"),
        per_block: T.Tensor((blocks, rows), "float32"),
    ):
        with T.Kernel(blocks, threads=128) as b:
            tile = T.alloc_fragment((rows, cols), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(src[b, :, :], tile)
            T.reduce_sum(tile, total, dim=1)
            for i in T.Parallel(rows):
                T.atomic_add(overall[i], total[i])
            for i in T.Parallel(rows):
                per_block[b, i] += total[i]

    return main


def case():
    blocks, rows, cols = 7, 4, 256
    rng = np.random.default_rng(111)
    src = rng.integers(1, 9, (blocks, rows, cols)).astype(np.float32)
    overall = rng.integers(1, 50, rows).astype(np.float32)
    per_block = rng.integers(1, 50, (blocks, rows)).astype(np.float32)
    want = {1: overall + src.sum(axis=(0, 2)), 2: per_block + src.sum(axis=2)}
    return fold(blocks, rows, cols), [src, overall, per_block], want
