"""Splits a kernel into its roles: a producer fills the rings, and the kernel's own threads do the rest.

The consumers keep their thread numbers; the producer comes after them.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.footprints import touched_by_lanes
from tilewright.ir.arithmetic import TRUE, at_most, cast, equal, less, substituter
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import Const, Expr, Var
from tilewright.ir.program import BLOCKS_PER_SM, Kernel
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.schedule import Schedule
from tilewright.ir.stacks import in_stage, stacked
from tilewright.ir.statements import Block, Break, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import branch, effects, find, map_blocks, map_expressions, renew, transform
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARP
from tilewright.nvidia.mbarrier import MbarrierArrive
from tilewright.nvidia.sync import Barrier, SetRegisters, WarpBarrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.nvidia.tma import ProxyFence
from tilewright.nvidia.warp import Shuffle
from tilewright.passes.context import Context
from tilewright.passes.rewriting import local
from tilewright.passes.schedule.register_budget import registers_each
from tilewright.passes.sync.channels import Channel, arrive_for_warp
from tilewright.passes.sync.ping_pong import in_ping_pong
from tilewright.passes.sync.producer import Producer, arrivals, copies_asynchronously


def split_roles(kernel: Kernel, context: Context) -> Kernel:
    schedule, at = kernel.schedule, kernel.at
    if schedule is None or schedule.producer is None:
        return replace(kernel, body=transform(kernel.body, lambda s: s.body if isinstance(s, Produce) else None))
    threads = kernel.threads + schedule.producer.threads
    thread = Var.below(kernel.thread.name, threads)
    splitter = _Splitter(kernel, thread, context)
    loading, computing = splitter.roles(schedule)
    placement, end = dict(splitter.placement), kernel.shared_bytes
    for buffer in sorted(effects(*loading, *computing).buffers, key=lambda buffer: buffer.serial):
        if buffer.scope is Scope.SHARED and buffer not in placement:
            start = -(-end // 8) * 8
            placement[buffer] = range(start, end := start + buffer.size_bytes)
    trades = [[SetRegisters(r.registers, r.name == "consumer", at=at)] if r.registers else [] for r in schedule.roles]
    # A warp that asks for registers spins until they are free, and can keep the producer from freeing them.
    given = [Barrier(threads=Const(threads), at=at)] * bool(trades[0])
    body = (
        Role(range(kernel.threads), (*given, *trades[0], *computing), at=at),
        Role(range(kernel.threads, threads), (*trades[1], *given, *loading), at=at),
    )
    settle = substituter({BLOCKS_PER_SM: Const(schedule.blocks_per_sm), kernel.thread: thread % kernel.threads})
    return replace(
        kernel,
        grid=tuple(map(settle, kernel.grid)),
        threads=threads,
        thread=thread,
        body=map_expressions(body, settle),
        layouts=splitter.layouts,
        placement=placement,
        shared_bytes=end,
        blocks_per_sm=schedule.blocks_per_sm,
        entry_registers=registers_each(threads * schedule.blocks_per_sm) if trades[0] else 0,
    )


def _converging(stmt: Stmt) -> Stmt:
    """If a warp may end a tile split, as guarded stores leave it, ptxas uses no uniform registers in the next."""
    if isinstance(stmt, For) and stmt.kind == "tiles":
        return replace(stmt, body=(*stmt.body, WarpBarrier(at=stmt.at)))
    return stmt


class _Splitter:
    def __init__(self, kernel: Kernel, thread: Var, context: Context) -> None:
        self._kernel, self._thread, self._context = kernel, thread, context
        fills = {fill.ring: fill for fill in find(kernel.body, Produce)}
        rings = dict.fromkeys(stmt.ring for stmt in find(kernel.body, Await))
        self._stacks = {ring: stacked(ring) for ring in rings}
        self._channels = {
            ring: Channel.named(ring.buffers[0].name, ring.stages, arrivals(fills[ring]), kernel.threads // WARP)
            for ring in rings
        }
        self._opened = list(self._channels.values())
        self._by_cp_async = {ring for ring, fill in fills.items() if copies_asynchronously(fill)}
        renamed = {tile: stack for stacks in self._stacks.values() for tile, stack in stacks.items()}
        self.layouts = {renamed.get(buffer, buffer): layout for buffer, layout in kernel.layouts.items()}
        self.placement = {renamed.get(buffer, buffer): span for buffer, span in kernel.placement.items()}
        self._touched_by_lanes = touched_by_lanes(
            transform(kernel.body, lambda s: () if isinstance(s, Produce) else None)
        )
        self._producer = Producer(kernel, thread, self.layouts, context)

    def roles(self, schedule: Schedule) -> tuple[Block, Block]:
        """What the producer does, and what the consumers do."""

        def load(fill: Produce) -> Block:
            fenced = not self._touched_by_lanes.isdisjoint(fill.ring.buffers)
            return self._producer.load(fill, self._channels[fill.ring], self._stacks[fill.ring], fenced)

        kernel = self._kernel
        loading, computing = self._with_tickets(self._producer.body(load), self.consumer(kernel.body, {}))
        starts = tuple(stmt for channel in self._opened for stmt in channel.start(kernel))
        computing = (*starts, *computing)
        if schedule.ping_pong:
            computing = in_ping_pong(kernel, computing)
        return self._producer.on_its_threads((*starts, *renew(loading))), computing

    def _wait(self, stmt: Await, moves: Expr = TRUE) -> tuple[Block, Var]:
        channel = self._channels[stmt.ring]
        wait, stage = channel.take(channel.full, stmt, moves)
        # Only the reader can order what `cp.async` wrote with its `wgmma`.
        return (*wait, ProxyFence(at=stmt.at)) if stmt.ring in self._by_cp_async else wait, stage

    def _waiting_early(self, loop: For, stmt: Await) -> Block:
        """The loop, with the wait for each iteration's stage under the last MMA of the one before."""
        place = max(place for place, inner in enumerate(loop.body, 1) if isinstance(inner, Gemm))
        place = next((n for n in range(place, len(loop.body)) if isinstance(loop.body[n], WgmmaWait)), place)
        is_held = any(isinstance(inner, Release) and inner.ring is stmt.ring for inner in loop.body[place:])
        more = less(loop.var + 1, loop.extent)
        wait = self._wait(stmt, more)[0] if is_held else branch(more, self._wait(stmt)[0])
        body = (*loop.body[:place], *wait, *loop.body[place:])
        return *branch(less(0, loop.extent), self._wait(stmt)[0]), replace(loop, body=body)

    def consumer(self, block: Block, current: dict[Ring, Expr]) -> Block:
        current, result = dict(current), list[Stmt]()
        for stmt in block:
            if isinstance(stmt, For) and (early := [s for s in stmt.body if isinstance(s, Await) and s.early]):
                *first, stmt = self._waiting_early(stmt, *early)
                result += first
            if isinstance(stmt, Await) and stmt.early:
                current[stmt.ring] = awaited = Var.below("stage", stmt.ring.stages)
                result.append(Let(awaited, self._channels[stmt.ring].taken(delayed=False), at=stmt.at))
            elif isinstance(stmt, Await):
                wait, current[stmt.ring] = self._wait(stmt)
                result += wait
            elif isinstance(stmt, Release):
                channel = self._channels[stmt.ring]
                stage = current[stmt.ring] if stmt.ring in current and not stmt.delayed else channel.taken(stmt.delayed)
                by_lanes = not self._touched_by_lanes.isdisjoint(stmt.ring.buffers)
                result += arrive_for_warp(channel.empty, stage, self._kernel.thread, by_lanes, stmt)
            elif stmt.blocks and not stmt.collective:
                hollow = self._in_stages(map_blocks(stmt, lambda _: ()), current)
                moved = {inner.ring for inner in find((stmt,), Await)}
                current = {ring: stage for ring, stage in current.items() if ring not in moved}
                result.append(replace(hollow, **{n: self.consumer(getattr(stmt, n), current) for n in stmt.blocks}))  # type: ignore[arg-type]
            elif not isinstance(stmt, Produce):
                result.append(self._in_stages(stmt, current))
        return tuple(map(_converging, result))

    def _in_stages(self, stmt: Stmt, current: dict[Ring, Expr]) -> Stmt:
        touched = effects(stmt).buffers
        for ring, stage in current.items():
            if not touched.isdisjoint(ring.buffers):
                (stmt,) = in_stage((stmt,), self._stacks[ring], stage)
        return stmt

    def _with_tickets(self, producer: Block, consumer: Block) -> tuple[Block, Block]:
        """Where tiles are uneven, the producer draws each from a counter, and passes it on through a ring."""
        match producer, consumer:
            case (For(tickets=Expr() as total) as loading,), (For() as computing,):
                (blocks,), (block,), at = self._kernel.grid, self._kernel.block_indices, loading.at
            case _:
                return producer, consumer
        readers = self._thread.high + 1 if self._producer.copies else self._kernel.threads
        channel = Channel.named("ticket", 2, 1, readers // WARP)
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

        def reading(place: Channel, thread: Expr, loop: For) -> Block:
            (wait, stage), ticket = place.take(place.full, loop), Var("ticket", INT32, 0)
            # Through a shuffle, ptxas sees that it is uniform.
            read = Shuffle(ticket, "index", mailbox.load(stage), Const(0, INT32), at=at)
            return (*wait, read, *arrive_for_warp(place.empty, stage, thread, True, loop), *rest(loop, ticket))

        upcoming, drawn = local("ticket", (), INT32).load(), Var("drawn", INT32, 0)
        acquire, stage = channel.take(channel.empty, loading)
        posting = (
            *acquire,
            Store(mailbox.load(stage), upcoming, at=at),
            MbarrierArrive(channel.full.address(stage), at=at),
        )
        # There is one draw for each tile, so the last knows that it may reset the counter.
        is_last = equal(cast(drawn, INDEX), total - 1)
        drawing = (
            Atomic(drawn, "add", counter.load(0), Const(1, INT32), at=at),
            *branch(is_last, (Atomic(None, "exchange", counter.load(0), Const(0, INT32), at=at),)),
            Store(upcoming, drawn + cast(blocks, INT32), at=at),
        )
        if self._producer.copies:
            self._opened.append(own := channel.other_place())
            is_first = equal(self._thread, self._kernel.threads)
            work = (*branch(is_first, posting), *reading(own, self._thread, loading), *branch(is_first, drawing))
        else:
            work = (*posting, *rest(loading, upcoming), *drawing)
        start = Store(upcoming, cast(block, INT32), at=at)
        return (start, Loop(work, at=at)), (Loop(reading(channel, self._kernel.thread, computing), at=at),)
