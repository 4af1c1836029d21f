"""How many blocks fit on a multiprocessor, by the allocation rules of CUDA's occupancy calculator."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.cuda.architecture import Architecture
from tilewright.cuda.binary import Resources
from tilewright.nvidia.base import REGISTERS_PER_SM, WARP
from tilewright.passes.schedule.register_budget import DRIVER_SHARED_BYTES

SCHEDULERS = 4
REGISTER_UNIT = 8
SHARED_UNIT_BYTES = 128


class Occupancy(NamedTuple):
    blocks: int
    share: float
    """Of the threads that a multiprocessor can hold."""
    limit: str


def occupancy(arch: Architecture, threads: int, shared_bytes: int, used: Resources | None) -> Occupancy:
    block_threads = _rounded_up(threads, WARP)
    reserved = DRIVER_SHARED_BYTES if arch.capability >= (8, 0) else 0
    limits = {
        "threads": arch.max_threads_per_sm // block_threads,
        "the number of blocks": arch.max_blocks_per_sm,
        "shared memory": arch.shared_bytes_per_sm // _rounded_up(max(shared_bytes + reserved, 1), SHARED_UNIT_BYTES),
    }
    if used:
        warps = REGISTERS_PER_SM // SCHEDULERS // (_rounded_up(used.registers, REGISTER_UNIT) * WARP) * SCHEDULERS
        limits["registers"] = warps * WARP // block_threads
    blocks = min(limits.values())
    tightest = " and ".join(name for name, count in limits.items() if count == blocks)
    return Occupancy(blocks, blocks * block_threads / arch.max_threads_per_sm, tightest)


def _rounded_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
