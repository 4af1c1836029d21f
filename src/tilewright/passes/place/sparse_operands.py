"""A sparse MMA's metadata as the tensor cores take it, and its left operand made dense where they cannot."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.tile_loads import is_tile_load
from tilewright.ir.arithmetic import ZERO, cast, equal, select
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Const, Expr
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Copy, Gemm, assign, entry
from tilewright.ir.traverse import find, own_effects, walk
from tilewright.layout.shared import CHUNK_BYTES
from tilewright.nvidia.sparsity import bits_of, group_size
from tilewright.passes.context import Context
from tilewright.passes.place import tensor_maps
from tilewright.passes.rewriting import rewrite_blocks


def made_dense(gemm: Gemm) -> tuple[Block, Gemm]:
    """What writes the whole left operand to shared memory, and the MMA that reads it there."""
    (m, _, kept), dtype = gemm.mnk, gemm.a.buffer.dtype
    group, dense = (
        group_size(dtype),
        Buffer.of(f"{gemm.a.buffer.name}_dense", (m, 2 * kept), dtype, Scope.SHARED, gemm.at),
    )

    def element(row: Expr, k: Expr) -> Expr:
        assert gemm.metadata is not None
        value: Expr = Const(0, dtype)
        for slot in (k // group * (group // 2) + n for n in reversed(range(group // 2))):
            code = bits_of(gemm.metadata, gemm.transpose_metadata, row, slot * (4 // group), 2)
            place = cast(code, INT32) // (4 // group)
            value = select(equal(place, cast(k % group, INT32)), entry(gemm.a, row, slot, gemm.transpose_a), value)
        return value

    filling: Stmt = assign(dense.whole, element, gemm.at)
    return (filling,), replace(gemm, a=dense.whole, transpose_a=False, metadata=None)


def widen_metadata_loads(kernel: Kernel, context: Context) -> Kernel:
    """A tile of metadata often has rows too short for TMA. The whole chunk around each is loaded instead.

    Legal when only that load and one MMA after it touch the tile.
    """

    def widened(block: Block) -> Iterator[Stmt]:
        changes: dict[Stmt, Stmt] = {}
        for position, gemm in enumerate(block):
            if not isinstance(gemm, Gemm) or not gemm.metadata or not gemm.metadata.is_whole:
                continue
            users = [stmt for stmt in walk(kernel.body) if gemm.metadata.buffer.root in own_effects(stmt).buffers]
            if len(users) == 2 and isinstance(load := users[0], Copy) and load in block[:position]:
                changes |= _with_whole_chunks(load, gemm, context) if load.target.buffer not in kernel.layouts else {}
        return (changes.get(stmt, stmt) for stmt in block)

    is_sparse = any(gemm.metadata for gemm in find(kernel.body, Gemm))
    return replace(kernel, body=rewrite_blocks(kernel.body, widened)) if is_sparse and context.has("tma") else kernel


def _with_whole_chunks(load: Copy, gemm: Gemm, context: Context) -> dict[Stmt, Stmt]:
    source, tile = load.source, load.target.buffer
    if (
        not is_tile_load(load)
        or load.mode != "sync"
        or load.target != gemm.metadata
        or tile.base
        or len(tile.shape) != 2
    ):
        return {}
    (rows, columns), start, width = tile.static_shape, source.origin[-1], CHUNK_BYTES // tile.dtype.bytes
    is_within_chunk = width % columns == 0 and columns < width and context.divides(columns, start)
    if not is_within_chunk or start.buffers or source.extents[-1] is not tile.shape[-1]:
        return {}
    chunks = Region(source.buffer, (*source.origin[:-1], start // width * width), (*source.extents[:-1], Const(width)))
    wide = replace(tile, shape=(Const(rows), Const(width)))
    if chunks.shape != wide.whole.shape or tensor_maps.obstacle(chunks, context):
        return {}
    metadata = Region(wide, (ZERO, start % width), tile.shape)
    return {load: replace(load, source=chunks, target=wide.whole), gemm: replace(gemm, metadata=metadata)}
