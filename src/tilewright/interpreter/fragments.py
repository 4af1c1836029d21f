"""A fragment as an instruction sees it in a kernel as written: each thread's registers, by the fragment's layout."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.interpreter import elements
from tilewright.interpreter.masks import compress
from tilewright.ir.expr import Address
from tilewright.layout import Layout

if TYPE_CHECKING:
    from tilewright.interpreter.machine import Threads


def _offsets(lanes: Threads, first: Address, size_bytes: int) -> Any:
    """For each lane, the elements in the register that holds `first` in its holders, and in those after it."""
    layout, place = lanes.block.kernel.layouts[first.buffer], lanes.place(first.buffer)
    assert isinstance(layout, Layout)
    start = np.asarray(layout.register([lanes.value(position) for position in first.args]))
    shift = 0 if layout.first_thread in lanes.group else lanes.group.start
    held = layout.element(lanes.threads[:, None] - shift, start[..., None] + np.arange(size_bytes // place.dtype.bytes))
    return sum(position * stride for position, stride in zip(held, place.strides))


def read(lanes: Threads, first: Address, size_bytes: int) -> Any:
    return Registers(lanes, first, size_bytes)[...]


def write(lanes: Threads, first: Address, data: Any) -> None:
    place, offsets = lanes.place(first.buffer), _offsets(lanes, first, data.shape[-1])
    active = lanes.mask if lanes.mask is True else lanes.mask[..., None]
    elements.note_write(lanes, place)
    place.scatter(*compress(active, offsets, np.ascontiguousarray(data).view(place.flat.dtype)))


class Registers:
    """For an instruction that works on them later, when its lanes have moved on."""

    def __init__(self, lanes: Threads, first: Address, size_bytes: int) -> None:
        self._place, self._offsets = lanes.place(first.buffer), _offsets(lanes, first, size_bytes)

    def __getitem__(self, _: object) -> Any:
        return np.ascontiguousarray(self._place.gather(self._offsets)).view(np.uint8)

    def __setitem__(self, _: object, data: Any) -> None:
        self._place.scatter(self._offsets.ravel(), data.view(self._place.flat.dtype).ravel())
