"""Each parallel loop sees every shared-memory write of the loops before it and none of
the loops after it, also from one trip of the enclosing serial loop to the next."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def stir(blocks, width, rounds):
    @T.prim_func
    def main(src: T.Tensor((blocks, width), "int32"), dst: T.Tensor((blocks, width), "int32")):
        with T.Kernel(blocks, threads=256) as b:
            ring = T.alloc_shared((width,), "int32")
            held = T.alloc_fragment((width,), "int32")
            T.copy(src[b, :], ring)
            for r in T.serial(rounds):
                for i in T.Parallel(width):
                    held[i] = ring[(i + 97) % width] * 3 + ring[width - 1 - i] + r
                for i in T.Parallel(width):
                    ring[i] = held[i] & 4095
            for i in T.Parallel(width):
                dst[b, i] = ring[(i * 5 + 1) % width]

    return main


def case():
    blocks, width, rounds = 6, 512, 12
    src = np.random.default_rng(101).integers(0, 4096, (blocks, width), dtype=np.int32)
    ring = src
    for r in range(rounds):
        ring = (np.roll(ring, -97, axis=1) * 3 + ring[:, ::-1] + r) & 4095
    want = ring.take((np.arange(width) * 5 + 1) % width, axis=1)
    return stir(blocks, width, rounds), [src, np.full_like(src, -7777)], {1: want}
