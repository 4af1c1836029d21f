"""Buffers as programs see them, with their elements and slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from tilewright.diagnostics import warn
from tilewright.ir.arithmetic import ONE, ZERO, minimum
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.integers import is_large
from tilewright.ir.statements import Store
from tilewright.language import dtypes
from tilewright.language.builder import active, current, error, here
from tilewright.language.values.scalars import Folded, Integer, Scalar, convert, from_extent, is_scalar, show, to_index


class Element(Scalar):
    """`buffer[i, j]`: a value, the target of an atomic, or the origin of a copy."""

    __slots__ = ("_load",)

    def __init__(self, load: Load) -> None:
        super().__init__(load)
        self._load = load

    def _place(self) -> Load:
        builder = current()
        self._load = Load(self._load.buffer, tuple(builder.as_of(index, self._moment) for index in self._load.args))
        return self._load

    @property
    def buffer(self) -> Array:
        return Array(self._load.buffer)

    @property
    def indices(self) -> list[Integer]:
        return [from_extent(index) for index in self._place().args]


class SliceElement(Element):
    """`part[i, j]`, where `part` is a slice. A region that starts here runs along the slice's `axes`, within it."""

    __slots__ = ("_axes", "_slice")

    def __init__(self, load: Load, part: Slice, axes: tuple[int, ...]) -> None:
        super().__init__(load)
        self._slice, self._axes = part, axes


class Variable(Element):
    """A `T.alloc_var` or a `T.Ref`: it is read at each use, and assigning to its name stores to it."""

    __slots__ = ("_has_name",)

    def __init__(self, load: Load) -> None:
        super().__init__(load)
        self._has_name = False

    def _read(self) -> Expr:
        return self._place()

    def __getitem__(self, key: int) -> Element:
        if not isinstance(key, int) or key:
            raise error(f"`{self._load.buffer.name}` is one scalar", "use it without an index")
        return Element(self._place())

    def __setitem__(self, key: int, value: Any) -> None:
        store(self[key]._place(), value)

    def __iter__(self) -> NoReturn:
        raise TypeError("a variable is not iterable")


def store(target: Load, value: Any) -> None:
    builder = current("a store")
    builder.emit(Store(target, convert(value, target.dtype), at=builder.at))


class Extents(list[Any]):
    """A shape. Programs compare and join it with lists and tuples alike."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return Extents([*self, *other])

    def __radd__(self, other: Any) -> Any:
        return Extents([*other, *self])

    def __getitem__(self, key: Any) -> Any:
        return Extents(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)


class Tile:
    """A box of a buffer. Indexing gives an element, or a smaller box if any index is a slice."""

    _buffer: Buffer
    _axes: tuple[int, ...]
    """The buffer's dimensions that were not fixed by an index."""

    def _region(self) -> Region:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self._buffer.name

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.from_ir(self._buffer.dtype)

    @property
    def shape(self) -> list[Integer]:
        extents = self._region().extents
        return Extents(from_extent(extents[axis]) for axis in self._axes)

    @property
    def strides(self) -> list[Integer]:
        return Extents(from_extent(self._buffer.strides[axis]) for axis in self._axes)

    @property
    def ndim(self) -> int:
        return len(self._axes)

    def scope(self) -> str:
        """Where it lives: "global", "shared.dyn", "local.fragment" or "local"."""
        return _SCOPE_NAMES[self._buffer.scope]

    def access_ptr(self, access_type: str | int = "r", *, offset: Integer = 0, extent: Any = None) -> Scalar:
        """The address of the first element; see `T.access_ptr`."""
        from tilewright.language.threads.external import access_ptr

        return access_ptr(self, access_type, offset=offset)

    @property
    def data(self) -> Scalar:
        """The address of the first element, for reading and writing."""
        return self.access_ptr("rw")

    def __bool__(self) -> bool:
        """True, so that `if bias:` tells a buffer from `None`. With one element on chip, that was hardly meant."""
        if self._buffer.scope is not Scope.GLOBAL and not self._buffer.arrive_counts and not self._region().shape:
            warn(f"`{self.name}` is a buffer, so it is always true", here(), f"test its element: `{self.name}[0]`")
        return True

    def __iter__(self) -> NoReturn:
        raise error(f"`{self.name}` cannot be iterated over", "loop over its indices with T.Parallel or T.serial")

    def __getitem__(self, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple | list) else [key]
        if any(hasattr(item, "_lanes") for item in keys):
            from tilewright.language.values.lanes import elements_at

            return elements_at(self, keys)
        region, axes = self._region(), self._axes
        if any(item is ... for item in keys):
            gap = next(position for position, item in enumerate(keys) if item is ...)
            keys[gap : gap + 1] = [slice(None)] * (len(axes) - len(keys) + 1)
        if not keys and region.extents == (ONE,):  # an allocation of shape () has one element
            keys = [0]
        if len(keys) == len(region.origin):
            axes = tuple(range(len(keys)))
        elif not region.origin and len(keys) == 1 and to_index(keys[0]) is ZERO:
            keys = []
        if len(keys) != len(axes):
            raise error(
                f"`{self.name}` has {len(axes)} dimension{'s' * (len(axes) != 1)} but is given {len(keys)} "
                f"{'index' if len(keys) == 1 else 'indices'}",
                "give one index for each dimension, with `:` for all of one",
            )
        origin, sliced, large = list(region.origin), [], is_large(self._buffer)
        extents: list[Expr] = [ONE] * len(origin)
        for axis, item in zip(axes, keys):
            if isinstance(item, slice):
                start, extents[axis] = _bounds(item, region.extents[axis], large)
                if region.origin[axis] + region.extents[axis] is not self._buffer.shape[axis]:  # this slice's end holds
                    extents[axis] = clipped_extent(extents[axis], region.extents[axis] - start)
                sliced.append(axis)
            elif (start := to_index(item, is_large=large)).high < 0 and not isinstance(item, Scalar | Folded):
                start += region.extents[axis]
            origin[axis] = start if origin[axis] is ZERO else origin[axis] + start
        if sliced:
            return Slice(Region(self._buffer, tuple(origin), tuple(extents)), tuple(sliced))
        _check_reach(self._buffer, origin)
        place = Load(self._buffer, tuple(origin))
        return SliceElement(place, self, axes) if isinstance(self, Slice) else Element(place)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(target := self[key], Element):
            store(target._place(), value)
            return
        from tilewright.language.tiles.copies import assign_slice

        assign_slice(target, value)


_SCOPE_NAMES = {
    Scope.GLOBAL: "global",
    Scope.SHARED: "shared.dyn",
    Scope.FRAGMENT: "local.fragment",
    Scope.LOCAL: "local",
}


def _bounds(item: slice, extent: Expr, large: bool) -> tuple[Expr, Expr]:
    if item.step is not None and to_index(item.step) is not ONE:
        raise error("a slice cannot have a step", "gather the elements in a T.Parallel loop")
    for bound in (item.start, item.stop):
        if is_scalar(bound) and not isinstance(bound, Scalar | Folded) and bound < 0:
            raise error(f"a slice cannot have the negative bound {bound}", "count from the start: `n - 1` for -1")
    start = ZERO if item.start is None else to_index(item.start, "a slice's bound", large)
    length = (extent if item.stop is None else to_index(item.stop, "a slice's bound", large)) - start
    if isinstance(length, Const) and length.value < 0:
        raise error(f"this slice ends {-length.value} before it starts")
    return start, length


def clipped_extent(length: Expr, room: Expr) -> Expr:
    """As much of `length` as there is room for."""
    return minimum(length, room) if room.high > 0 else ZERO


def _check_reach(buffer: Buffer, indices: Sequence[Expr]) -> None:
    """Reports an element that is out of bounds every time, unless a run-time branch may keep it from being reached."""
    for axis, (index, extent) in enumerate(zip(indices, buffer.shape)):
        before = index.high < 0 and buffer.scope is not Scope.GLOBAL  # a halo may be all before a small tensor
        if (index.low >= extent.high > 0 or before) and (builder := active()) and not builder.block.in_branch:
            message = f"index {show(index)} is out of bounds for dimension {axis} of {describe(buffer.whole)}"
            ragged = builder.expanding and buffer.scope is Scope.GLOBAL  # the line's other iterations may be in bounds
            if builder.options.bounds_warning and not ragged:
                fix = "such a read gives zero, and such a write is skipped" if buffer.scope is Scope.GLOBAL else None
                warn(message, builder.at, fix)


class Array(Tile):
    """A whole buffer: a tensor in global memory, or what a `T.alloc_...` function returns."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._axes, self._whole = buffer, tuple(range(len(buffer.shape))), buffer.whole

    def _region(self) -> Region:
        return self._whole

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and other._buffer is self._buffer

    def __hash__(self) -> int:
        return hash(self._buffer)

    def __repr__(self) -> str:
        return self.name


class Slice(Tile):
    """`buffer[i, a:b]`: an alias of those elements."""

    def __init__(self, region: Region, axes: tuple[int, ...]) -> None:
        self._buffer, self._axes, self._box, self._moment = region.buffer, axes, region, current().now()

    def _region(self) -> Region:
        builder, box = current(), self._box
        origin, extents = (tuple(builder.as_of(e, self._moment) for e in part) for part in (box.origin, box.extents))
        self._box = Region(self._buffer, origin, extents)
        return self._box

    @property
    def buffer(self) -> Array:
        return Array(self._buffer)

    def __repr__(self) -> str:
        return f"{self.name}[...]"


def region_of(operand: Any, what: str) -> Region:
    """The elements that a buffer, a slice or one element stands for."""
    if isinstance(operand, Tile):
        return operand._region()
    if isinstance(operand, Element):
        place = operand._place()
        return Region(place.buffer, place.args, (ONE,) * len(place.args))
    found = f"the value `{operand}`" if isinstance(operand, Scalar) else f"{operand!r:.60}"
    fix = "a name holds an element's value; write `buffer[i]` in place" if isinstance(operand, Scalar) else None
    raise error(f"{what} must be a buffer, a slice or an element, not {found}", fix)


def place_of(operand: Any, what: str) -> Load:
    """The first element of a buffer, a slice or an element."""
    region = region_of(operand, what)
    return Load(region.buffer, region.origin)


def describe(region: Region) -> str:
    """A region as messages name it."""
    extents = region.extents if region.is_whole else region.shape or (ONE,)
    return f"`{region.buffer.name}` ({' x '.join(map(show, extents)) or 'one'} {region.buffer.dtype})"


def following(place: Load, count: Expr | int) -> Load:
    """The element `count` further on in memory."""
    buffer, indices = place.buffer, place.args
    if not indices:
        return place
    last = indices[-1] + count
    if buffer.declared_strides is not None or isinstance(count, int) or len(indices) == 1:
        return Load(buffer, (*indices[:-1], last))
    return Load(buffer, buffer.indices(buffer.offset(indices) + count))
