"""Compares results, tolerating a fraction of wrong elements."""

from __future__ import annotations

from typing import Any

from tilewright.diagnostics import TilewrightError
from tilewright.runtime.arrays import is_instance


class MismatchError(TilewrightError, AssertionError):
    """Two results differ by more than was allowed."""


def _widened(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Both as floats of one library on one device, and that library."""
    if is_instance(a, "torch", "Tensor") and is_instance(b, "torch", "Tensor"):
        import torch

        narrow = all(x.is_floating_point() and x.element_size() <= 4 for x in (a, b))
        return *(x.detach().to(a.device, torch.float32 if narrow else torch.float64) for x in (a, b)), torch
    import numpy as np

    def on_host(x: Any) -> Any:
        if is_instance(x, "torch", "Tensor"):
            return x.detach().cpu().double().numpy()
        return np.asarray(x.get() if is_instance(x, "cupy", "ndarray") else x).astype(np.float64)

    return on_host(a), on_host(b), np


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 0.01,
    atol: float = 0.001,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    base_name: str = "the first",
    ref_name: str = "the second",
) -> bool:
    """Raises an AssertionError if more than that ratio of elements differ by over `atol + rtol * abs(tensor_b)`."""
    a, b, library = _widened(tensor_a, tensor_b)
    if tuple(a.shape) != tuple(b.shape):
        raise MismatchError(f"{base_name} has shape {tuple(a.shape)}, but {ref_name} has {tuple(b.shape)}")
    wrong = ~library.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan).reshape(-1)
    count, total = int(wrong.sum()), len(wrong)
    summary = f"{count} of {total} elements differ between {base_name} and {ref_name} (rtol {rtol}, atol {atol})"
    if verbose:
        print(summary)
    if count > total * max_mismatched_ratio:
        import numpy as np

        first = int((wrong * 1).argmax())
        place = tuple(map(int, np.unravel_index(first, tuple(a.shape))))
        values = f"{float(a.reshape(-1)[first]):g} against {float(b.reshape(-1)[first]):g}"
        raise MismatchError(f"{summary}, where {max_mismatched_ratio:.2%} may; the first is at {place}: {values}")
    return True
