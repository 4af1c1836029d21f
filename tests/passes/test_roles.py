"""Values that pass between a block and the ranges of its threads that do tile work of their own."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered
from tilewright.diagnostics import ProgramError

Row = T.Tensor((256,), "float32")


@pytest.fixture
def row():
    """Distinct values, none of them zero."""
    return np.random.default_rng(0).permutation(256).astype("f4") + 1


@every_mode
def test_half_the_threads_can_store_a_product_that_all_of_them_made(mode, numbers):
    @T.prim_func
    def gram(A: T.Tensor((128, 64), "float16"), C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            a, acc = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True)
            if T.get_thread_binding() < 128:
                T.copy(acc, C)

    a, c = numbers("float16", 128, 64), np.zeros((128, 128), "f4")
    mode.run(tilewright.compile(gram), a, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ a.T)


@every_mode
@pytest.mark.parametrize("cleared_first", [False, True])
def test_one_role_reads_the_fragment_that_another_filled(mode, row, cleared_first):
    @T.prim_func
    def hand_over(A: Row, B: Row):
        with T.Kernel(1, threads=256):
            held, tx = T.alloc_fragment((256,), "float32"), T.get_thread_binding()
            if cleared_first:
                T.clear(held)
            if tx < 128:
                T.copy(A, held)
            T.sync_threads()
            if tx >= 128:
                T.copy(held, B)

    mode.run(tilewright.compile(hand_over), row, b := np.zeros(256, "f4"))
    np.testing.assert_array_equal(b, row)


@every_mode
def test_two_roles_and_the_block_read_one_fragment(mode, row):
    @T.prim_func
    def thrice(A: Row, B: T.Tensor((3, 256), "float32")):
        with T.Kernel(1, threads=256):
            held = T.alloc_fragment((256,), "float32")
            T.copy(A, held)
            if T.get_thread_binding() < 128:
                T.copy(held, B[0, :])
            else:
                T.copy(held, B[1, :])
            T.copy(held, B[2, :])

    mode.run(tilewright.compile(thrice), row, b := np.zeros((3, 256), "f4"))
    np.testing.assert_array_equal(b, [row] * 3)


@every_mode
def test_every_thread_sees_a_sum_that_one_role_made(mode, row):
    @T.prim_func
    def spread_sum(A: Row, B: Row):
        with T.Kernel(1, threads=256):
            x, total = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
            tx = T.get_thread_binding()
            total[0] = A[0]
            if tx < 128:
                T.copy(A, x)
                T.reduce_sum(x, total, dim=0)
            B[tx] = total[0]

    mode.run(tilewright.compile(spread_sum), row, b := np.zeros(256, "f4"))
    np.testing.assert_array_equal(b, row.sum())


@every_mode
def test_every_thread_sees_a_scalar_that_one_role_changed(mode, row):
    @T.prim_func
    def scale_then_step(A: Row, B: Row):
        with T.Kernel(1, threads=256):
            scaled, factor = T.alloc_shared((256,), "float32"), T.alloc_fragment((1,), "float32")
            tx = T.get_thread_binding()
            factor[0] = A[1]
            if tx < 128:
                for i in T.Parallel(256):
                    scaled[i] = A[i] * factor[0]
                factor[0] += 1
            B[tx] = scaled[tx] + factor[0]

    mode.run(tilewright.compile(scale_then_step), row, b := np.zeros(256, "f4"))
    np.testing.assert_array_equal(b, row * row[1] + row[1] + 1)


@every_mode
def test_every_thread_keeps_a_scalar_that_one_role_also_reads(mode, row):
    @T.prim_func
    def below_top(A: Row, B: Row, C: Row):
        with T.Kernel(1, threads=256):
            x, top = T.alloc_fragment((256,), "float32"), T.alloc_fragment((1,), "float32")
            tx = T.get_thread_binding()
            T.copy(A, x)
            T.reduce_max(x, top, dim=0)
            if tx < 128:
                for i in T.Parallel(256):
                    B[i] = A[i] - top[0]
            C[tx] = top[0]

    mode.run(tilewright.compile(below_top), row, b := np.zeros(256, "f4"), c := np.zeros(256, "f4"))
    np.testing.assert_array_equal(b, row - row.max())
    np.testing.assert_array_equal(c, row.max())


@every_mode
def test_one_role_reads_a_reducer_that_the_block_summed(mode, row):
    @T.prim_func
    def sum_twice(A: Row, B: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((256,), "float32")
            total = T.alloc_reducer((1,), "float32", op="sum", replication="all")
            T.copy(A, x)
            T.clear(total)
            for i in T.Parallel(256):
                total[0] += x[i]
            T.finalize_reducer(total)
            B[1] = total[0]
            if T.get_thread_binding() < 128:
                T.copy(total, B[0:1])

    mode.run(tilewright.compile(sum_twice), row, b := np.zeros(2, "f4"))
    np.testing.assert_array_equal(b, row.sum())


def test_a_reducer_that_the_block_sums_cannot_be_cleared_by_one_role():
    @T.prim_func
    def half_cleared(A: Row, B: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((256,), "float32")
            total = T.alloc_reducer((1,), "float32", op="sum", replication="all")
            T.copy(A, x)
            if T.get_thread_binding() < 128:
                T.clear(total)
            for i in T.Parallel(256):
                total[0] += x[i]
            T.finalize_reducer(total)
            B[0] = total[0]

    with pytest.raises(ProgramError, match="only some of the threads that use total change it here"):
        lowered(tilewright.compile(half_cleared))


@every_mode
def test_a_variable_set_in_a_role_differs_between_threads_after_it(mode, row):
    @T.prim_func
    def by_side(A: Row, C: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=256):
            staged, held = T.alloc_shared((256,), "float32"), T.alloc_fragment((1,), "float32")
            side = T.alloc_var("int32")
            held[0] = A[3]
            if T.get_thread_binding() >= 128:
                T.copy(A, staged)  # a tile operation makes the branch a role
                side = 1
            C[side] = held[0]

    mode.run(tilewright.compile(by_side), row, c := np.zeros(2, "f4"))
    np.testing.assert_array_equal(c, row[3])


@every_mode
def test_a_role_may_give_itself_the_first_turn(mode):
    @T.prim_func
    def turns(A: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            if tx < 128:
                T.named_barrier_arrive(1, 256)
                for _ in T.serial(3):
                    T.sync_threads(1, 256)
                    A[tx] *= 2
                    T.named_barrier_arrive(2, 256)
                T.sync_threads(1, 256)
            else:
                for _ in T.serial(3):
                    T.sync_threads(2, 256)
                    A[tx - 128] += 1
                    T.named_barrier_arrive(1, 256)

    mode.run(tilewright.compile(turns), a := np.arange(128, dtype="i4"))
    np.testing.assert_array_equal(a, np.arange(128) * 8 + 7)


@every_mode
def test_all_threads_take_an_else_together_when_the_uniform_test_fails(mode):
    @T.prim_func
    def either(Choice: T.Tensor((1,), "int32"), Out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            if T.get_thread_binding() < 128 and Choice[0] > 0:
                for i in T.Parallel(256):
                    T.atomic_add(Out[i], 10)
            else:
                for i in T.Parallel(256):
                    T.atomic_add(Out[i], 1)

    for choice, want in (0, 1), (1, 11):
        mode.run(tilewright.compile(either), np.array([choice], "i4"), out := np.zeros(256, "i4"))
        assert (out == want).all()


def sums_after_leaving(leaves):
    @T.prim_func
    def sums(X: T.Tensor((64, 64), "float32"), Out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile, totals = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment(64, "float32")
            if leaves(T.get_thread_binding(), X):
                T.thread_return()
            T.copy(X, tile)
            T.reduce_sum(tile, totals)
            T.copy(totals, Out)

    return tilewright.compile(sums)


@every_mode
@pytest.mark.filterwarnings("error")
def test_the_threads_that_stay_do_the_tile_work(mode):
    mode.run(sums_after_leaving(lambda tx, x: tx >= 64), np.ones((64, 64), "f4"), out := np.zeros(64, "f4"))
    assert (out == 64).all()


def test_tile_work_after_unknown_threads_have_left_is_warned_of():
    with pytest.warns(match="some may have left through T.thread_return"):
        sums_after_leaving(lambda tx, x: x[0, tx % 64] < 0)
