"""Decoding a few queries from an fp8 cache. It computes the transposes of the scores and of the result.

The keys and the values are then left operands, which are widened in registers on their way to the tensor cores, and
the queries need no padding to 64 rows. A head's elements are taken in the order in which each thread's lie together.
"""

import tilewright
import tilewright.language as T

from .attention import BY_ROWS, FAST_MATH, LOWEST, TINY
from .attention_decode import Tiles, merge
from .attention_problem import LOG2_E
from .grid import Grid, share_of

SLAB = 64
"""The rows of one MMA. A head's size is a multiple of it."""
TOP = 2.0**14
"""A query's largest element is scaled to about this, so that float16 holds the others exactly."""


def key_column(j):
    return j // SLAB * SLAB + j % 8 // 2 * 16 + j % SLAB // 8 * 2 + j % 2


def value_column(row, dim):
    return (row % SLAB // 16 * 8 + row % 8) * (dim // 32) + row // SLAB * 2 + row % 16 // 8


def as_words(cache, strides):
    return T.view(cache, (*cache.shape[:3], cache.shape[3] // 4), "int32", (*(n // 4 for n in strides), 1))


def byte_of(words, i, j, dtype):
    return T.reinterpret(T.cast(words[i, j // 4] >> j % 4 * 8 & 255, "uint8"), dtype)


def power_of_two_in(size):
    return T.reinterpret(T.reinterpret(T.clamp(size, 2.0**-100, 2.0**126), "int32") & 0x7F800000, "float32")


@tilewright.jit(pass_configs=FAST_MATH)
def fp8_decode(problem, splits, block_m=8, block_n=128, stages=3, threads=128):
    """The caches' rows must start on multiples of four bytes."""
    p = problem.symbolic()
    dim, tiles = p.dim, Tiles(p, block_n)
    grid = Grid(-(-p.rows // block_m), splits * p.kv_heads, p.batch, flat=p.flat_grid)

    @T.prim_func
    def fp8_decode(
        Q: T.Tensor((p.batch, p.tokens, p.heads, dim), p.dtype),
        K: p.cache(p.k_strides),
        V: p.cache(p.v_strides),
        Out: T.Tensor((p.batch, p.tokens, p.heads, dim), p.dtype),
        lengths: T.Tensor((p.batch,), "int32"),
        table: T.Tensor((p.batch, p.table_width), "int32"),
        k_scale: T.float32,
        v_scale: T.float32,
    ):
        K_words, V_words = as_words(K, p.k_strides), as_words(V, p.v_strides)
        if splits > 1:
            parts = T.alloc_global((p.batch, p.kv_heads, splits, p.rows, dim), "float32")
            part_lse = T.alloc_global((p.batch, p.kv_heads, splits, p.rows), "float32")

        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, by, b = grid.place(block)
            given = T.alloc_fragment((block_m, dim), "float32")
            size = T.alloc_fragment((block_m,), "float32")
            units = T.alloc_shared((block_m,), "float32")
            q = T.alloc_shared((block_m, dim), "float16")
            k_words = T.alloc_shared((block_n, dim // 4), "int32")
            v_words = T.alloc_shared((block_n, dim // 4), "int32")
            k = T.alloc_fragment((block_n, dim), "float16")
            v = T.alloc_fragment((dim, block_n), "float16")
            scores = T.alloc_fragment((block_n, block_m), "float32")
            weights = T.alloc_shared((block_m, block_n), "float16")
            acc = T.alloc_fragment((dim, block_m), "float32")
            factor, peak, previous, rescale, total, tile_total = (
                T.alloc_fragment((block_m,), "float32") for _ in range(6)
            )

            row, kv, split = bx * block_m, by % p.kv_heads, by // p.kv_heads
            length = p.length(lengths, b)
            for i, j in T.Parallel(block_m, dim):
                given[i, j] = Q[p.place(b, kv, row + i, key_column(j))]
            T.reduce_absmax(given, size, dim=1)
            for i, j in T.Parallel(block_m, dim):
                q[i, j] = given[i, j] * (TOP / power_of_two_in(size[i]))
            for i in T.Parallel(block_m):
                units[i] = power_of_two_in(size[i]) / TOP
            for i in T.Parallel(block_m):
                factor[i] = units[i] * (k_scale * p.score_scale * (1 / p.softcap if p.softcap else LOG2_E))

            T.clear(acc)
            T.clear(total)
            T.fill(peak, LOWEST)
            for tile in T.Pipelined(*share_of(T.ceildiv(length, block_n), split, splits), num_stages=stages):
                key = tile * block_n
                tiles.load(K_words, k_words, table, b, kv, key, length)
                for i, j in T.Parallel(block_n, dim):
                    k[i, j] = byte_of(k_words, i, key_column(j), p.cache_dtype)
                T.gemm(k, q, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                tiles.load(V_words, v_words, table, b, kv, key, length)
                for i, j in T.Parallel(dim, block_n):
                    v[i, j] = byte_of(v_words, j, value_column(i, dim), p.cache_dtype)
                for j, i in T.Parallel(block_n, block_m):
                    score = scores[j, i] * factor[i]
                    scores[j, i] = T.tanh(score) * (p.softcap * LOG2_E) if p.softcap else score
                if tiles.hides_any(key, length):
                    for j, i in T.Parallel(block_n, block_m):
                        is_seen = tiles.is_seen(row + i, key, j, length)
                        scores[j, i] = T.if_then_else(is_seen, scores[j, i], -T.infinity("float32"))
                T.copy(peak, previous)
                T.reduce_max(scores, peak, dim=0, clear=False)
                for j, i in T.Parallel(block_n, block_m):
                    scores[j, i] = T.exp2(scores[j, i] - peak[i])
                    weights[i, j] = scores[j, i]
                T.reduce_sum(scores, tile_total, dim=0)
                for i in T.Parallel(block_m):
                    rescale[i] = T.exp2(previous[i] - peak[i])
                    total[i] = total[i] * rescale[i] + tile_total[i]
                for j, i in T.Parallel(dim, block_m):
                    acc[j, i] *= rescale[i]
                T.gemm(v, weights, acc, transpose_B=True, policy=BY_ROWS)

            for j, i in T.Parallel(dim, block_m):
                result = acc[j, i] * (v_scale / T.max(total[i], TINY))
                if splits > 1:
                    parts[b, kv, split, row + i, value_column(j, dim)] = result
                elif row + i < p.rows:
                    Out[p.place(b, kv, row + i, value_column(j, dim))] = result
            if splits > 1:
                for i in T.Parallel(block_m):
                    part_lse[b, kv, split, row + i] = T.log2(total[i]) + peak[i]

        if splits > 1:
            merge(p, splits, parts, part_lse, Out)

    return fp8_decode
