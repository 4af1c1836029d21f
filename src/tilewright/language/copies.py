"""Operations that move or set a region's elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal

from tilewright.diagnostics import warn
from tilewright.ir.arithmetic import ONE, ZERO, cast, less, select
from tilewright.ir.buffers import Buffer, Region, Scope, is_static, unflatten
from tilewright.ir.expr import Address, Const, Expr, Load, Var
from tilewright.ir.statements import Store
from tilewright.ir.tiles import Copy
from tilewright.language.builder import Builder, collective, current, error
from tilewright.language.loops import per_thread, shared_out
from tilewright.language.scalars import Integer, Operand, convert, is_scalar, show, to_index, to_int
from tilewright.language.tensors import Array, Element, Slice, Tile, describe, region_of
from tilewright.language.vectors import Vector, store_lanes

LARGEST_HELD = 1024
"""The most elements that a thread sets aside for a copy whose size is not known."""
_PRIVACY = {Scope.GLOBAL: 0, Scope.SHARED: 1, Scope.FRAGMENT: 2, Scope.LOCAL: 2}


def paired(src: Any, dst: Any, what: str) -> tuple[Region, Region]:
    """The regions that a copy's operands stand for. They have one `shape`."""
    source, target = region_of(src, f"the source of {what}"), region_of(dst, f"the destination of {what}")
    if isinstance(src, Element):
        source = _borrowing(source, target, what)
    elif isinstance(dst, Element):
        target = _borrowing(target, source, what)
    elif source.shape != target.shape:
        mismatch = f"{what} cannot pair {describe(source)} with {describe(target)}"
        target_decides = _PRIVACY[target.buffer.scope] > _PRIVACY[source.buffer.scope]
        if target_decides:
            source = _one_where(source, src, target, dst)
        else:
            target = _one_where(target, dst, source, src)
        if len(source.shape) != len(target.shape):
            raise error(mismatch, "there is no broadcasting or reshaping; use a T.Parallel loop or T.reshape")
        if isinstance(src, Array) and isinstance(dst, Array):
            raise error(f"{mismatch}: two whole buffers must have one shape", "slice the larger, or give its origin")
        if target_decides:
            if any((have - room).low > 0 for have, room in zip(source.shape, target.shape)):
                raise error(f"{mismatch}: the source is larger", "make the extents equal")
            source = _stretched(source, target)
        else:
            target = _stretched(target, source)
    builder = current()
    for region in (source, target):
        _check_inside(builder, region, what)
    if any(extent.buffers for extent in source.shape):
        shape = [builder.settle(extent, "extent") for extent in source.shape]
        source, target = _with_shape(source, shape), _with_shape(target, shape)
    return _pinned(builder, source, target.buffer), _pinned(builder, target, target.buffer)


def _borrowing(point: Region, other: Region, what: str) -> Region:
    """A point is an origin, and takes the other side's extents for its last dimensions."""
    rank, extents = len(point.origin), other.extents
    while len(extents) > rank and extents[0] is ONE:
        extents = extents[1:]
    if len(extents) > rank:
        extents = other.shape
    if len(extents) > rank:
        raise error(f"{what} cannot pair {describe(other)} with a place in {describe(point.buffer.whole)}")
    return replace(point, extents=(ONE,) * (rank - len(extents)) + extents)


def _one_where(region: Region, tile: Tile, deciding: Region, deciding_tile: Tile) -> Region:
    """A run-time extent may stand opposite a tile's extent of 1, which then decides as any other would."""
    if len(region.shape) <= len(deciding.shape):
        return region
    extents = list(region.extents)
    for axis, opposite in zip(reversed(tile._axes), reversed(deciding_tile._axes)):
        if deciding.extents[opposite] is ONE and not isinstance(extents[axis], Const):
            extents[axis] = ONE
    return replace(region, extents=tuple(extents))


def _with_shape(region: Region, shape: Sequence[Expr]) -> Region:
    extents = list(region.extents)
    for axis, extent in zip(region.axes, shape):
        extents[axis] = extent
    return replace(region, extents=tuple(extents))


def _stretched(region: Region, deciding: Region) -> Region:
    """The less private side of a copy gives only its origin."""
    for axis, extent in zip(region.axes, deciding.shape):
        own, end = region.extents[axis], region.origin[axis] + region.extents[axis]
        if is_static([own, extent]) and own.low < extent.low and (end - region.buffer.shape[axis]).low < 0:
            warn(
                f"the slice of {describe(region)} is smaller than {describe(deciding)}, and its end is ignored: "
                "the whole tile is copied",
                current().at,
                f"to copy a part, slice `{deciding.buffer.name}` too",
            )
    return _with_shape(region, deciding.shape)


def _check_inside(builder: Builder, region: Region, what: str) -> None:
    buffer = region.buffer
    if buffer.scope is not Scope.GLOBAL and not builder.block.in_branch:
        for axis, (start, extent, size) in enumerate(zip(region.origin, region.extents, buffer.shape)):
            if start.low + extent.low > size.high and extent.low > 0:
                reach = show(start + extent)
                raise error(f"{what} reaches up to {reach} in dimension {axis} of {describe(buffer.whole)}")


def _pinned(builder: Builder, region: Region, written: Buffer) -> Region:
    """The region, with an origin that stays put while `written` changes and that any thread can compute."""

    def moves(start: Expr) -> bool:
        return any(read.root is written.root or read.scope is Scope.FRAGMENT for read in start.buffers)

    if not any(map(moves, region.origin)):
        return region
    return replace(region, origin=tuple(builder.settle(start, "origin") for start in region.origin))


def each_element(builder: Builder, *regions: Region, alone: bool = False) -> AbstractContextManager[Sequence[Var]]:
    """Loops over the regions' shape: on each thread if it has a region to itself, else divided among the threads."""
    shape = regions[0].shape
    if alone or builder.block.in_parallel or any(region.buffer.scope is Scope.LOCAL for region in regions):
        return per_thread(builder, shape)
    return shared_out(builder, shape or (ONE,))


def element_at(region: Region, offsets: Sequence[Expr]) -> Load:
    return Load(region.buffer, region.indices(offsets[: len(region.axes)]))


def _assign(builder: Builder, value: Callable[[Sequence[Expr]], Expr], *regions: Region, alone: bool = False) -> None:
    """Sets each element of the first region."""
    with each_element(builder, *regions, alone=alone) as offsets:
        target = element_at(regions[0], offsets)
        builder.emit(Store(target, cast(value(offsets), target.dtype), at=builder.at))


def move(builder: Builder, source: Region, target: Region, alone: bool = False, allow_tma: bool = True) -> None:
    local = Scope.LOCAL in (source.buffer.scope, target.buffer.scope)
    alone = alone or local or builder.block.in_parallel
    if alone or builder.kernel is None:
        if source.may_shift_onto(target) and (held := _staging(builder, source, alone)):
            move(builder, source, held, alone)
            source = held
        _assign(builder, lambda offsets: element_at(source, offsets), target, source, alone=alone)
    elif ZERO not in source.shape:
        builder.emit(Copy(source, target, allow_tma=allow_tma, at=builder.at))


def _staging(builder: Builder, source: Region, alone: bool) -> Region | None:
    """Where a region waits while it is copied onto itself: a thread's own array, or scratch between two launches."""
    buffer = source.buffer
    if not alone:
        fixed = is_static(source.shape)
        held = Buffer("moved", source.shape if fixed else buffer.shape, buffer.dtype, Scope.GLOBAL, at=builder.at)
        builder.scratch.append(held)
        return held.whole if fixed else replace(source, buffer=held)
    if (own := source.holder("moved", Scope.LOCAL, LARGEST_HELD, builder.at)) is None:
        message = f"this copy within {buffer.name} has no bound on its size, so its two parts must not overlap"
        warn(message, builder.at, "copy it in parts of a fixed size, or through another buffer")
    return own


def copy(
    src: Tile | Element,
    dst: Tile | Element,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    *,
    prefer_instruction: str | None = None,
    loop_layout: Any = None,
    annotations: Any = None,
) -> None:
    """Copies a region, converting to the destination's dtype.

    An operand is a buffer, a slice, or an element, which is the origin of a region with the other side's extents.
    Beyond a global tensor's edge, reads give zeros and writes are dropped.
    """
    builder = current("T.copy")
    source, target = paired(src, dst, "T.copy")
    move(builder, source, target, isinstance(src, Element) and isinstance(dst, Element), not disable_tma)


def copy_asynchronously(src: Any, dst: Any, mode: Literal["async", "tma"], barrier: Address | None, what: str) -> None:
    builder = collective(what)
    source, target = paired(src, dst, what)
    route = source.buffer.scope, target.buffer.scope
    loads, stores = route == (Scope.GLOBAL, Scope.SHARED), route == (Scope.SHARED, Scope.GLOBAL)
    if not (loads or (stores and mode == "tma")):
        raise error(f"{what} cannot copy from {route[0].value} to {route[1].value} storage", "use T.copy")
    if source.buffer.dtype is not target.buffer.dtype:
        raise error(f"{what} cannot convert {describe(source)} to {describe(target)}", "use T.copy")
    if mode == "tma" and loads and barrier is None:
        raise error(f"{what} needs a barrier to load", "pass `barrier=`, made by T.alloc_barrier")
    builder.emit(Copy(source, target, mode, barrier if loads else None, at=builder.at))


def assign_slice(dst: Slice, value: Any) -> None:
    """`buffer[a:b] = value`, which each thread does for itself."""
    builder = current()
    if is_scalar(value):
        _fill(builder, dst._region(), value, alone=True)
        return
    if isinstance(value, Vector):
        store_lanes(dst, value)
        return
    source, target = region_of(value, "the value assigned to a slice"), dst._region()
    if source.shape != target.shape:
        raise error(f"{describe(source)} cannot be assigned to {describe(target)}")
    move(builder, source, _pinned(builder, target, target.buffer), alone=True)


def _fill(builder: Builder, target: Region, value: Operand, alone: bool = False) -> None:
    filler = builder.settle(convert(value, target.buffer.dtype))
    _check_inside(builder, target, "T.fill")
    _assign(builder, lambda _: filler, _pinned(builder, target, target.buffer), alone=alone)


def fill(buffer: Tile | Element, value: Operand, *, annotations: Any = None) -> None:
    """Sets every element of a buffer or a slice, or one element."""
    builder, target = current("T.fill"), region_of(buffer, "what T.fill sets")
    if target.buffer.root.reduction == "add":
        start = convert(value, target.buffer.dtype)
        if not isinstance(start, Const) or start.value:
            raise error(
                f"the sum reducer `{target.buffer.name}` must start from zero, since each thread keeps a part",
                "add the value after T.finalize_reducer",
            )
    _fill(builder, target, value)


def clear(buffer: Tile | Element, *, annotations: Any = None) -> None:
    """Sets every element of a buffer or a slice to zero."""
    fill(buffer, 0)


def transpose(src: Tile, dst: Tile, *, annotations: Any = None) -> None:
    """Copies `src` to `dst` with its last two dimensions exchanged."""
    builder = current("T.transpose")
    source, target = region_of(src, "the source of T.transpose"), region_of(dst, "the destination of T.transpose")
    axes = list(getattr(src, "_axes", ()))
    axes[-2:] = axes[:-3:-1]
    axes = [axis for axis in axes if source.extents[axis] is not ONE]
    if tuple(source.extents[axis] for axis in axes) != target.shape:
        raise error(f"{describe(target)} is not the transpose of {describe(source)}")
    if source.buffer.root is target.buffer.root:
        raise error("T.transpose cannot work in place", "transpose into another buffer")
    _assign(builder, lambda offsets: Load(source.buffer, source.indices(offsets[: len(axes)], axes)), target, source)


def im2col(
    img: Array,
    col: Tile,
    nhw_step: Integer,
    c_step: Integer,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    *,
    annotations: Any = None,
) -> None:
    """Loads tile (`nhw_step`, `c_step`) of a convolution's patch matrix from the NHWC image `img` into `col`.

    The matrix has rows (n, out y, out x) and columns (kernel y, kernel x, channel). Padding is zero.
    """
    builder = collective("T.im2col")
    image, target = region_of(img, "the image"), region_of(col, "the destination of T.im2col")
    if not image.is_whole or len(image.extents) != 4 or image.buffer.scope is not Scope.GLOBAL:
        raise error(f"T.im2col needs a whole NHWC tensor, not {describe(image)}")
    if len(target.shape) != 2:
        raise error(f"T.im2col needs a two-dimensional tile, not {describe(target)}")
    size, step, gap, margin = (to_int(value, "a convolution's parameter") for value in (kernel, stride, dilation, pad))
    batch, height, width, channels = image.extents
    rows, columns = ((extent + 2 * margin - gap * (size - 1) - 1) // step + 1 for extent in (height, width))
    first = [builder.settle(to_index(tile)) * extent for tile, extent in zip((nhw_step, c_step), target.shape)]

    def patch(offsets: Sequence[Expr]) -> Expr:
        n, y, x = unflatten(first[0] + offsets[0], (batch, rows, columns))
        dy, dx, channel = unflatten(first[1] + offsets[1], (size, size, channels))
        value = image.buffer.load(n, y * step + dy * gap - margin, x * step + dx * gap - margin, channel)
        return select(less(dy, size), value, Const(0, value.dtype))

    _assign(builder, patch, target)
