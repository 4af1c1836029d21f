"""Moves divisions between launch-wide values to the host, which does each once and passes the result."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.arithmetic import nodes, with_args
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Const, Expr, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Let
from tilewright.ir.traverse import effects, map_expressions


def hoist_host_values(kernel: Kernel) -> Block:
    """The kernel, after the host's statements that it now needs."""
    on_host = effects(kernel).uses
    names: dict[Expr, Var] = {}
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr.variables.isdisjoint(on_host) or not expr.args:
            return expr
        if expr not in done:
            if expr.variables <= on_host and expr.dtype is INDEX and _is_worth_moving(expr):
                done[expr] = names[expr] = Var.like("quotient", expr)
            else:
                done[expr] = with_args(expr, tuple(map(visit, expr.args)))
        return done[expr]

    kernel = replace(kernel, body=map_expressions(kernel.body, visit))
    return (*(Let(var, value, at=kernel.at) for value, var in names.items()), kernel)


def _is_worth_moving(expr: Expr) -> bool:
    """The host computes it whether or not the kernel would have, so no divisor may be zero."""
    parts = nodes(expr)
    plain = all(part.dtype in (INDEX, BOOL) or isinstance(part, Var) for part in parts) and not expr.buffers
    divisors = [part.args[1] for part in parts if isinstance(part, Op) and part.name in ("floordiv", "floormod")]
    return plain and all(by.low > 0 for by in divisors) and not all(isinstance(by, Const) for by in divisors)
