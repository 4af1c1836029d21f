"""Takes over the waiting for MMAs that a program starts and awaits by itself in a pipelined loop.

    wgmma_gemm(a, b, c); ...; wait_wgmma(0)      ->      gemm(a, b, c); ...

Each is later awaited just before what needs it, so it overlaps no less, and its operands' loads can run ahead. Legal
where nothing else is scheduled by hand, since inline CUDA or a signal to another role may count on those waits.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.signals import is_asynchronous, is_opaque, signals
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Role, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import find, transform, walk
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.escapes import Assert, Print
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.passes.context import Context


def take_over_mma_waits(kernel: Kernel, context: Context) -> Kernel:
    started = [gemm for loop in find(kernel.body, For) if loop.stages for gemm in find(loop.body, Gemm)]
    if not any(gemm.asynchronous for gemm in started) or not context.options.implicit_barriers:
        return kernel
    if not all(map(_leaves_waits_free, walk(kernel.body))):
        return kernel

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Gemm):
            return (replace(stmt, asynchronous=False),)
        return () if isinstance(stmt, WgmmaWait) else None

    return replace(kernel, body=transform(kernel.body, rule))


def _leaves_waits_free(stmt: Stmt) -> bool:
    if isinstance(stmt, Gemm | WgmmaWait | Atomic | Barrier | Assert | Print):
        return not signals(stmt)
    return not (isinstance(stmt, Role) or is_opaque(stmt) or is_asynchronous(stmt))
