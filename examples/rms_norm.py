"""RMSNorm: a reduction along each row of a tile. The program is in tilewright/ops/programs/rms_norm.py."""

import numpy as np
from harness import check, exact, poisoned, random

from tilewright.ops.programs.rms_norm import rms_norm

if __name__ == "__main__":
    rows, cols = 37, 1000
    x, weight, y = random((rows, cols), "bfloat16"), random(cols, "bfloat16"), poisoned((rows, cols), "bfloat16")

    kernel = rms_norm(rows, cols, "bfloat16", weight_dtype="bfloat16", eps=1e-6, block_rows=4, threads=128)
    kernel(x, weight, y)

    want = exact(x) / np.sqrt(np.mean(exact(x) ** 2, axis=1, keepdims=True) + 1e-6) * exact(weight)
    check(f"RMSNorm {rows}x{cols}", y, want, 5e-3)
