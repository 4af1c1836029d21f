"""Makes a dependent launch of a kernel that has not asked for one, where that costs it nothing.

    ready the mbarriers and tensor maps; body      ->      ready them; wait for earlier kernels; body

The launch then overlaps the end of the kernel before it, whoever wrote that. This is legal beside any kernel:

- Every thread waits before it touches any global memory, a tile counter included, and before it can end.
- It lets no later kernel start before its own end, so that one too finds all earlier work done.
- No load is a read-only one, which could jump the wait. Only the user's own CUDA could hide one.

Read-only loads also cross stores and barriers, and so are in flight together. A kernel that needs that stays as it is.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Loop, Stmt
from tilewright.ir.traverse import (
    buffer_of,
    children,
    contains,
    effects,
    find,
    read_by,
    transform,
    walk,
)
from tilewright.nvidia.base import Instruction
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.mbarrier import MbarrierInit, MbarrierInitFence
from tilewright.nvidia.moves import Prefetch, VectorMove
from tilewright.nvidia.sync import Barrier, LaunchControl, LaunchWait
from tilewright.nvidia.tma import PrefetchMap
from tilewright.nvidia.warp import Shuffle
from tilewright.passes.context import Context
from tilewright.passes.lower.loads_first import inputs_of, with_loads_first

_SETTING_UP = (If, Let, Shuffle, PrefetchMap, MbarrierInit, MbarrierInitFence, Barrier)


def start_early(kernel: Kernel, context: Context) -> Kernel:
    if not context.has("dependent_launch") or kernel.cooperative or not _is_all_in_sight(kernel, context):
        return kernel
    inputs = inputs_of(kernel)
    body = transform(kernel.body, lambda stmt: _with_loads_first(stmt, inputs))
    if _Crossings(inputs).any_in(body):
        return kernel
    place = len(tuple(takewhile(_only_sets_up, body))) if contains(body, MbarrierInit, PrefetchMap) else 0
    context.remark("dependent_launch", "on a stream, the kernel starts while the one before it ends", kernel.at)
    body = (*body[:place], LaunchWait(at=kernel.at), *body[place:])
    return replace(kernel, body=body, read_early=(), is_early_in_graphs=False)


def _is_all_in_sight(kernel: Kernel, context: Context) -> bool:
    """Whether the program leaves its launches to the compiler, and has no access that a wait might not hold."""
    if kernel.prelude or contains(kernel.body, LaunchControl, Extern):
        return False
    if any("restrict" in flag for flag in context.options.compile_flags):
        return False
    fills_l1 = any(stmt.cache == "L1" for stmt in find(kernel.body, Prefetch))
    return not (fills_l1 or any(move.reads_ahead for move in find(kernel.body, VectorMove)))


def _only_sets_up(stmt: Stmt) -> bool:
    is_known = all(isinstance(inner, _SETTING_UP) for inner in walk((stmt,)))
    return is_known and not any(buffer.scope is Scope.GLOBAL for buffer in effects(stmt).buffers)


def _with_loads_first(loop: Stmt, inputs: frozenset[Buffer]) -> Block | None:
    """A short unrolled loop makes its vector loads before its first store, as ptxas does with read-only ones."""
    if not isinstance(loop, For) or loop.kind != "unrolled" or inputs.isdisjoint(effects(loop).reads):
        return None
    return with_loads_first(loop, inputs) if _Crossings(inputs).any_in((loop,)) else None


class _Crossings:
    """Looks for a load of the `inputs` that comes after something which only a read-only load can cross."""

    def __init__(self, inputs: frozenset[Buffer]) -> None:
        self._inputs, self._is_held = inputs, False

    def any_in(self, block: Block) -> bool:
        return any(map(self._crosses, block))

    def _crosses(self, stmt: Stmt) -> bool:
        if self._is_held and self._inputs.isdisjoint(effects(stmt).reads):
            return False
        if isinstance(stmt, If) and _has_ragged_form(stmt):  # no load leaves such a branch, and edges are few
            inner = _Crossings(self._inputs)
            found = inner.any_in(stmt.then)
            self._is_held |= inner._is_held
            return found
        if self._is_held and self._loads(stmt):
            return True
        if stmt.blocks:
            was_held, found = self._is_held, self.any_in(children(stmt))
            holds_next_iteration = isinstance(stmt, For | Loop) and self._is_held and not was_held
            return found or (holds_next_iteration and self.any_in(children(stmt)))
        is_fence = isinstance(stmt, Instruction) and not isinstance(stmt, VectorMove | Shuffle)
        self._is_held |= is_fence or any(buffer.scope is Scope.GLOBAL for buffer in effects(stmt).writes)
        return False

    def _loads(self, stmt: Stmt) -> bool:
        """By the thread, in the statement itself. TMA and `cp.async` keep their places in any case."""
        return any(
            buffer_of(operand).root in self._inputs and (isinstance(operand, Load) or isinstance(stmt, VectorMove))
            for operand in read_by(stmt)
        )


def _has_ragged_form(stmt: If) -> bool:
    """Whether it moves whole vectors, or else the same elements one by one."""
    loops = find(stmt.otherwise, For)
    is_short = bool(loops) and all(loop.kind == "unrolled" for loop in loops)
    return is_short and contains(stmt.then, VectorMove) and not contains(stmt.otherwise, Instruction)
