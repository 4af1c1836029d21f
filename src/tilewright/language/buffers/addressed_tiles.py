"""Shared tiles whose addresses a program takes, so that it matters how their elements are stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tilewright.diagnostics import Position, ProgramError
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address
from tilewright.ir.program import TensorMap
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import effects, expressions, find, walk
from tilewright.layout.shared import CHUNK_BYTES, SharedLayout
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import LoadMatrix
from tilewright.nvidia.tma import TensorLoad

Places = Callable[[], list[int]] | None
"""Gives the place at which a `T.Layout` stores each element, in row-major order. A named swizzle has none."""


def _boxes(body: Block) -> Iterator[tuple[Stmt, TensorMap, Buffer]]:
    """Each shared tile that a descriptor fills, or may fill in a call that gets both."""
    for stmt in walk(body):
        operands: Any = (stmt.tensor_map, stmt.box) if isinstance(stmt, TensorLoad) else ()
        operands = stmt.operands if isinstance(stmt, Extern) else operands
        for tensor_map in (x for x in operands if isinstance(x, TensorMap)):
            tiles = (x.buffer.root for x in operands if isinstance(x, Address) and x.buffer.scope is Scope.SHARED)
            yield from ((stmt, tensor_map, tile) for tile in tiles if not tile.arrive_counts)


def swizzled_tiles(
    body: Block, annotated: Collection[Buffer], settled: Mapping[Buffer, SharedLayout | None]
) -> dict[Buffer, SharedLayout]:
    """A tile that is annotated as swizzled, or that feeds a product, is stored as its descriptors swizzle it.

    Its indices then undo the swizzle. Any other tile is row-major, and shows the bytes as they land.
    Those that are `settled` have matrix descriptors, and stay as those need them.
    """
    wanted, found = {*annotated, *effects(*find(body, Gemm)).reads}, dict[Buffer, int]()
    for stmt, tensor_map, tile in _boxes(body):
        if tile not in wanted or tile in settled:
            continue
        rows, columns = (1, *tile.static_shape)[-2:]
        width = tensor_map.swizzle_bytes
        if found.setdefault(tile, width) != width or (width and (rows % 8 or columns * tile.dtype.bits % (8 * width))):
            raise ProgramError(
                f"`{tile.name}` ({rows} x {columns} {tile.dtype}) cannot be stored with a swizzle of {width} bytes",
                stmt.at,
                "give all its descriptors one swizzle that divides a row's bytes, and the tile a multiple of 8 rows",
            )
    shapes = ((tile, tile.static_shape, width) for tile, width in found.items() if width)
    loaded = {tile: SharedLayout(shape[-2], shape[-1] * tile.dtype.bits // 8, width) for tile, shape, width in shapes}
    return loaded | {tile: layout for tile, layout in settled.items() if layout}


def check_addresses(
    body: Block, tile: Buffer, places: Places, stored: SharedLayout | None, at: Position | None
) -> None:
    """A layout on a tile is only a hint, so nothing may be able to tell it from the way the tile is really stored."""
    for kind in (Extern, TensorLoad, LoadMatrix):
        user = next((s for s in walk(body) if isinstance(s, kind) and tile.root in _pointed(s)), None)
        if user and not _looks_alike(user, tile.dtype.bytes, places, stored):
            raise ProgramError(
                f"{f'`{user.function}`' if isinstance(user, Extern) else 'this'} gets the address of `{tile.name}`, "
                f"and so depends on the layout given to it at {at}, which is not supported",
                user.at,
                "remove the annotation: a buffer whose address is taken is stored row-major",
            )


def _pointed(stmt: Stmt) -> set[Buffer]:
    return {operand.buffer.root for operand in expressions(stmt) if isinstance(operand, Address)}


def _looks_alike(user: Stmt, size: int, places: Places, stored: SharedLayout | None) -> bool:
    if places is None:
        return stored is not None or not isinstance(user, Extern)
    if isinstance(user, LoadMatrix):  # any layout will do that keeps each chunk together
        run, table = CHUNK_BYTES // size, places()
        return None not in table and all(place == table[n - n % run] + n % run for n, place in enumerate(table))
    return stored is not None and all(place == stored.offset(n, size) for n, place in enumerate(places()))
