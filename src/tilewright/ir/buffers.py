"""Buffers, and rectangular regions of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

from tilewright.diagnostics import InternalError, Position
from tilewright.ir.arithmetic import ONE, TRUE, ZERO, all_of, at_most, index, less, nodes, product
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Address, Const, Expr, Load, serial_numbers

ADDRESSES = 2**57
"""No processor has more."""


class Scope(Enum):
    """Who owns a buffer's elements."""

    GLOBAL = "global"
    SHARED = "shared"
    FRAGMENT = "fragment"
    """The block, logically; a layout spreads the elements over its threads' registers."""
    LOCAL = "local"
    """Each thread has all of it. One of shape `()` is a variable, and is zero at kernel entry."""


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """An array. There is no allocation statement: a kernel owns the non-global buffers that it mentions."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: Scope
    declared_strides: tuple[Expr, ...] | None = None
    """In elements; `None` is row-major. Only global tensors have others."""
    base: Buffer | None = None
    """For a view: the buffer, itself no view, whose bytes it shares from `offset_bytes` on."""
    offset_bytes: int = 0
    arrive_counts: tuple[int, ...] = ()
    """For an array of mbarriers: each one's count. They are ready at kernel entry."""
    reduction: str | None = None
    """For a reducer: the operator by which `Combine` merges its holders' partial results."""
    stacked: bool = False
    """Whether its first dimension counts a ring's stages."""
    transient: bool = False
    """For a local array: nothing is kept in it between runs of the innermost block that holds all its uses."""
    at: Position | None = None
    is_address_space: bool = False
    """For a global buffer: it is all of memory. The first index of a view of it is an address, counted in elements."""
    may_overhang: bool = False
    """For a global buffer: there may be no memory within its bounds, so only the program knows which loads are safe."""
    serial: int = field(default_factory=lambda: next(serial_numbers), init=False)

    @staticmethod
    def of(name: str, shape: Sequence[Expr | int], dtype: DType, scope: Scope, at: Position | None = None) -> Buffer:
        return Buffer(name, tuple(map(index, shape)), dtype, scope, at=at)

    def view(self, name: str, shape: Sequence[Expr | int], dtype: DType | None = None, offset_bytes: int = 0) -> Buffer:
        """A row-major alias."""
        extents, offset = tuple(map(index, shape)), self.offset_bytes + offset_bytes
        view = Buffer(name, extents, dtype or self.dtype, self.scope, base=self.root, offset_bytes=offset, at=self.at)
        return replace(view, may_overhang=True) if self.may_overhang else view

    def overlay(
        self, name: str, shape: Sequence[Expr], dtype: DType, strides: tuple[Expr, ...] | None = None
    ) -> Buffer:
        """An alias of the program's own making, which need not end where its tensor does."""
        view = replace(self.view(name, shape, dtype), declared_strides=strides)
        surplus = view.offset_bytes * 8 + view.span * dtype.bits - self.root.span * self.root.dtype.bits
        is_within = surplus.high <= 0 and all(stride.low >= 0 for stride in strides or ())
        return view if is_within or self.scope is not Scope.GLOBAL else replace(view, may_overhang=True)

    @property
    def span(self) -> Expr:
        """In elements, from its first to its last, if it has any."""
        return product(self.shape) if self.declared_strides is None else self.offset([n - 1 for n in self.shape]) + 1

    @property
    def root(self) -> Buffer:
        return self.base or self

    @property
    def is_whole_view(self) -> bool:
        """Whether it has all its root's bits, in their order."""
        bits, root_bits = (product(buffer.shape) * buffer.dtype.bits for buffer in (self, self.root))
        return bits is root_bits and self.declared_strides is None and self.offset_bytes == 0

    @property
    def may_overlap_itself(self) -> bool:
        """Whether different indices may name one element."""
        if self.base is None or self.declared_strides is None:
            return False
        reach: Expr = ZERO
        for stride, extent in sorted(zip(self.declared_strides, self.shape), key=lambda axis: axis[0].high):
            if extent.high > 1 and (stride - reach).low <= 0:
                return True
            reach += stride * (extent - 1)
        return False

    @cached_property
    def strides(self) -> tuple[Expr, ...]:
        if self.declared_strides is not None:
            return self.declared_strides
        return tuple(product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @cached_property
    def static_shape(self) -> tuple[int, ...]:
        return constants(self.shape)

    @cached_property
    def size_bytes(self) -> int:
        (elements,) = constants([product(self.shape)])
        return (elements * self.dtype.bits + 7) // 8

    def offset(self, indices: Sequence[Expr]) -> Expr:
        """How many elements from the first this one lies."""
        return sum((position * stride for position, stride in zip(indices, self.strides, strict=True)), ZERO)

    def indices(self, offset: Expr) -> tuple[Expr, ...]:
        """The inverse of `offset`, for a row-major buffer."""
        return unflatten(offset, self.shape)

    def contains(self, indices: Sequence[Expr]) -> Expr:
        return all_of(test for i, extent in zip(indices, self.shape) for test in (at_most(0, i), less(i, extent)))

    def load(self, *indices: Expr | int) -> Load:
        return Load(self, tuple(map(index, indices)))

    def address(self, *indices: Expr | int) -> Address:
        return Address(self, tuple(map(index, indices)))

    @property
    def whole(self) -> Region:
        return Region(self, (ZERO,) * len(self.shape), self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.scope.value} {self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Region:
    """A box of a buffer: an origin and an extent for each of its dimensions. It may overhang a global tensor."""

    buffer: Buffer
    origin: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """The dimensions whose extent is not 1."""
        return tuple(axis for axis, extent in enumerate(self.extents) if extent is not ONE)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The extents of `axes`."""
        return tuple(extent for extent in self.extents if extent is not ONE)

    @property
    def is_whole(self) -> bool:
        return self == self.buffer.whole

    def may_shift_onto(self, other: Region) -> bool:
        """Whether one element may lie at different offsets in the two, so that a copy between them must read first."""
        if self.buffer is not other.buffer:
            return self.buffer.root is other.buffer.root
        if self.buffer.may_overlap_itself and not self.buffer.root.is_address_space:
            return self != other
        if self.axes == other.axes and all(self.origin[axis] is other.origin[axis] for axis in self.axes):
            return False
        return not self.is_apart_from(other)

    def is_apart_from(self, other: Region) -> bool:
        """Whether they are boxes of one buffer that surely do not meet."""
        spans = zip(self.origin, self.extents, other.origin, other.extents)
        return self.buffer is other.buffer and any((y - x - m).low >= 0 or (x - y - n).low >= 0 for x, m, y, n in spans)

    def with_shape(self, shape: Sequence[Expr]) -> Region:
        """The same origin, with other extents along `axes`."""
        extents = list(self.extents)
        for axis, extent in zip(self.axes, shape, strict=True):
            extents[axis] = extent
        return Region(self.buffer, self.origin, tuple(extents))

    def indices(self, offsets: Sequence[Expr], axes: Sequence[int] | None = None) -> tuple[Expr, ...]:
        """The buffer's indices of the element `offsets` from the origin along `axes`, by default `self.axes`."""
        position = list(self.origin)
        for axis, offset in zip(self.axes if axes is None else axes, offsets, strict=True):
            position[axis] += offset
        return tuple(position)


def constants(values: Sequence[Expr]) -> tuple[int, ...]:
    if not is_static(values):
        raise InternalError(f"{list(values)} should be constants")
    return tuple(value.low for value in values)


def is_always_safe(expr: Expr) -> bool:
    """Whether it may be evaluated whatever the conditions on it: it reads only registers, and those within bounds."""
    loads = (node for node in nodes(expr) if isinstance(node, Load)) if expr.buffers else ()
    return all(load.buffer.scope is Scope.LOCAL and load.buffer.contains(load.args) is TRUE for load in loads)


def is_static(values: Sequence[Expr]) -> bool:
    return all(isinstance(value, Const) for value in values)


def unflatten(offset: Expr, shape: Sequence[Expr | int]) -> tuple[Expr, ...]:
    """Row-major indices. The first is not wrapped, so an offset past the end stays out of bounds."""
    indices = []
    for extent in reversed(shape[1:]):
        indices.append(offset % extent)
        offset //= extent
    return (offset, *reversed(indices)) if shape else ()
