"""In a pipelined loop, a condition loaded from memory governs the copies and the product of
its own trip, whether no tile, every tile or a scattered few are taken."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def chosen_products(jobs, tiles, size, depth):
    @T.prim_func
    def main(
        lhs: T.Tensor((size, tiles * depth), "float16"),
        rhs: T.Tensor((tiles * depth, size), "float16"),
        score: T.Tensor((jobs, tiles), "int32"),
        dst: T.Tensor((jobs, size, size), "float32"),
    ):
        with T.Kernel(jobs, threads=128) as job:
            left = T.alloc_shared((size, depth), "float16")
            right = T.alloc_shared((depth, size), "float16")
            total = T.alloc_fragment((size, size), "float32")
            T.clear(total)
            for t in T.Pipelined(tiles, num_stages=3):
                level = score[job, t]
                if level > 0:
                    T.copy(lhs[0, t * depth], left)
                    T.copy(rhs[t * depth, 0], right)
                    T.gemm(left, right, total)
            T.copy(total, dst[job, :, :])

    return main


def case():
    tiles, size, depth = 8, 64, 32
    rng = np.random.default_rng(104)
    lhs = rng.integers(-3, 4, (size, tiles * depth)).astype(np.float16)
    rhs = rng.integers(-3, 4, (tiles * depth, size)).astype(np.float16)
    patterns = ["00000000", "11111111", "10000000", "00000001", "01010101", "10010011"]
    score = np.array([[int(c) for c in p] for p in patterns], np.int32)
    a, b = lhs.astype(np.float32), rhs.astype(np.float32)
    want = np.stack([(a * np.repeat(row > 0, depth)) @ b for row in score])
    kernel = chosen_products(len(patterns), tiles, size, depth)
    return kernel, [lhs, rhs, score, np.full_like(want, -7777)], {3: want}
