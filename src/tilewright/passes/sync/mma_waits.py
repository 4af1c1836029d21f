"""Makes each `wgmma` asynchronous, and waits for it as late as is legal: before what needs it to have ended."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from tilewright.analysis.dependence import may_pass
from tilewright.ir.buffers import Region, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Await, Produce, Release
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import contains, effects, find, transform, walk
from tilewright.nvidia.moves import AsyncCommit, AsyncWait
from tilewright.nvidia.tensor_core import Wgmma, WgmmaFence, WgmmaWait
from tilewright.passes.context import Context
from tilewright.passes.place.mma import Tiling
from tilewright.passes.rewriting import rewrite_blocks


def place_mma_waits(kernel: Kernel, context: Context) -> Kernel:
    by_hand = [gemm for gemm in find(kernel.body, Gemm) if gemm.asynchronous and gemm.unit == "wgmma"]
    operands = (*_operands(by_hand), *_single_operands(find(kernel.body, Wgmma)))
    fenced = _after_fences(kernel.body)

    def complete(stmt: Stmt) -> Block | None:
        """The program's own waits may end any of its own MMAs."""
        if isinstance(stmt, WgmmaFence) and fenced[stmt]:
            return (replace(stmt, operands=_single_operands(fenced[stmt])),)
        if not isinstance(stmt, WgmmaWait) or stmt.retires:
            return None
        # Pinning the registers of an MMA that is still in flight would serialise it.
        retired = tuple(r for r in operands if not stmt.pending or r.buffer.scope is Scope.SHARED)
        return (replace(stmt, retires=retired),) if context.has("wgmma") else ()

    return replace(kernel, body=rewrite_blocks(transform(kernel.body, complete), partial(_place, kernel)))


def _operands(gemms: list[Gemm]) -> tuple[Region, ...]:
    return tuple(dict.fromkeys(region.buffer.whole for gemm in gemms for region in (*gemm.inputs, gemm.c)))


def _single_operands(mmas: list[Wgmma]) -> tuple[Region, ...]:
    return tuple(dict.fromkeys(operand.buffer.root.whole for mma in mmas for operand in mma.operands))


def _after_fences(body: Block) -> dict[Stmt, list[Wgmma]]:
    found: dict[Stmt, list[Wgmma]] = {}
    latest: list[Wgmma] = []
    for stmt in walk(body):
        if isinstance(stmt, WgmmaFence):
            latest = found.setdefault(stmt, [])
        elif isinstance(stmt, Wgmma):
            latest.append(stmt)
    return found


def _is_unplaced(stmt: Stmt | None) -> TypeGuard[Gemm]:
    return isinstance(stmt, Gemm) and stmt.unit == "wgmma" and not stmt.asynchronous


def _place(kernel: Kernel, block: Block) -> Iterator[Stmt]:
    """A release that would force a wait is put off until there is one anyway, but not past its ring's next load."""
    flying: list[Gemm] = []
    put_off: list[Release] = []
    for stmt in (*block, None):
        if isinstance(stmt, Release) and any(_needs(stmt, gemm) for gemm in flying):
            put_off.append(stmt)
            continue
        refilled = {fill.ring for fill in find((stmt,) if stmt else (), Produce)}
        due = [stmt, *(release for release in put_off if release.ring in refilled)]
        needed = (n for n, gemm in enumerate(flying, 1) if any(s is None or _needs(s, gemm) for s in due))
        if ended := max(needed, default=0):
            # Each thread counts only its own MMAs, so one that some threads skip cannot be left running alone.
            while any(_skips(later, gemm, kernel) for gemm in flying[:ended] for later in flying[ended:]):
                ended += 1
            still_flying = {gemm.c.buffer for gemm in flying[ended:]}
            retired = tuple(region for region in _operands(flying[:ended]) if region.buffer not in still_flying)
            yield WgmmaWait(len(flying) - ended, retired, at=flying[ended - 1].at)
            del flying[:ended]
            free = [release for release in put_off if not any(_needs(release, gemm) for gemm in flying)]
            put_off = [release for release in put_off if release not in free]
            yield from free
        if _is_unplaced(stmt):
            flying.append(stmt := replace(stmt, asynchronous=True))
        if stmt is not None:
            yield stmt


def _skips(later: Gemm, earlier: Gemm, kernel: Kernel) -> bool:
    """Whether some thread runs the earlier MMA and not the later."""
    first, second = (Tiling.known(kernel.layouts[gemm.c.buffer]).group for gemm in (earlier, later))
    return first.start < second.start or first.stop > second.stop


def _needs(stmt: Stmt, gemm: Gemm) -> bool:
    if isinstance(stmt, Await | Produce | AsyncCommit | AsyncWait):
        return False
    if isinstance(stmt, Release):
        return not effects(gemm).reads.isdisjoint(stmt.ring.buffers)
    if _is_unplaced(stmt):
        # MMAs on one accumulator chain without a wait.
        return gemm.c.buffer in (stmt.a.buffer, stmt.b.buffer) or stmt.c.buffer is gemm.a.buffer
    return contains((stmt,), Gemm, Release) or not may_pass((gemm,), stmt)
