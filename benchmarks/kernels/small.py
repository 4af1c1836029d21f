"""Tile programs that each show the cost of one thing."""

import tilewright
import tilewright.language as T


@tilewright.jit
def scale_and_shift(rows, cols, dtype):
    @T.prim_func
    def scale_and_shift(X: T.Tensor((rows, cols), dtype), Y: T.Tensor((rows, cols), dtype)):
        for i, j in T.Parallel(rows, cols):
            Y[i, j] = X[i, j] * 2.0 + 1.0

    return scale_and_shift


@tilewright.jit
def barriers(blocks, count, threads=128):
    """Each block reads, after `count` grid barriers, what its neighbour wrote before them."""
    shape = (blocks, threads)

    @T.prim_func
    def barriers(X: T.Tensor(shape, "float32"), mail: T.Tensor(shape, "float32"), Y: T.Tensor(shape, "float32")):
        with T.Kernel(blocks, threads=threads) as block:
            for i in T.Parallel(threads):
                mail[block, i] = X[block, i]
            for _ in T.serial(count):
                T.sync_grid()
            for i in T.Parallel(threads):
                Y[block, i] = mail[(block + 1) % blocks, i]

    return barriers


@tilewright.jit
def eager_add(A, B):
    n = T.const("n")
    A: T.Tensor[[n], T.float32]
    B: T.Tensor[[n], T.float32]
    C = T.empty((n,), T.float32)
    with T.Kernel(T.ceildiv(n, 1024), threads=128) as block:
        for i in T.Parallel(1024):
            C[block * 1024 + i] = A[block * 1024 + i] + B[block * 1024 + i]
    return C
