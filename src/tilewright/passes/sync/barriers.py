"""Places the barriers that the language leaves implicit, on tile regions.

Each statement is summed up by what it touches before its first barrier and after its last. A barrier goes wherever
the two meet in conflict, also round a loop. It never goes under control that diverges within its group: a branch is
split around it, and within a divergent loop threads are on their own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from tilewright._records import Value
from tilewright.analysis.acting_threads import acting_threads
from tilewright.analysis.footprints import Footprint, Touch, is_tma_copy, revisited_tensors, tma_stores, touches
from tilewright.analysis.signals import signals
from tilewright.analysis.uniformity import Uniformity
from tilewright.diagnostics import warn
from tilewright.ir.arithmetic import TRUE, ZERO, all_of, index, negate, nodes
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Produce
from tilewright.ir.statements import Block, Break, Continue, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel, exchanges
from tilewright.ir.traverse import bound_by, branch, children, contains, effects, find, substitute_in, transform, walk
from tilewright.layout import Layout
from tilewright.nvidia.base import WARP
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import AsyncCopy, AsyncWait
from tilewright.nvidia.sync import Barrier, GridBarrier, ThreadExit, WarpBarrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.nvidia.tma import BulkWait, TensorLoad
from tilewright.passes.context import Context
from tilewright.passes.lower.matrix_moves import matrix_move
from tilewright.passes.rewriting import local


class _Summary(Value):
    exposed: Footprint
    """Touches that some path reaches with no barrier before them."""
    pending: Footprint
    """Touches that some path leaves with no barrier after them."""
    separates: bool = False
    """Whether every path through it has a barrier."""


_Part = tuple[Block, _Summary]
_NOTHING = Footprint()
_BARRIER = _Summary(_NOTHING, _NOTHING, separates=True)


def place_barriers(kernel: Kernel, context: Context) -> Kernel:
    placer = _Placer(kernel, context)
    body, _ = placer.block(kernel.body, range(kernel.threads), by_hand=False)
    return replace(kernel, body=body)


class _Placer:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context, self._uniformity = kernel, context, Uniformity(kernel)
        self._acting = acting_threads(kernel)
        self._hidden: set[Var] = set()
        """Values from within a branch that has been split, which only the threads that took it know."""
        self._common: set[Var] = set()
        """Those of the branch that is being split which all threads compute."""
        self._loading = [(tile, True) for tile in _copied_asynchronously(kernel.body)]
        self._storing = [(copy.source.buffer.root, False) for copy in tma_stores(kernel.body)]
        self._storing += [(tensor, True) for tensor in revisited_tensors(kernel.body)]
        # A program that does without implicit barriers cannot place those for the compiler's own buffers.
        unwatched = frozenset() if context.options.implicit_barriers else effects(*context.program.body).buffers
        self._watched = effects(kernel).buffers - unwatched
        self._refills = _refills(kernel) if unwatched else {}

    def _touches(self, stmt: Stmt, group: range, by_hand: bool) -> list[Touch]:
        by_warp = isinstance(stmt, Parallel) and matrix_move(stmt, self._context) is not None
        found = list(filter(self._counts, touches(stmt, group, self._kernel, by_hand, by_warp)))
        return [replace(touch, acting=self._acting[stmt]) for touch in found] if stmt in self._acting else found

    def _counts(self, touch: Touch) -> bool:
        if touch.root in self._watched:
            return True
        return touch.root in self._refills and (not touch.writes or touch.stmt in self._refills[touch.root])

    def block(self, block: Block, group: range, by_hand: bool) -> _Part:
        return self._sequence(list(self._parts(block, group, by_hand)), group, _NOTHING)

    def _parts(self, block: Block, group: range, by_hand: bool) -> Iterator[_Part]:
        for is_role, run in groupby(block, lambda stmt: isinstance(stmt, Role)):
            if is_role:
                yield from self._roles([stmt for stmt in run if isinstance(stmt, Role)], group, by_hand)
            else:
                yield from (self._statement(stmt, group, by_hand) for stmt in run)

    def _sequence(self, parts: list[_Part], group: range, carried: Footprint, across: For | None = None) -> _Part:
        """The parts in order, with barriers. `carried` are pending from an earlier iteration of a loop."""
        block: list[Stmt] = []
        exposed, pending = Footprint(), Footprint()
        separated = False
        for statements, summary in parts:
            groups = pending.clashes(summary.exposed, self._kernel)
            groups |= set() if separated else carried.clashes(summary.exposed, self._kernel, across)
            if groups:
                barrier = Barrier(at=statements[0].at)
                if None in groups or group in groups:
                    block.append(barrier)
                    pending, separated = Footprint(), True
                else:  # what a role must order with itself holds back no other
                    block += (Role(own, (barrier,), at=barrier.at) for own in sorted(filter(None, groups), key=min))
            block += statements
            exposed |= _NOTHING if separated else summary.exposed
            pending = Footprint() if summary.separates else pending
            pending |= summary.pending
            separated |= summary.separates
        return tuple(block), _Summary(exposed, pending, separated)

    def _roles(self, roles: list[Role], group: range, by_hand: bool) -> Iterator[_Part]:
        """Roles that wait for each other run side by side: a barrier between them would deadlock."""
        by_hand = by_hand or any(map(signals, walk(roles)))
        parts: list[_Part] = []
        for role in roles:
            body, _ = self.block(role.body, role.threads, by_hand)
            # The role's own barriers do not hold back the rest of the thread group.
            everything = list(self._all_touches(role.body, role.threads, by_hand))
            # A program that schedules by hand says itself when TMA has finished.
            pending = Footprint(touch for touch in everything if not (by_hand and is_tma_copy(touch.stmt)))
            for wait in find(role.body, BulkWait)[:1]:
                pending |= self._ending_at(wait, role.threads, by_hand)
            parts.append(((replace(role, body=body),), _Summary(Footprint(everything), pending)))
        yield from [self._sequence(parts, group, _NOTHING)] if by_hand else parts

    def _all_touches(self, block: Block, group: range, by_hand: bool) -> Iterator[Touch]:
        for stmt in block:
            yield from () if isinstance(stmt, Produce) else self._touches(stmt, group, by_hand)
            if stmt.blocks and not stmt.collective:
                yield from self._all_touches(children(stmt), stmt.threads if isinstance(stmt, Role) else group, by_hand)

    def _statement(self, stmt: Stmt, group: range, by_hand: bool) -> _Part:
        if _is_barrier_for(stmt, group):
            return (stmt,), _BARRIER
        if isinstance(stmt, Produce):  # its ring orders it
            return (stmt,), _Summary(_NOTHING, _NOTHING)
        own = Footprint(touched := self._touches(stmt, group, by_hand))
        if isinstance(stmt, AsyncWait | BulkWait):
            return (stmt,), _Summary(_NOTHING, self._ending_at(stmt, group, by_hand))
        if isinstance(stmt, Copy | Parallel | AsyncCopy | TensorLoad) and (targets := _awaited_by_hand(stmt)):
            return (stmt,), _Summary(own, Footprint(touch for touch in touched if touch.root not in targets))
        if stmt.collective or not stmt.blocks:
            return (stmt,), _Summary(own, own, separates=exchanges(stmt))
        # Parts of the thread group may keep in step by themselves.
        if diverges_in(stmt, group, self._uniformity) and contains((stmt,), Barrier):
            everything = Footprint(self._all_touches((stmt,), group, by_hand))
            return (stmt,), _Summary(everything, everything)
        if isinstance(stmt, If):
            return self._branch(stmt, own, group, by_hand)
        assert isinstance(stmt, For | Loop)
        return self._loop(stmt, group, by_hand)

    def _ending_at(self, wait: AsyncWait | BulkWait, group: range, by_hand: bool) -> Footprint:
        """The copies end now, but only for the threads that started them."""
        ending = self._loading if isinstance(wait, AsyncWait) else self._storing
        return Footprint(Touch(b, writes, None, wait, group, by_hand) for b, writes in ending if b in self._watched)

    def _loop(self, loop: For | Loop, group: range, by_hand: bool) -> _Part:
        everything = Footprint(self._all_touches(loop.body, group, by_hand))
        if not everything and not contains(loop.body, AsyncWait, BulkWait):
            return (loop,), _Summary(_NOTHING, _NOTHING)
        if diverges_in(loop, group, self._uniformity):
            return (loop,), _Summary(everything, everything)
        parts = list(self._parts(loop.body, group, by_hand))
        jumps = contains(loop.body, Break, Continue)

        def in_order(parts: list[_Part]) -> _Part:
            body, summary = self._sequence(parts, group, _NOTHING)
            if isinstance(loop, For) and loop.extent.high <= 1:
                return body, summary
            across = loop if isinstance(loop, For) else For(Var("iteration"), ZERO, loop.body)
            return self._sequence(parts, group, everything if jumps else summary.pending, across)

        choices = [in_order(parts)]
        # While some warps' MMA runs and the others idle, a barrier is free, and may save one in the arithmetic.
        if place := next((n for n, (part, _) in enumerate(parts, 1) if self._leaves_warps_idle(part, group)), 0):
            place = next((n for n in range(place, len(parts)) if contains(parts[n][0], WgmmaWait)), place)
            choices.insert(0, in_order([*parts[:place], ((Barrier(at=loop.at),), _BARRIER), *parts[place:]]))
        body, summary = min(choices, key=lambda choice: len(find(choice[0], Barrier)))
        runs = isinstance(loop, For) and loop.extent.low > 0 and not jumps
        pending = everything | summary.pending if jumps else summary.pending
        return (replace(loop, body=body),), _Summary(summary.exposed, pending, summary.separates and runs)

    def _leaves_warps_idle(self, part: Block, group: range) -> bool:
        results = (self._kernel.layouts[s.c.buffer] for s in part if isinstance(s, Gemm) and s.unit == "wgmma")
        return any(isinstance(layout, Layout) and layout.group != group for layout in results)

    def _branch(self, stmt: If, own: Footprint, group: range, by_hand: bool) -> _Part:
        diverges = diverges_in(stmt, group, self._uniformity)
        (then, first), (otherwise, second) = (self.block(side, group, by_hand) for side in (stmt.then, stmt.otherwise))
        inner = _Summary(
            first.exposed | second.exposed, first.pending | second.pending, first.separates and second.separates
        )
        head: Block = ()
        # Threads read the condition and then part, so none may change what it read before all have.
        if own.clashes(inner.exposed, self._kernel):
            decided = Var("condition", stmt.condition.dtype)
            head, stmt = (
                (Let(decided, stmt.condition, at=stmt.at), Barrier(at=stmt.at)),
                replace(stmt, condition=decided),
            )
        result: Block = (replace(stmt, then=then, otherwise=otherwise),)
        if diverges and contains(result, Barrier):
            result = tuple(self._split(replace(stmt, then=then, otherwise=otherwise)))
            everything = Footprint(self._all_touches((*stmt.then, *stmt.otherwise), group, by_hand))
            inner = _Summary(everything, everything)
        if head:
            return (*head, *result), _Summary(own, inner.pending, separates=True)
        return result, _Summary(
            own | inner.exposed, inner.pending if inner.separates else own | inner.pending, inner.separates
        )

    def _split(self, stmt: If) -> Iterator[Stmt]:
        """The same branch, with its barriers outside it."""
        decided = Var("taken", stmt.condition.dtype)
        self._common = common_bounds(stmt, self._uniformity)
        yield Let(decided, stmt.condition, at=stmt.at)
        yield from self._under(decided, stmt.then)
        yield from self._under(negate(decided), stmt.otherwise)

    def _under(self, condition: Expr, block: Block) -> Iterator[Stmt]:
        cuts = [n for n, stmt in enumerate(block) if self._common & effects(stmt).defines or contains((stmt,), Barrier)]
        last_use = {var: position for position, stmt in enumerate(block) for var in effects(stmt).uses}
        again: dict[Var, Expr] = {}

        def renamed(part: Block) -> Block:
            return substitute_in(part, {var: again[var] for var in effects(*part).uses if var in again})

        for start, cut in pairwise((-1, *cuts, len(block))):
            before = block[start + 1 : cut]
            # Values that cross the barrier are kept in variables, and named again beyond it.
            crossing = sorted((v for v in effects(*before).defines if last_use.get(v, 0) >= cut), key=lambda v: v.order)
            homes = {var: local(var.name, (), var.dtype).load() for var in crossing}
            keeping = (Store(home, var, at=before[-1].at) for var, home in homes.items())
            yield from branch(condition, (*renamed(before), *keeping))
            if cut < len(block):
                for var, home in homes.items():
                    again[var] = name = Var.like(var.name, var)
                    yield Let(name, home, at=block[cut].at)
                    self._hidden.add(name)
                yield from self._around_barriers(condition, renamed(block[cut : cut + 1])[0])

    def _around_barriers(self, condition: Expr, stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Barrier | Let):
            yield stmt
        elif isinstance(stmt, For) and self._hidden.isdisjoint(stmt.extent.variables) and not _jumps(stmt):
            yield replace(stmt, body=tuple(self._under(condition, stmt.body)))
        elif isinstance(stmt, If) and not _jumps(stmt):
            taken = Var("taken", condition.dtype)
            yield Let(taken, all_of((condition, stmt.condition)), at=stmt.at)
            yield from self._under(taken, stmt.then)
            yield from self._under(all_of((condition, negate(taken))), stmt.otherwise)
        else:
            message = "threads may race on shared memory in this loop: only some reach it, so it can hold no barrier"
            warn(message, stmt.at, "move the condition into the loop, so that every thread runs each iteration")
            yield from branch(condition, transform((stmt,), lambda inner: () if isinstance(inner, Barrier) else None))


def _refills(kernel: Kernel) -> dict[Buffer, list[Parallel]]:
    """The asynchronous copies into each tile, which wait for its readers even in a program that places its barriers.

    Such programs count on memory's latency to keep the two apart, which fails once a warp falls behind. All threads
    make a copy, so a barrier before it is safe unless they wait for each other in some other way, or leave.
    """
    found: dict[Buffer, list[Parallel]] = {}
    if not contains(kernel.body, Role, ThreadExit, Extern) and not any(map(signals, walk(kernel.body))):
        uniformity = Uniformity(kernel)
        parted = set(walk(stmt for stmt in walk(kernel.body) if stmt.blocks and uniformity.diverges(stmt)))
        for loop in (loop for loop in find(kernel.body, Parallel) if loop not in parted):
            for tile in _awaited_by_hand(loop):
                found.setdefault(tile, []).append(loop)
    return found


def common_bounds(split: Stmt, uniformity: Uniformity) -> set[Var]:
    """The values behind the lengths of a branch's loops that threads which do not take it can safely compute too."""
    inside = list(walk((split,)))
    unknown = {var for stmt in inside if not stmt.blocks for var in bound_by(stmt)}
    names = [stmt for stmt in inside if isinstance(stmt, Let)]
    for name in names:
        if unknown.isdisjoint(name.value.variables) and not uniformity.varies(name.value) and _is_harmless(name.value):
            unknown.discard(name.var)
    needed = {var for stmt in inside if isinstance(stmt, For) for var in stmt.extent.variables}
    for name in reversed(names):
        needed |= name.value.variables if name.var in needed else set()
    return {name.var for name in names} & needed - unknown


def _is_harmless(value: Expr) -> bool:
    for node in nodes(value):
        if isinstance(node, Load) and node.buffer.may_overhang:
            return False
        unchecked = isinstance(node, Load) and node.buffer.scope is not Scope.GLOBAL
        if isinstance(node, Load) and unchecked and node.buffer.contains(node.args) is not TRUE:
            return False
        if isinstance(node, Op) and node.name.endswith(("div", "mod")) and node.args[1].low <= 0 <= node.args[1].high:
            return False
    return True


def _jumps(stmt: Stmt) -> bool:
    return contains((stmt,), Break, Continue)


def diverges_in(stmt: Stmt, group: range, uniformity: Uniformity) -> bool:
    """A program that puts collective work or the group's barrier under a condition vouches for that condition."""
    return uniformity.diverges(stmt) and not any(
        s.collective or isinstance(s, Role) or (not isinstance(s, WarpBarrier) and _is_barrier_for(s, group))
        for s in walk((stmt,))
    )


def _is_barrier_for(stmt: Stmt, group: range) -> bool:
    if isinstance(stmt, Barrier):
        return stmt.threads is None or stmt.threads is index(len(group))
    if isinstance(stmt, WarpBarrier):
        return stmt.mask is None and group.start // WARP == (group.stop - 1) // WARP
    return isinstance(stmt, GridBarrier)


def _awaited_by_hand(stmt: Stmt) -> frozenset[Buffer]:
    """The buffers that the statement only starts to write: something else says when they are ready."""
    is_async = any(isinstance(inner, Store) and inner.is_async for inner in walk((stmt,)))
    return (
        effects(stmt).writes
        if is_async or isinstance(stmt, AsyncCopy | TensorLoad) or getattr(stmt, "mode", "sync") != "sync"
        else frozenset()
    )


def _copied_asynchronously(block: Block) -> list[Buffer]:
    copies = (s for s in walk(block) if isinstance(s, AsyncCopy) or (isinstance(s, Store) and s.is_async))
    return sorted(effects(*copies).writes, key=lambda buffer: buffer.serial)
