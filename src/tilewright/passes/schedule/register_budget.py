"""Divides a multiprocessor's registers between blocks, and a block's between its producer and its consumers.

A producer is either one more warp, with as many registers as the others, or a whole warpgroup that trades most of its
own away. The second leaves the consumers more, but ptxas sizes each `wgmma` by what a thread starts with.
"""

from __future__ import annotations

from tilewright._records import Value
from tilewright.analysis.liveness import Fate, fate
from tilewright.ir.arithmetic import product
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import For
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import effects, find
from tilewright.layout import Layout
from tilewright.nvidia.base import REGISTERS_PER_SM, WARP, WARPGROUP, registers_each
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.passes.context import Context, Tactic

MOST_THREADS = 1024
MOST_TRADED = 240
MOST_BLOCKS_PER_SM = 3
TYPICAL_SM_COUNT = 132
DRIVER_SHARED_BYTES = 1024
BASE_REGISTERS = 26
"""What ptxas keeps for addresses and counters beside a `wgmma`'s operands."""


class Budget(Value):
    """Registers per thread."""

    entry: int
    producer: int
    consumer: int
    producer_threads: int

    @property
    def trades(self) -> bool:
        return self.consumer > self.entry


def fragment_registers(kernel: Kernel, *fragments: Buffer) -> int:
    layouts = {buffer: kernel.layouts.get(buffer) for buffer in fragments if buffer.scope is Scope.FRAGMENT}
    return sum(
        layout.register_count * b.dtype.bytes // 4 for b, layout in layouts.items() if isinstance(layout, Layout)
    )


def consumer_needs(kernel: Kernel) -> int:
    """An estimate: the MMAs' operands and what their loops carry, and more where arithmetic lies between them."""
    gemms = find(kernel.body, Gemm)
    operands = [region.buffer for gemm in gemms for region in (gemm.a, gemm.c)]
    for loop in (loop for loop in find(kernel.body, For) if loop.stages):
        fragments = (buffer for buffer in effects(loop).reads if buffer.scope is Scope.FRAGMENT)
        operands += (buffer for buffer in fragments if fate(loop.body, buffer) is Fate.READ)
    singles = {operand.buffer.root for mma in find(kernel.body, Wgmma) for operand in mma.operands}
    arrays = sum(buffer.size_bytes // 4 for buffer in singles if buffer.scope is Scope.LOCAL)
    return fragment_registers(kernel, *operands, *singles) + arrays + BASE_REGISTERS + 24 * (len(gemms) > 1)


def _least_entry(kernel: Kernel) -> int:
    largest = max((fragment_registers(kernel, gemm.c.buffer) for gemm in find(kernel.body, Gemm)), default=0)
    largest = max((largest, *(mma.n * mma.c.buffer.dtype.bytes // 8 for mma in find(kernel.body, Wgmma))))
    return min(largest, 128) + BASE_REGISTERS + 4


def budget(kernel: Kernel, blocks_per_sm: int, copies: bool = False) -> Budget:
    """For the kernel's threads and a producer. One that `copies` by its own threads is a warpgroup, and needs more."""
    threads, least = kernel.threads + WARPGROUP, WARPGROUP if copies else WARP
    entry, even = registers_each(threads * blocks_per_sm), registers_each((kernel.threads + least) * blocks_per_sm)

    def left_by(producer: int) -> int:
        return min((entry * threads - producer * WARPGROUP) // kernel.threads // 8 * 8, MOST_TRADED)

    *generous, fewest = (120, 104, 88, 72, 56, 40) if copies else (40, 32, 24)
    wanted = min(consumer_needs(kernel) + (32 if copies else 16), left_by(fewest))
    producer = next((n for n in generous if left_by(n) >= wanted), fewest)
    if kernel.threads % WARPGROUP or entry < _least_entry(kernel) or left_by(producer) <= even:
        return Budget(even, even, even, least)
    return Budget(entry, producer, left_by(producer), WARPGROUP)


def shared_bytes_for(blocks_per_sm: int, context: Context) -> int:
    share = context.arch.shared_bytes_per_sm // blocks_per_sm - DRIVER_SHARED_BYTES
    return min(share, context.arch.shared_bytes_per_block)


def blocks_by_memory(shared_bytes: int, context: Context) -> int:
    fits = shared_bytes <= context.arch.shared_bytes_per_block
    return fits * context.arch.shared_bytes_per_sm // (shared_bytes + DRIVER_SHARED_BYTES)


def resident_blocks(kernel: Kernel, shared_bytes: int, copies: bool, context: Context) -> int:
    """How many blocks, each with a producer, a multiprocessor should hold."""
    useful = -(-product(kernel.grid).high // TYPICAL_SM_COUNT)
    for count in range(min(useful, MOST_BLOCKS_PER_SM) if context.allows(Tactic.OCCUPANCY) else 1, 1, -1):
        registers = budget(kernel, count, copies)
        fits = registers.entry >= _least_entry(kernel) and registers.consumer >= consumer_needs(kernel)
        if fits and shared_bytes <= shared_bytes_for(count, context):
            return count
    return 1


def blocks_with_room(kernel: Kernel, context: Context) -> int:
    """The most blocks that a multiprocessor can come to hold, as far as can be told before ptxas has run."""
    by_memory = blocks_by_memory(kernel.shared_bytes, context)
    by_grid = -(-product(kernel.grid).high // TYPICAL_SM_COUNT)
    by_registers = REGISTERS_PER_SM // (kernel.threads * min(consumer_needs(kernel), MOST_TRADED))
    return max(min(by_memory, by_grid, by_registers, context.arch.max_threads_per_sm // kernel.threads), 1)


def can_afford_producer(kernel: Kernel) -> bool:
    return kernel.threads + WARPGROUP <= MOST_THREADS and budget(kernel, 1).entry >= _least_entry(kernel)
