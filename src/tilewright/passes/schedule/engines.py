"""Who makes each tile load, and how.

With TMA and MMAs, a producer makes the loads: one lane by TMA, or a whole warpgroup where much has to be gathered or
converted. Otherwise the consumers make those of each pipelined loop some iterations early.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from tilewright.analysis.accesses import axes_by_contiguity, contiguous_accesses
from tilewright.analysis.clusters import cooperates
from tilewright.analysis.signals import is_opaque
from tilewright.analysis.slicing import project, support
from tilewright.analysis.streams import (
    Stream,
    can_lead,
    can_run_apart,
    can_shift,
    fetchable_loads,
    fetched_layout,
    iteration_of,
    streams,
)
from tilewright.analysis.tile_loads import as_copies, only_moves
from tilewright.ir.arithmetic import TRUE, ZERO
from tilewright.ir.buffers import Scope, constants, is_static
from tilewright.ir.expr import Load
from tilewright.ir.program import Kernel
from tilewright.ir.schedule import Engine, Entry
from tilewright.ir.statements import Break, Continue, For, Let, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import contains, effects, find, walk
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARP
from tilewright.nvidia.cluster import ClusterInstruction
from tilewright.nvidia.escapes import Assert, Breakpoint, Extern, Print
from tilewright.nvidia.mbarrier import MbarrierInstruction
from tilewright.nvidia.sync import Barrier, WarpBarrier
from tilewright.nvidia.tensor_core import PinRegisters, Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait
from tilewright.nvidia.warp import Exchange
from tilewright.passes.context import Context, Obstacle, Tactic
from tilewright.passes.place.coalescing import aligned_width
from tilewright.passes.place.tensor_maps import boxes
from tilewright.passes.schedule.register_budget import can_afford_producer

MOST_FETCHED_BYTES = 64
"""For each thread. More than this is enough in flight by itself, and would cost blocks their registers."""

MINOR_SHARE = 4
"""Loads of less than this fraction of TMA's bytes are cheap enough for the consumers."""


def choose_engines(kernel: Kernel, found: list[Stream], context: Context) -> list[Entry]:
    entries = _for_producer(kernel, found, context) or list(_for_consumers(kernel, found, context))
    if any(entry.role == "producer" for entry in entries):
        context.used.add(Tactic.SPECIALIZATION)
    return entries


def with_register_loads(
    kernel: Kernel, loop: For, entries: list[Entry], found: list[Stream], context: Context
) -> list[Entry]:
    """What goes straight into registers is fetched an iteration early, unless the same threads load tiles ahead.

    Beside MMAs, that is only for a few scales or the like, in a loop that keeps its order and has a producer.
    """
    is_simple = iteration_of(loop).predicate is TRUE and not contains(loop.body, Role, Break, Continue)
    if loop.stages < 2 or loop.extent.high < 2 or not is_simple or not context.allows(Tactic.PREFETCH):
        return entries
    if any(e.versions and e.role != "producer" for e in entries) or any(inner.stages for inner in find(loop.body, For)):
        return entries
    is_fed, in_order = any(e.role == "producer" for e in entries), tuple(e.stmt for e in entries) == loop.body
    if contains(loop.body, Gemm, Wgmma) != is_fed or (is_fed and (not in_order or any(e.stage > 0 for e in entries))):
        return entries
    fills = {stream.load for stream in found}  # for these, versions would mean a ring of tiles
    tiles = {stream.tile for stream in found if is_fed}
    users = (e.stmt for e in entries if e.stmt not in fills and tiles.isdisjoint(effects(e.stmt).buffers))
    sizes = Counter({user: _fetched_bytes(user, loop, kernel, is_fed) for user in users})
    if not 0 < sizes.total() <= (MOST_FETCHED_BYTES // 2 if is_fed else MOST_FETCHED_BYTES):
        return entries
    context.used.add(Tactic.PREFETCH)
    context.remark("prefetch", "its loads run one iteration ahead, into registers", loop.at)
    return [replace(entry, stage=-1, versions=2) if sizes[entry.stmt] else entry for entry in entries]


def _fetched_bytes(user: Stmt, loop: For, kernel: Kernel, common_too: bool) -> int:
    """For each thread, if the statement can have its loads made early."""
    if not isinstance(user, Parallel) or user.layout is None or not is_static(user.extents):
        return 0
    names = support(project(loop.body, [user]), [user])
    if user.layout.shape != constants(user.extents) or not all(isinstance(stmt, Let) for stmt in names):
        return 0
    sources = fetchable_loads(user, effects(kernel).writes, common_too=common_too)
    if all(source.variables <= {*user.vars, *effects(loop).uses} for source in sources):
        return 0
    if not can_shift([user], loop, kernel):
        return 0
    if any(source.dtype.bits < 8 for source in sources):
        return 0
    return sum(fetched_layout(user, source).register_count * source.dtype.bytes for source in sources)


def _versions(stream: Stream) -> int:
    return max(stream.loop.stages, 1) if stream.loop else 1


def _for_consumers(kernel: Kernel, found: list[Stream], context: Context) -> Iterator[Entry]:
    for stream in found:
        if (versions := _versions(stream)) > 1 and can_lead(stream, kernel):
            engine: Engine = "cp.async" if context.has("cp_async") and _only_moves(stream) else "registers"
            yield Entry(stream.load, stream.loop, stream.tile.name, engine, stage=1 - versions, versions=versions)


def _for_producer(kernel: Kernel, found: list[Stream], context: Context) -> list[Entry]:
    """The loads that a producer should take, or none if the kernel is better off without one."""
    wanted = context.options.warp_specialization and context.allows(Tactic.SPECIALIZATION) and context.has("tma")
    if not wanted or not context.has("setmaxnreg") or not contains(kernel.body, Gemm, Wgmma):
        return []
    if obstacle := _role_obstacle(kernel):
        if any(stream.is_pipelined for stream in found):
            context.missed("producer", _NO_PRODUCER, obstacle, kernel.at)
        return []
    by_tma, by_threads, left = list[Stream](), list[Stream](), list[Stream]()
    obstacles: dict[Stream, Obstacle] = {}
    all_apart = can_run_apart({stream.load for stream in found}, kernel)  # the usual case, which one look settles
    for stream in found:
        is_apart = all_apart or can_run_apart({stream.load}, kernel)
        obstacle = _tma_obstacle(kernel, stream, context) if is_apart else _DEPENDS
        if obstacle is None:
            by_tma.append(stream)
        elif stream.is_pipelined:
            obstacles[stream] = obstacle
            (by_threads if is_apart and _suits_threads(kernel, stream, context) else left).append(stream)

    def size(chosen: list[Stream], if_leading: bool = False) -> int:
        counted = (s for s in chosen if s.is_pipelined and (not if_leading or can_lead(s, kernel)))
        return sum(stream.tile.size_bytes for stream in counted)

    if size(by_threads) * MINOR_SHARE < size(by_tma):
        by_threads, left = [], by_threads + left
    for stream, obstacle in obstacles.items():
        # To gather or to convert is the program's own work, and nothing does that faster than a producer's threads.
        is_best = stream in by_threads and (obstacle is _NOT_A_BOX or not _only_moves(stream))
        if not is_best and obstacle is not _DECLINED:
            context.missed("tma_load", f"{stream.tile.name} is not loaded by TMA", obstacle, stream.load.at)
    if size(by_tma + by_threads) <= MINOR_SHARE * size(left, if_leading=True):
        if size(by_tma):
            names = ", ".join(stream.tile.name for stream in left)
            obstacle = Obstacle(f"it could not load {names}", f"load {names} in a way that TMA can")
            context.missed("producer", _NO_PRODUCER, obstacle, kernel.at)
        return []
    if by_threads:
        context.used.add(Tactic.COPYING_PRODUCER)
    chosen = (stream for stream in found if stream in by_tma or stream in by_threads)
    return [_producer_entry(kernel, stream, stream in by_tma) for stream in chosen]


_NO_PRODUCER = "there is no producer, and so no overlap and no persistent blocks"
_DEPENDS = Obstacle(
    "its address or its condition depends on what the other warps compute",
    "work those out from indices and input tensors alone",
)
_NOT_A_BOX = Obstacle("it is gathered, masked or computed", "none: TMA moves only boxes of a tensor, as they are")
_DECLINED = Obstacle("it asks not to be", "leave disable_tma out")


def _producer_entry(kernel: Kernel, stream: Stream, by_tma: bool) -> Entry:
    engine: Engine = "tma" if by_tma else "cp.async" if _only_moves(stream) else "registers"
    # Threads that convert would wait for each load, so they fetch the next iteration's into registers first.
    stage = -1 if engine == "registers" and can_lead(stream, kernel) else 0
    return Entry(stream.load, stream.loop, stream.tile.name, engine, "producer", stage, versions=_versions(stream))


def _as_loop(stream: Stream) -> Parallel:
    return stream.load.as_loop() if isinstance(stream.load, Copy) else stream.load


def _only_moves(stream: Stream) -> bool:
    return only_moves(_as_loop(stream))


def _suits_threads(kernel: Kernel, stream: Stream, context: Context) -> bool:
    """A producer has few threads, so it takes only loads in vectors, and only where `wgmma` leaves it room to run."""
    loop = _as_loop(stream)
    if not context.allows(Tactic.COPYING_PRODUCER) or not any(g.unit == "wgmma" for g in find(kernel.body, Gemm)):
        return False
    if loop.layout is not None or not loop.vars or not is_static(loop.extents) or stream.tile.dtype.bits < 8:
        return False
    if len(loop.body) != 1 or not isinstance(loop.body[0], Store):
        return False
    axis = axes_by_contiguity(loop)[0]
    sources = [a for a in contiguous_accesses(loop, axis) if isinstance(a, Load) and a.buffer.scope is Scope.GLOBAL]
    return bool(sources) and aligned_width([loop], axis, context) * sources[0].dtype.bits >= 32


def _role_obstacle(kernel: Kernel) -> Obstacle | None:
    if kernel.threads % WARP or not can_afford_producer(kernel):
        fix = "use whole warps, and fewer threads or a smaller accumulator"
        return Obstacle(f"{kernel.threads} threads leave no room for one", fix)
    exchange = _final_exchange(kernel)
    for stmt in walk(kernel.body):
        by_hand = is_opaque(stmt) and not _ignores_producer(stmt, kernel) and stmt not in exchange
        if by_hand or isinstance(stmt, Role) or (isinstance(stmt, Copy) and stmt.mode != "sync"):
            reason = f"the kernel steers its own threads, at line {stmt.at.line if stmt.at else '?'}"
            return Obstacle(reason, "write that line with tile operations, or write a producer by hand with T.ws")
    return None


def _final_exchange(kernel: Kernel) -> set[Stmt]:
    """What blocks say to each other after their last load. A producer is then on its way out, and holds nobody up."""
    if not cooperates(kernel.body):
        return set()
    loads = {stream.load for stream in streams(kernel)}
    tail = takewhile(lambda stmt: loads.isdisjoint(walk((stmt,))), reversed(kernel.body))
    return {stmt for stmt in walk(tail) if isinstance(stmt, ClusterInstruction | MbarrierInstruction)}


def _ignores_producer(stmt: Stmt, kernel: Kernel) -> bool:
    if isinstance(stmt, Extern):
        # All the function's text must be at hand, and show that more warps in the block are nothing to it.
        minds_block = re.search(r"#\s*include|extern|sync|\bbar\.|barrier|blockDim|ntid|setmaxnreg", kernel.prelude)
        return not minds_block and stmt.function.partition("<")[0] in re.findall(r"\w+", kernel.prelude)
    if isinstance(stmt, Barrier):
        return stmt.threads is None and stmt.number is ZERO
    if isinstance(stmt, Wgmma | WgmmaFence | WgmmaCommit | WgmmaWait | PinRegisters):
        return contains(kernel.body, Wgmma)  # and not inline CUDA's, whose tiles nothing follows
    return isinstance(stmt, Assert | Atomic | Breakpoint | Print | Exchange | WarpBarrier)


def _tma_obstacle(kernel: Kernel, stream: Stream, context: Context) -> Obstacle | None:
    if not (copies := as_copies(stream.load)):
        return _NOT_A_BOX
    if not copies[0].allow_tma:
        return _DECLINED
    plans = (boxes(copy, kernel.layouts, context) for copy in copies)
    return next((plan for plan in plans if isinstance(plan, Obstacle)), None)
