"""An eager function with its compile-time arguments fixed: one kernel for each set of values of its constants."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.diagnostics import ArgumentError, suggest
from tilewright.ir.program import Program
from tilewright.kernel import keys
from tilewright.kernel.compiled import JITKernel
from tilewright.language.buffers.declarations import TensorType
from tilewright.language.entry.eager import EagerFunction, Source, recording
from tilewright.language.values.scalars import from_extent
from tilewright.runtime import arrays, plan
from tilewright.runtime.generated import define, inlined, tuple_text

MISS: Any = type("missing argument", (), {})()
"""Stands for an argument that was not given, and for a call that was not made."""


class Specialisation:
    """`run` takes a tuple of run-time arguments. It calls their kernel if that is known and right, else gives MISS."""

    def __init__(
        self, function: EagerFunction, static: Mapping[str, Any], make: Callable[[Program], JITKernel]
    ) -> None:
        self._function, self._static, self._make = function, static, make
        with recording(function.function, static.values()) as self._dependencies:
            self.outline = function.outline(static)
        self._kernels: dict[tuple[int, ...], tuple[JITKernel, tuple[str, ...]]] = {}
        self._lock = threading.Lock()
        self._generated_for: object = None
        self.unchanged = keys.watch(self._dependencies)
        self.run: Callable[..., Any] = lambda args: MISS

    def constants(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        """The constants' values: from keywords of their names, or else from the tensors."""
        wanted, parameters = self.outline.constants, self._function.signature.parameters
        for name in arguments:
            if name not in parameters and name not in wanted:
                raise ArgumentError(
                    f"there is no parameter or constant {name!r}", fix=suggest(name, [*parameters, *wanted])
                )
        given = {name: int(arguments[name]) for name in wanted if name in arguments and name not in parameters}
        rest = {name: sources for name, sources in wanted.items() if name not in given}
        for name, sources in rest.items():
            if not any(source.parameter in arguments for source in sources):
                alone = f"{name} is not, by itself, an extent or a stride of any argument: pass {name}=..."
                fix = f"pass {sources[0].parameter}, or {name}=..." if sources else alone
                raise ArgumentError(f"nothing gives the constant {name}", fix=fix)
        found = given | type(self.outline)(rest).solve(lambda name: _geometry(name, arguments.get(name)))
        return {name: found[name] for name in wanted}

    def kernel(self, constants: Mapping[str, int]) -> tuple[JITKernel, tuple[str, ...]]:
        """The kernel, and the names of the parameters that it takes."""
        if (key := tuple(constants.values())) not in self._kernels:
            with recording(self._function.function, self._static.values()) as more:
                traced = self._function.trace(self._static, constants)
            kernel = self._make(traced.program)
            with self._lock:
                self._dependencies.update(more)
                self.unchanged = keys.watch(self._dependencies)
                self._kernels.setdefault(key, (kernel, traced.parameters))
                self.run, self._generated_for = lambda args: MISS, None
        return self._kernels[key]

    def sources(self, arguments: Mapping[str, Any]) -> tuple[Source, ...]:
        """Where each constant's value is, in a call that has given them all."""
        return tuple(
            next(source for source in sources if arguments.get(source.parameter) is not None)
            for sources in self.outline.constants.values()
            if sources
        )

    def speed_up(self, arguments: Mapping[str, Any], parameters: tuple[str, ...]) -> None:
        """Makes `run` serve calls like this one. The kernel's own checks catch a tensor of the wrong rank."""
        sources = self.sources(arguments)
        with self._lock:
            if self._generated_for == (sources, parameters):
                return
            names = {name: f"a{number}" for number, name in enumerate(self._function.run_time)}
            reads = (
                f"{names[source.parameter]}.{'shape' if source.field == 'shape' else 'stride()'}[{source.axis}]"
                + f" * {source.scale}" * (source.scale != 1)
                for source in sources
            )
            known = {key: kernel._dispatcher for key, (kernel, taken) in self._kernels.items() if taken == parameters}
            takes_all = parameters == self._function.run_time
            lines = [
                "try:",
                f"    {tuple_text(names.values())} = args",
                f"    dispatcher = known[{tuple_text(reads)}]",
                "except Exception:",
                "    return MISS",
                f"return dispatcher.entry({'args' if takes_all else tuple_text(names[name] for name in parameters)})",
            ]
            checks, watched = keys.unchanged(self._dependencies)
            watched["MISS"] = MISS
            namespace = watched | {"known": known}
            if len(known) == 1 and takes_all:
                (only,) = known.values()
                if all(_is_checked(source, only.signature, parameters) for source in sources):
                    look_up = define("look_up", "args", lines, namespace)
                    if entry := inlined(only.entry):
                        lines, namespace = list(entry[0]), entry[1] | watched | {"otherwise": look_up}
                    else:
                        namespace |= {"only": only, "look_up": look_up}
                        lines = ["return only.entry(args, look_up)"]
            self.run = define("run", "args", [*checks, "if not unchanged: return MISS", *lines], namespace)
            self._generated_for = (sources, parameters)


def _is_checked(source: Source, signature: plan.Signature, parameters: tuple[str, ...]) -> bool:
    """Whether the kernel refuses any other value there, so that nothing need read it first."""
    tensor = plan.tensors(signature)[plan.inputs(signature)[parameters.index(source.parameter)]]
    return source.field == "shape" and tensor["touched"]


def _geometry(name: str, value: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    if value is None:
        return None
    if isinstance(value, TensorType):  # an annotation, which stands for a tensor when compiling
        shape = [int(extent) for extent in value.shape]
        strides = [int(from_extent(stride)) for stride in value.declared_strides or ()] or list(arrays.row_major(shape))
        if shape and value.element.bits < 8:
            shape[-1], strides[:-1] = shape[-1] // 2, [stride // 2 for stride in strides[:-1]]
        return shape, strides
    if arrays.is_instance(value, "torch", "Tensor"):  # also one with no storage, which is enough to compile
        return value.shape, value.stride()
    if (array := arrays.describe(value)) is None:
        raise ArgumentError(f"{name} needs a tensor, but got a {type(value).__name__}")
    return array.shape, array.strides
