"""Writes a declared schedule out as a program would by hand: roles, stacks of tiles, and two mbarriers a version."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, groupby, takewhile
from math import prod
from operator import attrgetter
from typing import Any

from tilewright.analysis.footprints import is_tma_copy
from tilewright.analysis.thread_groups import overlap
from tilewright.diagnostics import Position, ProgramError
from tilewright.ir.arithmetic import FALSE, TRUE, ZERO, all_of, at_most, cast, index, less, negate, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BOOL, INDEX, INT32, UINT64, DType
from tilewright.ir.expr import Const, Expr, Load, Var
from tilewright.ir.stacks import in_stage
from tilewright.ir.statements import Block, Break, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm
from tilewright.ir.traverse import branch, buffers_in, effects, own_effects, renew, substitute_in, transform, walk
from tilewright.language.schedules.declarations import WSPipeline, WSRole, WSSchedule, WSScope, WSSync
from tilewright.language.schedules.handovers import Parties, check_coverage, check_progress, nesting
from tilewright.language.schedules.outlines import Nest, Operation, outline
from tilewright.language.schedules.steps import Step, Timetable
from tilewright.nvidia.base import WARP, WARPGROUP, registers_each
from tilewright.nvidia.escapes import Assert
from tilewright.nvidia.mbarrier import AsyncArrive, MbarrierArrive, MbarrierWait
from tilewright.nvidia.moves import AsyncCopy
from tilewright.nvidia.sync import SetRegisters
from tilewright.nvidia.tensor_core import Wgmma, WgmmaWait
from tilewright.nvidia.tma import BulkWait


def as_roles(body: Block, layouts: dict[Buffer, Any], schedule: WSSchedule) -> tuple[Block, dict[Buffer, Any]]:
    checks = tuple(takewhile(lambda stmt: isinstance(stmt, Assert), body))
    root = outline(WSScope.ROOT, body[len(checks) :], {scope.id for scope in schedule.scopes}, schedule._at)
    tables = [Timetable(role, root, schedule) for role in schedule.roles]
    check_coverage(root, tables)
    shared = _Pipelines(root, tables, schedule, body)
    check_progress(root, tables, shared.parties)
    bodies = {table.role: renew(_Writer(table, shared).scope(root, {})) for table in tables}
    return (*checks, *_by_warpgroups(bodies, schedule)), {shared.stacks.get(b, b): x for b, x in layouts.items()}


class _Pipelines:
    """What the roles have in common."""

    def __init__(self, root: Nest, tables: list[Timetable], schedule: WSSchedule, body: Block) -> None:
        self.by_name = {pipeline.name: pipeline for pipeline in schedule.pipelines}
        self.parties = {pipeline: Parties(pipeline, tables, schedule) for pipeline in schedule.pipelines}
        self.nesting = {tile: nesting(tile, root, schedule) for p in schedule.pipelines for tile in p._tiles}
        self.stacks = {
            tile: replace(tile, shape=(index(prod(pipeline.depth for pipeline in own)), *tile.shape))
            for tile, own in self.nesting.items()
        }
        for view in (view for view in buffers_in(body) if view.base in self.stacks and not view.is_whole_view):
            raise ProgramError(f"a view of a pipeline's tile must cover it, and `{view.name}` does not", schedule._at)
        self.full = {p: _barriers(f"{p.name}_full", p, sides.producers) for p, sides in self.parties.items()}
        self.empty = {p: _barriers(f"{p.name}_empty", p, sides.consumers) for p, sides in self.parties.items()}
        self.written = effects(*body).writes


def _barriers(name: str, pipeline: WSPipeline, arriving: list[Timetable]) -> Buffer:
    counts = (sum(len(table.role._threads) for table in arriving),) * pipeline.depth
    return Buffer(name, (index(pipeline.depth),), UINT64, Scope.SHARED, arrive_counts=counts)


def _variable(name: str, dtype: DType) -> Load:
    return Buffer(name, (), dtype, Scope.LOCAL).load()


class _Writer:
    """Of one role. Values pass between its operations through variables, since each may stand under its own guard."""

    def __init__(self, table: Timetable, shared: _Pipelines) -> None:
        self._table, self._shared = table, shared
        self._turns = {pipeline: _variable(f"{pipeline.name}_turn", INT32) for pipeline in shared.parties}
        """Each counts twice round its pipeline's versions, once for each parity."""
        works = [step.work for steps in table.steps.values() for step in steps if isinstance(step.work, Operation)]
        self._used = {var for work in works for var in work.touched.uses}
        self._loads: dict[Stmt, WSPipeline] = {}
        """The copies that TMA makes, on that pipeline's barrier."""
        self._waits: dict[WSPipeline, Block] = {}
        """What must come before the end of each open span."""

    def scope(self, nest: Nest, homes: dict[Var, Load]) -> Block:
        steps, homes = self._table.steps[nest], dict(homes)
        lag = max((step.lag for step in steps), default=0)
        for work in (step.work for step in steps if isinstance(step.work, Operation)):
            for var in work.touched.defines & self._used:
                home = Buffer.of(var.name, [lag + 1] * bool(lag), var.dtype, Scope.LOCAL)
                homes[var] = home.load(*[nest.iteration % (lag + 1)] * bool(lag))
        parts = [(step.lag, tuple(self._step(step, steps, homes))) for step in steps]
        for pipeline in (pipeline for pipeline, scope in self._table.followed.items() if scope is nest):
            parts.append((0, self._advanced(pipeline, self._shared.parties[pipeline].turns[nest])))
        match nest.body:
            case (For() as loop,) if lag:
                time = Var.below("step", loop.extent + lag)
                return (
                    replace(loop, var=time, extent=loop.extent + lag, body=_lagging(parts, nest, time, loop.extent)),
                )
            case (Loop() as loop,) if lag:
                return _lagging_while(loop, parts, nest, lag)
            case (For() | Loop() as loop,):
                return (replace(loop, body=(*loop.body, *(stmt for _, part in parts for stmt in part))),)
        in_order = (stmt for _, part in sorted(parts, key=lambda part: part[0]) for stmt in part)
        return substitute_in(in_order, {nest.iteration: ZERO})

    def _turn(self, pipeline: WSPipeline) -> Let:
        return Let(Var.below("turn", 2 * pipeline.depth), cast(self._turns[pipeline], INDEX))

    def _advanced(self, pipeline: WSPipeline, count: int = 1) -> Block:
        turn, period = self._turn(pipeline), 2 * pipeline.depth
        following = turn.var + count % period
        wrapped = select(less(following, period), following, following - period)
        return turn, Store(self._turns[pipeline], cast(wrapped, INT32))

    def _step(self, step: Step, steps: list[Step], homes: dict[Var, Load]) -> Iterator[Stmt]:
        if isinstance(work := step.work, WSSync):
            yield from self._sync(work, steps[steps.index(step) + 1 :])
            return
        body = self.scope(work, homes) if isinstance(work, Nest) else self._in_versions(work, step.held)
        keeping = (
            Store(homes[v], v, at=work.at) for v in sorted(work.touched.defines & homes.keys(), key=attrgetter("order"))
        )
        names = {
            var: Var.like(var.name, var) for var in sorted(work.touched.uses & homes.keys(), key=attrgetter("order"))
        }
        yield from (Let(name, homes[var], at=work.at) for var, name in names.items())
        yield from substitute_in(branch(work.guard, (*body, *keeping)), names)

    def _sync(self, sync: WSSync, later: list[Step]) -> Iterator[Stmt]:
        pipeline, at = self._shared.by_name[sync.pipeline], sync._at
        yield (turn := self._turn(pipeline))
        full, empty = (
            side[pipeline].address(turn.var % pipeline.depth) for side in (self._shared.full, self._shared.empty)
        )
        if sync._opens:
            span = [
                s.work for s in takewhile(lambda s: sync.pipeline in s.held, later) if isinstance(s.work, Operation)
            ]
            self._waits[pipeline] = tuple(_waits_for_readers(self._statements(span), pipeline._tiles, at))
            if sync._produces:
                self._choose_loads(pipeline, span)
            parity = (turn.var // pipeline.depth + sync._produces) % 2
            yield MbarrierWait(empty if sync._produces else full, parity, at=at)
            return
        yield from self._waits.pop(pipeline)
        if sync._produces and self._copies_asynchronously(pipeline):
            yield AsyncArrive(full, is_extra=True, at=at)
        yield MbarrierArrive(full if sync._produces else empty, at=at)
        yield from self._advanced(pipeline)

    def _copies_asynchronously(self, pipeline: WSPipeline) -> bool:
        statements = walk(stmt for work in self._table.operations for stmt in work.body)
        return not effects(*filter(_joins_copy_group, statements)).writes.isdisjoint(pipeline._tiles)

    def _statements(self, span: list[Operation]) -> list[Stmt]:
        """At any depth, in the role's order."""
        found: list[Stmt] = []
        for work in span:
            inner = (step.work for step in self._table.steps[work]) if isinstance(work, Nest) else ()
            found += (*walk(work.body), *self._statements([part for part in inner if isinstance(part, Operation)]))
        return found

    def _choose_loads(self, pipeline: WSPipeline, span: list[Operation]) -> None:
        """Nothing waits for them before the commit, so nothing else in the span may touch what they load."""
        once = {stmt for work in span if not isinstance(work, Nest) for stmt in _run_once(work.body)}
        for tile in (tile for tile in pipeline._tiles if self._shared.nesting[tile] == [pipeline]):
            users = [stmt for stmt in self._statements(span) if tile in own_effects(stmt).buffers]
            loads = [stmt for stmt in users if isinstance(stmt, Copy) and stmt in once and self._suits_tma(stmt)]
            if loads == users and all(a.target.is_apart_from(b.target) for a, b in combinations(loads, 2)):
                self._loads |= dict.fromkeys(loads, pipeline)

    def _suits_tma(self, copy: Copy) -> bool:
        tensor, tile = copy.source.buffer, copy.target.buffer
        is_load = tensor.scope is Scope.GLOBAL and tensor.root not in self._shared.written
        return is_load and copy.mode == "sync" and copy.allow_tma and tensor.dtype is tile.dtype

    def _in_versions(self, work: Operation, held: frozenset[str]) -> Block:
        tiles = sorted(work.touched.buffers & self._shared.stacks.keys(), key=lambda tile: tile.serial)
        turns = {pipeline: self._turn(pipeline) for tile in tiles for pipeline in self._shared.nesting[tile]}

        def by_tma(stmt: Stmt) -> Stmt | None:
            if not isinstance(stmt, Copy) or (pipeline := self._loads.get(stmt)) is None:
                return None
            return replace(
                stmt, mode="tma", barrier=self._shared.full[pipeline].address(turns[pipeline].var % pipeline.depth)
            )

        body = transform(work.body, by_tma)
        for tile in tiles:
            version, is_inner = index(0), False
            for pipeline in self._shared.nesting[tile]:
                # Of a pipeline further in than the one that it holds, a role sees the last version.
                is_over = is_inner and pipeline.name not in held
                version = version * pipeline.depth + (turns[pipeline].var - is_over) % pipeline.depth
                is_inner |= pipeline.name in held
            body = in_stage(body, {tile: self._shared.stacks[tile]}, version)
        return (*turns.values(), *body)


def _waits_for_readers(span: list[Stmt], tiles: list[Buffer], at: Position | None) -> Iterator[Stmt]:
    """For the MMAs and the TMA stores that read the tiles in the background, unless the program waits after them."""
    multiplying = storing = False
    for stmt in span:
        reads = not own_effects(stmt).reads.isdisjoint(tiles)
        multiplying |= reads and (isinstance(stmt, Wgmma) or (isinstance(stmt, Gemm) and stmt.asynchronous))
        storing |= reads and is_tma_copy(stmt)
        multiplying &= not isinstance(stmt, WgmmaWait)
        storing &= not isinstance(stmt, BulkWait)
    yield from [WgmmaWait(0, at=at)] * multiplying + [BulkWait(0, at=at)] * storing


def _joins_copy_group(stmt: Stmt) -> bool:
    is_tile = isinstance(stmt, Copy) and stmt.mode == "async"
    return is_tile or isinstance(stmt, AsyncCopy) or (isinstance(stmt, Store) and stmt.is_async)


def _run_once(block: Block) -> Iterator[Stmt]:
    for stmt in block:
        yield from _run_once((*stmt.then, *stmt.otherwise)) if isinstance(stmt, If) else (stmt,)


def _lagging(parts: list[tuple[int, Block]], nest: Nest, time: Expr, count: Expr) -> Block:
    """At each `time`, a part does the iteration that lies its lag behind, if there is one."""
    result: list[Stmt] = []
    for lag, run in groupby(parts, key=lambda part: part[0]):
        own = Var.like(nest.iteration.name, nest.iteration)
        body = substitute_in((stmt for _, part in run for stmt in part), {nest.iteration: own})
        result += branch(
            all_of((at_most(lag, time), less(time - lag, count))), (Let(own, time - lag, at=nest.at), *body)
        )
    return tuple(result)


def _lagging_while(loop: Loop, parts: list[tuple[int, Block]], nest: Nest, lag: int) -> Block:
    begun, passed, ended = _variable("begun", INT32), _variable("passed", INT32), _variable("ended", BOOL)
    count, time = (Var.like(name, nest.iteration) for name in ("count", "step"))
    *names, test = loop.body
    assert isinstance(test, If)
    body = (
        *branch(negate(ended), (*names, If(test.condition, (Store(ended, TRUE),), (Store(begun, begun + 1),)))),
        Let(count, cast(begun, INDEX)),
        Let(time, cast(passed, INDEX)),
        If(at_most(count + lag, time), (Break(),)),
        *_lagging(parts, nest, time, count),
        Store(passed, passed + 1),
    )
    return Store(begun, Const(0, INT32)), Store(passed, Const(0, INT32)), Store(ended, FALSE), replace(loop, body=body)


def _by_warpgroups(bodies: dict[WSRole, Block], schedule: WSSchedule) -> Iterator[Stmt]:
    """A whole warpgroup trades registers, before its roles part. One without a role gives as many as any other."""
    threads, at = schedule.num_warps * WARP, schedule._at
    at_entry = registers_each(threads)
    least = min((role.max_nreg for role in bodies if 0 < role.max_nreg < at_entry), default=0)
    cuts = [cut for cut in range(0, threads + 1, WARPGROUP) if not any(cut in role._threads[1:] for role in bodies)]
    for group in map(range, cuts, cuts[1:]):
        roles = sorted((role for role in bodies if overlap(role._threads, group)), key=lambda role: role.warp_lo)
        if len(counts := {role.max_nreg for role in roles} or {least}) > 1:
            names = " and ".join(repr(role.name) for role in roles)
            raise ProgramError(f"{names} share a warpgroup, so they need the same max_nreg", at)
        trade = [SetRegisters(count, count >= at_entry, at=at) for count in counts if count]
        if body := (*trade, *(Role(role._threads, bodies[role], at=at) for role in roles if bodies[role])):
            yield Role(group, body, at=at)
