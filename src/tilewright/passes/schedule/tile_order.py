"""Chooses the order in which a grid's blocks run, and lets a warp-specialised kernel's blocks take several tiles each.

Where the streamed tiles are shared both along rows and along columns of the grid, blocks go in bands, so that those
running together find their operands in L2. Where trip counts grow along an axis, the longest go first, within groups
whose operands fit L2. A persistent block's rings keep turning, so the next tile loads while this one is stored.

Legal when blocks are independent.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import log2, sqrt

from tilewright.analysis.signals import blocks_are_independent
from tilewright.ir.arithmetic import maximum, minimum, product, substitute
from tilewright.ir.buffers import Scope, unflatten
from tilewright.ir.expr import Const, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.schedule import Schedule, TileOrder
from tilewright.ir.statements import For, If, Let, Stmt, Store
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import contains, effects, expressions, find, walk
from tilewright.passes.context import Context, Obstacle, Tactic

TYPICAL_WAVE = 128
L2_SHARE_BYTES = 16 * 2**20
TYPICAL_SIZE = 4096

Loops = dict[For, list[Stmt]]
"""Pipelined loops, each with the loads in it that run ahead."""


def order_tiles(kernel: Kernel, schedule: Schedule, context: Context) -> Schedule:
    pipelined = (loop for loop in find(kernel.body, For) if loop.stages)
    loops = {loop: loads for loop in pipelined if (loads := [s for s in walk(loop.body) if s in schedule.by_statement])}
    total = product(maximum(extent, 0) for extent in kernel.grid)
    if not (loops or kernel.band) or total.high <= 1 or total.low >= 2**31:
        return schedule
    axes = [axis for axis, extent in enumerate(kernel.grid) if extent.high > 1]
    has_producer = any(entry.role == "producer" for entry in schedule.entries)
    if obstacle := block_obstacle(kernel):
        if total.high > TYPICAL_WAVE and len(axes) > 1 and (kernel.band or contains(loops, Gemm)):
            context.missed("tile_order", "blocks run in the grid's order", obstacle, kernel.at)
        if total.high > TYPICAL_WAVE and has_producer:
            context.missed("persistence", "blocks are not persistent", obstacle, kernel.at)
        return schedule
    uneven = {loop: loads for loop, loads in loops.items() if _block_axes(kernel, _controls(loop, loads))}
    tile = Var.below("tile", minimum(total, 2**31 - 1))
    if positions := _longest_first(kernel, uneven, axes, tile, context):
        schedule = replace(schedule, tile_order=TileOrder("longest first", tile, positions))
    elif positions := _in_bands(kernel, loops, axes, tile, context):
        schedule = replace(schedule, tile_order=TileOrder("bands", tile, positions))
    if not has_producer or not context.allows(Tactic.PERSISTENCE):
        return schedule
    context.used.add(Tactic.PERSISTENCE)
    # With arithmetic between MMAs, or gathered rows, multiprocessors keep different paces even on equal tiles.
    drifts = any(len(find(loop.body, Gemm)) > 1 for loop in loops) or any(
        e.engine == "cp.async" for e in schedule.loads
    )
    guards = [stmt.condition for stmt in find(kernel.body, If) if any(inner in loops for inner in walk((stmt,)))]
    draws = drifts or bool(uneven or _block_axes(kernel, guards))
    how = "draw their tiles from a counter" if draws else "take several tiles each"
    context.remark("persistence", f"blocks are persistent, and {how}", kernel.at)
    order = schedule.tile_order or TileOrder("rows", tile, _unflatten(kernel, axes, tile))
    return replace(schedule, tile_order=order, persistence="dynamic" if draws else "static")


def block_obstacle(kernel: Kernel) -> Obstacle | None:
    """Why the blocks are not independent."""
    if kernel.cluster:
        return Obstacle("the blocks are launched in clusters", "leave cluster_dims out, unless they work together")
    if blocks_are_independent(kernel):
        return None
    return Obstacle(
        "a block may signal to another or wait for one, by an atomic, a loop or an external call",
        "use only relaxed atomics whose result is not read, and move the rest to a kernel of its own",
    )


def _controls(loop: For, loads: list[Stmt]) -> list[Expr]:
    """What decides how much a pipelined loop loads."""
    return [loop.extent, *(s.condition for s in find(loop.body, If) if any(inner in loads for inner in walk((s,))))]


def _block_axes(kernel: Kernel, exprs: Sequence[Expr]) -> set[int]:
    """The grid's axes that the expressions depend on, through any names and variables."""
    symbols = {symbol for expr in exprs for symbol in (*expr.variables, *expr.buffers)}
    for stmt in reversed(list(walk(kernel.body))):
        if isinstance(stmt, Let | Store) and (stmt.var if isinstance(stmt, Let) else stmt.target.buffer) in symbols:
            symbols.update(stmt.value.variables, (b for b in stmt.value.buffers if b.scope is Scope.LOCAL))
    return {axis for axis, var in enumerate(kernel.block_indices) if var in symbols}


def _unflatten(kernel: Kernel, axes: Sequence[int], number: Expr) -> dict[int, Expr]:
    """The first axis runs fastest, as in a grid."""
    extents = [maximum(kernel.grid[axis], 1) for axis in reversed(axes)]
    return dict(zip(reversed(axes), unflatten(number, extents)))


def _banded(number: Expr, width: Expr, height: Expr, band: Expr | int) -> tuple[Expr, Expr]:
    """The (x, y) of a tile, going down `band` rows at a time and then across."""
    width = maximum(width, 1)
    top, within = number // (width * band) * band, number % (width * band)
    rows = band if (height % band).high == 0 else maximum(minimum(height - top, band), 1)
    return within // rows, top + within % rows


def _typical(expr: Expr, values: dict[Var, int]) -> int | None:
    """Unknowns are of a typical size. A length may be the difference of two, so each is also tried alone."""

    def given(large: Collection[Var]) -> Expr:
        sizes = {var: max(min(var.high, TYPICAL_SIZE * (var in large)), var.low) for var in expr.variables} | values
        return substitute(expr, {var: Const(sizes[var], var.dtype) for var in expr.variables})

    if (usual := given(expr.variables)).low != usual.high:
        return None
    return usual.low if usual.low > 0 else max((given([var]).low for var in expr.variables), default=usual.low)


def _bytes_of(*loads: Stmt) -> int:
    return sum(buffer.size_bytes for load in loads for buffer in effects(load).writes)


def _longest_first(
    kernel: Kernel, loops: Loops, axes: list[int], tile: Var, context: Context
) -> dict[int, Expr] | None:
    for loop, axis in ((loop, axis) for loop in loops for axis in axes):
        var, at_origin = kernel.block_indices[axis], dict.fromkeys(kernel.block_indices, 0)
        last = (_typical(kernel.grid[axis], {}) or 1) - 1
        near, far = (_typical(loop.extent, at_origin | {var: value}) for value in (0, last))
        if near is None or far is None or near == far:
            continue
        others = [other for other in axes if other != axis]
        group = 2 ** int(log2(max(L2_SHARE_BYTES // max(_bytes_of(*loops[loop]) * max(near, far), 1), 1)))
        x, y = _banded(tile, kernel.grid[axis], product(kernel.grid[other] for other in others), group)
        context.remark("tile_order", "the tiles with the most iterations go first", kernel.at)
        return {axis: kernel.grid[axis] - 1 - x if far > near else x} | _unflatten(kernel, others, y)
    return None


def _in_bands(kernel: Kernel, loops: Loops, axes: list[int], tile: Var, context: Context) -> dict[int, Expr] | None:
    if len(axes) < 2:
        return None
    # For each axis: the bytes that an iteration loads anew when that index changes, while another stays the same.
    fresh = dict.fromkeys(axes[:2], 0)
    for load in (stmt for loads in loops.values() for stmt in loads):
        exprs = [expr for stmt in walk((load,)) for expr in expressions(stmt)]
        if len(used := _block_axes(kernel, exprs) & fresh.keys()) == 1:
            fresh[used.pop()] += _bytes_of(load)
    across, down = axes[:2]
    if all(fresh.values()):
        band = 2 ** round(log2(sqrt(TYPICAL_WAVE * fresh[across] / fresh[down])) - 0.01)
    elif kernel.band:
        band = kernel.band[1]
        across, down = (across, down) if kernel.band[0] == "row" else (down, across)
    else:
        return None
    band = max(min(band, kernel.grid[down].high), 1)
    context.remark("tile_order", f"blocks go in bands of {band}, to share operands in L2", kernel.at)
    plane = maximum(kernel.grid[across] * kernel.grid[down], 1)
    x, y = _banded(tile % plane if axes[2:] else tile, kernel.grid[across], kernel.grid[down], band)
    return {across: x, down: y} | _unflatten(kernel, axes[2:], tile // plane)
