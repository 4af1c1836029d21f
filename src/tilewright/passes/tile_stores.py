"""Sends a product's result to global memory through TMA, in panels, each warp by itself.

    for i, j in Parallel(m, n): C[y + i, x + j] = f(acc[i, j])      ->      ... out[i, j] = f(acc[i, j])
                                                                            copy(out, C[y, x]) through scratch

A tile that the program itself stages in shared memory is treated alike, which frees that memory for more stages. So
are atomic sums. The stores finish later, so this is legal only if nothing else in the kernel touches the tensor or
watches for the stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from tilewright.ir.expr import Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Continue, For, If, Loop, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import contains, effects, map_blocks, substitute_in, walk
from tilewright.isa.atomics import Atomic
from tilewright.isa.base import WARP
from tilewright.isa.moves import StoreMatrix, VectorMove
from tilewright.isa.sync import ThreadExit, WarpBarrier
from tilewright.isa.tma import BulkCommit, BulkWait, ProxyFence, TensorStore
from tilewright.isa.warp import Elect
from tilewright.layout import Layout, SharedLayout
from tilewright.passes import tensor_maps
from tilewright.passes.context import KNOBS, Context, Tactic
from tilewright.passes.independence import blocks_are_independent
from tilewright.passes.liveness import box, is_live_after
from tilewright.passes.products import Tiling
from tilewright.passes.rewriting import repeat, rewrite_blocks

ROOMY_BYTES = 32 * 1024
"""A tile up to this size is staged whole. A larger one takes turns in two panels for each warp."""


def store_through_tma(kernel: Kernel, context: Context) -> Kernel:
    wanted = context.has("tma") and context.allows(Tactic.TMA_STORE) and contains(kernel.body, Gemm)
    if not wanted or not blocks_are_independent(kernel) or contains(kernel.body, ThreadExit):
        return kernel
    layouts = dict(kernel.layouts)

    def visit(block: Block) -> Iterator[Stmt]:
        skip = None
        for loop, following in zip(block, (*block[1:], None)):
            if loop is skip:
                continue
            if not isinstance(loop, Parallel) or not _holds_accumulator_rows(loop):
                yield loop
                continue
            direct = _forwarded(loop, following, kernel)
            stores = [store for store in (direct or loop).body if _can_leave(store, direct or loop, kernel, context)]
            if not stores:
                yield loop
                continue
            skip = following if direct else None
            yield from _divert(direct or loop, stores, layouts)
            context.used.add(Tactic.TMA_STORE)
            context.remark("store", "leaves through TMA, in panels", (following if direct and following else loop).at)

    return replace(kernel, body=rewrite_blocks(kernel.body, visit), layouts=layouts)


def _holds_accumulator_rows(loop: Parallel) -> bool:
    layout = loop.layout
    if layout is None or len(layout.shape) != 2 or layout.padded_shape != layout.shape or contains(loop.body, Continue):
        return False
    tiling = Tiling.of(layout)
    return tiling is not None and tiling.span % 16 == 0


def _forwarded(loop: Parallel, copy: Stmt | None, kernel: Kernel) -> Parallel | None:
    """The loop storing straight to the tensor, if all it does with a shared tile is to fill it for `copy`."""
    if not isinstance(copy, Parallel) or len(copy.body) != 1 or not isinstance(move := copy.body[0], Store | Atomic):
        return None
    target, source = move.target, move.value
    if not isinstance(source, Load) or (tile := source.buffer).scope is not Scope.SHARED:
        return None
    fills = [s for s in walk(loop.body) if isinstance(s, Store) and s.target.buffer.root is tile.root]
    if (
        len(fills) != 1
        or fills[0] not in loop.body
        or fills[0].target.buffer is not tile
        or tile.root in effects(loop).reads
    ):
        return None
    swept = box(source, copy)
    if swept is None or swept != box(fills[0].target, loop) or target.buffer.scope is not Scope.GLOBAL:
        return None
    if not target.buffers.isdisjoint(effects(loop).buffers) or is_live_after(kernel.body, copy, tile.root):
        return None
    (store,) = substitute_in(copy.body, dict(zip(copy.vars, loop.vars)))
    assert isinstance(store, Store | Atomic)
    return replace(loop, body=tuple(replace(store, value=s.value) if s is fills[0] else s for s in loop.body))


def _can_leave(store: Stmt, loop: Parallel, kernel: Kernel, context: Context) -> bool:
    if not isinstance(store, Store | Atomic) or store.target.buffer.scope is not Scope.GLOBAL:
        return False
    if not (store.target.dtype.bits in (16, 32) if isinstance(store, Store) else _is_plain_sum(store)):
        return False
    if store.target.dtype.bits == 32 and not KNOBS.get("wide", 1):
        return False
    tensor, swept = store.target.buffer.root, box(store.target, loop)
    if swept is None or swept[1] != (0, 1):
        return False
    region = swept[0]
    reason = tensor_maps.obstacle(region, context, stores=True)
    users = [s for s in walk(kernel.body) if tensor in effects(map_blocks(s, lambda _: ())).buffers]
    if isinstance(store, Atomic):
        alone = all(_is_plain_sum(user) and tensor not in user.value.buffers for user in users)
    else:
        alone = len(users) == 1 and tensor not in effects(*users).reads and _moves_on_each_trip(region, kernel)
    if not alone:
        reason = f"something else may touch this part of {tensor.name} while the store is under way"
    if reason:
        context.remark("store", f"does not use TMA: {reason}", store.at, missed=True)
    return reason is None


def _is_plain_sum(stmt: Stmt) -> TypeGuard[Atomic]:
    unordered = isinstance(stmt, Atomic) and (stmt.operator, stmt.order, stmt.result) == ("add", "relaxed", None)
    return unordered and next(iter(effects(stmt).writes)).dtype in (FLOAT16, BFLOAT16, FLOAT32)


def _moves_on_each_trip(region: Region, kernel: Kernel) -> bool:
    """Whether each loop around the tensor's one store moves the tile clear of where it was."""
    loops = [s for s in walk(kernel.body) if isinstance(s, For | Loop) and region.buffer.root in effects(s).writes]
    if not loops:
        return True
    if len(loops) > 1 or not isinstance(loop := loops[0], For):
        return False
    for start, extent in zip(region.origin, region.extents):
        step = split(start)[0].get(loop.var, 0)
        rest = start - loop.var * step
        if abs(step) >= extent.high and rest.variables <= effects(loop).uses and not rest.buffers:
            return True
    return False


def _divert(loop: Parallel, stores: list[Stmt], layouts: dict[Buffer, Layout | SharedLayout]) -> Block:
    assert loop.layout is not None
    tiling, body, copies = Tiling.known(loop.layout), list(loop.body), []
    for store in stores:
        assert isinstance(store, Store | Atomic)
        swept = box(store.target, loop)
        assert swept is not None
        name, dtype = store.target.buffer.name, store.target.dtype
        result = Buffer.of(f"{name}_out", loop.layout.shape, dtype, Scope.FRAGMENT, store.at)
        width = next(columns for columns in (64, 32, 16) if tiling.span % columns == 0 and columns * dtype.bytes <= 128)
        panels = tiling.slabs * tiling.span // width
        kept = panels if result.size_bytes <= ROOMY_BYTES else 2 - panels % 2
        shape = len(tiling.team) // WARP, kept, 16, width
        scratch = Buffer.of(f"{name}_panels", shape, dtype, Scope.SHARED, store.at)
        layouts[result], layouts[scratch] = loop.layout, SharedLayout(16, *[width * dtype.bytes] * 2)
        body[body.index(store)] = Store(result.load(*loop.vars), store.value, at=store.at)
        copies.append(Copy(result.whole, swept[0], scratch=scratch, adds=isinstance(store, Atomic), at=store.at))
    return (replace(loop, body=tuple(body)), *copies)


def panel_stores(copy: Copy, layout: Layout, thread: Expr, registers: Buffer) -> Block:
    """Each warp's instructions for such a copy, given the `registers` that hold its source."""
    assert copy.scratch is not None
    tiling, scratch, at = Tiling.known(layout), copy.scratch, copy.at
    _, kept, _, width = scratch.static_shape
    row_bytes = width * scratch.dtype.bytes
    descriptor = tensor_maps.tensor_map(copy.target.buffer, dict(zip(copy.target.axes, (16, width))), row_bytes)
    warp, lane = (thread - layout.first_thread) // WARP, thread % WARP

    def panel(number: Expr) -> Iterator[Stmt]:
        first, slot = number * (width // 2), number % kept
        corner = layout.element(thread // WARP * WARP, first)

        def block_of_16(column: Expr) -> Block:
            row = scratch.address(warp, slot, lane % 16, column * 16 + lane // 16 * 8)
            return (StoreMatrix(row, registers.address(first + column * 8), 4, at=at),)

        def pair(n: Expr) -> Block:
            place = scratch.address(warp, slot, lane // 4 + n % 2 * 8, n // 2 * 8 + lane % 4 * 2)
            return (VectorMove(place, registers.address(first + n * 2), 8, at=at),)

        where = tensor_maps.coordinates(copy.target.indices(corner))
        yield from (BulkWait(kept - 1, at=at), WarpBarrier(at=at))
        if scratch.dtype.bits == 16:
            yield from repeat("column", width // 16, block_of_16)
        else:
            yield from repeat("pair", width // 4, pair)
        yield from (ProxyFence(at=at), WarpBarrier(at=at))
        yield from by_one_lane(
            TensorStore(descriptor, where, scratch.address(warp, slot, 0, 0), copy.adds, at=at), BulkCommit(at=at)
        )

    return repeat("panel", tiling.slabs * tiling.span // width, panel)


def by_one_lane(*block: Stmt) -> Block:
    chosen = Var("elected", BOOL)
    return Elect(chosen, at=block[0].at), If(chosen, block, at=block[0].at)
