"""Times the interpreter, with its checks on, after checking each result: python -m benchmarks.interpreter

It needs no GPU. A time covers tracing the program and one call. On a busy machine, CPU time is the steadier figure.
"""

import argparse
import os
import platform
import time

import numpy as np

from tilewright.ops.programs.attention import attention
from tilewright.ops.programs.attention_problem import AttentionProblem
from tilewright.ops.programs.gemm import gemm


def random(*shape, count):
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32).astype(np.float16)


def product(block_m, block_n, block_k):
    a, b, c = random(1024, 1024, count=3)

    def run():
        gemm(1024, 1024, 1024, "float16", block_m=block_m, block_n=block_n, block_k=block_k)(a, b, c, None, None)

    return f"GEMM 1024^3, tiles {block_m}x{block_n}x{block_k}", run, c, a.astype("f4") @ b.astype("f4").T


def flash_attention(block):
    q, k, v, out = random(1, 4, 1024, 64, count=4)
    weights = np.exp(q.astype("f4") @ k.astype("f4").swapaxes(-1, -2) / 8)

    def run():
        problem = AttentionProblem(1, 4, 4, 1024, 1024, 64, "float16")
        attention(problem, block_m=block, block_n=block, threads=2 * block)(q, k, v, out, None, None, None)

    expected = weights / weights.sum(axis=-1, keepdims=True) @ v.astype("f4")
    return f"attention B1 H4 S1024 D64, tiles {block}x{block}", run, out, expected


def main():
    argparse.ArgumentParser("python -m benchmarks.interpreter", description=__doc__).parse_args()
    how = f"simulated for {arch}" if (arch := os.environ.get("TILEWRIGHT_SIMULATE")) else "as written"
    print(f"{how}; {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, NumPy {np.__version__}")
    for title, run, got, expected in (product(128, 128, 32), product(64, 64, 32), *map(flash_attention, (128, 64))):
        wall, cpu = time.perf_counter(), time.process_time()
        run()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if not (error := np.linalg.norm(got - expected) / np.linalg.norm(expected)) < 2e-3:
            raise SystemExit(f"{title}: WRONG, the relative error is {error:.2g}")
        print(f"{title:<44}{wall:6.2f} s{cpu:8.2f} s of CPU")


if __name__ == "__main__":
    main()
