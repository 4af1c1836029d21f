"""Clocks. Each gives the median seconds of one call, over a burst of about `burst` seconds."""

import statistics
import time
from functools import cache

import torch

FLUSH_BYTES, FLUSH_SECONDS = 256 << 20, 1e-4
CYCLES_PER_SECOND = 2e9
HOST_CALLS = 200  # few enough that the launch queue never fills, which would make the host wait for the GPU


def wait(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()


@cache
def _flusher():
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def _flushed_launches(call, count, lead=0.0):
    """Each launch's time, and the host's for one. The GPU first idles `lead` seconds a launch, so as never to wait."""
    flusher = _flusher()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    torch.cuda._sleep(int(count * lead * CYCLES_PER_SECOND))
    began = time.perf_counter()
    for start, end in events:
        flusher.zero_()
        start.record()
        call()
        end.record()
    queued = time.perf_counter() - began
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e-3 for start, end in events], queued / count


def on_device(call, device, burst):
    """The GPU's time, with L2 flushed before each launch. On the CPU, where the suite is tested, the wall time."""
    if device.type != "cuda":
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    time.sleep(3 * burst)  # a card that never rests meets its power limit and slows down
    times, on_host = _flushed_launches(call, 2)
    count = min(max(3, round(burst / max(min(times) + FLUSH_SECONDS, on_host))), HOST_CALLS // 4)
    return statistics.median(_flushed_launches(call, count, lead=on_host)[0])


def on_host(call, device, burst):
    """The host's time to issue a call, without waiting for it."""
    samples, deadline = [], time.perf_counter() + burst
    while not samples or time.perf_counter() < deadline:
        began = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        samples.append((time.perf_counter() - began) / HOST_CALLS)
        wait(device)
    return statistics.median(samples)
