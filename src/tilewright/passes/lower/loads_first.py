"""Has a short unrolled loop make all its vector loads before it uses any, so that they are in flight together.

    for r in range(4):                      for r in range(4): if inside(r): held[r] = A[r]
        if inside(r): use(A[r])     ->      for r in range(4): if inside(r): use(held[r])

Legal for a tensor that the kernel only reads. ptxas does as much by itself, but moves no load out of a branch, as the
last round over a ragged tile is.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.liveness import may_jump
from tilewright.ir.arithmetic import TRUE
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Const, Expr
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.traverse import branch, contains, effects, find, is_read_only, renew, transform
from tilewright.nvidia.base import Instruction
from tilewright.nvidia.moves import VectorMove
from tilewright.passes.context import Context
from tilewright.passes.rewriting import temporary

MOST_HELD_BYTES = 128
"""Of the loads that a thread makes ahead of a loop."""


def load_ragged_rounds_first(kernel: Kernel, context: Context) -> Kernel:
    inputs = inputs_of(kernel)

    def rule(loop: Stmt) -> Block | None:
        if not isinstance(loop, For) or (guard := _guarded(loop)[0]).variables <= {loop.var}:
            return None
        is_ragged = loop.var in guard.variables and guard.variables <= {loop.var, kernel.thread}
        return with_loads_first(loop, inputs) if is_ragged and contains(loop.body, Store) else None

    return replace(kernel, body=transform(kernel.body, rule))


def inputs_of(kernel: Kernel) -> frozenset[Buffer]:
    return frozenset(b for b in effects(kernel).reads if b.scope is Scope.GLOBAL and is_read_only(b, kernel))


def _guarded(loop: For) -> tuple[Expr, Block]:
    match loop.body:
        case (If(otherwise=()) as only,) if not only.condition.buffers:
            return only.condition, only.then
    return TRUE, loop.body


def with_loads_first(loop: For, inputs: frozenset[Buffer]) -> Block | None:
    if loop.kind != "unrolled" or not isinstance(loop.extent, Const) or may_jump(loop.body):
        return None
    if not all(isinstance(stmt, VectorMove) for stmt in find(loop.body, Instruction)):
        return None
    guard, work = _guarded(loop)
    names = [stmt for stmt in work if isinstance(stmt, Let) and not stmt.value.buffers]
    loads: list[Stmt] = []
    body, held_bytes = list(work), 0
    for place, move in enumerate(work):
        if isinstance(move, VectorMove) and move.source and move.source.buffer.root in inputs:
            count = move.size_bytes * 8 // (dtype := move.target.buffer.dtype).bits
            if move.target.buffer.scope is not Scope.LOCAL or any(index.buffers for index in move.source.args):
                return None
            held = temporary(f"{move.source.buffer.root.name}_held", loop.extent.high * count, dtype)
            loads.append(replace(move, target=held.address(loop.var * count)))
            body[place] = replace(move, source=held.address(loop.var * count))
            held_bytes += held.size_bytes
    ahead = replace(loop, body=branch(guard, (*names, *loads)))
    if not 0 < held_bytes <= MOST_HELD_BYTES or not effects(ahead).uses <= effects(loop).uses:
        return None
    return *renew((ahead,)), replace(loop, body=branch(guard, body))
