"""No extent is a multiple of its tile and no row is 16-byte aligned: tile loads read zeros
past an edge, and tile stores reach neither the next row nor the next plane."""

import numpy as np

import tilewright
import tilewright.language as T


@tilewright.jit
def product(m, n, k):
    @T.prim_func
    def main(
        lhs: T.Tensor((m, k), "float16"),
        rhs: T.Tensor((k, n), "float16"),
        dst: T.Tensor((3, m, n), "float32"),
    ):
        with T.Kernel(T.ceildiv(m, 64), T.ceildiv(n, 64), threads=128) as (p, q):
            left = T.alloc_shared((64, 32), "float16")
            right = T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for t in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                T.copy(lhs[p * 64, t * 32], left)
                T.copy(rhs[t * 32, q * 64], right)
                T.gemm(left, right, total)
            T.copy(total, dst[1, p * 64, q * 64])

    return main


def case():
    m, n, k = 71, 131, 101
    rng = np.random.default_rng(106)
    lhs = rng.integers(-3, 4, (m, k)).astype(np.float16)
    rhs = rng.integers(-3, 4, (k, n)).astype(np.float16)
    dst = np.full((3, m, n), -7777, np.float32)
    want = dst.copy()
    want[1] = lhs.astype(np.float32) @ rhs.astype(np.float32)
    return product(m, n, k), [lhs, rhs, dst], {2: want}
