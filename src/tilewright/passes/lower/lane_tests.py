"""Tests once for a run of registers what an unrolled loop would test for each.

    for v in range(8):                       if thread < 384:
        if 8 * thread + v < 3072: ...   ->       for v in range(8): ...

A term that is too small to change the outcome is dropped. A test that is then the same throughout leaves the loop,
and so does one around all of a serial loop's body, whose iterations NVRTC would otherwise keep apart.
"""

from __future__ import annotations

from dataclasses import replace
from math import lcm

from tilewright.analysis.accesses import is_short
from tilewright.analysis.conditions import conjuncts, margin
from tilewright.ir.arithmetic import all_of, at_most
from tilewright.ir.expr import Expr, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.sums import coarse_and_fine, split
from tilewright.ir.traverse import branch, effects, renew, transform, walk
from tilewright.passes.context import Context

_COARSEST = 32


def lift_lane_tests(kernel: Kernel, context: Context) -> Kernel:
    return replace(kernel, body=transform(kernel.body, _lifted))


def _lifted(loop: Stmt) -> Block | None:
    match loop:
        case For(kind="serial", body=(If(otherwise=()) as only,)) if _is_same_throughout(only.condition, loop):
            return branch(only.condition, (replace(loop, body=only.then),))
        case For(kind="unrolled", body=(Store(value=Op(name="select", args=(test, *values))) as store,)):
            # Narrow floats are computed in pairs only where that is done under no condition.
            if loop.var in test.variables or store.target.dtype.bits > 16 or not any(map(_is_computed, values)):
                return None
            sides = ((replace(store, value=value),) for value in values)
            return _lifted(replace(loop, body=branch(test, *sides)))
        case For(body=(If() as only,)) if loop.kind == "unrolled" or is_short(loop):
            if not all(isinstance(stmt, Let | Store | If) for stmt in walk((only,))):
                return None
            test = all_of(_coarsened(part, loop.var) for part in conjuncts(only.condition))
        case _:
            return None
    if loop.var in test.variables or not test.roots.isdisjoint(effects(loop).writes) or loop.extent.low < 1:
        return None if test is only.condition else (replace(loop, body=branch(test, only.then, only.otherwise)),)

    def around(body: Block) -> Block:
        inner = replace(loop, body=body)
        return (_lifted(inner) or (inner,)) if body else ()

    return branch(test, around(only.then), renew(around(only.otherwise)))


def _is_same_throughout(test: Expr, loop: For) -> bool:
    return loop.var not in test.variables and not test.buffers and loop.extent.low > 0


def _is_computed(value: Expr) -> bool:
    return isinstance(value, Op) and (value.name != "select" or any(map(_is_computed, value.args[1:])))


def _coarsened(test: Expr, lane: Var) -> Expr:
    if lane not in test.variables or (gap := margin(test)) is None:
        return test
    found = coarse_and_fine(*split(gap - 1), lcm(_COARSEST, lane.high + 1))
    return at_most(0, found[1]) if found and lane in found[2].variables else test
