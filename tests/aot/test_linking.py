"""Device linking in the JIT and in export, and the fatbin format."""

import re
import runpy
import shutil

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.aot import hosts, programs
from tests.support.command import command
from tilewright.aot import manifest
from tilewright.cuda import elf, fatbin, jitlink, linking
from tilewright.cuda.architecture import architecture
from tilewright.cuda.compiler import find_compiler
from tilewright.diagnostics import TilewrightWarning
from tilewright.ops.programs.gemm import gemm

both_links = pytest.mark.parametrize("flag", ["-rdc=true", "-dlto"])
n = T.dynamic("n")


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("-O3 -rdc=true a.cu", (("-O3",), ("a.cu",), False)),
        ("-rdc true --relocatable-device-code=true -dc -dlto a.cu b.cu", ((), ("a.cu", "b.cu"), True)),
        ("-include a.cu -DX=b.cu -ftz true", (("-include", "a.cu", "-DX=b.cu", "-ftz", "true"), (), False)),
    ],
)
def test_flags_are_read_as_nvcc_reads_them(words, wanted):
    assert linking.Flags.of(words.split()) == wanted


@both_links
def test_a_linked_kernel_is_launched_and_only_lto_inlines(fake_driver, flag):
    gpu, kernel = fake_driver(), programs.linked(programs.amplified, flag)
    kernel(gpu.array(np.zeros(40, np.float32)))
    assert gpu.launches[0].grid == (2, 1, 1)
    assert [variable["name"] for variable in elf.variables(kernel.cubin())] == ["calls", "gain", "offsets"]
    assert any("amplify" in name for name in elf.registers(kernel.cubin())) == (flag != "-dlto")


def test_relocatable_flags_with_nothing_to_link_change_nothing():
    plain, flagged = (tilewright.compile(programs.doubled, compile_flags=flags) for flags in ("", "-rdc=true -dlto"))
    assert plain.cubin("sm_80") == flagged.cubin("sm_80")


@both_links
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__device__ float gain;", "amplify(float, int)"),
        ("__device__ float amplify(float x, int) { return x; }", "'gain'"),
        (programs.EFFECTS.read_text() + "__device__ float current_gain() { return 1; }", "'current_gain()' is defined"),
        ("int broken = ;", "mine.cu(1)"),
    ],
    ids=["function", "variable", "duplicate", "syntax"],
)
def test_an_undefined_or_duplicate_symbol_is_named(tmp_path, flag, text, message):
    (file := tmp_path / "mine.cu").write_text(text)
    program = programs.boosted if message == "'gain'" else programs.amplified
    for build in (
        lambda: programs.linked(program, flag, file=file).cubin("sm_80"),
        lambda: tilewright.export(program, tmp_path / "out", "sm_80", link=file, lto=flag == "-dlto"),
    ):
        with pytest.raises(tilewright.TilewrightError) as caught:
            build()
        assert message in str(caught.value) and not (tmp_path / "out").exists()


def test_a_variable_whose_file_was_forgotten_is_not_read_as_zero(tmp_path):
    def reading(value):
        @T.prim_func
        def read(out: T.Tensor((1,), "float32")):
            with T.Kernel(1, prelude=f"{programs.DECLARATIONS}__device__ float get() {{ return {value}; }}"):
                out[0] = T.call_extern("float32", "get")

        return tilewright.compile(read)

    assert reading("1").cubin("sm_80")
    for build in (lambda: reading("gain").cubin("sm_80"), lambda: tilewright.export(reading("gain"), tmp_path)):
        with pytest.raises(tilewright.TilewrightError, match="uses 'gain', which no device code defines"):
            build()


def test_the_cache_sees_a_changed_file_or_header_wherever_they_lie(tmp_path):
    (folder := tmp_path / 'it\'s a "folder" -x $(y)').mkdir()
    file, text = (
        folder / "my file.cu",
        '#include "size.h"\n__device__ char mark[SIZE];\n' + programs.EFFECTS.read_text(),
    )

    def mark_bytes():
        found = elf.variables(programs.linked(programs.amplified, file=file).cubin("sm_80"))
        return next(variable["size_bytes"] for variable in found if variable["name"] == "mark")

    with pytest.raises(tilewright.TilewrightError, match=r"programs\.py:\d+: cannot read .*my file\.cu"):
        mark_bytes()
    for size, extra, encoding in ((1, "", "utf-8"), (2, "", "utf-8-sig"), (2, "+1", "utf-16")):
        (folder / "size.h").write_text(f"#define SIZE {size}\n")
        file.write_text(text.replace("[SIZE]", f"[SIZE{extra}]"), encoding=encoding, newline="\r\n")
        assert mark_bytes() == size + bool(extra)


@both_links
def test_what_the_driver_provides_is_not_undefined(tmp_path, flag):
    body = (
        'extern __shared__ float s[]; int *p = new int; printf("%p", p); assert(p); free(malloc(*p)); return s[0] / x;'
    )
    (tmp_path / "mine.cu").write_text(f"__device__ float gain; __device__ float amplify(float x, int) {{ {body} }}")
    assert programs.linked(programs.amplified, flag, file=tmp_path / "mine.cu").cubin("sm_80")


def test_the_guides_example(tmp_path, monkeypatch, fake_driver):
    guide = (hosts.EXAMPLE.parents[1] / "docs/deployment.md").read_text().partition("## Device linking")[2]
    device_code, program = re.findall(r"```\S+\n(.*?)```", guide, re.DOTALL)[:2]
    (tmp_path / "effects.cu").write_text(device_code)
    (tmp_path / "example.py").write_text(program)
    monkeypatch.chdir(tmp_path)
    gpu, names = fake_driver(), runpy.run_path("example.py", {"tilewright": tilewright, "T": T})
    names["amplified"](gpu.array(np.zeros(300, np.float32)))
    assert gpu.launches[0].grid == (3, 1, 1)


def test_a_missing_linker_is_explained(monkeypatch):
    monkeypatch.setattr(jitlink, "_candidates", lambda compiler: ["libnvJitLink.so.99"])
    with pytest.raises(tilewright.TilewrightError, match='pip install "nvidia-nvjitlink'):
        programs.linked(programs.amplified).cubin("sm_80")


def test_the_variants_of_a_kernel_share_what_its_prelude_defines(tmp_path):
    @T.prim_func
    def count(src: T.Tensor((n,), "float32"), dst: T.Tensor((n,), "float32")):
        prelude = "__device__ int hits; __device__ int hit() { return atomicAdd(&hits, 1); }"
        with T.Kernel(T.ceildiv(n, 128), threads=32, prelude=prelude) as block:
            T.call_extern("int32", "hit")
            T.copy(src[block * 128 : block * 128 + 128], dst[block * 128 : block * 128 + 128])

    for link, name in (((), "count.hits"), (programs.EFFECTS, "hits")):
        record = manifest.read(tilewright.export(count, tmp_path, "sm_80", link=link, libraries=False))
        assert len(record["kernels"]["count"]["variants"]["sm_80"]) > 1
        assert [name in module["variables"] for module in record["modules"].values()] == [True]


def test_kernels_that_bring_the_same_file_share_its_variables_when_loaded(tmp_path, fake_driver):
    kernels = [programs.linked(program) for program in (programs.amplified, programs.boosted)]
    gpu, bundle = fake_driver(), tilewright.load(tilewright.export(kernels, tmp_path, "sm_90a", libraries=False))
    data = gpu.array(np.zeros(32, np.float32))
    bundle.amplified(data), bundle.boosted(data)
    assert bundle.variable("offsets").__cuda_array_interface__["shape"] == (16,)
    assert len(gpu.launches) == 2 and gpu.calls.count("cuModuleLoadData") == 1
    with pytest.raises(tilewright.TilewrightError, match="did you mean 'gain'"):
        bundle.variable("gains")


def test_only_lto_keeps_the_register_trades_of_a_separately_compiled_kernel(tmp_path, capsys):
    kernel = gemm(512, 512, 512)
    assert "setmaxnreg" in kernel.get_kernel_source(arch="sm_90a")
    (tmp_path / "k.py").write_text("from tilewright.ops.programs.gemm import gemm\nkernel = gemm(512, 512, 512)")
    build = ["build", "-c", tmp_path / "k.py", "--arch", "sm_90a", "-o", tmp_path / "k.o"]
    with pytest.warns(TilewrightWarning, match="slower as relocatable code"):
        assert command(*build) == 0
    assert command(*build, "--lto") == 0
    assert command("link", tmp_path / "k.o", "-o", tmp_path / "device.o") == 0
    (cubin,) = fatbin.payloads(elf.section((tmp_path / "device.o").read_bytes(), ".nv_fatbin"))
    assert [elf.registers(cubin)["k_kernel_sm_90a_v0"]] == list(elf.registers(kernel.cubin("sm_90a")).values())


def test_a_fatbin_has_the_bytes_that_nvidias_tool_gives_it(tmp_path):
    if not (tool := shutil.which("fatbinary")):
        pytest.skip("needs fatbinary")
    images, options = [], []
    for name in ("80", "90a", "100a", "120"):
        compiler = find_compiler(arch := architecture(name))
        if arch.limited_to(compiler.version) == arch:
            images.append(fatbin.Image(arch, compiler.compile("__global__ void k() {}", arch).cubin))
            (tmp_path / name).write_bytes(images[-1].data)
            options.append(f"--image3=kind=elf,sm={name},file={name}")
    hosts.run(tool, "--64", "--create=theirs", "--compress=false", *options, cwd=tmp_path)
    assert fatbin.pack(images) == (tmp_path / "theirs").read_bytes()


def test_a_forgotten_file_is_named_by_what_it_would_define(tmp_path):
    with pytest.raises(tilewright.TilewrightError, match=r"(?s)'amplify.*', which no device.*link the .cu file"):
        tilewright.export(programs.amplified, tmp_path, "sm_80", link=None)
    tilewright.export(programs.amplified, tmp_path, "sm_80", compile_flags=programs.EFFECTS, libraries=False)
