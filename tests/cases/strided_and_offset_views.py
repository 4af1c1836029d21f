"""Tensors declared with run-time strides are addressed by those strides: one argument is a
transposed view, the other a window with an odd pitch that starts off 16-byte alignment."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def difference(rows, cols):
    down, across, pitch = T.dynamic("down"), T.dynamic("across"), T.dynamic("pitch")

    @T.prim_func
    def main(
        turned: T.StridedTensor((rows, cols), (down, across), "float32"),
        window: T.StridedTensor((rows, cols), (pitch, 1), "float32"),
        dst: T.Tensor((rows, cols), "float32"),
    ):
        with T.Kernel(rows // 16, threads=128) as b:
            first = T.alloc_shared((16, cols), "float32")
            second = T.alloc_fragment((16, cols), "float32")
            T.copy(turned[b * 16, 0], first)
            T.copy(window[b * 16, 0], second)
            for i, j in T.Parallel(16, cols):
                dst[b * 16 + i, j] = first[i, j] - second[i, j]

    return main


def case():
    rows, cols = 48, 64
    rng = np.random.default_rng(114)
    turned = rng.integers(-500, 500, (cols, rows)).astype(np.float32).T
    window = rng.integers(-500, 500, (rows + 3, cols + 7)).astype(np.float32)[2 : 2 + rows, 3 : 3 + cols]
    dst = np.full((rows, cols), -7777, np.float32)
    return difference(rows, cols), [turned, window, dst], {2: turned - window}
