"""Traces functions that are called directly on tensors. This is the front end's interface to `jit`:

    if is_eager(function):
        eager = EagerFunction(function)           # when decorating, while the enclosing functions still run
        static = {...}                            # every argument whose name is not in `eager.run_time`
        with recording(function, static.values()) as dependencies:
            outline = eager.outline(static)       # once for each `static`
            constants = outline.solve(geometry)   # or the user's keywords, for the names in `outline.constants`
            traced = eager.trace(static, constants)
        # `traced.program` takes the arguments named in `traced.parameters`, then its outputs
    else:
        with recording(function, arguments) as dependencies:
            program = function(*args, **kwargs)

The program is good for as long as each of `dependencies.watches` holds.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, Literal, cast

from tilewright._records import Value
from tilewright.diagnostics import ArgumentError, ProgramError, TilewrightError
from tilewright.ir.buffers import Buffer
from tilewright.ir.expr import Var
from tilewright.ir.program import Program
from tilewright.language import dtypes
from tilewright.language.buffers.declarations import Pointer, declare, declares_parameter
from tilewright.language.builder import Builder, error
from tilewright.language.entry.dependencies import Dependencies, recording
from tilewright.language.entry.programs import annotation_of, finish, plain_function, plainly_reported, traced, tracing
from tilewright.language.tracing.names import Names, Undeclared
from tilewright.language.tracing.source import definition, surroundings
from tilewright.language.tracing.statements import Tracer, blaming_user

__all__ = ["Dependencies", "EagerFunction", "Outline", "Source", "Traced", "is_eager", "recording"]


def is_eager(function: Callable[..., Any]) -> bool:
    """Whether the function is itself the program, and not a factory that returns one."""
    try:
        plain = plain_function(function, "jit")
        node = definition(plain)
    except ProgramError:
        return False
    statements = list(_statements(node.body))
    for inner in statements:
        if isinstance(inner, ast.FunctionDef) and any(_last_name(d) == "prim_func" for d in inner.decorator_list):
            return False
    heads = [item.context_expr for stmt in statements if isinstance(stmt, ast.With) for item in stmt.items]
    if any(_last_name(head) in ("Kernel", "ClusterKernel") for head in heads):
        return True
    return bool(EagerFunction(plain).run_time)


def _statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """A function's own statements at any depth, not those of the functions it defines."""
    stack = list(body)
    while stack:
        yield (stmt := stack.pop())
        if not isinstance(stmt, ast.FunctionDef):
            stack += (*getattr(stmt, "body", ()), *getattr(stmt, "orelse", ()))


def _head(node: ast.expr) -> ast.expr:
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node


def _last_name(node: ast.expr) -> str:
    return getattr(head := _head(node), "attr", None) or getattr(head, "id", "")


class Source(Value):
    """Where a constant's value is: `scale` times this entry of a parameter's shape or strides."""

    parameter: str
    field: Literal["shape", "strides"]
    axis: int
    scale: int
    rank: int


class Outline(Value):
    constants: Mapping[str, tuple[Source, ...]]
    """Each `T.const` name, with the places where it stands alone. The first whose tensor is not `None` counts.
    One that has none must be given by a keyword."""

    def solve(self, geometry: Callable[[str], tuple[Sequence[int], Sequence[int]] | None]) -> dict[str, int]:
        """The constants' values. `geometry(name)` is that argument's shape and its strides in elements, or `None`."""
        values = {}
        for name, sources in self.constants.items():
            for source in sources:
                if (found := geometry(source.parameter)) is None:
                    continue
                if len(found[0]) != source.rank:
                    message = f"`{source.parameter}` needs {source.rank} dimensions, but it has shape {tuple(found[0])}"
                    raise ArgumentError(message)
                values[name] = int(found[source.field == "strides"][source.axis]) * source.scale
                break
            else:
                raise ArgumentError(f"the constant `{name}` comes from `{sources[0].parameter}`, which is None")
        return values


class Traced(Value):
    program: Program
    parameters: tuple[str, ...]
    """The run-time parameters that the program takes: those whose annotation was reached, in the signature's order."""


class _Outlined(BaseException):
    """Every parameter has been declared."""


class _Outliner(Tracer):
    """Passes over what needs a constant's value, as `math.gcd(n, 64)` does. The real trace will have the value."""

    def __init__(self, builder: Builder, names: Names) -> None:
        super().__init__(builder, names)
        self.skipped: list[TilewrightError] = []

    def block(self, body: Sequence[ast.stmt]) -> None:
        builder = self.builder
        for node in body:
            state = builder.block, builder.file, builder.calls
            try:
                with blaming_user(builder):
                    super().block([node])
            except TilewrightError as fault:
                if not builder.symbols:
                    raise
                builder.block, builder.file, builder.calls = state
                self.skipped.append(fault)


class EagerFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function: FunctionType = plain_function(function, "jit")
        self._node, self._around = definition(self.function), surroundings(self.function)
        self.signature = inspect.signature(self.function)
        self._in_signature = {name: found for name in self.signature.parameters if (found := self._annotation(name))}
        self._in_body = {
            stmt.target.id
            for stmt in _statements(self._node.body)
            if isinstance(stmt, ast.AnnAssign) and stmt.value is None and isinstance(stmt.target, ast.Name)
            if stmt.target.id in self.signature.parameters and self._may_declare(stmt.annotation)
        }
        calls = (node for node in ast.walk(self._node) if isinstance(node, ast.Call))
        self._constant_lines = [call.lineno for call in calls if _last_name(call) == "const"]
        self.run_time = tuple(n for n in self.signature.parameters if n in self._in_signature or n in self._in_body)
        """The parameters that are passed at each launch, in order. The others are compile-time values."""

    def _annotation(self, name: str) -> Any:
        with suppress(NameError, AttributeError, SyntaxError, TypeError):  # a compile-time value's may be anything
            if declares_parameter(found := annotation_of(self.function, name, self._around)):
                return found
        return None

    def _may_declare(self, annotation: ast.expr) -> bool:
        with suppress(ProgramError), tracing(self.function, self._around) as tracer:
            head = tracer.visit(_head(annotation))
            return declares_parameter(head) or (head is dtypes.dtype and isinstance(annotation, ast.Call))
        return True  # it depends on the function's own variables, as in `x: dtype`

    @plainly_reported
    def outline(self, static: Mapping[str, Any]) -> Outline:
        """Runs the body with symbols for its constants, just far enough to see every annotation."""
        declared: dict[str, Any] = {}
        with tracing(self.function, self._around, _Outliner) as tracer, suppress(_Outlined):

            def stop() -> None:
                raise _Outlined

            def stop_unless_constants_follow() -> None:
                if not any(line > getattr(tracer.builder.node, "lineno", 0) for line in self._constant_lines):
                    stop()

            tracer.builder.on_launch = stop
            self._run(tracer, static, declared, on_complete=stop_unless_constants_follow)
        found: dict[str, list[Source]] = {}
        for name in self.run_time:
            tensor = declared.get(name)
            if isinstance(tensor := tensor.buffer if isinstance(tensor, Pointer) else tensor, Buffer):
                for constant, source in _sources(name, tensor, tracer.builder):
                    found.setdefault(constant, []).append(source)
        is_cut_short = len(declared) < len(self.run_time)
        if (
            is_cut_short
            and (skipped := cast(_Outliner, tracer).skipped)
            and found.keys() < {*tracer.builder.symbols.values()}
        ):
            raise skipped[0]
        return Outline({name: tuple(found.get(name, ())) for name in (*found, *tracer.builder.symbols.values())})

    @plainly_reported
    def trace(self, static: Mapping[str, Any], constants: Mapping[str, int]) -> Traced:
        def run(tracer: Tracer) -> Traced:
            builder, declared = tracer.builder, dict[str, Any]()
            builder.constants = constants
            returned = self._run(tracer, static, declared)
            names = tuple(name for name in self.run_time if name in declared)
            builder.node = self._node
            return Traced(finish(builder, [declared[name] for name in names], returned), names)

        return traced(self.function, self._around, run)

    def _run(
        self,
        tracer: Tracer,
        static: Mapping[str, Any],
        declared: dict[str, Any],
        on_complete: Callable[[], None] = lambda: None,
    ) -> Any:
        builder, names = tracer.builder, tracer.names
        builder.is_eager = True

        def add(name: str, annotation: Any) -> None:
            if name in declared and name not in self._in_signature:
                raise error(f"`{name}` is annotated twice")
            declared[name], value = declare(name, annotation)
            names.bind(name, value)
            if len(declared) == len(self.run_time) and not any(isinstance(p, Pointer) for p in declared.values()):
                on_complete()

        def on_annotation(name: str, annotation: ast.expr) -> None:
            if name in self._in_body:
                add(name, tracer.visit(annotation))

        for name, parameter in self.signature.parameters.items():
            if name in self._in_body:
                names.bind(name, Undeclared)
            elif name in self._in_signature:
                add(name, self._in_signature[name])
            elif name in static or parameter.default is not parameter.empty:
                names.bind(name, static.get(name, parameter.default))
            else:
                raise ArgumentError(f"`{self.function.__name__}` needs a value for `{name}`")
        tracer.on_annotation = on_annotation
        return tracer.run(self._node.body)


def _sources(name: str, tensor: Buffer, builder: Builder) -> Iterator[tuple[str, Source]]:
    rank, packed = len(tensor.shape), max(8 // tensor.dtype.bits, 1)
    for axis, extent in enumerate(tensor.shape):
        if isinstance(extent, Var) and extent in builder.symbols:
            yield builder.symbols[extent], Source(name, "shape", axis, packed if axis == rank - 1 else 1, rank)
    for axis, stride in enumerate(tensor.declared_strides or ()):
        if isinstance(stride, Var) and stride in builder.symbols:
            yield builder.symbols[stride], Source(name, "strides", axis, 1 if axis == rank - 1 else packed, rank)
