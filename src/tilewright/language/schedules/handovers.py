"""Checks across a schedule's roles: that all the work is given out, and that no role can wait for ever."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from itertools import pairwise

from tilewright.diagnostics import ProgramError
from tilewright.ir.buffers import Buffer
from tilewright.ir.statements import For, Loop
from tilewright.language.schedules.declarations import WSPipeline, WSSchedule, WSSync
from tilewright.language.schedules.outlines import Nest
from tilewright.language.schedules.steps import Timetable, scopes_of

MOST_TRIED = 10
"""Iterations of each loop, in the search for a deadlock."""


class Parties:
    """The roles on the two sides of a pipeline."""

    def __init__(self, pipeline: WSPipeline, tables: list[Timetable], schedule: WSSchedule) -> None:
        self.producers: list[Timetable] = []
        self.consumers: list[Timetable] = []
        turns = {}
        for table in tables:
            steps = ((nest, step.work) for nest, steps in table.steps.items() for step in steps)
            syncs = [(nest, x) for nest, x in steps if isinstance(x, WSSync) and x.pipeline == pipeline.name]
            if len(sides := {sync._produces for _, sync in syncs}) > 1:
                message = f"the role {table.role.name!r} is both a producer and a consumer of {pipeline.name!r}"
                raise ProgramError(message, syncs[-1][1]._at, "a role needs no pipeline to hand a tile to itself")
            if sides:
                (self.producers if True in sides else self.consumers).append(table)
                turns[table.role.name] = Counter(nest for nest, sync in syncs if sync._opens)
        if bool(self.producers) != bool(self.consumers):
            missing = "consumer" if self.producers else "producer"
            raise ProgramError(f"the pipeline {pipeline.name!r} has no {missing}", schedule._at)
        for (one, own), (other, theirs) in pairwise(turns.items()):
            for nest in (nest for nest in (*own, *theirs) if own[nest] != theirs[nest]):
                raise ProgramError(
                    f"each time this runs, {one!r} takes {own[nest]} and {other!r} takes {theirs[nest]} "
                    f"of the versions of {pipeline.name!r}, so they would fall out of step",
                    nest.at,
                )
        self.turns = next(iter(turns.values()), Counter())
        """How many versions go by in an iteration of each scope."""


def check_coverage(root: Nest, tables: list[Timetable]) -> None:
    given = {work for table in tables for work in table.operations}
    for nest in (nest for nest in root.everything() if isinstance(nest, Nest)):
        names = Counter(part.name for part in nest.parts)
        for part in (part for part in reversed(nest.parts) if part.name):
            if names[part.name] > 1:
                raise ProgramError(f"another statement of this scope has the id {part} too", part.at)
            if part not in given:
                raise ProgramError(f"the schedule gives {part} to no role", part.at, "list it in its scope's T.WSScope")


def nesting(tile: Buffer, root: Nest, schedule: WSSchedule) -> list[WSPipeline]:
    """The tile's pipelines, outermost first."""
    scopes = {p: scopes_of(p, root, schedule) for p in schedule.pipelines if tile in p._tiles}
    if len(scopes) == 1:
        return list(scopes)
    if all(len(own) == 1 for own in scopes.values()):
        ordered = sorted(scopes, key=lambda pipeline: list(root.everything()).index(scopes[pipeline][0]))
        if all(scopes[b][0] in list(scopes[a][0].everything())[1:] for a, b in pairwise(ordered)):
            return ordered
    message = f"`{tile.name}` is in several pipelines, so each needs one scope of its own, inside another's"
    raise ProgramError(message, schedule._at)


def check_progress(root: Nest, tables: list[Timetable], parties: dict[WSPipeline, Parties]) -> None:
    """Runs the roles' syncs, and nothing else."""
    by_name = {pipeline.name: (pipeline.depth, sides) for pipeline, sides in parties.items()}
    pending = {table: deque(_syncs(table, root)) for table in tables}
    handed_on = Counter[tuple[Timetable, str]]()

    def is_ready(table: Timetable, sync: WSSync) -> bool:
        depth, sides = by_name[sync.pipeline]
        others, lead = (sides.consumers, depth) if sync._produces else (sides.producers, 0)
        own = handed_on[table, sync.pipeline]
        return not sync._opens or all(own < handed_on[other, sync.pipeline] + lead for other in others)

    while ready := [table for table, syncs in pending.items() if syncs and is_ready(table, syncs[0])]:
        for table in ready:
            sync = pending[table].popleft()
            handed_on[table, sync.pipeline] += not sync._opens
    if stuck := {table.role.name: syncs[0] for table, syncs in pending.items() if syncs}:
        waits = ", and ".join(f"{role!r} waits on {sync.pipeline!r}" for role, sync in stuck.items())
        fix = "hand a version on before waiting for what depends on it, or deepen a pipeline"
        raise ProgramError(f"the schedule has a deadlock: {waits}", next(iter(stuck.values()))._at, fix)


def _syncs(table: Timetable, nest: Nest) -> Iterator[WSSync]:
    loop, steps = next(iter(nest.body), None), table.steps[nest]
    count = min(loop.extent.high, MOST_TRIED) if isinstance(loop, For) else MOST_TRIED if isinstance(loop, Loop) else 1
    for time in sorted({iteration + step.lag for iteration in range(count) for step in steps}):
        for work in (step.work for step in steps if 0 <= time - step.lag < count):
            yield from _syncs(table, work) if isinstance(work, Nest) else (work,) if isinstance(work, WSSync) else ()
