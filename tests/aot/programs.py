"""Small programs to export."""

import shlex
from pathlib import Path

import tilewright
import tilewright.language as T

SOURCES = Path(__file__).parent / "sources"
EFFECTS = SOURCES / "effects.cu"
DECLARATIONS = """
extern __device__ float gain;
__device__ float amplify(float x, int lane);
extern "C" __device__ float leaky(float x);
"""
n = T.dynamic("n")


@T.prim_func
def amplified(data: T.Tensor((n,), "float32")):
    # `current_gain` is neither static nor inline, and must still be defined only once for all the variants.
    with T.Kernel(
        T.ceildiv(n, 32), threads=32, prelude=f"{DECLARATIONS}__device__ float current_gain() {{ return gain; }}"
    ) as block:
        for i in T.Parallel(32):
            if block * 32 + i < n:
                data[block * 32 + i] = T.call_extern("float32", "amplify", data[block * 32 + i], T.int32(i))


@T.prim_func
def boosted(data: T.Tensor((32,), "float32")):
    with T.Kernel(1, threads=32, prelude=f"{DECLARATIONS}static __device__ float boost() {{ return gain; }}"):
        for i in T.Parallel(32):
            data[i] = T.call_extern("float32", "amplify", data[i], T.int32(i)) + T.call_extern("float32", "boost")


@T.prim_func
def doubled(src: T.Tensor((n,), "float32"), dst: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 128), threads=32) as block:
        for i in T.Parallel(128):
            dst[block * 128 + i] = src[block * 128 + i] * 2


@T.prim_func
def leaky_gemm(
    a: T.Tensor((256, 512), "float16"), b: T.Tensor((512, 512), "float16"), c: T.Tensor((256, 512), "float32")
):
    with T.Kernel(2, 2, threads=256, prelude=DECLARATIONS) as (bx, by):
        a_tile, b_tile = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
        total = T.alloc_fragment((128, 256), "float32")
        T.clear(total)
        for step in T.Pipelined(8, num_stages=3):
            T.copy(a[by * 128, step * 64], a_tile)
            T.copy(b[bx * 256, step * 64], b_tile)
            T.gemm(a_tile, b_tile, total, transpose_B=True)
        for i, j in T.Parallel(128, 256):
            c[by * 128 + i, bx * 256 + j] = T.call_extern("float32", "leaky", total[i, j])


def linked(program, *flags, file=EFFECTS):
    return tilewright.compile(program, compile_flags=[*flags, shlex.quote(str(file))])
