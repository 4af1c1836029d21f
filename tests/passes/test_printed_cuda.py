"""The printed text gives the CUDA compiler no freedom to change the answer."""

import re

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.fuzz import on_host
from tests.support.modes import ON_GPU, every_mode
from tilewright.cuda.compiler import find_compiler
from tilewright.ops.programs.gemm import gemm
from tilewright.ops.programs.staged_rows import staged_softmax


def kernel_text(kernel):
    """Without the helper functions that precede it."""
    return kernel.get_kernel_source(arch="sm_90a").partition("__global__")[2]


@tilewright.jit
def through_a_tensor():
    @T.prim_func
    def through_a_tensor(A: T.Tensor((1,), "float32"), step: T.Tensor((1,), "float32"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            before = A[0]
            T.sync_threads()
            if tx == 5:
                A[0] = before + step[0]
            T.sync_threads()
            B[tx] = A[0] - before

    return through_a_tensor


def test_only_a_tensor_that_nobody_writes_is_restrict():
    assert re.findall(r"__restrict__ (\w+)", kernel_text(through_a_tensor())) == ["step"]


@every_mode
def test_a_tensor_is_read_again_after_a_barrier(mode):
    mode.run(through_a_tensor(), np.array([3], "f4"), np.array([7], "f4"), b := np.zeros(128, "f4"))
    np.testing.assert_array_equal(b, 7)


@tilewright.jit
def shifted_sum(direction, step):
    @T.prim_func
    def shifted_sum(A: T.Tensor((128,), "uint32"), B: T.Tensor((128,), "uint32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            for k in T.unroll(2):
                B[tx] += A[tx] >> step * k if direction == ">>" else A[tx] << step * k

    return shifted_sum


@pytest.mark.parametrize("direction", ["<<", ">>"])
def test_only_a_count_below_the_width_is_left_to_the_shift_operator(direction):
    assert direction in kernel_text(shifted_sum(direction, 31))
    assert direction not in kernel_text(shifted_sum(direction, 32))


@every_mode
@pytest.mark.parametrize("direction", ["<<", ">>"])
def test_a_shift_by_the_whole_width_gives_zero(mode, direction):
    a, b = np.arange(128, dtype="u4") * 0x01010101, np.zeros(128, "u4")
    mode.run(shifted_sum(direction, 32), a, b)
    np.testing.assert_array_equal(b, a)


@every_mode
def test_a_pipelined_loop_with_as_many_stages_as_its_most_trips_makes_only_its_own(mode):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def main(out: T.Tensor((blocks, 3, 64), "int32")):
        with T.Kernel(blocks, threads=64) as block:
            for trip in T.Pipelined(T.min(block + 2, 3), num_stages=3):
                for i in T.Parallel(64):
                    out[block, trip, i] = 1

    mode.run(kernel := tilewright.compile(main), out := np.zeros((2, 3, 64), "i4"))
    assert out.sum((1, 2)).tolist() == [128, 192]
    assert "unroll 3" not in kernel.get_kernel_source(arch="sm_80")


def contended_sums(dtype, in_shared):
    """Every element of each trip's product is added to one of three sums, between barriers and beside a producer."""

    @T.prim_func
    def sums(A: T.Tensor((64, 256), "float16"), S: T.Tensor((2, 3), dtype), C: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            tally = T.alloc_shared((3,), dtype)
            T.clear(tally)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(tally[j % 3] if in_shared else S[block, j % 3], T.cast(acc[i, j], dtype))
                T.sync_threads()
            if in_shared:
                T.copy(tally, S[block, :])
            T.copy(acc, C[block, :, :])

    return tilewright.compile(sums)


@every_mode
@pytest.mark.parametrize("dtype, shared", [("float16", False), ("float16", True), ("float32", True), ("int64", True)])
def test_an_atomic_that_retries_is_a_loop_that_the_compiler_can_see(mode, dtype, shared):
    kernel = contended_sums(dtype, shared)
    source = kernel.get_kernel_source(arch="sm_90a")
    assert "mbarrier" in source and "atomicCAS" in source and "red.relaxed" not in source

    a, sums, c = np.tile(np.eye(64, dtype="f2"), 4), np.zeros((2, 3), dtype), np.zeros((2, 64, 64), "f4")
    mode.run(kernel, a, sums, c)
    np.testing.assert_array_equal(sums, [[88, 84, 84]] * 2)
    np.testing.assert_array_equal(c, [np.eye(64)] * 2)


@every_mode
def test_a_run_time_slice_of_an_operand_is_one_term_of_its_descriptor(mode, numbers):
    @T.prim_func
    def sliced(
        Part: T.Tensor((1,), "int32"),
        A: T.Tensor((64, 64), "float16"),
        B: T.Tensor((16, 64), "float16"),
        C: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((16, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            first = Part[0] % 4 * 16
            T.gemm(a[:, first : first + 16], b, acc, clear_accum=True)
            T.copy(acc, C)

    kernel, a, b = tilewright.compile(sliced), numbers("float16", 64, 64), numbers("float16", 16, 64)
    assert "descriptor_base + (first >> 3)," in kernel_text(kernel)
    mode.run(kernel, np.array([6], "i4"), a, b, c := np.zeros((64, 64), "f4"))
    np.testing.assert_array_equal(c, a[:, 32:48].astype("f4") @ b.astype("f4"))


@every_mode
def test_the_address_and_the_condition_of_a_copy_keep_their_parentheses(mode):
    @T.prim_func
    def rotate(Shift: T.Tensor((1,), "int32"), A: T.Tensor((512,), "int8"), C: T.Tensor((512,), "int8")):
        with T.Kernel(1, threads=32):
            tile, tx = T.alloc_shared((512,), "int8"), T.get_thread_binding()
            at = (tx + Shift[0]) * 16
            T.ptx_cp_async(T.address_of(tile[at % 512]), T.address_of(A[tx * 16]), 16, tx < 8 if at > 0 else tx < 16)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, C)

    kernel, a = tilewright.compile(rotate), np.arange(512).astype("i1")
    assert re.search(r"\(shared_base \+ \(.* & 511\), .*, \(\(.*\) \? .* : .*\) \? 16 : 0\);", kernel_text(kernel))
    mode.run(kernel, np.array([3], "i4"), a, c := np.ones_like(a))
    np.testing.assert_array_equal(c, np.roll(np.where(np.arange(512) < 128, a, 0), 48))


def test_no_access_is_widened_across_a_release_or_an_acquire():
    Floats, Flags = T.Tensor((1024,), "float32"), T.Tensor((1024,), "int32")

    @T.prim_func
    def publish(X: Floats, Data: Floats, Flag: Flags):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                Data[i] = X[i] * 2
                T.atomic_store(Flag[i], 1, "release")

    @T.prim_func
    def collect(Data: Floats, Flag: Flags, Out: Floats):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                if T.atomic_load(Flag[i], "acquire") == 1:
                    Out[i] = Data[i]

    writer, reader = (kernel_text(tilewright.compile(program)) for program in (publish, collect))
    assert writer.rindex("Data[") < writer.index("tw::atomic") and reader.index("tw::atomic") < reader.index("Data[")


def test_an_external_call_is_made_by_only_one_holder_of_a_row():
    @T.prim_func
    def tally(A: T.Tensor((4, 128), "float32"), Out: T.Tensor((4,), "float32"), Kept: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((4, 128), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(A, x)
            T.reduce_sum(x, sums)
            for i in T.Parallel(4):
                sums[i] *= 2
                T.call_extern("handle", "atomicAdd", T.access_ptr(Out[i], "rw"), sums[i])
            T.copy(sums, Kept)

    assert re.search(r"if \(.*tx.*\) \{\n[^}]*atomicAdd\(", kernel_text(tilewright.compile(tally)))


@tilewright.jit
def banded(loads):
    @T.prim_func
    def banded(A: T.Tensor((128,), "float32"), low: T.int32, high: T.int32):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            A[tx] = T.if_then_else((low > 0) & (A[tx] < high if loads else tx < high), 1.0, 2.0)

    return banded


def test_only_a_test_that_loads_nothing_is_made_where_the_program_would_skip_it():
    assert "&&" not in kernel_text(banded(False)) and "&&" in kernel_text(banded(True))


@every_mode
@pytest.mark.parametrize("low", [0, 2])
def test_a_choice_between_values_needs_both_its_tests(mode, low):
    mode.run(banded(False), a := np.zeros(128, "f4"), low, 40)
    np.testing.assert_array_equal(a, np.where((low > 0) & (np.arange(128) < 40), 1, 2))


def test_a_persistent_block_ends_each_tile_with_its_warps_whole():
    consumers = kernel_text(gemm(4096, 4096, 4096)).partition("setmaxnreg.dec")[0]
    assert re.search(r"__syncwarp\(\);\s*}\s*tw::tma_store_wait_read_0", consumers)


def test_a_vector_at_a_64_bit_index_is_stored_whole():
    text = staged_softmax(None, 4099, threads=64).get_kernel_source(arch="sm_90a")
    stores = set(re.findall(r"st\.global\.(v4)?\.?[ub](\d+)", find_compiler("sm_90a").compile(text, "sm_90a").ptx))
    assert stores == {("v4", "32"), ("", "16")}  # the second for a row's ragged ends


@pytest.mark.parametrize(("dtype", "columns"), [("int8", 512), ("int16", 512), ("float32", 516), ("int32", 514)])
def test_such_a_vector_lands_in_its_place(dtype, columns):
    rows = T.dynamic("rows")

    @T.prim_func
    def reverse(X: T.Tensor((rows, columns), dtype), Y: T.Tensor((rows, columns), dtype)):
        with T.Kernel(rows, threads=32) as row:
            for j in T.Parallel(columns):
                Y[rows - 1 - row, j] = X[row, j] + 1

    text = tilewright.compile(reverse).get_kernel_source(arch="sm_80")
    assert re.search(r"\(\(uint[24]\*\)&Y\[0\]\)\[", text)
    x = (np.arange(5 * columns).reshape(5, columns) % 101).astype(dtype)
    on_host.run(text, 5, 32, {"X": x, "Y": (y := np.zeros_like(x)), "rows": 5})
    np.testing.assert_array_equal(y, x[::-1] + 1)


def test_the_least_int32_is_widened_before_it_is_negated():
    @T.prim_func
    def scale(X: T.Tensor((32,), "int32"), Y: T.Tensor((32,), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                Y[i] = -1000 * X[i] % (T.int64(X[i]) | 7) < i

    x = np.full(32, -(2**31), "int32")
    on_host.run(
        tilewright.compile(scale).get_kernel_source(arch="sm_80"), 1, 32, {"X": x, "Y": (y := np.zeros(32, "int64"))}
    )
    np.testing.assert_array_equal(y, np.arange(32) > 1000 * 2**31 % (-(2**31) | 7))


@pytest.mark.filterwarnings("ignore:.*nothing has written yet")
@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("place", ["text", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_sums_that_were_never_cleared_start_from_zero(place, is_cleared):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            products, squares = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            if is_cleared:
                T.clear(products)
                T.clear(squares)
            T.copy(A, tile)
            T.gemm(tile, tile, products)
            for i, j in T.Parallel(64, 64):
                squares[i, j] += tile[i, j] * tile[i, j]
                B[i, j] = products[i, j] + squares[i, j]

    compiled = tilewright.compile(kernel)
    if place == "text":
        zeroed = re.findall(r"float (\w+)\[\d+\] = {};", kernel_text(compiled))
        assert sorted(zeroed) == ["products", "squares"] * (not is_cleared)
    else:
        for mode in ON_GPU:
            mode.run(compiled, np.ones((64, 64), "f2"), b := np.zeros((64, 64), "f4"))
            np.testing.assert_array_equal(b, 65)


@every_mode
def test_an_array_stays_in_registers_under_a_test_of_its_index(mode):
    @T.prim_func
    def kernel(A: T.Tensor((128, 16), "float32"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            held, tx = T.alloc_local((16,), "float32"), T.get_thread_binding()
            T.clear(held)
            for half in T.unroll(2):
                if half == tx // 2 % 2:
                    for k in T.vectorized(8):
                        held[half * 8 + k] = A[tx, k]
            total = T.alloc_var("float32")
            for k in T.unroll(16):
                total += held[k] * k
            B[tx] = total

    a, b = np.ones((128, 16), "f4"), np.zeros(128, "f4")
    mode.run(compiled := tilewright.compile(kernel), a, b)
    assert b.tolist() == [28, 28, 92, 92] * 32
    assert compiled.resources("sm_90a")[0].stack_bytes == 0


@pytest.mark.parametrize(("dtype", "joint"), [("int64", " || "), ("int32", " | ")])
def test_a_long_division_is_made_only_where_the_program_makes_it(dtype, joint):
    @T.prim_func
    def kernel(A: T.Tensor((32,), dtype), by: T.int32):
        with T.Kernel(1, threads=32):
            value = A[tx := T.get_thread_binding()]
            if value < 0 or value // by == 1:
                A[tx] = 0

    assert joint in kernel_text(tilewright.compile(kernel))


@pytest.mark.parametrize("where", ["compiled", pytest.param("run", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "name"), [("float16", "half"), ("bfloat16", "bfloat16")])
def test_cudas_own_conversions_give_their_bits(dtype, name, where):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            B[tx] = T.call_extern(dtype, f"__float2{name}_rz", A[tx])

    compiled = tilewright.compile(kernel)
    assert "tw::to_" not in kernel_text(compiled) and compiled.cubin("sm_80")
    if where == "run":
        ON_GPU[0].run(compiled, np.full(32, 2 - 2.0**-20, "f4"), b := np.zeros(32, "f4"))
        np.testing.assert_array_equal(b, 2 - 2.0 ** (-10 if dtype == "float16" else -7))
