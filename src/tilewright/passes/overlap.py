"""Lets a loop's last product lag one trip, so that it runs under the arithmetic that follows the next trip's first.

    for k:                          first(0); middle(0)
        first(k)                    for k from 1:
        middle(k)           ->          first(k); last(k - 1); middle(k)
        last(k)                     last(n - 1)

Legal when `last` commutes with all that follows it, up to and including the next `first`. Of `middle`, what must wait
for `last` goes to the end, as far as it commutes with the rest. No fragment needs a second version.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.arithmetic import TRUE, ZERO, less
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.statements import Block, Break, Continue, For, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import Effects, branch, contains, effects, find, renew, substitute_in, walk
from tilewright.isa.base import WARPGROUP, Instruction
from tilewright.isa.tensor_core import WgmmaWait
from tilewright.passes.context import Context, Tactic
from tilewright.passes.register_budget import BASE_REGISTERS, budget, fragment_registers
from tilewright.passes.rewriting import rewrite_blocks
from tilewright.passes.slots import has_producer


def overlap_products(kernel: Kernel, context: Context) -> Kernel:
    if not has_producer(kernel):
        return kernel

    def visit(block: Block) -> Iterator[Stmt]:
        rest = list(block)
        while rest:
            loop = rest.pop(0)
            if not isinstance(loop, For) or not loop.stages:
                yield loop
                continue
            parts = _rotated(kernel, loop, context) if context.allows(Tactic.OVERLAP) else None
            steady, ending = parts or _with_product_in_flight(kernel, loop, context)
            yield from steady
            # Slots that the ending does not need are given back first, so that the next tile's loads can start.
            while rest and isinstance(rest[0], Release) and not _touches(rest[0]).conflicts_with(_touches(*ending)):
                yield rest.pop(0)
            yield from ending

    return replace(kernel, body=rewrite_blocks(kernel.body, visit))


def _touches(*block: Stmt) -> Effects:
    """Effects, counting a ring's statements as writes to its buffers, and a wait as reading what it retires."""
    own = effects(*block)
    marks = (stmt for stmt in walk(block) if isinstance(stmt, Await | Release))
    retired = {region.buffer.root for wait in find(block, WgmmaWait) for region in wait.retires}
    return replace(own, reads=own.reads | retired, writes=own.writes.union(*(stmt.ring.buffers for stmt in marks)))


def _ring(stmt: Stmt) -> Ring | None:
    return stmt.ring if isinstance(stmt, Produce | Await | Release) else None


def _rotated(kernel: Kernel, loop: For, context: Context) -> tuple[Block, Block] | None:
    body = loop.body
    gemms = [stmt for stmt in body if isinstance(stmt, Gemm) and stmt.unit == "wgmma"]
    if len(gemms) != 2 or len(find(body, Gemm)) != 2 or contains(body, Break, Continue, Instruction):
        return None
    first, last = gemms
    start, end = body.index(first) + 1, body.index(last)
    own_rings = {stmt.ring for stmt in body[end:] if isinstance(stmt, Release)}
    tail = [stmt for stmt in body if stmt is last or _ring(stmt) in own_rings]
    head, middle = ([stmt for stmt in part if stmt not in tail] for part in (body[:start], body[start:]))
    if all(map(_ring, middle)) or loop.extent.high <= 2:  # ptxas would flatten a loop of one trip, and then spill
        return None
    operands = (first.a, first.c, last.a, last.c)
    needed = fragment_registers(kernel, *(region.buffer for region in operands)) + BASE_REGISTERS + 6
    reason = None
    if _touches(*tail).conflicts_with(_touches(*head, *(stmt for stmt in body[end:] if stmt not in tail))):
        reason = "it cannot be moved past what follows it"
    elif any(not effects(*middle).buffers.isdisjoint(ring.buffers) for ring in own_rings):
        reason = "the arithmetic before it needs its operand too"
    elif not effects(*tail).uses <= effects(loop).uses | {loop.var}:
        reason = "it needs values that its own trip computes"
    elif any(effects(stmt).reads & effects(loop).writes for stmt in tail if isinstance(stmt, Produce)):
        reason = "its load depends on what its own trip computes"
    elif any(buffer.scope is Scope.SHARED for buffer in effects(last).reads & effects(*middle).writes):
        reason = "its operand passes through shared memory"
    elif needed > (available := budget(kernel, 1).consumer):
        reason = f"both products' operands need {needed} registers, and a thread has {available}"
    if reason:
        context.remark("overlap", f"this product does not overlap the next trip: {reason}", last.at, missed=True)
        return None
    context.used.add(Tactic.OVERLAP)
    context.remark("overlap", "this product lags one trip, and runs under the next trip's arithmetic", last.at)

    early: list[Stmt] = []
    late: list[Stmt] = []
    for stmt in middle:
        (late if _touches(stmt).conflicts_with(_touches(last, *late)) else early).append(stmt)
    issue = [stmt for stmt in tail if not isinstance(stmt, Release)]
    releases = [stmt for stmt in tail if isinstance(stmt, Release)]

    def on_trip(trip: Expr, *block: Stmt) -> Block:
        return substitute_in(block, {loop.var: trip})

    trip = Var.below(loop.var.name, loop.extent - 1)
    steady = (*on_trip(trip + 1, *head), *renew(on_trip(trip, *issue)), *on_trip(trip + 1, *early, *releases, *late))
    opening = renew(on_trip(ZERO, *head, *middle))
    ending = renew(on_trip(loop.extent - 1, *issue, *releases))
    runs = _runs(loop, context)
    return branch(runs, (*opening, replace(loop, var=trip, extent=loop.extent - 1, body=steady))), branch(runs, ending)


def _runs(loop: For, context: Context) -> Expr:
    return TRUE if context.informed(loop.extent).low > 0 else less(0, loop.extent)


def _with_product_in_flight(kernel: Kernel, loop: For, context: Context) -> tuple[Block, Block]:
    """A lone consumer has no other to cover its waits, so it issues each product before the last one has ended."""
    work = [stmt for stmt in loop.body if not _ring(stmt)]
    releases = [stmt for stmt in loop.body if isinstance(stmt, Release)]
    match work:
        case [Gemm(unit="wgmma") as gemm] if kernel.threads == WARPGROUP and gemm.a.buffer.scope is Scope.SHARED:
            if releases and loop.extent.high > 1 and all(release.ring.depth > 2 for release in releases):
                context.remark("overlap", "each product is issued before the previous one has ended", gemm.at)
                flying = replace(gemm, asynchronous=True)
                kept = [flying if stmt is gemm else stmt for stmt in loop.body if stmt not in releases]
                lagging = branch(less(0, loop.var), (replace(release, lagging=True) for release in releases))
                body = (*kept, WgmmaWait(1, at=gemm.at), *lagging)
                # The last wait is unconditional, since ptxas must see one on every path out of the loop.
                wait = WgmmaWait(0, tuple(region.buffer.whole for region in (gemm.a, gemm.b, gemm.c)), at=gemm.at)
                return (replace(loop, body=body),), (wait, *branch(_runs(loop, context), releases))
    return (loop,), ()
