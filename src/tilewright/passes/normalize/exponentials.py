"""Under fast math, `exp((x - m) * c)` is `exp2(x * d - m * d)`: the change of base joins factors that are there.

A difference is multiplied out only if `m` serves a whole row and `x` is a moderate score. Fused, the two products do
not quite cancel, which matters where both are large. Under a mask such as -1e30, a row with a huge `m` gets `d = 1`,
which is exact: its differences are zero, or so large that the factor does not matter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from tilewright.ir.arithmetic import apply, nodes, rewriter, select, substitute
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Const, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Let, Stmt, Store
from tilewright.ir.tiles import Gemm, Parallel, Reduce
from tilewright.ir.traverse import map_expressions, own_effects, transform, walk
from tilewright.passes.context import Context

LOG2_E = math.log2(math.e)
LARGEST_SCORE, LARGEST_OFFSET, LARGEST_FACTOR, HUGE = 2.0**14, 2.0**110, 4.0, 2.0**60


def fold_exponentials(kernel: Kernel, context: Context) -> Kernel:
    if not context.options.fast_math:
        return kernel
    moderate = cache(partial(moderate_fragments, kernel))

    def in_loop(loop: Stmt) -> Stmt | None:
        return replace(loop, body=tuple(_multiplied_out(loop, moderate))) if isinstance(loop, Parallel) else None

    def rule(expr: Expr) -> Expr:
        if isinstance(expr, Op) and expr.name == "exp" and expr.dtype is FLOAT32:
            return apply("exp2", _scaled(expr.args[0]) or expr.args[0] * LOG2_E)
        return expr

    return replace(kernel, body=map_expressions(transform(kernel.body, in_loop), rewriter(rule, lambda e: e.args)))


def _scaled(value: Expr) -> Expr | None:
    """The value in base 2, if that costs no operation for each element."""
    match value:
        case Const() if abs(value.value) < FLOAT32.largest / 2:
            return value * LOG2_E
        case Op(name="neg" | "add" | "sub") if all(parts := [_scaled(arg) for arg in value.args]):
            return apply(value.name, *filter(None, parts))
        case Op(name="mul", args=(a, b)) if isinstance(a, Const) or isinstance(b, Const):
            factor, rest = (b, a) if isinstance(b, Const) else (a, b)
            return (scaled := _scaled(factor)) and rest * scaled
        case Op(name="mul", args=(a, b)) if bool(a.buffers) != bool(b.buffers):
            return a * (b * LOG2_E) if a.buffers else b * (a * LOG2_E)
        case Op(name="div", args=(a, Const(value=divisor))) if 2.0**-100 < abs(divisor) < 2.0**100:
            return a * (LOG2_E / divisor)
    return None


def without_factor(value: Expr) -> tuple[Expr, float]:
    """As something times a constant."""
    match value:
        case Op(name="mul", args=(rest, Const(value=by)) | (Const(value=by), rest)):
            inner, factor = without_factor(rest)
            return inner, factor * by
        case Op(name="div", args=(rest, Const(value=by))) if by:
            inner, factor = without_factor(rest)
            return inner, factor / by
    return value, 1.0


def is_bounded(value: Expr) -> bool:
    """By 1, as a soft cap is."""
    return isinstance(value, Op) and value.name == "tanh"


def _multiplied_out(loop: Parallel, moderate: Callable[..., set[Buffer]]) -> Iterator[Stmt]:
    names: dict[Var, Expr] = {}

    def rule(expr: Expr) -> Expr:
        if not (isinstance(expr, Op) and expr.name in ("exp", "exp2") and expr.dtype is FLOAT32):
            return expr
        difference, factor = without_factor(substitute(expr.args[0], names))
        factor *= LOG2_E if expr.name == "exp" else 1
        if factor == 1 or not (isinstance(difference, Op) and difference.name == "sub"):
            return expr
        (score, a), (offset, b) = map(without_factor, difference.args)
        if not (isinstance(score, Load) and isinstance(offset, Load) and offset.variables < score.variables):
            return expr
        if not all(2.0**-20 < abs(factor * own) <= LARGEST_FACTOR for own in (a, b)):
            return expr
        if score.buffer in moderate(LARGEST_SCORE) and offset.buffer in moderate(LARGEST_OFFSET):
            return apply("exp2", score * (factor * a) - offset * (factor * b))
        if a == b == 1 and factor > 0 and {score.buffer, offset.buffer} <= moderate(LARGEST_SCORE, HUGE * 2**30):
            by = select(apply("lt", apply("abs", offset), HUGE), Const(factor, FLOAT32), Const(1, FLOAT32))
            return apply("exp2", score * by - offset * by)
        return expr

    for stmt in loop.body:
        yield from (stmt,) if stmt.blocks else map_expressions((stmt,), rewriter(rule, lambda expr: expr.args))
        if not isinstance(stmt, Let):
            names = {}
        elif stmt.var.dtype is FLOAT32 and stmt.value.size < 10:
            names[stmt.var] = substitute(stmt.value, names)


def moderate_fragments(kernel: Kernel, bound: float, beyond: float = math.inf) -> set[Buffer]:
    """Those that are worked out from MMAs' results and from constants that are within `bound`, or `beyond`."""
    sources: dict[Buffer, set[Buffer | None]] = {}  # None stands for anything else
    named: dict[Expr, set[Buffer | None]] = {}

    def behind(value: Expr) -> set[Buffer | None]:
        match value:
            case Const():
                return {None} if bound < abs(value.value) < beyond else set()
            case Load():
                return {value.buffer.root}
            case Op(name="exp" | "exp2" | "tanh"):
                return set()
            case Op(name="select", args=(_, *choices)):
                return set().union(*map(behind, choices))
            case Op(name="add" | "sub" | "max" | "min" | "neg") if len(nodes(value)) < 50:
                return set().union(*map(behind, value.args))
            case Op(name="mul" | "div"):
                rest, factor = without_factor(value)
                if rest is not value and 2**-12 <= abs(factor) <= (bound if is_bounded(rest) else LARGEST_FACTOR):
                    return behind(rest)
        return named.get(value, {None})

    for stmt in walk(kernel.body):
        found: set[Buffer | None] = {None}
        match stmt:
            case Let() if stmt.var.dtype.is_float:
                named[stmt.var] = behind(stmt.value)
            case Store() if stmt.target.dtype.is_float:
                found = behind(stmt.value)
            case Reduce(operator="max" | "min"):
                found = {stmt.source.buffer.root}
            case Gemm():
                found = set()
        for buffer in own_effects(stmt).writes:
            sources.setdefault(buffer, set()).update(found)
    kept: set[Buffer] = {buffer for buffer in sources if buffer.scope is Scope.FRAGMENT}
    while lost := {buffer for buffer in kept if not sources[buffer] <= kept}:
        kept -= lost
    return kept
