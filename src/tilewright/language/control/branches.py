"""Run-time choices: conditional expressions, short-circuit logic, and `if` in both its spellings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from tilewright.diagnostics import Position
from tilewright.ir import statements
from tilewright.ir.arithmetic import FALSE, TRUE, apply, negate, select
from tilewright.ir.dtypes import BOOL, INT32
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.statements import Block, Store
from tilewright.language.builder import Builder, OpenBlock, active, building, current, error
from tilewright.language.values.scalars import (
    Operand,
    Promoted,
    Scalar,
    convert,
    is_scalar,
    meeting_type,
    promote,
    to_condition,
    type_of,
    wrap,
)

LONGEST_CHAIN = 32
"""An `elif` chain starts again at the outer level after this many cases, so that blocks do not nest without limit."""


def is_run_time(value: Any) -> bool:
    return isinstance(value, Scalar) and not isinstance(value._expr, Const)


def emit_if(builder: Builder, condition: Expr, then: Block, otherwise: Block, at: Position | None) -> None:
    if isinstance(condition, Const):
        builder.block.statements += then if condition is TRUE else otherwise
    elif then or otherwise:
        builder.emit(statements.If(condition, then, otherwise, at=at))


@contextmanager
def only_if(builder: Builder, condition: Expr) -> Iterator[None]:
    at = builder.at
    with builder.nested("branch") as block:
        yield
    emit_if(builder, condition, block.body, (), at)


class Chain:
    """`if`, `elif`, ... After each case, statements go to its other side, until `finish`."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._cases: list[tuple[Expr, Block, Position | None]] = []
        self._rest: OpenBlock | None = None
        """The second side of the first case since the chain last started."""
        self._outer, self._start, _ = builder.now()

    @contextmanager
    def case(self, condition: Expr) -> Iterator[None]:
        builder, at = self._builder, self._builder.at
        with builder.nested("branch") as then:
            then.guard = condition
            yield
        self._cases.append((condition, then.body, at))
        builder.open("branch").follow(then)
        self._rest = self._rest or builder.block
        if len(self._cases) == LONGEST_CHAIN and builder.kernel:
            self._restart(self._rest, at)

    def _restart(self, decided: OpenBlock, at: Position | None) -> None:
        builder = self._builder
        undecided = builder.variable("undecided", BOOL)
        builder.emit(Store(undecided, TRUE, at=at))
        self.finish()
        self._outer.snapshots.setdefault(self._start, []).append(Store(undecided, FALSE, at=at))
        self._cases.append((negate(undecided), (), at))
        decided.guard, self._rest = None, builder.open("branch")
        self._rest.follow(decided)

    def finish(self) -> None:
        while self._cases:
            condition, then, at = self._cases.pop()
            emit_if(self._builder, condition, then, self._builder.close(), at)


def _side(builder: Builder, compute: Callable[[], Any]) -> tuple[Any, Block]:
    """What one side of a choice gives, with the statements that it needs first."""
    with builder.nested("branch") as block:
        value = compute()
        if hasattr(value, "_region") or isinstance(value, tuple | list | str | None):
            raise error(f"a run-time condition can only choose between numbers, not `{value}`", "use an `if` statement")
        if isinstance(value, Scalar):
            value = value._read(), value._wide._read() if isinstance(value, Promoted) else None
    return value, block.body


def _operand(side: Any) -> Operand:
    if not isinstance(side, tuple):
        return side
    narrow, wide = side
    return Scalar(narrow) if wide is None else Promoted(narrow, wide)


def choose(test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Scalar:
    """`first() if test else second()`, where effects happen only on the side that is chosen."""
    if (builder := active()) is None:
        return if_then_else(test, first(), second())
    condition = to_condition(test)
    at = builder.at
    (a, before_a), (b, before_b) = _side(builder, first), _side(builder, second)
    a, b = _operand(a), _operand(b)
    dtype = meeting_type(a, b)
    with building(None):  # each is used at the end of its own side, where its variables are still good
        a, b = convert(a, dtype), convert(b, dtype)
    if not (before_a or before_b):
        return wrap(select(condition, a, b))
    result: Load = builder.variable("chosen", dtype)
    emit_if(builder, condition, (*before_a, Store(result, a, at=at)), (*before_b, Store(result, b, at=at)), at)
    return Scalar(builder.let("chosen", result))


def as_if_chosen(value: Any, other: Callable[[], Any]) -> Any:
    """The side that a proved condition takes, in the dtype that it would have had without the proof."""
    if not is_scalar(value) or (builder := active()) is None:
        return value
    outer = builder.block
    try:
        dtype = meeting_type(value, _operand(_side(builder, other)[0]))
    except Exception:  # a side that can never run need not make sense
        while builder.block is not outer:
            builder.close()
        return value
    return wrap(convert(value, dtype))


def short_circuit(is_and: bool, left: Any, right: Callable[[], Any]) -> Any:
    """`left and right()`, or `left or right()`."""
    if not is_run_time(left):
        result = right() if bool(left) == is_and else left
        is_proved = isinstance(left, Scalar) and is_scalar(result) and not isinstance(result, bool)
        return wrap(to_condition(result)) if is_proved else result
    if (builder := active()) is None:
        return (And if is_and else Or)(left, right())
    condition = to_condition(left)
    at = builder.at
    (rest, _), before = _side(builder, lambda: Scalar(to_condition(right())))
    if not before:
        return wrap(apply("and" if is_and else "or", condition, rest))
    result = builder.variable("holds", BOOL)
    decided, undecided = (Store(result, Const(not is_and, BOOL), at=at),), (*before, Store(result, rest, at=at))
    emit_if(builder, condition if is_and else negate(condition), undecided, decided, at)
    return Scalar(builder.let("holds", result))


def if_then_else(cond: Operand, t: Operand, f: Operand) -> Scalar:
    """`t` if `cond` holds, else `f`, promoted to one dtype. Only the chosen side is evaluated."""
    return wrap(select(to_condition(cond), *promote(t, f)))


def Select(condition: Operand, true_value: Operand, false_value: Operand) -> Scalar:
    """As `if_then_else`, but both sides may be evaluated."""
    chosen = if_then_else(condition, true_value, false_value)
    sides = true_value, false_value
    if type_of(true_value) is not type_of(false_value) or not any(isinstance(side, Promoted) for side in sides):
        return chosen
    return Promoted(chosen._read(), select(to_condition(condition), *(convert(side, INT32) for side in sides)))


def And(*conditions: Operand) -> Scalar:
    """Whether all the conditions hold."""
    return wrap(reduce(lambda a, b: apply("and", a, b), map(to_condition, (True, *conditions))))


def Or(*conditions: Operand) -> Scalar:
    """Whether any of the conditions holds."""
    return wrap(reduce(lambda a, b: apply("or", a, b), map(to_condition, (False, *conditions))))


def Not(condition: Operand) -> Scalar:
    """Whether the condition does not hold."""
    return wrap(negate(to_condition(condition)))


@contextmanager
def If(condition: Operand) -> Iterator[None]:
    """A run-time branch as a `with` block, which holds a `with T.Then():` and perhaps a `with T.Else():`."""
    builder = current("T.If")
    test, at = to_condition(condition), builder.at
    sides: dict[str, OpenBlock] = {}
    with builder.nested("branch") as block:
        block.sides, block.guard, block.always_runs = sides, test, True
        yield
    if block.body or "then" not in sides:
        raise error("T.If must hold a `with T.Then():`, perhaps a `with T.Else():`, and nothing more")
    emit_if(builder, test, sides["then"].body, sides["else"].body if "else" in sides else (), at)


@contextmanager
def _side_block(side: str) -> Iterator[None]:
    builder = current(f"T.{side.title()}")
    test = builder.block.guard
    if (sides := builder.block.sides) is None or side in sides:
        raise error(f"T.{side.title()} belongs directly inside a `with T.If(...):`, once")
    with builder.nested("branch") as sides[side]:
        if side == "then":
            sides[side].guard = test
        elif "then" in sides:
            sides[side].follow(sides["then"])
        yield


def Then() -> Any:
    """The block of a `T.If` that runs when its condition holds."""
    return _side_block("then")


def Else() -> Any:
    """The block of a `T.If` that runs when its condition does not hold."""
    return _side_block("else")
