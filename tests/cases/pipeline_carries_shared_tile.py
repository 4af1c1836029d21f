"""Pipelining never changes the result: a shared tile that is read before it is refilled
holds the previous trip's data, and the last refill is still there after the loop."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def lagged(steps, rows, cols):
    @T.prim_func
    def main(frames: T.Tensor((steps, rows, cols), "float32"), dst: T.Tensor((rows, cols), "float32")):
        with T.Kernel(1, threads=128):
            recent = T.alloc_shared((rows, cols), "float32")
            blend = T.alloc_fragment((rows, cols), "float32")
            T.fill(recent, 5.0)
            T.clear(blend)
            for s in T.Pipelined(steps, num_stages=3):
                for i, j in T.Parallel(rows, cols):
                    blend[i, j] = blend[i, j] * 2.0 + recent[i, j]
                T.copy(frames[s, :, :], recent)
            for i, j in T.Parallel(rows, cols):
                dst[i, j] = blend[i, j] - recent[i, j]

    return main


def case():
    steps, rows, cols = 7, 16, 64
    frames = np.random.default_rng(105).integers(-9, 10, (steps, rows, cols)).astype(np.float32)
    weights = 2.0 ** np.arange(steps - 2, -1, -1)
    want = 5.0 * 2 ** (steps - 1) + np.tensordot(weights, frames[:-1], 1) - frames[-1]
    want = want.astype(np.float32)
    return lagged(steps, rows, cols), [frames, np.full_like(want, -7777)], {1: want}
