"""Copies, MMAs, reductions and scans, on whole arrays."""

from __future__ import annotations

import math
from copy import copy as duplicate
from typing import Any

import numpy as np

from tilewright.analysis.clusters import ranks_in
from tilewright.diagnostics import ExecutionError
from tilewright.interpreter import elements
from tilewright.interpreter.addresses import AddressSpace
from tilewright.interpreter.machine import Threads
from tilewright.interpreter.synchronization import Mbarrier
from tilewright.ir.buffers import Region, Scope
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.tiles import Copy, Gemm, Reduce, Scan, identity
from tilewright.layout import Layout
from tilewright.nvidia import meaning, sparsity

_SINGLE_THREADED_PRODUCT = 1 << 18


class Tile:
    """A region whose origin and extents are known. A `layout` says which thread moves each element."""

    def __init__(self, lanes: Threads, region: Region, layout: Layout | None = None) -> None:
        self.lanes, self.at, self.dtype = lanes, lanes.at, region.buffer.dtype
        self._axes, self._layout = list(region.axes), layout
        self.place = place = lanes.place(region.buffer)
        origin = [lanes.uniform(start, f"the origin of a tile of {region.buffer.name}") for start in region.origin]
        self.shape = [max(lanes.uniform(side, f"an extent of {region.buffer.name}"), 0) for side in region.extents]
        self.box, inner = [], []
        for start, side, extent in zip(origin, self.shape, place.shape):
            low = max(start, 0)
            high = max(min(start + side, extent), low)
            self.box.append(slice(low, high))
            inner.append(slice(low - start, high - start))
        self.inner = tuple(inner)
        """The part of the tile that is within the buffer."""
        reached = math.prod(side.stop - side.start for side in self.box)
        self.empty, self.clipped = not reached, reached < math.prod(self.shape)
        if self.clipped and region.buffer.scope is not Scope.GLOBAL:
            raise elements.out_of_bounds(lanes, place, self._slices(origin))
        if region.buffer.scope is Scope.GLOBAL:
            elements.note_bounds(lanes, place, self._slices(origin) if self.clipped and self.empty else None)
        if isinstance(place.storage, AddressSpace):
            place.storage.admit(lanes, place, place.offsets(self.box).ravel())

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.bits // 8

    def seen_by(self, visitor: Threads) -> Tile:
        """The same tile in the block that they visit."""
        other = duplicate(self)
        other.lanes, other.place = visitor, visitor.place(self.place.buffer)
        return other

    def _slices(self, origin: list[int]) -> str:
        return f"[{', '.join(f'{start}:{start + side}' for start, side in zip(origin, self.shape))}]"

    def _iterations(self) -> Any:
        """The number of each element within the layout, which may be larger than the tile."""
        if self._layout is None:
            return None
        offsets = np.indices(self.shape)[self._axes]
        return np.ravel_multi_index(tuple(offsets), self._layout.shape, mode="clip")[self.inner].ravel()

    def read(self, copied: bool = False) -> Any:
        """Possibly a live view. Values that are only `copied` may be undefined without harm."""
        place, lanes = self.place, self.lanes
        if self.empty:
            return np.zeros(self.shape, meaning.array_type(self.dtype))
        values = np.asarray(place.gather(place.offsets(self.box))) if place.packed else place.view(self.box)
        outer, lanes.at = lanes.at, self.at
        if place.storage.watch:
            place.storage.watch.read(lanes, place.access(place.offsets(self.box).ravel(), self._iterations()))
        if not place.storage.defined:
            elements.check_defined(lanes, place, values, copied=copied)
        lanes.at = outer
        if not self.clipped:
            return values
        padded = np.zeros(self.shape, values.dtype)
        padded[self.inner] = values
        return padded

    def write(self, values: Any) -> None:
        place, lanes = self.place, self.lanes
        if self.empty:
            return
        values = np.reshape(values, self.shape)[self.inner]
        outer, lanes.at = lanes.at, self.at
        elements.note_write(lanes, place)
        elements.check_result(lanes, place, values)
        if place.storage.watch:
            offsets = place.offsets(self.box).ravel()
            changed = elements.differs(place, offsets, np.ravel(values))
            place.storage.watch.write(lanes, place.access(offsets, self._iterations()), changed, False)
        lanes.at = outer
        if place.packed:
            place.scatter(place.offsets(self.box), values)
        else:
            place.view(self.box)[...] = values


def copy(lanes: Threads, stmt: Copy) -> None:
    source, target = (Tile(lanes, region, stmt.layout) for region in (stmt.source, stmt.target))

    def move() -> None:
        target.write(meaning.convert(source.read(copied=True), source.dtype, target.dtype))

    if stmt.mode == "sync":
        move()
    elif stmt.mode == "async":
        lanes.start("copies", move)
    elif stmt.target.buffer.scope is Scope.GLOBAL:
        lanes.start("stores", move)
        lanes.commit("stores")
    elif stmt.barrier is None:
        raise ExecutionError("a TMA load needs a barrier to count its bytes on")
    else:
        ((barrier, _, _),) = lanes.mbarriers(stmt.barrier)
        barrier.expect(target.size_bytes)
        if not stmt.multicast:
            _start_load(source, target, barrier)
        elif lanes.block.rank == (ranks := ranks_in(stmt.multicast))[0]:
            for visitor, (address,) in (visit for rank in ranks for visit in lanes.visits(rank, stmt.barrier)):
                _start_load(source, target.seen_by(visitor), next(visitor.mbarriers(address))[0])


def _start_load(source: Tile, target: Tile, barrier: Mbarrier) -> None:
    def load() -> None:
        target.write(source.read(copied=True))
        barrier.land(target.size_bytes)

    barrier.start(load)


def gemm(lanes: Threads, stmt: Gemm) -> None:
    a, b, c = (Tile(lanes, region) for region in (stmt.a, stmt.b, stmt.c))
    metadata = stmt.metadata and Tile(lanes, stmt.metadata)
    clear = lanes.uniform(stmt.clear, "whether an MMA clears its accumulator")

    def operand(tile: Tile, transposed: bool) -> Any:
        matrix = meaning.mma_operand(tile.read().reshape(tile.shape[-2:]), tile.dtype)
        return matrix.T if transposed else matrix

    def multiply() -> None:
        left = operand(a, stmt.transpose_a)
        if metadata:
            codes = metadata.read().reshape(metadata.shape[-2:])
            left = sparsity.expanded(left, sparsity.nibbles_of(codes.T if stmt.transpose_metadata else codes), a.dtype)
        product = _matrix_product(left, operand(b, stmt.transpose_b))
        c.write(meaning.add_product(None if clear else c.read().reshape(product.shape), product, c.dtype))

    if stmt.asynchronous:
        lanes.start("mmas", multiply)
        lanes.commit("mmas")
    else:
        # Tensor cores work in order, so an MMA that is awaited ends those before it.
        lanes.wait_for_groups("mmas", 0)
        multiply()


def _matrix_product(a: Any, b: Any) -> Any:
    """In strips too small for BLAS to share among threads, which on a busy machine takes many times longer."""
    (m, k), n = a.shape, b.shape[1]
    rows = math.gcd(m, 1 << max(_SINGLE_THREADED_PRODUCT // max(n * k, 1), 8).bit_length() - 1)
    return (a.reshape(m // rows, rows, k) @ np.ascontiguousarray(b)).reshape(m, n)


def _operands(source: Tile, dtype: DType, operator: str, magnitudes: bool = False) -> tuple[Any, DType, np.ufunc]:
    """The source's values in `dtype`, held in a type in which NumPy can combine them; that type; and the function."""
    values = meaning.convert(source.read(), source.dtype, dtype)
    wide = dtype if dtype.bits >= 32 or dtype.kind == "bool" else FLOAT32 if dtype.is_float else INT32
    values = np.asarray(meaning.convert(values, dtype, wide))
    function = meaning.reducer(operator, wide)
    assert function is not None
    return np.abs(values) if magnitudes else values, wide, function


def reduce(lanes: Threads, stmt: Reduce) -> None:
    source, target = Tile(lanes, stmt.source), Tile(lanes, stmt.target)
    dtype = target.dtype
    values, wide, function = _operands(source, dtype, stmt.operator, stmt.magnitudes)
    start = 0 if stmt.magnitudes and stmt.operator.startswith("max") else identity(stmt.operator, dtype).value
    result = meaning.convert(function.reduce(values, stmt.axis, values.dtype, initial=start), wide, dtype)
    if not stmt.clear:
        result = meaning.operator(stmt.operator, dtype, dtype)(target.read(), np.reshape(result, target.shape))
    target.write(result)


def scan(lanes: Threads, stmt: Scan) -> None:
    source, target = Tile(lanes, stmt.source), Tile(lanes, stmt.target)
    values, wide, function = _operands(source, target.dtype, stmt.operator)
    flipped = (stmt.axis,) if stmt.reverse else ()
    values = np.flip(function.accumulate(np.flip(values, flipped), stmt.axis, values.dtype), flipped)
    target.write(meaning.convert(values, wide, target.dtype))
