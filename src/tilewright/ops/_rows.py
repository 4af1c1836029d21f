"""Ops that work along rows: the norms and softmax."""

from __future__ import annotations

import math

from tilewright.diagnostics import ArgumentError
from tilewright.ops._arrays import FLOATS, Array, require, require_alike
from tilewright.ops._options import axis_of, positive
from tilewright.ops._route import run
from tilewright.ops._tiles import LONGEST_HELD_ROW


def rms_norm(x: Array, weight: Array | None = None, *, eps: float = 1e-6) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis, computed in float32."""
    return _norm("rms_norm", x, weight, None, eps)


def layer_norm(x: Array, weight: Array | None = None, bias: Array | None = None, *, eps: float = 1e-5) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, computed in float32."""
    return _norm("layer_norm", x, weight, bias, eps)


def softmax(x: Array, axis: int = -1) -> Array:
    """Softmax along one axis, computed in float32. Any axis but the last costs a transposing copy."""
    require("softmax", "x", x, FLOATS)
    if (axis := axis_of("softmax", axis, x)) != x.ndim - 1:
        return softmax(x.swapaxes(axis, -1)).swapaxes(axis, -1)
    return _along_rows("softmax", x)


def _along_rows(name: str, x: Array, *others: object) -> Array:
    if x.ndim == 2:
        return run(name, x, *others)
    return run(name, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), *others).reshape(x.shape)


def _norm(op: str, x: Array, weight: Array, bias: Array, eps: float) -> Array:
    require(op, "x", x, FLOATS)
    axis_of(op, -1, x)
    if x.shape[-1] > LONGEST_HELD_ROW:
        raise ArgumentError(f"{op}: a row may have up to {LONGEST_HELD_ROW} elements, but has {x.shape[-1]}")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            require(op, name, vector, FLOATS, x.shape[-1:])
    require_alike(op, x, weight=weight, bias=bias)
    return _along_rows("norm", x, weight, bias, positive(op, "eps", eps, or_zero=True), op == "layer_norm")
