"""Whether a CUDA graph is being captured, and driver calls that are to be no part of one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

from tilewright.cuda import driver

_RELAXED = 2
_STREAMS_KEPT = 64


def capture_test(device: driver.Device) -> Callable[[int], int]:
    """`device.is_capturing`, quick enough for every launch."""
    query = driver.function("cuStreamIsCapturing")

    @functools.lru_cache(_STREAMS_KEPT)
    def question(stream: int) -> tuple[Callable[[], int], c_int]:
        return functools.partial(query, c_void_p.from_param(stream), byref(status := c_int())), status

    def is_capturing(stream: int) -> int:
        ask, status = question(stream)
        return device.is_capturing(stream) if ask() else status.value  # it fails in a thread with no context

    return is_capturing


@contextmanager
def beside_capture(device: driver.Device) -> Iterator[None]:
    """Outside this, an allocation, a release or a load spoils any capture that is in progress, in any thread."""
    mode = c_int(_RELAXED)
    device.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        device.call("cuThreadExchangeStreamCaptureMode", byref(mode))
