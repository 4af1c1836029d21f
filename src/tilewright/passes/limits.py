"""Rejects launches that no GPU can make."""

from __future__ import annotations

from tilewright.diagnostics import ProgramError
from tilewright.ir.program import Kernel
from tilewright.passes.register_budget import MOST_THREADS

LARGEST_GRID = (2**31 - 1, 65535, 65535)


def check_limits(kernel: Kernel) -> Kernel:
    if not 0 < kernel.threads <= MOST_THREADS:
        message = f"a block has from 1 to {MOST_THREADS} threads, and this kernel asks for {kernel.threads}"
        raise ProgramError(message, kernel.at, fix="lower `threads`: tile operations work with any number")
    for axis, extent, largest in zip("xyz", kernel.grid, LARGEST_GRID):
        if extent.low > largest:
            message = f"a grid has at most {largest} blocks along {axis}, and this one has {extent.low}"
            raise ProgramError(message, kernel.at, fix="put the long dimension first, or give each block more work")
    return kernel
