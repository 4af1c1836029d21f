"""Gives a kernel more threads when its fragments would not fit their registers, or its grid would leave the GPU idle.

Legal when nothing in the kernel can tell how many threads there are.

Fragments and local arrays that would still take the CUDA compiler hours, or crash it, are refused.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tilewright.analysis.liveness import is_live_after
from tilewright.analysis.signals import is_opaque
from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import product
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Role, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel, Scan
from tilewright.ir.traverse import buffers_in, children, contains, effects, find, walk
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARPGROUP
from tilewright.passes.context import Context, Tactic
from tilewright.passes.schedule.register_budget import MOST_THREADS, TYPICAL_SM_COUNT

ROOM_BYTES = 224 * 4
"""What a thread's registers can hold, beside its addresses and counters."""
MOST_THREADS_GIVEN = 2 * WARPGROUP
"""Beyond this, each thread would only have fewer registers."""


BUSY_THREADS = 512 * TYPICAL_SM_COUNT
"""With fewer, latency and not bandwidth bounds a kernel."""
LEAST_SHARE = 8
"""Iterations of its largest loop that a thread should keep."""
LEAST_HELD = 4
"""Elements of its largest fragment that a thread should keep, to move them as a vector."""


def fit_thread_count(kernel: Kernel, context: Context) -> Kernel:
    for_registers = _threads_for_registers(kernel, context)
    threads = max(for_registers, _threads_for_latency(kernel))
    if threads == kernel.threads or kernel.cooperative:
        return kernel
    why = "the fragments fit in registers" if threads == for_registers else "a small grid has more loads in flight"
    if not _ignores_threads(kernel):
        message = f"stay at {kernel.threads}, as the program may depend on their number; with {threads}, {why}"
        context.remark("more_threads", message, kernel.at, fix=f"write the kernel for threads={threads}")
        return kernel
    context.remark("more_threads", f"are raised to {threads}, so that {why}", kernel.at)
    return replace(kernel, threads=threads, thread=Var.below(kernel.thread.name, threads))


def _threads_for_latency(kernel: Kernel) -> int:
    if contains(kernel.body, Gemm, Scan):
        return kernel.threads
    shapes = [loop.extents for loop in find(kernel.body, Parallel)] + [c.source.shape for c in find(kernel.body, Copy)]
    largest, threads = max((product(shape).low for shape in shapes), default=0), kernel.threads
    most = min(MOST_THREADS, largest // LEAST_SHARE, BUSY_THREADS // max(product(kernel.grid).high, 1))
    if held := [prod(b.static_shape) for b in buffers_in(kernel.body) if b.scope is Scope.FRAGMENT and not b.base]:
        most = min(most, max(held) // LEAST_HELD)
    while 2 * threads <= most:
        threads *= 2
    return threads


def _threads_for_registers(kernel: Kernel, context: Context) -> int:
    fragments = [buffer for buffer in buffers_in(kernel.body) if buffer.scope is Scope.FRAGMENT and not buffer.base]
    loops = [loop for loop in find(kernel.body, For) if contains(loop.body, Gemm)]
    together = ([buffer for buffer in fragments if buffer in effects(loop).buffers] for loop in loops)
    needed = max((sum(b.size_bytes for b in group) for group in (*together, *zip(fragments))), default=0)
    threads = kernel.threads
    # With `mma.sync`, each warp loads all of the right operand, so fewer warps are worth a tight fit.
    if needed > threads * ROOM_BYTES and loops and not context.has("wgmma") and context.allows(Tactic.TIGHT_FIT):
        places = [stmt for loop in loops for stmt in walk(loop.body) if stmt.collective]
        live = (sum(b.size_bytes for b in fragments if is_live_after(kernel.body, stmt, b)) for stmt in places)
        if max(*live, *(buffer.size_bytes for buffer in fragments)) <= threads * ROOM_BYTES:
            context.used.add(Tactic.TIGHT_FIT)
            return threads
    while needed > threads * ROOM_BYTES and 2 * threads <= MOST_THREADS_GIVEN:
        # Each warp must keep whole rows of every MMA, or its results would have to change hands.
        if any(gemm.mnk[0] % threads for gemm in find(kernel.body, Gemm)):
            break
        threads *= 2
    return threads


def _ignores_threads(kernel: Kernel) -> bool:
    placed = any(isinstance(layout, Layout) for layout in kernel.layouts.values())
    if placed or kernel.thread in effects(*kernel.body).uses or contains(kernel.body, Role):
        return False
    if any(is_opaque(stmt) and not isinstance(stmt, Atomic) for stmt in walk(kernel.body)):
        return False
    loops = find(kernel.body, Parallel)
    # A variable that a parallel loop updates holds the share of the thread that it belongs to.
    shares = any(b.scope is Scope.LOCAL for b in effects(*loops).writes)
    return not shares and all(loop.layout is None for loop in loops) and not _acts_per_thread(kernel.body, kernel)


def _acts_per_thread(block: Block, kernel: Kernel) -> bool:
    def may_race(store: Store) -> bool:
        target = store.target.buffer.root
        is_read = target.scope is Scope.GLOBAL and target in effects(kernel).reads
        return target.scope is not Scope.LOCAL and (is_read or bool(store.value.buffers))

    return any(
        isinstance(stmt, Atomic)
        or (isinstance(stmt, Store) and may_race(stmt))
        or (not stmt.collective and _acts_per_thread(children(stmt), kernel))
        for stmt in block
    )


MOST_HELD = 4096
"""Elements of one fragment in one thread, which is many times what its registers hold."""
MOST_LOCAL_BYTES = 512 * 1024
"""CUDA's limit for a thread."""


def check_holdings(kernel: Kernel, context: Context) -> Kernel:
    """A fragment that has no layout yet is taken to be spread evenly."""
    held: dict[Buffer, int] = {}
    for buffer in (b for b in buffers_in(kernel.body) if b.scope in (Scope.FRAGMENT, Scope.LOCAL)):
        root, layout = buffer.root, kernel.layouts.get(buffer.root)
        if root.scope is Scope.LOCAL:
            held[root] = root.size_bytes
        else:
            even = -(-prod(root.static_shape) // kernel.threads)
            count = layout.register_count if isinstance(layout, Layout) else even
            if count > MOST_HELD:
                raise ProgramError(
                    f"each thread would hold {count:,} elements of {root.name}, and the limit is {MOST_HELD:,}",
                    root.at or kernel.at,
                    fix="loop over smaller tiles: a thread's registers hold about 200 elements of 32 bits",
                )
    if (total := sum(held.values())) > MOST_LOCAL_BYTES:
        largest = max(held, key=held.__getitem__)
        raise ProgramError(
            f"each thread would hold {total:,} bytes, {held[largest]:,} of them in {largest.name}, and CUDA allows "
            f"{MOST_LOCAL_BYTES:,}",
            largest.at or kernel.at,
            fix="make it smaller, or use T.alloc_global",
        )
    return kernel
