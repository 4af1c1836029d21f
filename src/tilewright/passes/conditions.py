"""Reasoning about conditions over a whole range of indices."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ir.arithmetic import FALSE, TRUE, all_of, apply, less, negate, substitute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Op, Var
from tilewright.ir.sums import split


def conjuncts(condition: Expr) -> list[Expr]:
    """Conditions that all hold exactly when this one does."""
    match condition:
        case Op(name="and", args=sides):
            return [part for side in sides for part in conjuncts(side)]
        case Op(name="not", args=(Op(name="or", args=sides),)):
            return [part for side in sides for part in conjuncts(negate(side))]
    return [] if condition is TRUE else [condition]


def margin(condition: Expr) -> Expr | None:
    """For an ordering of indices, the index that is positive exactly when it holds."""
    if isinstance(condition, Op) and condition.name in ("lt", "le") and condition.args[0].dtype is INDEX:
        return condition.args[1] - condition.args[0] + int(condition.name == "le")
    return None


def least(index: Expr, extents: Mapping[Var, Expr]) -> Expr | None:
    """The smallest value of an index while each variable runs below its extent, if it is linear in them."""
    terms, _ = split(index)
    if any(atom not in extents and not atom.variables.isdisjoint(extents) for atom in terms):
        return None
    return substitute(
        index, {var: (extent - 1) * int(terms[var] < 0) for var, extent in extents.items() if var in terms}
    )


def throughout(condition: Expr, extents: Mapping[Var, Expr]) -> Expr:
    """A condition free of those variables which implies that this one holds for all their values."""
    if condition.variables.isdisjoint(extents):
        return condition
    if len(parts := conjuncts(condition)) > 1:
        return all_of(throughout(part, extents) for part in parts)
    if len(parts := conjuncts(negate(condition))) > 1:
        either: Expr = FALSE
        for part in parts:
            either = apply("or", either, throughout(negate(part), extents))
        return either
    gap = margin(condition)
    worst = None if gap is None else least(gap, extents)
    return FALSE if worst is None else less(0, worst)
