"""Kernels with something to report. Tests find a line by the word in its comment."""

import tilewright
import tilewright.language as T


@tilewright.jit
def matmul(size=256, depth=256, stages=3):
    @T.prim_func
    def matmul(
        A: T.Tensor((size, depth), "float16"),
        B: T.Tensor((size, depth), "float16"),
        C: T.Tensor((size, size), "float16"),
    ):
        with T.Kernel(T.ceildiv(size, 128), T.ceildiv(size, 128), threads=256) as (bx, by):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((128, 64), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(depth, 64), num_stages=stages):
                T.copy(A[by * 128, k * 64], a)  # load
                T.copy(B[bx * 128, k * 64], b)
                T.gemm(a, b, total, transpose_B=True)  # product
            T.copy(total, C[by * 128, bx * 128])

    return matmul


@tilewright.jit
def transpose(pitch):
    @T.prim_func
    def transpose(x: T.Tensor((32, 32), "float32"), y: T.Tensor((32, 32), "float32"), z: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tile, thread = T.alloc_shared((32, pitch), "float32"), T.get_thread_binding()
            for row in T.serial(32):
                tile[row, thread] = x[row, thread]  # rows
            for row in T.serial(32):
                y[31 - row, thread] = tile[thread, 31 - row]  # columns
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            z[thread] = y[thread, 0]  # strided

    return transpose
