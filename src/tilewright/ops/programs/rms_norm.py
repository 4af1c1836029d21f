"""Root-mean-square normalisation of rows, each held in registers so that it is read once."""

import tilewright
import tilewright.language as T


@tilewright.jit
def rms_norm(rows, cols, dtype="bfloat16", weight_dtype=None, eps=1e-6, block_rows=1, threads=256):
    """Y = X / sqrt(mean(X^2) + eps) * weight. `rows` may be None. With no `weight_dtype`, pass None for the weight."""
    rows = T.dynamic("rows") if rows is None else rows

    @T.prim_func
    def rms_norm(
        X: T.Tensor((rows, cols), dtype),
        weight: T.Tensor((cols,), weight_dtype or dtype),
        Y: T.Tensor((rows, cols), dtype),
    ):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=threads) as block:
            x = T.alloc_fragment((block_rows, cols), dtype)
            squares = T.alloc_fragment((block_rows, cols), "float32")
            factor = T.alloc_fragment((block_rows,), "float32")

            T.copy(X[block * block_rows, 0], x)
            for i, j in T.Parallel(block_rows, cols):
                squares[i, j] = T.cast(x[i, j], "float32") * x[i, j]
            T.reduce_sum(squares, factor, dim=1)
            for i in T.Parallel(block_rows):
                factor[i] = T.rsqrt(factor[i] / cols + eps)
            for i, j in T.Parallel(block_rows, cols):
                x[i, j] = x[i, j] * factor[i] * (weight[j] if weight_dtype else 1)
            T.copy(x, Y[block * block_rows, 0])

    return rms_norm
