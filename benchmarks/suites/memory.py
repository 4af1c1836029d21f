"""Work that memory bandwidth bounds, beside a device copy and PyTorch."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn import functional

from benchmarks.case import Candidate, Case, device_copy, random, tile_candidates, triton_candidates
from benchmarks.programs import program

EPS = 1e-5


@dataclass
class Rows(Case):
    kind: str
    """"rms_norm", "layer_norm" or "softmax"."""
    rows: int
    cols: int
    unit = "GB/s"

    def __post_init__(self):
        self.title, self.amount = f"{self.kind} {self.rows}x{self.cols}", 4 * self.rows * self.cols
        self.operands = {"softmax": ["x"], "rms_norm": ["x", "weight"], "layer_norm": ["x", "weight", "bias"]}[
            self.kind
        ]

    def tensors(self, device):
        x, y = (random(device, "bfloat16", self.rows, self.cols) for _ in "xy")
        weight, bias = (random(device, "bfloat16", self.cols) for _ in "wb")
        return SimpleNamespace(x=x, weight=weight, bias=bias, outputs=[y])

    def inputs(self, t):
        return [getattr(t, name) for name in self.operands]

    def pytorch(self, x, *affine):
        return x.softmax(-1) if self.kind == "softmax" else getattr(functional, self.kind)(x, [self.cols], *affine, EPS)

    def reference(self, t):
        return [self.pytorch(*(tensor.float() for tensor in self.inputs(t)))]

    def build(self, library, **shape):
        options = ["bfloat16"] * len(self.operands) + [EPS] * (self.kind != "softmax")
        return program(library, f"ops.{self.kind}.{self.kind}")(self.rows, self.cols, *options, **shape)

    def candidates(self):
        shapes = [{"block_rows": max(1, 8192 // self.cols), "threads": threads} for threads in (128, 256, 512)]
        for library in ("tilewright", "tilelang"):
            yield from tile_candidates(library, self.build, shapes, lambda t: (*self.inputs(t), *t.outputs))
        threads = [{"threads": max(32, self.cols // each)} for each in (16, 32, 64)]
        yield from triton_candidates("rows", threads, lambda t: (self.kind, t.x, t.weight, t.bias, *t.outputs, EPS))
        yield Candidate("vendor", "PyTorch", lambda t: partial(self.pytorch, *self.inputs(t)))
        yield device_copy()


@dataclass
class Elementwise(Case):
    rows: int
    cols: int
    dtype: str
    unit = "GB/s"

    def __post_init__(self):
        self.title = f"loop-only elementwise {self.dtype} {self.rows}x{self.cols}"
        self.amount = 2 * self.rows * self.cols * getattr(torch, self.dtype).itemsize

    def tensors(self, device):
        x, y = (random(device, self.dtype, self.rows, self.cols) for _ in "xy")
        return SimpleNamespace(x=x, outputs=[y])

    def reference(self, t):
        return [t.x.float() * 2 + 1]

    def build(self, library):
        return program(library, "benchmarks.small.scale_and_shift")(self.rows, self.cols, self.dtype)

    def candidates(self):
        yield from tile_candidates("tilewright", self.build, [{}], lambda t: (t.x, *t.outputs))
        yield device_copy()


@dataclass
class ScatterAdd(Case):
    """In place, along the last axis, with random int64 indices."""

    shape: tuple
    index_shape: tuple
    tolerance = 1e-5

    def __post_init__(self):
        self.title = f"scatter-add {'x'.join(map(str, self.index_shape))} into {'x'.join(map(str, self.shape))}"

    def tensors(self, device):
        data, updates = random(device, "float32", *self.shape), random(device, "float32", *self.index_shape)
        indices = torch.randint(self.shape[-1], self.index_shape, device=device)
        return SimpleNamespace(data=data, indices=indices, updates=updates, outputs=[data.clone()])

    def reset(self, t):
        t.outputs[0].copy_(t.data)

    def reference(self, t):
        return [t.data.double().scatter_add(-1, t.indices, t.updates.double()).float()]

    def build(self, library):
        scatter = program(library, "ops.scatter.scatter")
        return scatter(self.shape, self.index_shape, len(self.shape) - 1, "float32", reduction="add", in_place=True)

    def candidates(self):
        yield from tile_candidates("tilewright", self.build, [{}], lambda t: (None, t.indices, t.updates, *t.outputs))
        yield Candidate(
            "vendor", "scatter_add_", lambda t: partial(t.outputs[0].scatter_add_, -1, t.indices, t.updates)
        )


def rms_norm():
    return [Rows("rms_norm", 16384, 8192)]


def rows():
    return [Rows(kind, *shape) for kind in ("layer_norm", "softmax") for shape in ((16384, 8192), (131072, 1024))]


def loops():
    count = 1 << 24
    return [
        Elementwise(16384, 8192, "bfloat16"),
        Elementwise(8191, 8193, "float32"),
        ScatterAdd((count,), (count,)),
        ScatterAdd((count // 16,), (count,)),
        ScatterAdd((4096, 4096), (4096, 4096)),
    ]
