"""Index arithmetic written in 64 bits stays in 64 bits, for scalar arguments, literals and
products alike, even where the final index would fit in 32."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def far_gather(count, entries, pitch):
    @T.prim_func
    def main(
        table: T.Tensor((entries,), "int32"),
        origin: T.int64,
        picked: T.Tensor((count,), "int32"),
        offsets: T.Tensor((count,), "int64"),
    ):
        with T.Kernel(T.ceildiv(count, 128), threads=128) as b:
            for i in T.Parallel(128):
                at = b * 128 + i
                if at < count:
                    far = T.Cast("int64", at) * pitch + origin + T.int64(6_000_000_007)
                    offsets[at] = far
                    picked[at] = table[far % entries]

    return main


def case():
    count, entries, pitch, origin = 700, 1009, 40_000_003, 2**33 + 19
    table = np.random.default_rng(107).integers(0, 10**6, entries, dtype=np.int32)
    far = np.arange(count, dtype=np.int64) * pitch + origin + 6_000_000_007
    inputs = [table, origin, np.full(count, -7777, np.int32), np.full(count, -7777, np.int64)]
    return far_gather(count, entries, pitch), inputs, {2: table[far % entries], 3: far}
