"""A kernel's binary names the Python lines that it came from, for compute-sanitizer and Nsight."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest

import tilewright
from tilewright.cuda.compiler import Compiler

SCRIPT = """\
import tilewright
import tilewright.language as T

@T.prim_func
def scatter(places: T.Tensor((32,), "int32"), y: T.Tensor((32,), "int32")):
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((32,), "int32")
        for i in T.Parallel(32):
            tile[places[i]] = i
        T.copy(tile, y)

if __name__ == "__main__":
    import torch

    places = torch.full((32,), 10**6, dtype=torch.int32, device="cuda")
    tilewright.compile(scatter)(places, torch.empty_like(places))
    torch.cuda.synchronize()
"""


@pytest.mark.parametrize("folder", ["plain", 'a "b" \\ ü??-'])
def test_the_store_is_attributed_to_its_python_line(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / folder)
    (file := tmp_path / folder / "scatter.py").write_text(SCRIPT)
    binaries, compile = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *a, **k: binaries.append(compile(*a, **k)) or binaries[-1])
    kernel = tilewright.compile(runpy.run_path(str(file))["scatter"])
    assert b"debug_line" in kernel.cubin("sm_90a")
    ptx = binaries[-1].ptx
    number, line = re.findall(r"\.loc\s+(\d+) (\d+)", ptx[: ptx.index("st.shared")])[-1]
    assert line == "9" and re.search(rf'\.file\s+{number} "{re.escape(str(tmp_path))}/.*/scatter.py"', ptx)
    assert "#line" not in kernel.get_kernel_source(arch="sm_90a")


@pytest.mark.gpu
def test_compute_sanitizer_names_the_python_line(tmp_path):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer on PATH")
    (file := tmp_path / "scatter.py").write_text(SCRIPT)
    report = subprocess.run([sanitizer, sys.executable, file], capture_output=True, text=True, timeout=120).stdout
    if "Device not supported" in report:
        pytest.skip("compute-sanitizer does not support this device")
    assert "Invalid __shared__ write" in report and "scatter.py:9" in report, report[:2000]
