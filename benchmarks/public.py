"""Times the kernels that another project's tests call, under Tilewright and under TileLang, and compares the two runs.

    pytest -p benchmarks.public --kernel-times theirs.jsonl
    pytest -p benchmarks.public --kernel-times ours.jsonl -p tilewright.compat
    python -m benchmarks.public ours.jsonl theirs.jsonl

A kernel is timed after its test has passed, on the arguments of its first call, so timing cannot change a result.
"""

import argparse
import json
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest

KERNELS_PER_TEST, LAUNCHES = 8, 7
LISTED_BELOW = 0.8
FLUSH_ELEMENTS, FLUSH_KERNEL = 128 << 20, "FillFunctor<short>"


def pytest_addoption(parser):
    parser.addoption("--kernel-times", metavar="FILE", type=Path, required=True, help="gets a line for each test")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.getoption("kernel_times").write_text("")


def record_calls(patch, record):
    """Has each call of a kernel go to `record(kernel, call)`, which is to make it."""
    import tilelang

    if "tilewright" in tilelang.__version__:
        from tilewright.runtime.dispatch import Dispatcher

        # Eager calls skip the kernel object, but every call starts at its dispatcher's entry.
        def recording_entry(dispatcher):
            entry = vars(dispatcher)["entry"]
            return lambda args: record(dispatcher, partial(entry, args))

        entry = property(recording_entry, lambda dispatcher, value: vars(dispatcher).update(entry=value))
        patch.setattr(Dispatcher, "entry", entry, raising=False)
    else:
        from tilelang.jit.adapter import BaseKernelAdapter

        def recording(call):
            return lambda own, *a, **k: record(getattr(own, "adapter", own), partial(call, own, *a, **k))

        # Its profiler skips the kernel object, and calls that object's adapter.
        for owner in (tilelang.JITKernel, BaseKernelAdapter):
            patch.setattr(owner, "__call__", recording(owner.__call__))


def microseconds(call):
    """The least time of each GPU kernel that the call launches, by name, with L2 flushed."""
    import torch

    flusher, times = torch.empty(FLUSH_ELEMENTS, dtype=torch.int16, device="cuda"), defaultdict(list)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(LAUNCHES):
            flusher.zero_()
            call()
        torch.cuda.synchronize()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and FLUSH_KERNEL not in event.name:
            times[event.name].append(event.device_time)
    return {name: min(samples) for name, samples in times.items()}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    calls = {}

    def record(kernel, call):
        if len(calls) < KERNELS_PER_TEST:
            calls.setdefault(id(kernel), call)
        return call()

    with pytest.MonkeyPatch.context() as patch:
        record_calls(patch, record)
        result = yield
    line = json.dumps(
        {"test": f"{item.path.name}::{item.name}", "kernels": [microseconds(call) for call in list(calls.values())]}
    )
    with item.config.getoption("kernel_times").open("a") as file:
        file.write(line + "\n")
    return result


def read(path):
    return {record["test"]: record["kernels"] for record in map(json.loads, path.read_text().splitlines())}


def compare(ours, theirs):
    """Kernels are paired by their order within a test, so a test must call as many on both sides."""
    both = sorted(ours.keys() & theirs.keys())
    yield f"{len(both)} of the {len(theirs)} tests that pass under TileLang pass under Tilewright"
    yield from (f"  fails: {test}" for test in sorted(theirs.keys() - ours.keys()))
    yield from (f"  passes only under Tilewright: {test}" for test in sorted(ours.keys() - theirs.keys()))
    rows = []
    for test in both:
        if len(ours[test]) != len(theirs[test]) or not all((*ours[test], *theirs[test])):
            yield f"  not paired: {test}"
            continue
        for own, other in zip(ours[test], theirs[test]):
            rows.append((sum(other.values()) / sum(own.values()), sum(own.values()), " + ".join(own), test))
    if rows:
        yield f"{len(rows)} kernels, geometric mean {statistics.geometric_mean(row[0] for row in rows):.2f} of TileLang"
    yield from ("  {:.2f} {:8.1f} us  {}  {}".format(*row) for row in sorted(rows) if row[0] < LISTED_BELOW)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ours", type=Path, help="the times under Tilewright")
    parser.add_argument("theirs", type=Path, help="the times under TileLang")
    options = parser.parse_args()
    print(*compare(read(options.ours), read(options.theirs)), sep="\n")
