"""What a statement touches in memory that other threads can see, and whether two such touches need a barrier."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tilewright._records import Value
from tilewright.analysis.accesses import told_apart
from tilewright.analysis.enumeration import LARGEST_TABLE, tables, within
from tilewright.analysis.thread_groups import overlap
from tilewright.ir.arithmetic import substitute
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Element, Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Stmt
from tilewright.ir.sums import split
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import Operand, buffer_of, effects, expressions, read_by, walk
from tilewright.layout.fitting import tabulate
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.tensor_core import Wgmma, WgmmaWait
from tilewright.nvidia.tma import BulkWait, TensorLoad

NOBODY, SEVERAL = -1, -2
MOST_PATTERNS = 64
"""Past this many ways of touching a tensor with no barrier, they are taken to cover all of it."""
_AXES = tuple(Var(f"axis{number}") for number in range(16))


class Touch(Value):
    operand: Operand
    writes: bool
    atomic: str | None
    """The operator of an atomic whose result goes unused: two of these commute if they are alike."""
    stmt: Stmt
    """The collective statement that it is part of, or the statement that each thread runs."""
    group: range
    by_hand: bool = False
    """Whether it lies in a role that synchronises with the others by itself."""
    thread: Var = field(default=_AXES[0], compare=False)
    by_warp: bool = False
    """Whether a warp makes it as one, so that an element passes through other lanes than its holder."""
    acting: frozenset[int] | None = None
    """The only threads of the group that reach it, if conditions keep others out."""

    @cached_property
    def root(self) -> Buffer:
        return buffer_of(self.operand).root

    @property
    def owners(self) -> Any:
        """For each element of a shared buffer, the one thread that may touch it, `NOBODY` or `SEVERAL`."""
        operand, shape = self.operand, self.root.static_shape
        if buffer_of(operand) is not self.root or isinstance(operand, Buffer) or not shape:
            return SEVERAL
        found = np.full(shape, NOBODY, np.int16)
        if isinstance(operand, Region):
            spans = zip(operand.origin, operand.extents)
            found[tuple(slice(max(start.low, 0), max(start.high + extent.high, 0)) for start, extent in spans)] = (
                SEVERAL
            )
            return found
        if not isinstance(operand, Load):
            return SEVERAL
        threads: Any = np.array([t for t in self.group if self.acting is None or t in self.acting], int)
        if len(threads) < 2 and self.acting is not None:
            return np.full(shape, threads[0] if len(threads) else NOBODY, np.int16)
        given: dict[Var, Any] = {self.thread: threads}
        if isinstance(loop := self.stmt, Parallel):
            assert loop.layout is not None
            threads, iterations = np.array(loop.layout.group)[:, None], tabulate(loop.layout)
            if loop.extents and (rounds := -(-loop.extents[0].high // loop.layout.shape[0])) > 1:
                if rounds * iterations[0].size > LARGEST_TABLE:
                    return SEVERAL
                iterations[0] = iterations[0] + np.arange(rounds)[:, None, None] * loop.layout.shape[0]
            given = {self.thread: threads} | dict(zip(loop.vars, iterations))
        if (indices := tables(operand.args, given)) is None:
            return SEVERAL
        inside = within(indices, shape)
        where, who = tuple(index[inside] for index in indices), np.broadcast_to(threads, inside.shape)[inside]
        found[where] = who
        shared = (found[where] != who) | self.by_warp
        found[tuple(index[shared] for index in where)] = SEVERAL
        return found

    @cached_property
    def pattern(self) -> object:
        """Equal for two touches of a tensor by loops that give each element to the same one thread."""
        loop = self.stmt
        if not isinstance(loop, Parallel) or not isinstance(self.operand, Load) or loop.layout is None:
            return self
        if loop.layout.replicas > 1 or any(position.buffers for position in self.operand.args):
            return self
        repeats = self.operand.buffer.may_overlap_itself and not self.root.is_address_space
        if repeats or len(told_apart(self.operand, loop)) < len(loop.vars):
            return self
        return loop.layout, loop.extents, substitute(self.operand, dict(zip(loop.vars, _AXES)))

    def moves_with(self, loop: For) -> bool:
        """Whether different iterations of the loop touch different elements."""
        outside = effects(loop).uses
        for position in self.operand.args if isinstance(self.operand, Element) else ():
            terms = split(position)[0]
            step = terms.pop(loop.var, 0)
            moving = {atom: scale for atom, scale in terms.items() if not atom.variables <= outside or atom.buffers}
            if sum(abs(scale) * (atom.high - atom.low) for atom, scale in moving.items()) < abs(step):
                return True
        return False


def touches(stmt: Stmt, group: range, kernel: Kernel, by_hand: bool, by_warp: bool) -> Iterator[Touch]:
    """Of a collective statement and all inside it, or else of the statement's own operands."""
    for inner in walk((stmt,)) if stmt.collective else (stmt,):
        retired = inner.retires if isinstance(inner, WgmmaWait) else ()
        written = list(inner.written_operands())
        for operand, writes in (*((o, False) for o in (*read_by(inner), *retired)), *((o, True) for o in written)):
            buffer = buffer_of(operand)
            if buffer.scope is Scope.GLOBAL:
                # Rings and panels are used only for a tensor that nothing else changes.
                visible = buffer.root in effects(kernel).writes and (is_tma_copy(inner) or not isinstance(inner, Copy))
            else:
                visible = buffer.scope is Scope.SHARED and not buffer.arrive_counts
            if visible:
                atomic = None
                if isinstance(inner, Atomic) and operand is inner.target and inner.operator != "exchange":
                    # Between threads, atomics on a tensor order themselves as the program says.
                    atomic = "any" if buffer.scope is Scope.GLOBAL else None if inner.result else inner.operator
                yield Touch(operand, writes, atomic, stmt, group, by_hand, kernel.thread, by_warp)


class _Kind(NamedTuple):
    """What touches of one buffer must have in common to be judged together."""

    writes: bool
    atomic: str | None
    group: range
    by_hand: bool
    collective: bool
    in_panels: bool


class _Group:
    """Touches of one kind, summed up so that comparing two groups takes no longer as they grow."""

    def __init__(self) -> None:
        self.touches: dict[object, Touch] = {}
        """Of a tensor: one for each pattern, and past a limit, no more. Of a tile: those not yet in `owners`."""
        self._owners: Any = NOBODY

    def update(self, other: _Group, of_tensor: bool) -> None:
        self._owners = _merged(self._owners, other._owners)
        if not of_tensor or len(self.touches) <= MOST_PATTERNS:
            self.touches |= other.touches

    def owners(self) -> Any:
        while self.touches:
            self._owners = _merged(self._owners, self.touches.popitem()[1].owners)
        return self._owners


def _merged(a: Any, b: Any) -> Any:
    if a is NOBODY or b is NOBODY:
        return b if a is NOBODY else a
    return np.where(a == NOBODY, b, np.where((b == NOBODY) | (a == b), a, SEVERAL))


class Footprint:
    """What some statements touch."""

    def __init__(self, touches: Iterable[Touch] = ()) -> None:
        self._groups: dict[Buffer, dict[_Kind, _Group]] = {}
        for touch in touches:
            scratch = touch.stmt.scratch if isinstance(touch.stmt, Copy) else None
            in_panels = scratch is not None and scratch.root is touch.root
            of_tensor = touch.root.scope is Scope.GLOBAL
            kind = _Kind(touch.writes, touch.atomic, touch.group, touch.by_hand, touch.stmt.collective, in_panels)
            self._group(touch.root, kind).touches[touch.pattern if of_tensor else touch] = touch

    def _group(self, root: Buffer, kind: _Kind) -> _Group:
        return self._groups.setdefault(root, {}).setdefault(kind, _Group())

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __ior__(self, other: Footprint) -> Footprint:
        for root, groups in other._groups.items():
            for kind, group in groups.items():
                self._group(root, kind).update(group, root.scope is Scope.GLOBAL)
        return self

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint().__ior__(self).__ior__(other)

    def clashes(self, later: Footprint, kernel: Kernel, across: For | None = None) -> set[range | None]:
        """For each need of a barrier between the two, the hand-scheduled role that it lies within, or `None`.

        With `across`, they are in different iterations of that loop.
        """
        roles: set[range | None] = set()
        for root, groups in later._groups.items():
            span = kernel.placement.get(root)
            aliases = (b for b in self._groups if span and overlap(span, kernel.placement.get(b, range(0))))
            for other in {root, *aliases} & self._groups.keys():
                for (a, first), (b, second) in product(self._groups[other].items(), groups.items()):
                    both = range(min(a.group.start, b.group.start), max(a.group.stop, b.group.stop))
                    own = both if a.by_hand and b.by_hand else None
                    if own in roles or not (a.writes or b.writes) or (own and not overlap(a.group, b.group)):
                        continue
                    if other is not root or _conflict(root, a, first, b, second, across):
                        roles.add(own)
                if None in roles:
                    return roles
        return roles


def _conflict(root: Buffer, a: _Kind, earlier: _Group, b: _Kind, later: _Group, across: For | None) -> bool:
    if (a.atomic and a.atomic == b.atomic) or a.in_panels:  # each warp looks after its own panels
        return False
    if root.scope is not Scope.GLOBAL:
        mine, theirs = earlier.owners(), later.owners()
        return bool(np.any((mine != NOBODY) & (theirs != NOBODY) & ((mine != theirs) | (mine == SEVERAL))))
    # Threads that address global memory themselves also order it themselves, but collective statements cannot.
    if not (a.collective or b.collective) or (across is not None and across.kind == "tiles"):
        return False
    if max(len(earlier.touches), len(later.touches)) > MOST_PATTERNS:
        return True
    pairs = product(earlier.touches.values(), later.touches.values())
    return any(_conflict_in_tensor(first, second, across) for first, second in pairs)


def _conflict_in_tensor(earlier: Touch, later: Touch, across: For | None) -> bool:
    if all(
        touch.writes and (is_tma_copy(touch.stmt) or isinstance(touch.stmt, BulkWait)) for touch in (earlier, later)
    ):
        return False  # one thread starts them all
    if earlier.pattern != later.pattern:
        return not _are_apart(earlier.operand, later.operand)
    if across is None:
        return False
    indices: tuple[Expr, ...] = earlier.operand.args if isinstance(earlier.operand, Element) else ()
    own = {*getattr(earlier.stmt, "vars", ()), *effects(across).uses}
    stays = earlier.pattern is not earlier and all(position.variables <= own for position in indices)
    return not (stays or (earlier.moves_with(across) and not buffer_of(earlier.operand).may_overlap_itself))


def _are_apart(a: Operand, b: Operand) -> bool:
    if not isinstance(a, Element) or not isinstance(b, Element) or a.buffer is not b.buffer:
        return False
    return not a.buffer.may_overlap_itself and any(x.high < y.low or y.high < x.low for x, y in zip(a.args, b.args))


def is_tma_copy(stmt: Stmt) -> TypeGuard[Copy]:
    """Whether it is one that the program itself starts and awaits."""
    return isinstance(stmt, Copy) and stmt.mode == "tma"


def is_on_wgmma(stmt: Stmt) -> bool:
    return isinstance(stmt, Wgmma) or (isinstance(stmt, Gemm) and stmt.unit == "wgmma")


def tma_stores(block: Block) -> list[Copy]:
    return [copy for copy in walk(block) if is_tma_copy(copy) and copy.target.buffer.scope is Scope.GLOBAL]


def revisited_tensors(block: Block) -> frozenset[Buffer]:
    """Those that the program stores by TMA, and also reads, or writes in another way."""
    stored = effects(*tma_stores(block)).writes
    return stored and stored & (effects(*block).reads | touched_by_lanes(block))


def touched_by_lanes(block: Block) -> frozenset[Buffer]:
    """What threads read or write themselves, and not through TMA or `wgmma`, once plain copies have become loops."""

    def own(stmt: Stmt) -> Iterable[Buffer]:
        if isinstance(stmt, TensorLoad):
            return (buffer for expr in stmt.coordinates for buffer in expr.roots)
        if isinstance(stmt, Wgmma):
            return (buffer for expr in (stmt.accumulate, *stmt.shifts) for buffer in expr.roots)
        if stmt.blocks or isinstance(stmt, Copy) or is_on_wgmma(stmt):
            return (buffer for expr in expressions(stmt) for buffer in expr.roots)
        return effects(stmt).buffers

    return frozenset(buffer for stmt in walk(block) for buffer in own(stmt))
