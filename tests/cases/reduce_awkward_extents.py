"""Reductions along either axis count every element once when no extent is a power of two
or divides the thread count. All values are negative, so a stray zero wins the maximum."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def margins(rows, cols):
    @T.prim_func
    def main(
        src: T.Tensor((rows, cols), "float32"),
        col_peak: T.Tensor((cols,), "float32"),
        row_total: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, cols), "float32")
            peak = T.alloc_fragment((cols,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(src, tile)
            T.reduce_max(tile, peak, dim=0)
            T.reduce_sum(tile, total, dim=1)
            T.copy(peak, col_peak)
            T.copy(total, row_total)

    return main


def case():
    rows, cols = 20, 6
    src = -(np.random.default_rng(109).permutation(rows * cols) + 1).reshape(rows, cols).astype(np.float32)
    inputs = [src, np.full(cols, 7777, np.float32), np.full(rows, 7777, np.float32)]
    return margins(rows, cols), inputs, {1: src.max(axis=0), 2: src.sum(axis=1)}
