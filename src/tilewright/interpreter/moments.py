"""When a block's accesses are made in a kernel as written, and which of them are in order.

Two are in order if the program's own barriers and signals say so, or if lowering will put a barrier between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.diagnostics import Position
from tilewright.interpreter.ordering import ORDERED, Clocks
from tilewright.ir.buffers import Scope
from tilewright.ir.program import Promises
from tilewright.ir.statements import Block, If, Stmt
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import contains
from tilewright.nvidia.base import WARP
from tilewright.nvidia.sync import Barrier, WarpBarrier


@dataclass(frozen=True)
class Site:
    """Where a statement stands. Statements go by their numbers, which count from 1 in program order."""

    stmt: Stmt | None = None
    span: int = 0
    """The outermost statement around it within which no barrier is placed, which may be itself."""
    collective: Stmt | None = None
    """The collective statement that it is, or is part of."""
    by_hand: bool = False
    sides: tuple[tuple[int, str], ...] = ()
    """Of the branches around it."""


def sites_of(body: Block, promises: Promises) -> list[Site]:
    found = [Site()]

    def visit(block: Block, outer: Site) -> None:
        for stmt in block:
            number, collective = len(found), stmt.collective or stmt in promises.once
            site = replace(outer, stmt=stmt, collective=outer.collective or (stmt if collective else None))
            found.append(replace(site, span=outer.span or number))
            site = found[-1] if collective or stmt in promises.unordered else site
            for name in stmt.blocks:
                sides = (*site.sides, (number, name)) if isinstance(stmt, If) else site.sides
                visit(getattr(stmt, name), replace(site, sides=sides, by_hand=site.by_hand or stmt in promises.by_hand))

    visit(body, Site())
    return found


@dataclass(eq=False)
class Moment:
    """One run of one statement, by threads that are in step."""

    number: int
    site: Site
    at: Position | None
    iterations: tuple[int, ...]
    """The number and the iteration of each enclosing loop."""
    group: range
    time: int
    in_flight: bool = False
    """Whether it has started asynchronous work that nothing has waited for."""
    agent: int | None = None
    """For a TMA load: that of its mbarrier."""
    writers: Any = None
    """The threads or iterations that stored, if several gave one element the same value."""

    def _iterations_around(self, number: int) -> Iterator[int]:
        return (iteration for loop, iteration in zip(self.iterations[::2], self.iterations[1::2]) if loop < number)

    def threads_of(self, iterations: Any) -> Any:
        """Who runs them, if this is a parallel loop or a copy whose layout says so."""
        stmt = self.site.collective
        if not isinstance(stmt, Parallel | Copy) or (layout := stmt.layout) is None:
            return None
        if isinstance(stmt, Parallel) and tuple(extent.high for extent in stmt.extents) != layout.shape:
            return None
        start = (
            layout.first_thread
            if layout.group[0] in self.group and layout.group[-1] in self.group
            else self.group.start
        )
        return start + layout.first_holder(np.unravel_index(iterations, layout.shape))

    def shares_run(self, other: Moment, number: int) -> bool:
        """Whether both lie in one run of the statement with this number, which encloses both."""
        return all(
            own == theirs for own, theirs in zip(self._iterations_around(number), other._iterations_around(number))
        )

    def shares_span(self, other: Moment) -> bool:
        return self.site.span == other.site.span and self.shares_run(other, self.site.span)

    def is_parted_from(self, other: Moment) -> bool:
        """Whether no barrier is placed between the two, whatever they touch."""
        apart = self.group.stop <= other.group.start or other.group.stop <= self.group.start
        if self.shares_span(other) or (apart and self.site.by_hand and other.site.by_hand):
            return True
        sides = zip(self.site.sides, other.site.sides)
        return any(a == b and x != y and self.shares_run(other, a) for (a, x), (b, y) in sides)


class Order:
    """The moments of one block."""

    def __init__(self, clocks: Clocks, implicit_barriers: bool) -> None:
        self._clocks, self._implicit_barriers = clocks, implicit_barriers
        self.moments: dict[int, Moment] = {}

    def lacks(self, earlier: Moment, first: Any, later: Moment, second: Any, scope: Scope) -> Any:
        """For pairs of accesses by the threads or iterations `first` and `second`: which have no order."""
        one, other, clocks = earlier.site.collective, later.site.collective, self._clocks
        if one and earlier.shares_span(later):
            return isinstance(one, Parallel) and not contains(one.body, Barrier, WarpBarrier) and first != second
        if earlier.in_flight:
            return True
        warps = _warps(later.group) if other else second // WARP
        if earlier.agent is not None:
            unaware = clocks.unordered(warps, earlier.agent, earlier.time)
            return unaware.any() if other else unaware
        if not (one or other) and (first == second).all():
            return False
        in_tensor = scope is Scope.GLOBAL
        placed = self._implicit_barriers or scope is Scope.FRAGMENT
        if placed and (one or other or not in_tensor) and not earlier.is_parted_from(later):
            if in_tensor or not (one or other):  # then the barrier is certain, and orders other memory too
                self._meet(earlier, later)
            return False
        if (threads := earlier.threads_of(first)) is not None:
            one, first = None, threads
        if (threads := later.threads_of(second)) is not None:
            other, second, warps = None, threads, threads // WARP
        # Which thread does what in any other collective statement is not settled yet, so any of its group will do.
        known = clocks.known[:, ORDERED]
        if one:
            latest = known[warps, earlier.group.start : earlier.group.stop].max(axis=-1)
            unaware = (latest.max() if other else latest) < earlier.time
            if earlier.group != later.group:
                return unaware
            # Work of one shape is dealt alike, so an element may well stay with one thread.
            loops = isinstance(one, Parallel) and isinstance(other, Parallel)
            alike = first == second if loops else in_tensor and bool(other)
            return unaware & np.logical_not(alike) & (len(later.group) > 1)
        if other:
            return (known[warps].max(axis=0)[first] < earlier.time) & (len(later.group) > 1 or first != later.group[0])
        return (known[warps, first] < earlier.time) & (first != second)

    def _meet(self, earlier: Moment, later: Moment) -> None:
        known = self._clocks.known[:, ORDERED, earlier.group.start : earlier.group.stop]
        known[_warps(later.group)] = np.maximum(known[_warps(later.group)], earlier.time)


def _warps(group: range) -> Any:
    return np.arange(group.start // WARP, -(-group.stop // WARP))
