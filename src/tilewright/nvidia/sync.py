"""Barriers over a warp, a block and the grid, and other instructions that steer whole threads.

Programmatic dependent launch: a kernel starts while those before it on its stream still run, and then waits.
"""

from __future__ import annotations

from tilewright.diagnostics import ExecutionError
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.expr import Expr
from tilewright.nvidia.base import WARP, WARPGROUP, Instruction, Writer, bare_ptx, ptx, word
from tilewright.nvidia.machine import Machine, Waits, np

NAMED_BARRIERS = 16


class Barrier(Instruction):
    """`bar.sync`: waits until `threads` threads, in whole warps, have reached the barrier of this `number`.

    Without `threads` it is the block's barrier, which does not wait for threads that have exited.
    """

    number: Expr = ZERO
    threads: Expr | None = None

    waits = True

    def cuda(self, out: Writer) -> str:
        number = word("number", out.expr(self.number))
        if self.threads is None:
            return "__syncthreads();" if self.number is ZERO else ptx(out, "block_sync", "bar.sync $number;", number)
        return ptx(out, "named_sync", "bar.sync $number, $threads;", number, word("threads", out.expr(self.threads)))

    def simulate(self, machine: Machine) -> Waits:
        return iter(machine.barrier(self.number, self.threads))


class BarrierArrive(Instruction):
    """`bar.arrive`: counts towards a `Barrier` without waiting."""

    number: Expr
    threads: Expr

    def cuda(self, out: Writer) -> str:
        operands = word("number", out.expr(self.number)), word("threads", out.expr(self.threads))
        return ptx(out, "named_arrive", "bar.arrive $number, $threads;", *operands)

    def simulate(self, machine: Machine) -> None:
        machine.barrier(self.number, self.threads, waits=False)


class WarpBarrier(Instruction):
    """Orders the memory accesses of the lanes in `mask`, by default all."""

    mask: Expr | None = None

    def cuda(self, out: Writer) -> str:
        return f"__syncwarp({out.expr(self.mask) if self.mask else ''});"

    def simulate(self, machine: Machine) -> None:
        named = np.asarray(machine.value(self.mask) if self.mask else -1).astype(np.int64)
        machine.warp_barrier(named >> machine.threads % WARP & 1 == 1)


class GridBarrier(Instruction):
    """Waits for every thread of every block, and makes their writes visible. The launch must be cooperative."""

    waits = True

    def cuda(self, out: Writer) -> str:
        return f"{out.helper('grid_sync', _GRID_SYNC)}();"

    def simulate(self, machine: Machine) -> Waits:
        return machine.grid_barrier()


_GRID_SYNC = """\
// The driver gives each cooperative launch a word of its own. A round adds 2^31 to it in all, so it needs no reset.
TW_INLINE void $NAME() {
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned high, low, before, now;
        asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
        const unsigned long long word = ((unsigned long long)high << 32 | low) + 4;
        const bool first = blockIdx.x + blockIdx.y + blockIdx.z == 0;
        const unsigned share = first ? 0x80000000u - (gridDim.x * gridDim.y * gridDim.z - 1) : 1;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(share) : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(word) : "memory");
        while (((before ^ now) & 0x80000000u) == 0);
    }
    __syncthreads();
}"""


class ThreadExit(Instruction):
    def cuda(self, out: Writer) -> str:
        return "return;"

    def simulate(self, machine: Machine) -> None:
        machine.exit()


class SetRegisters(Instruction):
    """`setmaxnreg`: a warpgroup gives registers to the block's pool, or waits until it can take them."""

    count: int
    increase: bool

    def needs(self) -> str:
        return "setmaxnreg"

    def cuda(self, out: Writer) -> str:
        return f'asm volatile("setmaxnreg.{"inc" if self.increase else "dec"}.sync.aligned.u32 {self.count};");'

    def simulate(self, machine: Machine) -> Waits:
        if self.count % 8 or not 24 <= self.count <= 256:
            raise ExecutionError(f"a thread's registers must be a multiple of 8 from 24 to 256, not {self.count}")
        machine.require_warps("setmaxnreg", WARPGROUP)
        return machine.trade_registers(self.count, self.increase)


class LaunchControl(Instruction):
    def needs(self) -> str:
        return "dependent_launch"

    def simulate(self, machine: Machine) -> None:
        """A GPU never promises that launches overlap, and here each ends before the next starts."""


class LaunchWait(LaunchControl):
    """The thread waits until the kernels before this one have ended, and their writes are visible."""

    def cuda(self, out: Writer) -> str:
        return bare_ptx("griddepcontrol.wait")


class LaunchTrigger(LaunchControl):
    """Once every block has come here or ended, the next kernel may start, if it is one that waits."""

    def cuda(self, out: Writer) -> str:
        return bare_ptx("griddepcontrol.launch_dependents", touches_memory=False)
