"""Passes move nothing across the program's own signals and waits."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import SIMULATED, every_mode
from tests.support.remarks import planned
from tilewright.diagnostics import ExecutionError

TILE = (64, 64)
Half, Single = T.Tensor(TILE, "float16"), T.Tensor(TILE, "float32")


@every_mode
def test_the_condition_of_a_clear_is_read_before_another_role_may_change_it(mode):
    @T.prim_func
    def restarts(A: Half, Restart: T.Tensor((4,), "int32"), C: Single):
        with T.Kernel(1, threads=256):
            a, restart = T.alloc_shared(TILE, "float16"), T.alloc_shared((1,), "int32")
            acc, full, empty = T.alloc_fragment(TILE, "float32"), T.alloc_barrier(1), T.alloc_barrier(128)
            T.copy(A, a)
            with T.ws(1):
                for k in range(4):
                    if T.get_thread_binding() == 128:
                        T.mbarrier_wait_parity(empty, (k & 1) ^ 1)
                        restart[0] = Restart[k]
                        T.mbarrier_arrive(full)
            with T.ws(0):
                T.clear(acc)
                for k in range(4):
                    T.mbarrier_wait_parity(full, k & 1)
                    if restart[0] != 0:
                        T.clear(acc)
                    T.mbarrier_arrive(empty)
                    T.gemm(a, a, acc, transpose_B=True)
                T.copy(acc, C)

    mode.run(tilewright.compile(restarts), np.ones(TILE, "f2"), np.array([1, 0, 1, 0], "i4"), c := np.zeros(TILE, "f4"))
    assert (c == 128).all()


@every_mode
def test_a_load_does_not_run_ahead_of_the_wait_for_its_index(mode, numbers):
    @T.prim_func
    def gather(Order: T.Tensor((4,), "int32"), A: T.Tensor((4, 128), "float32"), Out: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=256):
            rows, tile = T.alloc_shared((4,), "int32"), T.alloc_shared((128,), "float32")
            ready = T.alloc_barrier([1] * 4)
            with T.ws(1):
                for k in range(4):
                    if T.get_thread_binding() == 128:
                        rows[k] = Order[k]
                        T.mbarrier_arrive(ready[k])
            with T.ws(0):
                for k in T.Pipelined(4, num_stages=2):
                    T.mbarrier_wait_parity(ready[k], 0)
                    T.copy(A[rows[k], :], tile)
                    for j in T.Parallel(128):
                        Out[k, j] = tile[127 - j]

    order, a = np.array([2, 0, 3, 1], "i4"), numbers("float32", 4, 128)
    mode.run(tilewright.compile(gather), order, a, out := np.zeros_like(a))
    np.testing.assert_array_equal(out, a[order, ::-1])


@every_mode
def test_a_tile_is_not_refilled_while_a_store_still_reads_it(mode, numbers):
    @T.prim_func
    def relay(A: T.Tensor((256, 64), "float16"), C: T.Tensor((256, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(TILE, "float16")
            for k in T.Pipelined(4, num_stages=2):
                T.tma_store_wait(0)
                T.sync_threads()
                T.copy(A[k * 64, 0], tile)
                T.fence_proxy_async()
                T.sync_threads()
                T.tma_copy(tile, C[k * 64, 0])
            T.tma_store_wait(0)

    a = numbers("float16", 256, 64)
    mode.run(tilewright.compile(relay), a, c := np.zeros_like(a))
    np.testing.assert_array_equal(c, a)


@every_mode
@pytest.mark.parametrize("by_hand", [True, False], ids=["its own waits", "the compiler's"])
def test_a_tile_is_not_refilled_while_a_product_still_reads_it(mode, numbers, by_hand):
    @T.prim_func
    def squares(A: T.Tensor((256, 64), "float16"), C: Single):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32")
            T.clear(acc)
            if by_hand:
                T.warpgroup_commit_batch()
            for k in T.Pipelined(4, num_stages=2):
                T.wait_wgmma(0)
                T.copy(A[k * 64, 0], tile)
                T.wgmma_gemm(tile, tile, acc, transpose_B=True)
            T.wait_wgmma(0)
            T.copy(acc, C)

    a = numbers("float16", 256, 64)
    mode.run(kernel := tilewright.compile(squares), a, c := np.zeros(TILE, "f4"))
    assert (planned(kernel).producer is None) == by_hand
    np.testing.assert_array_equal(c, sum(x @ x.T for x in np.split(a.astype("f4"), 4)))


@every_mode
def test_a_wait_counts_a_product_that_wgmma_cannot_make(mode, numbers):
    @T.prim_func
    def both(A: Half, B: Single, C: Single, D: Single):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float32")
            first, second = T.alloc_fragment(TILE, "float32"), T.alloc_fragment(TILE, "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.wgmma_gemm(a, a, first, clear_accum=True)
            T.wgmma_gemm(b, b, second, clear_accum=True)  # wgmma cannot transpose float32
            T.wait_wgmma(1)
            T.copy(first, C)
            T.wait_wgmma(0)
            T.copy(second, D)

    b, c, d = numbers("float32", *TILE), np.zeros(TILE, "f4"), np.zeros(TILE, "f4")
    mode.run(tilewright.compile(both), b.astype("f2"), b, c, d)
    np.testing.assert_array_equal([c, d], [b @ b] * 2)


@every_mode
def test_a_wait_counts_a_store_that_tma_cannot_make(mode, numbers):
    @T.prim_func
    def both(A: Half, C: Half, Narrow: T.Tensor((64, 63), "float16")):
        with T.Kernel(1, threads=128):
            first, second = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float16")
            T.copy(A, first)
            T.copy(A, second)
            T.fence_proxy_async()
            T.sync_threads()
            T.tma_copy(first, C)
            T.tma_copy(second, Narrow[0, 0])
            T.tma_store_wait(1)
            T.sync_threads()
            T.clear(first)
            T.tma_store_wait(0)

    a, c, narrow = numbers("float16", *TILE), np.zeros(TILE, "f2"), np.zeros((64, 63), "f2")
    mode.run(tilewright.compile(both), a, c, narrow)
    np.testing.assert_array_equal(c, a)
    np.testing.assert_array_equal(narrow, a[:, :63])


def test_a_load_that_nobody_waits_for_is_the_programs_fault():
    @T.prim_func
    def hasty(A: Single, C: Single):
        with T.Kernel(1):
            tile, loaded = T.alloc_shared(TILE, "float32"), T.alloc_barrier(128)
            T.tma_copy(A, tile, barrier=loaded)
            T.copy(tile, C)

    with pytest.raises(ExecutionError, match=r"(?s)TMA.*T.copy\(tile, C\)"):
        SIMULATED[1].run(tilewright.compile(hasty), np.ones(TILE, "f4"), np.ones(TILE, "f4"))


@every_mode
def test_no_barrier_comes_between_roles_that_hand_over_through_a_flag(mode):
    @T.prim_func
    def reverse(A: T.Tensor((128,), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tile, written, tx = T.alloc_shared((128,), "int32"), T.alloc_shared((1,), "int32"), T.get_thread_binding()
            T.clear(written)
            T.sync_threads()
            if tx < 128:
                while T.atomic_load(written[0], "acquire") < 128:
                    pass
                C[tx] = tile[127 - tx]
            else:
                tile[tx - 128] = A[tx - 128]
                T.atomic_add(written[0], 1, "release")

    a = np.arange(128, dtype="i4")
    mode.run(tilewright.compile(reverse), a, c := np.zeros_like(a))
    np.testing.assert_array_equal(c, a[::-1])


@every_mode
def test_parts_of_a_block_may_keep_in_step_through_loops_of_different_lengths(mode, numbers):
    @T.prim_func
    def halves(Trips: T.Tensor((2,), "int32"), A: T.Tensor((4, 128), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tile, total, tx = T.alloc_shared((2, 64), "int32"), T.alloc_var("int32", 0), T.get_thread_binding()
            half = tx // 64
            for k in range(Trips[half]):
                tile[half, tx % 64] = A[k, tx]
                T.sync_threads(1 + half, 64)
                total += tile[half, 63 - tx % 64]
                T.sync_threads(1 + half, 64)
            tile[half, tx % 64] = total
            C[tx] = tile[1 - half, tx % 64]

    a = numbers("int32", 4, 128)
    mode.run(tilewright.compile(halves), np.array([1, 3], "i4"), a, c := np.zeros(128, "i4"))
    np.testing.assert_array_equal(c, np.r_[a[:3, 64:].sum(0)[::-1], a[0, :64][::-1]])


@every_mode
@pytest.mark.parametrize("nested", [False, True])
def test_roles_that_share_threads_get_barriers_beside_signals(mode, nested):
    @T.prim_func
    def mirrored(Out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=384):
            values, done, tx = T.alloc_shared((256,), "int32"), T.alloc_barrier(1), T.get_thread_binding()
            with T.ws(0, 1):
                if nested:
                    with T.ws(0):
                        for i in T.Parallel(256):
                            values[i] = i
                    for i in T.Parallel(256):
                        Out[i] = values[255 - i]
                else:
                    for i in T.Parallel(256):
                        values[i] = i
            with T.ws(2):
                T.mbarrier_wait_parity(done, 0)
            with T.ws(0, 1):
                if not nested:
                    for i in T.Parallel(256):
                        Out[i] = values[255 - i]
                if tx == 0:
                    T.mbarrier_arrive(done)

    mode.run(tilewright.compile(mirrored), out := np.zeros(256, "i4"))
    np.testing.assert_array_equal(out, np.arange(256)[::-1])
