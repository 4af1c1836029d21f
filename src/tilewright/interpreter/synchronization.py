"""Named barriers, mbarriers, and groups of asynchronous work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.diagnostics import ExecutionError, Position
from tilewright.interpreter.masks import name_threads
from tilewright.nvidia.base import WARP
from tilewright.nvidia.machine import Wait, Work

if TYPE_CHECKING:
    from tilewright.interpreter.block import Block
    from tilewright.interpreter.machine import Threads

LARGEST_COUNT = 2**20 - 1


class NamedBarrier:
    """`bar.sync` and `bar.arrive`, which count whole warps."""

    def __init__(self, block: Block, number: int) -> None:
        self._block, self._number = block, number
        self._rounds = 0
        self._expected: int | None = None
        self._arrived: list[int] = []
        self._waiting: list[int] = []
        self._clock: Any = None
        self._at: Position | None = None

    def arrive(self, threads: Any, expected: int | None, waits: bool, at: Position | None) -> Wait:
        block, warps = self._block, np.unique(threads // WARP).tolist()
        if expected is not None and (expected % WARP or not 0 < expected <= len(block.alive)):
            raise ExecutionError(f"a barrier counts whole warps of its block, not {expected} threads")
        last_round = self._rounds
        for warp in warps:
            if self._arrived and self._count(expected) != self._count(self._expected):
                counts = f"{self._count(self._expected)} threads, and for {self._count(expected)}"
                raise ExecutionError(f"barrier {self._number} is used at once for {counts}, in {block}")
            # A warp may count for the other side and then wait: that is how the first of several turns begins.
            if warp in self._waiting or (warp in self._arrived and not waits):
                raise ExecutionError(f"warp {warp} of {block} arrives twice in one round of barrier {self._number}")
            self._expected, self._at, last_round = expected, at, self._rounds
            self._arrived.append(warp)
            self._waiting += [warp] * waits
            if block.clocks:
                self._clock = block.clocks.release_warp(warp, self._clock)
            self.try_to_open()
        return Wait(lambda: self._rounds > last_round, self._reason)

    def _count(self, expected: int | None) -> int:
        return expected or self._block.live_warps() * WARP

    def try_to_open(self) -> None:
        block = self._block
        if not self._arrived or len(self._arrived) * WARP < self._count(self._expected):
            return
        if self._expected is None and block.finished_early is not None:
            skipping = name_threads(block.finished_early)
            raise divergent_barrier(f"{skipping} of {block} finished without reaching it", self._at)
        if block.clocks:
            block.clocks.acquire(self._waiting, self._clock, with_departed=self._expected is None)
        self._rounds += 1
        self._arrived, self._waiting, self._clock = [], [], None

    def _reason(self) -> str:
        reached = f"{len(self._arrived) * WARP} of {self._count(self._expected)} threads"
        return f"at barrier {self._number}, which {reached} have reached"


def divergent_barrier(fact: str, at: Position | None = None) -> ExecutionError:
    return ExecutionError(
        f"this barrier is under control that differs between threads: {fact}",
        at,
        "move the barrier out of the branch or loop, so that every thread reaches it",
    )


class Mbarrier:
    def __init__(self, block: Block, name: str, count: int) -> None:
        if not 1 <= count <= LARGEST_COUNT:
            raise ExecutionError(f"{name} must count from 1 to {LARGEST_COUNT} arrivals, not {count}")
        self._block, self._clocks, self.name, self._count = block, block.clocks, name, count
        self._phase, self._arrivals, self._bytes = 0, count, 0
        self._deferred: list[tuple[Work, int]] = []
        """Work that has not been done yet, and the arrivals that it will bring."""
        self._gathering: Any = None
        self._published: Any = None
        self.agent = self._clocks.agent(self) if self._clocks else 0
        self.initialised: tuple[int, int] | None = None
        """By which thread, and when."""

    def expect(self, size_bytes: int) -> None:
        self._bytes += size_bytes
        if abs(self._bytes) > LARGEST_COUNT:
            raise ExecutionError(f"{self.name} cannot count {self._bytes} bytes")

    def await_more(self, arrivals: int) -> None:
        self._arrivals += arrivals

    def arrive(self, threads: Any, visitor: Threads | None = None) -> None:
        if self._arrivals < len(threads):
            self.flush()
        if visitor is None:
            self.release(threads)
        elif clocks := visitor.home.clocks:
            clock = clocks.for_rank(self._block.rank, clocks.release(threads, None))
            self._gathering = clock if self._gathering is None else np.maximum(self._gathering, clock)
        self.count_arrivals(len(threads), visitor.home if visitor else None)

    def release(self, threads: Any) -> None:
        if self._clocks:
            self._gathering = self._clocks.release(threads, self._gathering)

    def count_arrivals(self, count: int, sender: Block | None = None) -> None:
        if count > self._arrivals:
            name = f"{self.name} in {self._block}" if sender else self.name
            raise ExecutionError(
                f"{count} threads of {sender or self._block} arrive on {name}, whose phase needs only {self._arrivals} "
                f"more of its {self._count} arrivals" + f" and {self._bytes} bytes" * bool(self._bytes),
                fix="every thread that runs an arrive counts once: make the barrier's count their number",
            )
        self._arrivals -= count
        self._turn()

    def land(self, size_bytes: int) -> None:
        self.expect(-size_bytes)
        self._turn()

    def _turn(self) -> None:
        if self._arrivals or self._bytes:
            return
        self._phase, self._arrivals = self._phase + 1, self._count
        if self._clocks:
            self._published = self._clocks.complete(self.agent, self._gathering)

    def start(self, work: Work, arrivals: int = 0) -> None:
        """Work that ends by counting on this barrier. Timed late, it is left until the phase needs nothing else."""
        if self._block.run.late:
            self._deferred.append((work, arrivals))
        else:
            work()

    def flush(self, only_this_phase: bool = False) -> None:
        phase = self._phase
        while self._deferred and not (only_this_phase and self._phase != phase):
            self._deferred.pop(0)[0]()

    def wait(self, parity: int, threads: Any) -> Iterator[Wait]:
        def ready() -> bool:
            if self._phase % 2 == parity and self._arrivals <= sum(arrivals for _, arrivals in self._deferred):
                self.flush(only_this_phase=True)
            return self._phase % 2 != parity

        def reason() -> str:
            needs = f"{self._arrivals} of its {self._count} arrivals" + f" and {self._bytes} bytes" * bool(self._bytes)
            return f"on {self.name} with parity {parity}: its phase {self._phase} still needs {needs}"

        if not ready():
            yield Wait(ready, reason)
        if self._clocks and self._published is not None:
            self._clocks.acquire(np.unique(threads // WARP), self._published)


@dataclass
class Operation:
    """Asynchronous work, with an entry for each part of it that a thread started."""

    threads: Any
    groups: Any
    unfinished: Any
    finish: Callable[[Any], None]
    """Takes which entries end now."""
    at: Position | None
    copied: Any = None
    """For `cp.async`: its `Access`."""


class Groups:
    """Work that each thread commits in groups, and waits for by their age."""

    def __init__(self, threads: int) -> None:
        self._committed = np.zeros(threads, np.int64)
        self.open: list[Operation] = []

    def add(self, threads: Any, finish: Callable[[Any], None], at: Position | None) -> Operation:
        self.open.append(Operation(threads, self._committed[threads], np.ones(len(threads), bool), finish, at))
        return self.open[-1]

    def commit(self, threads: Any) -> None:
        self._committed[threads] += 1

    def wait(self, threads: Any, pending: int) -> None:
        limits = np.zeros_like(self._committed)
        limits[threads] = self._committed[threads] - pending
        for operation in self.open:
            self.end(operation, operation.groups < limits[operation.threads])
        self.open = [operation for operation in self.open if operation.unfinished.any()]

    @staticmethod
    def end(operation: Operation, entries: Any) -> None:
        if (due := operation.unfinished & entries).any():
            operation.unfinished &= ~due
            operation.finish(due)

    def flush(self) -> None:
        for operation in self.open:
            self.end(operation, True)
        self.open = []


def once(work: Work) -> Work:
    remaining = [work]

    def run() -> None:
        if remaining:
            remaining.pop()()

    return run
