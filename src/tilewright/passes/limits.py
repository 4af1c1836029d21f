"""Rejects grids that no GPU can launch."""

from __future__ import annotations

from tilewright.diagnostics import ProgramError
from tilewright.ir.program import Kernel

LARGEST_GRID = (2**31 - 1, 65535, 65535)


def check_limits(kernel: Kernel) -> Kernel:
    for axis, extent, largest in zip("xyz", kernel.grid, LARGEST_GRID):
        if extent.low > largest:
            message = f"a grid has at most {largest} blocks along {axis}, and this one has {extent.low}"
            raise ProgramError(message, kernel.at, fix="put the long dimension first, or give each block more work")
    return kernel
