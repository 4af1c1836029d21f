"""Attention of a few new tokens over a long cache of keys, which is split among blocks to fill the GPU."""

import math
from dataclasses import dataclass, replace

import tilewright
import tilewright.language as T

from .attention import BY_ROWS, FAST_MATH, LOWEST, TINY, online_softmax
from .attention_problem import LOG2_E
from .grid import Grid, share_of


@dataclass(frozen=True)
class DecodeProblem:
    """A cache has the shape (pages, kv_heads, page_size, dim). Without a page table, each sequence has one page.

    The sizes from `batch` on, and the caches' strides, may be None, to be read at each call.
    """

    tokens: int
    heads: int
    kv_heads: int
    dim: int
    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    latent_dim: int | None = None
    """If given, the values are the first so many elements of the keys."""
    has_lengths: bool = False
    paged: bool = False
    scale: float | None = None
    softcap: float | None = None
    flat_grid: bool = False
    batch: int | None = None
    pages: int | None = None
    page_size: int | None = None
    table_width: int | None = None
    k_strides: tuple | None = None
    v_strides: tuple | None = None

    def symbolic(self):
        sizes = {n: T.dynamic(n) for n in ("batch", "pages", "page_size", "table_width") if getattr(self, n) is None}
        for name in ("k_strides", "v_strides"):
            sizes[name] = getattr(self, name) or tuple(T.dynamic(f"{name}_{axis}") for axis in range(3))
        return replace(self, **sizes)

    @property
    def group(self):
        return self.heads // self.kv_heads

    @property
    def rows(self):
        """The queries that share a key head: each token's group of heads, one token after another."""
        return self.tokens * self.group

    @property
    def value_dim(self):
        return self.latent_dim or self.dim

    @property
    def score_scale(self):
        return self.scale or self.dim**-0.5

    def length(self, lengths, entry):
        capacity = self.table_width * self.page_size if self.paged else self.page_size
        return T.max(T.min(lengths[entry], capacity), 0) if self.has_lengths else capacity

    def cache(self, strides):
        return T.StridedTensor((self.pages, self.kv_heads, self.page_size, self.dim), (*strides, 1), self.cache_dtype)

    def place(self, entry, kv, row, column):
        """Of a query's element, in `Q` and `Out`."""
        return entry, row // self.group, kv * self.group + row % self.group, column


class Tiles:
    """A tile of keys, from `key` on, is loaded in pieces that each lie in one page.

    A weight of zero would not hide a NaN, so nothing past a sequence's length may be loaded. Hence a piece that would
    overhang moves back until it ends where the sequence does. It then begins with keys seen before, or with the zeros
    of negative rows, and those are masked.
    """

    def __init__(self, problem, size):
        self.p, self.size = problem, size
        self.piece = math.gcd(problem.page_size, size) if problem.paged else size

    def overhang(self, key, i, length):
        """Of the piece that holds the tile's row `i`."""
        return T.max(key + i // self.piece * self.piece + self.piece - length, 0)

    @T.macro
    def load(self, cache, tile, table, entry, kv, key, length):
        p, piece = self.p, self.piece
        for i, j in T.Parallel(*tile.shape):
            start = key + i // piece * piece
            page, row = (table[entry, start // p.page_size], start % p.page_size) if p.paged else (entry, start)
            tile[i, j] = cache[page, kv, row - self.overhang(key, i, length) + i % piece, j]

    def hides_any(self, key, length):
        return key + self.size + self.p.tokens - 1 > length

    def is_seen(self, query, key, i, length):
        back, later = self.overhang(key, i, length), self.p.tokens - 1 - query // self.p.group
        is_new = i % self.piece >= back
        return is_new if self.p.tokens == 1 else T.And(is_new, key + i - back < length - later)


@tilewright.jit(pass_configs=FAST_MATH)
def attention_decode(problem, splits, block_m=64, block_n=64, stages=3, threads=128, by_length=False):
    """With `by_length`, the longest sequences go first."""
    p = problem.symbolic()
    dim, value_dim, dtype = p.dim, p.value_dim, p.dtype
    tiles = Tiles(p, block_n)
    v_dtype = dtype if p.cache_dtype == dtype or p.latent_dim else "float16"  # which fp8 reaches in one instruction
    row_tiles = -(-p.rows // block_m)
    grid = Grid(row_tiles, splits * p.kv_heads, p.batch, flat=p.flat_grid)
    # A latent value is too wide for one warp's registers, so warps divide its columns, and all need all the weights.
    policy = T.GemmWarpPolicy.FullCol if value_dim > 256 else BY_ROWS

    @T.macro
    def load(cache, tile, table, entry, kv, key, length):
        stored = tile if p.cache_dtype == dtype else T.alloc_shared(tile.shape, p.cache_dtype)
        tiles.load(cache, stored, table, entry, kv, key, length)
        if stored is not tile:
            held = T.alloc_fragment(tile.shape, p.cache_dtype)
            T.copy(stored, held)
            T.copy(held, tile)

    @T.prim_func
    def attention_decode(
        Q: T.Tensor((p.batch, p.tokens, p.heads, dim), dtype),
        K: p.cache(p.k_strides),
        V: p.cache(p.v_strides),
        Out: T.Tensor((p.batch, p.tokens, p.heads, value_dim), dtype),
        lengths: T.Tensor((p.batch,), "int32"),
        table: T.Tensor((p.batch, p.table_width), "int32"),
        k_scale: T.float32,
        v_scale: T.float32,
    ):
        if splits > 1:
            parts = T.alloc_global((p.batch, p.kv_heads, splits, p.rows, value_dim), "float32")
            part_lse = T.alloc_global((p.batch, p.kv_heads, splits, p.rows), "float32")
        if by_length:
            order = T.alloc_global((p.batch,), "int32")
            sort_by_length(p, lengths, table, order)

        with T.Kernel(*grid.extents, threads=threads) as block:
            if by_length:
                T.pdl_sync()
            bx, by, place = grid.place(block)
            b = order[place] if by_length else place
            q = T.alloc_shared((block_m, dim), dtype)
            k = T.alloc_shared((block_n, dim), dtype)
            v = k[:, :value_dim] if p.latent_dim else T.alloc_shared((block_n, dim), v_dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = (T.alloc_fragment if policy is BY_ROWS else T.alloc_shared)((block_m, block_n), v_dtype)
            acc = T.alloc_fragment((block_m, value_dim), "float32")
            peak = T.alloc_fragment((block_m,), "float32")
            total = T.alloc_fragment((block_m,), "float32")

            row, kv, split = bx * block_m, by % p.kv_heads, by // p.kv_heads
            length = p.length(lengths, b)
            scale = (p.softcap or k_scale * p.score_scale) * LOG2_E

            if p.tokens == 1:
                T.copy(Q[b, 0, kv * p.group + row, 0], q)
            else:
                for i, j in T.Parallel(block_m, dim):
                    q[i, j] = Q[p.place(b, kv, row + i, j)]
            T.clear(acc)
            T.clear(total)
            T.fill(peak, LOWEST)
            for tile in T.Pipelined(*share_of(T.ceildiv(length, block_n), split, splits), num_stages=stages):
                key = tile * block_n
                load(K, k, table, b, kv, key, length)
                T.gemm(q, k, scores, transpose_B=True, policy=policy, clear_accum=True)
                if p.softcap:
                    for i, j in T.Parallel(block_m, block_n):
                        scores[i, j] = T.tanh(scores[i, j] * (k_scale * (p.score_scale / p.softcap)))
                if tiles.hides_any(key, length):
                    for i, j in T.Parallel(block_m, block_n):
                        is_seen = tiles.is_seen(row + i, key, j, length)
                        scores[i, j] = T.if_then_else(is_seen, scores[i, j], -T.infinity("float32"))
                online_softmax(scores, weights, acc, peak, total, scale, shares_rows=policy is not BY_ROWS)
                if not p.latent_dim:
                    load(V, v, table, b, kv, key, length)
                T.gemm(weights, v, acc, policy=policy)

            for i, j in T.Parallel(block_m, value_dim):
                result = acc[i, j] * (v_scale / T.max(total[i], TINY))
                if splits > 1:
                    parts[b, kv, split, row + i, j] = result
                elif row + i < p.rows:
                    Out[p.place(b, kv, row + i, j)] = result
            if splits > 1:
                for i in T.Parallel(block_m):
                    part_lse[b, kv, split, row + i] = T.log2(total[i]) + peak[i] * scale

        if splits > 1:
            merge(p, splits, parts, part_lse, Out)

    return attention_decode


@T.macro
def sort_by_length(p, lengths, table, order, width=64):
    """A launch in which each sequence counts those that go before it. Meanwhile its page numbers come into L2."""
    with T.Kernel(p.batch, threads=32) as own:
        T.pdl_trigger()
        before, place = T.alloc_fragment((width,), "int32"), T.alloc_fragment((1,), "int32")
        if p.paged:
            for i in T.Parallel(T.ceildiv(p.table_width, 8)):
                T.prefetch_l2(table[own, i * 8])
        T.clear(before)
        for first in T.serial(0, p.batch, width):
            for i in T.Parallel(width):
                other = lengths[first + i]
                is_before = T.if_then_else(first + i < own, other >= lengths[own], other > lengths[own])
                before[i] += T.int32(T.And(first + i < p.batch, is_before))
        T.reduce_sum(before, place, dim=0)
        order[place[0]] = own


@T.macro
def merge(p, splits, parts, part_lse, Out):
    """A launch that weighs each split's result by its sum of exponentials."""
    grid = Grid(p.rows, p.kv_heads, p.batch, flat=p.flat_grid)
    with T.Kernel(*grid.extents, threads=128) as block:
        row, kv, b = grid.place(block)
        shares = T.alloc_fragment((splits,), "float32")
        largest = T.alloc_fragment((1,), "float32")
        whole = T.alloc_fragment((1,), "float32")
        weighted = T.alloc_fragment((splits, p.value_dim), "float32")
        merged = T.alloc_fragment((p.value_dim,), "float32")
        T.copy(part_lse[b, kv, :, row], shares)
        T.fill(largest, LOWEST)
        T.reduce_max(shares, largest, dim=0, clear=False)
        for split in T.Parallel(splits):
            shares[split] = T.exp2(shares[split] - largest[0])
        T.reduce_sum(shares, whole, dim=0)
        for split, j in T.Parallel(splits, p.value_dim):
            weighted[split, j] = shares[split] * parts[b, kv, split, row, j]
        T.reduce_sum(weighted, merged, dim=0)
        for j in T.Parallel(p.value_dim):
            Out[p.place(b, kv, row, j)] = merged[j] / T.max(whole[0], TINY)
