"""Orders what threads do to memory with what TMA and `wgmma` do to it, which a barrier alone does not.

It runs once every barrier has its place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilewright.analysis.footprints import is_on_wgmma, is_tma_copy, revisited_tensors, touched_by_lanes
from tilewright.analysis.thread_groups import overlap
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Produce, Release
from tilewright.ir.statements import Block, Break, Continue, For, Loop, Stmt
from tilewright.ir.tiles import Copy, Parallel, exchanges
from tilewright.ir.traverse import contains, effects, find, own_effects, transform, walk
from tilewright.nvidia.cluster import ClusterArrive, ClusterWait, RemoteMove
from tilewright.nvidia.mbarrier import AsyncArrive, MbarrierArrive, MbarrierWait
from tilewright.nvidia.moves import AsyncWait
from tilewright.nvidia.sync import Barrier, BarrierArrive, GridBarrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.nvidia.tma import BulkWait, ProxyFence, TensorLoad
from tilewright.passes.context import Context
from tilewright.passes.sync.quiet_barriers import quiet_barriers


def place_proxy_fences(kernel: Kernel, context: Context) -> Kernel:
    if "tma" not in context.arch.features:
        return kernel
    own = transform(kernel.body, lambda s: () if isinstance(s, Produce) and s.ring.across_roles else None)
    by_threads = effects(*(s for s in walk(own) if not s.blocks and not isinstance(s, Copy | TensorLoad))).writes
    return replace(kernel, body=_for_tensors(_for_tiles(kernel.body, by_threads, kernel.placement), by_threads))


def _for_tiles(body: Block, by_threads: frozenset[Buffer], placement: Mapping[Buffer, range]) -> Block:
    """Where threads write what TMA or `wgmma` touches, they fence before each signal that may publish those writes."""
    engines = [s for s in walk(body) if is_on_wgmma(s) or is_tma_copy(s)]
    loaded = effects(*(load for fill in find(body, Produce) for load in fill.body if isinstance(load, Copy))).writes
    shared = {b for b in effects(*engines).buffers | loaded if b.scope is Scope.SHARED and not b.arrive_counts}
    if not (mixed := shared & by_threads):
        return body
    arrives_later, quiet = contains(body, AsyncArrive, RemoteMove), quiet_barriers(body)
    spans = [placement[buffer] for buffer in shared]
    watched = {buffer for buffer, span in placement.items() if any(overlap(span, other) for other in spans)}

    def fenced(block: Block, is_due: bool) -> tuple[Block, bool]:
        """A fence `is_due` if a thread may have touched those bytes since its last one."""
        result: list[Stmt] = []
        for stmt in block:
            releases = isinstance(stmt, Release) and not mixed.isdisjoint(stmt.ring.buffers)
            if releases or (is_due and _signals(stmt) and stmt not in quiet):
                result.append(ProxyFence(at=stmt.at))
                is_due = False
            is_due |= isinstance(stmt, AsyncWait) or not watched.isdisjoint(_touched_by_own_lanes(stmt))
            if stmt.blocks and not (isinstance(stmt, Produce) and stmt.ring.across_roles):
                stmt, is_due = within(stmt, is_due)
            result.append(stmt)
            if arrives_later and isinstance(stmt, MbarrierWait | ClusterWait):
                result.append(ProxyFence(at=stmt.at))
        return tuple(result), is_due

    def within(stmt: Stmt, is_due: bool) -> tuple[Stmt, bool]:
        if isinstance(stmt, For | Loop | Parallel):
            is_due = is_due or contains(stmt.body, Break, Continue) or fenced(stmt.body, False)[1]
        sides = {name: fenced(getattr(stmt, name), is_due) for name in stmt.blocks}
        changed = {name: block for name, (block, _) in sides.items() if block != getattr(stmt, name)}
        return replace(stmt, **changed) if changed else stmt, is_due or any(due for _, due in sides.values())  # type: ignore[arg-type]

    return fenced(body, False)[0]


def _signals(stmt: Stmt) -> bool:
    return exchanges(stmt) or isinstance(stmt, Barrier | BarrierArrive | GridBarrier | MbarrierArrive | ClusterArrive)


def _touched_by_own_lanes(stmt: Stmt) -> frozenset[Buffer]:
    """Leaving out the statements within it."""
    if isinstance(stmt, WgmmaWait) or is_on_wgmma(stmt):
        return touched_by_lanes((stmt,))
    return own_effects(stmt).buffers


def _for_tensors(body: Block, by_threads: frozenset[Buffer]) -> Block:
    """The fence stands just before the copy, where it covers the accesses of any block that are ordered before that.

    Rings need none: they are not used for a tensor that the kernel changes.
    """
    if not contains(body, Copy, TensorLoad):
        return body
    touched, awaits_writes = touched_by_lanes(body), bool(revisited_tensors(body))

    def rule(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, Copy) and (stmt.mode == "tma" or stmt.scratch):
            stores = stmt.target.buffer.scope is Scope.GLOBAL
            if stmt.target.buffer.root in touched if stores else stmt.source.buffer.root in by_threads:
                return ProxyFence(Scope.GLOBAL, at=stmt.at), stmt
        if isinstance(stmt, TensorLoad):  # the program's own, whose tile's last readers need a fence too
            stale = {Scope.GLOBAL: stmt.tensor.root in by_threads, Scope.SHARED: stmt.box.buffer.root in touched}
            return *(ProxyFence(memory, at=stmt.at) for memory in stale if stale[memory]), stmt
        return (replace(stmt, written=True),) if awaits_writes and isinstance(stmt, BulkWait) else None

    return transform(body, rule)
