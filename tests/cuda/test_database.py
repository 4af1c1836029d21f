import json
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright import cuda
from tilewright.cuda import driver

NEW_GPU = {
    "capabilities": {"14.2": {"like": "12.0", "name": "Future", "first": "13.9", "shared_kib_per_block": 90}},
    "releases": {"13.9": {"like": "13.5", "gcc": [8, 17]}},
}


def test_capabilities_by_release():
    assert " ".join(cuda.default_capabilities("12.8")) == "7.5 8.0 8.6 8.9 9.0 10.0 12.0"
    assert " ".join(cuda.default_capabilities("11.8")) == "6.0 6.1 7.0 7.5 8.0 8.6 8.9 9.0"
    assert " ".join(cuda.supported_capabilities("13.0")) == "7.5 8.0 8.6 8.7 8.8 8.9 9.0 10.0 10.3 11.0 12.0 12.1"
    assert cuda.supported_capabilities("11.8")[0] == "3.5"


@pytest.mark.parametrize("text", ["12.8", " 12.8.1\n", "CUDA 12.8", "cuda-12-8", "cu128", "v12.8", 12.8, (12, 8, 1)])
def test_spellings_of_a_release(text):
    assert cuda.release(text).version == (12, 8)


@pytest.mark.parametrize("text", ["sm_90a", "SM90A", " 9.0a ", "90a", "compute_90a", "sm-90a", "sm_9.0a", "hopper"])
def test_spellings_of_an_architecture(text):
    arch = cuda.parse_architecture(text)
    assert (arch.name, arch.capability, arch.shared_bytes_per_block) == ("sm_90a", (9, 0), 232448)


@pytest.mark.parametrize(("text", "nearest"), [("sm_80a", "sm_80"), ("Hoper", "hopper"), ("sm_1200", "sm_120")])
def test_a_misspelt_architecture_gets_a_suggestion(text, nearest):
    with pytest.raises(cuda.ConfigurationError, match=f"did you mean '{nearest}"):
        cuda.parse_architecture(text)


@pytest.mark.parametrize(
    ("name", "release", "limited", "lost"),
    [
        (
            "sm_90a",
            (11, 8),
            "sm_90",
            {"wgmma", "setmaxnreg", "tma", "mma_fp8", "async_store", "vector_atomics", "wgmma_mixed_sign"},
        ),
        ("sm_90a", (12, 0), "sm_90a", {"mma_fp8", "async_store", "vector_atomics", "wgmma_mixed_sign"}),
        ("sm_89", (12, 0), "sm_89", {"mma_fp8", "cvt_fp8"}),
        ("sm_100f", (12, 8), "sm_100", {"tcgen05", "setmaxnreg"}),
        ("sm_90a", (12, 4), "sm_90a", set()),
    ],
)
def test_an_old_compiler_limits_an_architecture(name, release, limited, lost):
    arch = cuda.parse_architecture(name)
    assert (arch.limited_to(release).name, arch.features - arch.limited_to(release).features) == (limited, lost)


def test_host_compilers_drivers_and_systems():
    assert [cuda.supports_host_compiler("12.4", "gcc", major) for major in (5, "13.2.0", 14)] == [False, True, False]
    assert cuda.supports_host_compiler("12.4", "clang", 17)
    assert cuda.driver_floor("12.9") == "525.60.13"
    assert cuda.host_system("linux/amd64") == cuda.host_system("x86_64-pc-linux-gnu") == "x86_64-linux"
    assert cuda.redistributable_system("12.9", "arm64", ["9.0"]) == "linux-sbsa"
    assert cuda.redistributable_system("12.9", "arm64", ["8.7"]) == "linux-aarch64"
    assert cuda.redistributable_system("13.0", "arm64", ["8.7"]) == "linux-sbsa"
    assert cuda.hosts_of("linux-sbsa") == ["aarch64-linux"]
    assert cuda.archive_url("a/b.tar.xz", "cudnn").endswith("/compute/cudnn/redist/a/b.tar.xz")


def test_a_bad_configuration_reports_every_fault():
    with pytest.raises(cuda.ConfigurationError) as caught:
        cuda.configure("12.4", "3.5 8.7 9.9 12.0", host="x86_64")
    for fault, words in zip(
        caught.value.faults, ["'9.9'", "sm_35 is too old", "sm_120 is too new", "not x86_64", "mixed"], strict=True
    ):
        assert words in fault
        assert fault in str(caught.value)
    with pytest.raises(cuda.ConfigurationError) as caught:
        cuda.configure("12.7", "sm_1", host="riscv")
    assert len(caught.value.faults) == 3
    assert cuda.configure("12.2", "7.2;8.7", host="aarch64").system == "linux-aarch64"
    assert cuda.configure("13.0", "9.0;11.0", host="aarch64").system == "linux-sbsa"


@pytest.mark.parametrize("way", ["call", "variable", "user file", "utf-8-sig", "utf-16"])
def test_every_consumer_sees_an_added_gpu(way, monkeypatch, tmp_path, fake_driver):
    fake_driver(devices=[(14, 2)])
    with pytest.raises(cuda.ConfigurationError, match=r'"14.2": \{"like": "12.1"\}'):
        driver.Device(0).architecture  # noqa: B018
    file = tmp_path / "tilewright" / "cuda.json"
    file.parent.mkdir()
    file.write_text(json.dumps(NEW_GPU), encoding=way if way.startswith("utf") else "utf-8")
    if way == "call":
        cuda.extend(NEW_GPU)
    elif way == "user file":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    else:
        monkeypatch.setenv("TILEWRIGHT_CUDA_DATABASE", str(file))
    arch = driver.Device(0).architecture
    assert (arch.name, arch.shared_bytes_per_block, "tma" in arch.features) == ("sm_142a", 90 * 1024, True)
    assert cuda.default_capabilities("13.9")[-1] == "14.2"
    assert "14.2" not in cuda.supported_capabilities("13.5")
    assert cuda.torch_arch_list("Future") == "14.2+PTX"
    assert cuda.supports_host_compiler("13.9", "gcc", 17)


def test_a_faulty_extension_lists_its_faults_and_changes_nothing():
    entries = {"9.0": {"max_blocks_per_sm": 7}, "9.1": {"like": "9.0", "frist": "13.0", "max_threads_per_sm": -1}}
    with pytest.raises(cuda.ConfigurationError) as caught:
        cuda.extend({"capabilities": entries | {"9.2": {"like": "9.0", "features": ["tmaa"]}}, "release": {}})
    for fault, words in zip(caught.value.faults, ["'first'?", "-1 is not", "'releases'?", "'tma'?"], strict=True):
        assert words in fault
    assert cuda.capability("9.0").max_blocks_per_sm == 32


def test_a_broken_file_is_reported_with_its_line(tmp_path):
    (file := tmp_path / "gpus.json").write_text('{\n"capabilities": {,}\n}')
    with pytest.raises(cuda.ConfigurationError, match=r"gpus\.json:2: not JSON"):
        cuda.extend(file)


def test_the_package_imports_nothing_heavy_and_opens_no_cuda_library():
    program = """
import sys
from tilewright.cuda import *
assert default_capabilities("12.8")
print([name for name in ("numpy", "rich", "torch", "tilewright.ir") if name in sys.modules])
print([line for line in open("/proc/self/maps") if "libcuda" in line or "libnvrtc" in line])
"""
    source = Path(cuda.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=source, text=True).split() == ["[]", "[]"]


def test_the_reference_lists_every_public_name():
    from tilewright.cuda import toolkit

    page = (Path(__file__).parents[2] / "docs" / "cuda.md").read_text()
    assert [name for name in (*cuda.__all__, *toolkit.__all__) if f"`{name}" not in page] == []
