"""A variant loaded on a device, and the straight-line Python that launches it.

For a plan with one launch of `add(p0, p1, n0)` the statements are

    g0 = ((n0 + 255) // 256)
    if g0 > 0:
        if g0 > 2147483647: too_large_0((g0,))
        memory, arguments = frames.launch_0
        pack_0(memory, 0, p0, p1, n0, g0, shape_0, stream)
        if launch(*arguments): retry(arguments)
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import addressof, byref, c_void_p
from typing import Any

from tilewright.cuda import driver
from tilewright.diagnostics import ArgumentError, Position
from tilewright.ir.dtypes import DTYPES
from tilewright.runtime import formulas, plan
from tilewright.runtime.capture import capture_test
from tilewright.runtime.counters import Counters
from tilewright.runtime.formulas import python
from tilewright.runtime.generated import define, indent
from tilewright.runtime.plan import Launch, MapArgument, Plan, Signature, Step

GRID_LIMITS = (2**31 - 1, 65535, 65535)
LAUNCH = "if launch(*arguments): retry(arguments)"
_MAPS_KEPT = 1024
_CODES = {"bool": "?", "float32": "f", "float64": "d", "int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_CODES |= {"int4": "b"}
_UNSIGNED_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}

Arguments = tuple[Any, ...]
"""Those of cuLaunchKernelEx, in forms that ctypes passes on with no conversion. They keep their memory alive."""


def _position(at: tuple[str, int] | None) -> Position | None:
    return Position(*at) if at else None


def _code(argument: plan.Argument) -> str:
    if argument["kind"] == "value":
        return _CODES.get(argument["dtype"]) or _UNSIGNED_CODES[DTYPES[argument["dtype"]].bytes]
    return "128s" if argument["kind"] == "map" else "Q"


class _Site:
    """One launch of a plan. Its frame holds the arguments and then the CUlaunchConfig, so that one pack fills both."""

    def __init__(self, module: driver.Module, step: Launch) -> None:
        self.step, self.function = step, module.function(step["function"])
        self.function.allow_shared_bytes(step["shared_bytes"])
        self._template = driver.launch_config((1,), (step["threads"],), step["shared_bytes"], **plan.attributes(step))
        self._codes = [_code(argument) for argument in step["arguments"]]
        self._config_offset = struct.calcsize(f"@{''.join(self._codes)}0Q")
        rank = len(step["grid"])
        self.shape = bytes(self._template)[4 * rank : driver.LaunchConfig.stream.offset]
        """The part of the configuration between the grid and the stream."""
        self._shared_offset = driver.LaunchConfig.shared_bytes.offset - 4 * rank
        captured = driver.LaunchConfig.from_buffer_copy(self._template)
        captured.attribute_count -= (depends_on_capture := step.get("ordinary_in_graphs", False))
        self.ends = [bytes(config)[driver.LaunchConfig.attributes.offset :] for config in (self._template, captured)]
        """The part after the stream: outside a graph, and in one. It is packed only if the two differ."""
        end = f"{len(self.ends[0])}s" * depends_on_capture
        self.pack = struct.Struct(f"@{''.join(self._codes)}0Q{rank}I{len(self.shape)}sQ{end}").pack_into

    def shape_with(self, shared_bytes: int) -> bytearray:
        struct.pack_into("@I", shape := bytearray(self.shape), self._shared_offset, shared_bytes)
        return shape

    @functools.cached_property
    def resident_blocks(self) -> int:
        return (
            self.function.blocks_per_sm(self.step["threads"], self.step["shared_bytes"]) * self.function.device.sm_count
        )

    def frame(self) -> tuple[memoryview, Arguments]:
        """New memory to pack into, and the arguments that launch from it."""
        table_offset = self._config_offset + ctypes.sizeof(driver.LaunchConfig)
        storage = (ctypes.c_ubyte * (table_offset + 8 * len(self._codes) + 64))()
        skipped = -addressof(storage) % 64
        memory, start = memoryview(storage).cast("B")[skipped:], addressof(storage) + skipped
        memory[self._config_offset : table_offset] = bytes(self._template)
        for number, code in enumerate(self._codes):
            offset = struct.calcsize("@" + "".join(self._codes[: number + 1])) - struct.calcsize(code)
            struct.pack_into("@Q", memory, table_offset + 8 * number, start + offset)
        config, table = (byref(storage, skipped + offset) for offset in (self._config_offset, table_offset))
        return memory, (config, c_void_p.from_param(self.function.handle), table if self._codes else None, None)

    def too_large(self, grid: tuple[int, ...]) -> None:
        name, at = self.step["function"], _position(self.step["at"])
        if self.step["cooperative"] and math.prod(grid) > self.resident_blocks:
            raise ArgumentError(
                f"{name} synchronises its grid, so all {math.prod(grid)} blocks must be resident at once, "
                f"but {self.function.device.name} holds at most {self.resident_blocks} of them",
                at,
                fix="launch no more blocks than `kernel.max_resident_blocks()`, and let each loop over several tiles",
            )
        fix = "put the largest extent first in T.Kernel, or let each block do more"
        raise ArgumentError(f"the grid of {name} is {grid}, but may be at most {GRID_LIMITS[: len(grid)]}", at, fix)


class _Maps(dict[Any, bytes]):
    """Encoded tensor maps, keyed by the address and by whatever else varies between calls."""

    def __init__(self, device: driver.Device, argument: MapArgument) -> None:
        self._device, self._argument = device, argument
        entries = (*argument["extents"], *argument["strides_bytes"])
        self.symbols = [argument["symbol"], *sorted(set().union(*map(formulas.symbols, entries)))]
        self._encoder = functools.lru_cache(_MAPS_KEPT)(self._encoder_for)

    def _encoder_for(self, *sizes: int) -> Callable[[int], bytes]:
        argument, values = self._argument, dict(zip(self.symbols[1:], sizes))
        return driver.tensor_map_encoder(
            argument["dtype"] if DTYPES[argument["dtype"]].bits >= 8 else "uint8",
            [formulas.evaluate(extent, values) for extent in argument["extents"]],
            [formulas.evaluate(stride, values) for stride in argument["strides_bytes"]],
            argument["box"],
            swizzle_bytes=argument["swizzle_bytes"],
        )

    def __missing__(self, key: Any) -> bytes:
        address, *sizes = key if len(self.symbols) > 1 else (key,)
        with self._device.current():
            encoded = self._encoder(*sizes)(address + self._argument["offset_bytes"])
        if len(self) >= _MAPS_KEPT:
            self.clear()
        self[key] = encoded
        return encoded


class _Frames(threading.local):
    """The driver reads a frame after the interpreter lock is released, so each thread has its own."""

    def __init__(self, sites: list[_Site]) -> None:
        for number, site in enumerate(sites):
            setattr(self, f"launch_{number}", site.frame())


def _bits(dtype: str, value: float) -> int:
    return DTYPES[dtype].to_bits(DTYPES[dtype].convert(value))


def _fail(step: plan.Require) -> None:
    raise ArgumentError(f"assertion failed: {step['message']}".removesuffix(": "), _position(step["at"]))


class Launcher:
    """`lines` runs the plan, given `namespace`, a `stream`, and a variable for each parameter, size and scratch."""

    def __init__(self, device: driver.Device, signature: Signature, variant: Plan, code: bytes | driver.Module) -> None:
        self.device, self.signature, self.plan = device, signature, variant
        steps = plan.launches(variant["steps"])
        module = code if isinstance(code, driver.Module) else device.load(code) if steps else None
        self.sites = [_Site(module, step) for step in steps if module]
        self.counters = Counters(device, variant["counter_bytes"]) if variant["counter_bytes"] else None
        self.namespace: dict[str, Any] = {
            "launch": driver.function("cuLaunchKernelEx"),
            "retry": self._retry,
            "frames": _Frames(self.sites),
            "operate": formulas.operate,
            "bits": _bits,
            "sm_count": device.sm_count,
            "counters": self.counters and self.counters.addresses,
            "is_capturing": capture_test(device),
        }
        self.minds_graphs = any(step.get("ordinary_in_graphs") for step in steps)
        """Whether it launches differently while a graph is being captured. `lines` then needs `in_graph`."""
        counts = {"p": len(signature["params"]), "n": len(signature["sizes"]), "w": len(variant["scratch_bytes"])}
        self.symbols = [f"{letter}{number}" for letter, count in counts.items() for number in range(count)]
        self._known = {"sm_count": device.sm_count}
        self.lines = self._plan_lines(self._issuing)
        lines = ["in_graph = stream and is_capturing(stream)"] * self.minds_graphs + self.lines
        self.issue = define("run", ", ".join(("stream", *self.symbols)), lines, self.namespace)
        """Takes a stream, and the value of each of `symbols`."""

    def run(self, stream: int, values: dict[str, Any]) -> None:
        with self.device.current():
            self.issue(stream, *(values[symbol] for symbol in self.symbols))

    def record(self, stream: int, values: dict[str, Any]) -> list[Arguments]:
        """The launches of a call, not issued, in frames that never change.

        They are those for a stream that is not being captured.
        """
        recorded: list[Arguments] = []
        self._recorder(recorded, stream, *(values[symbol] for symbol in self.symbols))
        return recorded

    @functools.cached_property
    def _recorder(self) -> Callable[..., None]:
        def keep(number: int, pack: str) -> list[str]:
            return [f"memory, arguments = sites[{number}].frame()", pack, "recorded.append(arguments)"]

        lines, header = self._plan_lines(keep), ", ".join(("recorded", "stream", *self.symbols))
        return define("record", header, lines, self.namespace | {"sites": self.sites, "in_graph": False})

    def _retry(self, arguments: Arguments) -> None:
        """A launch fails, with no effect, in a thread whose context is another device's or none."""
        with self.device.current():
            status = self.namespace["launch"](*arguments)
        driver.check(status, f"the launch of {self.signature['name']}")

    @staticmethod
    def _issuing(number: int, pack: str) -> list[str]:
        return [f"memory, arguments = frames.launch_{number}", pack, LAUNCH]

    def _plan_lines(self, issue: Callable[[int, str], list[str]]) -> list[str]:
        steps, count = self.plan["steps"], len(self.plan["counter_bytes"])
        lines = [f"{''.join(f'c{number}, ' for number in range(count))}= counters(stream)"] if count else []
        # A call that is refused launches nothing, so where a launch has steps after it, all are checked first.
        if plan.launches(steps[:-1]) or (steps and steps[-1]["kind"] != "launch"):
            return [*self._steps(steps, None, True), *lines, *self._steps(steps, issue, False)]
        return [*lines, *self._steps(steps, issue, True)]

    def _steps(self, steps: list[Step], issue: Callable[[int, str], list[str]] | None, check: bool) -> Iterator[str]:
        for step in steps:
            if step["kind"] == "launch":
                yield from self._launch(step, issue, check)
            elif step["kind"] == "define":
                if isinstance(value := formulas.folded(step["value"], self._known), int):
                    self._known[step["symbol"]] = self.namespace[step["symbol"]] = value
                else:
                    yield f"{step['symbol']} = {python(value)}"
            elif step["kind"] == "repeat":
                yield f"for {step['symbol']} in range({python(step['extent'])}):"
                yield from indent(self._steps(step["body"], issue, check))
            elif step["kind"] == "branch":
                yield f"if {python(step['condition'])}:"
                yield from indent(self._steps(step["then"], issue, check))
                yield "else:"
                yield from indent(self._steps(step["otherwise"], issue, check))
            elif check:
                self.namespace[name := f"fail_{len(self.namespace)}"] = functools.partial(_fail, step)
                yield f"if not {python(step['condition'])}: {name}()"

    def _launch(self, step: Launch, issue: Callable[[int, str], list[str]] | None, check: bool) -> list[str]:
        number, site = next((number, site) for number, site in enumerate(self.sites) if site.step is step)
        extents = [formulas.folded(extent, self._known) for extent in step["grid"]]
        if any(isinstance(extent, int) and extent <= 0 for extent in extents):
            return []
        self.namespace |= {
            f"pack_{number}": site.pack,
            f"shape_{number}": site.shape,
            f"too_large_{number}": site.too_large,
        }
        dynamic = {f"g{axis}": extent for axis, extent in enumerate(extents) if not isinstance(extent, int)}
        grid = [f"g{axis}" if f"g{axis}" in dynamic else str(extent) for axis, extent in enumerate(extents)]
        body = []
        if check:
            limited = zip(grid, GRID_LIMITS)
            excesses = [f"{extent} > {limit}" for extent, limit in limited if extent in dynamic or int(extent) > limit]
            excesses += [f"{' * '.join(grid) or 1} > {site.resident_blocks}"] if step["cooperative"] else []
            body.append(f"if {' or '.join(excesses) or False}: too_large_{number}(({''.join(g + ', ' for g in grid)}))")
        if issue:
            values = [self._argument(f"{number}_{place}", value) for place, value in enumerate(step["arguments"])]
            shape = f"shape_{number}"
            if "needed_shared_bytes" in step:
                self.namespace[shape], shape = site.shape_with, f"{shape}({python(step['needed_shared_bytes'])})"
            packed = ", ".join((*values, *grid, shape, "stream"))
            if step.get("ordinary_in_graphs"):
                self.namespace[f"ends_{number}"] = site.ends
                packed += f", ends_{number}[1 if in_graph else 0]"
            body += issue(number, f"pack_{number}(memory, 0, {packed})")
        if not dynamic:
            return body
        lines = [f"{name} = {python(extent)}" for name, extent in dynamic.items()]
        return [*lines, f"if {' and '.join(f'{name} > 0' for name in dynamic)}:", *indent(body)]

    def _argument(self, label: str, argument: plan.Argument) -> str:
        if argument["kind"] == "map":
            maps = self.namespace.setdefault(f"maps_{label}", _Maps(self.device, argument))
            return f"maps_{label}[{', '.join(maps.symbols)}]"
        if argument["kind"] == "value" and DTYPES[dtype := argument["dtype"]].is_float and dtype not in _CODES:
            return f"bits({dtype!r}, {argument['symbol']})"
        return argument["symbol"]
