"""The global settings of PyTorch that the ops follow. They hold for its tensors only."""

from __future__ import annotations

from typing import Any

from tilewright.kernel import replay
from tilewright.kernel.torch_op import imported
from tilewright.ops._arrays import FLOATS, Array, dtype_of, is_torch


def allows_tf32(array: Array) -> bool:
    return is_torch(array) and replay.setting(_allows_tf32)


def _allows_tf32() -> bool:
    matmul = imported("torch").backends.cuda.matmul
    # From PyTorch 2.9 on, `fp32_precision` reflects the older switches too, and reading those may raise.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"


def wants_determinism(array: Array) -> bool:
    return is_torch(array) and replay.setting(imported("torch").are_deterministic_algorithms_enabled)


def autocast_dtype(array: Array) -> Any:
    """The dtype of products, if `torch.autocast` is on where the array is. Otherwise None."""
    if not is_torch(array):
        return None
    torch, device = imported("torch"), "cuda" if array.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def narrowed(*arrays: Array) -> tuple[Array, ...]:
    """The operands of a product, as autocast wants them. It leaves quantised ones alone."""
    if (dtype := autocast_dtype(arrays[0])) is None:
        return arrays
    return tuple(array.to(dtype) if is_torch(array) and dtype_of(array) in FLOATS else array for array in arrays)


def widened(array: Array) -> Array:
    """The input of a norm or a softmax, which autocast runs in float32 on a GPU only."""
    return array.float() if autocast_dtype(array) is not None and array.is_cuda else array
