"""// and % round toward minus infinity for every mix of signs, with run-time and constant
divisors and inside an index; T.truncdiv and T.truncmod round toward zero."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def divide(count):
    @T.prim_func
    def main(
        top: T.Tensor((count,), "int32"),
        bottom: T.Tensor((count,), "int32"),
        dst: T.Tensor((8, count), "int32"),
    ):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(count):
                dst[0, i] = top[i] // bottom[i]
                dst[1, i] = top[i] % bottom[i]
                dst[2, i] = top[i] // 8
                dst[3, i] = top[i] % 7
                dst[4, i] = (i - 300) // 6
                dst[5, i] = top[(i - 45) % count]
                dst[6, i] = T.truncdiv(top[i], bottom[i])
                dst[7, i] = T.truncmod(top[i], bottom[i])

    return main


def case():
    count = 512
    rng = np.random.default_rng(108)
    top = rng.integers(-60, 61, count, dtype=np.int32)
    bottom = (rng.integers(1, 10, count) * rng.choice([-1, 1], count)).astype(np.int32)
    rest = np.fmod(top, bottom)
    floors = [top // bottom, top % bottom, top // 8, top % 7, (np.arange(count) - 300) // 6]
    want = np.stack([*floors, np.roll(top, 45), (top - rest) // bottom, rest]).astype(np.int32)
    return divide(count), [top, bottom, np.full_like(want, -7777)], {2: want}
