"""Has L2 fetch early what threads will load only after they have waited for something else.

    for k: ...; barrier; use(A[k])      ->      for k: prefetch(A[k + 1]); ...; barrier; use(A[k])

No load can cross a barrier, so each phase of a block pays memory's whole latency. A prefetch changes no result, and
needs no shared memory. Kernels are left alone if they have enough warps to hide latency, or a producer, or if the
program itself loads ahead into the stages of a tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field, replace
from functools import cached_property

from tilewright._records import Value
from tilewright.analysis.liveness import may_jump
from tilewright.analysis.uniformity import Uniformity
from tilewright.diagnostics import Position
from tilewright.ir.arithmetic import TRUE, ZERO, all_of, index, less, negate, nodes, product, substitute
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Const, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Await, Produce
from tilewright.ir.statements import Block, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel, Reduce, Scan
from tilewright.ir.traverse import branch, contains, effects, find, map_blocks, renew
from tilewright.layout.shared import LINE_BYTES
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.mbarrier import MbarrierWait
from tilewright.nvidia.moves import AsyncWait, Prefetch
from tilewright.nvidia.sync import Barrier, GridBarrier, LaunchWait, ThreadExit
from tilewright.passes.context import Context
from tilewright.passes.place.coalescing import spread
from tilewright.passes.schedule.register_budget import blocks_with_room

HIDING_THREADS = 512
"""A multiprocessor with more threads than this, in several blocks, has other work while some of them wait."""
MOST_PREFETCHES = 16
"""Of one thread, in one place."""
FARTHEST = 64
"""How many loads may be on their way up at once."""
MOST_TERMS = 256
"""Of a prefetch's place and condition, with the names that it has passed written out."""

_WAITS = Atomic, Barrier, GridBarrier, AsyncWait, MbarrierWait, Await, Gemm, Reduce, Scan


class _Site(Value):
    """A load that is on its way up a block."""

    element: Load
    group: range
    swept: tuple[tuple[Var, int], ...] = ()
    """The indices of the loops that it has left, with their extents."""
    condition: Expr = TRUE
    has_waited: bool = field(default=False, compare=False)
    """Whether it has passed a wait, so that a prefetch from here gains something."""
    at: Position | None = field(default=None, compare=False)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return self.element.variables | self.condition.variables

    @cached_property
    def needs(self) -> frozenset[Buffer]:
        """What must be read to find its place."""
        return frozenset(buffer for expr in (*self.element.args, self.condition) for buffer in expr.roots)

    @property
    def is_brief(self) -> bool:
        """A name that is used twice is written out twice, so a chain of them doubles with each link."""
        terms: list[Expr] = [self.element, self.condition]
        for term in terms:
            if len(terms) > MOST_TERMS:
                return False
            terms += term.args
        return True

    def given(self, var: Var, value: Expr) -> _Site:
        element = Load(self.element.buffer, tuple(substitute(arg, {var: value}) for arg in self.element.args))
        return replace(self, element=element, condition=substitute(self.condition, {var: value}))

    def under(self, condition: Expr) -> _Site:
        return replace(self, condition=all_of((condition, self.condition)))


def warm_cache(kernel: Kernel, context: Context) -> Kernel:
    blocks = blocks_with_room(kernel, context)
    if (blocks > 1 and blocks * kernel.threads > HIDING_THREADS) or not contains(kernel.body, *_WAITS):
        return kernel
    by_hand = (copy for copy in find(context.program.body, Copy) if copy.mode != "sync")
    if (kernel.schedule and kernel.schedule.producer) or not all(copy.target.is_whole for copy in by_hand):
        return kernel
    warmer, group = _Warmer(kernel, context), range(kernel.threads)
    return replace(kernel, body=warmer.closed(kernel.body, group))


class _Warmer:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context, self._uniformity = kernel, context, Uniformity(kernel)
        loads = kernel.schedule.loads if kernel.schedule else ()
        self._ahead = effects(*(entry.stmt for entry in loads if entry.engine != "registers")).reads
        """Tensors whose loads are on rings."""

    def closed(self, block: Block, group: range) -> Block:
        """A block that no prefetch leaves."""
        body, sites = self._block(block, group)
        return *self._prefetches(sites, group), *body

    def _block(self, block: Block, group: range) -> tuple[Block, list[_Site]]:
        """With its prefetches, and the loads that have reached its top."""
        backwards: list[Stmt] = []
        rising: list[_Site] = []
        for stmt in reversed(block):
            if rising:
                stopped, rising = _past(stmt, rising)
                backwards += reversed(self._prefetches(stopped, group))
            stmt, own = self._statement(stmt, group)
            backwards.append(stmt)
            later = set(own)
            rising = [*own, *(site for site in rising if site not in later)][:FARTHEST]
        return tuple(reversed(backwards)), rising

    def _statement(self, stmt: Stmt, group: range) -> tuple[Stmt, list[_Site]]:
        if not any(buffer.scope is Scope.GLOBAL for buffer in effects(stmt).reads):
            return stmt, []
        match stmt:
            case Copy(scratch=None) if stmt.source.buffer.scope is Scope.GLOBAL:
                return stmt, self._statement(stmt.as_loop(), group)[1]
            case Let() | Store():
                return stmt, list(_sites(stmt.value, TRUE, group, stmt.at))
            case Parallel() if not contains(stmt.body, Atomic):
                return stmt, _swept(self._block(stmt.body, group)[1], stmt.vars, stmt.extents)
            case For() if not contains(stmt.body, *_WAITS):
                return stmt, _swept(self._block(stmt.body, group)[1], (stmt.var,), (stmt.extent,))
            case For() if stmt.kind != "tiles":
                return self._loop(stmt, group), []
            case If():
                (then, first), (otherwise, second) = (self._block(side, group) for side in (stmt.then, stmt.otherwise))
                sites = [site.under(stmt.condition) for site in first]
                sites += (site.under(negate(stmt.condition)) for site in second)
                return replace(stmt, then=then, otherwise=otherwise), sites
            case Role() if stmt not in self._kernel.body:
                body, sites = self._block(stmt.body, stmt.threads)
                return replace(stmt, body=body), sites
            case Produce() if not stmt.ring.across_roles:
                return stmt, self._block(stmt.body, group)[1]
            case For() | Loop() | Role():
                return map_blocks(stmt, lambda body: self.closed(body, getattr(stmt, "threads", group))), []
        return stmt, []

    def _loop(self, loop: For, group: range) -> Stmt:
        """Each iteration prefetches for the next."""
        body, sites = self._block(loop.body, group)
        changing = effects(loop).writes
        steady = [site for site in sites if site.needs.isdisjoint(changing) and not _looks_up(site, loop.var)]
        ahead = [
            replace(site.given(loop.var, loop.var + 1).under(less(loop.var + 1, loop.extent)), has_waited=True)
            for site in steady
            if loop.var in site.element.variables
        ]
        return replace(loop, body=(*self._prefetches(ahead, group), *body))

    def _prefetches(self, sites: list[_Site], group: range) -> Block:
        made: list[Stmt] = []
        room = MOST_PREFETCHES
        wanted = (s for s in sites if s.has_waited and s.element.buffer.root not in self._ahead)
        for site in filter(self._can_be_found_anywhere, dict.fromkeys(wanted)):
            site = _by_lines(site)
            is_own = self._uniformity.varies(*site.element.args, site.condition)
            count = -(-product(extent for _, extent in site.swept).high // (1 if is_own else len(site.group)))
            if count <= room and (prefetch := self._prefetch(site, is_own)):
                room -= count
                made += prefetch if site.group == group else (Role(site.group, prefetch, at=site.at),)
        return tuple(made)

    def _can_be_found_anywhere(self, site: _Site) -> bool:
        """It has left barriers and conditions behind, so what it reads must need neither."""
        written = effects(self._kernel).writes
        return all(
            load.buffer.root not in written and not load.buffer.may_overhang
            if load.buffer.scope is Scope.GLOBAL
            else load.buffer.scope is Scope.LOCAL and load.buffer.contains(load.args) is TRUE
            for load in nodes(*site.element.args, site.condition)
            if isinstance(load, Load)
        )

    def _prefetch(self, site: _Site, is_own: bool) -> Block:
        """By each thread for its own loads, or else dealt out to the group."""
        tensor, place = site.element.buffer, site.element.args
        prefetch = Prefetch(tensor.address(*place), "L2", at=site.at)
        if not (body := branch(all_of((site.condition, tensor.contains(place))), (prefetch,))):
            return ()
        self._context.remark("warm_cache", f"{tensor.name} is prefetched into L2", site.at)
        if is_own:
            for var, extent in reversed(site.swept):
                body = (For(var, index(extent), body, "unrolled", at=site.at),)
            return renew(body)
        loop = Parallel(tuple(v for v, _ in site.swept), tuple(index(n) for _, n in site.swept), body, at=site.at)
        return renew((spread(loop, site.group, None, width=1),))


def _sites(value: Expr, condition: Expr, group: range, at: Position | None) -> Iterator[_Site]:
    """The value's loads from tensors, each under the condition that selects it."""
    pending, seen = [(value, condition)], set[Expr]()
    while pending:
        expr, under = pending.pop()
        if not expr.buffers or expr in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Load) and expr.buffer.scope is Scope.GLOBAL and not expr.buffer.may_overhang:
            yield _Site(expr, group, condition=under, at=at)
        if isinstance(expr, Op) and expr.name == "select":
            test, chosen, otherwise = expr.args
            pending += (test, under), (chosen, all_of((under, test))), (otherwise, all_of((under, negate(test))))
        else:
            pending += ((arg, under) for arg in expr.args)


def _past(stmt: Stmt, sites: list[_Site]) -> tuple[list[_Site], list[_Site]]:
    """Those that must stay below the statement, and the others as they are above it."""
    if may_jump((stmt,)) or contains((stmt,), ThreadExit, LaunchWait):
        return sites, []
    if isinstance(stmt, Let) and not stmt.value.buffers:
        above = [site.given(stmt.var, stmt.value) if stmt.var in site.variables else site for site in sites]
        too_long = [site for site, new in zip(sites, above) if new is not site and not new.is_brief]
        return too_long, [new for site, new in zip(sites, above) if site not in too_long]
    done, waits = effects(stmt), contains((stmt,), *_WAITS)
    stopped, passed = list[_Site](), list[_Site]()
    for site in sites:
        if done.defines.isdisjoint(site.variables) and done.writes.isdisjoint(site.needs):
            passed.append(replace(site, has_waited=True) if waits and not site.has_waited else site)
        else:
            stopped.append(site)
    return stopped, passed


def _swept(sites: list[_Site], indices: tuple[Var, ...], extents: tuple[Expr, ...]) -> list[_Site]:
    """As they are outside a loop, all of whose iterations they then stand for."""
    for var, extent in reversed(list(zip(indices, extents))):
        sites = [site for site in sites if not _looks_up(site, var)]
        if extent.high > 2**16 or extent.high < 1:
            return []
        inside = less(var, extent) if not isinstance(extent, Const) else TRUE
        sites = [
            replace(site.under(inside), swept=((var, extent.high), *site.swept)) if var in site.variables else site
            for site in sites
        ]
    return sites


def _looks_up(site: _Site, var: Var) -> bool:
    """Whether finding its place takes a load that depends on the variable, for which a prefetch would have to wait."""
    return any(isinstance(n, Load) and var in n.variables for n in nodes(*site.element.args, site.condition))


def _by_lines(site: _Site) -> _Site:
    """With one iteration for each line that it steps through."""
    swept = []
    for var, extent in site.swept:
        step = _within_line(site.element, var, extent)
        line = Var.below("line", count := -(-extent // step))
        site = site.given(var, line * step if count > 1 else ZERO)
        swept += [(line, count)] * (count > 1)
    return replace(site, swept=tuple(swept))


def _within_line(element: Load, var: Var, extent: int) -> int:
    """How many of the variable's first values stay within the length of a line."""
    offset, count = element.buffer.offset(element.args), 1
    while count < extent:
        distance = substitute(offset, {var: index(min(2 * count, extent) - 1)}) - substitute(offset, {var: ZERO})
        if not isinstance(distance, Const) or abs(distance.value) * element.dtype.bits >= 8 * LINE_BYTES:
            break
        count *= 2
    return count
