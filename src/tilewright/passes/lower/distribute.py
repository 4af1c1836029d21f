"""Turns collective statements into what each thread does, and fragments into arrays of registers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import zip_longest
from math import gcd, prod

from tilewright.analysis.accesses import contiguous_accesses, elements, may_load_ahead, only_contributes
from tilewright.analysis.clusters import rank_of, ranks_in
from tilewright.analysis.footprints import touched_by_lanes
from tilewright.analysis.signals import has_opaque
from tilewright.analysis.thread_groups import overlap
from tilewright.ir.arithmetic import ONE, TRUE, ZERO, all_of, ceildiv, equal, less, rewriter, substitute
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Const, Element, Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Loop, Role, Stmt, Store
from tilewright.ir.tiles import ClusterSum, Combine, Copy, Gemm, Parallel, Reduce, Scan
from tilewright.ir.traverse import (
    branch,
    buffers_in,
    contains,
    effects,
    expressions,
    find,
    map_elements,
    renew,
    substitute_in,
    transform,
    walk,
)
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARP
from tilewright.nvidia.escapes import Extern, Print
from tilewright.nvidia.mbarrier import MbarrierExpect
from tilewright.nvidia.moves import VectorMove
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tensor_core import PinRegisters, Wgmma, WgmmaFence, WgmmaWait
from tilewright.nvidia.tma import BulkCommit, BulkWait, ProxyFence, TensorLoad, TensorStore
from tilewright.passes.context import VECTOR_BYTES, Context
from tilewright.passes.lower.clusters import sum_in_cluster
from tilewright.passes.lower.matrix_moves import matrix_move, trade_runs
from tilewright.passes.lower.mma_steps import MmaSteps
from tilewright.passes.lower.panels import by_one_lane, panel_stores
from tilewright.passes.lower.reductions import across_threads, keep_in_first, within_thread
from tilewright.passes.lower.scans import scan_phases
from tilewright.passes.lower.walks import one_store_each, read_ahead
from tilewright.passes.place.exchanges import Exchange
from tilewright.passes.place.tensor_maps import Boxes, boxes
from tilewright.passes.rewriting import is_among, local, repeat, rewrite, temporary, thread_in_group

UNROLLED_ROUNDS = 8
SMALL_BODY = 64
SHORT_RUN = 4
LONGEST_UNROLLED = 256
MOST_STAGED_BYTES = 256
LONG_ROW = 32


def distribute(kernel: Kernel, context: Context) -> Kernel:
    distributor = _Distributor(kernel, context)
    body = distributor.bare_accesses(rewrite(kernel, distributor.lower).body)
    registers = {*distributor.registers.values(), *(x.buffer for mma in find(body, Wgmma) for x in mma.operands)}
    return replace(kernel, body=_await_stores(_unroll_register_loops(body, registers)))


class _Distributor:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context = kernel, context
        fragments = (buffer for buffer in buffers_in(kernel.body) if buffer.scope is Scope.FRAGMENT)
        self._layouts = {b: layout for b in fragments if isinstance(layout := kernel.layouts.get(b), Layout)}
        self.registers = {b: local(b.name, (layout.register_count,), b.dtype) for b, layout in self._layouts.items()}
        self._mmas = MmaSteps(kernel.layouts, self.registers)

    @cached_property
    def _touched_by_lanes(self) -> list[range]:
        touched = touched_by_lanes(self._kernel.body)
        return [span for buffer, span in self._kernel.placement.items() if buffer in touched]

    def lower(self, stmt: Stmt, group: range) -> Iterable[Stmt] | None:
        if isinstance(stmt, Parallel):
            assert stmt.layout is not None
            return self._on(stmt.layout.group, group, lambda thread: self._loop(stmt, thread))
        if isinstance(stmt, Gemm):
            steps = self._mmas
            return self._on(
                steps.tiling(stmt).group,
                group,
                lambda t: steps.wgmma(stmt, t) if stmt.unit == "wgmma" else steps.mma(stmt),
            )
        if isinstance(stmt, WgmmaWait):
            return replace(stmt, retires=()), *self._mmas.pins(stmt.retires, stmt)
        if isinstance(stmt, WgmmaFence):
            return *self._mmas.pins(stmt.operands, stmt), replace(stmt, operands=())
        if isinstance(stmt, PinRegisters):
            held = self.registers.get(stmt.buffer.root, stmt.buffer.root)
            return (replace(stmt, buffer=held),) if held.scope is Scope.LOCAL and len(held.shape) == 1 else ()
        if isinstance(stmt, Extern):
            return (replace(stmt, written=tuple(self.registers.get(buffer, buffer) for buffer in stmt.written)),)
        if isinstance(stmt, Reduce | Combine):
            return self._reduction(stmt, group)
        if isinstance(stmt, ClusterSum):
            holders = {self.registers[fragment]: self._layouts[fragment].group for fragment in stmt.fragments}
            return sum_in_cluster(stmt, holders, self._kernel)
        if isinstance(stmt, Scan):
            layout, held = self._layouts[stmt.target.buffer], self.registers[stmt.target.buffer]
            return self._in_phases(
                scan_phases(stmt, layout, thread_in_group(self._kernel, layout.group), held), layout, group, stmt
            )
        if isinstance(stmt, Copy) and stmt.scratch is not None:
            layout, held = self._layouts[stmt.source.buffer], self.registers[stmt.source.buffer]
            return self._on(layout.group, group, lambda thread: panel_stores(stmt, layout, thread, held))
        if isinstance(stmt, Copy) and stmt.source.buffer in self.registers:
            source, target = (self.registers[end.buffer] for end in (stmt.source, stmt.target))
            before, after = (self._layouts[end.buffer] for end in (stmt.source, stmt.target))
            if before.threads == after.threads:
                return _move_registers(source, target, stmt)
            return self._on(before.group, group, lambda thread: trade_runs(stmt, before, after, thread, source, target))
        return self._tma_copy(stmt, group) if isinstance(stmt, Copy) else None

    def _on(self, threads: range, group: range, work: Callable[[Expr], Iterable[Stmt]]) -> Block:
        block = tuple(work(thread_in_group(self._kernel, threads)))
        return block if threads == group else branch(is_among(thread_in_group(self._kernel, group), threads), block)

    def _loop(self, loop: Parallel, thread: Expr) -> Block:
        if (move := matrix_move(loop, self._context)) is None or self._kernel.thread in move.element.variables:
            return self._by_tested_rows(loop, thread) or self._with_crosswise_loads(loop, thread)
        (store,) = loop.body
        assert loop.layout is not None and isinstance(store, Store)
        fragment = store.value if move.is_store else store.target
        other = store.target if move.is_store else store.value
        only_moves = other is move.element and fragment.args == loop.vars
        if only_moves and isinstance(fragment, Element) and self._layouts.get(fragment.buffer) == loop.layout:
            return move.instructions(thread, self.registers[fragment.buffer])
        staged = self._staged(move.element, loop.layout)
        held = self.registers[staged]
        body = map_elements(loop.body, [move.element.buffer], lambda _: staged.load(*loop.vars))
        work, moves = self._iterations(replace(loop, body=body), thread), move.instructions(thread, held)
        return (*work, *moves) if move.is_store else (*moves, *work)

    def _staged(self, element: Element, layout: Layout) -> Buffer:
        staged = Buffer.of(f"{element.buffer.name}_held", layout.shape, element.dtype, Scope.FRAGMENT)
        self._layouts[staged] = layout
        self.registers[staged] = temporary(staged.name, layout.register_count, staged.dtype)
        return staged

    def _by_tested_rows(self, loop: Parallel, thread: Expr) -> Block | None:
        """Work on registers under a condition that a long row has in common is skipped by one branch for each row."""
        match loop:
            case Parallel(layout=Layout() as layout, body=(If(otherwise=()) as guard,)):
                tested, touched = guard.condition, effects(loop)
            case _:
                return None
        axes = {axis for axis, var in enumerate(loop.vars) if var in tested.variables}
        outer = Layout(layout.shape, (), tuple(digit for digit in layout.registers if digit.axis in axes))
        inner = replace(layout, registers=tuple(digit for digit in layout.registers if digit.axis not in axes))
        is_exact = loop.extents == tuple(map(Const, layout.padded_shape)) and layout.replicas == 1
        in_registers = all(buffer.scope is Scope.FRAGMENT for buffer in touched.buffers)
        is_steady = tested.roots and tested.roots.isdisjoint(touched.writes) and not has_opaque(loop.body)
        if not (is_exact and in_registers and is_steady) or inner.register_count < LONG_ROW:
            return None

        def register(expr: Expr) -> Expr:
            return self._register(expr, layout.first_thread) if isinstance(expr, Element) else expr

        def row(number: Expr) -> Block:
            origin = outer.element(ZERO, number)
            first = [i + by for i, by in zip(inner.element(thread, ZERO), origin)]
            work = self._iterations(replace(loop, body=guard.then, layout=inner), thread, origin)
            test = substitute(tested, dict(zip(loop.vars, first)))
            return branch(rewriter(register, lambda expr: expr.buffers)(test), work)

        return repeat("row", outer.register_count, row)

    def _with_crosswise_loads(self, loop: Parallel, thread: Expr) -> Block:
        """What is contiguous along a thread's second run is loaded first, by a loop that follows that run."""
        layout = loop.layout
        assert layout is not None
        turned = layout.turned()
        if turned is None or loop.extents != tuple(map(Const, layout.shape)) or has_opaque(loop.body):
            return self._iterations(loop, thread)
        loads = [e for e in contiguous_accesses(loop, turned.registers[0].axis) if self._may_stage(e, loop, layout)]
        each = sum(load.dtype.bytes for load in loads)
        # If a thread's whole share would take too many registers, it loads one rectangle at a time.
        kept = len(layout.registers) if layout.register_count * each <= MOST_STAGED_BYTES else 2
        inner, turned = (replace(whole, registers=whole.registers[:kept]) for whole in (layout, turned))
        outer = Layout(layout.shape, (), layout.registers[kept:])
        if not loads or inner.register_count * each > MOST_STAGED_BYTES:
            return self._iterations(loop, thread)
        held: dict[Expr, Load] = {load: self._staged(load, turned).load(*loop.vars) for load in loads}
        fetches = [replace(loop, body=(Store(to, load, at=loop.at),), layout=turned) for load, to in held.items()]
        rest = replace(loop, body=map_elements(loop.body, buffers_in((loop,)), lambda e: held.get(e, e)), layout=inner)

        def rectangle(number: Expr) -> Iterator[Stmt]:
            for part in (*fetches, rest):
                yield from self._iterations(part, thread, outer.element(ZERO, number))

        return repeat("rectangle", outer.register_count, rectangle)

    def _may_stage(self, element: Element, loop: Parallel, layout: Layout) -> bool:
        """Whether it is a load that differs along the first run too, and is safe without its conditions."""
        buffer, touched = element.buffer, effects(loop)
        if buffer.scope is Scope.GLOBAL:
            is_safe = buffer.root not in effects(self._kernel).writes and may_load_ahead(element, loop.body)
        else:
            is_safe = buffer.root not in touched.writes and buffer.contains(element.args) is TRUE
        known = element.variables <= {*loop.vars, *touched.uses} and element.roots == {buffer.root}
        crosses = loop.vars[layout.registers[0].axis] in element.variables
        return isinstance(element, Load) and is_safe and known and crosses and element.dtype.bits >= 8

    def _iterations(self, loop: Parallel, thread: Expr, origin: Sequence[Expr] = ()) -> Block:
        layout = loop.layout
        assert layout is not None
        extents, lanes = _register_loops(loop, layout)
        digits = [Var.below("v" if lanes and not number else "r", extent) for number, extent in enumerate(extents)]
        register = sum((var * prod(extents[:number]) for number, var in enumerate(digits)), ZERO)
        position = [i + by for i, by in zip_longest(layout.element(thread, register), origin, fillvalue=ZERO)]
        rounds = ceildiv(loop.extents[0], layout.shape[0]) if loop.extents else Const(1)
        turn = Var.below("round", rounds)
        if loop.extents:
            position[0] += turn * layout.shape[0]
        inside = all_of(less(index, extent) for index, extent in zip(position, loop.extents or (ONE,)))
        body = loop.body if layout.replicas == 1 else _once(loop, equal(layout.replica(thread), 0))
        body = branch(inside, substitute_in(body, dict(zip(loop.vars, position))))
        in_registers = any(buffer.scope is Scope.FRAGMENT for buffer in effects(loop).buffers)
        body = map_elements(body, self._layouts, lambda element: self._register(element, layout.first_thread))
        body = read_ahead(body)
        for number, var in enumerate(digits):
            short = in_registers or var.high < UNROLLED_ROUNDS
            kind = "vectorized" if lanes and not number else "unrolled" if short else "serial"
            parts = one_store_each(body) if kind == "vectorized" else [body]
            loops = [For(var, Const(var.high + 1), part, kind, at=loop.at) for part in parts if part]  # type: ignore[arg-type]
            body = (*loops[:1], *(copy for other in loops[1:] for copy in renew((other,))))
        if rounds.low == rounds.high == 1 or not body:
            return body
        # Rounds that only move data are cheap to unroll, and their loads are then in flight together.
        size = sum(expr.size for stmt in walk(loop.body) for expr in expressions(stmt))
        is_flat = not contains(loop.body, For, Loop)
        moves = size <= SMALL_BODY and is_flat
        # So must be those of short runs, which would else leave a thread with few bytes under way.
        starves = (
            is_flat and layout.register_count <= SHORT_RUN and any(b.scope is Scope.GLOBAL for b in effects(loop).reads)
        )
        if 0 < rounds.low == rounds.high <= UNROLLED_ROUNDS * (2 if moves or starves else 1):
            return (For(turn, rounds, body, "unrolled", at=loop.at),)
        unroll = UNROLLED_ROUNDS if moves else UNROLLED_ROUNDS // 2 * starves
        if starves and all(buffer.scope is Scope.SHARED for buffer in effects(loop).writes):
            unroll *= 2  # the whole block waits for a tile
        return (For(turn, rounds, body, unroll=unroll, at=loop.at),)

    def _register(self, element: Element, first_thread: int) -> Expr:
        """Along an axis that is spread, all threads use the same register, so the first thread's will do."""
        layout, first = self._layouts[element.buffer], {self._kernel.thread: Const(first_thread)}
        indices = [substitute(i, first) if layout.spreads(axis) else i for axis, i in enumerate(element.args)]
        return type(element)(self.registers[element.buffer], (ZERO + layout.register(indices),))

    def bare_accesses(self, block: Block) -> Block:
        """What is left are fragments that every thread holds whole, and the addresses of threads' own registers."""
        return map_elements(block, self._layouts, lambda element: self._register(element, 0))

    def _reduction(self, stmt: Reduce | Combine, group: range) -> Iterator[Stmt]:
        source, result = (stmt.source.buffer, stmt.target.buffer) if isinstance(stmt, Reduce) else (stmt.buffer,) * 2
        layout, held = self._layouts[source], self.registers[result]
        operator = stmt.operator or result.reduction
        assert operator is not None
        thread = thread_in_group(self._kernel, layout.group)
        before: Block = ()
        after: Block = ()
        if isinstance(stmt, Combine) and stmt.undo:
            before = keep_in_first(stmt, operator, layout, thread, held)
        elif isinstance(stmt, Combine) or not stmt.partial:
            exchange = Exchange.of(stmt, self._layouts)
            before, after = across_threads(stmt, operator, exchange, thread - layout.first_thread, held)
        if isinstance(stmt, Reduce):
            before = (*within_thread(stmt, layout, thread, self.registers[source], held), *before)
        return self._in_phases([before, after] if after else [before], layout, group, stmt)

    def _in_phases(self, phases: list[Block], layout: Layout, group: range, origin: Stmt) -> Iterator[Stmt]:
        for number, phase in enumerate(phases):
            yield from [Barrier(at=origin.at)] * (number > 0)
            yield from self._on(layout.group, group, lambda _, work=phase: work)  # type: ignore[misc]

    def _tma_copy(self, copy: Copy, group: range) -> Block:
        plan, at = boxes(copy, self._kernel.layouts, self._context), copy.at
        assert isinstance(plan, Boxes), plan
        if (barrier := copy.barrier) is not None:
            expect = MbarrierExpect(barrier, Const(plan.size_bytes), at=at)
            # The threads' last accesses to these bytes may still be under way, even after a barrier.
            span = self._kernel.placement[copy.target.buffer.root]
            fence = [ProxyFence(in_cluster=bool(copy.multicast), at=at)]
            fence *= any(overlap(span, other) for other in self._touched_by_lanes)
            loads = plan.issue(partial(TensorLoad, barrier=barrier, multicast=copy.multicast, at=at))
            if copy.multicast:
                rank = rank_of(self._kernel.block_indices, self._kernel.cluster)
                loads = branch(equal(rank, ranks_in(copy.multicast)[0]), loads)
            work = (*fence, expect, *loads)
        else:
            work = (*plan.issue(partial(TensorStore, at=at)), BulkCommit(at=at))
        own = thread_in_group(self._kernel, group) - group.start
        if group.start % WARP or len(group) < WARP:
            return branch(equal(own, 0), work)
        return branch(equal(own // WARP, 0), by_one_lane(*work))


def _move_registers(source: Buffer, target: Buffer, origin: Stmt) -> Block:
    """Between fragments of one layout. Narrow elements stay packed, so that nothing waits for a load to unpack it."""
    size = gcd(source.size_bytes, VECTOR_BYTES)
    count = size * 8 // source.dtype.bits

    def move(number: Expr) -> Block:
        return (VectorMove(target.address(number * count), source.address(number * count), size, at=origin.at),)

    return repeat("chunk", source.size_bytes // size, move)


def _register_loops(loop: Parallel, layout: Layout) -> tuple[list[int], bool]:
    """The extents of the loops over a thread's iterations, innermost first, and whether that one is for vectors.

    Memory needs a loop for each digit. Work on registers alone takes as few as it can, since NVRTC is slow on nests.
    """
    extents, touched = [digit.extent for digit in layout.registers], effects(loop)
    if not extents or {buffer.scope for buffer in touched.buffers} - {Scope.LOCAL} != {Scope.FRAGMENT}:
        return extents, True
    if any(buffer.dtype.bits < 32 for buffer in touched.writes):  # narrow floats are made in pairs
        return [extents[0], *[prod(extents[1:])] * (len(extents) > 1)], True
    return [prod(extents)], False


def _once(loop: Parallel, is_first: Expr) -> Block:
    """Every replica keeps its own copy of a fragment up to date, but only the first changes anything else."""
    touched = effects(loop)

    def is_kept_by_all(buffer: Buffer) -> bool:
        return buffer.scope is Scope.FRAGMENT and not (buffer.reduction and only_contributes(loop, buffer))

    if not any(map(is_kept_by_all, touched.writes)):
        return branch(is_first, loop.body)

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Store | Atomic):
            buffer = stmt.target.buffer
            return None if buffer.scope is Scope.LOCAL or is_kept_by_all(buffer) else branch(is_first, (stmt,))
        return branch(is_first, (stmt,)) if isinstance(stmt, Print) else None

    return transform(loop.body, rule)


def _unroll_register_loops(block: Block, registers: set[Buffer]) -> Block:
    """A register cannot be chosen at run time: the array would move to memory."""
    choosing = {
        var for e in elements(block, Scope.LOCAL) if e.buffer in registers for i in e.args for var in i.variables
    }

    def rule(loop: Stmt) -> Stmt | None:
        if isinstance(loop, For) and loop.kind == "serial" and loop.var in choosing:
            return replace(loop, kind="unrolled") if loop.extent.low == loop.extent.high <= LONGEST_UNROLLED else None
        return None

    return transform(block, rule)


def _await_stores(block: Block) -> Block:
    """Shared memory must outlive the TMA stores that read it."""
    if not contains(block, TensorStore):
        return block
    if all(isinstance(stmt, Role) for stmt in block):
        return tuple(replace(role, body=_await_stores(role.body)) for role in block if isinstance(role, Role))
    return (*block, BulkWait(0, at=block[-1].at))
