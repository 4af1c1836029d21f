"""`T.prim_func` and `T.macro`, and the steps from a Python function to a program."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any, TypeVar

from tilewright._forks import forks_delayed
from tilewright.diagnostics import Function, Position, ProgramError, plainly_reported
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import UINT8
from tilewright.ir.expr import Var
from tilewright.ir.traverse import effects
from tilewright.language import dtypes
from tilewright.language.buffers.address_spaces import in_address_spaces
from tilewright.language.buffers.declarations import Pointer, declare
from tilewright.language.buffers.tensors import Array
from tilewright.language.builder import Builder, OtherBlockSize, building, error
from tilewright.language.prim_funcs import PrimFunc
from tilewright.language.tracing.names import Names, Undeclared
from tilewright.language.tracing.objects import Objects
from tilewright.language.tracing.source import definition, remember_text, surroundings
from tilewright.language.tracing.statements import InlineFunction, Tracer, blaming_user

Result = TypeVar("Result")


def plain_function(function: Any, decorator: str) -> FunctionType:
    if not isinstance(function := inspect.unwrap(function), FunctionType):
        raise error(f"{decorator} needs a Python function, not {type(function).__name__}")
    return function


@contextmanager
def tracing(function: FunctionType, around: Mapping[str, Any], kind: type[Tracer] = Tracer) -> Iterator[Tracer]:
    builder = Builder(function.__name__, function.__code__.co_filename)
    builder.node, builder.objects = definition(function), Objects(builder)
    with forks_delayed(), building(builder), blaming_user(builder):
        yield kind(builder, Names(builder, function, around))


def traced(function: FunctionType, around: Mapping[str, Any], run: Callable[[Tracer], Result]) -> Result:
    block_sizes: dict[int, int] = {}
    while True:
        with suppress(OtherBlockSize), tracing(function, around) as tracer:
            tracer.builder.block_sizes = block_sizes
            return run(tracer)


def annotation_of(function: FunctionType, name: str, around: Mapping[str, Any]) -> Any:
    """A parameter's annotation, evaluated if it was postponed or quoted."""
    annotation = function.__annotations__.get(name)
    while type(annotation) is str:
        with suppress(ProgramError):
            return annotation if annotation in ("int", "float", "bool") else dtypes.dtype(annotation)
        cells = {}
        for free, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):
                cells[free] = cell.cell_contents
        annotation = eval(annotation, {**function.__globals__, **around, **cells})
    return annotation


def finish(builder: Builder, params: Sequence[Buffer | Var | Pointer], returned: Any) -> PrimFunc:
    results = _results(returned, builder.results)
    distinct = list(dict.fromkeys(results))
    params, outputs = [*params, *distinct], [len(params) + distinct.index(result) for result in results]
    assert builder.node is not None
    at = Position(builder.file, builder.node.lineno)
    body = builder.close()
    used = effects(*body).uses
    resolved = tuple(_resolved(builder, param, used) if isinstance(param, Pointer) else param for param in params)
    body = in_address_spaces(builder, body)
    marks = tuple(dict.fromkeys(pair for pair in builder.marks if pair[0] in resolved))
    program = PrimFunc(
        builder.name,
        resolved,
        body,
        tuple(outputs),
        tuple(builder.scratch),
        options=builder.options,
        at=at,
        marks=marks,
    )
    known = {*program.sizes, *resolved}
    for buffer in builder.scratch:
        builder.sizes_used.update({var: buffer.at for extent in buffer.shape for var in extent.variables})
    for var, used_at in builder.sizes_used.items():
        if var not in known:
            fix = "make each T.dynamic once, and use that object" if var.name in (s.name for s in known) else None
            raise ProgramError(f"the size `{var.name}` is in no parameter's shape or strides", used_at, fix)
    return program


def _results(returned: Any, made: Sequence[Buffer]) -> list[Buffer]:
    values = [] if returned is None else returned if isinstance(returned, tuple | list) else [returned]
    for value in values:
        if not (isinstance(value, Array) and value._buffer in made):
            raise error(f"a program can only return tensors made by T.empty, not `{value}`")
    results = [value._buffer for value in values]
    for buffer in made:
        if buffer not in results:
            fix = "return it, or use T.alloc_global for scratch"
            raise ProgramError(f"`{buffer.name}` is made by T.empty but not returned", buffer.at, fix)
    return results


def _resolved(builder: Builder, pointer: Pointer, used: frozenset[Var]) -> Buffer | Var:
    if pointer.buffer is None:
        return pointer.var if pointer.var in used else Buffer.of(pointer.var.name, (0,), UINT8, Scope.GLOBAL)
    builder.marks.append((pointer.buffer, "pointer"))
    if pointer.var in used:
        builder.addresses[pointer.buffer] = pointer.var
    return pointer.buffer


@plainly_reported
def prim_func(func: Callable[..., Any] | None = None, *, private: bool = False) -> Any:
    """Traces the function at once into a program. It may return tensors made by `T.empty`.

    Each parameter is annotated as a tensor or with a dtype, in the signature or by a statement of its own.
    """
    if func is None:
        return prim_func
    function = plain_function(func, "T.prim_func")
    around, node = surroundings(function), definition(function)

    def run(tracer: Tracer) -> PrimFunc:
        builder, declared = tracer.builder, dict[str, Buffer | Var | Pointer]()
        tracer.names.guards_cells = False  # they are the factory's own variables
        if node.args.vararg or node.args.kwarg:
            raise error("a program cannot take *args or **kwargs")
        args = {arg.arg: arg for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)}
        bare = args.keys() - function.__annotations__
        statements = (s for s in (ast.walk(node) if bare else ()) if isinstance(s, ast.AnnAssign) and s.value is None)
        in_body = {getattr(stmt.target, "id", "") for stmt in statements} & bare

        def add(name: str, annotation: Any) -> None:
            if name in declared:
                raise error(f"`{name}` is annotated twice")
            declared[name], value = declare(name, annotation)
            tracer.names.bind(name, value)

        for name, arg in args.items():
            builder.node = arg  # type: ignore[assignment]
            if name in in_body:
                tracer.names.bind(name, Undeclared)
            else:
                add(name, annotation_of(function, name, around))
        tracer.on_annotation = lambda name, annotation: add(name, tracer.visit(annotation)) if name in in_body else None
        returned = tracer.run(node.body)
        builder.node = node
        for name in args.keys() - declared.keys():
            raise error(f"the statement that annotates `{name}` was not reached", "annotate it whatever else holds")
        return finish(builder, [declared[name] for name in args], returned)

    return traced(function, around, run)


class Macro:
    is_traced = True

    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        remember_text(function)

    @functools.cached_property
    def _inline(self) -> InlineFunction:
        return InlineFunction(definition(self._function), self._function, inspect.signature(self._function))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._inline(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def macro(func: Function | None = None) -> Any:
    """Makes a function that is traced in place wherever a kernel calls it.

    Scalars pass by value and buffers by reference. A parameter annotated `T.Ref` aliases a variable or an element.
    """
    if func is None:
        return macro
    return func if isinstance(func, InlineFunction | Macro) else Macro(plain_function(func, "T.macro"))


def meta_class(cls: type) -> type:
    """Makes a macro of each plain method that stores to an element, so that it may branch and loop at run time."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and not name.startswith("__"):
            parts = ast.walk(definition(method))
            if any(isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store) for part in parts):
                setattr(cls, name, Macro(method))
    return cls
