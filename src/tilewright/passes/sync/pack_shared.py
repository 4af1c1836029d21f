"""Places the shared buffers in one array. Those that are never live together may take the same bytes.

Gives the pool, which holds the tiles of run-time size, all the shared memory after the other buffers.

A launch asks for only as much of it as those tiles need.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from tilewright.analysis.liveness import Fate, fate
from tilewright.analysis.signals import is_opaque
from tilewright.analysis.thread_groups import overlap
from tilewright.analysis.uniformity import Uniformity
from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import at_most
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Const
from tilewright.ir.program import Kernel, TensorMap
from tilewright.ir.rings import Await, Ring
from tilewright.ir.statements import Block, For, Loop, Role, Stmt
from tilewright.ir.tiles import Copy, Gemm
from tilewright.ir.traverse import (
    buffers_in,
    children,
    contains,
    effects,
    find,
    has_collective,
    own_effects,
    replace_buffers,
    walk,
)
from tilewright.layout import SharedLayout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.escapes import Assert, Extern
from tilewright.nvidia.sync import ThreadExit
from tilewright.nvidia.tensor_core import Wgmma, WgmmaWait
from tilewright.nvidia.tma import TensorLoad
from tilewright.passes.context import VECTOR_BYTES, Context
from tilewright.passes.place.shared_layouts import addressed_by_hand
from tilewright.passes.place.tensor_maps import BOX_ALIGNMENT_BYTES
from tilewright.passes.schedule.register_budget import blocks_by_memory

WIDEST_SWIZZLE_PERIOD = 1024
WORTH_SHARING_BYTES = 16 * 1024
"""Below this, sharing would cost barriers and gain no occupancy."""
SMALL_BYTES = 1024


class SharedMemoryExceeded(ProgramError):
    """A plainer schedule may need less."""


def pack_shared(kernel: Kernel, context: Context) -> Kernel:
    rings = list(dict.fromkeys(stmt.ring for stmt in find(kernel.body, Await)))
    stages = {buffer: ring.stages for ring in rings for buffer in ring.buffers}
    lives = {buffer: life for buffer, life in _lifetimes(kernel, rings).items() if buffer is not kernel.pool}
    sizes = {buffer: buffer.size_bytes * stages.get(buffer, 1) for buffer in lives}
    may_share = context.options.implicit_barriers and not contains(kernel.body, ThreadExit)
    may_share = may_share and sum(sizes.values()) > WORTH_SHARING_BYTES
    described = _behind_descriptors(kernel)
    units = {buffer: _alignment(buffer, kernel, described) for buffer in lives}
    # Each ring has two barriers a stage, and a ticket takes a small ring of its own.
    reserved = 64 + sum(16 * ring.stages for ring in rings) if rings else 0

    def packed(apart: Collection[Buffer]) -> tuple[dict[Buffer, range], int]:
        placement: dict[Buffer, range] = {}
        for buffer in sorted(lives, key=lambda buffer: (-units[buffer], -sizes[buffer])):
            rivals = (b for b in placement if b in apart or buffer in apart or overlap(lives[b], lives[buffer]))
            placement[buffer] = _first_gap(map(placement.__getitem__, rivals), sizes[buffer], units[buffer])
        return placement, max((span.stop for span in placement.values()), default=0)

    placement, total = packed(() if may_share else lives)
    # Between MMAs, the barriers that a small buffer's sharing takes cost more than its bytes, unless a block is lost.
    in_loops = effects(*(loop for loop in find(kernel.body, For) if contains(loop.body, Gemm))).buffers
    small = {buffer for buffer in in_loops if 0 < sizes.get(buffer, 0) <= SMALL_BYTES}
    if may_share and small and kernel.pool is None:
        roomy, more = packed(small)
        if blocks_by_memory(more + reserved, context) == blocks_by_memory(total + reserved, context):
            placement, total = roomy, more
    if total + reserved > context.arch.shared_bytes_per_block:
        raise SharedMemoryExceeded(
            f"the kernel needs {total + reserved} bytes of shared memory, and a block on {context.arch} has "
            f"{context.arch.shared_bytes_per_block}:\n{_listing(sizes, stages)}",
            kernel.at,
            fix="use smaller tiles or fewer stages",
        )
    if kernel.pool is not None:  # `open_pool` gives it its place, once the rings' barriers have theirs
        placement[kernel.pool] = range(total + reserved, context.arch.shared_bytes_per_block)
    return replace(kernel, placement=placement, shared_bytes=total)


def _alignment(buffer: Buffer, kernel: Kernel, described: set[Buffer]) -> int:
    layout = kernel.layouts.get(buffer)
    if isinstance(layout, SharedLayout):
        return layout.alignment_bytes
    if buffer in described:
        return WIDEST_SWIZZLE_PERIOD
    return BOX_ALIGNMENT_BYTES if buffer.size_bytes >= BOX_ALIGNMENT_BYTES or not buffer.arrive_counts else 16


def _behind_descriptors(kernel: Kernel) -> set[Buffer]:
    """With descriptors of its own, a program may swizzle any tile whose address it takes, from the tile's start."""
    users = [stmt for stmt in walk(kernel.body) if isinstance(stmt, Extern | TensorLoad | Wgmma)]
    if all(isinstance(s, Extern) and not any(isinstance(x, TensorMap) for x in s.operands) for s in users):
        return set()
    return {buffer for buffer in addressed_by_hand(kernel) if not buffer.arrive_counts}


def _first_gap(taken: Iterable[range], size: int, unit: int) -> range:
    start = 0
    for span in sorted(taken, key=lambda span: span.start):
        if start + size > span.start:
            start = max(start, -(-span.stop // unit) * unit)
    return range(start, start + size)


def _listing(sizes: dict[Buffer, int], stages: dict[Buffer, int]) -> str:
    lines = []
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        count = stages.get(buffer, buffer.static_shape[0] if buffer.stacked else 1)
        shape = "x".join(map(str, buffer.static_shape[buffer.stacked :]))
        lines.append(
            f"  {sizes[buffer]:>7} bytes  {buffer.name}: {shape} {buffer.dtype}{f', {count} stages' * (count > 1)}"
        )
    return "\n".join(lines)


def _shared(buffers: Iterable[Buffer]) -> list[Buffer]:
    return sorted({buffer.root for buffer in buffers if buffer.scope is Scope.SHARED}, key=lambda buffer: buffer.serial)


def _lifetimes(kernel: Kernel, rings: list[Ring]) -> dict[Buffer, range]:
    """In positions of the statements, counted in program order."""
    spans: dict[Buffer, list[int]] = {}
    loops: list[tuple[Stmt, int, int]] = []
    uniformity = Uniformity(kernel)
    clock = 0

    def visit(block: Block) -> None:
        nonlocal clock
        for stmt in block:
            start = clock = clock + 1
            own = own_effects(stmt).buffers
            retired = [region.buffer for region in stmt.retires] if isinstance(stmt, WgmmaWait) else []
            signalled = [stmt.barrier.buffer] if isinstance(stmt, Copy) and stmt.barrier else []
            # Threads that have parted may be anywhere in the statement, and no barrier can keep them apart.
            at_once = stmt.collective or (uniformity.diverges(stmt) and not has_collective((stmt,)))
            if stmt.blocks and not at_once:
                visit(children(stmt))
            for buffer in _shared((*retired, *signalled, *(effects(stmt).buffers if at_once else own))):
                spans.setdefault(buffer, [start, start])[1] = max(clock, spans.get(buffer, [0, 0])[1])
            if isinstance(stmt, For | Loop):
                loops.append((stmt, start, clock))

    visit(kernel.body)
    in_rings = {buffer for ring in rings for buffer in ring.buffers}
    panels = {copy.scratch.root for copy in find(kernel.body, Copy) if copy.scratch}
    for loop, start, stop in loops:
        for buffer in _shared(effects(loop).buffers):
            first, last = spans[buffer]
            outlives_iteration = buffer in in_rings or buffer in panels or buffer.stacked
            if first < start or last > stop or outlives_iteration or fate(children(loop), buffer) is Fate.READ:
                spans[buffer] = [min(first, start), max(last, stop)]
    # A producer fills its rings from the start, and TMA reads panels until the end. What the program schedules by
    # hand may be in use at any time.
    by_hand = [
        stmt
        for stmt in walk(kernel.body)
        if ((isinstance(stmt, Role) or is_opaque(stmt)) and not isinstance(stmt, Atomic))
        or (isinstance(stmt, Copy) and stmt.mode != "sync")
    ]
    always = effects(*by_hand).buffers
    return {
        buffer: range(
            0 if buffer in in_rings or buffer in always or buffer.arrive_counts else first,
            clock + 1 if buffer in panels or buffer in always or buffer.arrive_counts else last + 1,
        )
        for buffer, (first, last) in spans.items()
    }


def open_pool(kernel: Kernel, context: Context) -> Kernel:
    if kernel.pool is None or kernel.pool_bytes is None:
        return kernel
    start, end = -(-kernel.shared_bytes // VECTOR_BYTES) * VECTOR_BYTES, context.arch.shared_bytes_per_block
    pool = replace(kernel.pool, shape=(Const(end - start),))
    views = (view for view in buffers_in(kernel.body) if view.root is kernel.pool)
    swaps = {view: pool.view(view.name, [pool.size_bytes * 8 // view.dtype.bits], view.dtype) for view in views}
    return replace(
        kernel,
        body=replace_buffers(kernel.body, swaps),
        placement={**kernel.placement, pool: range(start, end)},
        shared_bytes=end,
        pool=None,
        pool_bytes=kernel.pool_bytes + start,
    )


def require_room(kernel: Kernel) -> Block:
    if kernel.pool_bytes is None:
        return (kernel,)
    message = f"with its tiles of run-time size, the kernel needs over {kernel.shared_bytes} bytes of shared memory"
    return Assert(at_most(kernel.pool_bytes, kernel.shared_bytes), message, at=kernel.at), kernel
