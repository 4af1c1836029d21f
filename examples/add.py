"""The smallest kernel: each block adds one tile of two vectors."""

import tilewright
import tilewright.language as T


@tilewright.jit
def add(n, dtype="float32", tile=1024, threads=128):
    @T.prim_func
    def add(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype), C: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, tile), threads=threads) as block:
            for i in T.Parallel(tile):
                # The last tile hangs over the end, where reads give zero and writes are dropped.
                C[block * tile + i] = A[block * tile + i] + B[block * tile + i]

    return add


if __name__ == "__main__":
    from harness import check, exact, poisoned, random

    n = 5003
    a, b, c = random(n, "float32"), random(n, "float32"), poisoned(n, "float32")
    add(n)(a, b, c)
    check(f"add {n}", c, exact(a) + exact(b), 1e-7)
