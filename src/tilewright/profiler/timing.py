"""How long a function takes on the GPU."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilewright.cuda import driver
from tilewright.diagnostics import TilewrightError, suggest, warn
from tilewright.runtime import targets

_SUMMARIES: dict[str, Callable[[list[float]], Any]]
_SUMMARIES = {"mean": statistics.fmean, "median": statistics.median, "min": min, "max": max, "all": list}
BACKENDS = ("event", "cupti", "cudagraph")
_FLUSH_BYTES = 256 << 20
_MOST_RUNS = 10_000

Timer = Callable[[Callable[[], Any], int], tuple[list[float], float]]
"""Runs a function some times. Gives each run's milliseconds, and those of all with the flushes between them."""


class Span(NamedTuple):
    """One kernel, as a profiler saw it."""

    start: float
    end: float
    stream: int
    name: str


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn()` takes, with the L2 cache flushed before each run. With no GPU in use, wall time.

    `warmup` and `rep` are budgets in milliseconds; `_n_warmup` and `_n_repeat` give counts instead. `backend` is
    "event" (from the first launch to the end of the last), "cudagraph" (the same, without the host's delays) or
    "cupti" (the sum of the kernels' own times). The result is the `return_mode` of the runs, or else their `quantiles`.
    """
    require_choice("backend", backend, BACKENDS)
    require_choice("return_mode", return_mode, tuple(_SUMMARIES))
    if not callable(fn):
        raise TilewrightError(f"do_bench needs a function, not a {type(fn).__name__}", fix="write lambda: kernel(x)")
    if min(_n_warmup, _n_repeat) < 0:
        raise TilewrightError(f"do_bench cannot make {min(_n_warmup, _n_repeat)} runs")
    quantiles = [] if quantiles is None else [quantiles] if isinstance(quantiles, float) else list(quantiles)
    if not all(0 <= quantile <= 1 for quantile in quantiles):
        raise TilewrightError(f"quantiles lie between 0 and 1, but do_bench got {quantiles}")
    fn()  # compiles, and starts CUDA if it is going to
    on_gpu = targets.in_use()
    if on_gpu and backend != "event" and "torch" not in sys.modules:
        raise TilewrightError(f"the {backend!r} backend needs PyTorch", fix="import torch, or use backend='event'")
    if on_gpu and backend == "cudagraph":
        fn = _graphed(fn)
    with _event_timer() if on_gpu else _wall_timer() as timer:
        trials = 5 if on_gpu else 1
        each = 0.0 if _n_warmup and _n_repeat else max(timer(fn, trials)[1] / trials, 1e-3)
        for _ in range(_n_warmup or min(int(warmup / each), _MOST_RUNS)):
            fn()
        count = _n_repeat or min(max(int(rep / each), 1), _MOST_RUNS)
        times = (_kernel_times(fn, count) if on_gpu and backend == "cupti" else None) or timer(fn, count)[0]
    if not quantiles:
        return _SUMMARIES[return_mode](times)
    values = [_quantile(sorted(times), quantile) for quantile in quantiles]
    return values[0] if len(values) == 1 else values


def require_choice(name: str, word: str, choices: tuple[str, ...]) -> None:
    if word not in choices:
        raise TilewrightError(f"{name} is {word!r}, and not one of {choices}", fix=suggest(str(word), choices))


def _quantile(ordered: list[float], quantile: float) -> float:
    place = quantile * (len(ordered) - 1)
    below, above = ordered[int(place)], ordered[min(int(place) + 1, len(ordered) - 1)]
    return below + (above - below) * (place % 1)


@contextmanager
def _wall_timer() -> Iterator[Timer]:
    def once(fn: Callable[[], Any]) -> float:
        start = time.perf_counter()
        fn()
        return (time.perf_counter() - start) * 1000

    yield lambda fn, count: (times := [once(fn) for _ in range(count)], sum(times))


@contextmanager
def _event_timer() -> Iterator[Timer]:
    device, torch, cupy = targets.current_device(), sys.modules.get("torch"), sys.modules.get("cupy")
    size_bytes = max(_FLUSH_BYTES, 2 * device.l2_bytes)
    if torch and torch.cuda.is_initialized():  # which may hold all the free memory in its own pool
        kept = torch.empty(size_bytes, dtype=torch.uint8, device=f"cuda:{device.ordinal}")
        address, owned, stream = kept.data_ptr(), 0, torch.cuda.current_stream(device.ordinal).cuda_stream
    else:
        address = owned = device.allocate(size_bytes)
        stream = cupy.cuda.get_current_stream().ptr if cupy else 0

    def timer(fn: Callable[[], Any], count: int) -> tuple[list[float], float]:
        pairs = [(driver.Event(device), driver.Event(device)) for _ in range(count)]
        (first := driver.Event(device)).record(stream)
        # The host must stay ahead of the GPU, so nothing but the calls themselves is in this loop.
        fill, record = (driver.library().typed(name) for name in ("cuMemsetD8Async", "cuEventRecord"))
        with device.current():
            for start, end in pairs:
                driver.check(fill(address, 0, size_bytes, stream) or record(start.handle, stream), "timing")
                fn()
                driver.check(record(end.handle, stream), "timing")
        return [end.milliseconds_since(start) for start, end in pairs], pairs[-1][1].milliseconds_since(first)

    try:
        yield timer
    finally:
        device.free(owned)


def _graphed(fn: Callable[[], Any]) -> Callable[[], Any]:
    torch = sys.modules["torch"]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return graph.replay


def _kernel_times(fn: Callable[[], Any], count: int) -> list[float]:
    torch = sys.modules["torch"]
    flushed = torch.empty(_FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")
    kernels = profiled_kernels(flushed.bitwise_not_, fn, count)
    if not (times := times_between_flushes([(name, microseconds / 1000) for name, microseconds in kernels])):
        warn("CUPTI recorded no kernel, so do_bench times with events instead")
    return times


def profiled_kernels(flush: Callable[[], Any], fn: Callable[[], Any], count: int) -> list[tuple[str, float]]:
    """The name and the microseconds of each kernel in `count` runs of `flush` and then `fn`, as they started."""
    torch = sys.modules["torch"]
    flushed = torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            flush()
            flushed.record()  # or a dependent launch would start under the flush
            fn()
        torch.cuda.synchronize()
    on_device = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return own_times(Span(e.time_range.start, e.time_range.end, e.device_resource_id, e.name) for e in on_device)


def own_times(spans: Iterable[Span]) -> list[tuple[str, float]]:
    """A dependent launch starts under the kernel before it on its stream. That time counts once, for the earlier."""
    busy_until: dict[int, float] = {}
    times = []
    for start, end, stream, name in sorted(spans):
        start = max(start, busy_until.get(stream, start))
        busy_until[stream] = max(start, end)
        times.append((name, busy_until[stream] - start))
    return times


def times_between_flushes(kernels: Sequence[tuple[str, float]]) -> list[float]:
    """Each run's total, from the names and times of all kernels in order. The first kernel is a flush."""
    if not kernels or "bitwise_not" not in kernels[0][0]:
        return []
    runs: list[float] = []
    for name, milliseconds in kernels:
        if name == kernels[0][0]:
            runs.append(0)
        else:
            runs[-1] += milliseconds
    return runs if any(runs) else []
