"""Sends each call on a GPU to the variant that its arguments need."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from tilewright._forks import forks_delayed
from tilewright.cuda import driver
from tilewright.runtime import binding, formulas, overlaps, plan, shortcut, torch_names
from tilewright.runtime.arrays import HOST, is_instance
from tilewright.runtime.binding import Call
from tilewright.runtime.capture import beside_capture
from tilewright.runtime.frameworks import Framework, Torch, framework_of
from tilewright.runtime.launcher import Launcher
from tilewright.runtime.plan import Guards, Plan, Signature
from tilewright.runtime.storage import storage_dtypes, storage_layout


def as_result(signature: Signature, made: dict[int, Any]) -> Any:
    outputs = [made[position] for position in signature["outputs"]]
    return None if not outputs else outputs[0] if len(outputs) == 1 else outputs


def output_layouts(signature: Signature, call: Call) -> dict[int, tuple[tuple[int, ...], tuple[int, ...], str]]:
    """The shape, strides and array type of each output, by position."""
    layouts = {}
    for position in signature["outputs"]:
        tensor = plan.tensors(signature)[position]
        shape, strides = (
            tuple(formulas.evaluate(entry, call.values) for entry in entries) for entries in storage_layout(tensor)
        )
        layouts[position] = (shape, strides, storage_dtypes(tensor["dtype"])[0])
    return layouts


def written_tensors(signature: Signature, call: Call, reused: Iterable[Any] = ()) -> list[Any]:
    """The PyTorch tensors that a call changes: among its arguments, and among outputs that an earlier one returned."""
    tensors = plan.tensors(signature)
    written = [array.owner for position, array in call.arrays.items() if tensors[position]["written"]]
    return [array for array in (*written, *reused) if is_instance(array, "torch", "Tensor")]


def note_writes(tensors: Sequence[Any]) -> None:
    if tensors:
        torch_names.note_writes(sys.modules["torch"])(tuple(tensors))


def device_of(call: Call) -> int:
    """A call with no tensor argument runs on PyTorch's GPU, if it has one and nothing is being simulated."""
    if call.device is not None:
        return call.device
    torch = sys.modules.get("torch")
    on_gpu = torch and not os.environ.get("TILEWRIGHT_SIMULATE", "").strip() and torch.cuda.is_available()
    return torch.cuda.current_device() if torch and on_gpu else HOST


class Dispatcher:
    """`entry(args)` makes a call. It is a chain of generated functions, one for each variant met, newest first.

    `variant` gives the plan and the cubin for a device and some guards; `on_host` makes a call with host arrays.
    """

    def __init__(
        self,
        signature: Signature,
        variant: Callable[[driver.Device, Guards], tuple[Plan, bytes | driver.Module]],
        on_host: Callable[[Call], Callable[[], Any]],
    ) -> None:
        self.signature, self._variant, self._on_host = signature, variant, on_host
        self._launchers: dict[object, Launcher] = {}
        self._chained: set[object] = set()
        self._lock = threading.Lock()
        self.entry: shortcut.Entry = self._call

    def launcher(self, device: driver.Device, guards: Guards) -> Launcher:
        key = (device, guards, os.environ.get("TILEWRIGHT_ARCH"))
        if key not in self._launchers:
            with forks_delayed(), beside_capture(device):
                self._launchers.setdefault(key, Launcher(device, self.signature, *self._variant(device, guards)))
        return self._launchers[key]

    def _route(self, call: Call) -> tuple[Launcher, Framework] | None:
        if (ordinal := device_of(call)) == HOST:
            return None
        device = driver.Device(ordinal)
        return self.launcher(device, call.guards), framework_of(device, list(call.arrays.values()))

    def _call(self, args: Sequence[Any], otherwise: shortcut.Entry | None = None) -> Any:
        if otherwise:
            return otherwise(args)
        call = binding.check(self.signature, args)
        if (route := self._route(call)) is None:
            return self._on_host(call)()
        launcher, framework = route
        if isinstance(framework, Torch) and {array.framework for array in call.arrays.values()} == {"torch"}:
            key = (launcher, *((position, array.dtype) for position, array in call.arrays.items()))
            with self._lock:
                if key not in self._chained:
                    self.entry = shortcut.checked_entry(launcher, call, framework, self.entry)
                    self._chained.add(key)
        outputs = self._allocate(call, framework)
        _run(launcher, framework, call)
        note_writes(written_tensors(self.signature, call))
        return as_result(self.signature, outputs)

    def bind(self, args: Sequence[Any]) -> Callable[[], Any]:
        call = binding.check(self.signature, args)
        if (route := self._route(call)) is None:
            return self._on_host(call)
        launcher, framework = route
        outputs = self._allocate(call, framework)
        result, written = as_result(self.signature, outputs), written_tensors(self.signature, call, outputs.values())
        owners = (*(array.owner for array in call.arrays.values()), *outputs.values())
        # A tensor may be given other memory, as by `parameter.data = ...`, and the launch still names the old.
        storages = [owner.untyped_storage() for owner in owners if is_instance(owner, "torch", "Tensor")]

        def plainly() -> Any:
            now = framework
            if framework.needs_ordering:  # what a producer has queued, and where, is known only by asking it again
                now = framework_of(launcher.device, list(binding.check(self.signature, args).arrays.values()))
            _run(launcher, now, call)
            note_writes(written)
            return result

        bound = shortcut.bound_entry(launcher, framework, call, result, written, plainly)
        vars(bound)["storages"] = storages
        return bound

    def _allocate(self, call: Call, framework: Framework) -> dict[int, Any]:
        outputs = {}
        for position, layout in output_layouts(self.signature, call).items():
            outputs[position], call.values[f"p{position}"] = framework.empty(*layout)
        return outputs


def scratch_sizes(launcher: Launcher, call: Call) -> list[int]:
    values = call.values | {"sm_count": launcher.device.sm_count}
    return [max(formulas.evaluate(size, values), 0) for size in launcher.plan["scratch_bytes"]]


def _run(launcher: Launcher, framework: Framework, call: Call) -> None:
    stream, values = framework.stream(), call.values | {"sm_count": launcher.device.sm_count}
    with ExitStack() as stack:
        for number, size_bytes in enumerate(scratch_sizes(launcher, call)):
            values[f"w{number}"] = stack.enter_context(framework.scratch(size_bytes, stream))
        with framework.ordered(stream):
            for position in call.copied:
                tensor, address = plan.tensors(launcher.signature)[position], values[f"p{position}"]
                first, end = (address + formulas.evaluate(offset, values) for offset in overlaps.reach(tensor))
                room = stack.enter_context(framework.scratch(end - first + overlaps.COPY_ALIGNMENT_BYTES, stream))
                start = room + (first - room) % overlaps.COPY_ALIGNMENT_BYTES
                launcher.device.copy(start, first, end - first, stream)
                values[f"p{position}"] = start + address - first
            launcher.run(stream, values)
