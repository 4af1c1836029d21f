"""Bundles and linked kernels, on a real driver and runtime."""

import os

import pytest

import tilewright
from tests.aot import hosts, programs
from tests.support.command import command
from tilewright.cuda import driver

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
both_links = pytest.mark.parametrize("lto", [False, True], ids=["rdc", "lto"])


@pytest.fixture
def arch():
    return driver.Device(0).architecture.name


@pytest.mark.parametrize("mode", ["driver", "runtime", "objects", "objects-lto"])
def test_the_example_program(tmp_path, mode, arch):
    build = ["build", hosts.EXAMPLE / "kernels.py", "--arch", f"sm_80;sm_90a;{arch}", "-j", 6]
    if mode.startswith("objects"):
        assert command(*build, "-c", *["--lto"] * mode.endswith("lto"), "-o", tmp_path / "kernels.o") == 0
        assert command("link", tmp_path / "kernels.o", "-o", tmp_path / "device.o") == 0
        inputs = [f"-I{tmp_path}", *tmp_path.glob("*.o")]
    else:
        assert command(*build, "-o", tmp_path, "--mode", mode) == 0
        inputs = [f"-I{tmp_path}/include", tmp_path / "lib/libkernels.a"]
    inputs = ["-O2", hosts.EXAMPLE / "main.c", *inputs]
    for loading in ("LAZY", "EAGER"):
        hosts.gcc(*inputs, *hosts.real_runtime(static=loading == "EAGER"), "-o", tmp_path / "main")
        output = hosts.run(tmp_path / "main", env=os.environ | {"CUDA_MODULE_LOADING": loading}, timeout=60)
        assert output.count(": right") == 5


@both_links
@pytest.mark.parametrize("form", ["driver", "runtime", "objects"])
def test_linked_kernels_share_variables_with_the_host(tmp_path, form, lto, arch):
    assert hosts.run(hosts.linked_program(tmp_path, form, lto=lto, arch=arch), timeout=60).splitlines() == [
        "at first: 2 4 6 8",
        "unaligned: 1 16 29 42",
        "boosted: 16 29 42 55",
        "calls: 39 in 4 bytes",
    ]


@pytest.mark.parametrize("mode", ["driver", "runtime"])
def test_capture_threads_reset_and_forced_ptx(tmp_path, mode, arch):
    tilewright.export(programs.doubled, tmp_path, ["sm_75+PTX", arch], mode=mode)
    inputs = [programs.SOURCES / "lifetimes.c", f"-I{tmp_path}/include", tmp_path / "lib/libkernels.a"]
    hosts.gcc(*inputs, *hosts.real_runtime(), "-o", tmp_path / "main")
    for forced in "01":
        assert hosts.run(tmp_path / "main", env=os.environ | {"CUDA_FORCE_PTX_JIT": forced}, timeout=60) == "2 4 6 "


@both_links
def test_linking_in_the_jit_and_in_a_loaded_bundle(tmp_path, lto, arch):
    a, b = (torch.randn(rows, 512, device="cuda", dtype=torch.float16) for rows in (256, 512))
    want = torch.nn.functional.leaky_relu(a.float() @ b.float().T, 0.25)
    kernel = programs.linked(programs.leaky_gemm, "-dlto" if lto else "-rdc=true")
    kernels = [programs.leaky_gemm, programs.amplified, programs.boosted]
    bundle = tilewright.load(
        tilewright.export(kernels, tmp_path, arch, link=programs.EFFECTS, lto=lto, libraries=False)
    )
    for function in (kernel, bundle.leaky_gemm):
        function(a, b, c := torch.full_like(want, torch.nan))
        torch.testing.assert_close(c, want, rtol=1e-3, atol=1e-2)

    torch.as_tensor(bundle.variable("gain"), device="cuda").view(torch.float32).fill_(5)
    bundle.amplified((data := torch.ones(33, device="cuda"))[1:])
    bundle.boosted(data[:32])
    assert data.tolist() == [10] + [30] * 31 + [5]


def test_a_bundle_of_ptx_alone(tmp_path):
    kernels = [tilewright.compile(programs.doubled, out_idx=1), programs.amplified]
    bundle = tilewright.load(tilewright.export(kernels, tmp_path, "compute_75", link=programs.EFFECTS, libraries=False))
    bundle.amplified(data := bundle.doubled(torch.arange(1000.0, device="cuda")))
    assert data.tolist() == list(range(0, 4000, 4))
