"""Jacobi's method for (shift - Laplacian) x = b on a square, with every sweep in one launch.

A sweep reads what other blocks wrote in the sweep before, so T.sync_grid() stands between them. It needs all blocks on
the GPU at once: the grid is small, and each block takes several tiles.
"""

import tilewright
import tilewright.language as T


@T.macro
def sweep(b, old, new, shift, block, blocks, tile):
    side = b.shape[0]
    for turn in T.serial(T.ceildiv(side * side, blocks * tile)):
        for offset in T.Parallel(tile):
            point = (turn * blocks + block) * tile + offset
            i, j = point // side, point % side
            # Reads past an edge give zero, which is the boundary condition.
            new[i, j] = (b[i, j] + old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]) / (4 + shift)


@tilewright.jit
def solve(side, shift, rounds, blocks, tile=1024, threads=1024):
    """Improves `x` by two sweeps a round, in one launch."""
    square = (side, side)

    @T.prim_func
    def solve(b: T.Tensor(square, "float32"), x: T.Tensor(square, "float32"), spare: T.Tensor(square, "float32")):
        with T.Kernel(blocks, threads=threads) as block:
            for _ in T.serial(rounds):
                sweep(b, x, spare, shift, block, blocks, tile)
                T.sync_grid()
                sweep(b, spare, x, shift, block, blocks, tile)
                T.sync_grid()

    return solve


@tilewright.jit
def one_sweep(side, shift, blocks, tile=1024, threads=1024):
    """The same sweep as a launch of its own, for comparison."""
    square = (side, side)

    @T.prim_func
    def one_sweep(b: T.Tensor(square, "float32"), old: T.Tensor(square, "float32"), new: T.Tensor(square, "float32")):
        with T.Kernel(blocks, threads=threads) as block:
            sweep(b, old, new, shift, block, blocks, tile)

    return one_sweep


if __name__ == "__main__":
    import numpy as np
    from harness import array, check, exact, poisoned, random

    side, shift, rounds, sizes = 27, 8.0, 7, {"blocks": 3, "tile": 128, "threads": 128}
    b, spare = random((side, side), "float32"), poisoned((side, side), "float32")
    line = 2 * np.eye(side) - np.eye(side, k=1) - np.eye(side, k=-1)
    matrix = shift * np.eye(side * side) + np.kron(line, np.eye(side)) + np.kron(np.eye(side), line)
    want = np.linalg.solve(matrix, exact(b).ravel()).reshape(side, side)

    x = array(np.zeros((side, side)), "float32")
    solve(side, shift, rounds, **sizes)(b, x, spare)
    check(f"Jacobi on {side}x{side} in one launch", x, want, 1e-5)

    x, kernel = array(np.zeros((side, side)), "float32"), one_sweep(side, shift, **sizes)
    for _ in range(rounds):
        kernel(b, x, spare)
        kernel(b, spare, x)
    check(f"Jacobi on {side}x{side} in {2 * rounds} launches", x, want, 1e-5)
