"""The norms of rows of 16-bit elements that start at no multiple of 16 bytes.

A row's body starts at its first aligned element, and moves in whole vectors. The few elements before and after the
body are held apart, so that nothing needs a mask.
"""

import tilewright
import tilewright.language as T

VECTOR = 8


@T.macro
def sum_both(body, ends, total):
    T.reduce_sum(body, total, dim=0)
    T.reduce_sum(ends, total, dim=0, clear=False)


@tilewright.jit
def odd_norm(rows, cols, dtype="bfloat16", weight_dtype=None, bias_dtype=None, eps=1e-5, centre=True, threads=128):
    """Layer normalisation, or without `centre` the root-mean-square one. The rest is as in `layer_norm`."""
    rows = T.dynamic("rows") if rows is None else rows
    inner = (cols - VECTOR + 1) // VECTOR * VECTOR
    outer = cols - inner

    @T.prim_func
    def odd_norm(
        X: T.Tensor((rows, cols), dtype),
        weight: T.Tensor((cols,), weight_dtype or dtype),
        bias: T.Tensor((cols,), bias_dtype or dtype),
        Y: T.Tensor((rows, cols), dtype),
    ):
        flat_x, flat_y = T.view(X, (rows * cols,)), T.view(Y, (rows * cols,))
        with T.Kernel(rows, threads=threads) as row:
            loaded_body, loaded_ends = (T.alloc_fragment((size,), dtype) for size in (inner, outer))
            body, body_squares = (T.alloc_fragment((inner,), "float32") for _ in range(2))
            ends, end_squares = (T.alloc_fragment((outer,), "float32") for _ in range(2))
            mean, factor = (T.alloc_fragment((1,), "float32") for _ in range(2))
            start, head = T.ceildiv(T.int64(row) * cols, VECTOR) * VECTOR, -(row % VECTOR * cols) % VECTOR

            def column(j):
                return T.if_then_else(j < head, j, inner + j)

            def result(x, at):
                return x * factor[0] * (weight[at] if weight_dtype else 1) + (bias[at] if bias_dtype else -0.0)

            for j in T.Parallel(outer):
                loaded_ends[j] = X[row, column(j)]
            T.copy(flat_x[start], loaded_body)
            T.copy(loaded_ends, ends)  # converting waits for a load, so it comes after them all
            T.copy(loaded_body, body)
            if centre:
                sum_both(body, ends, mean)
                mean[0] /= cols
            for part, squares in ((body, body_squares), (ends, end_squares)):
                for j in T.Parallel(*part.shape):
                    if centre:
                        part[j] -= mean[0]
                    squares[j] = part[j] * part[j]
            sum_both(body_squares, end_squares, factor)
            factor[0] = T.rsqrt(factor[0] / cols + eps)
            for j in T.Parallel(inner):
                flat_y[start + j] = result(body[j], head + j)
            for j in T.Parallel(outer):
                Y[row, column(j)] = result(ends[j], column(j))

    return odd_norm
