"""Turns each expression into a function of the lanes, once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.diagnostics import ExecutionError
from tilewright.interpreter import elements
from tilewright.interpreter.masks import Mask, both, settle, without
from tilewright.ir.arithmetic import nodes
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BOOL, INDEX, INT64, POINTER
from tilewright.ir.expr import Address, Const, Expr, Intrinsic, Load, Op, Sum, Var
from tilewright.ir.operators import DIVISIONS
from tilewright.nvidia import meaning

if TYPE_CHECKING:
    from tilewright.interpreter.lanes import Lanes, Run

Function = Callable[["Lanes"], Any]

_ZERO_DIVISOR = "an integer is divided by zero", "test the divisor first, or use T.max(divisor, 1)"
_NEGATIVE_POWER = "an integer is raised to a negative power", "for a fraction, make the base a float"
_DIVISIONS = {"floordiv": (operator.floordiv, operator.rshift), "floormod": (operator.mod, operator.and_)}


def function(run: Run, expr: Expr) -> Function:
    if (found := run.functions.get(expr)) is None:
        found = run.functions[expr] = _compile(expr, [function(run, arg) for arg in expr.args])
    return found


def _compile(expr: Expr, args: list[Function]) -> Function:
    match expr:
        case Const():
            value = meaning.constant(expr.value, expr.dtype)
            return lambda lanes: value
        case Var():
            return lambda lanes: lanes.values[expr]
        case Sum():
            return _sum(args, expr.coefficients, expr.constant)
        case Load():
            return elements.loader(expr, args)
        case Op(name="select"):
            return _select(args[0], args[1], args[2], guards=any(map(_is_checked, expr.args[1:])))
        case Op(name="and" | "or") if expr.dtype is BOOL:
            return _logic(args[0], args[1], expr.name == "and", guards=_is_checked(expr.args[1]))
        case Op(name="floordiv" | "floormod", args=(_, Const(value=divisor))) if expr.dtype is INDEX and divisor > 0:
            return _division(expr.name, args[0], divisor)
        case Op() if _may_fault(expr):
            return _checked(expr, args[0], args[1])
        case Op():
            return _operation(meaning.operator(expr.name, expr.args[-1].dtype, expr.dtype), args)
        case Intrinsic():
            return _operation(expr.function.simulate, args)
    assert isinstance(expr, Address)
    return _address(expr.buffer, args)


def _may_fault(expr: Expr) -> bool:
    if not (isinstance(expr, Op) and expr.dtype.is_integer):
        return False
    last = expr.args[-1]
    return last.low < 0 if expr.name == "pow" else expr.name in DIVISIONS and last.low <= 0 <= last.high


def _is_checked(expr: Expr) -> bool:
    return bool(expr.buffers) or any(map(_may_fault, nodes(expr)))


def _checked(op: Op, first: Function, second: Function) -> Function:
    """A division or an integer power, which reports operands that have no integer result."""
    apply = meaning.operator(op.name, op.dtype, op.dtype)

    def checked(lanes: Lanes) -> Any:
        a, b = first(lanes), second(lanes)
        # The zeros that pad a ragged tile meet as `0 // 0`.
        faulty = settle((b < 0) & (a != 1) & (a != -1) if op.name == "pow" else (b == 0) & (a != 0))
        if faulty is not False and not lanes.run.lowered and both(_unpadded(lanes, op.args[1]), faulty) is not False:
            what, fix = _NEGATIVE_POWER if op.name == "pow" else _ZERO_DIVISOR
            lanes.run.warn(op.name, f"{what} in {lanes.where()}, which gives 0", lanes.at, fix)
        return apply(a, b)

    return checked


def _unpadded(lanes: Lanes, expr: Expr) -> Mask:
    """The active lanes in which the value is not one that was read past the edge of a tensor."""
    while isinstance(expr, Op) and expr.name == "cast":
        expr = expr.args[0]
    if not isinstance(expr, Load):
        return lanes.mask
    return elements.locator(expr, [lanes.function(index) for index in expr.args])(lanes)[2]


def _address(buffer: Buffer, indices: list[Function]) -> Function:
    def address(lanes: Lanes) -> Any:
        if buffer.scope is not Scope.GLOBAL:
            raise ExecutionError(f"the interpreter has no numeric value for an address in {buffer.name}")
        place = lanes.place(buffer)
        offset = sum((index(lanes) * stride for index, stride in zip(indices, place.strides)), place.first)
        return meaning.convert(place.storage.data.ctypes.data + offset * buffer.dtype.bits // 8, INDEX, POINTER)

    return address


def _sum(args: list[Function], coefficients: tuple[int, ...], constant: int) -> Function:
    terms = [(term, INT64.convert(scale)) for term, scale in zip(args, coefficients)]
    is_past_64_bits = any(INT64.convert(number) != number for number in (constant, *coefficients))
    constant = int(INT64.convert(constant))

    def total(lanes: Lanes) -> Any:
        # Scalars are added apart, as they cost far less.
        number, array = constant, None
        for term, scale in terms:
            value = term(lanes) if scale == 1 else term(lanes) * scale
            if type(value) is not np.ndarray:
                number += value
            else:
                array = value if array is None else array + value
        return number if array is None else array + number if number else array

    def wrapped(lanes: Lanes) -> Any:
        """NumPy takes no larger number, so the parts have wrapped, and only the low bits of their sum are right."""
        return INT64.convert(value) if type(value := total(lanes)) is int else value

    return wrapped if is_past_64_bits else total


def _division(name: str, dividend: Function, divisor: int) -> Function:
    divide, by_bits = _DIVISIONS[name]
    if divisor & (divisor - 1) == 0:
        divide, divisor = by_bits, divisor.bit_length() - 1 if name == "floordiv" else divisor - 1
    return lambda lanes: divide(dividend(lanes), divisor)


def _operation(apply: Callable[..., Any], args: list[Function]) -> Function:
    first, last = args[0], args[-1]
    if len(args) == 1:
        return lambda lanes: apply(first(lanes))
    if len(args) == 2:
        return lambda lanes: apply(first(lanes), last(lanes))
    return lambda lanes: apply(*[arg(lanes) for arg in args])


def _under(lanes: Lanes, mask: Mask, side: Function) -> Any:
    outer, lanes.mask = lanes.mask, mask
    value = side(lanes)
    lanes.mask = outer
    return value


def _select(condition: Function, chosen: Function, otherwise: Function, guards: bool) -> Function:
    """With `guards`, a side loads or divides, and so must not be evaluated in lanes that do not choose it."""

    def select(lanes: Lanes) -> Any:
        holds = settle(condition(lanes))
        if isinstance(holds, bool):
            return (chosen if holds else otherwise)(lanes)
        if not guards:
            return np.where(holds, chosen(lanes), otherwise(lanes))
        yes, no = both(lanes.mask, holds), without(lanes.mask, holds)
        if yes is False or no is False:
            return (chosen if no is False else otherwise)(lanes)
        return np.where(holds, _under(lanes, yes, chosen), _under(lanes, no, otherwise))

    return select


def _logic(first: Function, second: Function, is_and: bool, guards: bool) -> Function:
    def logic(lanes: Lanes) -> Any:
        left = settle(first(lanes))
        if isinstance(left, bool):
            return second(lanes) if left is is_and else left
        undecided = (both if is_and else without)(lanes.mask, left) if guards else lanes.mask
        if undecided is False:
            return left
        right = _under(lanes, undecided, second)
        return left & right if is_and else left | right

    return logic
