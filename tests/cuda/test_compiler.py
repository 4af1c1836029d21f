import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright import TilewrightError, cuda

AMPERE = cuda.parse_architecture("sm_80")
MMA = "{.reg .f32 d<4>; .reg .b32 a<6>; mma.sync.aligned.%s.f32 {d0,d1,d2,d3}, %s, {d0,d1,d2,d3};}"
INSTRUCTIONS = {
    "mma_f16_k4": "{.reg .b32 d<4>; mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f16 "
    "{d0,d1,d2,d3}, {d0,d1}, {d2,d3}, {d0,d1,d2,d3};}",
    "mma_f16_k8": MMA % ("m16n8k8.row.col.f32.f16.f16", "{a0,a1}, {a2}"),
    "mma": MMA % ("m16n8k16.row.col.f32.bf16.bf16", "{a0,a1,a2,a3}, {a4,a5}"),
    "mma_fp8": MMA % ("m16n8k32.row.col.f32.e4m3.e4m3", "{a0,a1,a2,a3}, {a4,a5}"),
    "cvt_fp8": "{.reg .b16 h; .reg .f32 x; cvt.rn.satfinite.e4m3x2.f32 h, x, x;}",
    "cvt_bf16": "{.reg .b32 h; .reg .f32 x; cvt.rn.bf16x2.f32 h, x, x;}",
    "tanh_approx": "{.reg .f32 x; tanh.approx.f32 x, x;}",
    "ldmatrix": "{.reg .b32 r; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [r];}",
    "stmatrix": "{.reg .b32 r; stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r};}",
    "cp_async": "cp.async.commit_group;",
    "mbarrier": "{.reg .b32 r; mbarrier.init.shared.b64 [r], 1;}",
    "tma": "cp.async.bulk.commit_group;",
    "tma_cta": "{.reg .b32 r; .reg .b64 m; "
    "cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [r], [m, {r}], [r];}",
    "vector_atomics": "{.reg .f32 x; .reg .b64 a; red.global.add.v2.f32 [a], {x, x};}",
    "wgmma_mixed_sign": "{.reg .b32 d<4>; .reg .b64 a; "
    "wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.s8 {d0,d1,d2,d3}, a, a, 1;}",
    "async_store": "{.reg .b32 r; st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [r], r, [r];}",
    "cluster": "barrier.cluster.arrive;",
    "dependent_launch": "griddepcontrol.wait;",
    "wgmma": "wgmma.fence.sync.aligned;",
    "setmaxnreg": "setmaxnreg.dec.sync.aligned.u32 40;",
    "tcgen05": "tcgen05.fence::before_thread_sync;",
}


def kernel(body, before=""):
    return f'{before}\nextern "C" __global__ void __launch_bounds__(128) k(float* x) {{ {body} }}'


def using(features):
    return kernel("".join(f'asm volatile("{INSTRUCTIONS[name]}");' for name in sorted(features)))


@pytest.fixture(params=["nvrtc", "nvcc"])
def compiler(request):
    if request.param == "nvcc" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    return cuda.find_compiler(AMPERE, kind=request.param)


def test_the_compiler_builds_every_feature_that_the_database_promises():
    nvrtc = cuda.find_compiler(AMPERE)
    supported = [cuda.capability(name) for name in cuda.supported_capabilities(nvrtc.version)]
    assert {entry.version for entry in supported} <= nvrtc.capabilities
    for entry in supported:
        for suffix in ("", *entry.suffixes):
            arch = cuda.parse_architecture(f"{entry}{suffix}").limited_to(nvrtc.version)
            assert nvrtc.compile(using(arch.features), arch).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["sm_75", "sm_86", "sm_89", "sm_90", "sm_120a"])
def test_the_compiler_refuses_every_feature_that_the_database_withholds(name):
    nvrtc = cuda.find_compiler(AMPERE)
    arch = cuda.parse_architecture(name).limited_to(nvrtc.version)
    if arch.capability not in nvrtc.capabilities:
        pytest.skip(f"{nvrtc} does not build {name}")
    for feature in INSTRUCTIONS.keys() - arch.features - {"tma_cta"}:  # which Hopper takes, but does not need
        with pytest.raises(cuda.CompileError, match="ptxas"):
            nvrtc.compile(using([feature]), arch)


def test_options_arrive_and_users_text_stays_text(compiler, tmp_path):
    (folder := tmp_path / "my $HOME, headers").mkdir()
    (folder / "scale.h").write_text("#define SCALE 3.0f\n")
    checks = '#include "scale.h"\n#ifdef GONE\n#error\n#endif\n'
    checks += 'static_assert(PAIR(2, 3) == 5 && sizeof(TEXT) == 12 && ON, "");'
    options = [
        "-O3 --use_fast_math",
        "-use_fast_math",
        "-Xcompiler",
        "-fPIC",
        "-Xptxas -O2,-v",
        "-std=c++17",
        "-arch=sm_75",
    ]
    options += [f"-I{folder}", "-DPAIR(a,b)=a + b", '-DTEXT="$(echo a -b"', "-D", "ON", "-DGONE", "-UGONE", "-lineinfo"]
    binary = compiler.compile(kernel("x[0] = sinf(x[1]) * SCALE;", checks), AMPERE, options)
    assert "sin.approx" in binary.ptx
    assert ".target sm_80" in binary.ptx
    assert binary.resources["k"].spill_bytes == 0


def test_a_compile_error_gives_the_name_and_line(compiler):
    with pytest.raises(cuda.CompileError, match=r'mine\.cu\(2\).*"nonsense"'):
        compiler.compile(kernel("nonsense();"), AMPERE, ["-DA=1"], name="mine.cu")


@pytest.mark.parametrize(
    ("options", "words"), [(["--no-such"], "--no-such"), (["-Xptxas"], "needs a value"), (["fast"], "'fast'")]
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(cuda.CompileError, match=words):
        cuda.find_compiler(AMPERE).compile(kernel(""), AMPERE, options)


def test_resources_of_each_kernel():
    spilling = """extern "C" __global__ void heavy(volatile float* x) {
      float v[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) v[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = v[63 - i];
    }"""
    binary = cuda.find_compiler(AMPERE).compile(kernel("x[0] = 1;", spilling), AMPERE, ["-maxrregcount", "32"])
    heavy, light = binary.resources["heavy"], binary.resources["k"]
    assert (heavy.registers, light.spill_bytes, light.stack_bytes) == (32, 0, 0)
    assert heavy.stack_bytes >= heavy.spill_bytes >= 128
    assert binary.serialised == []


def test_ptxas_complaints_are_collected():
    nvrtc, hopper = cuda.find_compiler("sm_90a"), cuda.parse_architecture("sm_90a")
    source = using(["setmaxnreg"]).replace("__launch_bounds__(128)", "")
    if nvrtc.version < (12, 0):
        with pytest.raises(TilewrightError, match=r"needs CUDA 12\.0"):
            nvrtc.compile(source, hopper)
    else:
        assert ["C7508" in line for line in nvrtc.compile(source, hopper).serialised] == [True]


def test_builtins_work_with_no_header():
    body = 'printf("%f", x[0]); assert(x[1] > 0); x[2] = tex1Dfetch<float>((cudaTextureObject_t)x[3], 0);'
    assert "vprintf" in cuda.find_compiler(AMPERE).compile(kernel(body), AMPERE).ptx


def test_threads_get_their_own_results():
    def build(number):
        return cuda.find_compiler(AMPERE).compile(kernel(f"x[{number}] = 1;"), AMPERE).cubin

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, range(4))) == list(map(build, range(4)))
    assert build(0) != build(1)


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A PATH that holds only an nvcc 12.4, which logs its arguments, and a g++ 14."""
    script(
        tmp_path / "nvcc",
        'case $1 in --version) echo "release 12.4, V12.4.131";; --list-gpu-code) echo sm_80;;'
        ' *) echo "$@"; echo > out.cubin;; esac',
    )
    script(tmp_path / "g++", "echo '#define __GNUC__ 14'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_NVCC", str(tmp_path / "nvcc"))
    for name in ("NVCC_CCBIN", "CUDAHOSTCXX", "CXX"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_nvcc_gets_the_newest_host_compiler_that_it_accepts(programs):
    script(programs / "clang++", "echo '#define __GNUC__ 12'; echo '#define __clang_major__ 19'")
    for major in (9, 13, 15):
        script(programs / f"g++-{major}", f"echo '#define __GNUC__ {major}'")
    nvcc = cuda.find_compiler(AMPERE, kind="nvcc")
    assert f"-ccbin {programs}/g++-13 " in nvcc.compile("", AMPERE).log
    with pytest.raises(TilewrightError, match="found gcc 15"):
        nvcc.compile("", AMPERE, ["-ccbin", "g++-15"])


def test_the_host_compiler_check_can_be_lifted(programs):
    with pytest.raises(TilewrightError, match=r"gcc 6 to 13 or clang 7 to 17.*found gcc 14.*nvcc_allow_unsupported"):
        cuda.find_compiler(AMPERE, kind="nvcc")
    nvcc = cuda.find_compiler(AMPERE, kind="nvcc", allow_unsupported_host=True)
    assert "--allow-unsupported-compiler" in nvcc.compile("", AMPERE).log


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_headers_saved_on_windows_give_the_same_code(tmp_path, encoding):
    (folder := tmp_path / "é x" / "sub").mkdir(parents=True)
    texts = {"outer.h": '#include "inner.h"\r\n', "inner.h": "#pragma once\r\nconst int SEVEN = 7; // größe\r\n"}
    source, cubins = kernel("*x = SEVEN;", "#include <sub/outer.h>\n#include <sub/inner.h>"), set()
    for saved_as in ("utf-8", encoding):
        for name, text in texts.items():
            (folder / name).write_bytes(text.encode(saved_as))
        cubins.add(cuda.find_compiler("sm_80").compile(source, "sm_80", ["-I", folder.parent]).cubin)
    assert len(cubins) == 1
    with pytest.raises(cuda.CompileError, match=r"fix: save .*outer\.h as UTF-8 without a byte-order mark"):
        cuda.find_compiler("sm_80").compile("#include CHOSEN", "sm_80", ["-I", folder, "-DCHOSEN=<outer.h>"])
