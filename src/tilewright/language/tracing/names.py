"""A traced function's variables, and what assigning to one means."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from itertools import pairwise
from types import FunctionType
from typing import Any

from tilewright.diagnostics import suggest
from tilewright.ir.dtypes import POINTER
from tilewright.ir.expr import Const
from tilewright.language.buffers.tensors import Array, Tile, Variable, store
from tilewright.language.builder import Builder, error
from tilewright.language.entry.dependencies import recorder
from tilewright.language.tracing.cells import ABSENT, Assignment, Cell, same_if_present, way_out
from tilewright.language.tracing.holders import WHOLE
from tilewright.language.values.naming import named
from tilewright.language.values.scalars import Scalar, folded, is_scalar
from tilewright.language.values.vectors import Vector, VectorVariable, store_lanes


class Undeclared:
    """An eager function's run-time parameter, before the statement that annotates it."""


class Names:
    """One function call's variables. What it lacks comes from `outer`, or from the Python function's own scopes."""

    def __init__(self, builder: Builder, outer: Names | FunctionType, extra: Mapping[str, Any] | None = None) -> None:
        self.builder, self.outer, self.extra = builder, outer, extra or {}
        self.home = builder.block
        self.cells: dict[str, Cell] = {}
        self.nonlocals: set[str] = set()
        self.guards_cells = True
        self.function: FunctionType = outer.function if isinstance(outer, Names) else outer

    def mangled(self, name: str) -> str:
        """What Python makes of a `__private` name within a class."""
        if not name.startswith("__") or name.endswith("__"):
            return name
        scopes = self.function.__qualname__.split(".")
        classes = [scope for scope, inner in pairwise(scopes) if "<locals>" not in (scope, inner)]
        return f"_{classes[-1].lstrip('_')}{name}" if classes else name

    def _visible(self, name: str) -> Assignment | None:
        """The assignment that a read gives. A run-time value from a branch's first side is hidden from its second."""
        if (cell := self.cells.get(name)) is None:
            return None
        hidden = _is_run_time(cell.latest.value) and cell.latest not in cell.possible
        seen = max(cell.possible, key=lambda each: each.time) if hidden else cell.latest
        return None if seen.value is ABSENT else seen

    def get(self, name: str) -> Any:
        if (seen := self._visible(name)) is None:
            return self.outer.get(name) if isinstance(self.outer, Names) else self._from_python(name)
        value, block = seen.value, seen.block
        if not block.is_open and _is_run_time(value) and not (isinstance(value, Array) and block.kind == "role"):
            raise error(
                f"`{name}` was assigned on line {seen.line}, inside a run-time {_BLOCK_NAMES[block.kind]} "
                "that has ended",
                "allocate it before that, or " * isinstance(value, Tile) + way_out(self.builder.node, value),
            )
        self.cells[name].read(same_if_present, seen)
        if value is Undeclared:
            raise error(f"`{name}` is used before its annotation", f"put `{name}: T.Tensor(shape, dtype)` first")
        return value

    def _from_python(self, name: str) -> Any:
        function, dependencies = self.function, recorder()
        code = function.__code__
        if name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            try:
                value = cell.cell_contents
            except ValueError:
                raise error(f"`{name}` has no value yet") from None
            if dependencies and self.guards_cells:
                dependencies.add_cell(cell)
            self.builder.objects.read(cell, WHOLE, value)
            return value
        if name in code.co_varnames or name in code.co_cellvars:
            raise error(f"`{name}` is read before it is assigned")
        if name in self.extra:
            return self.extra[name]
        if name in function.__globals__:
            if dependencies:
                dependencies.add_global(function.__globals__, name)
            self.builder.objects.read(function.__globals__, name, function.__globals__[name])
            return function.__globals__[name]
        if not hasattr(builtins, name):
            raise error(f"`{name}` is not defined", suggest(name, (*self.cells, *function.__globals__)))
        return getattr(builtins, name)

    def _owner(self, name: str) -> Names:
        """The call whose variable an assignment here sets."""
        if name not in self.nonlocals:
            return self
        owner = self
        while isinstance(owner.outer, Names) and (owner is self or name not in owner.cells):
            owner = owner.outer
        return owner

    def bind(self, name: str, value: Any) -> None:
        """Makes the name stand for the value, whatever it held."""
        owner = self._owner(name)
        if name not in owner.cells:
            owner.cells[name] = Cell(self.builder, owner.home)
        owner.cells[name].write(value)

    def assign(self, name: str, value: Any) -> None:
        """`name = value`."""
        old = self._owner(name)._visible(name)
        if isinstance(value, Variable | VectorVariable) and not value._has_name:
            value._has_name = True
        elif old and isinstance(old.value, VectorVariable) and old.block.is_open:
            store_lanes(old.value, value)
            return
        elif old and isinstance(old.value, Variable) and old.block.is_open and is_scalar(value):
            store(old.value._place(), value)
            return
        else:
            value = by_value(name, value)
        self.bind(name, value)


_BLOCK_NAMES = {"kernel": "kernel", "role": "T.ws block", "branch": "branch", "loop": "loop", "parallel": "loop"}


def by_value(name: str, value: Any) -> Any:
    """A run-time scalar as it is now, under a name. Any other value is itself."""
    if isinstance(value, Vector):
        return Vector([Scalar(named(name, lane._read())) for lane in value._lanes])
    if not isinstance(value, Scalar) or value._expr.dtype is POINTER:
        return value
    return folded(Scalar(named(name, value._read())))


def _is_run_time(value: Any) -> bool:
    return isinstance(value, Tile | Vector) or (isinstance(value, Scalar) and not isinstance(value._expr, Const))
