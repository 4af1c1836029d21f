"""Gives the warpgroups that alone run some of a loop's MMAs a copy of the loop, and the others a copy without those.

    for k:                          if first: for k: a(k); b(k); c(k)
        if first: a(k)      ->      else:     for k: b(k)
        b(k)
        if first: c(k)

A branch keeps ptxas from interleaving the steps on its two sides, and has it serialise MMAs that are in flight across.
Legal because the test is of the warp's number alone, and a role's barriers are named, so they meet from any place.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.expr import Expr
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Stmt
from tilewright.ir.traverse import branch, contains, renew, transform
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.passes.context import Context


def copy_loops_for_warpgroups(kernel: Kernel, context: Context) -> Kernel:
    if not (kernel.schedule and kernel.schedule.producer):
        return kernel

    def rule(loop: Stmt) -> Block | None:
        if not isinstance(loop, For) or not loop.stages:
            return None
        tests = (stmt.condition for stmt in loop.body if isinstance(stmt, If) and contains((stmt,), Wgmma))
        test = next((test for test in tests if test.variables == {kernel.thread} and not test.buffers), None)
        return None if test is None else branch(test, _decided(loop, test, True), renew(_decided(loop, test, False)))

    return replace(kernel, body=transform(kernel.body, rule))


def _decided(loop: For, test: Expr, holds: bool) -> Block:
    def rule(stmt: Stmt) -> Block | None:
        return (stmt.then if holds else stmt.otherwise) if isinstance(stmt, If) and stmt.condition is test else None

    return transform((loop,), rule)
