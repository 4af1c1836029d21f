"""The norms of rows of 16-bit elements that start at no multiple of 16 bytes.

A block holds a row from up to seven elements before its start, so that it moves whole vectors. It takes many rows
that are equally far off, and shifts the weight and the bias by as much once for them all.
"""

import tilewright
import tilewright.language as T

VECTOR, STAGES = 8, 3


def span_of(cols: int) -> int:
    return (cols + 2 * VECTOR - 2) // VECTOR * VECTOR


@tilewright.jit
def odd_norm(rows, cols, dtype="bfloat16", weight_dtype=None, bias_dtype=None, eps=1e-5, centre=True, threads=128):
    """As `staged_norm`. The grid is of so many `groups` of eight blocks."""
    rows = T.dynamic("rows") if rows is None else rows
    span = span_of(cols)

    def in_row(j, early):
        """In such words that only the first and the last vectors have a test to make."""
        return T.And(T.Or(j >= VECTOR, j >= early), T.Or(j < cols, j < early + cols))

    @T.prim_func
    def odd_norm(
        X: T.Tensor((rows, cols), dtype),
        weight: T.Tensor((cols,), weight_dtype or dtype),
        bias: T.Tensor((cols,), bias_dtype or dtype),
        Y: T.Tensor((rows, cols), dtype),
        groups: T.uint16,
    ):
        flat_x, flat_y = T.view(X, (rows * cols,)), T.view(Y, (rows * cols,))
        blocks = T.int32(groups) * VECTOR
        with T.Kernel(blocks, threads=threads) as block:
            weights, biases = (T.alloc_shared((span,), kind or dtype) for kind in (weight_dtype, bias_dtype))
            held = T.alloc_shared((span,), dtype)
            x, squares = T.alloc_fragment((span,), "float32"), T.alloc_fragment((span,), "float32")
            mean, factor = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "float32")

            early = block * cols % VECTOR
            if weight_dtype:
                T.copy(weight[-early], weights)
            if bias_dtype:
                T.copy(bias[-early], biases)
            for step in T.Pipelined(T.ceildiv(rows - block, blocks), num_stages=STAGES):
                start = (T.int64(step) * blocks + block) * cols // VECTOR * VECTOR
                T.copy(flat_x[start], held)
                T.copy(held, x)
                for j in T.Parallel(span):
                    x[j] = T.if_then_else(in_row(j, early), x[j], 0)
                if centre:
                    T.reduce_sum(x, mean, dim=0)
                    mean[0] /= cols
                    for j in T.Parallel(span):
                        x[j] = T.if_then_else(in_row(j, early), x[j] - mean[0], 0)
                for j in T.Parallel(span):
                    squares[j] = x[j] * x[j]
                T.reduce_sum(squares, factor, dim=0)
                factor[0] = T.rsqrt(factor[0] / cols + eps)
                for j in T.Parallel(span):
                    x[j] = x[j] * factor[0] * (weights[j] if weight_dtype else 1) + (biases[j] if bias_dtype else 0)
                for j in T.Parallel(span):
                    if j >= early and j < early + cols:
                        flat_y[start + j] = x[j]

    return odd_norm
