"""The little that the ops ask of an array, the same for PyTorch, NumPy and CuPy."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.torch_op import imported

Array = Any
HALVES = ("bfloat16", "float16")
FLOATS = (*HALVES, "float32")
FP8S = ("float8_e4m3fn", "float8_e5m2")


def is_torch(array: object) -> bool:
    return (torch := imported("torch")) is not None and isinstance(array, torch.Tensor)


def _library(array: object) -> Any:
    """NumPy or CuPy, if the array is theirs."""
    for name in ("numpy", "cupy"):
        if (library := imported(name)) is not None and isinstance(array, library.ndarray):
            return library
    return None


def is_array(value: object) -> bool:
    return is_torch(value) or _library(value) is not None


def dtype_name(dtype: object) -> str:
    return str(dtype.__name__ if isinstance(dtype, type) else dtype).split(".")[-1]


def dtype_of(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def optional_dtype(array: Array) -> str | None:
    return None if array is None else dtype_of(array)


def gpu_of(array: Array) -> int | None:
    if is_torch(array):
        return array.get_device() if array.is_cuda else None
    return array.device.id if _library(array).__name__ == "cupy" else None


def strides_of(array: Array) -> tuple[int, ...]:
    """In elements or in bytes, so good only for comparing with each other."""
    return array.stride() if is_torch(array) else array.strides


def is_contiguous(array: Array) -> bool:
    return array.is_contiguous() if is_torch(array) else array.flags.c_contiguous


def element_strides(array: Array) -> tuple[int, ...]:
    return array.stride() if is_torch(array) else tuple(stride // array.itemsize for stride in array.strides)


def has_strides(array: Array, wanted: Sequence[int]) -> bool:
    """That of an axis with one element is of no account."""
    return all(extent == 1 or got == want for extent, got, want in zip(array.shape, element_strides(array), wanted))


def stridable(array: Array) -> Array:
    """The array if a kernel can follow its strides, and otherwise a copy."""
    follows = is_torch(array) or all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array if follows else array.copy(order="C")


def contiguous(array: Array) -> Array:
    if array is None:
        return None
    if is_torch(array):
        return array.contiguous()
    return array if array.flags.c_contiguous else array.copy(order="C")


def as_rows(array: Array) -> Array:
    """A matrix, with all axes but the last made one. It is a view if the array is contiguous."""
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def empty(like: Array, shape: Sequence[int] | None = None, dtype: str | None = None) -> Array:
    """A contiguous array in the same place as `like`, by default with its shape and dtype."""
    shape = like.shape if shape is None else shape
    if is_torch(like):
        return like.new_empty(shape, dtype=getattr(imported("torch"), dtype) if dtype else None)
    import ml_dtypes

    kind = getattr(ml_dtypes, dtype, dtype) if dtype else like.dtype
    if gpu_of(like) is None:
        return _library(like).empty(shape, kind)
    with like.device:
        return _library(like).empty(shape, kind)


def wants_gradient(*arrays: object) -> bool:
    if (torch := imported("torch")) is not None:
        for array in arrays:
            if array is not None and isinstance(array, torch.Tensor) and array.requires_grad:
                return torch.is_grad_enabled()
    return False


def require(
    op: str, name: str, array: Array, dtypes: Collection[str] | None, shape: Sequence[int | None] | None = None
) -> None:
    """Raises unless the argument is an array of one of these dtypes and of this shape, where None fits any extent."""
    if is_torch(array):
        if array.layout != imported("torch").strided:
            raise ArgumentError(f"{op}: `{name}` must be dense, but its layout is {array.layout}")
    elif _library(array) is None:
        raise ArgumentError(f"{op}: `{name}` must be a PyTorch, NumPy or CuPy array, but is a {type(array).__name__}")
    if dtypes is not None and dtype_of(array) not in dtypes:
        *some, last = dtypes
        wanted = f"{', '.join(some)} or {last}" if some else last
        raise ArgumentError(f"{op}: `{name}` must be {wanted}, but is {dtype_of(array)}")
    if shape is not None and not _fits(array.shape, shape):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ArgumentError(f"{op}: `{name}` must have the shape ({wanted}), but has {tuple(array.shape)}")


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    for got, want in zip(shape, wanted):
        if want is not None and want != got:
            return False
    return len(shape) == len(wanted)


def require_alike(op: str, first: Array, **others: Array) -> None:
    """Autograd sees only PyTorch's tensors, so a NumPy array among them would lose a gradient or fail later."""
    for name, other in others.items():
        if other is not None and type(other) is not type(first) and _library(other) is not _library(first):
            kinds = ["torch" if is_torch(array) else _library(array).__name__ for array in (other, first)]
            raise ArgumentError(
                f"{op}: `{name}` is an array of {kinds[0]}, but the first argument is one of {kinds[1]}"
            )


def share_memory(first: Array, second: Array) -> bool:
    """Whether they may."""
    if is_torch(first):
        return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return _library(first).may_share_memory(first, second)


def refuse_gradient(what: str, *arrays: object) -> None:
    if wants_gradient(*arrays):
        raise ArgumentError(f"{what} has no gradient, but one is required", fix="detach it, or use torch.no_grad()")
