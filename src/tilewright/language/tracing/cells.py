"""Places that hold Python values, and whether a read of one sees what it would if Python ran the kernel.

The trace runs each side of a branch and each loop's body once, so a cell holds its latest value. Beside that it keeps
the assignments that Python could see. A read is refused unless they agree.

Tells when one side of a branch cannot run in a later iteration of a loop than the other side did.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.diagnostics import Position, ProgramError
from tilewright.ir.arithmetic import substitute
from tilewright.ir.expr import Expr, Op, Var
from tilewright.ir.integers import as_index
from tilewright.language.buffers.tensors import Slice, Tile
from tilewright.language.builder import Builder, OpenBlock, error
from tilewright.language.values.scalars import Folded, Scalar

ABSENT: Any = object()
"""What a cell holds before its first assignment, and after `del`."""

UNKNOWN: Any = object()
"""What Python would have made of a value that the trace does not have."""

Agreement = Callable[[Any, Any], bool]
"""Whether a read gives the same result for two values."""


def same(a: Any, b: Any) -> bool:
    if isinstance(a, Folded) or isinstance(b, Folded):
        return isinstance(a, int) and isinstance(b, int) and a == b
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Scalar):
        return a._expr is b._expr and not a._expr.buffers
    if isinstance(a, Slice):
        return a._box == b._box and a._axes == b._axes and not any(start.buffers for start in a._box.origin)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if not isinstance(a, Hashable):  # objects that can change may be equal in the trace, and not in Python
        return False
    try:
        return repr(a) == repr(b) if isinstance(a, float) else bool(a == b)
    except (ProgramError, RuntimeError):  # run-time values and tensors have no one truth value
        return False


def same_if_present(a: Any, b: Any) -> bool:
    """Where there is no value Python would raise, so any result will do."""
    return a is ABSENT or b is ABSENT or same(a, b)


def equally_present(a: Any, b: Any) -> bool:
    return (a is ABSENT) == (b is ABSENT) and a is not UNKNOWN and b is not UNKNOWN


@dataclass(slots=True, eq=False)
class Assignment:
    value: Any
    block: OpenBlock
    time: int
    at: Position | None = None

    @property
    def line(self) -> int:
        return self.at.line if self.at else 0


Possible = tuple[Assignment, ...]


@dataclass(slots=True)
class Visit:
    """What happened to a cell in one block."""

    entry: Possible
    outcome: Possible = ()
    """What it holds at the block's end; after the second side of a branch, at the end of either."""
    at_exits: Possible = ()
    """What it may hold at a loop's `break` or `continue`."""
    reads: dict[tuple[OpenBlock, Agreement], tuple[Any, ast.AST | None]] = field(default_factory=dict)
    """A loop's reads that may see an earlier iteration's value, each with what it saw."""


class Cell:
    """A name, an item or an attribute. It came to be in the block `home`."""

    def __init__(self, builder: Builder, home: OpenBlock, value: Any = ABSENT) -> None:
        self._builder, self._born = builder, home.opened
        self.latest = Assignment(value, home, home.opened)
        self.possible: Possible = (self.latest,)

    def write(self, value: Any, known: bool = True) -> None:
        """Unless `known`, Python might have written something else."""
        builder = self._builder
        self._visit()
        for loop in self._loops():
            if loop.left_early:
                loop.cells[self].at_exits = _joined(loop.cells[self].at_exits, self.possible)
        self.latest = Assignment(value, builder.block, builder.clock, builder.at)
        self.possible = (self.latest,)
        if not known:
            self.possible += (Assignment(UNKNOWN, builder.block, builder.clock, builder.at),)

    def read(self, agree: Agreement, seen: Assignment | None = None) -> None:
        """Checks a read that gives the value of `seen`, which is usually the latest assignment."""
        builder, seen = self._builder, seen or self.latest
        is_sure = len(self.possible) == 1 and self.possible[0] is seen
        if not is_sure and (rival := self.rival(agree, seen)):
            blamed = max(rival, seen, key=lambda each: each.time)
            raise error(
                f"`{_quoted(builder.node)}` depends on whether or how often line {blamed.line} runs, which is "
                "decided at run time, but Python's values are assigned once, at compile time",
                way_out(builder.node, seen.value),
            )
        oldest = seen.time if is_sure else min(each.time for each in self.possible)
        for loop in builder.block.loops:
            if oldest < loop.opened:
                self._visit()
                loop.cells[self].reads.setdefault((builder.block, agree), (seen.value, builder.node))

    def rival(self, agree: Agreement, seen: Assignment) -> Assignment | None:
        """An assignment that Python might see instead, with another result."""
        if self._builder.symbols:  # an eager function's constants only seem to be run-time values
            return None
        return next((each for each in self.possible if each is not seen and not agree(seen.value, each.value)), None)

    def like(self, value: Any) -> Cell:
        """A cell that has always held `value`, and was read whenever this one was."""
        other = Cell(self._builder, self.latest.block, value)
        other._visit()
        for loop in self._loops():
            if visit := loop.cells.get(self):
                loop.cells[other].reads = {key: (value, node) for key, (_, node) in visit.reads.items()}
        return other

    def _visit(self) -> None:
        block: OpenBlock | None = self._builder.block
        while block and block.opened > self._born and self not in block.cells:
            block.cells[self] = Visit(self.possible)
            block = block.parent

    def _loops(self) -> Iterator[OpenBlock]:
        return (loop for loop in self._builder.block.loops if loop.opened > self._born)

    def rewind(self, first_side: OpenBlock) -> None:
        """The second side of a branch starts from where the first did."""
        self.possible = first_side.cells[self].entry
        self._visit()

    def leave(self, block: OpenBlock) -> None:
        visit = block.cells[self]
        self.possible = _joined(self.possible, visit.at_exits)
        if block.repeats and not self._builder.symbols:
            self._check_next_iteration(block, visit)
        if first_side := block.first_side:
            other = first_side.cells.get(self)
            self.possible = visit.outcome = _joined(other.outcome if other else visit.entry, self.possible)
            return
        visit.outcome = self.possible
        if not block.always_runs:
            self.possible = _joined(visit.entry, self.possible)

    def _check_next_iteration(self, loop: OpenBlock, visit: Visit) -> None:
        for carried in (each for each in self.possible if each.time >= loop.opened):
            for (block, agree), (value, node) in visit.reads.items():
                # Python could not index the number that took a buffer's name, so the name was merely reused.
                reused = isinstance(value, Tile) and isinstance(carried.value, Scalar)
                if not (agree(value, carried.value) or reused or never_follows(block, carried.block, loop)):
                    raise ProgramError(
                        f"`{_quoted(node)}` on line {getattr(node, 'lineno', 0)} would see this assignment on the "
                        "loop's next iteration, but only a variable carries a value round a run-time loop",
                        carried.at,
                        way_out(node, carried.value),
                    )


def _joined(first: Possible, second: Possible) -> Possible:
    return first if first is second else tuple(dict.fromkeys(first + second))


def _quoted(node: ast.AST | None) -> str:
    text = ast.unparse(node).partition("\n")[0] if node else "this"
    return text if len(text) < 60 else text[:56] + " ..."


def way_out(node: ast.AST | None, value: Any) -> str:
    name = node.id if isinstance(node, ast.Name) else "value"
    if isinstance(value, Tile):
        return "give one buffer a leading dimension, and index that with a T.alloc_var or as in `tiles[step % 2, i]`"
    return f"keep the number in a variable, made before the loop or branch: `{name} = T.alloc_var(dtype, init=...)`"


def never_follows(later: OpenBlock, earlier: OpenBlock, loop: OpenBlock) -> bool:
    """Whether, once an iteration has run `earlier`, no later iteration runs `later`. Both lie in `loop`."""
    others = list(_out_to(loop, earlier))
    for side in _out_to(loop, later):
        opposed = any(other is side.first_side or other.first_side is side for other in others)
        if opposed and side.guard is not None and not side.guard.buffers:
            varying = {var for block in (*_out_to(loop, side), loop) for var in block.variables} & side.guard.variables
            return not varying or (varying == {*loop.counters[:1]} and _stays_false(side.guard, *varying))
    return False


def _out_to(loop: OpenBlock, block: OpenBlock | None) -> Iterator[OpenBlock]:
    while block and block is not loop:
        yield block
        block = block.parent


def _stays_false(condition: Expr, counter: Var) -> bool:
    """Whether the condition, once false, is false for every larger `counter`."""
    if counter not in condition.variables:
        return True
    if not isinstance(condition, Op):
        return False
    if condition.name in ("and", "or"):
        return all(_stays_false(part, counter) for part in condition.args)
    if condition.name not in ("lt", "le", "eq") or not condition.args[0].dtype.is_integer:
        return False
    gap = as_index(condition.args[0]) - as_index(condition.args[1])
    if condition.name == "eq" and gap.high <= 0:
        gap = -gap
    never_shrinks = (substitute(gap, {counter: counter + 1}) - gap).low >= 0
    return never_shrinks and (condition.name != "eq" or gap.low >= 0)
