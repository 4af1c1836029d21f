"""The gradients of attention. The weights are computed again, tile by tile, from the forward pass's log-sum-exp."""

import tilewright
import tilewright.language as T

from .attention_problem import LOG2_E

FAST_MATH = {tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True}
BY_ROWS = T.GemmWarpPolicy.FullRow
ROWS = 64


def weight_and_slope(p, score, lse, seen):
    """A pair's weight, and its derivative by the score with the row's sum held fixed."""
    capped = T.tanh(score * (p.score_scale / p.softcap)) if p.softcap else score
    weight = T.exp2(capped * ((p.softcap or p.score_scale) * LOG2_E) - lse)
    weight = weight if seen is None else T.if_then_else(seen, weight, 0.0)
    return weight, weight * (1 - capped * capped) if p.softcap else weight


@T.macro
def store(values, staging, rows):
    T.copy(values, staging)
    T.copy(staging, rows)


@tilewright.jit(pass_configs=FAST_MATH)
def attention_backward(problem, deterministic=False, block_m=64, block_n=128, stages=2, threads=256):
    """A block owns `block_n` keys and walks the queries, `block_m` at a time, adding its share of dQ atomically.

    If `deterministic`, dQ has a launch of its own instead, in which a block owns `block_n` queries.
    """
    p = problem.symbolic()
    dim, dtype = p.dim, p.dtype
    q_type, k_type, v_type = p.input_types()
    all_rows = p.grid(T.ceildiv(p.seq_q, ROWS), p.heads, p.q_shape[0])
    key_tiles = p.grid(T.ceildiv(p.longest_k, block_n), p.kv_heads, p.batch)
    query_tiles = p.grid(T.ceildiv(p.longest_q, block_n), p.heads, p.batch)

    @T.prim_func
    def attention_backward(
        Q: q_type,
        K: k_type,
        V: v_type,
        Out: T.Tensor(p.q_shape, dtype),
        dOut: T.Tensor(p.q_shape, dtype),
        lse: T.Tensor(p.row_shape, "float32"),
        dQ: T.Tensor(p.q_shape, dtype),
        dK: T.Tensor(p.kv_shape, dtype),
        dV: T.Tensor(p.kv_shape, dtype),
        q_starts: T.Tensor((p.batch + 1,), "int32"),
        k_starts: T.Tensor((p.batch + 1,), "int32"),
    ):
        delta = T.alloc_global(p.row_shape, "float32")  # each row's sum of Out * dOut
        Qs, Ks, Vs, dOuts, lses, deltas, dQs, dKs, dVs = p.by_sequence(Q, K, V, dOut, lse, delta, dQ, dK, dV)
        if not deterministic:
            dQ_sum = T.alloc_global(p.q_shape, "float32")
            (dQ_sums,) = p.by_sequence(dQ_sum)

        with T.Kernel(*all_rows.extents, threads=256) as block:
            bx, head, b = all_rows.place(block)
            products = T.alloc_fragment((ROWS, dim), "float32")
            sums = T.alloc_fragment((ROWS,), "float32")
            for i, j in T.Parallel(ROWS, dim):
                products[i, j] = T.cast(Out[p.at(b, head, bx * ROWS + i, j)], "float32")
                products[i, j] *= dOut[p.at(b, head, bx * ROWS + i, j)]
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, delta[b, head, bx * ROWS : (bx + 1) * ROWS])
            if not deterministic:
                for i, j in T.Parallel(ROWS, dim):
                    dQ_sum[p.at(b, head, bx * ROWS + i, j)] = 0

        with T.Kernel(*key_tiles.extents, threads=threads) as block:
            bx, kv, b = key_tiles.place(block)
            k = T.alloc_shared((block_n, dim), dtype)
            v = T.alloc_shared((block_n, dim), dtype)
            q = T.alloc_shared((block_m, dim), dtype)
            do = T.alloc_shared((block_m, dim), dtype)
            row_lse = T.alloc_shared((block_m,), "float32")
            row_delta = T.alloc_shared((block_m,), "float32")
            # These four are transposed, with a row for each key.
            scores = T.alloc_fragment((block_n, block_m), "float32")
            d_weights = T.alloc_fragment((block_n, block_m), "float32")
            weights = T.alloc_fragment((block_n, block_m), dtype)
            d_scores = T.alloc_fragment((block_n, block_m), dtype)
            dk = T.alloc_fragment((block_n, dim), "float32")
            dv = T.alloc_fragment((block_n, dim), "float32")
            if not deterministic:
                d_scores_shared = T.alloc_shared((block_n, block_m), dtype)
                dq = T.alloc_fragment((block_m, dim), "float32")

            q_entry, q_length = p.span(q_starts, b, p.seq_q)
            k_entry, k_length = p.span(k_starts, b, p.seq_k)
            key, shift = bx * block_n - p.padding(k_length, block_n), k_length - q_length
            first, end = p.query_tiles(key, block_n, shift, q_length, block_m)
            q_padding = p.padding(q_length, block_m)

            if not p.packed or key < k_length:
                T.copy(p.rows(Ks, k_entry, kv, key, block_n), k)
                T.copy(p.rows(Vs, k_entry, kv, key, block_n), v)
                T.clear(dk)
                T.clear(dv)
                for member in T.serial(p.group):
                    q_head = kv * p.group + member
                    for tile in T.Pipelined(first, end, num_stages=stages):
                        row = tile * block_m - q_padding
                        T.copy(p.rows(Qs, q_entry, q_head, row, block_m), q)
                        T.copy(p.rows(dOuts, q_entry, q_head, row, block_m), do)
                        T.copy(lses[q_entry, q_head, row], row_lse)
                        T.copy(deltas[q_entry, q_head, row], row_delta)
                        T.gemm(k, q, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                        T.gemm(v, do, d_weights, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                        for i, j in T.Parallel(block_n, block_m):
                            seen = p.sees(row + j + shift, key + i, k_length) if p.needs_mask(block_n) else None
                            weight, slope = weight_and_slope(p, scores[i, j], row_lse[j], seen)
                            weights[i, j] = weight
                            scores[i, j] = slope
                        for i, j in T.Parallel(block_n, block_m):
                            d_scores[i, j] = scores[i, j] * (d_weights[i, j] - row_delta[j])
                        if not deterministic:
                            T.copy(d_scores, d_scores_shared)
                        T.gemm(weights, do, dv, policy=BY_ROWS)
                        if not deterministic:
                            T.gemm(d_scores_shared, k, dq, transpose_A=True, clear_accum=True)
                        T.gemm(d_scores, q, dk, policy=BY_ROWS)
                        if not deterministic:
                            T.atomic_add(p.rows(dQ_sums, q_entry, q_head, row, block_m), dq)

                for i, j in T.Parallel(block_n, dim):
                    dk[i, j] *= p.score_scale
                dk_out = T.alloc_shared((block_n, dim), dtype)
                dv_out = T.alloc_shared((block_n, dim), dtype)
                store(dk, dk_out, p.rows(dKs, k_entry, kv, key, block_n))
                store(dv, dv_out, p.rows(dVs, k_entry, kv, key, block_n))

        if deterministic:
            with T.Kernel(*query_tiles.extents, threads=threads) as block:
                bx, head, b = query_tiles.place(block)
                queries, keys = block_n, block_m
                q = T.alloc_shared((queries, dim), dtype)
                do = T.alloc_shared((queries, dim), dtype)
                k = T.alloc_shared((keys, dim), dtype)
                v = T.alloc_shared((keys, dim), dtype)
                dq_out = T.alloc_shared((queries, dim), dtype)
                row_lse = T.alloc_fragment((queries,), "float32")
                row_delta = T.alloc_fragment((queries,), "float32")
                scores = T.alloc_fragment((queries, keys), "float32")
                d_weights = T.alloc_fragment((queries, keys), "float32")
                d_scores = T.alloc_fragment((queries, keys), dtype)
                dq = T.alloc_fragment((queries, dim), "float32")

                q_entry, q_length = p.span(q_starts, b, p.seq_q)
                k_entry, k_length = p.span(k_starts, b, p.seq_k)
                row = bx * queries - p.padding(q_length, queries)
                place = row + (k_length - q_length)
                first, end = p.key_tiles(place, queries, k_length, keys)
                k_padding = p.padding(k_length, keys)

                if not p.packed or row < q_length:
                    T.copy(p.rows(Qs, q_entry, head, row, queries), q)
                    T.copy(p.rows(dOuts, q_entry, head, row, queries), do)
                    T.copy(lses[q_entry, head, row], row_lse)
                    T.copy(deltas[q_entry, head, row], row_delta)
                    T.clear(dq)
                    for tile in T.Pipelined(first, end, num_stages=stages):
                        key = tile * keys - k_padding
                        T.copy(p.rows(Ks, k_entry, head // p.group, key, keys), k)
                        T.copy(p.rows(Vs, k_entry, head // p.group, key, keys), v)
                        T.gemm(q, k, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                        T.gemm(do, v, d_weights, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                        for i, j in T.Parallel(queries, keys):
                            seen = p.sees(place + i, key + j, k_length) if p.needs_mask(keys) else None
                            scores[i, j] = weight_and_slope(p, scores[i, j], row_lse[i], seen)[1]
                        for i, j in T.Parallel(queries, keys):
                            d_scores[i, j] = scores[i, j] * (d_weights[i, j] - row_delta[i])
                        T.gemm(d_scores, k, dq, policy=BY_ROWS)
                    for i, j in T.Parallel(queries, dim):
                        dq[i, j] *= p.score_scale
                    store(dq, dq_out, p.rows(dQs, q_entry, head, row, queries))
        else:
            with T.Kernel(*all_rows.extents, threads=256) as block:
                bx, head, b = all_rows.place(block)
                for i, j in T.Parallel(ROWS, dim):
                    dQ[p.at(b, head, bx * ROWS + i, j)] = dQ_sum[p.at(b, head, bx * ROWS + i, j)] * p.score_scale

    return attention_backward
