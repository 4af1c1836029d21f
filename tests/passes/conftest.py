import ml_dtypes
import numpy as np
import pytest


@pytest.fixture
def numbers():
    """Small whole numbers, so that products and sums are exact in any order."""
    rng = np.random.default_rng(0)
    return lambda dtype, *shape: rng.integers(-2, 3, shape).astype("f4").astype(getattr(ml_dtypes, dtype, dtype))
