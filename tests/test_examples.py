"""Runs each example in every mode. An example checks its own answer, and exits with a message if that is wrong."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from tests.support.modes import AS_WRITTEN, ON_GPU, SIMULATED, Mode, every_mode, modes

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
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


@pytest.mark.parametrize("name", ["gemm", "flash_attention"])
def test_an_example_fits_the_card_with_the_least_shared_memory(run, name):
    assert "simulated for sm_75: right" in run(name, Mode("sm_75", simulate="sm_75"))


@modes(AS_WRITTEN, ON_GPU[0])
def test_demo(run, mode):
    output = run("demo", mode)
    assert output.count("TFLOP/s, ratio") == 2 if mode.gpu else output.count("a cubin of") == 4


@pytest.mark.parametrize("wrong", [1.1, np.nan])
def test_a_wrong_answer_ends_an_example(wrong):
    check = runpy.run_path(str(EXAMPLES / "harness.py"))["check"]
    with pytest.raises(SystemExit, match="WRONG"):
        check("ones", np.array([[1.0, 1.0], [1.0, wrong]]), np.ones((2, 2)), 1e-2)


@pytest.mark.parametrize(
    ("page", "mode"),
    [("docs/ops", AS_WRITTEN), *product(("README", "docs/tutorial"), (AS_WRITTEN, *SIMULATED))],
    ids=lambda value: getattr(value, "name", value),
)
def test_code_in_the_docs(page, mode, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)
    assert any("assert " in block for block in blocks)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks))
    with mode.active():
        runpy.run_path(str(script))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("name", ["gemm", "flash_attention"])
def test_ragged_sizes_under_memcheck(name):
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", sys.executable, EXAMPLES / f"{name}.py"]
    # Without PyTorch's pool, each tensor is an allocation whose ends the tool knows.
    done = subprocess.run(
        command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("on the NVIDIA") == 2
