"""A @ B.T on tensor cores, at sizes that no tile divides. The program is in tilewright/ops/programs/gemm.py."""

from harness import check, exact, has_large_tiles, on_gpu, poisoned, random

from tilewright.ops.programs.gemm import gemm


def run(m, n, k):
    a, b, c = random((m, k), "bfloat16"), random((n, k), "bfloat16"), poisoned((m, n), "bfloat16")

    block_k = 64 if has_large_tiles() else 32
    kernel = gemm(m, n, k, "bfloat16", block_m=128, block_n=128, block_k=block_k, stages=3, threads=256)
    kernel(a, b, c, None, None)  # no scale and no bias

    check(f"GEMM {m}x{n}x{k}", c, exact(a) @ exact(b).T, 5e-3)
    return kernel


if __name__ == "__main__":
    # Hopper's TMA can load the first of each pair. The second has rows that are not a multiple of 16 bytes.
    for sizes in [(1000, 776, 328), (1000, 777, 333)] if on_gpu() else [(200, 136, 264), (100, 137, 77)]:
        run(*sizes)
