"""Gives each shared tile that no MMA has fixed the swizzle under which its accesses take the fewest passes."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.costs import Costs, Traffic, open_swizzles, repetitions, traffic
from tilewright.analysis.thread_groups import statements
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Stmt
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import buffers_in, contains, effects, expressions, find, own_effects, walk
from tilewright.layout import SharedLayout
from tilewright.layout.shared import LINE_BYTES
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import LoadMatrix
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.nvidia.tma import TensorLoad
from tilewright.passes.context import Context
from tilewright.passes.lower.matrix_moves import matrix_move
from tilewright.passes.place.coalescing import spread_cheaply
from tilewright.passes.place.tensor_maps import LARGEST_BOX_SIDE

MOST_ROUNDS = 64
"""What a loop of unknown length counts as."""


def addressed_by_hand(kernel: Kernel) -> set[Buffer]:
    """Buffers whose addresses reach the user's CUDA or descriptors. Unless the program says so, they are row-major."""
    operands = (x for stmt in walk(kernel.body) if isinstance(stmt, Extern | TensorLoad) for x in expressions(stmt))
    described = (x for mma in find(kernel.body, Wgmma) for x in (mma.a, mma.b) if x.buffer.scope is Scope.SHARED)
    return {operand.buffer.root for operand in (*operands, *described) if isinstance(operand, Address)}


def choose_shared_layouts(kernel: Kernel, context: Context) -> Kernel:
    layouts, buffers = dict(kernel.layouts), buffers_in(kernel.body)
    fixed = addressed_by_hand(kernel) | {buffer.root for buffer in buffers if buffer.base}
    tiles = [b for b in buffers if b.scope is Scope.SHARED and b not in layouts and b.root not in fixed]
    swizzles = {tile: options for tile in tiles if len(options := open_swizzles(tile)) > 1}
    if not swizzles:
        return kernel
    users = _Users(kernel, context)
    for tile, options in swizzles.items():
        known_to_tma = [option for option in options if not (option and option.lines_per_key)]
        if users.wants_panels(tile):
            chosen = known_to_tma[-1]
        else:
            chosen = _cheapest(tile, known_to_tma if tile in users.uncounted else options, users)
        layouts |= {tile: chosen} if chosen else {}
    return replace(kernel, layouts=layouts)


def _cheapest(tile: Buffer, options: list[SharedLayout | None], users: _Users) -> SharedLayout | None:
    parts = users.traffic(tile, Parallel)
    # Copies move whole rows, which only panels narrower than a line can make conflict.
    for swizzle in options:
        spares_rows = swizzle is None or swizzle.swizzle_bytes in (swizzle.row_bytes, LINE_BYTES)
        if (
            spares_rows
            and not (swizzle and swizzle.lines_per_key)
            and not any(p.is_wasteful(swizzle) for p, _ in parts)
        ):
            return swizzle
    parts += users.traffic(tile, Copy)
    return min(options, key=lambda swizzle: sum(part.cost(swizzle) * times for part, times in parts))


class _Users:
    """The statements that reach shared tiles."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._context, self._costs = context, Costs(kernel.layouts, settled=False)
        self._groups = {stmt: group for stmt, group in statements(kernel) if isinstance(stmt, Parallel | Copy)}
        self._repeats, self._traffic = repetitions(kernel.body), dict[Stmt, list[Traffic]]()
        self._body, copies = kernel.body, find(kernel.body, Copy)
        self._loaded = effects(*copies).writes if context.has("tma") else frozenset()
        with_producer = context.has("tma") and contains(kernel.body, Gemm)
        by_tma = effects(*(copy for copy in copies if with_producer or copy.mode == "tma")).buffers
        self.uncounted = by_tma.union(*(own_effects(stmt).buffers for stmt in self._repeats if not stmt.collective))
        """Tiles that TMA may move, or that threads reach by indices of their own."""

    def wants_panels(self, tile: Buffer) -> bool:
        """TMA would need a box for each part of each long row, but takes a panel whole. `ldmatrix` reads columns."""
        is_wide = tile.static_shape[-1] > LARGEST_BOX_SIDE and tile in self._loaded
        return is_wide or any(load.source.buffer is tile for load in find(self._body, LoadMatrix))

    def traffic(self, tile: Buffer, kind: type[Stmt]) -> list[tuple[Traffic, int]]:
        """Each access, with how often it is made."""
        users = [stmt for stmt in self._groups if isinstance(stmt, kind) and tile in effects(stmt).buffers]
        for stmt in (stmt for stmt in users if stmt not in self._traffic):
            self._traffic[stmt] = self._counted(stmt)
        return [(part, self._repeats[stmt]) for stmt in users for part in self._traffic[stmt] if part.buffer is tile]

    def _counted(self, stmt: Parallel | Copy) -> list[Traffic]:
        if isinstance(stmt, Copy) and stmt.mode == "tma":
            return []
        loop = stmt.as_loop() if isinstance(stmt, Copy) else stmt
        loop = loop if loop.layout else spread_cheaply(loop, self._groups[stmt], self._context, self._costs)
        assert loop.layout is not None
        if move := matrix_move(loop, self._context):
            return move.traffic()
        rounds = min(-(-loop.extents[0].high // loop.layout.shape[0]), MOST_ROUNDS) if loop.extents else 1
        return [replace(part, count=part.count * rounds) for part in traffic(loop, loop.layout, Scope.SHARED)]
