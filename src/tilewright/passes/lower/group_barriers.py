"""Turns a barrier inside a role into one over just that role's threads."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.signals import is_opaque
from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.dtypes import UINT32
from tilewright.ir.expr import Const
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.traverse import find, walk
from tilewright.nvidia.base import WARP
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.sync import NAMED_BARRIERS, Barrier, BarrierArrive, WarpBarrier
from tilewright.passes.context import Context
from tilewright.passes.rewriting import rewrite


def name_group_barriers(kernel: Kernel, context: Context) -> Kernel:
    named = [stmt.number for stmt in walk(kernel.body) if isinstance(stmt, Barrier | BarrierArrive)]
    bounded = [number for number in named if number.high - number.low < NAMED_BARRIERS]
    free = [n for n in range(1, NAMED_BARRIERS) if not any(number.low <= n <= number.high for number in bounded)]
    # A block reserves all barriers up to its highest, out of the 64 of a multiprocessor. But numbers that cannot be
    # told here are most likely low ones.
    if len(bounded) == len(named) and not any(map(is_opaque, find(kernel.body, Extern))):
        free.reverse()
    numbers: dict[range, int] = {}

    def rule(stmt: Stmt, group: range) -> Block | None:
        if not isinstance(stmt, Barrier) or stmt.threads is not None or len(group) == kernel.threads:
            return None
        if group.start // WARP == (group.stop - 1) // WARP:
            mask = None if len(group) == WARP else Const((2 ** len(group) - 1) << group.start % WARP, UINT32)
            return (WarpBarrier(mask, at=stmt.at),)
        if group.start % WARP or (group.stop % WARP and group.stop < kernel.threads):
            raise ProgramError(
                f"threads {group.start} to {group.stop - 1} need a barrier here, but they are not whole warps",
                stmt.at,
                fix=f"make the range start and end at multiples of {WARP}",
            )
        if stmt.number is ZERO and group not in numbers:
            if not free:
                raise ProgramError(
                    f"the kernel needs more than the {NAMED_BARRIERS} barriers that a block has", stmt.at
                )
            numbers[group] = free.pop()
        number = Const(numbers[group]) if stmt.number is ZERO else stmt.number
        return (replace(stmt, number=number, threads=Const(-(-len(group) // WARP) * WARP)),)

    return rewrite(kernel, rule)
