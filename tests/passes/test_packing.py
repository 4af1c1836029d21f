"""Narrow values that are worked on in whole registers have the bits that they would have one by one."""

import re
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.fuzz import on_host
from tests.support.modes import ON_GPU, SIMULATED, Mode, modes

# An 8-bit NaN of all ones looks like a register that was never written.
pytestmark = pytest.mark.filterwarnings("ignore:this reads elements")

COUNT, THREADS = 2048, 128
HALVES = ["float16", "bfloat16"]
FP4 = "float4_e2m1fn"
FP4_SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


class OnHost(Mode):
    """The printed CUDA, built by g++."""

    def run(self, kernel, *arrays):
        source = kernel.get_kernel_source(arch="sm_80")
        on_host.run(source, 1, int(re.search(r"launch_bounds__\((\d+)", source)[1]), dict(zip("aby", arrays)))


lowered_modes = modes(*SIMULATED, OnHost("host"), *ON_GPU)


@tilewright.jit
def mapping(function, first, second, result, count=COUNT, wording="parallel"):
    """`y = function(a, b)`, for each element."""

    @T.prim_func
    def mapping(a: T.Tensor((count,), first), b: T.Tensor((count,), second), y: T.Tensor((count,), result)):
        with T.Kernel(count // COUNT, threads=THREADS) as block:
            start = block * COUNT + T.get_thread_binding() * 16
            if wording == "parallel":
                for i in T.Parallel(COUNT):
                    y[block * COUNT + i] = function(a[block * COUNT + i], b[block * COUNT + i])
            else:
                left, right, out = T.alloc_local(16, first), T.alloc_local(16, second), T.alloc_local(16, result)
                for i in T.vectorized(16):
                    left[i], right[i] = a[start + i], b[start + i]
                if wording == "guarded":  # no store can be put off, so each lane takes its half of a pair
                    for i in T.unroll(16):
                        if start + i * 3 != count * 3:
                            out[i] = function(left[i], right[i])
                elif wording == "alone":
                    for i in T.unroll(15):
                        out[i] = function(left[i], right[i])
                    out[15] = function(left[15], right[15])
                elif wording == "backwards":
                    for i in T.unroll(16):
                        out[i] = function(left[15 - i], right[15 - i])
                    for i in T.unroll(8):
                        out[i], out[15 - i] = out[15 - i], out[i]
                for i in T.vectorized(16):
                    y[start + i] = out[i]

    return mapping


def held_as(dtype):
    return np.dtype("u1" if dtype in (FP4, "int4", "uint4") else getattr(ml_dtypes, dtype, dtype))


def samples(dtype, seed=0):
    """All of the codes or many, with zeros, subnormals, infinities and NaNs among them."""
    held, random = held_as(dtype), np.random.default_rng(seed)
    if held.itemsize == 1:
        count = COUNT // 2 if "4" in dtype.partition("_")[0] else COUNT
        return random.permutation(np.arange(count).astype("u1")).view(held)
    codes = random.integers(0, 2 ** (8 * held.itemsize), COUNT).astype(f"u{held.itemsize}").view(held)
    if "float" in dtype:
        limits = ml_dtypes.finfo(held)
        edges = np.array([0, 1, limits.smallest_subnormal, limits.tiny, limits.max, np.inf, np.nan], "f8")
        codes[:1024] = random.choice(np.concatenate([edges, -edges]), 1024)
        codes[1024:1536] = random.integers(-60, 60, 512) / 8  # with each tie of float4
    return codes


def same_bits(got, expected):
    if got.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.isnan(got), is_nan := np.isnan(expected))
        got, expected = got[~is_nan], expected[~is_nan]
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def check(mode, function, first, second, result, wording="parallel", signed_zeros=True):
    """Against the program as written, which the interpreter runs an element at a time."""
    kernel, a, b = mapping(function, first, second, result, wording=wording), samples(first), samples(second, 1)
    kernel(a, b, expected := np.zeros_like(samples(result)))
    mode.run(kernel, a, b, got := np.ones_like(expected))
    if not signed_zeros:
        with np.errstate(invalid="ignore"):
            got[got == 0], expected[expected == 0] = 0, 0
    same_bits(got, expected)


def chained(a, b):
    return T.fma(a, b, -T.abs(b)) + a * b - (a + b) * a.dtype(0.3)


def extremes(a, b):
    return T.max(T.min(a, b), -T.abs(a * b))


def through_single(a, b):
    return a.dtype(T.float32(a) * T.float32(b)) / a.dtype(T.float32(a) - 0.5) + a.dtype(b * 0.1)


def converted(a, b):
    return a


def scaled(a, b):
    return T.float32(a) * b


def nibble_times_scale(a, b):
    return b.dtype(((T.int32(a) >> 4) & 15) - 8) * b


def less_zero_point(a, b):
    return (T.int32(a) & 15) - T.int32(b)


CASES = [
    *((function, half, half, half) for function in (chained, through_single) for half in HALVES),
    *((converted, small, "int8", half) for small in ("int8", "uint8", "int4", "uint4", FP4) for half in HALVES),
    *((converted, small, "int8", half) for small in ("float8_e4m3fn", "float8_e5m2") for half in HALVES),
    *((scaled, small, "float32", "bfloat16") for small in ("int8", "uint8", "int16", "int4", FP4, "float8_e4m3fn")),
    (scaled, "bfloat16", "float32", "float32"),
    *((converted, wide, "int8", small) for wide in ("float32", "float16") for small in ("float8_e4m3fn", FP4)),
    (converted, "bfloat16", "int8", "float8_e5m2"),
    (nibble_times_scale, "uint8", "bfloat16", "bfloat16"),
    (nibble_times_scale, "uint32", "float16", "float16"),
    (less_zero_point, "uint8", "uint8", "bfloat16"),
]


def named(value):
    return getattr(value, "__name__", None)


@lowered_modes
@pytest.mark.parametrize(("function", "first", "second", "result"), CASES, ids=named)
def test_whole_registers_give_the_same_bits(mode, function, first, second, result):
    check(mode, function, first, second, result)


@lowered_modes
@pytest.mark.parametrize("wording", ["guarded", "alone", "backwards"])
@pytest.mark.parametrize("case", [CASES[1], CASES[5], CASES[13], CASES[15], CASES[-3]], ids=lambda case: case[1])
def test_however_the_loop_is_worded(mode, case, wording):
    check(mode, *case, wording)


@lowered_modes
@pytest.mark.parametrize("half", HALVES)
def test_extremes_ignore_a_nan(mode, half):
    check(mode, extremes, half, half, half, signed_zeros=False)


@pytest.mark.parametrize(
    ("case", "present", "absent"),
    [
        ((chained, "float16", "float16", "float16"), "mul.rn.f16x2", "cvt."),
        ((nibble_times_scale, "uint8", "bfloat16", "bfloat16"), "fma.rn.bf16x2", "cvt."),
        ((scaled, "int8", "float32", "bfloat16"), "dp4a.s32.s32", "prmt.b32"),
        ((scaled, "uint8", "float32", "bfloat16"), "prmt.b32", "cvt.rn.f32.s32"),
        ((converted, "float8_e4m3fn", "int8", "bfloat16"), "cvt.rn.f16x2.e4m3x2", "cvt.rn.bf16"),
        ((converted, "float16", "int8", "float8_e4m3fn"), "cvt.rn.satfinite.e4m3x2.f16x2", "f32"),
    ],
)
def test_the_instructions_for_pairs_are_used(case, present, absent):
    source = mapping(*case).get_kernel_source(arch="sm_90a")
    assert present in source and absent not in source


@tilewright.jit
def explicit_pairs(dtype):
    @T.prim_func
    def pairs(a: T.Tensor((COUNT,), dtype), b: T.Tensor((COUNT,), dtype), y: T.Tensor((COUNT,), dtype)):
        with T.Kernel(1, threads=THREADS):
            start = T.get_thread_binding() * 16
            left, right = T.alloc_local(16, dtype), T.alloc_local(16, dtype)
            for i in T.vectorized(16):
                left[i], right[i] = a[start + i], b[start + i]
            for i in T.unroll(8):
                swapped = T.dtype(f"{dtype}x2")(left[2 * i + 1], left[2 * i])
                left[2 * i : 2 * i + 2] = T.add2(T.mul2(left[2 * i : 2 * i + 2], right[2 * i : 2 * i + 2]), swapped)
            for i in T.vectorized(16):
                y[start + i] = left[i]

    return pairs


@lowered_modes
def test_explicit_pairs_are_one_instruction(mode):
    kernel, a, b = explicit_pairs("float16"), samples("float16"), samples("float16", 1)
    mode.run(kernel, a, b, y := np.ones_like(a))
    with np.errstate(all="ignore"):
        same_bits(y, a * b + a.reshape(-1, 2)[:, ::-1].ravel())
    source = kernel.get_kernel_source(arch="sm_90a")
    assert "mul.rn.f16x2" in source and "mul.rn.f16 " not in source


@tilewright.jit
def entangled(wording):
    @T.prim_func
    def lanes(a: T.Tensor((COUNT,), "float16"), b: T.Tensor((COUNT,), "float16"), y: T.Tensor((COUNT,), "float16")):
        with T.Kernel(1, threads=THREADS):
            start = T.get_thread_binding() * 16
            x, z = T.alloc_local(18, "float16"), T.alloc_local(16, "float16")
            T.clear(x)
            for i in T.vectorized(16):
                x[i], z[i] = a[start + i], b[start + i]
            for i in T.unroll(16):
                if wording == "running":
                    x[i + 2] = x[i + 1] + z[i]
                elif wording == "exchanged":
                    old = x[i]
                    x[i] = z[i] * old
                    z[i] = old - x[i]
                else:
                    x[i] = x[i] * z[i]
                    if x[i] > 0:
                        z[i] = x[i] + z[i]
            for i in T.vectorized(16):
                y[start + i] = x[i] - z[i]

    return lanes


@lowered_modes
@pytest.mark.parametrize("wording", ["running", "exchanged", "tested"])
def test_a_store_that_the_loop_reads_is_not_put_off(mode, wording):
    kernel, (a, b) = entangled(wording), np.random.default_rng(0).normal(size=(2, COUNT)).astype("f2")
    kernel(a, b, expected := np.zeros_like(a))
    mode.run(kernel, a, b, y := np.ones_like(a))
    same_bits(y, expected)


@modes(*SIMULATED, *ON_GPU)
def test_neighbours_in_a_tensor_of_any_length_are_stored_apart(mode):
    count = T.dynamic("count")

    @T.prim_func
    def ends(y: T.Tensor((count,), "float16")):
        with T.Kernel(1, threads=1):
            if count > 1:
                y[0] = 1
                y[1] = 2

    mode.run(tilewright.compile(ends), y := np.zeros(3, "f2"))
    assert y.tolist() == [1, 2, 0]


@modes(*SIMULATED, *ON_GPU)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16"])
def test_both_lanes_may_convert_one_value(mode, dtype):
    @T.prim_func
    def repeated(a: T.Tensor((COUNT,), "int8"), y: T.Tensor((COUNT,), dtype)):
        with T.Kernel(1, threads=THREADS):
            for i in T.Parallel(COUNT):
                y[i] = a[i // 2]

    mode.run(tilewright.compile(repeated), a := samples("int8"), y := np.zeros(COUNT, held_as(dtype)))
    same_bits(y, a[: COUNT // 2].repeat(2).astype("f4").astype(y.dtype))


PART = 2**26


def canonical(values):
    """As int16, with the NaN that the GPU makes."""
    import torch

    return torch.where(values.isnan(), 0x7FFF, values.view(torch.int16))


@pytest.mark.gpu
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "fmin", "fmax", "neg", "abs"])
def test_every_pair_of_operands_on_the_gpu(name, half):
    import torch

    ours = {"fmin": T.min, "fmax": T.max, "neg": lambda a, b: -a, "abs": lambda a, b: T.abs(a)}
    kernel = mapping(ours.get(name) or (lambda a, b: getattr(a, f"__{name}__")(b)), half, half, half, PART)
    numbers, dtype = torch.arange(PART, dtype=torch.int32, device="cuda"), getattr(torch, half)
    is_unary, a = name in ("neg", "abs"), numbers.short().view(dtype)
    for part in range(1 if is_unary else 2**32 // PART):
        b = ((numbers >> 16) + part * (PART >> 16)).short().view(dtype)
        kernel(a, b, y := torch.empty_like(a))
        expected = getattr(torch, name)(*(x.float() for x in (a, b)[: 2 - is_unary])).to(dtype)
        assert torch.equal(y.view(torch.int16), canonical(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("small", ["float8_e4m3fn", "float8_e5m2", FP4])
def test_every_float32_is_narrowed_on_the_gpu(small):
    import torch

    kernel = mapping(converted, "float32", "float32", small, PART)
    numbers = torch.arange(PART, dtype=torch.int32, device="cuda")
    for start in range(-(2**31), 2**31, PART):
        x = (numbers + start).view(torch.float32)
        if small == FP4:
            size, codes = x.abs(), (x.view(torch.int32) < 0).byte() * 8
            for code, (below, above) in enumerate(pairwise(FP4_SIZES)):
                codes += size >= (below + above) / 2 if code % 2 else size > (below + above) / 2
            codes = torch.where(x.isnan(), 7, codes)
            y = torch.empty_like(expected := codes[::2] | codes[1::2] << 4)
        else:
            dtype = getattr(torch, small)
            y = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
            expected = torch.where(x.isnan(), 0x7F, y.view(torch.uint8))
            y = torch.empty_like(y)
        kernel(x, x, y)
        assert torch.equal(y.view(torch.uint8), expected)


@modes(*ON_GPU)
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("small", ["float8_e4m3fn", "float8_e5m2"])
def test_a_widened_nan_is_the_one_that_the_gpu_makes(mode, small, half):
    a = samples(small)
    mode.run(mapping(converted, small, "int8", half), a, samples("int8"), y := np.zeros(COUNT, held_as(half)))
    assert set(y.view("u2")[np.isnan(a)]) == {0x7FFF}


@lowered_modes
@pytest.mark.parametrize("dtype", HALVES)
def test_an_inner_loop_of_updates_is_done_in_pairs(mode, dtype):
    @T.prim_func
    def kernel(a: T.Tensor((COUNT,), dtype), b: T.Tensor((COUNT,), dtype), y: T.Tensor((COUNT // 2,), dtype)):
        with T.Kernel(1, threads=THREADS):
            total = T.alloc_fragment((COUNT // 2,), dtype)
            T.clear(total)
            for i in T.Parallel(COUNT // 2):
                for k in T.serial(2):
                    total[i] += a[k * (COUNT // 2) + i] * b[k * (COUNT // 2) + i]
                total[i] *= T.float32(0.3)
            T.copy(total, y)

    compiled, a, b = tilewright.compile(kernel), samples(dtype), samples(dtype, 1)
    compiled(a, b, expected := np.zeros(COUNT // 2, a.dtype))
    mode.run(compiled, a, b, got := np.ones_like(expected))
    same_bits(got, expected)
    text = compiled.get_kernel_source(arch="sm_90a")
    assert "uint4*)&a[" in text and not re.search(r"tw::(fma|add|mul)_b?f16\(", text)
