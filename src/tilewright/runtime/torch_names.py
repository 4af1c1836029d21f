"""The PyTorch functions that a launch calls. A private one only saves time, and is used only if it is there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.cuda import driver
from tilewright.runtime import capture


def private(torch: Any, path: str, public: Any) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch) or public


def current_stream(torch: Any) -> Callable[[int], int]:
    """The handle of a device's current stream. The public way makes an object, which takes half as long as a launch."""
    return private(torch, "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)


def allocate(torch: Any, ordinal: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=f"cuda:{ordinal}")


def allocator(torch: Any, ordinal: int) -> Callable[..., Any]:
    """Takes a shape, strides and a dtype. The private one skips the dispatcher, but serves only the current device."""
    public = functools.partial(allocate, torch, ordinal)
    return _on_device(torch, ordinal, private(torch, "_C._dynamo.guards._empty_strided_cuda", public), public)


def capture_test(torch: Any, ordinal: int) -> Callable[[], int]:
    """Whether a device's current stream is being captured. The private one is quicker, but serves only the current."""
    stream, asks_driver = current_stream(torch), capture.capture_test(driver.Device(ordinal))

    def public() -> int:
        return asks_driver(stream(ordinal))

    return _on_device(torch, ordinal, private(torch, "_C._cuda_isCurrentStreamCapturing", public), public)


def _on_device(torch: Any, ordinal: int, here: Callable[..., Any], anywhere: Callable[..., Any]) -> Callable[..., Any]:
    if driver.device_count() == 1:
        return here
    current_device = private(torch, "_C._cuda_getDevice", torch.cuda.current_device)
    return lambda *args: (here if current_device() == ordinal else anywhere)(*args)


def dispatch_modes(torch: Any) -> Callable[[], int]:
    """Counts the modes, such as a tracer's, that may be watching operators. No public way rules them out."""
    return getattr(torch._C, "_len_torch_dispatch_stack", None) or (lambda: 1)


def bare_apply(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """For an autograd function's `apply`: what it calls when no `torch.func` transform is at work. Any other stays."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        return getattr(super(torch.autograd.Function, owner), "apply", function)
    return function


def has_dispatch_mode(torch: Any) -> bool:
    return dispatch_modes(torch)() > 0


def dual_level(torch: Any) -> Callable[[], int]:
    """Negative outside forward-mode differentiation. No public way rules that out."""
    return lambda: getattr(torch.autograd.forward_ad, "_current_level", 0)


def has_tangent(torch: Any, values: Iterable[Any]) -> bool:
    if dual_level(torch)() < 0:
        return False
    unpack = torch.autograd.forward_ad.unpack_dual
    return any(isinstance(value, torch.Tensor) and unpack(value).tangent is not None for value in values)


def note_writes(torch: Any) -> Callable[[tuple[Any, ...]], None]:
    """Tells autograd that tensors have changed, so that a backward pass which saved their old values fails."""

    def one_by_one(tensors: tuple[Any, ...]) -> None:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)

    together = private(torch, "_C._increment_version", one_by_one)
    try:
        together(())
    except (TypeError, RuntimeError):  # an older one takes a single tensor
        return one_by_one
    return together
