"""Kernels with the same name and source text are different kernels when a captured constant
or an argument differs, even by one float32 step or with an equal Python hash (-1 and -2)."""

import numpy as np

import tilewright
import tilewright.language as T


def factory_for(gain):
    @tilewright.jit
    def scale(count, shift):
        @T.prim_func
        def main(src: T.Tensor((count,), "float32"), dst: T.Tensor((count,), "float32")):
            with T.Kernel(1, threads=128):
                for i in T.Parallel(count):
                    dst[i] = (src[i] + shift) * gain

        return main

    return scale


def case():
    count = 256
    near = np.float32(1.5)
    gain = np.nextafter(near, np.float32(2))
    src = np.random.default_rng(113).integers(3, 1000, count).astype(np.float32)
    factory_for(float(near))(count, -2)
    scale = factory_for(float(gain))
    scale(count, -1)
    return scale(count, -2), [src, np.full_like(src, -7777)], {1: (src - np.float32(2)) * gain}
