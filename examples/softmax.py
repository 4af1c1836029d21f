"""Softmax, with whole rows in registers and tile by tile. The programs are in tilewright/ops/programs/softmax.py."""

import numpy as np
from harness import check, exact, poisoned, random

from tilewright.ops.programs.softmax import long_softmax, softmax

if __name__ == "__main__":
    rows, cols = 11, 777
    x = random((rows, cols), "float32")
    want = np.exp(exact(x)) / np.exp(exact(x)).sum(axis=1, keepdims=True)

    kernels = {
        "whole rows": softmax(rows, cols, "float32", block_rows=4, threads=128),
        "tile by tile": long_softmax(rows, cols, "float32", block_cols=256, threads=128),
    }
    for title, kernel in kernels.items():
        y = poisoned((rows, cols), "float32")
        kernel(x, y)
        check(f"softmax {rows}x{cols}, {title}", y, want, 1e-5)
