"""Kernels as PyTorch custom operators, which is how `torch.compile` keeps a call inside its graph."""

from __future__ import annotations

import itertools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import index
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from tilewright.diagnostics import ArgumentError
from tilewright.ir.dtypes import DTYPES
from tilewright.kernel import keys
from tilewright.runtime import fingerprint, formulas, plan
from tilewright.runtime.contract import Contract, measures
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.plan import Signature
from tilewright.runtime.storage import storage_dtypes, storage_layout

if TYPE_CHECKING:
    from tilewright.kernel.bundle import LoadedKernel
    from tilewright.kernel.compiled import JITKernel
    from tilewright.kernel.jit import JITFunction

_Function = TypeVar("_Function", bound=Callable[..., Any])

enrolled: WeakValueDictionary[str, Any] = WeakValueDictionary()
_serial = itertools.count()
_lock = threading.Lock()
_modules = ModuleType("modules")
_unannounced: list[Callable[..., Any]] = []


def enrol(owner: object) -> str:
    """A name for the object, since the tracer passes only constants to a function that it does not trace."""
    enrolled[token := str(next(_serial))] = owner
    return token


def untraced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the tracer. Until that is loaded, its mark serves."""
    _unannounced.append(function)
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def imported(name: str) -> Any:
    """A module, or None. The tracer would walk through all of `sys.modules`, and fail if another thread imports."""
    return getattr(_modules, name) if _find_module(name) else None


@untraced
def _find_module(name: str) -> bool:
    """It leaves the module in `_modules`, since the tracer cannot take one for a constant result."""
    setattr(_modules, name, module := sys.modules.get(name))
    return module is not None


def _is_traced() -> bool:
    torch = imported("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def tracing_test() -> Callable[[], bool]:
    """The cheapest function that says whether `torch.compile` is reading the caller."""
    with _lock:
        while _unannounced and hasattr(sys.modules.get("torch._dynamo"), "assume_constant_result"):
            sys.modules["torch"].compiler.assume_constant_result(_unannounced.pop())
    return getattr(getattr(sys.modules.get("torch"), "compiler", None), "is_dynamo_compiling", _is_traced)


def call(token: str, args: Sequence[Any]) -> Any:
    import torch

    result = getattr(torch.ops.tilewright, _operator_name(token))(*args)
    return list(result) if isinstance(result, tuple) else result


@untraced
def _operator_name(token: str) -> str:
    return _register(enrolled[token])


def call_function(function: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], owner: str) -> Any:
    """A jitted function under the tracer, which is made to fix every value that the choice of kernel depends on.

    `owner` is the token of the function, or of something that stands in for it with more arguments filled in.
    """
    if not function._eager:
        token = _lazy_kernel(owner, fixed(args), fixed(tuple(kwargs.items())))
        return lambda *given: call(token, given)
    arguments = {**function._defaults, **function._by_name(args, kwargs)}
    static = fixed(tuple((name, arguments[name]) for name in function._static if name in arguments))
    present = tuple(name for name in function._run_time if arguments.get(name) is not None)
    constants = tuple(
        (constant, fixed((arguments[name].shape if field == "shape" else arguments[name].stride())[axis]) * scale)
        for constant, name, field, axis, scale in _sources(owner, static, present)
    )
    token, parameters = _eager_kernel(owner, static, constants)
    return call(token, [arguments[name] for name in parameters])


def fixed(value: Any) -> Any:
    """The value as a constant of the graph."""
    if isinstance(value, tuple):
        return tuple(fixed(item) for item in value)
    if type(value) is float:
        (value,) = {value}  # to hash a float, the tracer fixes it; before PyTorch 2.8 it cannot read `guard_scalar`
    return index(value) if type(value) is int else value


class _Latest:
    """A jitted function's kernel in a compiled graph. PyTorch cannot guard what tracing read, so each call looks."""

    def __init__(self, find: Callable[[], JITKernel], number: int) -> None:
        self._find, self._kernel = find, find()
        self._signature, self._identity = self._kernel._signature, f"{self._kernel._identity} {number}"
        self.token = enrol(self)

    @property
    def _dispatcher(self) -> Dispatcher:
        if (kernel := self._find()) is not self._kernel:
            if _interface(kernel._signature) != _interface(self._signature):
                raise ArgumentError(
                    f"{self._signature['name']}: a value that it read has changed since torch.compile traced the call, "
                    "and with it the kernel's parameters",
                    kernel.prim_func.at,
                    fix="pass that value as an argument, or call torch.compiler.reset() after changing it",
                )
            self._kernel = kernel
        return kernel._dispatcher


def _interface(signature: Signature) -> object:
    """All that a graph assumes of an operator."""
    layouts = [(tensor["dtype"], storage_layout(tensor)) for tensor in plan.tensors(signature).values()]
    return _schema(signature), signature["outputs"], layouts


_latest: dict[str, dict[Hashable, _Latest]] = {}
"""By the kernel that they began with, and then by the call. Two calls that share a kernel now may not later."""


def _follow(call: Hashable, find: Callable[[], JITKernel]) -> str:
    alike = _latest.setdefault(find()._identity, {})
    if call not in alike:
        alike[call] = _Latest(find, len(alike))
    return alike[call].token


@untraced
def _lazy_kernel(token: str, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> str:
    owner = enrolled[token]
    return _follow((token, keys.freeze((args, kwargs))), lambda: owner._traced(args, dict(kwargs))[0])


@untraced
def _sources(token: str, static: tuple[tuple[str, Any], ...], present: tuple[str, ...]) -> tuple[Any, ...]:
    specialisation = enrolled[token]._specialisation(dict(static))
    constants = (name for name, sources in specialisation.outline.constants.items() if sources)
    found = zip(constants, specialisation.sources(dict.fromkeys(present, True)))
    return tuple((name, source.parameter, source.field, source.axis, source.scale) for name, source in found)


@untraced
def _eager_kernel(token: str, static: tuple[tuple[str, Any], ...], constants: tuple[tuple[str, int], ...]) -> Any:
    owner = enrolled[token]

    def find() -> tuple[JITKernel, tuple[str, ...]]:
        return owner._specialisation(dict(static)).kernel(dict(constants))

    return _follow((token, keys.freeze(static), constants), lambda: find()[0]), find()[1]


def operator(kernel: JITKernel) -> Any:
    import torch

    name = _register(kernel)
    return getattr(torch.ops.tilewright, name).default


_registered: dict[str, Any] = {}


def _register(kernel: JITKernel | LoadedKernel | _Latest) -> str:
    """The name depends on the program, because PyTorch's own caches know an operator by its name."""
    import torch

    signature = kernel._signature
    if signature.get("follows_addresses"):
        message = f"{signature['name']} makes tensors from addresses, and a graph cannot know what it reads and writes"
        raise ArgumentError(message, fix="call it from a function decorated with @torch.compiler.disable")
    label = fingerprint.digest(kernel._identity)[:16]
    name = f"kernel_{re.sub(r'[^A-Za-z0-9]', '_', signature['name'])}_{label}"

    def run(*args: Any) -> Any:
        result = kernel._dispatcher.entry(args)
        return tuple(result) if isinstance(result, list) else result

    with _lock:
        if name not in _registered:
            tensors = plan.tensors(signature)
            written = [f"p{i}" for i in plan.inputs(signature) if i in tensors and tensors[i]["written"]]
            # The checks hold the caller to the declared strides, so the graph's compiler must not choose others.
            tag = getattr(torch.Tag, "needs_exact_strides", None)
            options = {"tags": (tag,)} if tag is not None else {}
            defined = torch.library.custom_op(
                f"tilewright::{name}", run, mutates_args=written, schema=_schema(signature), **options
            )
            defined.register_fake(lambda *args: _fake_outputs(signature, args))
            _registered[name] = defined
    return name


def _schema(signature: Signature) -> str:
    def declare(position: int) -> str:
        param = signature["params"][position]
        if param["kind"] == "scalar":
            return {"float": "float", "bool": "bool"}.get(DTYPES[param["dtype"]].kind, "SymInt") + f" p{position}"
        return f"Tensor{f'(a{position}!)' * param['written']}{'?' * (not param['touched'])} p{position}"

    results = ", ".join(["Tensor"] * len(signature["outputs"]))
    returns = results if len(signature["outputs"]) == 1 else f"({results})"
    return f"({', '.join(map(declare, plan.inputs(signature)))}) -> {returns}"


def _fake_outputs(signature: Signature, args: Sequence[Any]) -> Any:
    """Sizes may be symbolic here, so formulas run as Python, whose operators carry them through."""
    import torch

    tensors = plan.tensors(signature)
    given = []
    values: dict[str, Any] = {"operate": formulas.operate, "min": torch.sym_min, "max": torch.sym_max}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for position, value in zip(plan.inputs(signature), args):
        values[f"p{position}"] = value
        if position in tensors and value is not None:
            (extents, strides, _), device = measures(position, tensors[position]), value.device
            values |= zip((*extents, *strides), (*value.shape, *value.stride()))
            given.append(position)

    def evaluate(formula: plan.Formula) -> Any:
        return eval(formulas.python(formula), values)

    for symbol, formula in Contract(signature, given, "device arrays").sizes.items():
        values[symbol] = evaluate(formula)
    outputs = []
    for tensor in (tensors[position] for position in signature["outputs"]):
        shape, strides = (list(map(evaluate, part)) for part in storage_layout(tensor))
        dtype = getattr(torch, storage_dtypes(tensor["dtype"])[0])
        outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
    return None if not outputs else outputs[0] if len(outputs) == 1 else tuple(outputs)
