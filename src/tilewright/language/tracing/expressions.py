"""Evaluates Python expressions. They differ from Python's only where a run-time value must be true or false."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from types import FunctionType, MethodType
from typing import Any, ClassVar

from tilewright.diagnostics import ProgramError, warn
from tilewright.ir.arithmetic import negate
from tilewright.language.buffers.tensors import Tile, Variable
from tilewright.language.builder import Builder, error, here
from tilewright.language.control import branches, loops
from tilewright.language.entry.dependencies import recorder
from tilewright.language.tracing.names import Names
from tilewright.language.values.scalars import Scalar, binary, is_scalar, keeping_kind, to_condition, unwrap, wrap
from tilewright.language.values.vectors import each_lane, is_vector

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
_BINARY = {kind: getattr(operator, f"__{name}__") for kind, name in OPERATORS.items()}
_UNARY: dict[type, Any] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert}


def _contains(item: Any, items: Any) -> Any:
    if isinstance(item, Scalar):
        return reduce(operator.or_, (item == candidate for candidate in items), False)
    if isinstance(items, tuple | list) and any(map(branches.is_run_time, items)) and is_scalar(item):
        return _contains(Scalar(unwrap(item)), items)
    return item in items


def _not(value: Any) -> Any:
    return wrap(negate(to_condition(value))) if isinstance(value, Scalar) else not value


_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: _contains,
    ast.NotIn: lambda item, items: _not(_contains(item, items)),
}


def _folding(builtin: Any, combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if kwargs or not any(isinstance(item, Scalar) for item in items):
            return keeping_kind(builtin(items, **kwargs), *items)
        return reduce(combine, items)

    return call


def _converting(builtin: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and branches.is_run_time(args[0]):
            return args[0] if builtin is int and args[0]._expr.dtype.is_integer else args[0].astype(builtin)
        return keeping_kind(builtin(*args, **kwargs), *args)

    return call


def _range(*bounds: Any) -> Any:
    return loops.serial(*bounds) if any(map(branches.is_run_time, bounds)) else range(*bounds)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(min): _folding(min, lambda a, b: binary("min", a, b)),
    id(max): _folding(max, lambda a, b: binary("max", a, b)),
    id(all): _folding(all, branches.And),
    id(any): _folding(any, branches.Or),
    **{id(kind): _converting(kind) for kind in (int, float, bool)},
}
"""Stand-ins for the builtins that would ask a run-time value for a Python one."""


def _check_comparison(kind: ast.cmpop, left: Any, right: Any) -> None:
    tile, other = (left, right) if isinstance(left, Tile) else (right, left)
    if isinstance(tile, Tile) and is_scalar(other) and not isinstance(kind, ast.Is | ast.IsNot):
        fix = f"compare an element, such as `{tile.name}[{', '.join('0' * tile.ndim)}]`"
        if not isinstance(kind, ast.Eq | ast.NotEq):
            raise error(f"`{tile.name}` is a buffer, so it cannot be compared with a number", fix)
        warn(f"`{tile.name}` is a buffer, so it never equals a number", here(), fix)


def current_value(value: Any) -> Any:
    """A variable's value now, which later stores do not change."""
    return Scalar(value._read()) if isinstance(value, Variable) and value._has_name else value


class Evaluator:
    _methods: ClassVar[dict[type, Callable[..., Any]]] = {}

    def __init__(self, builder: Builder, names: Names) -> None:
        self.builder, self.names, self.objects = builder, names, builder.objects
        self.function_names = names
        """Where `:=` assigns, even from within a comprehension."""

    def visit(self, node: ast.AST) -> Any:
        kind = type(node)
        if (method := self._methods.get(kind)) is None:
            if (method := getattr(type(self), f"_{kind.__name__}", None)) is None:
                self.builder.node = node  # type: ignore[assignment]
                raise error(f"{_REFUSED.get(kind.__name__, kind.__name__)} cannot be used in a kernel")
            self._methods[kind] = method
        return method(self, node)

    def tested(self, node: ast.expr) -> Any:
        """Evaluates what is to be true or false."""
        return self.objects.tested(self.visit(node))

    def iterated(self, node: ast.expr) -> Any:
        return self.objects.iterated(self.visit(node))

    def operate(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if not (isinstance(left, Tile) or isinstance(right, Tile)) or isinstance(left, str):
            return self.objects.call(operation, (left, right))
        if not all(is_scalar(side) or is_vector(side) for side in (left, right)):
            raise error("operators work on single elements, not on whole tiles", "use a T.Parallel loop")
        return each_lane(operation, left, right)

    def named(self, node: ast.expr, target: ast.expr | None) -> Any:
        """Evaluates `node`, telling what it makes that it will be called `target`."""
        if isinstance(node, ast.Tuple) and isinstance(target, ast.Tuple) and _count(node.elts) == len(target.elts):
            return tuple(self._before_stores(*pair) for pair in zip(node.elts, target.elts))
        return self._Call(node, names_in(target)) if isinstance(node, ast.Call) else self.visit(node)

    def _before_stores(self, node: ast.expr, target: ast.expr) -> Any:
        value = self.named(node, target)
        between_items = isinstance(node, ast.Subscript) and isinstance(target, ast.Subscript)
        return Scalar(value._read()) if between_items and isinstance(value, Variable) else current_value(value)

    def assign(self, target: ast.expr, value: Any, afresh: bool = False) -> None:
        raise NotImplementedError

    def child(self) -> Evaluator:
        inner = type(self)(self.builder, Names(self.builder, self.names))
        inner.function_names = self.function_names
        return inner

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        self.builder.node = node
        return self.names.get(node.id)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        self.builder.node = node
        if type(owner) is int and node.attr in ("value", "dtype", "astype"):  # TileLang's extents are constants
            owner = Scalar(unwrap(owner))
        if dependencies := recorder():
            dependencies.add_attribute(owner, node.attr)
        return self.objects.attribute(owner, self.names.mangled(node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.visit(node.value), self.visit(node.slice)
        self.builder.node = node
        return self.objects.item(owner, key)

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.iterated(node.value)
            else:
                values.append(self.visit(node))
        return values

    def _List(self, node: ast.List) -> list[Any]:
        return self.objects.made(self.items(node.elts))

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.items(node.elts))

    def _Set(self, node: ast.Set) -> set[Any]:
        return self.objects.made(set(self.items(node.elts)))

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            result.update(self._mapping(value) if key is None else {self.visit(key): self.visit(value)})
        return self.objects.made(result)

    def _mapping(self, node: ast.expr) -> Any:
        return self.objects.call(dict, (self.visit(node),))

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(self.items(node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.visit(node.value)
        if node.conversion >= 0:
            value = self.objects.call({"s": str, "r": repr, "a": ascii}[chr(node.conversion)], (value,))
        return self.objects.call(format, (value, self.visit(node.format_spec) if node.format_spec else ""))

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        value = self.named(node.value, node.target)
        self.builder.node = node.target
        self.function_names.assign(node.target.id, value)
        return self.function_names.get(node.target.id)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.tested(node.operand)
        self.builder.node = node
        return _UNARY.get(type(node.op), _not)(value)

    def _BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # a long sum leans left, and would overflow the stack
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = current_value(self.visit(chain[-1].left))
        for link in reversed(chain):
            right = self.visit(link.right)
            self.builder.node = link
            value = self.operate(_BINARY[type(link.op)], value, right)
        return value

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        value = self.visit(node.values[0])
        for operand in node.values[1:]:
            value = branches.short_circuit(
                isinstance(node.op, ast.And), self.objects.tested(value), self._later(operand)
            )
        return value

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(link: int, left: Any) -> Any:
            right = current_value(self.visit(node.comparators[link]))
            self.builder.node = node
            _check_comparison(node.ops[link], left, right)
            holds = self.objects.call(_COMPARISONS[type(node.ops[link])], (left, right))
            if link + 1 == len(node.ops):
                return holds
            return branches.short_circuit(True, holds, lambda: from_link(link + 1, right))

        return from_link(0, current_value(self.visit(node.left)))

    def _IfExp(self, node: ast.IfExp) -> Any:
        if branches.is_run_time(test := self.tested(node.test)):
            return branches.choose(test, self._later(node.body), self._later(node.orelse))
        taken, other = (node.body, node.orelse) if test else (node.orelse, node.body)
        value = self.visit(taken)
        return branches.as_if_chosen(value, self._later(other)) if isinstance(test, Scalar) else value

    def _later(self, node: ast.expr) -> Callable[[], Any]:
        return lambda: self.tested(node)

    def _Call(self, node: ast.Call, hint: tuple[str, ...] = (), function: Any = None) -> Any:
        function = function or self.visit(node.func)
        if function is branches.if_then_else and _count(node.args) == 3 and not node.keywords:
            return branches.choose(self.visit(node.args[0]), *map(self._later, node.args[1:]))
        args = self.items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            kwargs.update({keyword.arg: self.visit(keyword.value)} if keyword.arg else self._mapping(keyword.value))
        if isinstance(function, FunctionType | MethodType) and (dependencies := recorder()):
            dependencies.add_value(function)
        builder = self.builder
        builder.node, builder.hint = node, hint
        try:
            result = self.objects.call(_BUILTINS.get(id(function), function), args, kwargs)
        except TypeError:
            _check_arguments(function, args, kwargs)
            raise
        builder.node, builder.hint = node, ()
        return result

    def _comprehend(
        self, generators: Sequence[ast.comprehension], element: Callable[[Evaluator], Any]
    ) -> Iterator[Any]:
        inner = self.child()

        def level(depth: int) -> Iterator[Any]:
            if depth == len(generators):
                yield element(inner)
                return
            for item in inner.iterated(generators[depth].iter):
                inner.assign(generators[depth].target, item, afresh=True)
                if all(map(inner.tested, generators[depth].ifs)):
                    yield from level(depth + 1)

        return self.objects.made(level(0))

    def _GeneratorExp(self, node: ast.GeneratorExp | ast.ListComp | ast.SetComp) -> Iterator[Any]:
        return self._comprehend(node.generators, lambda inner: inner.visit(node.elt))

    def _ListComp(self, node: ast.ListComp) -> list[Any]:
        return self.objects.made(list(self._GeneratorExp(node)))

    def _SetComp(self, node: ast.SetComp) -> set[Any]:
        return self.objects.made(set(self._GeneratorExp(node)))

    def _DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        pairs = self._comprehend(node.generators, lambda inner: (inner.visit(node.key), inner.visit(node.value)))
        return self.objects.made(dict(pairs))


_REFUSED = {
    "Try": "`try`",
    "TryStar": "`try`",
    "ClassDef": "`class`",
    "Global": "`global`",
    "Match": "`match`",
    "Yield": "`yield`",
    "YieldFrom": "`yield`",
    "Await": "`await`",
    "AsyncFunctionDef": "`async`",
}


def _check_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """If the arguments do not suit a function of the language, says what it takes."""
    if not isinstance(function, FunctionType) or not function.__module__.startswith("tilewright.language"):
        return
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as mismatch:
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        fix = f"it takes ({', '.join(map(str, bare))})"
        raise WrongArguments(f"T.{function.__name__}: {mismatch}", here(), fix) from None


class WrongArguments(ProgramError, TypeError):
    """It is a `TypeError` too, as Python's own would be."""


def _count(items: Sequence[ast.expr]) -> int | None:
    return None if any(isinstance(item, ast.Starred) for item in items) else len(items)


def names_in(target: ast.expr | None) -> tuple[str, ...]:
    items = target.elts if isinstance(target, ast.Tuple | ast.List) else [target] if target else []
    return tuple(item.id if isinstance(item, ast.Name) else "" for item in items)
