"""A ring between roles. Each stage has a `full` barrier and an `empty` one, and each role keeps its own place."""

from __future__ import annotations

from dataclasses import replace

from tilewright._records import Value
from tilewright.ir.arithmetic import TRUE, ZERO, all_of, cast, equal, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import INDEX, INT32, UINT64
from tilewright.ir.expr import Const, Expr, Load, Var
from tilewright.ir.statements import Block, Let, Stmt, Store
from tilewright.ir.traverse import branch
from tilewright.nvidia.base import WARP
from tilewright.nvidia.mbarrier import MbarrierArrive, MbarrierWait
from tilewright.nvidia.sync import WarpBarrier
from tilewright.passes.rewriting import local


class Channel(Value):
    """A ring's barriers, and the variables that hold a role's place in it."""

    stages: int
    full: Buffer
    empty: Buffer
    stage: Load
    """The one that was taken last."""
    lap: Load

    @staticmethod
    def named(name: str, stages: int, fillers: int, readers: int) -> Channel:
        full, empty = (
            Buffer(f"{name}_{state}", (Const(stages),), UINT64, Scope.SHARED, arrive_counts=(count,) * stages)
            for state, count in (("full", fillers), ("empty", readers))
        )
        return Channel(stages, full, empty, *(local(f"{name}_{what}", (), INT32).load() for what in ("last", "lap")))

    def other_place(self) -> Channel:
        """For a thread that both fills the ring and reads it."""
        return replace(self, stage=replace(self.stage.buffer).load(), lap=replace(self.lap.buffer).load())

    def start(self, origin: Stmt) -> Block:
        """At the end of the lap before the first."""
        ends = ((self.stage, self.stages - 1), (self.lap, 1))
        return tuple(Store(variable, Const(value, INT32), at=origin.at) for variable, value in ends)

    def take(self, barriers: Buffer, origin: Stmt, moves: Expr = TRUE) -> tuple[Block, Var]:
        """Moves on to the next stage, and waits on its barrier. A producer's first lap finds all stages empty.

        Moving on comes first, so that the old place is dead at once. While two are live, NVRTC copies one to the other
        at the loop's end, and ptxas then keeps neither, nor the descriptors made from them, in uniform registers.
        Unless it `moves`, it waits for the same stage again, which must not have been given back.
        """
        stage, at = Var.below(f"{self.full.name.removesuffix('_full')}_stage", self.stages), origin.at
        wraps = all_of((moves, equal(self.stage, self.stages - 1)))
        return (
            Store(self.lap, self.lap ^ cast(wraps, INT32), at=at),
            Store(self.stage, select(wraps, Const(0, INT32), self.stage + cast(moves, INT32)), at=at),
            Let(stage, cast(self.stage, INDEX), at=at),
            MbarrierWait(barriers.address(stage), self.lap if barriers is self.full else self.lap ^ 1, at=at),
        ), stage

    def taken(self, delayed: bool) -> Expr:
        """The stage that was taken last, or if `delayed` the one before that."""
        if self.stages == 1:
            return ZERO
        last = cast(self.stage, INDEX)
        return select(equal(last, 0), self.stages - 1, last - 1) if delayed else last


def arrive_for_warp(barrier: Buffer, stage: Expr, thread: Expr, by_lanes: bool, origin: Stmt) -> Block:
    """One lane speaks for its warp. With `by_lanes`, it first waits for the others."""
    arrival = branch(equal(thread % WARP, 0), (MbarrierArrive(barrier.address(stage), at=origin.at),))
    return (WarpBarrier(at=origin.at), *arrival) if by_lanes else arrival
