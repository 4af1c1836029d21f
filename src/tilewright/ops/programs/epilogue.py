"""What becomes of a quantised product's sums, also where several blocks each sum a part of K."""

from dataclasses import dataclass

import tilewright.language as T

from .gemm import ACTIVATIONS

MERGED_COLUMNS = 512


@dataclass(frozen=True)
class Epilogue:
    """`activation(scale * sum + bias)`."""

    out_dtype: str = "bfloat16"
    scaled: bool = False
    bias_dtype: str | None = None
    activation: str | None = None

    def apply(self, total, column, scale, bias):
        total = total * scale[0] if self.scaled else total
        total = total + bias[column] if self.bias_dtype else total
        return ACTIVATIONS[self.activation](total) if self.activation else total


@T.macro
def merge(parts, C, epilogue, scale, bias):
    """A launch that adds the blocks' sums in their order, so that every run gives the same bits.

    It starts early if the launch before it calls `T.pdl_trigger`.
    """
    across = T.ceildiv(C.shape[1], MERGED_COLUMNS)
    with T.Kernel(across * C.shape[0], threads=128) as block:
        T.pdl_sync()
        i = block // across
        for at in T.Parallel(MERGED_COLUMNS):
            j = block % across * MERGED_COLUMNS + at
            C[i, j] = epilogue.apply(sum(parts[split, i, j] for split in list(range(parts.shape[0]))), j, scale, bias)
