"""The loading order, with libraries that only report a version, each time in a process that has loaded no other."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright import TilewrightError, cuda

STUB = """
int nvrtcVersion(int* major, int* minor) { return *major = %d, *minor = %d, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 2, 0; }
int nvrtcGetSupportedArchs(int* archs) { return archs[0] = 80, archs[1] = %d, 0; }
"""
PROGRAM = """
import ctypes, sys
from tilewright import TilewrightError, cuda
for path in sys.argv[2:]:
    ctypes.CDLL(path)
try:
    for arch in sys.argv[1].split():
        print(cuda.find_compiler(arch).path)
except TilewrightError as error:
    print(error)
"""


def build(path, source):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, f"-Wl,-soname,{path.name}"]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def nvrtc(folder, major, minor):
    newest = 120 if (major, minor) >= (12, 8) else 90
    return build(folder / f"libnvrtc.so.{'11.2' if major == 11 else major}", STUB % (major, minor, newest))


def choose(root, archs, *loaded, **variables):
    variables = {
        "PYTHONPATH": f"{Path(cuda.__file__).parents[2]}:{root}/site",
        "TILEWRIGHT_DRIVER": os.environ["TILEWRIGHT_DRIVER"],
        "TILEWRIGHT_TOOLKIT_DIR": f"{root}/toolkits",
        "CONDA_PREFIX": f"{root}/conda",
        "CUDA_HOME": f"{root}/home",
        "LD_LIBRARY_PATH": f"{root}/loader:{os.environ.get('LD_LIBRARY_PATH', '')}",
        **variables,
    }
    command = [sys.executable, "-S", "-c", PROGRAM, archs, *loaded]
    return subprocess.check_output(command, env=variables, text=True, stderr=subprocess.STDOUT).strip()


def test_the_loading_order(tmp_path, fake_driver):
    gpu = fake_driver()
    named, loaded = nvrtc(tmp_path / "named", 12, 4), nvrtc(tmp_path / "torch", 12, 4)
    folders = ["site/nvidia/cuda_nvrtc/lib", "toolkits/cuda-12.4/lib", "conda/lib", "home/lib64", "loader"]
    copies = [nvrtc(tmp_path / folder, 12, 4) for folder in folders]
    shutil.copy(named, tmp_path / folders[0] / "libnvrtc.alt.so.13")
    assert choose(tmp_path, "sm_80", loaded, TILEWRIGHT_NVRTC=named) == named
    assert choose(tmp_path, "sm_80", loaded) == loaded
    for copy in copies:
        assert choose(tmp_path, "sm_80") == copy
        os.remove(copy)
    assert "cuInit" not in gpu.calls


def test_copies_that_do_not_fit_are_passed_over(tmp_path, fake_driver):
    fake_driver(version=(12, 2))
    too_new = nvrtc(tmp_path / "site/nvidia/cu13/lib", 13, 0)
    older = nvrtc(tmp_path / "site/nvidia/cuda_nvrtc/lib", 12, 4)
    build(tmp_path / "conda/lib/libnvrtc.so.12", "int something_else;")
    newer = nvrtc(tmp_path / "loader", 12, 9)
    assert choose(tmp_path, "sm_120 sm_80").split() == [newer, older]
    output = choose(tmp_path, "sm_80", TILEWRIGHT_NVRTC=too_new)
    assert "TilewrightWarning: passed over TILEWRIGHT_NVRTC" in output
    assert output.endswith(older)


def test_with_no_fitting_copy_the_error_lists_each_place_and_the_cure(tmp_path, fake_driver):
    fake_driver(version=(11, 8))
    nvrtc(tmp_path / "site/nvidia/cu13/lib", 13, 0)
    nvrtc(tmp_path / "site/nvidia/cuda_nvrtc/lib", 11, 8)
    build(tmp_path / "conda/lib/libnvrtc.so.12", "int something_else;")
    (tmp_path / "conda/lib/libnvrtc.so.13").write_text("cut short")
    message = choose(tmp_path, "sm_120")
    for words in [
        "TILEWRIGHT_NVRTC (not set): nothing",
        "nvrtc 13.0 is too new for the driver, which runs CUDA 11.8",
        "nvrtc 11.8 is too old for sm_120, which needs CUDA 12.8",
        "has no symbol nvrtcVersion",
        "libnvrtc.so.13: cannot be loaded",
        f"CUDA_HOME ({tmp_path}/home): nothing",
        'upgrade the NVIDIA driver to 525.60.13 or later, then pip install "nvidia-cuda-nvrtc-cu12>=12.8,<13"',
    ]:
        assert words in message


@pytest.mark.parametrize(
    ("version", "requirement"), [((11, 8), "-cu11>=11.8,<12"), ((12, 4), "-cu12>=12.0,<13"), ((13, 0), ">=13.0,<14")]
)
def test_a_wrong_override_is_an_error_with_the_pip_command_for_the_driver(
    monkeypatch, tmp_path, fake_driver, version, requirement
):
    fake_driver(version=version)
    monkeypatch.setenv("TILEWRIGHT_NVRTC", str(tmp_path / "absent.so"))
    with pytest.raises(TilewrightError, match=r"TILEWRIGHT_NVRTC: .*absent\.so: cannot be loaded") as caught:
        cuda.find_compiler("sm_80")
    assert f'pip install "nvidia-cuda-nvrtc{requirement}"' in str(caught.value)
