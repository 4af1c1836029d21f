"""Works out each role's steps in each scope, and checks that it touches a pipeline's tiles only while it holds them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from tilewright._records import Record
from tilewright.diagnostics import ProgramError, suggest, warn
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.statements import Loop
from tilewright.ir.traverse import contains, effects
from tilewright.language.schedules.declarations import WSPipeline, WSRole, WSSchedule, WSSync
from tilewright.language.schedules.outlines import Nest, Operation
from tilewright.nvidia.escapes import Assert


class Step(Record):
    work: Operation | WSSync
    lag: int
    """By how many iterations."""
    held: frozenset[str]
    """The pipelines on which the role has a span open, just before it."""


class Timetable:
    """One role's steps."""

    def __init__(self, role: WSRole, root: Nest, schedule: WSSchedule) -> None:
        self.role = role
        self._pipelines = {pipeline.name: pipeline for pipeline in schedule.pipelines}
        self._scopes = {scope.id: scope for scope in schedule.scopes}
        self._listed: dict[Nest, list[Operation | WSSync]] = {}
        self._list(root)
        self.followed: dict[WSPipeline, Nest] = {}
        """Pipelines that it is no party to, but whose versions it must count, each with its scope."""
        self._follow(root, schedule)
        self._needed = self._unnamed_needs()
        self._check_variables(root)
        self.steps: dict[Nest, list[Step]] = {}
        self._place(root, frozenset())

    def _list(self, nest: Nest) -> None:
        scope, parts = self._scopes.get(nest.name or ""), {part.name: part for part in nest.parts}
        listed = self._listed[nest] = []
        for step in scope.bodies.get(self.role.name, ()) if scope else ():
            if isinstance(step, WSSync):
                listed.append(step)
            elif (part := parts.get(step.id)) in listed:
                raise self._fault(f"lists {step.id!r} twice", nest)
            elif part:
                listed.append(part)
                if isinstance(part, Nest):
                    self._list(part)
            else:
                fix = suggest(step.id, filter(None, parts))
                raise self._fault(f"lists {step.id!r}, but no statement of that scope has this id", nest, fix)

    def _fault(self, what: str, nest: Nest, fix: str | None = None) -> ProgramError:
        scope = self._scopes[nest.name or ""]
        where = "the root scope" if scope.id == scope.ROOT else f"the scope {nest}"
        return ProgramError(f"in {where}, the role {self.role.name!r} {what}", scope._at, fix)

    @property
    def operations(self) -> list[Operation]:
        """Those that the schedule gives it."""
        return [work for listed in self._listed.values() for work in listed if isinstance(work, Operation)]

    def _on(self, tile: Buffer) -> list[WSPipeline]:
        return [pipeline for pipeline in self._pipelines.values() if tile in pipeline._tiles]

    def _follow(self, root: Nest, schedule: WSSchedule) -> None:
        own = {work.pipeline for listed in self._listed.values() for work in listed if isinstance(work, WSSync)}
        for tile in {tile for work in self.operations for tile in work.touched.buffers}:
            others = [pipeline for pipeline in self._on(tile) if pipeline.name not in own]
            for pipeline in (p for p in others if p.depth > 1 and others != self._on(tile)):
                for nest in scopes_of(pipeline, root, schedule):
                    self.followed[pipeline] = nest
                    self._visit(root, nest)

    def _visit(self, nest: Nest, goal: Nest) -> None:
        """Has the role run through the loops down to `goal`, if only to count them."""
        for part in (part for part in nest.parts if isinstance(part, Nest) and goal in part.everything()):
            if part not in self._listed:
                if contains(part.body, Loop):
                    raise self._fault("must run this `while` loop, to know which version of a tile it gets", part)
                self._listed[nest].insert(0, part)
                self._listed[part] = []
            self._visit(part, goal)

    def _unnamed_needs(self) -> set[Operation]:
        needed, others = set(self.operations), [part for nest in self._listed for part in nest.parts if not part.name]
        while True:
            wanted = {thing for work in needed for thing in (*work.touched.uses, *work.touched.reads)}
            gives = (part for part in others if wanted & {*part.touched.defines, *part.touched.writes})
            if not (new := {*gives, *(part for part in others if contains(part.body, Assert))} - needed):
                return needed
            needed |= new

    def _own(self, work: Operation) -> list[Operation]:
        """It, and what the role runs inside it."""
        return [part for part in work.everything() if part in self._needed]

    def _check_variables(self, root: Nest) -> None:
        """Each thread has its own, so what another role sets is of no use."""
        anyones = {
            buffer for part in root.everything() for buffer in part.touched.writes if buffer.scope is Scope.LOCAL
        }
        for work in self.operations:
            is_while = isinstance(work, Nest) and contains(work.body, Loop)
            own = {buffer for part in (self._own(work) if is_while else self._needed) for buffer in part.touched.writes}
            reads = effects(*work.body).reads
            if (unset := reads & anyones - own) and (not is_while or reads.isdisjoint(own)):
                name, where = min(buffer.name for buffer in unset), " within the loop" * is_while
                message = f"the role {self.role.name!r} reads `{name}` here, and runs nothing that sets it{where}"
                raise ProgramError(message, work.at, "list the statements that set it for this role too")

    def _place(self, nest: Nest, around: frozenset[str]) -> None:
        steps = list(self._with_spans(nest, around))
        for part in (part for part in nest.parts if not part.name and part in self._needed):
            rest = nest.parts[nest.parts.index(part) :]
            later = [(step.lag, n) for n, step in enumerate(steps) if step.work in rest]
            lag, position = min(later, default=(0, len(steps)))
            steps.insert(position, Step(part, lag, steps[position].held if later else around))
        self.steps[nest] = steps
        for step in steps:
            if isinstance(work := step.work, Operation):
                self._check_tiles(work, step.held)
            if isinstance(work, Nest):
                self._place(work, step.held)
        self._check_order(nest, steps)

    def _with_spans(self, nest: Nest, around: frozenset[str]) -> Iterator[Step]:
        """An operation has the stage of the spans whose tiles it touches, and else the least."""
        least = min((work.stage for work in self._listed[nest] if isinstance(work, WSSync)), default=0)
        spans: dict[str, WSSync] = {}
        for work in self._listed[nest]:
            held = around.union(spans)
            if isinstance(work, WSSync):
                self._pair(work, spans, held, nest)
                yield Step(work, work.stage - least, held)
                continue
            tiles = {tile for part in self._own(work) for tile in part.touched.buffers}
            stages = {span.stage for name, span in spans.items() if tiles.intersection(self._pipelines[name]._tiles)}
            if len(stages) > 1:
                raise self._fault(f"has {work} touch tiles that it holds at the stages {sorted(stages)}", nest)
            yield Step(work, min(stages, default=least) - least, held)
        for name in spans:
            raise self._fault(f"still holds the pipeline {name!r} at the end", nest, "commit or release it")

    def _pair(self, sync: WSSync, spans: dict[str, WSSync], held: frozenset[str], nest: Nest) -> None:
        name = sync.pipeline
        if sync._opens and name in held:
            raise self._fault(f"takes the pipeline {name!r} while it holds it", nest, "commit or release it first")
        if sync._opens:
            spans[name] = sync
        elif (opened := spans.pop(name, None)) is None or opened._produces != sync._produces:
            raise self._fault(f"hands on the pipeline {name!r} without the matching acquire or wait", nest)
        elif opened.stage != sync.stage:
            raise self._fault(
                f"takes the pipeline {name!r} at stage {opened.stage}, and hands it on at {sync.stage}", nest
            )

    def _check_tiles(self, work: Operation, held: frozenset[str]) -> None:
        for tile in sorted(filter(self._on, work.touched.buffers), key=lambda tile: tile.serial):
            if isinstance(work, Nest):
                raise ProgramError(f"every role must agree on a scope's test, so it cannot read `{tile.name}`", work.at)
            if held.isdisjoint(pipeline.name for pipeline in self._on(tile)):
                raise ProgramError(
                    f"the role {self.role.name!r} touches `{tile.name}` here, while it does not hold its pipeline",
                    work.at,
                    "list this between an acquire and its commit, or between a wait and its release",
                )

    def _check_order(self, nest: Nest, steps: list[Step]) -> None:
        times = {step.work: (step.lag, n) for n, step in enumerate(steps) if isinstance(step.work, Operation)}
        for first, second in combinations(nest.parts, 2):
            if second not in times:
                continue
            uses = {var for part in self._own(second) for var in part.touched.uses}
            if uses & first.touched.defines and not (first in times and times[first] < times[second]):
                raise ProgramError(
                    f"the role {self.role.name!r} needs a value from {first} before it runs that", second.at
                )
            if first not in times:
                continue
            a, b = first.touched, second.touched
            common = [x for x in a.writes & b.buffers | a.reads & b.writes if x.scope in (Scope.LOCAL, Scope.FRAGMENT)]
            if common and not times[first] < times[second] < (times[first][0] + 1, times[first][1]):
                name = min(buffer.name for buffer in common)
                message = f"the schedule changes the order of {first} and {second}, which both use `{name}`"
                warn(message, second.at, "list them in the kernel's order, at stages that keep it")


def scopes_of(pipeline: WSPipeline, root: Nest, schedule: WSSchedule) -> list[Nest]:
    """Those in which roles hand it over, outermost first."""
    steps = ((scope.id, step) for scope in schedule.scopes for body in scope.bodies.values() for step in body)
    names = {name for name, step in steps if isinstance(step, WSSync) and step.pipeline == pipeline.name}
    return [nest for nest in root.everything() if isinstance(nest, Nest) and nest.name in names]
