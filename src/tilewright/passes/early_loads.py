"""Starts the tile loads that no ring took by `cp.async`, and waits for them only where they are needed.

They then pass through no registers, and all of a run of them are in flight together.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.buffers import Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.tiles import Copy, Parallel, elementwise
from tilewright.ir.traverse import contains, effects, map_blocks, walk
from tilewright.isa.moves import AsyncCommit, AsyncWait
from tilewright.passes.context import Context
from tilewright.passes.expand_tiles import asynchronously, is_tile_load
from tilewright.passes.liveness import is_live_after

LEAST_BYTES = 1024


def start_loads_early(kernel: Kernel, context: Context) -> Kernel:
    if not context.has("cp_async") or not context.options.implicit_barriers:
        return kernel
    written = effects(kernel).writes

    def can_lag(copy: Copy) -> bool:
        source, tile = copy.source.buffer, copy.target.buffer
        plain = copy.mode == "sync" and is_tile_load(copy) and source.dtype is tile.dtype and source.root not in written
        return plain and tile.size_bytes >= LEAST_BYTES and is_live_after(kernel.body, copy, tile.root)

    def visit(block: Block) -> Iterator[Stmt]:
        flying: list[Stmt] = []
        for stmt in (*block, None):
            if isinstance(stmt, Copy) and can_lag(stmt):
                stmt = asynchronously(elementwise(stmt.source, stmt.target, stmt.at))
                starts = True
            else:
                starts = False
            if flying and (stmt is None or not _may_pass(stmt, flying)):
                yield from (AsyncCommit(at=flying[0].at), AsyncWait(0, at=flying[0].at))
                flying = []
            if stmt is not None:
                flying += [stmt] * starts
                # A wait inside a loop that runs loads ahead would end those too.
                waits = contains((stmt,), AsyncWait)
                yield map_blocks(stmt, visit) if isinstance(stmt, If | For) and not waits else stmt

    return replace(kernel, body=tuple(visit(kernel.body)))


def _may_pass(stmt: Stmt, flying: list[Stmt]) -> bool:
    """Whether it only works in registers, or starts other loads."""
    for inner in walk((stmt,)):
        if not isinstance(inner, Parallel | For | If | Let | Store | AsyncCommit):
            return False
        if isinstance(inner, Store) and inner.target.buffer.scope is Scope.SHARED and not inner.may_lag:
            return False
    return not effects(stmt).conflicts_with(effects(*flying))
