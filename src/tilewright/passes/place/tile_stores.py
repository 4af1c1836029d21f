"""Sends an MMA's result to global memory through TMA, in panels, each warp by itself.

    for i, j in Parallel(m, n): C[y + i, x + j] = f(acc[i, j])      ->      ... out[i, j] = f(acc[i, j])
                                                                            copy(out, C[y, x]) through scratch

A tile that the program itself stages in shared memory is treated alike, which frees that memory for more stages. So
are atomic sums. The stores finish later, so this is legal only if nothing else in the kernel watches for them or
touches the tensor, but to read an element before it is stored. A store under a condition leaves this way on the tiles
where it holds throughout.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import TypeGuard

from tilewright._records import Value
from tilewright.analysis.clusters import cooperates
from tilewright.analysis.conditions import conjuncts, margin, margin_in_bounds, throughout
from tilewright.analysis.liveness import box, is_live_after
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir.arithmetic import FALSE, TRUE, all_of, at_most, nodes, product, select, substitute
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.expr import Const, Expr, Load, Op
from tilewright.ir.operators import DIVISIONS
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Continue, For, If, Loop, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import (
    branch,
    buffer_of,
    contains,
    effects,
    find,
    own_effects,
    read_by,
    renew,
    substitute_in,
    transform,
    walk,
)
from tilewright.layout import SharedLayout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARP
from tilewright.nvidia.cluster import ClusterArrive
from tilewright.nvidia.sync import ThreadExit
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.passes.context import Context, Obstacle, Tactic
from tilewright.passes.place import tensor_maps
from tilewright.passes.place.mma import Tiling
from tilewright.passes.rewriting import rewrite_blocks
from tilewright.passes.schedule.tile_order import block_obstacle

ROOMY_BYTES = 32 * 1024
"""A tile up to this size is staged whole. A larger one takes turns in two panels for each warp, if room is short."""
SLACK_BYTES = 4096
"""For what is not yet known: barriers, alignment, and second versions of small tiles."""
_EXITS = Obstacle("a thread may exit while it is under way", "put the rest of the kernel under a condition instead")
_THROUGH_SHARED = (
    "write it to a shared tile in the tensor's order, and store that, so that at least its vectors are wide"
)


class _Exit(Value):
    """A statement of a loop's body that TMA can stand in for, on the tiles where `condition` holds."""

    stmt: Stmt
    store: Store | Atomic
    region: Region
    condition: Expr
    in_order: bool


def store_through_tma(kernel: Kernel, context: Context) -> Kernel:
    wanted = context.has("tma") and context.allows(Tactic.TMA_STORE) and contains(kernel.body, Gemm, Wgmma)
    if not wanted:
        return kernel
    rewriter = _Rewriter(kernel, context)
    return replace(kernel, body=rewrite_blocks(kernel.body, rewriter.block), layouts=rewriter.layouts)


def _is_mostly_idle(loop: Parallel) -> bool:
    """Whether the tile is many times the size of all that it is stored to. Panels would pass all of it."""
    tensors = [buffer for buffer in effects(loop).writes if buffer.scope is Scope.GLOBAL]
    return bool(tensors) and all(8 * product(b.shape).high <= product(loop.extents).low for b in tensors)


def _waiting_blocks(kernel: Kernel) -> Obstacle | None:
    """Blocks that pass their cluster's barriers in straight-line code cannot take turns at one statement's stores."""
    meet_in_step = all(arrival in kernel.body for arrival in find(kernel.body, ClusterArrive))
    return block_obstacle(replace(kernel, cluster=()) if cooperates(kernel.body) and meet_in_step else kernel)


class _Rewriter:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context, self._uniformity = kernel, context, Uniformity(kernel)
        self.layouts = dict(kernel.layouts)
        self._panels: dict[tuple[range, int, int, int | None], Buffer] = {}
        self._obstacle = _EXITS if contains(kernel.body, ThreadExit) else _waiting_blocks(kernel)
        self._is_stored_in_parts = cache(partial(_stored_in_parts, kernel=kernel))

    def block(self, block: Block) -> Iterator[Stmt]:
        skip = None
        for stmt, following in zip(block, (*block[1:], None)):
            if stmt is skip:
                continue
            if not isinstance(stmt, Parallel) or not _holds_accumulator_rows(stmt):
                yield stmt
                continue
            loop = _forwarded(stmt, following, self._kernel) or stmt
            if loop is stmt:
                self._remark_on_narrow_stores(loop)
            if _is_mostly_idle(loop) or not (
                exits := [found for inner in loop.body if (found := self._exit(inner, loop))]
            ):
                yield stmt
                continue
            skip = None if loop is stmt else following
            yield from branch(all_of(way.condition for way in exits), self._divert(loop, exits), renew((loop,)))
            self._context.used.add(Tactic.TMA_STORE)
            self._context.remark("tma_store", "leaves through TMA, in panels", exits[0].store.at)

    def _remark_on_narrow_stores(self, loop: Parallel) -> None:
        """On those that are not even candidates: each thread makes them two elements at a time, or one."""
        for store in find(loop.body, Store):
            target = store.target
            if target.buffer.scope is not Scope.GLOBAL or not target.variables.issuperset(loop.vars):
                continue
            if (swept := box(target, loop)) is None or swept[1] != (0, 1):
                reason = f"the result is scattered or transposed in {target.buffer.name}"
            elif target.dtype.bits < 16:
                reason = "its elements have fewer than 16 bits"
            else:
                continue
            self._context.missed("tma_store", "does not use TMA", Obstacle(reason, _THROUGH_SHARED), store.at)

    def _exit(self, stmt: Stmt, loop: Parallel) -> _Exit | None:
        store, guard = guarded(stmt)
        if store is None or store.target.buffer.scope is not Scope.GLOBAL:
            return None
        swept, tensor = box(store.target, loop), store.target.buffer
        if swept is None or swept[1] != (0, 1):
            return None
        if not (tensor.dtype.bits in (16, 32) if isinstance(store, Store) else _is_plain_sum(store)):
            return None
        region, extents, inside = swept[0], dict(zip(loop.vars, loop.extents)), effects(loop)
        clipped = {margin(test) for test in conjuncts(tensor.contains(store.target.args))} - {None}
        tests = [throughout(test, extents) for test in conjuncts(guard) if margin_in_bounds(test) not in clipped]
        tests += [at_most(0, start) for start in region.origin if self._context.informed(start).low < 0]
        condition = all_of(tests)
        known = condition.variables <= inside.uses and condition.roots.isdisjoint(inside.writes)
        in_order = isinstance(store, Store) and not _moves_on_each_iteration(region, self._kernel)
        obstacle = self._obstacle or tensor_maps.obstacle(region, self._context, stores=True)
        if condition is FALSE or not known or self._uniformity.varies(condition):
            fix = "compare only sums of indices, or store a whole tile whose other elements hold a harmless value"
            obstacle = Obstacle("its condition differs from element to element", fix)
        elif not self._is_alone(store, loop, in_order) or (
            in_order and not (_is_aligned(region) and condition is TRUE)
        ):
            reason = f"something else may touch this part of {tensor.name} while the store is under way"
            obstacle = Obstacle(reason, f"write {tensor.name} in one statement, and read it nowhere after that")
        if obstacle:
            self._context.missed("tma_store", "does not use TMA", obstacle, store.at)
        return None if obstacle else _Exit(stmt, store, region, condition, in_order)

    def _is_alone(self, store: Store | Atomic, loop: Parallel, in_order: bool) -> bool:
        tensor = store.target.buffer.root
        users = [s for s in walk(self._kernel.body) if tensor in own_effects(s).buffers]
        if isinstance(store, Atomic):
            return all(_is_plain_sum(user) and tensor not in user.value.roots for user in users)
        if [user for user in users if tensor in own_effects(user).writes] != users[-1:]:
            return tensor not in effects(*users).reads and self._is_stored_in_parts(tensor)
        if tensor not in effects(*users).reads:
            return True
        # Before the store, each thread may read the very elements that its warp will store.
        for other in (s for s in find(self._kernel.body, Parallel) if tensor in effects(s).buffers):
            reads = {item for stmt in walk(other.body) for item in read_by(stmt) if buffer_of(item).root is tensor}
            own = substitute(store.target, dict(zip(loop.vars, other.vars)))
            if reads and (other.layout != loop.layout or reads != {own} or any(i.buffers for i in own.args)):
                return False
            users = [user for user in users if user not in walk(other.body)]
        return not users and not in_order

    def _leave_at_once(self, loop: Parallel, exits: list[_Exit]) -> bool:
        """Whether these are the kernel's only results, and shared memory can hold them whole at no loss of stages."""
        body, tensors = self._kernel.body, {way.region.buffer.root for way in exits}
        stores = [store for store in find(body, Store) if store.target.buffer.scope is Scope.GLOBAL]
        repeats = any(tensors & effects(s).writes for s in walk(body) if isinstance(s, For | Loop))
        if repeats or contains(body, Atomic) or len(stores) != len(exits):
            return False
        size = product(loop.extents).high * sum(way.region.buffer.dtype.bytes for way in exits)
        shared = {buffer.root for buffer in effects(self._kernel).buffers if buffer.scope is Scope.SHARED}
        room = self._context.arch.shared_bytes_per_block - SLACK_BYTES - sum(b.size_bytes for b in shared)
        rings = [
            (each, sum(b.size_bytes for b in effects(each).writes & shared)) for each in find(body, For) if each.stages
        ]
        room -= sum((each.stages - 1) * stage for each, stage in rings)
        growing = [stage for each, stage in rings if stage and each.stages < each.extent.high]
        is_free = size <= room and all((room - size) // stage == (room - ROOMY_BYTES) // stage for stage in growing)
        return size <= ROOMY_BYTES or is_free

    def _divert(self, loop: Parallel, exits: list[_Exit]) -> Block:
        assert loop.layout is not None
        tiling, body, copies = Tiling.known(loop.layout), list(loop.body), []
        at_once = self._leave_at_once(loop, exits)
        for number, way in enumerate(exits):
            name, dtype, at = way.region.buffer.name, way.region.buffer.dtype, way.store.at
            result = Buffer.of(f"{name}_out", loop.layout.shape, dtype, Scope.FRAGMENT, at)
            width = next(n for n in (64, 32, 16) if tiling.span % n == 0 and n * dtype.bytes <= 128)
            panels = tiling.slabs * tiling.span // width
            kept = panels if at_once or result.size_bytes <= ROOMY_BYTES else 2 - panels % 2
            batch = number if at_once else None
            scratch = Buffer.of(f"{name}_panels", (len(tiling.group) // WARP, kept, 16, width), dtype, Scope.SHARED, at)
            # Each store goes through its panels a whole number of times, so the next one may carry on in the same.
            first = self._panels.setdefault((tiling.group, kept, width * dtype.bytes, batch), scratch)
            self.layouts[result] = loop.layout
            self.layouts[first] = SharedLayout(16, width * dtype.bytes, width * dtype.bytes)
            scratch = scratch if first is scratch else first.view(scratch.name, scratch.shape, dtype)
            value = everywhere(way.store.value, guarded(way.stmt)[1])
            body[body.index(way.stmt)] = Store(result.load(*loop.vars), value, at=at)
            adds = isinstance(way.store, Atomic)
            copy = Copy(result.whole, way.region, scratch=scratch, adds=adds, in_order=way.in_order, batch=batch, at=at)
            copies.append(copy)
        return (replace(loop, body=tuple(body)), *copies)


def guarded(stmt: Stmt) -> tuple[Store | Atomic | None, Expr]:
    tests = []
    while isinstance(stmt, If) and len(stmt.then) == 1 and not stmt.otherwise:
        tests.append(stmt.condition)
        (stmt,) = stmt.then
    return (stmt, all_of(tests)) if isinstance(stmt, Store | Atomic) else (None, TRUE)


def everywhere(value: Expr, guard: Expr) -> Expr:
    """The value in a form that may be worked out where the guard fails too."""
    is_kept_in_bounds = any(b.scope in (Scope.SHARED, Scope.LOCAL) or b.may_overhang for b in value.buffers)
    divides = any(isinstance(node, Op) and node.name in DIVISIONS for node in nodes(value))
    return select(guard, value, Const(0, value.dtype)) if is_kept_in_bounds or divides else value


def _holds_accumulator_rows(loop: Parallel) -> bool:
    layout = loop.layout
    if layout is None or len(layout.shape) != 2 or layout.padded_shape != layout.shape or contains(loop.body, Continue):
        return False
    tiling = Tiling.of(layout)
    return tiling is not None and tiling.span % 16 == 0


def _forwarded(loop: Parallel, copy: Stmt | None, kernel: Kernel) -> Parallel | None:
    """The loop storing straight to the tensor, if all it does with a shared tile is to fill it for `copy`."""
    if not isinstance(copy, Parallel) or len(copy.body) != 1:
        return None
    move, guard = guarded(copy.body[0])
    if move is None or not isinstance(source := move.value, Load) or (tile := source.buffer).scope is not Scope.SHARED:
        return None
    fills = [s for s in walk(loop.body) if isinstance(s, Store) and s.target.buffer.root is tile.root]
    if len(fills) != 1 or (fill := fills[0]) not in loop.body or fill.target.buffer is not tile:
        return None
    if (swept := box(source, copy)) is None or swept != box(fill.target, loop) or tile.root in effects(loop).reads:
        return None
    others = move.target.roots | guard.roots
    if move.target.buffer.scope is not Scope.GLOBAL or others & effects(loop).buffers:
        return None
    if any(buffer.scope is Scope.FRAGMENT for buffer in others) or is_live_after(kernel.body, copy, tile.root):
        return None
    moved = substitute_in(copy.body, dict(zip(copy.vars, loop.vars)))
    direct = transform(moved, lambda s: replace(s, value=fill.value) if isinstance(s, Store | Atomic) else None)
    return replace(loop, body=tuple(new for stmt in loop.body for new in (direct if stmt is fill else (stmt,))))


def _is_plain_sum(stmt: Stmt) -> TypeGuard[Atomic]:
    unordered = isinstance(stmt, Atomic) and (stmt.operator, stmt.order, stmt.result) == ("add", "relaxed", None)
    return unordered and next(iter(effects(stmt).writes)).dtype in (FLOAT16, BFLOAT16, FLOAT32)


def _stored_in_parts(tensor: Buffer, kernel: Kernel) -> bool:
    """Whether parallel loops that each run at most once store boxes of the tensor that are apart, and nothing else."""
    writers = [stmt for stmt in walk(kernel.body) if tensor in own_effects(stmt).writes]
    if any(tensor in effects(loop).writes for loop in walk(kernel.body) if isinstance(loop, For | Loop)):
        return False
    loops = find(kernel.body, Parallel)
    swept = (box(s.target, loop) for loop in loops for s in find(loop.body, Store) if s in writers)
    parts = [found[0] for found in swept if found and not any(start.buffers for start in found[0].origin)]

    def are_apart(a: Region, b: Region) -> bool:
        sides = zip(a.origin, a.extents, b.origin, b.extents)
        beside = a.buffer is b.buffer and not a.buffer.may_overlap_itself
        return beside and any((y - x).low >= m.high or (x - y).low >= n.high for x, m, y, n in sides)

    return len(parts) == len(writers) and all(are_apart(a, b) for a, b in combinations(parts, 2))


def _moves_on_each_iteration(region: Region, kernel: Kernel) -> bool:
    """Whether each loop around the tensor's one store moves the tile clear of where it was."""
    loops = [s for s in walk(kernel.body) if isinstance(s, For | Loop) and region.buffer.root in effects(s).writes]
    if not loops:
        return True
    if len(loops) > 1 or not isinstance(loop := loops[0], For) or region.buffer.may_overlap_itself:
        return False
    for start, extent in zip(region.origin, region.extents):
        step = split(start)[0].get(loop.var, 0)
        rest = start - loop.var * step
        if abs(step) >= extent.high and rest.variables <= effects(loop).uses and not rest.buffers:
            return True
    return False


def _is_aligned(region: Region) -> bool:
    """Whether two such tiles are apart or the same. Each element is then always the same warp's to store."""
    spans = zip(region.origin, region.extents)
    return not region.buffer.may_overlap_itself and all(start.divisor % extent.high == 0 for start, extent in spans)
