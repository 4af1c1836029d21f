"""Writes a kernel's schedule out: its loads go on rings, its loops are staged, and its blocks take their tiles.

    copy(A[...], a)                 with Produce(ring): copy(A[...], a')
    ...                     ->      ...
    gemm(a, ...)                    Await(ring); gemm(a', ...); Release(ring)

The producer's statements still stand among the consumers', in an order in which one thread could run them all.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.analysis.streams import Stream, fetchable_loads, iteration_of, streams
from tilewright.analysis.tile_loads import as_copies
from tilewright.ir.arithmetic import ceildiv, less, maximum, minimum, product, select
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Const, Var
from tilewright.ir.program import BLOCKS_PER_SM, LARGEST_SIZE, SM_COUNT, Kernel
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.schedule import Entry, Schedule
from tilewright.ir.statements import Block, For, Let, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import buffers_in, contains, effects, find, map_blocks, replace_buffers, transform, walk
from tilewright.nvidia.tensor_core import Wgmma, WgmmaWait
from tilewright.passes.context import Context
from tilewright.passes.sync import staging
from tilewright.passes.sync.copies import asynchronously
from tilewright.passes.sync.predicates import without_predicate
from tilewright.passes.sync.prefetch import with_prefetch
from tilewright.passes.sync.ring_groups import joined, with_early_wait


def expand_schedule(kernel: Kernel, context: Context) -> Kernel:
    assert kernel.schedule is not None
    expander = _Expander(kernel, kernel.schedule, context)
    body = expander.block(kernel.body) if kernel.schedule.entries else kernel.body
    if kernel.schedule.producer:
        body = transform(body, lambda s: without_predicate(s, kernel) if isinstance(s, For) and s.stages else None)
    return _in_tile_order(replace(kernel, body=body, layouts=expander.layouts), kernel.schedule)


class _Expander:
    def __init__(self, kernel: Kernel, schedule: Schedule, context: Context) -> None:
        self._entries, self._context = schedule.by_statement, context
        found = streams(kernel) if schedule.loads else ()
        self._streams: dict[Stmt, Stream] = {
            s.load: s for s in found if s.load in self._entries and self._entries[s.load].versions
        }
        self._written = effects(kernel).writes
        self.layouts = dict(kernel.layouts)
        self._rings: dict[object, Ring] = {}
        self._made = Counter[object]()

    def block(self, block: Block) -> Block:
        return _releases_first([stmt for part in self._parts(block).values() for stmt in part])

    def _parts(self, block: Block) -> dict[Stmt, list[Stmt]]:
        """What each statement becomes, with the marks of the rings that begin or end at it."""
        groups: dict[tuple[Stmt, Stmt, Stmt | None, bool], list[Stream]] = {}
        for position, stmt in enumerate(block):
            if stream := self._streams.get(stmt):
                # A group is loaded where its last load stands, so no load joins one beyond a change to what it reads.
                between = block[position + 1 : block.index(stream.first_use)]
                limit = next((s for s in between if effects(s).writes & effects(stmt).reads), None)
                entry = self._entries[stmt]  # a ring prefetches all that it converts, or nothing
                is_on_time = entry.engine == "registers" and entry.stage >= 0
                groups.setdefault((stream.first_use, stream.last_use, limit, is_on_time), []).append(stream)
        parts = {stmt: [] if stmt in self._streams else list(self._statement(stmt)) for stmt in block}
        for (first, last, *_), group in groups.items():
            entries, span = (
                [self._entries[s.load] for s in group],
                block[block.index(group[0].load) : block.index(last) + 1],
            )
            ring = self._ring(group, entries, span)
            versions = {stream.tile: own for stream, own in zip(group, ring.buffers, strict=True)}
            self.layouts.update({own: self.layouts[tile] for tile, own in versions.items() if tile in self.layouts})
            uses = block[block.index(first) : block.index(last) + 1]
            versions |= {v: replace(v, base=versions[v.root]) for v in buffers_in(uses) if v.base in versions}
            for stmt in uses:
                parts[stmt] = list(replace_buffers(parts[stmt], versions))
            fill = replace_buffers([load for entry in entries for load in self._on_engine(entry)], versions)
            prefetches = any(entry.role == "producer" and entry.stage < 0 for entry in entries)
            parts[group[-1].load].append(Produce(ring, fill, prefetches, at=fill[0].at))
            parts[first].insert(0, Await(ring, at=first.at))
            parts[last].append(Release(ring, at=last.at))
        return parts

    def _ring(self, group: list[Stream], entries: list[Entry], span: Block) -> Ring:
        """A producer's ring carries on in the next loop that loads the same tiles in the same way."""
        loop, by_producer = group[0].loop, entries[0].role == "producer"
        ring = Ring(tuple(replace(stream.tile) for stream in group), entries[0].versions, by_producer)
        within = {other.tile for stmt in walk(span) if (other := self._streams.get(stmt)) and other.loop is not loop}
        # A stage must be given back before another loop takes the next, which a loop's own order may not do either.
        if not by_producer or (loop and loop.wishes) or any(stream.tile in within for stream in group):
            return ring
        kind = tuple((stream.tile, entry.engine, entry.versions) for stream, entry in zip(group, entries))
        self._made[loop, kind] += 1
        return self._rings.setdefault((kind, self._made[loop, kind]), ring)

    def _on_engine(self, entry: Entry) -> Block:
        load = self._streams[entry.stmt].load
        if entry.engine == "tma":
            return tuple(as_copies(load) or ())
        loop = load.as_loop() if isinstance(load, Copy) else load
        # Even a consumer's load that computes may turn out to be a plain move in part.
        is_async = entry.engine == "cp.async" or (entry.role == "consumer" and self._context.has("cp_async"))
        return (asynchronously(loop) if is_async else loop,)

    def _statement(self, stmt: Stmt) -> Block:
        if stmt.collective or not stmt.blocks:
            return (stmt,)
        if not isinstance(stmt, For) or not stmt.stages:
            return (map_blocks(stmt, self.block),)
        iteration = iteration_of(stmt)
        entries = [entry for inner in iteration.body if (entry := self._entries.get(inner))]
        entries = entries if len(entries) == len(iteration.body) else []  # the policy costs a table of loads alone
        # A loop that loads straight into registers gets its stages from iterations that stand side by side.
        is_tiled = contains(stmt.body, Gemm, Wgmma, Role) or any(s in self._streams for s in find(stmt.body, Stmt))
        loop = replace(stmt, unroll=1 if is_tiled else stmt.stages)
        if any(entry.stage > 0 or entry.order != place for place, entry in enumerate(entries)):
            parts = self._parts(iteration.body)
            rows = [staging.Row(entry.stage, entry.order, tuple(parts[entry.stmt])) for entry in entries]
            return staging.in_two_stages(loop, iteration, rows, self._context)
        split = [self._streams[entry.stmt] for entry in entries if entry.role == "producer"]
        if users := [entry.stmt for entry in entries if entry.stage < 0 and entry.stmt not in self._streams]:
            sources = {u: fetchable_loads(u, self._written, common_too=bool(split)) for u in find(users, Parallel)}
            first, fetching = with_prefetch(replace(loop, unroll=2), sources, self.layouts)
            return *first, *(self._with_rings(fetching, entries, split) if split else (fetching,))
        return self._with_rings(loop, entries, split)

    def _with_rings(self, loop: For, entries: list[Entry], split: list[Stream]) -> Block:
        self._streams |= {stream.load: stream for stream in joined(iteration_of(loop).body, split)}
        loop = replace(loop, body=self.block(loop.body))
        if split:
            loop = with_early_wait(loop)
        if any(entry.in_flight for entry in entries):
            return staging.with_mma_in_flight(loop, self._context)
        return staging.with_lead(loop, self.layouts, self._context)


def _releases_first(block: list[Stmt]) -> Block:
    """A stage is given back before the MMAs and waits that do not need it, so that the next tile's loads can start."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Release):
            place = position
            while place and _is_independent(block[place - 1], stmt):
                place -= 1
            while place < position and isinstance(block[place], Release):
                place += 1
            block.insert(place, block.pop(position))
    return tuple(block)


def _is_independent(stmt: Stmt, release: Release) -> bool:
    touched = effects(stmt).buffers.union(region.buffer for wait in find((stmt,), WgmmaWait) for region in wait.retires)
    is_programs_wait = any(not wait.retires for wait in find((stmt,), WgmmaWait))
    return not (contains((stmt,), For) or is_programs_wait) and touched.isdisjoint(release.ring.buffers)


def _in_tile_order(kernel: Kernel, schedule: Schedule) -> Kernel:
    if (order := schedule.tile_order) is None:
        return kernel
    total, at = product(maximum(extent, 0) for extent in kernel.grid), kernel.at
    names = (Let(var, order.positions.get(axis, Const(0)), at=at) for axis, var in enumerate(kernel.block_indices))
    body = (*names, *kernel.body)
    if schedule.persistence is None:
        return replace(kernel, grid=(total,), block_indices=(order.number,), body=body)
    resident, draws = SM_COUNT * BLOCKS_PER_SM, schedule.persistence == "dynamic"
    # With equal tiles, blocks beyond those needed for the same number of rounds would only share the power budget.
    blocks = minimum(total if draws else ceildiv(total, maximum(ceildiv(total, resident), 1)), resident)
    block = Var.below("block", blocks)
    rounds = total // maximum(blocks, 1) + select(less(block, total % maximum(blocks, 1)), 1, 0)
    turn = Var.below("round", minimum(rounds, LARGEST_SIZE))
    variables = [buffer for buffer in buffers_in(kernel.body) if buffer.scope is Scope.LOCAL and not buffer.shape]
    resets = [Store(variable.load(), Const(0, variable.dtype), at=at) for variable in variables]
    steps = (Let(order.number, block + turn * blocks, at=at), *resets, *body)
    loop = For(turn, rounds, steps, "tiles", tickets=total if draws else None, at=at)
    return replace(kernel, grid=(blocks,), block_indices=(block,), body=(loop,))
