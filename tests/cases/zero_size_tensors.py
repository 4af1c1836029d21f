"""Empty tensors are valid arguments. A launch with no blocks does nothing and is no error,
the launch after it still runs, and a sum over no rows is zero."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def double_then_sum(cols):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        src: T.Tensor((rows, cols), "float32"),
        doubled: T.Tensor((rows, cols), "float32"),
        visits: T.Tensor((1,), "int32"),
        sums: T.Tensor((cols,), "float32"),
    ):
        with T.Kernel(rows, threads=64) as r:
            for j in T.Parallel(cols):
                doubled[r, j] = src[r, j] * 2.0
                T.atomic_add(visits[0], 1)
        with T.Kernel(1, threads=64):
            total = T.alloc_fragment((cols,), "float32")
            T.clear(total)
            for k in T.serial(rows):
                for j in T.Parallel(cols):
                    total[j] += doubled[k, j]
            T.copy(total, sums)

    return main


def case():
    cols = 64
    src = np.random.default_rng(115).random((0, cols), dtype=np.float32)
    inputs = [src, np.full_like(src, -7777), np.array([40], np.int32), np.full(cols, -7777, np.float32)]
    want = {1: src * 2, 2: np.array([40], np.int32), 3: (src * 2).sum(axis=0)}
    return double_then_sum(cols), inputs, want
