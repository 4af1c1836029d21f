"""A fragment acts as one array, however its elements are spread over threads or repeated among them."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode


@every_mode
def test_a_store_just_before_a_break_reaches_the_accumulator(mode, numbers):
    @T.prim_func
    def until_large(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            T.copy(A, a)
            for _ in range(4):
                T.gemm(a, a, acc, transpose_B=True)
                if acc[0, 0] > 100:
                    acc[0, 0] = -1
                    break
            T.copy(acc, C)

    a, c = numbers("float16", 64, 64), np.zeros((64, 64), "f4")
    a[0] = 1  # so that the corner grows by 64 a trip
    mode.run(tilewright.compile(until_large), a, c)
    wanted = 2 * a.astype("f4") @ a.T
    wanted[0, 0] = -1
    np.testing.assert_array_equal(c, wanted)


@every_mode
@pytest.mark.parametrize("clear", [False, True])
def test_a_product_may_overwrite_its_own_operand(mode, numbers, clear):
    @T.prim_func
    def square(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            T.copy(A, a)
            T.copy(A, acc)
            T.gemm(acc, a, acc, clear_accum=clear)
            T.copy(acc, C)

    a, c = numbers("float16", 64, 64), np.zeros((64, 64), "f2")
    mode.run(tilewright.compile(square), a, c)
    np.testing.assert_array_equal(c, a @ a + (0 if clear else a))


@every_mode
def test_a_loop_of_unknown_length_runs_past_a_fragment_that_it_reads_under_a_condition(mode, numbers):
    n = T.dynamic("n")

    @T.prim_func
    def pad(A: T.Tensor((64,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((64,), "float32")
            T.copy(A, held)
            for i in T.Parallel(n):
                B[i] = T.if_then_else(i < 64, held[i], -1.0)

    a, b = numbers("float32", 64), np.zeros(100, "f4")
    mode.run(tilewright.compile(pad), a, b)
    np.testing.assert_array_equal(b, np.pad(a, (0, 36), constant_values=-1))


@every_mode
@pytest.mark.parametrize("kept_in", ["variable", "local array"])
def test_a_running_total_counts_each_element_of_a_row_vector_once(mode, numbers, kept_in):
    @T.prim_func
    def doubled_tops(A: T.Tensor((16, 64), "float32"), B: T.Tensor((16,), "float32"), total: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            x, tops = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16,), "float32")
            variable, array = T.alloc_var("float32"), T.alloc_local((1,), "float32")
            array[0] = 0
            T.copy(A, x)
            T.reduce_max(x, tops, dim=1)
            for i in T.Parallel(16):
                tops[i] *= 2
                if kept_in == "variable":
                    variable += tops[i]
                else:
                    array[0] += tops[i]
            T.atomic_add(total[0], variable + array[0])
            T.copy(tops, B)

    a, b, total = numbers("float32", 16, 64), np.zeros(16, "f4"), np.zeros(1, "f4")
    mode.run(tilewright.compile(doubled_tops), a, b, total)
    np.testing.assert_array_equal(b, 2 * a.max(axis=1))
    assert total[0] == b.sum()


@every_mode
def test_an_element_of_a_row_vector_gets_one_random_number(mode, numbers):
    @T.prim_func
    def row_noise(A: T.Tensor((16, 64), "float32"), C: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            x, per_row = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16,), "float32")
            T.rng_init(1)
            T.copy(A, x)
            T.reduce_max(x, per_row, dim=1)  # gives each element several holders
            for i in T.Parallel(16):
                per_row[i] = T.rng_rand_float()
            for i, j in T.Parallel(16, 64):
                x[i, j] = per_row[i]
            T.copy(x, C)

    c = np.zeros((16, 64), "f4")
    mode.run(tilewright.compile(row_noise), numbers("float32", 16, 64), c)
    np.testing.assert_array_equal(c, c[:, :1].repeat(64, axis=1))
    assert len(set(c[:, 0])) == 16


@every_mode
def test_a_store_from_a_fragment_is_made_by_a_thread_that_has_not_returned(mode):
    @T.prim_func
    def last_thread(A: T.Tensor((1,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((1,), "float32")
            held[0] = A[0] + 9
            if T.get_thread_binding() != 127:
                T.thread_return()
            C[0] += held[0]

    c = np.array([100], "f4")
    mode.run(tilewright.compile(last_thread), np.array([2], "f4"), c)
    assert c[0] == 111


@every_mode
def test_iterations_may_meet_on_later_trips_only(mode):
    @T.prim_func
    def pools(A: T.Tensor((128,), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_fragment((128,), "int32")
            T.clear(sums)
            for k in range(4):
                for i in T.Parallel(128):
                    sums[i // (k + 1)] += A[i]
            T.copy(sums, C)

    a = np.arange(128, dtype="i4")
    mode.run(tilewright.compile(pools), a, c := np.zeros_like(a))
    np.testing.assert_array_equal(c, sum(np.bincount(a // (k + 1), a, 128) for k in range(4)))


@every_mode
@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_accumulator_may_decide_whether_it_is_cleared(mode, by_keyword):
    @T.prim_func
    def bounded(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.fill(acc, 1)
            for _ in range(4):
                if not by_keyword and acc[0, 0] > 100:
                    T.clear(acc)
                T.gemm(a, a, acc, transpose_B=True, clear_accum=by_keyword and acc[0, 0] > 100)
            T.copy(acc, C)

    mode.run(tilewright.compile(bounded), np.ones((64, 64), "f2"), c := np.zeros((64, 64), "f4"))
    assert (c == 128).all()


@pytest.mark.filterwarnings("error")
def test_a_fragment_of_no_elements_needs_no_writing():
    @T.prim_func
    def empty(A: T.Tensor((0,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            row, total = T.alloc_fragment((0,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(A, row)
            T.reduce_sum(row, total)
            C[0] = total[0]

    tilewright.compile(empty)(np.zeros(0, "f4"), c := np.ones(1, "f4"))
    assert c[0] == 0


@every_mode
def test_a_loops_own_layout_may_use_only_some_of_the_threads(mode):
    @T.prim_func
    def owners(Out: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128, loop_layout=T.Fragment((128,), forward_fn=lambda i: (i // 4, i % 4))):
                Out[i] = T.get_thread_binding()

    mode.run(tilewright.compile(owners), out := np.zeros(128, "i4"))
    np.testing.assert_array_equal(out, np.arange(128) // 4)


@every_mode
def test_one_loop_may_sum_both_rows_and_columns(mode, numbers):
    @T.prim_func
    def margins(X: T.Tensor((64, 64), "float32"), Out: T.Tensor((2, 64), "float32")):
        with T.Kernel(1):
            rows, columns = T.alloc_fragment(64, "float32"), T.alloc_fragment(64, "float32")
            T.clear(rows)
            T.clear(columns)
            for i, j in T.Parallel(64, 64):
                value = X[i, j]
                rows[i] += value
                columns[j] += value
            T.copy(rows, Out[0, :])
            T.copy(columns, Out[1, :])

    kernel, x = tilewright.compile(margins), numbers("float32", 64, 64)
    assert len(kernel.cubin()) < 100_000  # no one thread has all the iterations
    mode.run(kernel, x, out := np.zeros((2, 64), "f4"))
    np.testing.assert_array_equal(out, [x.sum(axis=1), x.sum(axis=0)])
