"""A four-stage pipelined loop whose trip count is read at run time runs exactly that many
trips: zero, one, fewer than the stages, or more. It neither hangs nor adds a tile."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def partial_products(jobs, tiles, size, depth):
    @T.prim_func
    def main(
        lhs: T.Tensor((size, tiles * depth), "float16"),
        rhs: T.Tensor((tiles * depth, size), "float16"),
        trips: T.Tensor((jobs,), "int32"),
        dst: T.Tensor((jobs, size, size), "float32"),
    ):
        with T.Kernel(jobs, threads=128) as job:
            left = T.alloc_shared((size, depth), "float16")
            right = T.alloc_shared((depth, size), "float16")
            total = T.alloc_fragment((size, size), "float32")
            T.clear(total)
            for t in T.Pipelined(trips[job], num_stages=4):
                T.copy(lhs[0, t * depth], left)
                T.copy(rhs[t * depth, 0], right)
                T.gemm(left, right, total)
            T.copy(total, dst[job, :, :])

    return main


def case():
    tiles, size, depth = 7, 64, 32
    rng = np.random.default_rng(103)
    lhs = rng.integers(-3, 4, (size, tiles * depth)).astype(np.float16)
    rhs = rng.integers(-3, 4, (tiles * depth, size)).astype(np.float16)
    trips = np.array([2, 0, 7, 1, 4, 3, 5], np.int32)
    a, b = lhs.astype(np.float32), rhs.astype(np.float32)
    want = np.stack([a[:, : n * depth] @ b[: n * depth] for n in trips])
    kernel = partial_products(len(trips), tiles, size, depth)
    return kernel, [lhs, rhs, trips, np.full_like(want, -7777)], {3: want}
