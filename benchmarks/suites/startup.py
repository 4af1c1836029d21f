"""The host's costs: a launch, a compile, and the start of a process whose cache is warm."""

import importlib
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.case import Candidate, Case, random, tile_candidates, triton_candidates
from benchmarks.programs import for_tilelang, program
from benchmarks.suites.attention import Attention
from benchmarks.suites.gemm import Gemm
from benchmarks.suites.ops import ours


@dataclass
class Add(Case):
    """Timed on the host."""

    title: str = "add"
    n: int = 4096
    tile: int = 1024
    tolerance = 1e-6

    def tensors(self, device):
        a, b, c = (random(device, "float32", self.n) for _ in "abc")
        return SimpleNamespace(a=a, b=b, outputs=[c])

    def reference(self, t):
        return [t.a + t.b]

    def seconds(self, call, t, burst):
        return timing.on_host(call, t.a.device, burst)

    def build(self, library):
        return program(library, "examples.add.add")(self.n, tile=self.tile)

    def candidates(self):
        for library in ("tilewright", "tilelang"):
            yield from tile_candidates(library, self.build, [{}], lambda t: (t.a, t.b, *t.outputs))
        yield from triton_candidates("add", [{"tile": self.tile}], lambda t: (t.a, t.b, *t.outputs))
        yield self.torch_add()

    def torch_add(self):
        return Candidate("vendor", "torch.add(out=)", lambda t: partial(torch.add, t.a, t.b, out=t.outputs[0]))


class DynamicAdd(Add):
    def build(self, library):
        language = importlib.import_module(f"{library}.language")
        return program(library, "examples.add.add")(language.dynamic("n"), tile=self.tile)


class BoundAdd(Add):
    def candidates(self):
        yield Candidate("tilewright", "kernel.bind", lambda t: self.build("tilewright").bind(t.a, t.b, *t.outputs))
        yield self.torch_add()


class EagerAdd(Add):
    def candidates(self):
        for library in ("tilewright", "tilelang"):
            kernel = partial(program, library, "benchmarks.small.eager_add")
            yield Candidate(library, "eager", lambda t, kernel=kernel: partial(kernel(), t.a, t.b))
        yield Candidate("vendor", "torch.add", lambda t: partial(torch.add, t.a, t.b))


class HostGemm(Gemm):
    """A launch that passes tensor maps."""

    unit = "us"

    def __post_init__(self):
        super().__post_init__()
        self.title, self.amount = f"checked launch of a GEMM {self.m}x{self.n}x{self.k}", 1

    def tile_shapes(self, library):
        return super().tile_shapes(library)[:1]

    def seconds(self, call, t, burst):
        return timing.on_host(call, t.a.device, burst)


class HostOp(Case):
    """A ready op on tensors so small that only the host's time counts. It may include finding the gradients."""

    tolerance = 3e-2

    def __init__(self, name, shapes, in_torch, has_gradients):
        self.name, self.shapes, self.in_torch, self.has_gradients = name, shapes, in_torch, has_gradients
        self.title = f"call of ops.{name}{' and of its gradient' * has_gradients}"

    def tensors(self, device):
        inputs = [random(device, "bfloat16", *shape).requires_grad_(self.has_gradients) for shape in self.shapes]
        return SimpleNamespace(inputs=inputs, d_out=random(device, "bfloat16", *self.shapes[0]), outputs=[])

    def call(self, function, t):
        if self.has_gradients:
            return lambda: torch.autograd.grad(function(*t.inputs), t.inputs, t.d_out)
        return partial(function, *t.inputs)

    def reference(self, t):
        wide = SimpleNamespace(inputs=[tensor.float() for tensor in t.inputs], d_out=t.d_out.float())
        results = self.call(self.in_torch, wide)()
        return results if self.has_gradients else [results]

    def seconds(self, call, t, burst):
        return timing.on_host(call, t.d_out.device, burst)

    def candidates(self):
        yield ours(lambda ops, t: self.call(getattr(ops, self.name), t))
        yield Candidate("vendor", "PyTorch", partial(self.call, self.in_torch))


def host_ops():
    work = {
        "matmul": ([(128, 128), (128, 128), (128,)], lambda a, b, bias: torch.addmm(bias, a, b)),
        "layer_norm": ([(2, 64, 128), (128,), (128,)], lambda x, *affine: functional.layer_norm(x, (128,), *affine)),
        "attention": ([(1, 2, 128, 64)] * 3, functional.scaled_dot_product_attention),
    }
    return [HostOp(name, *rest, has_gradients) for name, rest in work.items() for has_gradients in (False, True)]


class NewProcess(Case):
    """Seconds to the first result of each compiler's first candidate, in a process that has PyTorch and CUDA started.

    "cold" finds no such kernel in the cache. Unless it is the `first` kernel, the compiler has built another small one,
    so that it is loaded. "warm" finds what "cold" left, and has to import the compiler.
    """

    unit = "s"

    def __init__(self, name, work, start, first=False):
        self.work, self.start, self.first, self.cache = work, start, first, f"{name}-{first}"
        self.title = f"{start} {name}{', with the import of the compiler' if first else ''}"
        self.tensors, self.reference, self.tolerance = work.tensors, work.reference, work.tolerance

    def before(self, library, device):
        for_tilelang["tl.cuda_compiler"] = "nvrtc"  # its quickest
        if self.start == "cold" and not self.first:
            other = Add(n=512, tile=256)
            next(found for found in other.candidates() if found.library == library).prepare(other.tensors(device))()

    def candidates(self):
        firsts = {}
        for candidate in self.work.candidates():
            firsts.setdefault(candidate.library, candidate)
        return [candidate for library, candidate in firsts.items() if library != "vendor"]


def launch():
    adds = [Add("checked launch"), DynamicAdd("checked launch of a dynamic length"), BoundAdd("bound launch")]
    adds.append(EagerAdd("eager call that allocates"))
    return [*adds, HostGemm(128, 128, 128), *host_ops()]


def compiles():
    work = {"add": Add(), "GEMM": Gemm(4096, 4096, 4096), "attention": Attention(1, 4, 4096, 128)}
    work["causal attention"] = Attention(1, 4, 4096, 128, causal=True)
    cases = [NewProcess(name, case, start) for start in ("cold", "warm") for name, case in work.items()]
    return [NewProcess("add", Add(), "cold", first=True), *cases]
