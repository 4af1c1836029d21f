"""Divides a multiprocessor's registers between blocks, and a block's between its producer and its consumers."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import find
from tilewright.isa.base import WARPGROUP
from tilewright.layout import Layout
from tilewright.passes.context import Context, Tactic

REGISTERS_PER_SM = 65536
MOST_THREADS = 1024
MOST_TRADED = 240
MOST_BLOCKS_PER_SM = 3
DRIVER_SHARED_BYTES = 1024
BASE_REGISTERS = 26
"""What ptxas keeps for addresses and counters beside a `wgmma`'s operands."""


@dataclass(frozen=True)
class Budget:
    """Registers per thread."""

    entry: int
    producer: int
    consumer: int


def fragment_registers(kernel: Kernel, *fragments: Buffer) -> int:
    layouts = {buffer: kernel.layouts.get(buffer) for buffer in fragments if buffer.scope is Scope.FRAGMENT}
    return sum(
        layout.register_count * b.dtype.bytes // 4 for b, layout in layouts.items() if isinstance(layout, Layout)
    )


def consumer_needs(kernel: Kernel) -> int:
    """An estimate: all the products' register operands at once, and more where arithmetic lies between products."""
    gemms = find(kernel.body, Gemm)
    operands = [region.buffer for gemm in gemms for region in (gemm.a, gemm.c)]
    return fragment_registers(kernel, *operands) + BASE_REGISTERS + 24 * (len(gemms) > 1)


def budget(kernel: Kernel, blocks_per_sm: int) -> Budget:
    """For the kernel's threads and a producer warpgroup."""
    threads = kernel.threads + WARPGROUP
    entry = min(REGISTERS_PER_SM // (threads * blocks_per_sm) // 8 * 8, 248)

    def left_by(producer: int) -> int:
        return min((entry * threads - producer * WARPGROUP) // kernel.threads // 8 * 8, MOST_TRADED)

    if entry >= MOST_TRADED:
        return Budget(entry, entry, entry)
    producer = next((n for n in (40, 32) if left_by(n) >= min(consumer_needs(kernel) + 16, left_by(24))), 24)
    return Budget(entry, producer, left_by(producer))


def can_start(kernel: Kernel, blocks_per_sm: int) -> bool:
    """ptxas insists that any one instruction fits the registers that a thread starts with."""
    largest = max((fragment_registers(kernel, gemm.c.buffer) for gemm in find(kernel.body, Gemm)), default=0)
    return min(largest, 128) + BASE_REGISTERS + 4 <= budget(kernel, blocks_per_sm).entry


def resident_blocks(kernel: Kernel, shared_bytes: int, context: Context) -> int:
    """How many blocks, each with a producer, a multiprocessor should hold."""
    fitting = context.arch.shared_bytes_per_sm // (shared_bytes + DRIVER_SHARED_BYTES)
    counts = range(min(fitting, MOST_BLOCKS_PER_SM) if context.allows(Tactic.OCCUPANCY) else 1, 1, -1)
    return next((n for n in counts if can_start(kernel, n) and budget(kernel, n).consumer >= consumer_needs(kernel)), 1)


def can_afford_producer(kernel: Kernel) -> bool:
    return kernel.threads + WARPGROUP <= MOST_THREADS and can_start(kernel, 1)
