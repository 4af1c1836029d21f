"""Fits the program's own asynchronous copies to the target. Where it lacks the engine, the copy is made at once."""

from __future__ import annotations

from dataclasses import replace

from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import select
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt, Store
from tilewright.ir.tiles import Copy
from tilewright.ir.traverse import transform
from tilewright.nvidia.mbarrier import AsyncArrive, MbarrierArrive, MbarrierExpect, MbarrierInitFence
from tilewright.nvidia.moves import AsyncCommit, AsyncCopy, AsyncWait
from tilewright.nvidia.sync import Barrier, SetRegisters
from tilewright.nvidia.tensor_core import WgmmaCommit, WgmmaFence
from tilewright.nvidia.tma import BulkCommit, BulkWait, ProxyFence
from tilewright.passes.context import Context, Obstacle
from tilewright.passes.place.tensor_maps import boxes
from tilewright.passes.rewriting import repeat


def fit_hand_copies(kernel: Kernel, context: Context) -> Kernel:
    features = context.arch.features

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Copy) and stmt.mode == "tma":
            obstacle = boxes(stmt, kernel.layouts, context)
            if not isinstance(obstacle, Obstacle):
                return None
            if stmt.multicast:
                raise ProgramError(
                    f"only TMA can multicast, and it cannot here: {obstacle.reason}", stmt.at, obstacle.fix
                )
            context.missed("tma_copy", "is made by the threads, not by TMA", obstacle, stmt.at)
            # The program's waits count a group for each store.
            group = [BulkCommit(at=stmt.at)] * (stmt.barrier is None and "tma" in features)
            # Any one of the threads may be the one to tell the others that it is done.
            return replace(stmt, mode="sync", barrier=None), *group, Barrier(at=stmt.at)
        if (
            isinstance(stmt, BulkCommit | BulkWait | ProxyFence | MbarrierExpect | MbarrierInitFence)
            and "tma" not in features
        ):
            return (
                (MbarrierArrive(stmt.barrier, at=stmt.at),) if isinstance(stmt, MbarrierExpect) and stmt.arrive else ()
            )
        if isinstance(stmt, WgmmaFence | WgmmaCommit) and "wgmma" not in features:
            return ()
        if isinstance(stmt, SetRegisters) and "setmaxnreg" not in features:
            return ()
        return None if "cp_async" in features else _without_cp_async(stmt)

    return replace(kernel, body=transform(kernel.body, rule))


def _without_cp_async(stmt: Stmt) -> Block | None:
    if isinstance(stmt, AsyncCopy):

        def move(offset: Expr) -> Block:
            source, target = (
                Load(end.buffer, (*end.args[:-1], end.args[-1] + offset)) for end in (stmt.source, stmt.target)
            )
            return (Store(target, select(stmt.valid, source, Const(0, source.dtype)), at=stmt.at),)

        return repeat("element", stmt.size_bytes // stmt.source.buffer.dtype.bytes, move, "vectorized")
    if isinstance(stmt, Copy) and stmt.mode == "async":
        return (replace(stmt, mode="sync"),)
    if isinstance(stmt, AsyncArrive):
        return () if stmt.is_extra else (MbarrierArrive(stmt.barrier, at=stmt.at),)
    return () if isinstance(stmt, AsyncCommit | AsyncWait) else None
