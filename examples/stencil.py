"""Heat diffusion from plain loops. With no T.Kernel, each parallel loop becomes a launch of its own, in order."""

import tilewright
import tilewright.language as T


@tilewright.jit
def diffuse(rows, cols, rate=0.2):
    """One step inside the border of `heat`, which keeps its values."""

    @T.prim_func
    def diffuse(heat: T.Tensor((rows, cols), "float32"), flow: T.Tensor((rows - 2, cols - 2), "float32")):
        for i, j in T.Parallel(rows - 2, cols - 2):
            around = heat[i, j + 1] + heat[i + 2, j + 1] + heat[i + 1, j] + heat[i + 1, j + 2]
            flow[i, j] = around - 4 * heat[i + 1, j + 1]
        for i, j in T.Parallel(rows - 2, cols - 2):
            heat[i + 1, j + 1] += rate * flow[i, j]

    return diffuse


if __name__ == "__main__":
    from harness import check, exact, poisoned, random

    rows, cols, steps = 45, 67, 3
    heat, flow = random((rows, cols), "float32"), poisoned((rows - 2, cols - 2), "float32")
    want = exact(heat)
    for _ in range(steps):
        diffuse(rows, cols)(heat, flow)
        around = want[:-2, 1:-1] + want[2:, 1:-1] + want[1:-1, :-2] + want[1:-1, 2:]
        want[1:-1, 1:-1] += 0.2 * (around - 4 * want[1:-1, 1:-1])
    check(f"{steps} steps of diffusion on {rows}x{cols}", heat, want, 1e-6)
