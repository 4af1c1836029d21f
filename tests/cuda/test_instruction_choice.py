"""Which instructions a kernel gets from its target, its GPU and the release of its compiler."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tilewright import TilewrightError, cuda, passes
from tilewright.cuda import driver
from tilewright.cuda.compiler import install_advice
from tilewright.ir.program import Facts
from tilewright.nvidia import codegen
from tilewright.ops.programs.gemm import gemm
from tilewright.passes import pipeline
from tilewright.passes.place.hand_copies import fit_hand_copies
from tilewright.runtime import targets


@T.prim_func
def column_sums(rows: T.Tensor((4, 1024), "float32"), sums: T.Tensor((1024,), "float32")):
    with T.Kernel(4) as row:
        for i in T.Parallel(1024):
            T.atomic_add(sums[i], rows[row, i])


@T.prim_func
def mixed_signs(left: T.Tensor((64, 64), "uint8"), right: T.Tensor((64, 64), "int8"), out: T.Tensor((64, 64), "int32")):
    with T.Kernel(1):
        a, b = T.alloc_shared((64, 64), "uint8"), T.alloc_shared((64, 64), "int8")
        total = T.alloc_fragment((64, 64), "int32")
        T.copy(left, a)
        T.copy(right, b)
        T.gemm(a, b, total, transpose_B=True, clear_accum=True)
        T.copy(total, out)


def source_under(release, program):
    arch = cuda.parse_architecture("sm_90a").limited_to(release)
    lowerings = passes.lowerings(passes.prepared(program), arch, Facts(frozenset(program.tensors)))
    return codegen.generate(next(lowerings), arch)


@pytest.mark.parametrize(
    ("program", "before", "fallback", "first", "instruction"),
    [
        (column_sums, (12, 0), "global.add.f32", (12, 1), "global.add.v4.f32"),
        (mixed_signs, (12, 3), "mma.sync", (12, 4), "wgmma.mma_async"),
    ],
)
def test_an_instruction_is_used_from_the_release_that_builds_it(program, before, fallback, first, instruction):
    assert fallback in source_under(before, program) and instruction not in source_under(before, program)
    assert instruction in source_under(first, program)


def test_an_instruction_with_no_fallback_names_its_release(monkeypatch):
    @T.prim_func
    def fenced(out: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            T.fence_proxy_async()
            out[0] = 1

    stages = [s._replace(passes=[step for step in s.passes if step is not fit_hand_copies]) for s in pipeline.STAGES]
    monkeypatch.setattr(pipeline, "STAGES", stages)
    with pytest.raises(TilewrightError, match=r"(?s)tensor copies.*sm_90a with CUDA 12\.0 or later"):
        source_under((11, 8), fenced)


@pytest.mark.parametrize("name", ["sm_90", "9.0", "Hopper", "cuda -arch=sm_90", (9, 0)])
def test_every_name_for_hopper_gets_wgmma(name, fake_driver, monkeypatch):
    assert "wgmma" in targets.choose(name, None).features.features
    kernel = tilewright.compile(gemm.get_tir(128, 256, 64, "float16"), target=name)
    if cuda.find_compiler("sm_90").version >= (12, 0):
        assert "wgmma.mma_async" in kernel.get_kernel_source()
    fake_driver(devices=["sm_90", "sm_100"])
    assert targets.for_device(driver.Device(0), targets.read_target(name)).machine.name == "sm_90a"
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90")
    assert ["wgmma" in targets.for_device(driver.Device(n), None).features.features for n in (0, 1)] == [True, False]


def test_a_cubin_that_serves_a_family_keeps_its_name():
    assert targets.choose("sm_100", None).machine.name == "sm_100"


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_tma_loads_on_sm_120_do_not_call_the_driver(target, fake_driver):
    if cuda.find_compiler("sm_80").version < (12, 8):
        pytest.skip("needs NVRTC 12.8")

    @T.prim_func
    def load(tensor: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            tile, landed = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            T.tma_copy(tensor, tile, barrier=landed)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(tile, out)

    fake_driver(devices=["sm_120"])
    kernel = tilewright.compile(load, target=target)
    variant = kernel._variant(targets.for_device(driver.Device(0), targets.read_target(target)))
    assert "cp.async.bulk.tensor" in variant.source and b"__cuda_syscall" not in variant.cubin


def test_the_oldest_driver_is_one_that_can_launch(fake_driver):
    assert cuda.driver_floor("11.8") == cuda.release("11.8").driver
    gpu = fake_driver(version=(11, 4), devices=["sm_80"], missing=["cuLaunchKernelEx"])
    assert "upgrade the NVIDIA driver to 520.61.05" in install_advice(cuda.parse_architecture("sm_80"))
    with pytest.raises(TilewrightError, match="upgrade the NVIDIA driver"):
        tilewright.compile(column_sums)(gpu.array(np.zeros((4, 1024), "f4")), gpu.array(np.zeros(1024, "f4")))


@pytest.mark.parametrize("name", ["sm_90a", "sm_120"])
@pytest.mark.parametrize(
    "negate",
    [
        lambda x: T.int16(-x),
        lambda x: T.int16(~x + 1),
        lambda x: T.int16(-T.int64(x)),
        lambda x: -T.int32(x) << 16 >> 16,
    ],
)
def test_no_negation_that_ptxas_would_widen_wrongly(name, negate):
    if name == "sm_120" and cuda.find_compiler("sm_80").version < (12, 8):
        pytest.skip("needs NVRTC 12.8")

    @T.prim_func
    def negated(x: T.Tensor((1,), "int16"), y: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=1):
            y[0] = negate(x[0])

    source = tilewright.compile(negated).get_kernel_source(arch=name)
    assert "neg.s16" not in cuda.find_compiler(name).compile(source, name).ptx
