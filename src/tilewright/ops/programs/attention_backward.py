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
def store(p, values, staging, tensor, b, head, first, row, length):
    """Writes a fragment to rows of one sequence, and not past its end."""
    T.copy(values, staging)
    if p.packed:
        for i, j in T.Parallel(*values.shape):
            if row + i < length:
                tensor[p.at(b, head, first + row + i, j)] = staging[i, j]
    else:
        T.copy(staging, p.rows(tensor, b, head, row, values.shape[0]))


@tilewright.jit(pass_configs=FAST_MATH)
def attention_backward(problem, deterministic=False, block_m=64, block_n=128, stages=2, threads=256):
    """A block owns `block_n` keys and walks the queries, `block_m` at a time, adding its share of dQ atomically.

    If `deterministic`, dQ has a launch of its own instead, in which a block owns `block_n` queries.
    """
    p = problem.symbolic()
    dim, dtype = p.dim, p.dtype
    # Whether the registers can hold the operands of dV's product while both tiles of scores are still needed.
    has_room = block_n * (2.5 * block_m + 2 * dim) <= 210 * threads

    @T.prim_func
    def attention_backward(
        Q: T.Tensor(p.q_shape, dtype),
        K: T.Tensor(p.kv_shape, dtype),
        V: T.Tensor(p.kv_shape, dtype),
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
        if not deterministic:
            dQ_sum = T.alloc_global(p.q_shape, "float32")

        with T.Kernel(T.ceildiv(p.seq_q, ROWS), p.heads, p.q_shape[0], threads=256) as (bx, head, b):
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

        with T.Kernel(T.ceildiv(p.longest_k, block_n), p.kv_heads, p.batch, threads=threads) as (bx, kv, b):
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

            q_first, q_length = p.span(q_starts, b, p.seq_q)
            k_first, k_length = p.span(k_starts, b, p.seq_k)
            key, shift = bx * block_n, k_length - q_length
            first, end = p.query_tiles(key, block_n, shift, q_length, block_m)
            stop = T.if_then_else(key < k_length, end, 0) if p.packed else end

            T.copy(p.rows(K, b, kv, k_first + key, block_n), k)
            T.copy(p.rows(V, b, kv, k_first + key, block_n), v)
            T.clear(dk)
            T.clear(dv)
            for member in T.serial(p.group):
                q_head = kv * p.group + member
                for tile in T.Pipelined(first, stop, num_stages=stages):
                    row = tile * block_m
                    T.copy(p.rows(Q, b, q_head, q_first + row, block_m), q)
                    T.copy(p.rows(dOut, b, q_head, q_first + row, block_m), do)
                    T.copy(lse[0 if p.packed else b, q_head, q_first + row], row_lse)
                    T.copy(delta[0 if p.packed else b, q_head, q_first + row], row_delta)
                    T.gemm(k, q, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                    T.gemm(v, do, d_weights, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                    for i, j in T.Parallel(block_n, block_m):
                        seen = p.sees(row + j + shift, key + i, k_length) if p.needs_mask(block_n) else None
                        counted = T.And(seen, row + j < q_length) if p.packed else seen
                        weight, slope = weight_and_slope(p, scores[i, j], row_lse[j], counted)
                        weights[i, j] = weight
                        scores[i, j] = slope
                    if has_room:
                        T.gemm(weights, do, dv, policy=BY_ROWS)
                    for i, j in T.Parallel(block_n, block_m):
                        d_scores[i, j] = scores[i, j] * (d_weights[i, j] - row_delta[j])
                    if not has_room:
                        T.gemm(weights, do, dv, policy=BY_ROWS)
                    if not deterministic:
                        T.copy(d_scores, d_scores_shared)
                        T.gemm(d_scores_shared, k, dq, transpose_A=True, clear_accum=True)
                    T.gemm(d_scores, q, dk, policy=BY_ROWS)
                    if not deterministic:
                        T.atomic_add(p.rows(dQ_sum, b, q_head, q_first + row, block_m), dq)

            for i, j in T.Parallel(block_n, dim):
                dk[i, j] *= p.score_scale
            dk_out = T.alloc_shared((block_n, dim), dtype)
            dv_out = T.alloc_shared((block_n, dim), dtype)
            store(p, dk, dk_out, dK, b, kv, k_first, key, k_length)
            store(p, dv, dv_out, dV, b, kv, k_first, key, k_length)

        if deterministic:
            with T.Kernel(T.ceildiv(p.longest_q, block_n), p.heads, p.batch, threads=threads) as (bx, head, b):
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

                q_first, q_length = p.span(q_starts, b, p.seq_q)
                k_first, k_length = p.span(k_starts, b, p.seq_k)
                row = bx * queries
                place = row + (k_length - q_length)
                first, end = p.key_tiles(place, queries, k_length, keys)
                stop = T.if_then_else(row < q_length, end, 0) if p.packed else end

                T.copy(p.rows(Q, b, head, q_first + row, queries), q)
                T.copy(p.rows(dOut, b, head, q_first + row, queries), do)
                T.copy(lse[0 if p.packed else b, head, q_first + row], row_lse)
                T.copy(delta[0 if p.packed else b, head, q_first + row], row_delta)
                T.clear(dq)
                for tile in T.Pipelined(first, stop, num_stages=stages):
                    T.copy(p.rows(K, b, head // p.group, k_first + tile * keys, keys), k)
                    T.copy(p.rows(V, b, head // p.group, k_first + tile * keys, keys), v)
                    T.gemm(q, k, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                    T.gemm(do, v, d_weights, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                    for i, j in T.Parallel(queries, keys):
                        seen = p.sees(place + i, tile * keys + j, k_length) if p.needs_mask(keys) else None
                        scores[i, j] = weight_and_slope(p, scores[i, j], row_lse[i], seen)[1]
                    for i, j in T.Parallel(queries, keys):
                        d_scores[i, j] = scores[i, j] * (d_weights[i, j] - row_delta[i])
                    T.gemm(d_scores, k, dq, policy=BY_ROWS)
                for i, j in T.Parallel(queries, dim):
                    dq[i, j] *= p.score_scale
                store(p, dq, dq_out, dQ, b, head, q_first, row, q_length)
        else:
            with T.Kernel(T.ceildiv(p.seq_q, ROWS), p.heads, p.q_shape[0], threads=256) as (bx, head, b):
                for i, j in T.Parallel(ROWS, dim):
                    dQ[p.at(b, head, bx * ROWS + i, j)] = dQ_sum[p.at(b, head, bx * ROWS + i, j)] * p.score_scale

    return attention_backward
