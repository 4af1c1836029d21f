"""Which threads can pass the conditions around a statement."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from tilewright.analysis.conditions import conjuncts
from tilewright.analysis.enumeration import tables
from tilewright.ir.arithmetic import negate
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, If, Stmt
from tilewright.ir.traverse import children


def acting_threads(kernel: Kernel) -> dict[Stmt, frozenset[int]]:
    """For the statements under conditions on the thread index alone, the threads that pass those."""
    everyone = np.arange(kernel.threads)
    found: dict[Stmt, frozenset[int]] = {}

    def visit(block: Block, passing: Any) -> None:
        acting = frozenset(everyone[passing].tolist())
        for stmt in block:
            found[stmt] = found[stmt] | acting if stmt in found else acting
            if isinstance(stmt, If):
                for side, condition in ((stmt.then, stmt.condition), (stmt.otherwise, negate(stmt.condition))):
                    tests = [test for test in conjuncts(condition) if test.variables == {kernel.thread}]
                    outcomes = (tables([test], {kernel.thread: everyone}) for test in tests)
                    visit(side, reduce(np.logical_and, (known[0] for known in outcomes if known), passing))
            elif not stmt.collective:
                visit(children(stmt), passing)

    visit(kernel.body, everyone >= 0)
    return {stmt: acting for stmt, acting in found.items() if len(acting) < kernel.threads and not stmt.collective}
