"""What the blocks of a cluster do together. An address in another block is given as the same place in this one."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir.expr import Address, Expr
from tilewright.nvidia.base import Instruction, Writer, bare_ptx, ptx, registers, word
from tilewright.nvidia.machine import Machine, Wait
from tilewright.nvidia.mbarrier import MbarrierInstruction

_MAP = "mapa.shared::cluster.u32 there, $to, $rank;"
_FORMS = {1: ("u8", "a"), 2: ("u16", "a"), 4: ("u32", "a"), 8: ("v2.u32", "{a, b}"), 16: ("v4.u32", "{a, b, c, d}")}


class ClusterInstruction(Instruction):
    def needs(self) -> str:
        return "cluster"


class ClusterArrive(ClusterInstruction):
    """Each thread arrives at the cluster's barrier. Unless `relaxed`, that publishes what it has done."""

    relaxed: bool = False

    def cuda(self, out: Writer) -> str:
        return bare_ptx("barrier.cluster.arrive" + ".relaxed" * self.relaxed)

    def simulate(self, machine: Machine) -> None:
        machine.arrive_in_cluster(self.relaxed)


class ClusterWait(ClusterInstruction):
    """Waits until each thread of the cluster has arrived or exited."""

    waits = True

    def cuda(self, out: Writer) -> str:
        return bare_ptx("barrier.cluster.wait")

    def simulate(self, machine: Machine) -> Iterator[Wait]:
        return machine.wait_in_cluster()


class RemoteArrive(ClusterInstruction, MbarrierInstruction):
    """Each thread arrives once on the barrier in the block of that `rank`."""

    rank: Expr
    publishes: bool = True
    """Whether that block may go on to read what this one wrote. To release a tile that was only read is cheaper."""

    def needs(self) -> str:
        return "tma"

    def cuda(self, out: Writer) -> str:
        arrival = f"mbarrier.arrive{'.release.cluster' * self.publishes}.shared::cluster.b64 _, [there];"
        operands = word("to", out.shared_address(self.barrier)), word("rank", out.expr(self.rank))
        return ptx(out, "remote_arrive", f"{{ .reg .b32 there; {_MAP} {arrival} }}", *operands)

    def simulate(self, machine: Machine) -> None:
        for visitor, (address,) in machine.visits(machine.value(self.rank), self.barrier):
            for barrier, _, threads in visitor.mbarriers(address):
                barrier.arrive(threads, visitor)


class RemoteMove(ClusterInstruction):
    """Moves up to 16 aligned bytes from this block's shared memory to that of the block of that `rank`."""

    target: Address
    source: Address
    size_bytes: int
    rank: Expr

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        form, held = _FORMS[self.size_bytes]
        moves = f"ld.shared.{form} {held}, [$from]; st.shared::cluster.{form} [there], {held};"
        ends = word("to", out.shared_address(self.target)), word("from", out.shared_address(self.source))
        text = f"{{ .reg .b32 there, a, b, c, d; {_MAP}\n{moves} }}"
        return ptx(out, f"remote_move_{self.size_bytes}", text, *ends, word("rank", out.expr(self.rank)))

    def simulate(self, machine: Machine) -> None:
        data = machine.read(self.source, self.size_bytes, self.size_bytes)
        for visitor, (target,) in machine.visits(machine.value(self.rank), self.target):
            visitor.write(target, data, self.size_bytes)


class RemoteSend(RemoteArrive, RemoteMove):
    """A move of 4 bytes or more, and then an arrival in the same block.

    Unless it `publishes`, the barrier vouches for these bytes alone. That needs no fence, which would wait for all the
    stores that the multiprocessor has under way.
    """

    reads = ("source", "barrier")  # type: ignore[assignment]
    writes = ("target", "barrier")  # type: ignore[assignment]

    def needs(self) -> str:
        return "tma" if self.publishes else "async_store"

    def cuda(self, out: Writer) -> str:
        if self.publishes:
            return f"{RemoteMove.cuda(self, out)} {RemoteArrive.cuda(self, out)}"
        form, held = _FORMS[self.size_bytes]
        steps = (
            f"ld.shared.{form} {held}, [$from]; mapa.shared::cluster.u32 signal, $bar, $rank;",
            f"mbarrier.arrive.expect_tx.shared::cluster.b64 _, [signal], {self.size_bytes};",
            f"st.async.shared::cluster.mbarrier::complete_tx::bytes.{form} [there], {held}, [signal];",
        )
        text = "\n".join((f"{{ .reg .b32 there, signal, a, b, c, d; {_MAP}", *steps)) + " }"
        ends = word("to", out.shared_address(self.target)), word("from", out.shared_address(self.source))
        operands = *ends, self._barrier(out), word("rank", out.expr(self.rank))
        return ptx(out, f"remote_send_{self.size_bytes}", text, *operands)

    def simulate(self, machine: Machine) -> None:
        RemoteMove.simulate(self, machine)
        RemoteArrive.simulate(self, machine)


class RemoteLoad(ClusterInstruction):
    """Loads up to 16 aligned bytes of the block of that `rank`, which is the same for all threads, into registers."""

    target: Address
    source: Address
    size_bytes: int
    rank: Expr

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        count = self.size_bytes // 4
        text = f"{{ .reg .b32 there; {_MAP} ld.shared::cluster{f'.v{count}' * (count > 1)}.b32 $held, [there]; }}"
        held, there = registers(out, "held", self.target, count, "="), word("to", out.shared_address(self.source))
        return ptx(out, f"remote_load_{self.size_bytes}", text, held, there, word("rank", out.expr(self.rank)))

    def simulate(self, machine: Machine) -> None:
        for visitor, (source,) in machine.visits(machine.value(self.rank), self.source):
            machine.write(self.target, visitor.read(source, self.size_bytes, self.size_bytes), self.size_bytes)
