"""Answers questions about index expressions by trying every value. Tiles are small, so this is exact and quick."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Const, Expr, Op, Sum, Var
from tilewright.layout.fitting import Table
from tilewright.nvidia import meaning

LARGEST_TABLE = 2**21


class _Unknown(Exception):
    pass


def tables(exprs: Sequence[Expr], given: Mapping[Var, Any], others: int | None = None) -> list[Table] | None:
    """Each expression's values, broadcast together, or `None` if they depend on data or are too many.

    Variables not `given` all equal `others`, or else run over their whole ranges along new leading axes.
    """
    values: dict[Expr, Any] = dict(given.items())
    shape = np.broadcast_shapes(*(np.shape(value) for value in given.values()))
    for var in sorted({var for expr in exprs for var in expr.variables} - set(given), key=lambda var: var.order):
        if others is not None:
            values[var] = others
        elif prod(shape) * (count := var.high - var.low + 1) > LARGEST_TABLE:
            return None
        else:
            values[var] = np.arange(var.low, var.high + 1).reshape(count, *(1,) * len(shape))
            shape = (count, *shape)

    def evaluate(expr: Expr) -> Any:
        if expr not in values:
            if isinstance(expr, Const):
                values[expr] = expr.value
            elif isinstance(expr, Sum):
                values[expr] = sum((evaluate(a) * c for a, c in zip(expr.args, expr.coefficients)), expr.constant)
            elif isinstance(expr, Op) and expr.name != "cast" and (dtype := expr.args[-1].dtype) in (INDEX, BOOL):
                function = np.where if expr.name == "select" else meaning.operator(expr.name, dtype, expr.dtype)
                values[expr] = function(*map(evaluate, expr.args))
            elif isinstance(expr, Op) and expr.name == "cast" and isinstance(expr.args[0], Var):
                values[expr] = evaluate(expr.args[0])
            elif others is not None and expr.variables.isdisjoint(given):
                values[expr] = others
            else:
                raise _Unknown
        return values[expr]

    try:
        with np.errstate(divide="ignore"):
            return [np.broadcast_to(evaluate(expr), shape) for expr in exprs]
    except (_Unknown, OverflowError):  # NumPy refuses a constant that int64 cannot hold
        return None


def within(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """Where the indices name an element."""
    inside: Any = True
    for position, extent in zip(indices, shape):
        inside = inside & (position >= 0) & (position < extent)
    return inside
