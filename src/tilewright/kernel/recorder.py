"""Watches one call of a function of GPU tensors, and writes the straight-line Python that repeats it.

For a product of `t0` and the transpose `t1`, with the constants `k0`, `k1`, ... that is

    try:
        (t0, t1, ) = values
        x0 = t0.data_ptr()
        x1 = t1.data_ptr()
        fits = looks_alike(t0, t1) and ... and x0 % 16 == k0 and x0 and x1 % 16 == k1 and x1
    except Exception:
        fits = False
    if not fits: return MISS
    stream = current_stream(0)
    t2 = empty(k3, k4, k5)
    x2 = t2.data_ptr()
    k6(stream, x0, x1, x2)
    return t2
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.cuda import driver
from tilewright.kernel.eager import MISS
from tilewright.runtime import binding, plan, shortcut, torch_names
from tilewright.runtime.dispatch import Dispatcher, scratch_sizes
from tilewright.runtime.generated import define, tuple_text
from tilewright.runtime.lookalikes import exact_test

_LOOKS = {"shape", "ndim", "dtype", "device", "layout", "is_cuda", "requires_grad", "stride", "is_contiguous"}
_LOOKS |= {"get_device", "promote_types", "__len__"}
"""These answer alike for tensors of the same looks."""
_REPEATABLE = {"T", "mT", "reshape", "swapaxes", "__getitem__", "contiguous", "to", "float", "sum", "new_zeros"}
_REPEATABLE |= {"relu", "gelu", "silu"}
"""These change no argument, and the looks of their results follow from those of their arguments."""
_CONSTANTS = (type(None), type(...), bool, int, float, str, slice, torch.dtype)


@dataclass
class _Tensor:
    """One that the call was given or has made."""

    number: int
    real: torch.Tensor
    """Held, so that no other gets its id or its memory."""
    base: _Tensor | None = None
    """For a view: the one whose memory it shows."""
    pending: tuple[Any, Sequence[Any], Mapping[str, Any]] | None = None
    """For a view that nothing has needed yet: the call that makes it. A launch needs only its address."""
    layout: tuple[str, str] | None = None
    """For one that the call allocated: the constants that hold its shape and strides."""
    is_named: bool = False
    has_address: bool = False


class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """`values` are the call's arguments. It sees all that PyTorch is asked, and heeds it while it is `current()`."""

    def __init__(self, values: Sequence[Any], current: Callable[[], object]) -> None:
        super().__init__()
        self._current, self._count = current, len(values)
        self._tensors: dict[int, _Tensor] = {}
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._tests: list[str] = []
        for number, value in enumerate(values):
            if not isinstance(value, torch.Tensor):  # it is known to be equal, but so are 1, 1.0 and True
                self._tests.append(
                    f"(t{number} is {self._constant(value)} or repr(t{number}) == {self._constant(repr(value))})"
                )
            elif (first := self._tensors.setdefault(id(value), _Tensor(number, value))).number != number:
                self._tests.append(f"t{number} is t{first.number}")
        self._given = list(self._tensors.values())
        self._ordinal = self._given[0].real.get_device()
        self._is_repeatable = all(tensor.real.get_device() == self._ordinal for tensor in self._given)
        looks_alike = self._constant(exact_test(torch, [tensor.real for tensor in self._given]))
        self._tests.append(f"{looks_alike}({', '.join(f't{tensor.number}' for tensor in self._given)})")
        self._tests += ["not dispatch_modes()", f"grad_mode() is {torch.is_grad_enabled()}", shortcut.same_arch()]
        self._tests.append(f"{self._constant(torch_names.dual_level(torch))}() < 0")
        self._tests.append(f"autocast('cuda') is {torch.is_autocast_enabled('cuda')}")
        if torch.is_autocast_enabled("cuda"):
            self.note_setting(lambda: torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cuda"))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not (self._is_repeatable and self._current() is self):
            return result
        name = getattr(func.__self__ if getattr(func, "__name__", "") == "__get__" else func, "__name__", "")
        if name in _LOOKS:
            self._is_repeatable = all(id(tensor) in self._tensors for tensor in _tensors_in(args))
        elif name == "new_empty" and result.get_device() == self._ordinal and not result.requires_grad:
            self._note_allocation(result)
        elif name in _REPEATABLE and _count_tensors((args, *kwargs.values())) == 1 and not kwargs.get("inplace"):
            self._note_derived(func, args, kwargs, result)
        elif name == "__setitem__" and _count_tensors(args[1]) == 0 and self._is_own(args[0]):
            self.note_call(func, args, kwargs, result)
        else:
            self._is_repeatable = False
        return result

    def note_setting(self, read: Callable[[], Any], value: Any) -> None:
        self._tests.append(f"{self._constant(read)}() == {self._constant(value)}")

    def note_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """One whose results, if any, are new tensors."""
        text = self._call_text(torch_names.bare_apply(torch, function), args, kwargs)
        if isinstance(result, tuple):
            text = f"{tuple_text(f't{self._add(each).number}' for each in result)} = {text}"
        elif result is not None:
            text = f"t{self._add(result).number} = {text}"
        self._lines.append(text)

    def note_launch(self, dispatcher: Dispatcher, args: Sequence[Any]) -> None:
        """The checks that it passed hold again if its addresses are as aligned, and it writes only the call's own."""
        signature, call = dispatcher.signature, binding.check(dispatcher.signature, args)
        written = [array.owner for at, array in call.arrays.items() if plan.tensors(signature)[at]["written"]]
        has_all_tensors = _count_tensors(args) == len(call.arrays) and call.device == self._ordinal
        if signature["outputs"] or call.copied or not has_all_tensors or not all(map(self._is_own, written)):
            self._is_repeatable = False
            return
        launcher = dispatcher.launcher(driver.Device(self._ordinal), call.guards)
        texts = {f"p{position}": self._address(array.owner) for position, array in call.arrays.items()}
        for number, size_bytes in enumerate(scratch_sizes(launcher, call)):
            self._lines.append(f"scratch{number} = empty({self._constant((size_bytes,))}, (1,), uint8)")
            texts[f"w{number}"] = f"scratch{number}.data_ptr()"
        values = (texts.get(symbol) or self._constant(call.values[symbol]) for symbol in launcher.symbols)
        self._lines.append(f"{self._constant(launcher.issue)}(stream, {', '.join(values)})")

    def finish(self, result: Any) -> Callable[[Sequence[Any]], Any] | None:
        """A function of the arguments, which gives MISS if they or the settings differ. None if there can be none."""
        returned = [self._find(tensor) for tensor in _tensors_in(result)]
        for view in returned:
            if view.base and sum((other.base or other) is view.base for other in returned) == 1:
                self._allocate_as(view, view.base)
        returning = f"return {self._text(result)}"
        if not self._is_repeatable:
            return None
        namespace = shortcut.torch_namespace(torch, self._ordinal) | self._constants | {"MISS": MISS}
        namespace |= {"grad_mode": torch.is_grad_enabled, "autocast": torch.is_autocast_enabled}
        namespace["dispatch_modes"] = torch_names.dispatch_modes(torch)
        reads = [f"{tuple_text(f't{number}' for number in range(self._count))} = values"]
        reads += [f"x{tensor.number} = t{tensor.number}.data_ptr()" for tensor in self._given]
        lines = shortcut.tested(reads, self._tests, "MISS")
        lines += [f"stream = current_stream({self._ordinal})"] * any("(stream, " in line for line in self._lines)
        return define("replay", "values", [*lines, *self._lines, returning], namespace)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"k{len(self._constants)}"] = value
        return name

    def _add(self, real: torch.Tensor) -> _Tensor:
        self._is_repeatable &= isinstance(real, torch.Tensor) and id(real) not in self._tensors
        return self._tensors.setdefault(id(real), _Tensor(self._count + len(self._tensors), real))

    def _find(self, real: torch.Tensor) -> _Tensor:
        if id(real) not in self._tensors:  # it came from elsewhere
            self._is_repeatable = False
            return self._add(real)
        return self._tensors[id(real)]

    def _is_own(self, real: torch.Tensor) -> bool:
        tensor = self._find(real)
        return (tensor.base or tensor).layout is not None

    def _note_allocation(self, real: torch.Tensor) -> None:
        tensor = self._add(real)
        tensor.layout = shape, strides = self._constant(tuple(real.shape)), self._constant(real.stride())
        self._lines.append(f"t{tensor.number} = empty({shape}, {strides}, {self._constant(real.dtype)})")

    def _note_derived(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        (real,) = _tensors_in((args, *kwargs.values()))
        source = self._find(real)
        if result is real:
            return
        if result.numel() and result.untyped_storage().data_ptr() == real.untyped_storage().data_ptr():
            view = self._add(result)
            view.base, view.pending = source.base or source, (function, args, kwargs)
        else:
            self.note_call(function, args, kwargs, result)

    def _allocate_as(self, view: _Tensor, base: _Tensor) -> None:
        """A result that shows all of an allocation takes its place, unless something needs that as it is."""
        if base.layout and not base.is_named and view.real.numel() == base.real.numel():
            self._constants |= zip(base.layout, (tuple(view.real.shape), view.real.stride()))
            view.number, view.pending = base.number, None

    def _call_text(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        texts = [*map(self._text, args), *(f"{name}={self._text(value)}" for name, value in kwargs.items())]
        return f"{self._constant(function)}({', '.join(texts)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            tensor = self._find(value)
            if tensor.pending:
                self._lines.append(f"t{tensor.number} = {self._call_text(*tensor.pending)}")
            tensor.pending, tensor.is_named = None, True
            return f"t{tensor.number}"
        if type(value) in (tuple, list):
            return (
                tuple_text(map(self._text, value)) if type(value) is tuple else f"[{', '.join(map(self._text, value))}]"
            )
        self._is_repeatable &= isinstance(value, (*_CONSTANTS, torch.Size))
        return self._constant(value)

    def _address(self, real: torch.Tensor) -> str:
        tensor = self._find(real)
        base = tensor.base or tensor
        name, start = f"x{base.number}", base.real.data_ptr()
        if not base.has_address:
            base.has_address = True
            if base.number < self._count:
                skew = self._constant(start % plan.ALIGNMENT_BYTES)
                self._tests += [f"{name} % {plan.ALIGNMENT_BYTES} == {skew}", *[name] * bool(start)]
            else:
                self._lines.append(f"{name} = t{base.number}.data_ptr()")
        return name if real.data_ptr() == start else f"{name} + {self._constant(real.data_ptr() - start)}"


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _count_tensors(value: Any) -> int:
    return len(_tensors_in(value))
