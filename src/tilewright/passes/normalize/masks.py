"""Skips a mask in the iterations where it provably hides nothing.

    for i, j in Parallel(m, n):                     if k * n + n - 1 <= row:
        s[i, j] = 0 if k * n + j <= row + i    ->       for i, j in Parallel(m, n): s[i, j] = 0
                  else -inf                         else: (as before)

Legal when the test on the whole tile is the same for all threads. It is tried inside loops that hold an MMA, on
choices between a value and zero or a very negative constant, whose usual outcome is therefore known.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.accesses import may_load_ahead
from tilewright.analysis.conditions import throughout
from tilewright.analysis.streams import streams
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir.arithmetic import FALSE, TRUE, all_of, negate, nodes, rewriter
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Const, Expr, Load, Op
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Stmt, Store
from tilewright.ir.tiles import Gemm, Parallel
from tilewright.ir.traverse import branch, contains, effects, expressions, map_expressions, renew, transform, walk
from tilewright.passes.context import Context

HIDDEN = -1e4
"""A score at or below this is meant to vanish from a softmax."""


def skip_masks(kernel: Kernel, context: Context) -> Kernel:
    if not contains(kernel.body, Gemm):
        return kernel
    uniformity = Uniformity(kernel)
    loads = {stream.load for stream in streams(kernel)}  # in two forms, one could not run ahead

    def specialize(loop: Stmt) -> Block | None:
        if not isinstance(loop, Parallel) or loop in loads:
            return None
        extents, inside = dict(zip(loop.vars, loop.extents)), effects(loop)
        outcomes: dict[Expr, Expr] = {}
        tests = []
        for condition, usual in _masks(loop.body):
            test = throughout(condition if usual is TRUE else negate(condition), extents)
            available = test.variables <= inside.uses and test.roots.isdisjoint(inside.writes)
            # The loop may guard its index into a tile, which the test would not.
            available &= all(buffer.scope is Scope.GLOBAL or not buffer.shape for buffer in test.buffers)
            available &= may_load_ahead(test, loop.body)
            if test is not FALSE and available and not uniformity.varies(test):
                outcomes[condition] = usual
                tests.append(test)
            elif _may_hide_nothing(condition, loop):
                message = "is applied in every iteration: no one test shows that it hides nothing of a tile"
                fix = "if it mostly hides nothing, write it as comparisons of sums of indices, joined by `and`"
                context.remark("skipped_mask", message, loop.at, fix=fix)
        if not tests:
            return None
        context.remark("skipped_mask", "is skipped in the iterations where it hides nothing", loop.at)
        body = transform(map_expressions(loop.body, rewriter(lambda expr: outcomes.get(expr, expr))), _drop_idle)
        return branch(all_of(tests), renew((replace(loop, body=body),)) if body else (), (loop,))

    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, For) and stmt.stages and contains(stmt.body, Gemm):
            return replace(stmt, body=transform(stmt.body, specialize))
        return None

    return replace(kernel, body=transform(kernel.body, rule))


def _may_hide_nothing(condition: Expr, loop: Parallel) -> bool:
    """One that is read from data, or is the same in every tile, is as cheap as it can be."""
    own = condition.variables.intersection(loop.vars)
    is_data = any(not node.variables.isdisjoint(own) for node in nodes(condition) if isinstance(node, Load))
    return len(own) > 1 and condition.variables != own and not is_data


def _hides(value: Expr) -> bool:
    return isinstance(value, Const) and value.dtype.is_float and value.value <= HIDDEN


def _masks(block: Block) -> Iterator[tuple[Expr, Expr]]:
    """Each mask's condition, and the outcome that hides nothing."""
    for stmt in walk(block):
        for node in nodes(*expressions(stmt)):
            if isinstance(node, Op) and node.name == "select" and node.dtype.is_float:
                condition, chosen, otherwise = node.args
                if _hides(chosen) != _hides(otherwise):
                    yield condition, FALSE if _hides(chosen) else TRUE
                elif otherwise is Const(0, node.dtype) and not isinstance(chosen, Const):
                    yield condition, TRUE
        if isinstance(stmt, If):
            hiding = [any(isinstance(s, Store) and _hides(s.value) for s in b) for b in (stmt.then, stmt.otherwise)]
            if hiding[0] != hiding[1]:
                yield stmt.condition, FALSE if hiding[0] else TRUE


def _drop_idle(stmt: Stmt) -> Block | None:
    if not isinstance(stmt, Store):
        return None
    value = stmt.value
    adds_zero = isinstance(value, Op) and value.name == "add" and value.args == (stmt.target, Const(0, value.dtype))
    return () if value is stmt.target or adds_zero else None
