"""Loads and stores keep their meaning when they are widened, guarded, staged or packed."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode


@every_mode
def test_an_element_read_only_in_an_inner_loop_is_loaded(mode, numbers):
    @T.prim_func
    def horner(A: T.Tensor((1024,), "float32"), W: T.Tensor((3,), "float32"), B: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(1024):
                value = T.alloc_var("float32", init=0)
                for k in T.serial(3):
                    value = value * A[i] + W[k]
                B[i] = value

    a, w, b = numbers("float32", 1024), np.array([2, -3, 5], "f4"), np.zeros(1024, "f4")
    mode.run(tilewright.compile(horner), a, w, b)
    np.testing.assert_array_equal(b, np.polyval(w, a))


@every_mode
def test_an_unsigned_index_with_its_top_bit_set_is_out_of_bounds(mode):
    @T.prim_func
    def gather(A: T.Tensor((128,), "float32"), places: T.Tensor((128,), "uint64"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                B[i] = A[places[i]]

    a, b = np.arange(1, 129, dtype="f4"), np.full(128, 7, "f4")
    mode.run(tilewright.compile(gather), a, np.array([2**64 - 1, 2**63, 127, 128] * 32, "u8"), b)
    np.testing.assert_array_equal(b, [0, 0, 128, 0] * 32)


@every_mode
def test_a_copy_of_unknown_length_may_overlap_its_source(mode):
    @T.prim_func
    def shift(A: T.Tensor((1024,), "float32"), n: T.int32):
        with T.Kernel(1, threads=128):
            staged = T.alloc_shared((1024,), "float32")
            T.copy(A, staged)
            T.copy(staged[100 : 100 + n], staged[0:n])
            T.copy(staged, A)

    mode.run(tilewright.compile(shift), a := np.arange(1024, dtype="f4"), 700)
    np.testing.assert_array_equal(a, np.r_[100:800, 700:1024])


@every_mode
def test_many_threads_may_store_one_value_to_a_four_bit_element(mode):
    @T.prim_func
    def flags(A: T.Tensor((64,), "int32"), B: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            nibbles = T.alloc_shared((8,), "int4")
            T.clear(nibbles)
            nibbles[1] = 3
            for i in T.Parallel(64):
                if A[i] >= 0:
                    nibbles[4] = 1
            for i in T.Parallel(8):
                B[i] = T.cast(nibbles[i], "int32")

    mode.run(tilewright.compile(flags), np.zeros(64, "i4"), b := np.zeros(8, "i4"))
    assert b.tolist() == [0, 3, 0, 0, 1, 0, 0, 0]


@every_mode
def test_an_element_that_is_loaded_and_then_masked_stays_masked(mode, numbers):
    @T.prim_func
    def lower(A: T.Tensor((4, 32, 33), "float32"), C: T.Tensor((4, 32, 33), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((32, 33), "float32")
            for k in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(32, 33):
                    tile[i, j] = A[k, i, j]
                    if j > i:
                        tile[i, j] = 0
                T.copy(tile, C[k, :, :])

    a = numbers("float32", 4, 32, 33)
    mode.run(tilewright.compile(lower), a, c := np.zeros_like(a))
    np.testing.assert_array_equal(c, np.tril(a))


@every_mode
@pytest.mark.parametrize("factor, dtype", [(1103515245, "i4"), (6364136223846793005, "i8")])
def test_an_index_that_is_a_hash_wraps(mode, factor, dtype):
    def hashed(x):
        return (((x * factor + 1) * factor + 1) * factor + 1) % 1000

    @T.prim_func
    def scattered(A: T.Tensor((1000,), "int32"), C: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                C[i] = A[hashed(i)]

    mode.run(tilewright.compile(scattered), np.arange(1000, dtype="i4"), c := np.zeros(128, "i4"))
    np.testing.assert_array_equal(c, hashed(np.arange(128, dtype=dtype)))


@pytest.mark.filterwarnings("error")
def test_a_strided_loop_that_some_threads_skip_is_not_out_of_bounds():
    @T.prim_func
    def cleared(Out: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=64):
            counts, tx = T.alloc_shared((2, 8), "int32"), T.get_thread_binding()
            for i in T.serial(tx % 32, 8, 32):
                counts[tx // 32, i] = 0
            T.copy(counts, Out)

    tilewright.compile(cleared)(out := np.ones((2, 8), "i4"))
    assert not out.any()
