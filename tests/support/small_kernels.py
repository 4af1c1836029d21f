"""Small programs for tests of the host side."""

import tilewright.language as T


def scale_program(n, tile=64, factor=2.0, dtype="float32"):
    @T.prim_func
    def scale(src: T.Tensor((n,), dtype), dst: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, tile), threads=32) as block:
            for i in T.Parallel(tile):
                dst[block * tile + i] = src[block * tile + i] * factor

    return scale


def shifted(src, amount: T.float32, tile: int = 64):
    n = T.const("n")
    src: T.Tensor[[n], T.float32]
    dst = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, tile), threads=32) as block:
        for i in T.Parallel(tile):
            dst[block * tile + i] = src[block * tile + i] + amount
    return dst


def increment(data, tile: int = 64):
    n = T.dynamic("n")
    data: T.Tensor[[n], T.float32]
    with T.Kernel(T.ceildiv(n, tile), threads=32) as block:
        for i in T.Parallel(tile):
            data[block * tile + i] += 1
