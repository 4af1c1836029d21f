"""Runs each program in tests/cases in every mode. Its `case()` gives a kernel, arguments and the exact results."""

import importlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.support.modes import every_mode, run_on_device

CASES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))


@every_mode
@pytest.mark.parametrize("name", CASES)
def test_case(name, mode):
    with mode.active():
        kernel, arguments, results = importlib.import_module(f"tests.cases.{name}").case()
    want = {at: value.copy() for at, value in enumerate(arguments) if isinstance(value, np.ndarray)} | results
    mode.run(kernel, *arguments)
    for at, value in want.items():
        np.testing.assert_array_equal(arguments[at], value, err_msg=f"argument {at}", strict=True)


@pytest.mark.parametrize("dtype", [np.int64, np.float32, ml_dtypes.bfloat16])
def test_moving_to_a_device_keeps_strides_and_alignment(dtype):
    whole = np.arange(70).reshape(7, 10).astype(dtype)
    want = whole.copy()
    want[2:5, 3:7] *= 2

    def double(window, empty):
        assert window.stride() == (1, 10) and empty.shape == (0, 4)
        assert (window.data_ptr() - 23 * whole.itemsize) % 16 == 0
        return window.mul_(2)

    result = run_on_device("cpu", double, whole[2:5, 3:7].T, np.zeros((0, 4), dtype))
    np.testing.assert_array_equal(whole, want)
    np.testing.assert_array_equal(result, want[2:5, 3:7].T, strict=True)


@pytest.mark.parametrize("stray", [-1, 4, 24], ids=["before", "between rows", "after"])
def test_guard_bands_catch_a_stray_write(stray):
    def write(window):
        window.as_strided((1,), (1,), window.storage_offset() + stray).fill_(1)

    with pytest.raises(AssertionError, match="outside argument 0"):
        run_on_device("cpu", write, np.zeros((3, 10), np.float32)[:, :4])
