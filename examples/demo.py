"""What `make demo` runs: GEMM and attention, checked, and then timed beside PyTorch or compiled to real cubins."""

import statistics
import time

import flash_attention
import gemm
from harness import check, exact, has_large_tiles, on_gpu

from tilewright.ops.programs.attention import attention
from tilewright.ops.programs.attention_problem import AttentionProblem
from tilewright.ops.programs.gemm import gemm as gemm_program
from tilewright.profiler import do_bench


def race(title, flops, ours, theirs):
    # The sides take turns, because a card slows down as it warms up.
    rounds = [[do_bench(side, warmup=3, rep=15, return_mode="median") for side in (ours, theirs)] for _ in range(5)]
    ours, theirs = (flops / statistics.median(milliseconds) / 1e9 for milliseconds in zip(*rounds))
    print(f"{title}: Tilewright {ours:.0f} TFLOP/s, PyTorch {theirs:.0f} TFLOP/s, ratio {ours / theirs:.2f}")


def time_on_the_gpu():
    import torch
    from torch.nn.functional import scaled_dot_product_attention as torch_attention

    large = has_large_tiles()
    dtype = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"  # what its tensor cores take

    size = 4096
    a, b, c = torch.randn(3, size, size, device="cuda", dtype=getattr(torch, dtype))
    product = gemm_program(size, size, size, dtype, **({} if large else {"block_n": 128, "block_k": 32, "stages": 3}))
    product(a, b, c, None, None)
    title = f"GEMM {size}x{size}x{size}"
    check(title, c, exact(a @ b.T), 1e-2)
    race(title, 2 * size**3, lambda: product(a, b, c, None, None), lambda: torch.mm(a, b.T, out=c))

    batch, heads, seq, dim = 4, 16, 4096, 128
    q, k, v, out = torch.randn(4, batch, heads, seq, dim, device="cuda", dtype=getattr(torch, dtype))
    problem = AttentionProblem(batch, heads, heads, seq, seq, dim, dtype, causal=True)
    attend = attention(problem, **({} if large else {"block_n": 32}))
    attend(q, k, v, out, None, None, None)
    title = f"causal attention B{batch} H{heads} S{seq} D{dim}"
    check(title, out, exact(torch_attention(q, k, v, is_causal=True)), 2e-2)
    flops = 2 * batch * heads * seq**2 * dim
    race(title, flops, lambda: attend(q, k, v, out, None, None, None), lambda: torch_attention(q, k, v, is_causal=True))


def compile_without_a_gpu(kernels):
    print("\nNo GPU was used, so nothing was timed. The same kernels, compiled to real GPU binaries:")
    for title, kernel in kernels.items():
        for arch in ("sm_80", "sm_90a"):
            start = time.perf_counter()
            cubin = kernel.cubin(arch)
            print(f"{title} for {arch}: a cubin of {len(cubin):,} bytes in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    kernels = {"GEMM": gemm.run(200, 136, 264), "attention": flash_attention.run(1, 2, 300, 64, causal=True)}
    if on_gpu():
        time_on_the_gpu()
    else:
        compile_without_a_gpu(kernels)
