"""Fills a kernel's schedule, from what depends on what and from a budget of registers and shared memory."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations, product

from tilewright.analysis.streams import Stream, streams
from tilewright.ir.arithmetic import TRUE
from tilewright.ir.buffers import Scope
from tilewright.ir.program import Kernel
from tilewright.ir.schedule import Entry, RoleSize, Schedule
from tilewright.ir.statements import For, Stmt
from tilewright.ir.tiles import Gemm, Reduce
from tilewright.ir.traverse import effects, find, transform
from tilewright.nvidia.base import WARPGROUP
from tilewright.passes.context import Context, Tactic
from tilewright.passes.schedule.engines import choose_engines, with_register_loads
from tilewright.passes.schedule.load_remarks import remark_on_loads
from tilewright.passes.schedule.overlap import Overlap, entries_of, is_wgmma
from tilewright.passes.schedule.register_budget import blocks_with_room, budget, resident_blocks, shared_bytes_for
from tilewright.passes.schedule.tile_order import order_tiles
from tilewright.passes.schedule.wishes import as_wished
from tilewright.passes.sync.expand import expand_schedule
from tilewright.passes.sync.pack_shared import pack_shared

ENOUGH_IN_FLIGHT_BYTES, AMPLE_IN_FLIGHT_BYTES = 128 * 1024, 192 * 1024
"""For a multiprocessor. Every ring gets enough before any gets more."""
ENOUGH_BLOCKS = 12
"""For a multiprocessor. Shared memory does more good as stages than as further blocks, which a grid may not have."""
MOST_STAGES = 8
MOST_OWN_STAGES = 4
SLACK_BYTES = 1024
"""For barriers and for alignment."""


def plan_schedule(kernel: Kernel, context: Context) -> Kernel:
    loops = [loop for loop in find(kernel.body, For) if loop.stages]
    found = streams(kernel) if loops else []
    loads = choose_engines(kernel, found, context) if loops else []
    schedule = order_tiles(kernel, Schedule((RoleSize("consumer", kernel.threads),), tuple(loads)), context)
    has_producer = any(entry.role == "producer" for entry in loads)
    if has_producer:
        schedule = _with_producer(kernel, schedule, found, context)
    elif loads:
        schedule = _with_longer_leads(kernel, schedule, found, context)
    ahead = [stream for stream in found if stream.load in schedule.by_statement]
    entries: list[Entry] = []
    for loop in loops:
        own = entries_of(loop, schedule.by_statement)
        if has_producer:
            registers = budget(kernel, 1, _copies(schedule)).consumer
            overlap = Overlap(kernel, loop, ahead, registers, context)
            own = as_wished(kernel, loop, own, ahead, context) or overlap.staged(own)
        entries += with_register_loads(kernel, loop, own, found, context)
    listed = {entry.stmt for entry in entries}
    schedule = replace(schedule, entries=(*(entry for entry in schedule.entries if entry.stmt not in listed), *entries))
    remark_on_loads(kernel, found, schedule.loads, context)
    if has_producer and _needs_ping_pong(kernel, loops, entries):
        context.remark("ping_pong", "the warpgroups issue their MMAs in ping-pong", loops[0].at)
        schedule = replace(schedule, ping_pong=True)
    return replace(kernel, schedule=schedule)


def _copies(schedule: Schedule) -> bool:
    """Whether the producer's threads move data themselves."""
    return any(entry.role == "producer" and entry.engine != "tma" for entry in schedule.entries)


def _with_producer(kernel: Kernel, schedule: Schedule, found: list[Stream], context: Context) -> Schedule:
    families = _families(schedule, found)
    entries = {entry.stmt: entry for entry in schedule.entries}
    for family in families:
        versions = max(entry.versions for own in family for entry in own)
        entries |= {entry.stmt: replace(entry, versions=versions) for own in family for entry in own}
    schedule = replace(schedule, entries=tuple(entries.values()))
    expanded = expand_schedule(replace(kernel, schedule=schedule), context)
    used, copies = pack_shared(expanded, context).shared_bytes + SLACK_BYTES, _copies(schedule)
    if (blocks := resident_blocks(replace(expanded, grid=kernel.grid), used, copies, context)) > 1:
        context.used.add(Tactic.OCCUPANCY)
    registers = budget(kernel, blocks, copies)
    roles = (
        RoleSize("consumer", kernel.threads, registers.consumer if registers.trades else None),
        RoleSize("producer", registers.producer_threads, registers.producer if registers.trades else None),
    )
    schedule = replace(schedule, roles=roles, blocks_per_sm=blocks)
    sizes = _stage_bytes(found)
    room = 0 if kernel.pool else shared_bytes_for(blocks, context) - used  # tiles of run-time size may need it all
    goals = [ENOUGH_IN_FLIGHT_BYTES, *[AMPLE_IN_FLIGHT_BYTES] * (not _needs_l1(kernel, schedule))]
    for goal, family in product(goals, families):
        size, versions = sum(sizes[entry.stmt] for entry in family[0]), entries[family[0][0].stmt].versions
        wanted = max(_wanted_versions(member[0].loop, goal, size, schedule) for member in family)
        if (extra := min(wanted - versions, room // size)) > 0:
            room -= extra * size
            entries |= {e.stmt: replace(e, versions=versions + extra) for member in family for e in member}
    for own, *_ in families:
        if (versions := entries[own[0].stmt].versions) > schedule.by_statement[own[0].stmt].versions:
            message = f"spare shared memory raises the stages of {', '.join(e.name for e in own)} to {versions}"
            context.remark("extra_stages", message, (own[0].loop or kernel).at)
    return replace(schedule, entries=tuple(entries.values()))


def _with_longer_leads(kernel: Kernel, schedule: Schedule, found: list[Stream], context: Context) -> Schedule:
    """Threads that load for themselves have one stage fewer in flight than they have. Idle memory makes up for that."""
    if kernel.cooperative or kernel.pool or any(entry.engine != "cp.async" for entry in schedule.entries):
        return schedule
    packed = pack_shared(expand_schedule(replace(kernel, schedule=schedule), context), context)
    blocks = min(blocks_with_room(replace(packed, grid=kernel.grid), context), ENOUGH_BLOCKS)
    room = shared_bytes_for(blocks, context) - packed.shared_bytes - SLACK_BYTES
    sizes = _stage_bytes(found)
    entries = list(schedule.entries)
    for loop in dict.fromkeys(entry.loop for entry in entries):
        assert loop is not None
        size = sum(sizes[entry.stmt] for entry in entries if entry.loop is loop)
        wanted = min(-(-ENOUGH_IN_FLIGHT_BYTES // (size * blocks)) + 1, MOST_OWN_STAGES, loop.extent.high + 1)
        if (extra := min(wanted - loop.stages, room // size)) > 0:
            room, versions = room - extra * size, loop.stages + extra
            entries = [replace(e, stage=1 - versions, versions=versions) if e.loop is loop else e for e in entries]
            names = ", ".join(entry.name for entry in entries if entry.loop is loop)
            context.remark("extra_stages", f"spare shared memory raises the stages of {names} to {versions}", loop.at)
    return replace(schedule, entries=tuple(entries))


def _stage_bytes(found: list[Stream]) -> dict[Stmt, int]:
    """What one more stage of each load takes, once it is aligned."""
    return {stream.load: -(-stream.tile.size_bytes // 1024) * 1024 for stream in found}


def _needs_l1(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether a pipelined loop reads tensors into registers. Shared memory is carved out of their cache."""
    direct = {entry.stmt for entry in schedule.entries if entry.engine in ("tma", "cp.async")}
    loops = [loop for loop in find(kernel.body, For) if loop.stages]
    others = transform(loops, lambda stmt: () if stmt in direct else None)
    return any(buffer.scope is Scope.GLOBAL for buffer in effects(*others).reads)


def _families(schedule: Schedule, found: list[Stream]) -> list[list[list[Entry]]]:
    """Each loop's loads, pipelined loops first. Loops that load the same tiles alike stand together, to share rings."""
    by_load: dict[Stmt, Stream] = {stream.load: stream for stream in found}
    families: dict[object, list[list[Entry]]] = {}
    for loop in sorted(dict.fromkeys(entry.loop for entry in schedule.entries), key=lambda s: not (s and s.stages)):
        own = [entry for entry in schedule.entries if entry.loop is loop]
        loads = [by_load[entry.stmt] for entry in own]
        together = [a.first_use is b.first_use and a.last_use is b.last_use for a, b in combinations(loads, 2)]
        kind = *((stream.tile, entry.engine) for stream, entry in zip(loads, own)), *together
        is_apart = (loop and loop.wishes) or any(entry.engine != "tma" for entry in own)
        families.setdefault(loop if is_apart else kind, []).append(own)
    return list(families.values())


def _wanted_versions(loop: For | None, goal: int, size: int, schedule: Schedule) -> int:
    """What a persistent block loads once a tile can then come during the tile before. A loop must cover latency."""
    if loop is None or not loop.stages:
        return 2 if loop is None and schedule.persistence else 1
    return min(max(-(-goal // (size * schedule.blocks_per_sm)), 2), MOST_STAGES, loop.extent.high)


def _needs_ping_pong(kernel: Kernel, loops: list[For], entries: list[Entry]) -> bool:
    """Two consumers whose MMAs already overlap their own arithmetic fall into this rhythm by themselves."""
    if kernel.threads // WARPGROUP < (3 if any(entry.stage > 0 for entry in entries) else 2):
        return False
    several = (loop for loop in loops if sum(is_wgmma(entry.stmt) for entry in entries if entry.loop is loop) > 1)
    return any(_gains_by_turns(loop) for loop in several)


def _gains_by_turns(loop: For) -> bool:
    """Not if the warpgroups meet for each reduction, nor in passes over one result, where they alternate anyway."""
    overwritten = [gemm.c.buffer for gemm in find(loop.body, Gemm) if gemm.clear is TRUE]
    return len(set(overwritten)) == len(overwritten) and not any(r.scratch for r in find(loop.body, Reduce))
