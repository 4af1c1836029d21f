"""Shares a long loop of MMAs out among the blocks of a cluster, where the grid would leave most of the GPU idle.

    for k in range(n): acc += ...       ->      for k in this block's part of range(n): acc += ...
    rest                                        ClusterSum(acc); if this is the cluster's first block: rest

The parts are added in a fixed order, so each run gives the same bits.

Legal when the loop hands nothing but sums on, and nothing up to its end writes a tensor.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.liveness import Fate, fate, is_live_after, may_jump
from tilewright.analysis.signals import blocks_are_independent, is_asynchronous, is_opaque
from tilewright.analysis.streams import streams
from tilewright.diagnostics import Position
from tilewright.ir.arithmetic import FALSE, equal, less, minimum, product
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.expr import Const, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import For, Let, Role, Stmt, Store
from tilewright.ir.tiles import ClusterSum, Gemm, Parallel, parallel
from tilewright.ir.traverse import branch, contains, effects, find, own_effects, substitute_in, walk
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.sync import LaunchWait
from tilewright.passes.context import Context, Obstacle, Tactic
from tilewright.passes.schedule.register_budget import TYPICAL_SM_COUNT

MOST_PARTS = 8
"""The largest cluster that every GPU with clusters can launch."""
GROUPS, GROUP_SIZE = 7, 16
"""A cluster lies within one group of multiprocessors. Only pairs can count on more than these."""

# What one block does in a nanosecond, and what the exchange takes besides.
LOADED_BYTES = 130
MULTIPLIED_BITS = 60_000
"""Products, each times the bits of an operand."""
EXCHANGED_BYTES = 55
EXCHANGE_NANOSECONDS = 2000
CLEARLY = 0.85

_BY_HAND = "use smaller tiles, or give the grid an axis for parts of the loop and join their results"
_NOT_A_SUM = Obstacle("they hand on more than sums of 32 bits", _BY_HAND)


def split_k(kernel: Kernel, context: Context) -> Kernel:
    # Other cards with clusters may have far fewer multiprocessors, and groups too small to launch the largest.
    if not ("wgmma" in context.arch.features and context.options.split_k and context.allows(Tactic.SPLIT_K)):
        return kernel
    loops = [stmt for stmt in kernel.body if isinstance(stmt, For) and contains(stmt.body, Gemm)]
    if not loops or 2 * product(kernel.grid).high > TYPICAL_SM_COUNT or not isinstance(loops[-1].extent, Const):
        return kernel
    loop = loops[-1]
    results = {gemm.c.buffer for gemm in find(loop.body, Gemm)}
    if kernel.cluster or (parts := _best_parts(kernel, loop, results)) == 1:
        return kernel
    sums = _sums(kernel, loop)
    if obstacle := _obstacle(kernel, loop) if sums else _NOT_A_SUM:
        context.missed("split_k", "a few blocks run all its iterations, and leave the GPU idle", obstacle, loop.at)
        return kernel
    context.used.add(Tactic.SPLIT_K)
    context.remark("split_k", f"{parts} blocks of a cluster share its iterations, as the grid is small", loop.at)
    return _split(kernel, loop, sums, parts)


def _obstacle(kernel: Kernel, loop: For) -> Obstacle | None:
    end = kernel.body.index(loop) + 1
    head, tail = kernel.body[:end], set(walk(kernel.body[end:]))
    steering = (s for s in walk(kernel.body) if isinstance(s, Role) or is_asynchronous(s) or is_opaque(s))
    is_plain = all(isinstance(stmt, Atomic if stmt in tail else LaunchWait) for stmt in steering)
    is_free = not (loop.wishes or loop.kind == "unrolled" or may_jump(loop.body))
    if not (is_plain and is_free and blocks_are_independent(kernel)) or kernel.pool:
        return Obstacle("the kernel steers its own threads or iterations", _BY_HAND)
    if any(buffer.scope is Scope.GLOBAL for buffer in effects(*head).writes):
        return Obstacle("a tensor is written before the loop ends", "write it after the loop")
    # A producer must be on its way out when the blocks meet.
    if not tail.isdisjoint(stream.load for stream in streams(kernel)):
        return Obstacle("shared tiles are loaded after the loop", "load them before it, or into fragments")
    return None


def _sums(kernel: Kernel, loop: For) -> dict[Buffer, Layout]:
    """What the loop hands on, to its next iteration or beyond. Empty unless that is all fragments that it adds to."""
    found = {}
    for buffer in sorted(effects(loop).writes, key=lambda buffer: buffer.serial):
        if fate(loop.body, buffer) is Fate.READ or is_live_after(kernel.body, loop, buffer):
            users = (stmt for stmt in walk(loop.body) if buffer in own_effects(stmt).buffers)
            layout = kernel.layouts.get(buffer)
            if not isinstance(layout, Layout) or layout.padded_shape != layout.shape or buffer.reduction:
                return {}
            if buffer.dtype not in (FLOAT32, INT32) or not all(_adds_to(stmt, buffer, loop) for stmt in users):
                return {}
            found[buffer] = layout
    return found


def _adds_to(stmt: Stmt, total: Buffer, loop: For) -> bool:
    match stmt:
        case Gemm():
            is_read = any(total in expr.buffers for r in (*stmt.inputs, stmt.c) for expr in r.origin)
            is_read = is_read or any(region.buffer is total for region in stmt.inputs)
            return stmt.c.buffer is total and stmt.clear in (FALSE, equal(loop.var, 0)) and not is_read
        case Store(target=target) if target.buffer is total:
            return not any(total in position.buffers for position in target.args) and _extends(stmt.value, target)
    return False


def _extends(value: Expr, target: Load) -> bool:
    if isinstance(value, Op) and value.name == "add":
        return any(_extends(a, target) and target.buffer not in b.buffers for a, b in (value.args, value.args[::-1]))
    return value is target


def _best_parts(kernel: Kernel, loop: For, results: set[Buffer]) -> int:
    tiles, steps = product(kernel.grid).high, loop.extent.high
    loaded = sum(stream.tile.size_bytes for stream in streams(kernel) if stream.load in walk(loop.body))
    multiplied = sum(product(gemm.mnk).high * gemm.b.buffer.dtype.bits for gemm in find(loop.body, Gemm))
    step = max(loaded / LOADED_BYTES, multiplied / MULTIPLIED_BITS)
    exchanged = sum(buffer.size_bytes for buffer in results) / EXCHANGED_BYTES

    def nanoseconds(parts: int) -> float:
        if parts == 1:
            return CLEARLY * steps * step
        return -(-steps // parts) * step + EXCHANGE_NANOSECONDS + (parts - 1) * exchanged

    fitting = (n for n in range(1, min(MOST_PARTS, steps) + 1) if n <= 2 or tiles <= GROUPS * (GROUP_SIZE // n))
    return min(fitting, key=nanoseconds, default=1)


def _cleared(total: Buffer, at: Position | None) -> Parallel:
    """The loop has the fragment's axes, those of extent 1 too, so that it can have its layout."""
    return parallel(total.shape, lambda *place: [Store(total.load(*place), Const(0, total.dtype), at=at)], at)


def _split(kernel: Kernel, loop: For, sums: dict[Buffer, Layout], parts: int) -> Kernel:
    place, at, steps = kernel.body.index(loop), loop.at, loop.extent.high
    (width, *other_extents), (x, *other_indices) = kernel.grid, kernel.block_indices
    block = Var.below(f"{x.name}_part", width * parts)
    rank = block % parts
    first = rank * (steps // parts) + minimum(rank, steps % parts)
    count = (rank + 1) * (steps // parts) + minimum(rank + 1, steps % parts) - first
    step = Var.below(f"{loop.var.name}_own", count)
    own = replace(loop, var=step, extent=count, body=(Let(loop.var, first + step, at=at), *loop.body))
    clears = (replace(_cleared(total, at), layout=layout) for total, layout in sums.items())
    words = sum(-(-layout.register_count * len(layout.group) // 4) * 4 for layout in sums.values())
    scratch = Buffer.of(f"{next(iter(sums)).name}_parts", (words,), FLOAT32, Scope.SHARED, at)
    body = (
        *kernel.body[:place],
        *branch(less(0, rank), clears),
        own,
        ClusterSum(tuple(sums), scratch, at=at),
        *branch(equal(rank, 0), kernel.body[place + 1 :]),
    )
    return replace(
        kernel,
        grid=(width * parts, *other_extents),
        block_indices=(block, *other_indices),
        cluster=(parts, *(1 for _ in other_extents)),
        body=substitute_in(body, {x: block // parts}),
    )
