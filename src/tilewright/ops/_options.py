"""Checks of the ops' options, in a form that `torch.compile` can trace when their values are symbolic."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.torch_op import imported
from tilewright.ops._arrays import refuse_gradient


def plain(op: str, name: str, value: Any, wanted: str = "a number") -> Any:
    """A Python number or a tracer's stand-in for one, also from a NumPy scalar or an array of no dimensions."""
    if isinstance(value, (int, float)):
        return value
    if (torch := imported("torch")) is not None and isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    if getattr(value, "ndim", None) == 0:
        refuse_gradient(f"{op}'s `{name}`", value)
        return plain(op, name, value.item(), wanted)
    shown = repr(value) if value is None or isinstance(value, str) else f"a {type(value).__name__}"
    raise ArgumentError(f"{op}: `{name}` must be {wanted}, but is {shown}")


def integer(op: str, name: str, value: Any, least: int | None = None) -> Any:
    if isinstance(number := plain(op, name, value), float):
        if not number.is_integer():
            raise ArgumentError(f"{op}: `{name}` must be a whole number, but is {number}")
        number = int(number)
    if least is not None and number < least:
        raise ArgumentError(f"{op}: `{name}` must be at least {least}, but is {number}")
    return number


def positive(op: str, name: str, value: Any, or_zero: bool = False) -> float:
    number = plain(op, name, value)
    if not ((number >= 0 if or_zero else number > 0) and number < math.inf):
        raise ArgumentError(f"{op}: `{name}` must be {'at or ' * or_zero}above zero and finite, but is {number}")
    return float(number)


def one_of(op: str, name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{op}: `{name}` must be one of {', '.join(choices)}, but is {value!r}")


def axis_of(op: str, axis: Any, array: Any) -> int:
    """The axis, counted from the front."""
    if not -array.ndim <= (axis := integer(op, "axis", axis)) < array.ndim:
        raise ArgumentError(f"{op}: there is no axis {axis} in an array of shape {tuple(array.shape)}")
    return axis % array.ndim
