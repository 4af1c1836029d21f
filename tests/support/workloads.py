"""One kernel for each way of launching: plain, persistent, drawing tiles from a counter, and cooperative."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import scale_program
from tilewright.ops.programs.attention import attention
from tilewright.ops.programs.attention_problem import AttentionProblem
from tilewright.ops.programs.gemm import gemm

ROUNDS = 5


def rotate_program():
    """Each round, every block hands its row to the next, and adds one."""
    blocks = T.dynamic("blocks")
    rows = (blocks, 128)

    @T.prim_func
    def rotate(src: T.Tensor(rows, "float32"), dst: T.Tensor(rows, "float32"), spare: T.Tensor(rows, "float32")):
        with T.Kernel(blocks, threads=128) as block:
            for i in T.Parallel(128):
                dst[block, i] = src[block, i]
            for _ in T.serial(ROUNDS):
                for i in T.Parallel(128):
                    spare[(block + 1) % blocks, i] = dst[block, i] + 1
                T.sync_grid()
                for i in T.Parallel(128):
                    dst[block, i] = spare[block, i]
                T.sync_grid()

    return rotate


@dataclass
class Workload:
    """`arguments` makes fresh random inputs, and an output full of NaN. `want` gives that output from them."""

    kernel: Callable
    arguments: Callable
    output: int
    want: Callable
    tolerance: float = 0

    def refill(self, arguments):
        """New inputs at the same addresses."""
        for old, new in zip(arguments, self.arguments()):
            if old is not None:
                old.copy_(new)

    def check(self, arguments):
        import torch

        got, want = arguments[self.output].float(), self.want(*arguments).float()
        torch.testing.assert_close(got, want, atol=self.tolerance, rtol=self.tolerance)


def workload(name, device="cuda"):
    """On the GPU, persistent blocks take several tiles each. On the CPU, sizes are as small as can be."""
    torch = pytest.importorskip("torch")
    large = device == "cuda"

    def random(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=device, dtype=dtype)

    def unwritten(*shape, dtype=torch.bfloat16):
        return torch.full(shape, torch.nan, device=device, dtype=dtype)

    if name == "plain":
        n, single = 100_003 if large else 70, {"dtype": torch.float32}
        kernel = tilewright.compile(scale_program(T.dynamic("n")))
        return Workload(kernel, lambda: (random(n, **single), unwritten(n, **single)), 1, lambda x, _: x * 2)
    if name == "persistent":
        m, n, k = (2560, 2048, 256) if large else (128, 256, 256)
        return Workload(
            gemm(m, n, k, block_n=128, stages=3),
            lambda: (random(m, k), random(n, k), unwritten(m, n), None, None),
            2,
            lambda a, b, *_: a.float() @ b.float().T,
            1e-2,
        )
    if name == "counter":
        shape = batch, heads, seq, dim = (4, 12, 1024, 64) if large else (1, 1, 256, 64)
        return Workload(
            attention(AttentionProblem(batch, heads, heads, seq, seq, dim, causal=True), block_n=64),
            lambda: (random(*shape), random(*shape), random(*shape), unwritten(*shape), None, None, None),
            3,
            lambda q, k, v, *_: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            2e-2,
        )
    shape = (40 if large else 3, 128)
    return Workload(
        tilewright.compile(rotate_program()),
        lambda: (
            (random(*shape).float() * 100).round(),
            *(unwritten(*shape, dtype=torch.float32) for _ in range(2)),
        ),
        1,
        lambda src, *_: src.roll(ROUNDS, 0) + ROUNDS,
    )


NAMES = ("plain", "persistent", "counter", "cooperative")
