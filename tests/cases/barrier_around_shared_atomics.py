"""An atomic on shared memory is a write: it comes after the clearing of the table, and
the loop that reads the table back sees the increments of every thread."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def tally(blocks, count, bins):
    @T.prim_func
    def main(keys: T.Tensor((blocks, count), "int32"), dst: T.Tensor((blocks, bins), "int32")):
        with T.Kernel(blocks, threads=256) as b:
            table = T.alloc_shared((bins,), "int32")
            T.clear(table)
            for i in T.Parallel(count):
                T.atomic_add(table[keys[b, i]], 1)
            for j in T.Parallel(bins):
                dst[b, j] = table[bins - 1 - j]

    return main


def case():
    blocks, count, bins = 5, 1500, 200
    keys = np.random.default_rng(102).integers(0, bins, (blocks, count), dtype=np.int32)
    want = np.stack([np.bincount(row, minlength=bins)[::-1] for row in keys]).astype(np.int32)
    return tally(blocks, count, bins), [keys, np.full_like(want, -7777)], {1: want}
