"""The instructions by which each warp hands its rows of an MMA's result to TMA, one panel of columns at a time."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.ir.arithmetic import ZERO, equal, select
from tilewright.ir.buffers import Buffer
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, Var
from tilewright.ir.statements import Block, If, Stmt, Store
from tilewright.ir.tiles import Copy
from tilewright.layout import Layout
from tilewright.nvidia.base import WARP
from tilewright.nvidia.moves import StoreMatrix, VectorMove
from tilewright.nvidia.sync import WarpBarrier
from tilewright.nvidia.tma import BulkCommit, BulkWait, ProxyFence, TensorStore
from tilewright.nvidia.warp import Elect
from tilewright.passes.place import tensor_maps
from tilewright.passes.place.mma import Tiling
from tilewright.passes.rewriting import repeat, temporary


def panel_stores(copy: Copy, layout: Layout, thread: Expr, registers: Buffer) -> Block:
    """Each warp's instructions for such a copy, given the `registers` that hold its source."""
    assert copy.scratch is not None
    tiling, scratch, at = Tiling.known(layout), copy.scratch, copy.at
    _, kept, _, width = scratch.static_shape
    row_bytes = width * scratch.dtype.bytes
    descriptor = tensor_maps.tensor_map(copy.target.buffer, dict(zip(copy.target.axes, (16, width))), row_bytes)
    warp, lane = (thread - layout.first_thread) // WARP, thread % WARP

    def fill(number: Expr) -> Block:
        first, slot = number * (width // 2), number % kept

        def block_of_16(column: Expr) -> Block:
            row = scratch.address(warp, slot, lane % 16, column * 16 + lane // 16 * 8)
            return (StoreMatrix(row, registers.address(first + column * 8), 4, at=at),)

        def pair(n: Expr) -> Block:
            """Under the widest swizzle, neighbouring rows' pairs share banks, so odd rows start half a panel on."""

            shift = lane // 4 % 2 * 4 if row_bytes == 128 else ZERO
            chosen = temporary("pair", 2, scratch.dtype)

            def choose(half: Expr) -> Block:
                own, opposite = (registers.load(first + m % (width // 4) * 2 + half) for m in (n, n + 4))
                return (Store(chosen.load(half), select(equal(shift, 0), own, opposite), at=at),)

            column = (n + shift) // 2 * 8 % width + lane % 4 * 2
            place = scratch.address(warp, slot, lane // 4 + n % 2 * 8, column)
            return (*repeat("half", 2, choose), VectorMove(place, chosen.address(0), 8, at=at))

        if scratch.dtype.bits == 16:
            return repeat("column", width // 16, block_of_16)
        return repeat("pair", width // 4, pair)

    def send(number: Expr) -> Block:
        corner = layout.element(thread // WARP * WARP, number * (width // 2))
        where = tensor_maps.coordinates(copy.target.indices(corner))
        return (TensorStore(descriptor, where, scratch.address(warp, number % kept, 0, 0), copy.adds, at=at),)

    def batch(filling: Block, sending: Block, pending: int) -> Iterator[Stmt]:
        yield from (BulkWait(pending, at=at), WarpBarrier(at=at), *filling, ProxyFence(at=at), WarpBarrier(at=at))
        yield from by_one_lane(*sending, BulkCommit(at=at))

    count, earlier = tiling.slabs * tiling.span // width, [BulkWait(0, written=True, at=at)] * copy.in_order
    if copy.batch is not None:  # each fence and each commit holds the warp for over a hundred clocks
        return (*earlier, *batch(repeat("panel", count, fill), repeat("panel", count, send), copy.batch))
    return (*earlier, *repeat("panel", count, lambda number: batch(fill(number), send(number), kept - 1)))


def by_one_lane(*block: Stmt) -> Block:
    chosen = Var("elected", BOOL)
    return Elect(chosen, at=block[0].at), If(chosen, block, at=block[0].at)
