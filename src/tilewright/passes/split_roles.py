"""Schedules rings across roles: a new producer warp runs the loads by TMA, and the kernel's threads the rest.

Each role keeps its own place in each ring. A slot has a `full` barrier, which counts the loaded bytes, and an `empty`
one, at which each consumer warp arrives. The consumers keep their thread numbers; the producer comes after them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.ir.arithmetic import ZERO, at_most, cast, equal, select, substituter
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import INDEX, INT32, UINT64
from tilewright.ir.expr import Const, Expr, Load, Var
from tilewright.ir.program import BLOCKS_PER_SM, Kernel
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.statements import Block, Break, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Copy
from tilewright.ir.traverse import (
    branch,
    effects,
    find,
    map_blocks,
    map_expressions,
    renew,
    transform,
)
from tilewright.isa.atomics import Atomic
from tilewright.isa.base import WARP
from tilewright.isa.mbarrier import MbarrierArrive, MbarrierExpect, MbarrierWait
from tilewright.isa.sync import SetRegisters, WarpBarrier
from tilewright.isa.tma import ProxyFence, TensorLoad
from tilewright.isa.warp import Shuffle
from tilewright.passes.context import Context, Tactic
from tilewright.passes.footprints import touched_by_lanes
from tilewright.passes.panels import by_one_lane
from tilewright.passes.register_budget import budget, resident_blocks
from tilewright.passes.rewriting import local
from tilewright.passes.slicing import project
from tilewright.passes.slots import has_producer, in_slot, stacked
from tilewright.passes.tensor_maps import Boxes, boxes
from tilewright.passes.turns import take_turns


@dataclass(frozen=True)
class _Channel:
    """A ring's barriers, and the variables that hold a role's place in it."""

    depth: int
    full: Buffer
    empty: Buffer
    slot: Load
    """The one that was taken last."""
    lap: Load

    @staticmethod
    def named(name: str, depth: int, consumers: int) -> _Channel:
        full, empty = (
            Buffer(f"{name}_{state}", (Const(depth),), UINT64, Scope.SHARED, arrive_counts=(count,) * depth)
            for state, count in (("full", 1), ("empty", consumers // WARP))
        )
        return _Channel(depth, full, empty, *(local(f"{name}_{what}", (), INT32).load() for what in ("last", "lap")))

    def start(self, origin: Stmt) -> Block:
        """At the end of the lap before the first."""
        ends = ((self.slot, self.depth - 1), (self.lap, 1))
        return tuple(Store(variable, Const(value, INT32), at=origin.at) for variable, value in ends)

    def take(self, barriers: Buffer, origin: Stmt) -> tuple[Block, Var]:
        """Moves on to the next slot, and waits on its barrier. A producer's first lap finds all slots empty.

        Moving on comes first, so that the old place is dead at once. While two are live, NVRTC copies one to the other
        at the loop's end, and ptxas then keeps neither, nor the descriptors made from them, in uniform registers.
        """
        slot, at = Var.below(f"{self.full.name.removesuffix('_full')}_slot", self.depth), origin.at
        wraps = equal(self.slot, self.depth - 1)
        return (
            Store(self.lap, self.lap ^ cast(wraps, INT32), at=at),
            Store(self.slot, select(wraps, Const(0, INT32), self.slot + 1), at=at),
            Let(slot, cast(self.slot, INDEX), at=at),
            MbarrierWait(barriers.address(slot), self.lap if barriers is self.full else self.lap ^ 1, at=at),
        ), slot

    def taken(self, lagging: bool) -> Expr:
        """The slot that was taken last, or if `lagging` the one before that."""
        if self.depth == 1:
            return ZERO
        last = cast(self.slot, INDEX)
        return select(equal(last, 0), self.depth - 1, last - 1) if lagging else last


def split_roles(kernel: Kernel, context: Context) -> Kernel:
    if not has_producer(kernel):
        return replace(kernel, body=transform(kernel.body, lambda s: s.body if isinstance(s, Produce) else None))
    splitter = _Splitter(kernel, context)
    producer, consumer = splitter.producer(), splitter.consumer(kernel.body, {})
    producer, consumer = splitter.with_tickets(producer, consumer)
    starts = splitter.starts()
    producer, consumer = (*starts, *renew(producer)), (*starts, *consumer)
    placement, end = dict(splitter.placement), kernel.shared_bytes
    for buffer in sorted(effects(*producer, *consumer).buffers, key=lambda buffer: buffer.serial):
        if buffer.scope is Scope.SHARED and buffer not in placement:
            start = -(-end // 8) * 8
            placement[buffer] = range(start, end := start + buffer.size_bytes)

    if (blocks_per_sm := resident_blocks(kernel, end, context)) > 1:
        context.used.add(Tactic.OCCUPANCY)
    registers, at = budget(kernel, blocks_per_sm), kernel.at
    trades, threads = registers.trades, kernel.threads + registers.producer_threads
    thread = Var.below(kernel.thread.name, threads)
    loading = (
        *[SetRegisters(registers.producer, False, at=at)] * trades,
        *branch(equal(thread // WARP, kernel.threads // WARP), by_one_lane(*producer)),
    )
    consumer = take_turns(kernel, Role(range(kernel.threads), consumer, at=at), context).body
    computing = (*[SetRegisters(registers.consumer, True, at=at)] * trades, *consumer)
    settle = substituter({BLOCKS_PER_SM: Const(blocks_per_sm), kernel.thread: thread % kernel.threads})
    body = (Role(range(kernel.threads), computing, at=at), Role(range(kernel.threads, threads), loading, at=at))
    return replace(
        kernel,
        grid=tuple(map(settle, kernel.grid)),
        threads=threads,
        thread=thread,
        body=map_expressions(body, settle),
        layouts=splitter.layouts,
        placement=placement,
        shared_bytes=end,
        blocks_per_sm=blocks_per_sm,
        entry_registers=registers.entry if trades else 0,
    )


def _converging(stmt: Stmt) -> Stmt:
    """If a warp may end a tile split, as guarded stores leave it, ptxas uses no uniform registers in the next."""
    if isinstance(stmt, For) and stmt.kind == "tiles":
        return replace(stmt, body=(*stmt.body, WarpBarrier(at=stmt.at)))
    return stmt


class _Splitter:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context = kernel, context
        rings = dict.fromkeys(stmt.ring for stmt in find(kernel.body, Await))
        self._stacks = {ring: stacked(ring) for ring in rings}
        self._channels = {ring: _Channel.named(ring.buffers[0].name, ring.depth, kernel.threads) for ring in rings}
        self._opened = list(self._channels.values())
        renamed = {tile: stack for stacks in self._stacks.values() for tile, stack in stacks.items()}
        self.layouts = {renamed.get(buffer, buffer): layout for buffer, layout in kernel.layouts.items()}
        self.placement = {renamed.get(buffer, buffer): span for buffer, span in kernel.placement.items()}
        self._touched_by_lanes = touched_by_lanes(kernel.body)

    def starts(self) -> Block:
        return tuple(stmt for channel in self._opened for stmt in channel.start(self._kernel))

    def producer(self) -> Block:
        def rule(fill: Stmt) -> Iterator[Stmt] | None:
            return self._load(fill) if isinstance(fill, Produce) else None

        return transform(project(self._kernel.body, find(self._kernel.body, Produce)), rule)

    def _load(self, fill: Produce) -> Iterator[Stmt]:
        channel = self._channels[fill.ring]
        acquire, slot = channel.take(channel.empty, fill)
        full, plans = channel.full.address(slot), []
        for copy in find(in_slot(fill.body, self._stacks[fill.ring], slot), Copy):
            plan = boxes(copy, self.layouts, self._context)
            assert isinstance(plan, Boxes), plan
            plans.append((plan, copy.at))
        yield from acquire
        if not self._touched_by_lanes.isdisjoint(fill.ring.buffers):
            yield ProxyFence(at=fill.at)  # a warp's arrival can overtake its loads, and so could TMA
        yield MbarrierExpect(full, Const(sum(plan.size_bytes for plan, _ in plans)), arrive=True, at=fill.at)
        for plan, at in plans:
            yield from plan.issue(partial(TensorLoad, barrier=full, at=at))

    def consumer(self, block: Block, slots: dict[Ring, Expr]) -> Block:
        slots, result = dict(slots), list[Stmt]()
        for stmt in block:
            if isinstance(stmt, Await):
                channel = self._channels[stmt.ring]
                wait, slots[stmt.ring] = channel.take(channel.full, stmt)
                result += wait
            elif isinstance(stmt, Release):
                channel = self._channels[stmt.ring]
                slot = slots[stmt.ring] if stmt.ring in slots and not stmt.lagging else channel.taken(stmt.lagging)
                result += self._release(channel, slot, not self._touched_by_lanes.isdisjoint(stmt.ring.buffers), stmt)
            elif stmt.blocks and not stmt.collective:
                hollow = self._in_slots(map_blocks(stmt, lambda _: ()), slots)
                result.append(replace(hollow, **{n: self.consumer(getattr(stmt, n), slots) for n in stmt.blocks}))  # type: ignore[arg-type]
            elif not isinstance(stmt, Produce):
                result.append(self._in_slots(stmt, slots))
        return tuple(map(_converging, result))

    def _in_slots(self, stmt: Stmt, slots: dict[Ring, Expr]) -> Stmt:
        touched = effects(stmt).buffers
        for ring, slot in slots.items():
            if not touched.isdisjoint(ring.buffers):
                (stmt,) = in_slot((stmt,), self._stacks[ring], slot)
        return stmt

    def _release(self, channel: _Channel, slot: Expr, by_lanes: bool, origin: Stmt) -> Block:
        """One lane speaks for its warp, once the others have finished too."""
        arrival = branch(
            equal(self._kernel.thread % WARP, 0), (MbarrierArrive(channel.empty.address(slot), at=origin.at),)
        )
        return (WarpBarrier(at=origin.at), *arrival) if by_lanes else arrival

    def with_tickets(self, producer: Block, consumer: Block) -> tuple[Block, Block]:
        """Where tiles are uneven, the producer draws each from a counter, and passes it on through a ring."""
        match producer, consumer:
            case (For(tickets=Expr() as total) as loading,), (For() as computing,):
                (blocks,), (block,), at = self._kernel.grid, self._kernel.block_indices, loading.at
            case _:
                return producer, consumer
        channel = _Channel.named("ticket", 2, self._kernel.threads)
        self._opened.append(channel)
        mailbox = Buffer.of("tickets", (2,), INT32, Scope.SHARED)
        counter = Buffer.of("tile_counter", (1,), INT32, Scope.GLOBAL)
        self._context.counters.append(counter)

        def rest(loop: For, ticket: Expr) -> Block:
            naming, number = computing.body[0], cast(ticket, INDEX)
            assert isinstance(naming, Let)
            # A producer whose loads are the same for every tile has no such statement.
            work = (stmt for stmt in loop.body if not (isinstance(stmt, Let) and stmt.var is naming.var))
            return (If(at_most(total, number), (Break(at=at),), at=at), replace(naming, value=number), *work)

        upcoming, drawn = local("ticket", (), INT32).load(), Var("drawn", INT32, 0)
        acquire, slot = channel.take(channel.empty, loading)
        # There is one draw for each tile, so the last knows that it may reset the counter.
        is_last = equal(cast(drawn, INDEX), total - 1)
        drawing = (
            *acquire,
            Store(mailbox.load(slot), upcoming, at=at),
            MbarrierArrive(channel.full.address(slot), at=at),
            *rest(loading, upcoming),
            Atomic(drawn, "add", counter.load(0), Const(1, INT32), at=at),
            *branch(is_last, (Atomic(None, "exchange", counter.load(0), Const(0, INT32), at=at),)),
            Store(upcoming, drawn + cast(blocks, INT32), at=at),
        )
        wait, slot = channel.take(channel.full, computing)
        ticket = Var("ticket", INT32, 0)
        reading = (
            *wait,
            Shuffle(ticket, "index", mailbox.load(slot), Const(0, INT32), at=at),  # tells ptxas that it is uniform
            *self._release(channel, slot, True, computing),
            *rest(computing, ticket),
        )
        return (Store(upcoming, cast(block, INT32), at=at), Loop(drawing, at=at)), (Loop(reading, at=at),)
