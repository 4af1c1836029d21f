"""Keeps the unrolled program to a size that NVRTC can compile."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.accesses import elements
from tilewright.analysis.conditions import conjuncts
from tilewright.analysis.liveness import may_jump
from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import product
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Const, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt
from tilewright.ir.traverse import children, contains, effects, find, transform
from tilewright.nvidia.base import Instruction
from tilewright.nvidia.moves import VectorMove
from tilewright.passes.context import Context
from tilewright.passes.rewriting import written_out
from tilewright.passes.schedule.register_budget import TYPICAL_SM_COUNT

MOST_UNROLLED = 200_000
"""Statements of one thread."""


LARGE_BLOCK = 512
WORTH_UNROLLING = 1024


ROLLED_FACTOR = 16


def batch_loads(kernel: Kernel, context: Context) -> Kernel:
    """Unrolls short loops that load from tensors, so that those loads are in flight together."""
    if kernel.threads >= LARGE_BLOCK and product(kernel.grid).high > TYPICAL_SM_COUNT:
        return kernel  # their registers would cost a multiprocessor one of the few such blocks that it holds

    def rule(loop: Stmt) -> Stmt | None:
        if not isinstance(loop, For) or not _only_waits_for_loads(loop):
            return None
        return replace(loop, kind="unrolled") if loop.extent.high * _size(loop.body) <= WORTH_UNROLLING // 2 else None

    return replace(kernel, body=transform(kernel.body, rule))


def _only_waits_for_loads(loop: For) -> bool:
    if loop.kind != "serial" or (loop.unroll and not loop.stages) or not isinstance(loop.extent, Const):
        return False
    loads = any(buffer.scope is Scope.GLOBAL for buffer in effects(loop).reads - effects(loop).writes)
    is_plain = all(isinstance(stmt, VectorMove) for stmt in find(loop.body, Instruction))
    has_two_forms = any(contains(stmt.otherwise, For) for stmt in find(loop.body, If))  # no load leaves its own
    return loads and is_plain and not has_two_forms and 1 < loop.extent.value <= ROLLED_FACTOR


def limit_unrolling(kernel: Kernel, context: Context) -> Kernel:
    """A long loop is unrolled only in part, unless it chooses registers."""

    def rule(loop: Stmt) -> Stmt | None:
        if not isinstance(loop, For) or _copies(loop) <= ROLLED_FACTOR or _size((loop,)) <= WORTH_UNROLLING:
            return None
        if _chooses_registers(loop):
            return None
        message = f"a loop of {loop.extent.high} iterations is too long to unroll in full"
        context.remark("unrolling", message, loop.at, fix="write it as a shorter unrolled loop inside a T.serial one")
        return replace(loop, kind="serial", unroll=max(min(WORTH_UNROLLING // _size(loop.body), ROLLED_FACTOR), 1))

    body = transform(transform(kernel.body, _if_pinned), rule)
    if (size := _size(body)) > MOST_UNROLLED:
        raise ProgramError(
            f"unrolled, the kernel would have {size:,} statements; the limit is {MOST_UNROLLED:,}",
            max(body, key=lambda stmt: _size((stmt,))).at or kernel.at,
            fix="use T.serial in place of T.unroll, or smaller fragments",
        )
    return replace(kernel, body=body)


def _if_pinned(loop: Stmt) -> Block | None:
    """Under `if i == n`, NVRTC writes `a[n]` for `a[i]` before it unrolls, and the array then leaves its registers."""
    if not isinstance(loop, For) or loop.kind != "unrolled" or not 1 < _copies(loop) <= ROLLED_FACTOR:
        return None
    tests = ((test, stmt) for stmt in find(loop.body, If) for test in conjuncts(stmt.condition))
    pinning = [s for test, s in tests if isinstance(test, Op) and test.name == "eq" and loop.var in test.args]
    if not pinning or not _chooses_registers(replace(loop, body=tuple(pinning))):
        return None
    return None if may_jump(loop.body) else written_out(loop)


def _copies(stmt: Stmt) -> int:
    """Of its body, in the compiled code."""
    if not isinstance(stmt, For) or stmt.extent.low != stmt.extent.high:
        return 1
    return max(stmt.extent.low if stmt.kind == "unrolled" else min(stmt.unroll, stmt.extent.low), 1)


def _size(block: Block) -> int:
    return sum(_copies(stmt) * _size(children(stmt)) if stmt.blocks else not isinstance(stmt, Let) for stmt in block)


def _chooses_registers(loop: For) -> bool:
    derived: set[Var] = {loop.var}
    for name in find(loop.body, Let):
        derived |= {name.var} if not derived.isdisjoint(name.value.variables) else set()
    return any(not derived.isdisjoint(element.variables) for element in elements(loop.body, Scope.LOCAL))
