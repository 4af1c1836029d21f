"""Reasoning about conditions over a whole range of indices."""

from __future__ import annotations

from collections.abc import Mapping, Set

from tilewright.ir.arithmetic import FALSE, TRUE, all_of, apply, less, negate, substitute
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import Const, Expr, Op, Var
from tilewright.ir.integers import as_position, is_count
from tilewright.ir.sums import linear, split

_SAFE_SIZE = 2**60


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


def without_quotient(index: Expr) -> Expr:
    """A stand-in whose range holds the index's, and in which `n - n // 4 * 4` has become `n % 4`."""
    for atom, scale in split(index)[0].items():
        match atom:
            case Op(name="floordiv", args=(whole, Const(value=int(by)))) if scale < 0 < by:
                for var, step in split(whole)[0].items():
                    if isinstance(var, Var) and step == 1 and var not in (rest := whole - var).variables:
                        quotient = Var("quotient", INDEX, atom.low, atom.high)
                        return substitute(index, {var: quotient * by + Var.below("remainder", by) - rest})
    return index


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
    if (gap := margin(condition)) is None:
        return FALSE
    wrapping = _wrapping_terms(gap, extents.keys())
    gaps = [_without_wrapping(gap, wrapping)]
    for atom, position in wrapping.items():
        if atom.args[0].dtype is INT32:
            gaps += [position - int(INT32.smallest) + 1, int(INT32.largest) - position + 1]
    worst = [least(part, extents) for part in gaps]
    if worst[0] is None:
        return FALSE
    # The test itself must not overflow.
    small = [test for atom in wide_terms(worst[0]) for test in (less(atom, _SAFE_SIZE), less(-_SAFE_SIZE, atom))]
    return all_of([*small, *(FALSE if part is None else less(0, part) for part in worst)])


def wide_terms(index: Expr) -> list[Expr]:
    """Those that may be so large that a sum with them overflows."""
    return [atom for atom in split(index)[0] if atom.high - atom.low > 2 * _SAFE_SIZE and not is_count(atom)]


def margin_in_bounds(condition: Expr) -> Expr | None:
    """Its `margin`, given that each sum in it is also a subscript that lies in bounds, and so has not wrapped."""
    gap = margin(condition)
    return gap and _without_wrapping(gap, _wrapping_terms(gap, gap.variables))


def _wrapping_terms(index: Expr, variables: Set[Var]) -> dict[Expr, Expr]:
    """Each term that is a wrapping sum of those variables, with what it equals while it does not wrap."""
    casts = (atom for atom in split(index)[0] if isinstance(atom, Op) and atom.name == "cast")
    found = {atom: as_position(atom.args[0]) for atom in casts if not atom.variables.isdisjoint(variables)}
    return {atom: position for atom, position in found.items() if position is not atom}


def _without_wrapping(index: Expr, wrapping: Mapping[Expr, Expr]) -> Expr:
    terms, constant = split(index)
    return linear(*((wrapping.get(atom, atom), scale) for atom, scale in terms.items()), constant=constant)
