"""The grid barrier, alone and in a solver. Both use one block for each SM of an H100."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from benchmarks.case import Candidate, Case, random, tile_candidates
from benchmarks.programs import program


@dataclass
class Barrier(Case):
    blocks: int = 132
    amount: int = 1000
    tolerance = 0

    def __post_init__(self):
        self.title = f"one grid barrier, {self.blocks} blocks"

    def tensors(self, device):
        x, mail, y = (random(device, "float32", self.blocks, 128) for _ in "xmy")
        return SimpleNamespace(x=x, outputs=[mail, y])

    def reference(self, t):
        return [t.x, t.x.roll(-1, 0)]

    def build(self, library):
        return program(library, "benchmarks.small.barriers")(self.blocks, self.amount)

    def candidates(self):
        for library in ("tilewright", "tilelang"):
            yield from tile_candidates(library, self.build, [{}], lambda t: (t.x, *t.outputs))


@dataclass
class Solver(Case):
    side: int
    rounds: int = 50
    blocks: int = 132
    shift = 0.01  # slow to converge, so that a sweep which is missed or reads stale values shows in the answer
    tolerance = 1e-4

    def __post_init__(self):
        self.title, self.amount = f"one Jacobi sweep on {self.side}x{self.side}", 2 * self.rounds

    def tensors(self, device):
        b, x, spare = (random(device, "float32", self.side, self.side) for _ in "bxs")
        return SimpleNamespace(b=b, spare=spare, outputs=[x])

    def reset(self, t):
        t.outputs[0].zero_()
        t.spare.fill_(float("nan"))

    def reference(self, t):
        x = torch.zeros_like(t.b)
        for _ in range(2 * self.rounds):
            x = torch.nn.functional.pad(x, (1, 1, 1, 1))
            x = (t.b + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / (4 + self.shift)
        return [x]

    def build(self, library):
        return program(library, "examples.solver.solve")(self.side, self.shift, self.rounds, self.blocks)

    def launch_each_sweep(self, t):
        sweep = program("tilewright", "examples.solver.one_sweep")(self.side, self.shift, self.blocks)
        sweeps = [sweep.bind(t.b, *t.outputs, t.spare), sweep.bind(t.b, t.spare, *t.outputs)] * self.rounds

        def call():
            for launch in sweeps:
                launch()

        return call

    def candidates(self):
        for library in ("tilewright", "tilelang"):
            yield from tile_candidates(library, self.build, [{}], lambda t: (t.b, *t.outputs, t.spare))
        yield Candidate("tilewright", "bound launches", self.launch_each_sweep, side="launch-per-sweep")


def cases():
    return [Barrier(), Solver(256), Solver(1024)]
