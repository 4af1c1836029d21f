"""When and how TMA can move a region of a global tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod

from tilewright._records import Value
from tilewright.ir.arithmetic import ONE, at_most, fits, maximum, minimum, select
from tilewright.ir.buffers import Buffer, Region, Scope, constants, is_static, unflatten
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Address, Expr
from tilewright.ir.program import LARGEST_SIZE, TensorMap
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Copy
from tilewright.layout import SharedLayout
from tilewright.passes.context import ALIGN, Context, Obstacle
from tilewright.passes.rewriting import repeat

LARGEST_BOX_SIDE = 256
MOST_BOXES = 64
BOX_ALIGNMENT_BYTES = 128
LAST_COORDINATE = 2**31 - 256
"""A box that starts here still ends within 32 bits."""
_WHOLE_TILE = "copy a whole shared tile of a multiple of 128 bytes, with rows of a multiple of 16 bytes"


def obstacle(region: Region, context: Context, stores: bool = False) -> Obstacle | None:
    """Why no tensor map can serve this region of a global tensor."""
    tensor, size = region.buffer, region.buffer.dtype.bytes
    if not context.has("tma"):
        if "tma" in context.arch.features:
            return Obstacle("it is turned off", "remove TL_DISABLE_TMA_LOWER from the pass configs")
        return Obstacle(f"{context.arch} has none", "none: TMA needs sm_90 or later, and CUDA 12")
    if tensor.root.is_address_space:
        return Obstacle(f"the host does not know where {tensor.name} lies", "pass it as a tensor of its own")
    if tensor.dtype.bits < 8 or not 1 <= len(tensor.shape) <= 5:
        return Obstacle(
            f"{tensor.name} has more than five dimensions, or packed elements",
            "declare it with at most five dimensions, and elements of whole bytes",
        )
    if tensor.strides[-1] is not ONE or region.extents[-1] is ONE:
        return Obstacle(
            f"the tile is not contiguous in {tensor.name}",
            "make the tile's last dimension the tensor's last, with a stride of 1",
        )
    if context.alignment_bytes(tensor) < 16:
        return Obstacle(f"{tensor.name} does not start on a 16-byte boundary", ALIGN)
    if not all(
        context.divides(16, stride * size) and context.informed(stride).low > 0 for stride in tensor.strides[:-1]
    ):
        return Obstacle(f"the rows of {tensor.name} are not a multiple of 16 bytes apart", ALIGN)
    if not context.divides(16, region.origin[-1] * size):
        return Obstacle(f"the tile may start off a 16-byte boundary in {tensor.name}", ALIGN)
    if any(context.informed(extent).low <= 0 for extent in tensor.shape):
        return Obstacle(f"{tensor.name} may be empty", "give each of its extents a size of its own")
    # Only a flat tensor is likely to be that long, so the others' run-time extents are left to `tensor_map`.
    if any((extent.high if len(tensor.shape) == 1 else extent.low) > LARGEST_SIZE for extent in tensor.shape):
        return Obstacle(
            f"{tensor.name} may be longer than TMA can count",
            "declare it with more dimensions, each shorter than 2**31",
        )
    if stores and not context.divides(16, tensor.shape[-1] * size):
        return Obstacle(
            f"the rows of {tensor.name} may end inside a 16-byte chunk, which TMA would overwrite whole",
            "make its last extent a multiple of 16 bytes",
        )
    return None


def tensor_map(tensor: Buffer, box: Mapping[int, int], swizzle_bytes: int) -> TensorMap:
    """`box` gives the extents that are not 1, by dimension."""
    strides = tuple(stride * tensor.dtype.bytes for stride in reversed(tensor.strides[:-1]))
    sides = tuple(box.get(axis, 1) for axis in reversed(range(len(tensor.shape))))
    # The driver refuses an extent of zero. It would accept one that coordinates cannot reach the end of.
    extents = (n if n.high <= LARGEST_SIZE else select(at_most(n, LAST_COORDINATE), n, 0) for n in tensor.shape[::-1])
    return TensorMap(tensor, tuple(extents), strides, sides, swizzle_bytes)


def coordinates(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Innermost first, and kept from wrapping: what lies far outside the tensor stays outside."""
    return tuple(i if fits(i, INT32) else maximum(minimum(i, LAST_COORDINATE), -(2**30)) for i in reversed(indices))


class Boxes(Value):
    """A copy between a global and a shared region, cut into boxes that lie densely in shared memory."""

    tensor: Region
    tile: Region
    sides: tuple[int, ...]
    """For each of the regions' `axes`."""
    swizzle_bytes: int

    @property
    def size_bytes(self) -> int:
        return prod(constants(self.tile.shape)) * self.tile.buffer.dtype.bytes

    def issue(self, instruction: Callable[[TensorMap, tuple[Expr, ...], Address], Stmt]) -> Block:
        descriptor = tensor_map(self.tensor.buffer, dict(zip(self.tensor.axes, self.sides)), self.swizzle_bytes)
        counts = [extent // side for extent, side in zip(constants(self.tile.shape), self.sides)]

        def one(number: Expr) -> Block:
            offsets = [position * side for position, side in zip(unflatten(number, counts), self.sides)]
            box = Address(self.tile.buffer, self.tile.indices(offsets))
            return (instruction(descriptor, coordinates(self.tensor.indices(offsets)), box),)

        return repeat("box", prod(counts), one)


def boxes(copy: Copy, layouts: Mapping[Buffer, object], context: Context) -> Boxes | Obstacle:
    """The boxes, or why TMA cannot make this copy."""
    stores = copy.target.buffer.scope is Scope.GLOBAL
    tensor, tile = (copy.target, copy.source) if stores else (copy.source, copy.target)
    if reason := obstacle(tensor, context, stores):
        return reason
    if stores and any(context.informed(start).low < 0 for start in tensor.origin):
        return Obstacle(f"the tile may start before {tensor.buffer.name} does", "put T.max(start, 0) for its start")
    buffer, size, layout = tile.buffer, tile.buffer.dtype.bytes, layouts.get(tile.buffer.root)
    if buffer.dtype is not tensor.buffer.dtype:
        return Obstacle(
            "the copy converts its elements",
            "give the shared tile the tensor's dtype, and convert in a step of its own",
        )
    if not is_static(tile.shape) or tile.extents[-1] is ONE:
        return Obstacle(f"the part of {buffer.name} is not a fixed run of its rows", _WHOLE_TILE)
    shape, columns = constants(tile.shape), buffer.static_shape[-1]
    has_rows = len(tile.extents) > 1 and tile.extents[-2] is not ONE
    if isinstance(layout, SharedLayout) and layout.lines_per_key:
        return Obstacle(f"{buffer.name} is swizzled for the threads that use it", _WHOLE_TILE)
    if isinstance(layout, SharedLayout):
        width, swizzle, row_unit = layout.swizzle_bytes // size, layout.engine_swizzle, 8
        whole_panels = shape[-1] % width == 0 and context.divides(width, tile.origin[-1])
        same_tiles = len(buffer.shape) > 1 and (layout.rows, layout.row_bytes) == (
            buffer.static_shape[-2],
            columns * size,
        )
        if not (
            whole_panels and same_tiles and has_rows and shape[-2] % 8 == 0 and context.divides(8, tile.origin[-2])
        ):
            return Obstacle(f"the part of {buffer.name} is not made of whole swizzled panels", _WHOLE_TILE)
    else:
        width, swizzle, row_unit = _side(shape[-1], 1), 0, 1
        has_rows = has_rows and width == columns
    height = _side(shape[-2], row_unit) if has_rows else 1
    sides = (*(1,) * (len(shape) - 2), height, width)[-len(shape) :]
    count = prod(shape) // (height * width)
    if not isinstance(layout, SharedLayout):
        steps = [buffer.strides[axis] * side for axis, side, extent in zip(tile.axes, sides, shape) if side < extent]
        starts = [
            buffer.offset(tile.origin),
            *steps,
            *[ONE * (buffer.size_bytes // size)] * (count == 1 and tile.is_whole),
        ]
        if width * size % 16 or not all(context.divides(BOX_ALIGNMENT_BYTES, start * size) for start in starts):
            return Obstacle(f"the rows of {buffer.name} are not aligned as its boxes need", _WHOLE_TILE)
    if count > MOST_BOXES:
        return Obstacle("it would take too many boxes", "use a smaller tile, whose sides are powers of two")
    return Boxes(tensor, tile, sides, swizzle)


def _side(extent: int, unit: int) -> int:
    return max(side for side in range(unit, min(extent, LARGEST_BOX_SIDE) + 1, unit) if extent % side == 0)
