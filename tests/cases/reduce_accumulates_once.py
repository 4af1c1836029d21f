"""With clear=False a sum adds to the old contents of its destination once, however many
threads hold a copy of the source or of the destination."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def running_totals(rows, cols, chunks):
    @T.prim_func
    def main(src: T.Tensor((rows, chunks * cols), "int32"), totals: T.Tensor((rows,), "int32")):
        with T.Kernel(1, threads=256):
            piece = T.alloc_fragment((rows, cols), "int32")
            running = T.alloc_fragment((rows,), "int32")
            T.copy(totals, running)
            for c in T.serial(chunks):
                T.copy(src[0, c * cols], piece)
                T.reduce_sum(piece, running, dim=1, clear=False)
            T.copy(running, totals)

    return main


def case():
    rows, cols, chunks = 4, 16, 5
    rng = np.random.default_rng(110)
    src = rng.integers(1, 100, (rows, chunks * cols), dtype=np.int32)
    totals = rng.integers(1000, 2000, rows, dtype=np.int32)
    want = (totals + src.sum(axis=1)).astype(np.int32)
    return running_totals(rows, cols, chunks), [src, totals], {1: want}
