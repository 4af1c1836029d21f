"""Annotations, and small inputs whose sums and products are exact, so that results can be compared for equality."""

import ml_dtypes  # noqa: F401  (it names bfloat16 and the 8-bit floats for NumPy)
import numpy as np
from numpy.testing import assert_array_equal as same

import tilewright.language as T

__all__ = ["count", "floats", "halves", "ints", "same", "small", "zeros"]


def floats(*shape):
    return T.Tensor(shape, "float32")


def halves(*shape):
    return T.Tensor(shape, "float16")


def ints(*shape):
    return T.Tensor(shape, "int32")


def small(*shape, dtype="float32", seed=0):
    """Whole numbers from -3 to 3."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def count(*shape, dtype="int32"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)
