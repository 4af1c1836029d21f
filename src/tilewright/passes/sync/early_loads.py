"""Starts the tile loads and gathers that no ring took by `cp.async`, and waits for them only where they are needed.

They then pass through no registers, and all of a run of them are in flight together. A small one also moves up past
the MMAs before it, which hide its latency. A large one would keep its shared memory from other uses for longer, and
moves only to join the load just before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from tilewright.analysis.accesses import told_apart
from tilewright.analysis.dependence import may_pass
from tilewright.analysis.liveness import is_live_after
from tilewright.analysis.tile_loads import is_tile_load, masked, only_moves
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Load
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Await, Release
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import contains, effects, map_blocks, walk
from tilewright.nvidia.moves import AsyncCommit, AsyncWait
from tilewright.passes.context import Context
from tilewright.passes.sync.copies import asynchronously

SMALL_BYTES = 1024
FARTHEST = 256
"""How many statements a load may move up past, and how many loads may be in flight."""


def start_loads_early(kernel: Kernel, context: Context) -> Kernel:
    if not context.has("cp_async") or not context.options.implicit_barriers:
        return kernel
    written, has_mmas = effects(kernel).writes, contains(kernel.body, Gemm)

    def moved_tile(stmt: Stmt) -> Buffer | None:
        """The tile that it copies or gathers as it is, from a tensor that does not change."""
        match stmt:
            case Copy(mode="sync") if is_tile_load(stmt):
                source, tile = stmt.source.buffer, stmt.target.buffer
            case Parallel(body=(Store(is_async=False) as store,)) if only_moves(stmt) and len(stmt.vars) > 1:
                if len(told_apart(store.target, stmt)) < len(stmt.vars):
                    return None  # two copies to one place are undefined, even of equal values
                source, tile = cast(Load, masked(store.value)[1]).buffer, store.target.buffer
            case _:
                return None
        is_load = (source.scope, tile.scope) == (Scope.GLOBAL, Scope.SHARED) and tile.root not in effects(stmt).reads
        return tile if is_load and source.dtype is tile.dtype and source.root not in written else None

    def visit(block: Block) -> Iterator[Stmt]:
        ordered: list[Stmt] = []
        started: set[Stmt] = set()
        for stmt in block:
            place = len(ordered)
            if isinstance(stmt, Copy | Parallel) and (tile := moved_tile(stmt)):
                is_small = tile.size_bytes <= SMALL_BYTES
                for above in reversed(ordered[-FARTHEST:]) if is_small and has_mmas else ():
                    if isinstance(above, Let) or not _commute(above, [stmt]):
                        break
                    place -= 1
                place = place if is_small else _beside_last_started(stmt, ordered, started)
                gains = not is_small or contains(ordered[place:], Gemm)
                if gains and is_live_after(kernel.body, stmt, tile.root):
                    started.add(stmt := asynchronously(stmt.as_loop() if isinstance(stmt, Copy) else stmt))
                else:
                    place = len(ordered)
            elif isinstance(stmt, If | For) and not contains((stmt,), AsyncWait):
                stmt = map_blocks(stmt, visit)  # but not a loop that runs loads ahead: a wait would end those too
            ordered.insert(place, stmt)
        return _with_waits(ordered, started)

    return replace(kernel, body=tuple(visit(kernel.body)))


def _beside_last_started(load: Stmt, block: list[Stmt], started: set[Stmt]) -> int:
    """Its place at the end of a block, or before the loops that only fill fragments since another load."""
    place = len(block)
    while place and isinstance(above := block[place - 1], Copy | Parallel):
        if any(buffer.scope is not Scope.FRAGMENT for buffer in effects(above).writes) or not _commute(above, [load]):
            break
        place -= 1
    return place if place and block[place - 1] in started else len(block)


def _with_waits(block: list[Stmt], started: set[Stmt]) -> Iterator[Stmt]:
    flying: list[Stmt] = []
    for stmt in (*block, None):
        if flying and (stmt is None or len(flying) == FARTHEST or not _commute(stmt, flying)):
            yield from (AsyncCommit(at=flying[0].at), AsyncWait(0, at=flying[0].at))
            flying = []
        if stmt is not None:
            flying += [stmt] * (stmt in started)
            yield stmt


def _commute(stmt: Stmt, loads: list[Stmt]) -> bool:
    """A ring's tile is at hand only in its turn, also for a gather's indices and masks."""
    turned = (buffer for inner in walk((stmt,)) if isinstance(inner, Await | Release) for buffer in inner.ring.buffers)
    return may_pass(loads, stmt, harmless=AsyncCommit) and effects(*loads).buffers.isdisjoint(turned)
