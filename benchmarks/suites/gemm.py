"""A @ B.T beside cuBLAS."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch

from benchmarks.case import Candidate, Case, random, tile_candidates, triton_candidates
from benchmarks.programs import program

# Tile shapes as (block_m, block_n, block_k, stages, threads), and for Triton whether the kernel is persistent.
FIELDS = ("block_m", "block_n", "block_k", "stages", "threads", "persistent")
LARGE = {
    "tilewright": [(128, 256, 64, 4, 256), (128, 256, 64, 3, 256), (256, 128, 64, 4, 256), (128, 128, 64, 5, 256)],
    "tilelang": [(128, 256, 64, 3, 256), (128, 256, 64, 4, 256), (128, 128, 64, 3, 128)],
    "triton": [(128, 256, 64, 3, 256, True), (128, 256, 64, 4, 256), (128, 128, 64, 5, 256, True)],
}
# These fill the last wave at sizes between the powers of two. Triton's tiles cannot have such sides.
UNEVEN = [(128, 192, 64, 4, 256), (192, 96, 64, 4, 384), (192, 192, 64, 3, 384)]
SMALL = {
    "tilewright": [
        *[(64, 128, 64, 8, 128), (64, 128, 128, 4, 128), (64, 128, 128, 4, 256), (128, 64, 128, 4, 256)],
        *[(64, 64, 128, 6, 128), (64, 32, 128, 8, 128), (128, 128, 64, 5, 256)],
    ],
    "tilelang": [(64, 128, 128, 4, 128), (64, 64, 128, 6, 128), (128, 128, 64, 4, 256)],
    "triton": [(64, 128, 128, 4, 128), (64, 64, 128, 6, 128), (128, 128, 64, 4, 256)],
}
SKINNY = {
    "tilewright": [(64, 64, 128, 6, 128), (64, 64, 256, 3, 128), (64, 64, 64, 12, 128), (64, 32, 256, 4, 128)],
    "tilelang": [(64, 64, 128, 6, 128), (64, 64, 256, 3, 128), (64, 32, 256, 4, 128)],
    "triton": [(64, 64, 128, 6, 128), (64, 64, 256, 3, 128), (64, 32, 256, 4, 128)],
}


@dataclass
class Gemm(Case):
    m: int
    n: int
    k: int
    dtype: str = "bfloat16"
    unit = "TFLOP/s"

    def __post_init__(self):
        self.fp8 = self.dtype.startswith("float8")
        self.out_dtype = "bfloat16" if self.fp8 else self.dtype
        self.title, self.amount = f"{self.dtype} {self.m}x{self.n}x{self.k}", 2 * self.m * self.n * self.k
        self.tolerance = 3e-2 if self.fp8 else 5e-3  # fp8 tensor cores keep fewer bits of the sum

    def tensors(self, device):
        a, b = random(device, self.dtype, self.m, self.k), random(device, self.dtype, self.n, self.k)
        return SimpleNamespace(a=a, b=b, outputs=[random(device, self.out_dtype, self.m, self.n)])

    def reference(self, t):
        return [t.a.float() @ t.b.float().T]

    def tile_shapes(self, library):
        table = SKINNY if self.m <= 64 else SMALL if self.m * self.n <= 1024**2 else LARGE
        uneven = UNEVEN * (self.n % 192 == 0 and library != "triton")
        shapes = [dict(zip(FIELDS, shape)) for shape in table[library] + uneven]
        return [shape | {"block_k": shape["block_k"] * (1 + self.fp8)} for shape in shapes]

    def build(self, library, **shape):
        return program(library, "ops.gemm.gemm")(self.m, self.n, self.k, self.dtype, self.out_dtype, **shape)

    def cublas(self, t, fast=True):
        """By default without promoting the sums of fp8, like the tile programs."""
        if not self.fp8:
            return partial(torch.mm, t.a, t.b.T, out=t.outputs[0])
        one = torch.ones((), device=t.a.device)
        return partial(torch._scaled_mm, t.a, t.b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=fast)

    def candidates(self):
        for library in ("tilewright", "tilelang"):
            shapes = self.tile_shapes(library)
            yield from tile_candidates(library, self.build, shapes, lambda t: (t.a, t.b, *t.outputs, None, None))
        yield from triton_candidates("gemm", self.tile_shapes("triton"), lambda t: (t.a, t.b, *t.outputs))
        yield Candidate("vendor", "cuBLAS", self.cublas)


class FourStages(Gemm):
    """With the depth that a user would write, which the compiler has to raise."""

    def tile_shapes(self, library):
        return [dict(zip(FIELDS, (*tile, 64, 4, 128))) for tile in ((64, 128), (128, 64))]


def four_stages():
    return [FourStages(1024, 1024, 1024)]


class SmallGrid(Gemm):
    """With tiles that leave half the card idle, so that the compiler has to share K out."""

    def tile_shapes(self, library):
        return [dict(zip(FIELDS, (min(self.m, 128), side, 64, 4, 128))) for side in (64, 128)]


def small_grids():
    return [SmallGrid(64, 2048, 7168), SmallGrid(128, 1024, 8192), SmallGrid(512, 512, 16384)]


def odd_rows():
    return [Gemm(4096, 4096, 333)]


def shapes():
    return [*(Gemm(n, n, n) for n in (1024, 2048, 4096, 8192)), Gemm(4096, 14336, 4096), Gemm(64, 8192, 8192)]


def fp8():
    return [Gemm(8192, 8192, 8192, "float8_e4m3fn")]


def sweep():
    return [Gemm(n, n, n) for n in (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)]
