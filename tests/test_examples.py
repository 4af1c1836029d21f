"""Runs each example in every mode. An example checks its own answer, and exits with a message if that is wrong."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.modes import AS_WRITTEN, ON_GPU, every_mode, modes

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = ["add", "rms_norm", "softmax", "gemm", "flash_attention", "stencil", "solver"]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, mode):
        monkeypatch.setattr(sys, "argv", [name] if mode.gpu else [name, "--cpu"])
        with mode.active():
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@every_mode
@pytest.mark.parametrize("name", NAMES)
def test_example(run, name, mode):
    place = "on the " if mode.gpu else f"simulated for {mode.simulate}" if mode.simulate else "in the interpreter"
    output = run(name, mode)
    assert place in output and ": right" in output


@modes(AS_WRITTEN, ON_GPU[0])
def test_demo(run, mode):
    output = run("demo", mode)
    assert output.count("TFLOP/s, ratio") == 2 if mode.gpu else output.count("a cubin of") == 4


@pytest.mark.parametrize("wrong", [1.1, np.nan])
def test_a_wrong_answer_ends_an_example(wrong):
    check = runpy.run_path(str(EXAMPLES / "harness.py"))["check"]
    with pytest.raises(SystemExit, match="WRONG"):
        check("ones", np.array([[1.0, 1.0], [1.0, wrong]]), np.ones((2, 2)), 1e-2)
