"""Software pipelining: a loop whose statements work on different iterations, with its prologue and its epilogue."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from tilewright.analysis.slicing import project
from tilewright.analysis.streams import Iteration
from tilewright.ir.arithmetic import TRUE, ZERO, cast, less
from tilewright.ir.buffers import Buffer
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Var
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.stacks import in_stage, stacked
from tilewright.ir.statements import Block, For, Let, Stmt, Store
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import branch, effects, find, renew, substitute_in, transform
from tilewright.layout import Layout, SharedLayout
from tilewright.nvidia.moves import AsyncCommit, AsyncWait
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.passes.context import Context
from tilewright.passes.rewriting import repeat
from tilewright.passes.sync.predicates import counter_for, first_taken, over_taken


class Row(NamedTuple):
    stage: int
    order: int
    statements: Block


def in_iteration(loop: For, number: Expr, statements: Iterable[Stmt]) -> Block:
    """A copy of some of the loop's statements for another iteration, with the names and branches that they need."""
    return renew(substitute_in(project(loop.body, list(statements)), {loop.var: number}))


def with_lead(loop: For, layouts: MutableMapping[Buffer, Layout | SharedLayout], context: Context) -> Block:
    """Loads that the consumers make `stages - 1` iterations ahead, if the loop has any.

        for k: Produce(k); use(k)       ->      for k in range(d - 1): Produce(k); commit
                                                for k: wait; barrier; Produce(k + d - 1); commit; use(k)

    The one barrier both publishes this iteration's tiles and frees the stage that the last one read.
    """
    # What an inner loop leaves marked is no longer a ring.
    fills = [fill for fill in find(loop.body, Produce) if fill.ring.stages > 1 and not fill.ring.across_roles]
    if not fills:
        return (loop,)
    stages, at, is_async = fills[0].ring.stages, loop.at, context.has("cp_async")
    stacks = {tile: stack for fill in fills for tile, stack in stacked(fill.ring).items()}
    layouts.update({stack: layouts[tile] for tile, stack in stacks.items() if tile in layouts})

    def load(number: Expr) -> Block:
        loads = transform(in_iteration(loop, number, fills), lambda s: s.body if isinstance(s, Produce) else None)
        return (
            *branch(less(number, loop.extent), in_stage(loads, stacks, number % stages)),
            *[AsyncCommit(at=at)] * is_async,
        )

    ahead = Produce(Ring(tuple(stacks.values()), 1), load(loop.var + (stages - 1)), at=at)
    uses = transform(loop.body, lambda stmt: () if isinstance(stmt, Await | Release) or stmt in fills else None)
    body = (
        *[AsyncWait(stages - 2, at=at)] * is_async,
        Barrier(at=at),
        ahead,
        *in_stage(uses, stacks, loop.var % stages),
    )
    return (*repeat("stage", stages - 1, load), replace(loop, body=body))


def in_two_stages(loop: For, iteration: Iteration, rows: Sequence[Row], context: Context) -> Block:
    """Statements of stage 1 run in the next iteration that is taken. The first and the last are peeled off.

    No MMA is then in flight across a branch, which ptxas would serialise.
    """
    whole = (*iteration.names, *(stmt for row in rows for stmt in row.statements))
    ordered = sorted(rows, key=lambda row: row.order)

    def statements(stage: int) -> list[Stmt]:
        return [stmt for row in rows if row.stage == stage for stmt in row.statements]

    def delayed(number: Expr, own: list[Stmt]) -> Block:
        """With their names, but without what changes their variables: that runs once, in its own place."""
        body = tuple(stmt for stmt in whole if stmt in own or not effects(stmt).writes)
        return in_iteration(replace(loop, body=body), number, own)

    def opening(first: Expr) -> Block:
        return renew(substitute_in((*iteration.names, *statements(0)), {loop.var: first}))

    def steady(current: Expr, previous: Expr) -> Iterator[Stmt]:
        for stage, run in groupby(ordered, key=lambda row: row.stage):
            own = [stmt for row in run for stmt in row.statements]
            yield from delayed(previous, own) if stage else substitute_in(own, {loop.var: current})

    def ending(last: Expr) -> Block:
        return delayed(last, statements(1))

    if not statements(1):
        in_order = (stmt for row in ordered for stmt in row.statements)
        return (replace(loop, body=(*iteration.names, *branch(iteration.predicate, in_order))),)
    if iteration.predicate is TRUE:
        counter, runs = Var.below(loop.var.name, loop.extent - 1), _runs(loop, context)
        rest = replace(loop, var=counter, extent=loop.extent - 1, body=tuple(steady(counter + 1, counter)))
        return (*branch(runs, (*opening(ZERO), rest)), *branch(runs, ending(loop.extent - 1)))

    at, done, first = loop.at, counter_for(loop, "done"), Var("first", INDEX, 0, loop.var.high + 1)
    previous, last = Var.like("previous", loop.var), Var.like("last", loop.var)

    def noted(number: Expr, work: Iterable[Stmt]) -> Block:
        return *work, Store(done, cast(number, done.dtype), at=at)

    work = noted(loop.var, (Let(previous, cast(done, INDEX), at=at), *steady(loop.var, previous)))
    runs = less(first, loop.extent)
    return (
        *first_taken(loop, iteration, first),
        *branch(runs, (*noted(first, opening(first)), over_taken(loop, iteration, first + 1, work))),
        *branch(runs, (Let(last, cast(done, INDEX), at=at), *ending(last))),
    )


def with_mma_in_flight(loop: For, context: Context) -> Block:
    """Each iteration waits only for the MMA before its own, and then gives that one's stages back."""
    (gemm,), releases = find(loop.body, Gemm), find(loop.body, Release)
    kept = [replace(gemm, asynchronous=True) if stmt is gemm else stmt for stmt in loop.body if stmt not in releases]
    delayed = branch(less(0, loop.var), (replace(release, delayed=True) for release in releases))
    body = (*kept, WgmmaWait(1, at=gemm.at), *delayed)
    # The last wait is unconditional, since ptxas must see one on every path out of the loop.
    wait = WgmmaWait(0, tuple(region.buffer.whole for region in (gemm.a, gemm.b, gemm.c)), at=gemm.at)
    return replace(loop, body=body), wait, *branch(_runs(loop, context), releases)


def _runs(loop: For, context: Context) -> Expr:
    return TRUE if context.informed(loop.extent).low > 0 else less(0, loop.extent)
