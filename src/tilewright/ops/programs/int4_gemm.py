"""The product with 4-bit weights that have a scale, and perhaps a zero point, for each group along K.

Only a left operand goes from registers to the tensor cores, so this computes C.T = W.T @ A.T.
"""

import math

import tilewright
import tilewright.language as T

from .epilogue import Epilogue, merge
from .grid import Grid, share_of

BLOCK_K, WORDS = 128, 16
"""Each column's codes are packed this many at a time, into this many words."""
MIDDLE = 8
"""The zero point, where none is given."""


def place_of(k):
    """The word and the shift of a code in its block. A thread's codes are 16 bytes, and its pairs 16 bits apart."""
    return k % 8 // 2 * 4 + k // 32, k % 32 // 8 * 4 + k % 2 * 16


def code_at(word, nibble):
    """The inverse of `place_of`."""
    return word % 4 * 32 + nibble % 4 * 8 + word // 4 * 2 + nibble // 4


@tilewright.jit
def pack_int4(k, n, dtype="uint8"):
    steps = -(-k // BLOCK_K)

    @T.prim_func
    def pack_int4(codes: T.Tensor((k, n), dtype), packed: T.Tensor((steps, n, WORDS), "int32")):
        for step, column, word in T.Parallel(steps, n, WORDS):
            packed[step, column, word] = sum(
                (T.int32(codes[step * BLOCK_K + code_at(word, nibble), column]) & 15) << 4 * nibble
                for nibble in list(range(8))
            )

    return pack_int4


@tilewright.jit
def int4_gemm(
    m,
    n,
    k,
    dtype="bfloat16",
    group=128,
    has_zeros=False,
    epilogue=None,
    block_m=16,
    block_n=128,
    stages=4,
    threads=256,
    splits=1,
    flat_grid=False,
):
    """C = epilogue(A @ ((codes - zeros) * scales)). `group` divides 128 or is a multiple of it. `m` may be None."""
    m = T.dynamic("m") if m is None else m
    epilogue, steps, groups = epilogue or Epilogue(dtype), -(-k // BLOCK_K), -(-k // group)
    run = min(group, BLOCK_K)
    line = math.gcd(n, 16)  # columns whose words TMA takes as one row, since long rows are quicker
    grid = Grid(T.ceildiv(n, block_n), T.ceildiv(m, block_m), splits, flat=flat_grid)

    @T.prim_func
    def int4_gemm(
        A: T.Tensor((m, k), dtype),
        W: T.Tensor((steps, n, WORDS), "int32"),
        W_scales: T.Tensor((groups, n), dtype),
        W_zeros: T.Tensor((groups, n), dtype),
        C: T.Tensor((m, n), epilogue.out_dtype),
        scale: T.Tensor((1,), "float32"),
        bias: T.Tensor((n,), epilogue.bias_dtype or "float32"),
    ):
        W_lines = T.view(W, (steps, n // line, line * WORDS))
        if splits > 1:
            parts = T.alloc_global((splits, m, n), "float32")
        with T.Kernel(*grid.extents, threads=threads) as block:
            if splits > 1:
                T.pdl_trigger()
            bx, by, split = grid.place(block)
            a = T.alloc_shared((block_m, BLOCK_K), dtype)
            packed = T.alloc_shared((block_n // line, line * WORDS), "int32")
            scales = T.alloc_shared((BLOCK_K // run, block_n), dtype)
            zeros = T.alloc_shared((BLOCK_K // run, block_n), dtype)
            w = T.alloc_fragment((block_n, BLOCK_K), dtype)
            acc = T.alloc_fragment((block_n, block_m), "float32")

            row, column = by * block_m, bx * block_n
            T.clear(acc)
            for step in T.Pipelined(*share_of(steps, split, splits), num_stages=stages):
                T.copy(W_lines[step, column // line, 0], packed)
                T.copy(W_scales[step * BLOCK_K // group, column], scales)
                if has_zeros:
                    T.copy(W_zeros[step * BLOCK_K // group, column], zeros)
                T.copy(A[row, step * BLOCK_K], a)
                for i, j in T.Parallel(block_n, BLOCK_K):
                    word, shift = place_of(j)
                    code = packed[i // line, i % line * WORDS + word] >> shift & 15
                    centred = T.cast(code, dtype) - zeros[j // run, i] if has_zeros else T.cast(code - MIDDLE, dtype)
                    w[i, j] = centred * scales[j // run, i]
                T.gemm(w, a, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

            if splits > 1:
                for i, j in T.Parallel(block_n, block_m):
                    parts[split, row + j, column + i] = acc[i, j]
            else:
                c = T.alloc_shared((block_m, block_n), epilogue.out_dtype)
                for i, j in T.Parallel(block_n, block_m):
                    c[j, i] = epilogue.apply(acc[i, j], column + i, scale, bias)
                T.copy(c, C[row, column])
        if splits > 1:
            merge(parts, C, epilogue, scale, bias)

    return int4_gemm
