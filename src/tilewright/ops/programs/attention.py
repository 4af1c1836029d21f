"""Flash attention: softmax(Q K^T) V, one tile of keys at a time, with a running maximum and sum."""

import tilewright
import tilewright.language as T

from .attention_problem import LOG2_E

FAST_MATH = {tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True}
BY_ROWS = T.GemmWarpPolicy.FullRow

# The running maximum starts finite and the sum is kept above zero, so that a row which sees no key gives 0, not NaN.
LOWEST, TINY = -1e30, 1e-30
HEADROOM_BITS = 8
"""How far scores may rise above an old maximum that is kept. Weights of up to 256 lose no precision."""


@T.macro
def online_softmax(scores, weights, acc, peak, total, scale, shares_rows=False):
    """Turns a tile of scores into weights, and rescales `acc` and `total` to the new `peak`.

    If other warps than those with a row's scores hold parts of its `acc`, it `shares_rows`. No MMA then runs under
    the rescaling. So they get its factor first, and `peak` moves only in large steps, which lets most tiles skip it.
    """
    rows, keys = scores.shape
    previous = T.alloc_fragment((rows,), "float32")
    rescale = T.alloc_fragment((rows,), "float32")
    tile_total = T.alloc_fragment((rows,), "float32")

    T.copy(peak, previous)
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        if shares_rows:
            peak[i] = T.if_then_else((peak[i] - previous[i]) * scale > HEADROOM_BITS, peak[i], previous[i])
        rescale[i] = T.exp2((previous[i] - peak[i]) * scale)
    factor = T.alloc_fragment((rows,), "float32") if shares_rows else rescale
    if shares_rows:
        posted = T.alloc_shared((rows,), "float32")
        T.copy(rescale, posted)
        T.copy(posted, factor)
    for i, j in T.Parallel(rows, keys):
        scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
    T.reduce_sum(scores, tile_total, dim=1)
    for i in T.Parallel(rows):
        total[i] = total[i] * rescale[i] + tile_total[i]
    T.copy(scores, weights)
    for i, j in T.Parallel(rows, acc.shape[1]):
        if not shares_rows or factor[i] != 1:
            acc[i, j] *= factor[i]


@tilewright.jit(pass_configs=FAST_MATH)
def attention(problem, keep_lse=False, block_m=128, block_n=128, stages=2, threads=256):
    """`lse` receives log2 of each row's sum of exponentials. It and the starts of packed sequences may be None."""
    p = problem.symbolic()
    dim, dtype = p.dim, p.dtype
    q_type, k_type, v_type = p.input_types()
    scale = (p.softcap or p.score_scale) * LOG2_E
    masked = p.needs_mask(block_n)
    grid = p.grid(T.ceildiv(p.longest_q, block_m), p.heads, p.batch)

    @T.prim_func
    def attention(
        Q: q_type,
        K: k_type,
        V: v_type,
        Out: T.Tensor(p.q_shape, dtype),
        lse: T.Tensor(p.row_shape, "float32"),
        q_starts: T.Tensor((p.batch + 1,), "int32"),
        k_starts: T.Tensor((p.batch + 1,), "int32"),
    ):
        Qs, Ks, Vs, Outs, lses = p.by_sequence(Q, K, V, Out, lse)
        with T.Kernel(*grid.extents, threads=threads) as block:
            bx, head, b = grid.place(block)
            q = T.alloc_shared((block_m, dim), dtype)
            k = T.alloc_shared((block_n, dim), dtype)
            v = T.alloc_shared((block_n, dim), dtype)
            out = T.alloc_shared((block_m, dim), dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = T.alloc_fragment((block_m, block_n), dtype)
            acc = T.alloc_fragment((block_m, dim), "float32")
            peak = T.alloc_fragment((block_m,), "float32")
            total = T.alloc_fragment((block_m,), "float32")

            q_entry, q_length = p.span(q_starts, b, p.seq_q)
            k_entry, k_length = p.span(k_starts, b, p.seq_k)
            row = bx * block_m - p.padding(q_length, block_m)
            place = row + (k_length - q_length)
            first, end = p.key_tiles(place, block_m, k_length, block_n)
            k_padding = p.padding(k_length, block_n)

            if not p.packed or row < q_length:
                T.copy(p.rows(Qs, q_entry, head, row, block_m), q)
                T.clear(acc)
                T.clear(total)
                T.fill(peak, LOWEST)
                for tile in T.Pipelined(first, end, num_stages=stages):
                    key = tile * block_n - k_padding
                    T.copy(p.rows(Ks, k_entry, head // p.group, key, block_n), k)
                    if masked and not p.softcap:
                        for i, j in T.Parallel(block_m, block_n):
                            seen = p.sees(place + i, key + j, k_length)
                            scores[i, j] = T.if_then_else(seen, 0, -T.infinity("float32"))
                    else:
                        T.clear(scores)
                    T.gemm(q, k, scores, transpose_B=True, policy=BY_ROWS)
                    if p.softcap:
                        for i, j in T.Parallel(block_m, block_n):
                            scores[i, j] = T.tanh(scores[i, j] * (p.score_scale / p.softcap))
                        if masked:
                            for i, j in T.Parallel(block_m, block_n):
                                seen = p.sees(place + i, key + j, k_length)
                                scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))
                    online_softmax(scores, weights, acc, peak, total, scale)
                    T.copy(p.rows(Vs, k_entry, head // p.group, key, block_n), v)
                    T.gemm(weights, v, acc, policy=BY_ROWS)

                for i, j in T.Parallel(block_m, dim):
                    acc[i, j] /= T.max(total[i], TINY)
                T.copy(acc, out)
                T.copy(out, p.rows(Outs, q_entry, head, row, block_m))
                if keep_lse:
                    for i in T.Parallel(block_m):
                        lses[q_entry, head, row + i] = T.log2(total[i]) + peak[i] * scale

    return attention
