"""The parts of a declared schedule, and the names that it gives to statements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import pairwise
from typing import Any

from tilewright.diagnostics import suggest
from tilewright.ir.buffers import Buffer, Scope, is_static
from tilewright.language.buffers.tensors import Array
from tilewright.language.builder import Label, OtherBlockSize, collective, error, here
from tilewright.language.values.scalars import to_int
from tilewright.nvidia.base import WARP

MOST_WARPS = 32


class WSRole:
    """The warps from `warps_lo` up to `warps_hi`. With `max_nreg`, they trade to have that many registers."""

    def __init__(self, name: str, *, warps_lo: int, warps_hi: int, max_nreg: int = 0) -> None:
        self.name, self.max_nreg = name, to_int(max_nreg, "max_nreg")
        self.warp_lo, self.warp_hi = to_int(warps_lo, "warps_lo"), to_int(warps_hi, "warps_hi")
        if not 0 <= self.warp_lo < self.warp_hi:
            raise error(f"the role {name!r} cannot have the warps from {warps_lo} up to {warps_hi}")
        if self.max_nreg not in (0, *range(24, 257, 8)):
            raise error(f"max_nreg must be 0, or a multiple of 8 from 24 to 256, not {max_nreg}")
        self._threads = range(self.warp_lo * WARP, self.warp_hi * WARP)


class WSPipeline:
    """Gives shared tiles `depth` versions, which producers hand to consumers and get back, in turn."""

    def __init__(self, name: str, buffers: Sequence[Array], depth: int) -> None:
        self.name, self.buffers, self.depth = name, list(buffers), to_int(depth, "a pipeline's depth")
        if self.depth < 1:
            raise error(f"the pipeline {name!r} needs a depth of at least 1, not {depth}")
        for tile in self.buffers:
            if not (isinstance(tile, Array) and _can_have_versions(tile._buffer)):
                raise error(f"a pipeline holds whole shared tiles of fixed size, and `{tile}` is not one")
        self._tiles = [tile._buffer for tile in self.buffers]


def _can_have_versions(tile: Buffer) -> bool:
    return tile.scope is Scope.SHARED and is_static(tile.shape) and not (tile.base or tile.arrive_counts)


class WSInstr:
    """A step of a role."""


class WSOpRef(WSInstr):
    """The step that runs the statements, or the scope, with this id. A plain string means the same."""

    def __init__(self, id: str) -> None:
        self.id = id


class WSSyncKind(Enum):
    """A producer acquires a free version and commits it. A consumer waits for it and releases it."""

    PRODUCER_ACQUIRE, PRODUCER_COMMIT, CONSUMER_WAIT, CONSUMER_RELEASE = range(4)

    def same_as(self, other: object) -> bool:
        return self is other


class WSSync(WSInstr):
    """Opens or closes a role's span on a pipeline. Each `stage` above the role's least is an iteration later."""

    def __init__(self, kind: WSSyncKind, pipeline: str, stage: int = 0) -> None:
        self.kind, self.pipeline, self.stage = WSSyncKind(kind), pipeline, to_int(stage, "a stage")
        self._produces = self.kind in (WSSyncKind.PRODUCER_ACQUIRE, WSSyncKind.PRODUCER_COMMIT)
        self._opens = self.kind in (WSSyncKind.PRODUCER_ACQUIRE, WSSyncKind.CONSUMER_WAIT)
        self._at = here()

    @classmethod
    def producer_acquire(cls, pipeline: str, stage: int = 0) -> WSSync:
        """Waits until the next version is free."""
        return cls(WSSyncKind.PRODUCER_ACQUIRE, pipeline, stage)

    @classmethod
    def producer_commit(cls, pipeline: str, stage: int = 0) -> WSSync:
        """Hands the version to the consumers."""
        return cls(WSSyncKind.PRODUCER_COMMIT, pipeline, stage)

    @classmethod
    def consumer_wait(cls, pipeline: str, stage: int = 0) -> WSSync:
        """Waits until the next version is full."""
        return cls(WSSyncKind.CONSUMER_WAIT, pipeline, stage)

    @classmethod
    def consumer_release(cls, pipeline: str, stage: int = 0) -> WSSync:
        """Hands the version back."""
        return cls(WSSyncKind.CONSUMER_RELEASE, pipeline, stage)


class WSScope:
    """Each role's steps in one iteration of the loop with this id, or for `ROOT`, in the kernel."""

    ROOT = "tl.ws_scope_root"

    def __init__(self, id: str, bodies: Mapping[str, Sequence[WSInstr | str]]) -> None:
        self.id, self._at = id, here()
        self.bodies = {role: list(map(_step, steps)) for role, steps in bodies.items()}


def _step(step: Any) -> WSOpRef | WSSync:
    if not isinstance(step, str | WSOpRef | WSSync):
        raise error(f"a role's step is an id or a T.WSSync, not {step!r:.60}")
    return WSOpRef(step) if isinstance(step, str) else step


class WSSchedule:
    """Which of a block's `num_warps` warps run which statements, and how they hand tiles to each other."""

    def __init__(
        self, num_warps: int, roles: Sequence[WSRole], pipelines: Sequence[WSPipeline], scopes: Sequence[WSScope]
    ) -> None:
        self.num_warps = to_int(num_warps, "num_warps")
        self.roles, self.pipelines, self.scopes, self._at = list(roles), list(pipelines), list(scopes), here()
        if self.num_warps % 4 or not 0 < self.num_warps <= MOST_WARPS:
            raise error(f"num_warps must be a multiple of 4 up to {MOST_WARPS}, not {num_warps}")
        known_roles = _distinct("role", [role.name for role in self.roles])
        known_pipelines = _distinct("pipeline", [pipeline.name for pipeline in self.pipelines])
        _distinct("scope", [scope.id for scope in self.scopes])
        ends = [end for role in sorted(self.roles, key=lambda r: r.warp_lo) for end in (role.warp_lo, role.warp_hi)]
        if any(a > b for a, b in pairwise([*ends, self.num_warps])):
            raise error(f"the roles' warps must lie apart from each other, and below {num_warps}")
        for role, steps in (body for scope in self.scopes for body in scope.bodies.items()):
            _require("role", role, known_roles)
            for sync in (step for step in steps if isinstance(step, WSSync)):
                _require("pipeline", sync.pipeline, known_pipelines)


def _distinct(kind: str, names: list[str]) -> list[str]:
    if twice := [name for name in names if names.count(name) > 1]:
        raise error(f"the schedule has more than one {kind} called {twice[0]!r}")
    return names


def _require(kind: str, name: str, known: list[str]) -> None:
    if name not in known:
        raise error(f"the schedule has no {kind} called {name!r}", suggest(name, known))


def annotate_ws_schedule(schedule: WSSchedule) -> None:
    """Runs the kernel as the schedule says. If that changes the number of threads, the program is traced again."""
    builder = collective("T.annotate_ws_schedule")
    kernel = builder.in_kernel("T.annotate_ws_schedule")
    if not isinstance(schedule, WSSchedule):
        raise error(f"a T.WSSchedule is needed here, not {schedule!r:.60}")
    if kernel.schedule or builder.block.kind != "kernel" or kernel.threads != kernel.thread_extents[0]:
        raise error("a kernel has one schedule, outside its loops and branches, and its threads have one dimension")
    if kernel.threads != schedule.num_warps * WARP:
        if builder.kernel_count in builder.block_sizes:
            raise error("num_warps overrides the kernel's number of threads, so it cannot depend on that")
        builder.block_sizes[builder.kernel_count] = schedule.num_warps * WARP
        raise OtherBlockSize
    kernel.schedule = schedule


@contextmanager
def ws_op(op_id: str) -> Iterator[None]:
    """Gives its statements one id in the kernel's schedule. Around a `while` loop, that may be a scope's."""
    builder = collective("T.ws_op")
    builder.begin_label(op_id)
    try:
        yield
    finally:  # a `return` may leave it
        builder.end_label()
        builder.emit(Label(None))
