"""The matrix product, with an optional scale, bias and activation."""

import tilewright
import tilewright.language as T

ACTIVATIONS = {
    "relu": lambda x: T.if_then_else(x < 0, 0.0, x),
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * 0.7071067811865476)),
    # (1 + tanh(y)) / 2 is sigmoid(2 y), which is cheaper.
    "gelu_tanh": lambda x: x * T.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)),
    "silu": lambda x: x * T.sigmoid(x),
}


@tilewright.jit
def gemm(
    m,
    n,
    k,
    dtype="bfloat16",
    out_dtype=None,
    transpose_a=False,
    transpose_b=True,
    scaled=False,
    bias_dtype=None,
    activation=None,
    block_m=128,
    block_n=256,
    block_k=64,
    stages=4,
    threads=256,
):
    """C = activation(scale * op(A) @ op(B) + bias). `m` or `k` may be None. Pass None for an unused scale or bias."""
    m = T.dynamic("m") if m is None else m
    k = T.dynamic("k") if k is None else k
    out_dtype = out_dtype or dtype

    @T.prim_func
    def gemm(
        A: T.Tensor((k, m) if transpose_a else (m, k), dtype),
        B: T.Tensor((n, k) if transpose_b else (k, n), dtype),
        C: T.Tensor((m, n), out_dtype),
        scale: T.Tensor((1,), "float32"),
        bias: T.Tensor((n,), bias_dtype or out_dtype),
    ):
        if activation and out_dtype != "float32":  # its error is far below the result's rounding
            T.annotate_pass_configs({tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (bx, by):
            a = T.alloc_shared((block_k, block_m) if transpose_a else (block_m, block_k), dtype)
            b = T.alloc_shared((block_n, block_k) if transpose_b else (block_k, block_n), dtype)
            c = T.alloc_shared((block_m, block_n), out_dtype)
            acc = T.alloc_fragment((block_m, block_n), "int32" if dtype == "int8" else "float32")
            T.use_swizzle(8)

            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                T.copy(A[step * block_k, by * block_m] if transpose_a else A[by * block_m, step * block_k], a)
                T.copy(B[bx * block_n, step * block_k] if transpose_b else B[step * block_k, bx * block_n], b)
                T.gemm(a, b, acc, transpose_A=transpose_a, transpose_B=transpose_b)

            if scaled:
                factor = scale[0]
                for i, j in T.Parallel(block_m, block_n):
                    acc[i, j] *= factor
            if bias_dtype:
                for i, j in T.Parallel(block_m, block_n):
                    acc[i, j] += bias[bx * block_n + j]
            if activation:
                for i, j in T.Parallel(block_m, block_n):
                    acc[i, j] = ACTIVATIONS[activation](acc[i, j])
            T.copy(acc, c)
            T.copy(c, C[by * block_m, bx * block_n])

    return gemm
