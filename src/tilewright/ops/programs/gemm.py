"""The matrix product, with an optional scale, bias and activation."""

import tilewright
import tilewright.language as T

from .accuracy import approximate_for
from .float32_products import multiply_pieces, multiply_scalars, pieces_of
from .grid import Grid

ACTIVATIONS = {
    "relu": lambda x: T.if_then_else(x < 0, 0.0, x),
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * 0.7071067811865476)),
    # (1 + tanh(y)) / 2 is sigmoid(2 y), which is cheaper.
    "gelu_tanh": lambda x: x * T.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)),
    "silu": lambda x: x * T.sigmoid(x),
}


@T.macro
def multiply_directly(a, b, part, transpose_a, transpose_b):
    T.gemm(a, b, part, transpose_A=transpose_a, transpose_B=transpose_b, clear_accum=True)


PARTS = {"promoted": multiply_directly, "pieces": multiply_pieces, "scalars": multiply_scalars}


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
    method="direct",
    flat_grid=False,
    row_tiles=None,
    keeps_k_whole=False,
):
    """C = activation(scale * op(A) @ op(B) + bias). `m` or `k` may be None. Pass None for an unused scale or bias.

    The `method` "direct" leaves the whole sum to the tensor cores, which cut float32 operands and the sums of fp8.
    The others sum each tile of K by itself and add that to the total in float32: "promoted" with one product, and for
    float32 "pieces" with six in bfloat16, or "scalars" without tensor cores.

    A small grid shares K out only if its size is known, which `row_tiles` can tell where `m` is None.
    """
    m = T.dynamic("m") if m is None else m
    k = T.dynamic("k") if k is None else k
    out_dtype = out_dtype or dtype
    grid = Grid(T.ceildiv(n, block_n), row_tiles or T.ceildiv(m, block_m), flat=flat_grid)
    in_pieces = method == "pieces"
    a_tile = (block_k, block_m) if transpose_a else (block_m, block_k)
    b_tile = (block_n, block_k) if transpose_b else (block_k, block_n)

    @T.prim_func
    def gemm(
        A: T.Tensor((k, m) if transpose_a else (m, k), dtype),
        B: T.Tensor((n, k) if transpose_b else (k, n), dtype),
        C: T.Tensor((m, n), out_dtype),
        scale: T.Tensor((1,), "float32"),
        bias: T.Tensor((n,), bias_dtype or out_dtype),
    ):
        if keeps_k_whole:
            T.annotate_pass_configs({tilewright.PassConfigKey.DISABLE_SPLIT_K: True})
        if activation and not in_pieces:  # fast math would flush the smallest pieces
            approximate_for(out_dtype)
        if in_pieces:
            A_pieces, B_pieces = pieces_of(A), pieces_of(B)
        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, by = grid.place(block)
            if in_pieces:
                a, b = ([T.alloc_shared(tile, "bfloat16") for _ in range(3)] for tile in (a_tile, b_tile))
            else:
                a = T.alloc_shared(a_tile, dtype)
                b = T.alloc_shared(b_tile, dtype)
            c = T.alloc_shared((block_m, block_n), out_dtype)
            acc = T.alloc_fragment((block_m, block_n), "int32" if dtype == "int8" else "float32")
            if method != "direct":
                part = T.alloc_fragment((block_m, block_n), "float32")
            T.use_swizzle(8)

            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=stages):
                a_at = (step * block_k, by * block_m) if transpose_a else (by * block_m, step * block_k)
                b_at = (bx * block_n, step * block_k) if transpose_b else (step * block_k, bx * block_n)
                if in_pieces:
                    for piece in (0, 1, 2):
                        T.copy(A_pieces[piece][a_at], a[piece])
                        T.copy(B_pieces[2 - piece][b_at], b[2 - piece])
                else:
                    T.copy(A[a_at], a)
                    T.copy(B[b_at], b)
                if method == "direct":
                    T.gemm(a, b, acc, transpose_A=transpose_a, transpose_B=transpose_b)
                else:
                    PARTS[method](a, b, part, transpose_a, transpose_b)
                    for i, j in T.Parallel(block_m, block_n):
                        acc[i, j] += part[i, j]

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
