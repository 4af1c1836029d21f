"""The descriptors through which `wgmma` reads shared tiles, and how their fields follow from a tile's layout."""

from __future__ import annotations

from enum import Enum
from typing import Any

from tilewright._records import Value
from tilewright.ir.arithmetic import ONE, ZERO, cast
from tilewright.ir.buffers import Buffer, Region, Scope, constants, is_static
from tilewright.ir.dtypes import INDEX, INT32, DType
from tilewright.ir.expr import Address, Expr
from tilewright.ir.statements import Store
from tilewright.language.buffers.layouts import stored_as
from tilewright.language.buffers.tensors import Tile, describe, region_of
from tilewright.language.builder import Builder, OpenBlock, error, inside_kernel
from tilewright.language.keywords import to_flag
from tilewright.language.threads.external import address
from tilewright.language.values.scalars import Integer, from_extent, to_index, to_int
from tilewright.layout.shared import CHUNK_BYTES, SharedLayout
from tilewright.nvidia.tensor_core import descriptor_bits

FIELD_VALUES = 2**14
"""The address and both strides count chunks, in 14 bits."""


class SwizzleMode(Enum):
    """A swizzle, by its width in bytes. They stand in the order of a descriptor's codes."""

    NONE, SWIZZLE_128B, SWIZZLE_64B, SWIZZLE_32B = 0, 128, 64, 32

    def wgmma_layout_type(self) -> int:
        return list(SwizzleMode).index(self)

    def swizzle_byte_size(self) -> int:
        return self.value or 1

    def is_none(self) -> bool:
        return self is SwizzleMode.NONE


class MatrixDescriptor:
    """Its tile and its format are known at compile time. Where it starts in the tile is a variable of each thread."""

    def __init__(self, builder: Builder) -> None:
        self._name = builder.take_name("descriptor")
        self._start = builder.variable(self._name, INT32)
        self._format: tuple[Buffer, int] | None = None
        self._formatted_in = builder.block
        self._is_mixed = False
        """Whether it has had another tile or format."""
        self._used_in: set[OpenBlock] = set()
        """The loops that use it as it was when they began."""

    @property
    def data(self) -> MatrixDescriptor:
        """Itself, as `T.ptx_wgmma_ss` and its kin take it."""
        return self

    def _point(self, builder: Builder, tile: Buffer, bits: int, start_bytes: Expr) -> None:
        if self._format not in (None, (tile, bits)):
            self._is_mixed = True
            if any(loop.is_open for loop in self._used_in):
                raise self._unclear()
        self._format, self._formatted_in = (tile, bits), builder.block
        builder.emit(Store(self._start, cast(start_bytes // CHUNK_BYTES, INT32), at=builder.at))

    def _operand(self, builder: Builder, dtype: DType, chunks: Expr) -> tuple[Address, int, Expr]:
        """The tile's start, the descriptor's other bits, and the chunks between the two."""
        if self._format is None:
            raise error(f"`{self._name}` describes nothing yet", "call T.initialize_wgmma_descriptor first")
        if self._is_mixed and not self._formatted_in.is_open:
            raise self._unclear()
        renewed = self._formatted_in.loops if self._formatted_in.is_open else ()
        self._used_in.update(loop for loop in builder.block.loops if loop not in renewed)
        tile, bits = self._format
        seen = tile.view(tile.name, [tile.size_bytes // dtype.bytes], dtype)
        return seen.address(0), bits, cast(self._start, INDEX) % FIELD_VALUES + chunks

    def _unclear(self) -> Exception:
        message = f"the tile or the format of `{self._name}` would depend on a run-time branch or loop"
        return error(message, "allocate a descriptor for each tile")


def alloc_wgmma_desc(dtype: Any = "uint64") -> MatrixDescriptor:
    """A matrix descriptor, of which each thread has its own."""
    return MatrixDescriptor(inside_kernel("T.alloc_wgmma_desc"))


def alloc_descriptor(kind: str = "wgmma", dtype: Any = "uint64") -> MatrixDescriptor:
    """`T.alloc_wgmma_desc`. The other kinds are for GPUs newer than Hopper."""
    if kind != "wgmma":
        raise error(f'the kind must be "wgmma", not {kind!r}: the others are for instructions newer than Hopper')
    return alloc_wgmma_desc()


def descriptor_of(value: Any) -> MatrixDescriptor:
    if not isinstance(value, MatrixDescriptor):
        raise error(f"a matrix descriptor is needed here, not {value!r:.60}", "make one with T.alloc_wgmma_desc")
    return value


def settle(builder: Builder, buffer: Buffer, wanted: Any = None) -> SharedLayout | None:
    """Fixes how the tile is stored: as it is annotated by now, or else as `wanted`, which is such an annotation."""
    kernel, tile = builder.in_kernel("a matrix descriptor"), buffer.root
    if tile.scope is not Scope.SHARED or not is_static(tile.shape):
        raise error(f"a matrix descriptor needs a shared tile of fixed size, not {describe(buffer.whole)}")
    if tile not in kernel.settled:
        given = [stored_as(b, layout) for b, (layout, _) in kernel.layouts.items() if b.root is tile]
        kernel.settled[tile] = given[0] if given else wanted and stored_as(buffer, wanted)
    return kernel.settled[tile]


def _stored_at(first: Address, layout: SharedLayout | None) -> Expr:
    """In bytes from the start of the tile."""
    buffer = first.buffer
    offset = buffer.offset(first.args) * buffer.dtype.bits // 8 + buffer.offset_bytes
    return layout.offset(offset, 1) if layout else offset


def initialize_wgmma_descriptor(
    descriptor: MatrixDescriptor,
    start_address: Any,
    layout_type_: int = 0,
    leading_byte_offset: int = 0,
    stride_byte_offset: int = 0,
) -> None:
    """Points a descriptor into a shared tile. The strides count 16 bytes each.

    `layout_type_` is 0 for no swizzle, or 1, 2 and 3 for those of 128, 64 and 32 bytes.
    """
    builder, first = inside_kernel("T.initialize_wgmma_descriptor"), address(start_address)
    code, *strides = (
        to_int(x, "a descriptor's field") for x in (layout_type_, leading_byte_offset, stride_byte_offset)
    )
    if not 0 <= code < len(SwizzleMode) or not all(0 <= stride < FIELD_VALUES for stride in strides):
        raise error(
            f"a descriptor has a layout type below 4 and strides below {FIELD_VALUES}, not {code} and {strides}"
        )
    start = _stored_at(first, settle(builder, first.buffer))
    if start.low == start.high and start.low % CHUNK_BYTES:
        raise error(f"a descriptor starts on a multiple of 16 bytes, not {start} bytes into `{first.buffer.root.name}`")
    bits = descriptor_bits(list(SwizzleMode)[code].value, *(stride * CHUNK_BYTES for stride in strides))
    descriptor_of(descriptor)._point(builder, first.buffer.root, bits, start)


def increase_descriptor_offset(descriptor: MatrixDescriptor, offset: Integer) -> None:
    """Moves a descriptor's start on by `offset` bytes, in steps of 16."""
    builder, start = inside_kernel("T.increase_descriptor_offset"), descriptor_of(descriptor)._start
    builder.emit(Store(start, start + cast(to_index(offset, "an offset") // CHUNK_BYTES, INT32), at=builder.at))


class WGMMADescriptorParams(Value):
    """The fields of an operand's descriptor, and what it takes to step through the operand."""

    swizzle_mode: SwizzleMode
    leading_byte_offset: int
    """In units of 16 bytes, as is the next."""
    stride_byte_offset: int
    swizzle_atom_elems: int
    """The width of a panel."""
    k_atom_size: int
    """How many instructions' worth of K that is."""
    elems_in_bytes: int
    is_k_major: bool
    slice_byte_offset: Any = 0
    """Where the operand starts in its tile, as stored."""
    k_panel_elems: int | None = None
    """The distance between panels along K, if there are several."""

    def k_panel_stride(self, mn_extent: int) -> int:
        """The elements from one panel along K to the next."""
        return mn_extent * self.swizzle_atom_elems if self.k_panel_elems is None else self.k_panel_elems

    def _chunks_to(self, row: Expr, k: Expr) -> Expr:
        """From the operand's start to a block of it. `row` counts along M or N."""
        leading, stride, size = self.leading_byte_offset, self.stride_byte_offset, self.elems_in_bytes
        if self.is_k_major:
            line, column, down, across = row, k, stride, self.k_panel_stride(0) * size // CHUNK_BYTES
        else:
            line, column = k, row
            down, across = (leading, stride) if self.swizzle_mode.is_none() else (stride, leading)
        width = self.swizzle_atom_elems
        return line // 8 * down + column // width * across + column % width * size // CHUNK_BYTES


def parameters_of(region: Region, layout: SharedLayout | None, transposed: bool, depth: int) -> WGMMADescriptorParams:
    """`depth` is one instruction's K. A `transposed` operand has K as its rows."""
    if len(region.extents) < 2 or not is_static(region.extents) or any(n is not ONE for n in region.extents[:-2]):
        raise error(f"an operand of wgmma must be a matrix of fixed size, not {describe(region)}")
    size, row_bytes = region.buffer.dtype.bytes, constants(region.buffer.shape)[-1] * region.buffer.dtype.bytes
    layout = layout or (SharedLayout(8, row_bytes, row_bytes) if row_bytes == CHUNK_BYTES else None)
    if layout is None or layout.row_bytes != row_bytes or layout.rows not in (8, region.buffer.static_shape[-2]):
        raise error(f"wgmma cannot read {describe(region)} as it is stored", "give it make_swizzled_layout(tile)")
    width, span = layout.swizzle_bytes, region.extents[-1].high * size
    start = region.origin[-1].divisor * size
    if region.origin[-2].divisor % 8 or (start % width and (start % span or width % span)):
        message = f"{describe(region)} must start on a multiple of 8 rows, and in panels of {width} bytes"
        raise error(message, "slice it at multiples of its own extents")
    if not transposed and CHUNK_BYTES < width < depth * size:
        raise error(
            f"one instruction reads {depth * size} bytes of a row, and `{region.buffer.name}` has panels of {width}"
        )
    down = 8 * (row_bytes if layout.rows == 8 else width) // CHUNK_BYTES
    across = layout.panel_bytes // CHUNK_BYTES if span > width else 0
    if layout.engine_swizzle:
        strides = (across if transposed else 1), down
    else:
        strides = (down, across) if transposed else (across, down)
    return WGMMADescriptorParams(
        SwizzleMode(layout.engine_swizzle),
        *strides,
        swizzle_atom_elems=width // size,
        k_atom_size=max(width // size // depth, 1),
        elems_in_bytes=size,
        is_k_major=not transposed,
        slice_byte_offset=from_extent(_stored_at(Address(region.buffer, region.origin), layout)),
        k_panel_elems=across * CHUNK_BYTES // size if across and not transposed else None,
    )


def compute_gmma_descriptor(
    tl_layout: Any, buffer: Tile, transposed: bool, micro_size_k: int = 16, region: Any = None
) -> WGMMADescriptorParams:
    """The fields for a tile that has this layout, or for a slice of it. A `transposed` one has K as its rows."""
    part = region_of(buffer if region is None else region, "the operand")
    if part.is_whole:  # of a stack of matrices, the first
        part = Region(part.buffer, (ZERO,) * len(part.origin), (*[ONE] * (len(part.origin) - 2), *part.extents[-2:]))
    layout = stored_as(part.buffer, tl_layout)
    return parameters_of(part, layout, to_flag(transposed, "transposed"), to_int(micro_size_k, "micro_size_k"))
