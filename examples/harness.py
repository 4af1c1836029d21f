"""What every example does around its kernel: choose where to run, make arrays there, and check the answer.

Examples run on the GPU when there is one and PyTorch can use it. Otherwise, or with --cpu or TILEWRIGHT_SIMULATE set,
they run on NumPy arrays in the interpreter.
"""

import importlib.util
import os
import sys

import ml_dtypes
import numpy as np

from tilewright.cuda import driver, parse_architecture

_generator = np.random.default_rng(0)


def on_gpu():
    if "--cpu" in sys.argv or os.environ.get("TILEWRIGHT_SIMULATE"):
        return False
    if not driver.available() or not importlib.util.find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def has_large_tiles():
    """Hopper has the shared memory for them. The examples' smaller tiles fit every card from Turing on."""
    if on_gpu():
        return driver.current_device().capability[0] == 9
    return parse_architecture(os.environ.get("TILEWRIGHT_SIMULATE") or "sm_90a").capability[0] == 9


def place():
    if on_gpu():
        return f"on the {driver.current_device().name}"
    arch = os.environ.get("TILEWRIGHT_SIMULATE")
    return f"simulated for {arch}" if arch else "in the interpreter"


def array(values, dtype):
    """The values as a tensor on the GPU, or as a NumPy array."""
    if on_gpu():
        import torch

        return torch.from_numpy(np.ascontiguousarray(values)).to("cuda", getattr(torch, dtype))
    return np.ascontiguousarray(values).astype(getattr(ml_dtypes, dtype, dtype))


def random(shape, dtype):
    return array(_generator.standard_normal(shape, np.float32), dtype)


def poisoned(shape, dtype):
    """An output full of NaN, so that an element which is never written fails the check."""
    return array(np.full(shape, np.nan, np.float32), dtype)


def exact(tensor):
    """A float64 NumPy copy, for the reference answer."""
    return tensor.astype(np.float64) if isinstance(tensor, np.ndarray) else tensor.double().cpu().numpy()


def check(title, got, want, tolerance):
    """Exits with a message unless every row is within `tolerance` of its reference, relative to that row's norm."""
    error = np.max(np.linalg.norm(exact(got) - want, axis=-1) / np.maximum(np.linalg.norm(want, axis=-1), 1e-30))
    if not error <= tolerance:
        sys.exit(f"{title}, {place()}: WRONG, the error is {error:.2g} and at most {tolerance:g} is allowed")
    print(f"{title}, {place()}: right (error {error:.1g})")
