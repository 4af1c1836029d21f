import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode


def wgmma_calls(kernel):
    body = kernel.get_kernel_source(arch="sm_90a").partition("__global__")[2]
    return [line.split("tw::")[1].split("(")[0] for line in body.splitlines() if "tw::wgmma_m64" in line]


@tilewright.jit
def twice(m, n, dtype, sums, in_registers):
    @T.prim_func
    def twice(A: T.Tensor((m, 128), dtype), B: T.Tensor((n, 128), dtype), C: T.Tensor((m, n), sums), clear: T.int32):
        with T.Kernel(1, threads=128):
            a = (T.alloc_fragment if in_registers else T.alloc_shared)((m, 128), dtype)
            b, total = T.alloc_shared((n, 128), dtype), T.alloc_fragment((m, n), sums)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(total, 99)
            T.gemm(a, b, total, transpose_B=True, clear_accum=True)
            T.gemm(a, b, total, transpose_B=True, clear_accum=clear == 1)
            T.copy(total, C)

    return twice


@every_mode
@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(("dtype", "sums"), [("float16", "float32"), ("float16", "float16"), ("int8", "int32")])
def test_each_part_of_an_accumulator_is_cleared_only_by_its_first_step(numbers, mode, dtype, sums, in_registers):
    a, b = numbers(dtype, 128, 128), numbers(dtype, 32, 128)
    for clear in (0, 1):
        mode.run(twice(128, 32, dtype, sums, in_registers), a, b, c := np.zeros((128, 32), sums), clear)
        np.testing.assert_array_equal(c, (2 - clear) * (a.astype("f8") @ b.astype("f8").T))


def test_a_product_is_one_call():
    assert [call.split("_")[3] for call in wgmma_calls(twice(128, 32, "float16", "float32", True))] == ["x16"] * 2


@tilewright.jit
def from_a_column():
    @T.prim_func
    def from_a_column(A: T.Tensor((64, 128), "float16"), C: T.Tensor((64, 64), "float32"), part: T.int32):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 128), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            start = part % 4 * 16
            T.gemm(a[:, start : start + 64], a[:, 0:64], total, transpose_B=True, clear_accum=True)
            T.copy(total, C)

    return from_a_column


@every_mode
@pytest.mark.parametrize("part", [0, 3])
def test_steps_that_may_cross_a_panel_anywhere_stay_a_loop(numbers, mode, part):
    assert wgmma_calls(from_a_column()) == ["wgmma_m64n64k16_ss"]
    mode.run(from_a_column(), a := numbers("float16", 64, 128), c := np.zeros((64, 64), "f4"), part)
    np.testing.assert_array_equal(c, a[:, 16 * part :][:, :64].astype("f8") @ a[:, :64].astype("f8").T)


@tilewright.jit
def powers(dtype):
    @T.prim_func
    def powers(A: T.Tensor((64, 64), dtype), B: T.Tensor((64, 64), dtype), trips: T.int32):
        with T.Kernel(1, threads=128):
            b = T.alloc_shared((64, 64), dtype)
            left, total = T.alloc_fragment((64, 64), dtype), T.alloc_fragment((64, 64), dtype)
            T.copy(A, total)
            T.copy(B, b)
            for _ in T.serial(trips):
                T.copy(total, left)
                T.gemm(left, b, total, transpose_B=True, clear_accum=True)
            T.copy(total, A)

    return powers


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_result_that_is_the_next_left_operand_is_not_overwritten_early(numbers, mode, dtype):
    a, rotation = numbers(dtype, 64, 64), np.roll(np.eye(64, dtype=dtype), 19, axis=0)
    expected = np.roll(a, 3 * 19, axis=1)
    mode.run(powers(dtype), a, rotation, 3)
    np.testing.assert_array_equal(a, expected)


def test_an_accumulator_that_is_cleared_only_at_run_time_starts_out_set():
    assert "total[32] = {};" in twice(128, 32, "float16", "float32", False).get_kernel_source(arch="sm_90a")


@every_mode
def test_a_result_far_smaller_than_its_tile_needs_no_registers_for_the_rest(mode):
    @T.prim_func
    def kernel(A: T.Tensor((32, 64), "float16"), C: T.Tensor((32, 32), "float16")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            total = T.alloc_fragment((128, 256), "float32")
            T.copy(A[0, 0], a)
            T.copy(A[0, 0], b)
            if T.get_thread_binding() >= 128:
                T.gemm(a, b, total, transpose_B=True, clear_accum=True)
                T.copy(total, C[0, 0])

    a, c = np.random.default_rng(0).integers(-2, 3, (32, 64)).astype("f2"), np.zeros((32, 32), "f2")
    mode.run(compiled := tilewright.compile(kernel), a, c)
    np.testing.assert_array_equal(c, a @ a.T)
    assert compiled.resources("sm_90a")[0].spill_bytes == 0
