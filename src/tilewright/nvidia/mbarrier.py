"""Barriers in shared memory, which count arrivals and bytes and turn through phases."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir.expr import Address, Expr
from tilewright.nvidia.base import Instruction, Operand, Writer, ptx, word
from tilewright.nvidia.machine import Machine, Wait


class MbarrierInstruction(Instruction):
    barrier: Address

    reads = writes = ("barrier",)

    def needs(self) -> str:
        return "mbarrier"

    def _barrier(self, out: Writer) -> Operand:
        return word("bar", out.shared_address(self.barrier))


class MbarrierInit(MbarrierInstruction):
    count: int
    again: bool = False
    """Whether it has been initialised before."""

    def cuda(self, out: Writer) -> str:
        text = "mbarrier.inval.shared.b64 [$bar]; " * self.again + "mbarrier.init.shared.b64 [$bar], $count;"
        return ptx(out, "mbarrier_init", text, self._barrier(out), word("count", str(self.count)))

    def simulate(self, machine: Machine) -> None:
        machine.init_mbarrier(self.barrier, self.count)


class MbarrierInitFence(Instruction):
    """Makes initialised barriers visible to TMA, and to the cluster."""

    def needs(self) -> str:
        return "tma"

    def cuda(self, out: Writer) -> str:
        return ptx(out, "mbarrier_init_fence", "fence.mbarrier_init.release.cluster;")

    def simulate(self, machine: Machine) -> None:
        """The barrier that follows it is enough here."""


class MbarrierArrive(MbarrierInstruction):
    """Each thread arrives once."""

    def cuda(self, out: Writer) -> str:
        text = "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [$bar]; }"
        return ptx(out, "mbarrier_arrive", text, self._barrier(out))

    def simulate(self, machine: Machine) -> None:
        for barrier, _, threads in machine.mbarriers(self.barrier):
            barrier.arrive(threads)


class MbarrierExpect(MbarrierInstruction):
    """Each thread adds to the bytes that the current phase waits for, and then may `arrive`."""

    size_bytes: Expr
    arrive: bool = False

    def needs(self) -> str:
        return "tma"

    def cuda(self, out: Writer) -> str:
        operands = self._barrier(out), word("bytes", out.expr(self.size_bytes))
        if self.arrive:
            text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$bar], $bytes;"
            return ptx(out, "mbarrier_expect_and_arrive", text, *operands)
        return ptx(out, "mbarrier_expect", "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$bar], $bytes;", *operands)

    def simulate(self, machine: Machine) -> None:
        for barrier, size_bytes, threads in machine.mbarriers(self.barrier, machine.value(self.size_bytes)):
            barrier.expect(size_bytes * len(threads))
            if self.arrive:
                barrier.arrive(threads)


class MbarrierWait(MbarrierInstruction):
    """Waits until the current phase's parity is not `parity`: on a new barrier, 1 passes and 0 blocks."""

    parity: Expr
    in_cluster: bool = False
    """Whether it is also to see what other blocks wrote before they arrived."""

    waits = True

    def cuda(self, out: Writer) -> str:
        poll = "try_wait" if "tma" in out.arch.features else "test_wait"
        scope = ".acquire.cluster" * self.in_cluster
        text = f"{{ .reg .pred p; W: mbarrier.{poll}.parity{scope}.shared.b64 p, [$bar], $parity; @!p bra W; }}"
        return ptx(out, "mbarrier_wait", text, self._barrier(out), word("parity", out.expr(self.parity)))

    def simulate(self, machine: Machine) -> Iterator[Wait]:
        for barrier, parity, threads in machine.mbarriers(self.barrier, machine.value(self.parity)):
            yield from barrier.wait(parity & 1, threads)


class AsyncArrive(MbarrierInstruction):
    """Each thread arrives once, when all the `AsyncCopy`s that it has started have landed."""

    is_extra: bool = False
    """Whether the phase needs these arrivals on top of its count."""

    def cuda(self, out: Writer) -> str:
        text = f"cp.async.mbarrier.arrive{'' if self.is_extra else '.noinc'}.shared.b64 [$bar];"
        return ptx(out, "cp_async_arrive", text, self._barrier(out))

    def simulate(self, machine: Machine) -> None:
        machine.arrive_after_copies(self.barrier, self.is_extra)
