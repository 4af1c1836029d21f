"""Zeroed device memory for the counters of persistent kernels, which each call leaves zero again."""

from __future__ import annotations

import threading
from ctypes import byref, c_int, c_void_p

from tilewright.cuda import driver

_CHUNK_BYTES = 1 << 18
_LINE_BYTES = 128
_RELAXED_CAPTURE, _NON_BLOCKING = 2, 1
STREAM_PER_THREAD = 2

_lock = threading.Lock()
_free: dict[driver.Device, tuple[int, int]] = {}


def _take(device: driver.Device, size_bytes: int) -> int:
    """Never given back: a captured graph may use it for as long as the process lives."""
    with _lock:
        start, end = _free.get(device, (0, 0))
        if end - start < size_bytes:
            start = _zeroed(device, chunk_bytes := max(size_bytes, _CHUNK_BYTES))
            end = start + chunk_bytes
        _free[device] = (start + size_bytes, end)
        return start


def _zeroed(device: driver.Device, size_bytes: int) -> int:
    """In relaxed mode and on a stream of its own, so that a graph capture in progress neither records it nor breaks."""
    mode, stream = c_int(_RELAXED_CAPTURE), c_void_p()
    device.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        address = device.allocate(size_bytes)
        device.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        device.memset(address, 0, size_bytes, stream.value or 0)
        device.synchronize(stream.value)
        device.call("cuStreamDestroy", stream)
    finally:
        device.call("cuThreadExchangeStreamCaptureMode", byref(mode))
    return address


class Counters:
    """One variant's counter buffers on one device. Calls on one stream cannot overlap, so they share a set."""

    def __init__(self, device: driver.Device, sizes_bytes: list[int]) -> None:
        self._device = device
        self._sizes_bytes = [-(-size // _LINE_BYTES) * _LINE_BYTES for size in sizes_bytes]
        self._by_stream: dict[object, tuple[int, ...]] = {}
        self._query = driver.function("cuStreamIsCapturing")

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if self._query(c_void_p(stream), byref(status)):
            return self._device.is_capturing(stream)
        return status.value != 0

    def addresses(self, stream: int) -> tuple[int, ...]:
        # The default stream cannot be captured. A graph may be replayed on any stream, beside any other call.
        if stream and self.is_capturing(stream):
            return self._fresh()
        key = (stream, threading.get_ident()) if stream == STREAM_PER_THREAD else stream
        return self._by_stream.get(key) or self._by_stream.setdefault(key, self._fresh())

    def _fresh(self) -> tuple[int, ...]:
        return tuple(_take(self._device, size) for size in self._sizes_bytes)
