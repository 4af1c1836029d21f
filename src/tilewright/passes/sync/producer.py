"""What a producer does: one lane that starts TMA loads, or a warpgroup that also gathers and converts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import partial

from tilewright.analysis.accesses import axes_by_contiguity, contiguous_accesses
from tilewright.analysis.liveness import may_jump
from tilewright.analysis.slicing import project
from tilewright.analysis.streams import can_shift, fetchable_loads, fetched_layout
from tilewright.ir.arithmetic import equal
from tilewright.ir.buffers import Buffer, constants
from tilewright.ir.expr import Const, Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Produce
from tilewright.ir.stacks import in_stage
from tilewright.ir.statements import Block, For, Stmt, Store
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import branch, contains, effects, find, transform
from tilewright.layout import Layout, SharedLayout
from tilewright.nvidia.base import WARP, WARPGROUP
from tilewright.nvidia.mbarrier import AsyncArrive, MbarrierExpect
from tilewright.nvidia.tma import ProxyFence, TensorLoad
from tilewright.passes.context import Context, Tactic
from tilewright.passes.lower.panels import by_one_lane
from tilewright.passes.place.coalescing import aligned_width, spread, tiled_layout, vector_width
from tilewright.passes.place.tensor_maps import Boxes, boxes
from tilewright.passes.schedule.engines import MOST_FETCHED_BYTES
from tilewright.passes.sync.channels import Channel, arrive_for_warp
from tilewright.passes.sync.prefetch import with_prefetch


def copies_asynchronously(fill: Produce) -> bool:
    return any(store.is_async for store in find(fill.body, Store))


def arrivals(fill: Produce) -> int:
    """At a stage's `full` barrier: one for TMA, one for each warp that stores, and one for each thread's `cp.async`."""
    by_warps = WARPGROUP // WARP * contains(fill.body, Parallel)
    return contains(fill.body, Copy) + by_warps + WARPGROUP * copies_asynchronously(fill)


class Producer:
    def __init__(
        self, kernel: Kernel, thread: Var, layouts: MutableMapping[Buffer, Layout | SharedLayout], context: Context
    ) -> None:
        self._kernel, self._thread, self._layouts, self._context = kernel, thread, layouts, context
        self._group = range(kernel.threads, thread.high + 1)
        self._is_first_warp = equal(thread // WARP, kernel.threads // WARP)
        self._fills = find(kernel.body, Produce)
        self.copies = contains(self._fills, Parallel)
        """Whether all its threads run, and not one lane alone."""

    def body(self, load: Callable[[Produce], Block]) -> Block:
        loads = transform(project(self._kernel.body, self._fills), self._with_prefetch)
        return transform(loads, lambda stmt: load(stmt) if isinstance(stmt, Produce) else None)

    def on_its_threads(self, block: Block) -> Block:
        return block if self.copies else branch(self._is_first_warp, by_one_lane(*block))

    def load(self, fill: Produce, channel: Channel, stacks: Mapping[Buffer, Buffer], is_read_by_lanes: bool) -> Block:
        acquire, stage = channel.take(channel.empty, fill)
        body, at = in_stage(fill.body, stacks, stage), fill.at
        starts = tuple(self._by_tma(find(body, Copy), channel, stage, is_read_by_lanes))
        if not self.copies:
            return (*acquire, *starts)
        starts = by_one_lane(*starts) if starts else ()
        if not (loops := find(body, Parallel)):  # a warp that takes no part could fall a lap behind
            return branch(self._is_first_warp, (*acquire, *starts))
        loops = [loop if loop.layout else spread(loop, self._group, self._context) for loop in loops]
        # After `cp.async` the consumers fence, for all the ring's stores.
        ending = AsyncArrive(channel.full.address(stage), at=at) if copies_asynchronously(fill) else ProxyFence(at=at)
        arrival = arrive_for_warp(channel.full, stage, self._thread, True, fill)
        return (*acquire, *branch(self._is_first_warp, starts), *loops, ending, *arrival)

    def _by_tma(self, copies: list[Copy], channel: Channel, stage: Expr, is_read_by_lanes: bool) -> Iterator[Stmt]:
        if not copies:
            return
        full, at = channel.full.address(stage), copies[0].at
        plans = [plan for copy in copies if isinstance(plan := boxes(copy, self._layouts, self._context), Boxes)]
        if is_read_by_lanes:
            yield ProxyFence(at=at)  # a warp's arrival can overtake its loads, and so could TMA
        yield MbarrierExpect(full, Const(sum(plan.size_bytes for plan in plans)), arrive=True, at=at)
        for plan, copy in zip(plans, copies, strict=True):
            yield from plan.issue(partial(TensorLoad, barrier=full, at=copy.at))

    def _with_prefetch(self, loop: Stmt) -> Block | None:
        """Fetches an iteration early what is converted, and the indices of what is gathered."""
        if not isinstance(loop, For):
            return None
        sources: dict[Parallel, list[Load]] = {}
        written = effects(self._kernel).writes

        def prepared(load: Stmt, fill: Produce) -> Stmt:
            if not isinstance(load, Parallel):
                return load
            load_in_place = self._laid_out(load)
            if any(store.is_async for store in find(load.body, Store)):
                wanted = self._lookups(load_in_place, fill, loop)
            else:
                wanted = fetchable_loads(load_in_place, written) if fill.prefetches else []
            if wanted:
                sources[load_in_place] = wanted
            return load_in_place if wanted else load

        body = tuple(
            replace(s, body=tuple(prepared(load, s) for load in s.body)) if isinstance(s, Produce) else s
            for s in loop.body
        )
        if not sources:
            return None
        first, fetching = with_prefetch(replace(loop, body=body), sources, self._layouts)
        return *first, fetching

    def _lookups(self, load: Parallel, fill: Produce, loop: For) -> list[Load]:
        """The loads in the subscripts of a gather, if they may run early and take few registers."""
        if (
            not self._context.allows(Tactic.PREFETCH)
            or may_jump(loop.body)
            or not can_shift([fill], loop, self._kernel)
        ):
            return []
        found = fetchable_loads(load, effects(self._kernel).writes, in_subscripts=True)
        sizes = (fetched_layout(load, source).register_count * source.dtype.bytes for source in found)
        if not 0 < sum(sizes) <= MOST_FETCHED_BYTES or any(source.dtype.bits < 8 for source in found):
            return []
        self._context.used.add(Tactic.PREFETCH)
        return found

    def _laid_out(self, load: Parallel) -> Parallel:
        order = axes_by_contiguity(load)
        width = min(vector_width(contiguous_accesses(load, order[0])), aligned_width([load], order[0], self._context))
        return replace(load, layout=tiled_layout(constants(load.extents), self._group, order, width))
