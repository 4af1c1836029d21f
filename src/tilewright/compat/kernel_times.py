"""A pytest plugin that times the kernels which tests call, under TileLang or Tilewright, for `tilewright compare`.

A kernel is timed after its test has passed, on the arguments of its first call, so timing cannot change a result.
"""

from __future__ import annotations

import importlib
import json
from collections import defaultdict
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from tilewright.profiler.timing import profiled_kernels

KERNELS_PER_TEST, LAUNCHES = 8, 7
FLUSH_ELEMENTS, FLUSH_KERNEL = 128 << 20, "FillFunctor<short>"

Call = Callable[[], Any]
Record = Callable[[object, Call], Any]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--kernel-times", metavar="FILE", type=Path, required=True, help="gets a line for each test")


def _record_calls(patch: pytest.MonkeyPatch, record: Record) -> None:
    """Has each call of a kernel go to `record(kernel, call)`, which is to make it."""
    tilelang = importlib.import_module("tilelang")
    if "tilewright" in tilelang.__version__:
        from tilewright.runtime.dispatch import Dispatcher

        # Eager calls skip the kernel object, but every call starts at its dispatcher's entry.
        # One that is only a guess comes with a way to find the right one.
        def recording_entry(dispatcher: Dispatcher) -> Callable[..., Any]:
            entry = vars(dispatcher)["entry"]
            return lambda args, look_up=None: look_up(args) if look_up else record(dispatcher, partial(entry, args))

        entry = property(recording_entry, lambda dispatcher, value: vars(dispatcher).update(entry=value))
        patch.setattr(Dispatcher, "entry", entry, raising=False)
        bind = Dispatcher.bind  # which the profiler uses
        patch.setattr(Dispatcher, "bind", lambda own, args: partial(record, own, bind(own, args)))
        return

    def recording(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda own, *a, **k: record(getattr(own, "adapter", own), partial(call, own, *a, **k))

    # TileLang's profiler skips the kernel object, and calls that object's adapter.
    for owner in (tilelang.JITKernel, importlib.import_module("tilelang.jit.adapter").BaseKernelAdapter):
        patch.setattr(owner, "__call__", recording(owner.__call__))


def microseconds(call: Call) -> dict[str, float]:
    """The least time of each GPU kernel that the call launches, by name, with L2 flushed."""
    import torch

    flusher, times = torch.empty(FLUSH_ELEMENTS, dtype=torch.int16, device="cuda"), defaultdict(list)
    for name, time in profiled_kernels(flusher.zero_, call, LAUNCHES):
        if FLUSH_KERNEL not in name:
            times[name].append(time)
    return {name: min(samples) for name, samples in times.items()}


@pytest.hookimpl(wrapper=True)  # type: ignore[untyped-decorator]
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    calls: dict[int, Call] = {}

    def record(kernel: object, call: Call) -> Any:
        if len(calls) < KERNELS_PER_TEST:
            calls.setdefault(id(kernel), call)
        return call()

    with pytest.MonkeyPatch.context() as patch:
        _record_calls(patch, record)
        result = yield
    line = json.dumps({"test": item.nodeid, "kernels": [microseconds(call) for call in list(calls.values())]})
    with item.config.getoption("kernel_times").open("a") as file:
        file.write(line + "\n")
    return result
