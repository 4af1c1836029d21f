"""Gives a kernel that calls T.pdl_sync one wait, which all its threads pass, and lets it start before its turn.

    w = W[...]; y[0] = 0; pdl_sync(); ...      ->      w = W[...]; pdl_sync(); y[0] = 0; ...

Before the wait it only reads tensors that no kernel of the program writes. Waiting sooner is always legal, so the wait
moves up past anything else. One that nothing needs to precede goes to the prologue: it is then before any producer and
any tile counter, and no pass in between meets it.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from tilewright.analysis.signals import has_opaque, is_opaque
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import For, Role, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import contains, effects, find, transform
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import Prefetch
from tilewright.nvidia.sync import LaunchControl, LaunchWait, ThreadExit
from tilewright.passes.context import Context, Obstacle


def place_launch_wait(kernel: Kernel, context: Context) -> Kernel:
    if not (controls := find(kernel.body, LaunchControl)):
        return kernel
    if not context.has("dependent_launch"):
        obstacle = Obstacle(f"{context.arch} cannot overlap launches", "none")
        context.missed("dependent_launch", "this does nothing", obstacle, controls[0].at)
        return replace(kernel, body=transform(kernel.body, lambda s: () if s in controls else None))
    if not (waits := find(controls, LaunchWait)):
        return kernel
    wait, body = waits[0], transform(kernel.body, lambda s: () if s in waits else None)
    if kernel.cooperative:
        obstacle = Obstacle("all its blocks must be resident at once", "make a kernel of each part between barriers")
        context.missed("dependent_launch", "the kernel starts only when those before it have ended", obstacle, wait.at)
        return replace(kernel, body=body)
    place = _place_for(wait, kernel, context)
    context.remark("dependent_launch", "the kernel may start while those before it still run", wait.at)
    before, after = body[:place], body[place:]
    read = _tensors(*before)
    if not (read or has_opaque(before) or contains(before, LaunchControl)):
        return replace(kernel, body=body, read_early=())
    if _may_get_a_producer(replace(kernel, body=body), context):
        obstacle = Obstacle("a producer is worth more than an early start", "call T.pdl_sync() first")
        context.missed("dependent_launch", "the wait moves up to the kernel's start", obstacle, wait.at)
        return replace(kernel, body=body, read_early=())
    return replace(kernel, body=(*before, wait, *after), read_early=read)


def _place_for(wait: Stmt, kernel: Kernel, context: Context) -> int:
    for place, stmt in enumerate(takewhile(lambda stmt: stmt is not wait, kernel.body)):
        if obstacle := _obstacle(stmt, context):
            context.missed("dependent_launch", "the wait moves up to here", obstacle, stmt.at)
            return place
    return kernel.body.index(wait)


def _tensors(*block: Stmt) -> tuple[Buffer, ...]:
    touched = (buffer for buffer in effects(*block).buffers if buffer.scope is Scope.GLOBAL)
    return tuple(sorted(touched, key=lambda buffer: buffer.serial))


def _obstacle(stmt: Stmt, context: Context) -> Obstacle | None:
    """Why the statement must not run beside an earlier kernel."""
    if contains((stmt,), LaunchWait):
        return Obstacle("it is in a loop, a branch or a role", "call T.pdl_sync() directly in the kernel's body")
    fix = "put this line after T.pdl_sync()"
    if contains((stmt,), ThreadExit):
        return Obstacle("a kernel that ends without waiting would let the next overtake the one before", fix)
    if any(map(is_opaque, find((stmt,), Extern))):
        return Obstacle("an external function may touch any memory", fix)
    if any(prefetch.cache == "L1" for prefetch in find((stmt,), Prefetch)):
        return Obstacle("L1 could keep values that an earlier kernel is still to change", fix)
    changing = effects(*context.program.body).writes
    for tensor in _tensors(stmt):
        if tensor.is_address_space:
            return Obstacle("an earlier kernel may be writing at this address", fix)
        if tensor in changing:
            return Obstacle(f"the program writes {tensor.name}, so an earlier kernel may be using it", fix)
    return None


def _may_get_a_producer(kernel: Kernel, context: Context) -> bool:
    is_pipelined = any(loop.stages for loop in find(kernel.body, For)) and contains(kernel.body, Gemm)
    by_hand = has_opaque(kernel.body) or contains(kernel.body, Role)
    return is_pipelined and not by_hand and context.options.warp_specialization and context.has("setmaxnreg")
