import json
from pathlib import Path

import pytest

import tilewright
from tilewright.cli.compare import report

SOURCE = Path(tilewright.__file__).parents[1]

SUITE = """
import numpy as np
import tilelang
import tilelang.language as T

@tilelang.jit
def double(x):
    n = T.const("n")
    x: T.Tensor[[n], T.float32]
    with T.Kernel(1):
        for i in T.Parallel(n):
            x[i] *= 2

def test_passes():
    for n in (5, 5):
        double(ones(n))
    double.compile(n=9).bind(ones(9))()

def test_fails():
    assert double(ones(3)) is not None
"""
ON_THE_CPU = """
from tilewright.compat import kernel_times

ones = lambda n: np.ones(n, "float32")
kernel_times.microseconds = lambda call: call() or {"double": 4.0}
"""
ON_THE_GPU = """
import torch

ones = lambda n: torch.ones(n, device="cuda")
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    def write(arrays, *passing):
        (tmp_path / "test_it.py").write_text(SUITE + arrays)
        records = ({"test": f"test_it.py::{name}", "kernels": [{"a": 2e3}, {"a": 8e3}]} for name in passing)
        (tmp_path / "theirs.jsonl").write_text("".join(f"{json.dumps(record)}\r\n" for record in records))
        monkeypatch.setenv("PYTHONPATH", str(SOURCE))
        monkeypatch.chdir(tmp_path)
        return "compare", "--tilelang-times", "theirs.jsonl", "--slowest", 1, "test_it.py", "-q"

    return write


def test_each_kernel_of_a_passing_test_is_paired_once(command, suite):
    status, output, _ = command(*suite(ON_THE_CPU, "test_passes", "test_fails"))
    assert status == 1 and output.splitlines() == [
        "1 of the 2 tests that pass under TileLang pass under Tilewright",
        "  fails: test_it.py::test_fails",
        "2 kernels run at 1000.00 of TileLang's speed, as a geometric mean. The slowest:",
        "  500.00      4.0 us  double  test_it.py::test_passes",
    ]


@pytest.mark.gpu
def test_kernels_are_timed_on_the_gpu(command, suite):
    status, output, _ = command(*suite(ON_THE_GPU, "test_passes"))
    assert status == 0 and "2 kernels run at" in output and "double" in output


@pytest.mark.parametrize(("text", "message"), [("[1]", "does not hold kernel times"), ("", "no test passed")])
def test_a_file_without_times_is_refused_and_kept(command, suite, tmp_path, text, message):
    arguments = suite(ON_THE_CPU)
    (tmp_path / "theirs.jsonl").write_text(text)
    status, _, errors = command(*arguments)
    assert status == 1 and message in errors and (tmp_path / "theirs.jsonl").read_text() == text


def test_tests_that_call_other_kernels_are_not_paired():
    ours = {"a": [{"m": 3, "n": 5}], "uneven": [{"m": 1}], "ours": []}
    assert list(report(ours, {"a": [{"m": 4}], "uneven": []}, 5))[1:] == [
        "  passes only under Tilewright: ours",
        "  not paired: uneven",
        "1 kernels run at 0.50 of TileLang's speed, as a geometric mean. The slowest:",
        "  0.50      8.0 us  m + n  a",
    ]
