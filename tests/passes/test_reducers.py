"""Sums into a reducer or a fragment take in each term exactly once."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode

n = T.dynamic("n")


@every_mode
def test_a_finalized_reducer_can_be_changed_like_any_fragment(mode, numbers):
    @T.prim_func
    def rms_norm(A: T.Tensor((4, 256), "float32"), B: T.Tensor((4, 256), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((4, 256), "float32")
            scale = T.alloc_reducer((4,), "float32", op="sum", replication="all")
            T.copy(A, x)
            T.clear(scale)
            for i, j in T.Parallel(4, 256):
                scale[i] += x[i, j] * x[i, j]
            T.finalize_reducer(scale)
            for i in T.Parallel(4):
                scale[i] = T.rsqrt(scale[i] / 256)
            for i, j in T.Parallel(4, 256):
                B[i, j] = x[i, j] * scale[i]

    a, b = numbers("float32", 4, 256), np.zeros((4, 256), "f4")
    mode.run(tilewright.compile(rms_norm), a, b)
    np.testing.assert_allclose(b, a / np.sqrt(np.mean(a * a, axis=1, keepdims=True)), rtol=1e-5)


@every_mode
def test_a_reducer_can_be_scaled_between_updates(mode, numbers):
    @T.prim_func
    def decayed(A: T.Tensor((4, 4, 256), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_reducer((4,), "float32", op="sum", replication="all")
            T.clear(sums)
            for k in range(4):
                for i in T.Parallel(4):
                    sums[i] *= 0.5
                for i, j in T.Parallel(4, 256):
                    sums[i] += A[k, i, j]
            T.finalize_reducer(sums)
            T.copy(sums, B)

    a, b = numbers("float32", 4, 4, 256), np.zeros(4, "f4")
    mode.run(tilewright.compile(decayed), a, b)
    np.testing.assert_array_equal(b, [1 / 8, 1 / 4, 1 / 2, 1] @ a.sum(axis=2))


@every_mode
def test_a_reducer_can_be_finalized_on_every_trip(mode, numbers):
    @T.prim_func
    def running(A: T.Tensor((4, 256), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_reducer((1,), "float32", op="sum", replication="all")
            T.clear(total)
            for k in range(4):
                for j in T.Parallel(256):
                    total[0] += A[k, j]
                T.finalize_reducer(total)
                B[k] = total[0]

    a, b = numbers("float32", 4, 256), np.zeros(4, "f4")
    mode.run(tilewright.compile(running), a, b)
    np.testing.assert_array_equal(b, a.sum(axis=1).cumsum())


@every_mode
def test_each_thread_can_add_its_own_term_to_a_reducer(mode):
    @T.prim_func
    def by_thread(A: T.Tensor((128,), "float32"), B: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_reducer((1,), "float32", op="sum", replication="all")
            T.clear(total)
            total[0] += A[T.get_thread_binding()]
            T.finalize_reducer(total)
            B[0] = total[0]

    a, b = np.arange(128, dtype="f4"), np.zeros(1, "f4")
    mode.run(tilewright.compile(by_thread), a, b)
    assert b[0] == a.sum()


@every_mode
@pytest.mark.parametrize("into", ["reducer", "fragment"])
def test_rows_of_unknown_length_are_summed(mode, numbers, into):
    @T.prim_func
    def row_sums(A: T.Tensor((4, n), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            if into == "reducer":
                sums = T.alloc_reducer((4,), "float32", op="sum", replication="all")
            else:
                sums = T.alloc_fragment((4,), "float32")
            T.clear(sums)
            for i, j in T.Parallel(4, n):
                sums[i] += A[i, j]
            if into == "reducer":
                T.finalize_reducer(sums)
            T.copy(sums, B)

    a, b = numbers("float32", 4, 300), np.zeros(4, "f4")
    mode.run(tilewright.compile(row_sums), a, b)
    np.testing.assert_array_equal(b, a.sum(axis=1))


@every_mode
@pytest.mark.parametrize("read", ["by thread", "as integers"])
def test_a_fragment_that_lives_in_shared_memory_is_summed_into(mode, numbers, read):
    dtype = "int32" if read == "as integers" else "float32"

    @T.prim_func
    def row_sums(A: T.Tensor((64, 64), "float32"), B: T.Tensor((64,), dtype)):
        with T.Kernel(1, threads=128):
            sums, tx = T.alloc_fragment((64,), "float32"), T.get_thread_binding()
            T.clear(sums)
            for i, j in T.Parallel(64, 64):
                sums[i] += A[i, j]
            if read == "as integers":
                T.copy(T.view(sums, dtype=dtype), B)
            elif tx < 64:
                B[tx] = sums[tx]

    a, b = numbers("float32", 64, 64), np.zeros(64, dtype)
    mode.run(tilewright.compile(row_sums), a, b)
    np.testing.assert_array_equal(b.view("f4"), a.sum(axis=1))


@every_mode
def test_a_loop_of_unknown_length_sums_by_remainder(mode, numbers):
    @T.prim_func
    def interleaved(A: T.Tensor((n,), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_fragment((4,), "float32")
            T.clear(sums)
            for j in T.Parallel(n):
                sums[j % 4] += A[j]
            T.copy(sums, B)

    a, b = numbers("float32", 300), np.zeros(4, "f4")
    mode.run(tilewright.compile(interleaved), a, b)
    np.testing.assert_array_equal(b, a.reshape(-1, 4).sum(axis=0))


@every_mode
def test_a_loop_of_unknown_length_counts_into_a_fragment(mode, numbers):
    @T.prim_func
    def histogram(A: T.Tensor((n,), "int32"), B: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            counts = T.alloc_fragment((64,), "int32")
            T.clear(counts)
            for j in T.Parallel(n):
                counts[A[j]] += 1
            T.copy(counts, B)

    a, b = numbers("int32", 100) + 2, np.zeros(64, "i4")
    mode.run(tilewright.compile(histogram), a, b)
    np.testing.assert_array_equal(b, np.bincount(a, minlength=64))


@every_mode
def test_iterations_may_add_to_overlapping_windows_of_a_fragment(mode, numbers):
    @T.prim_func
    def smear(A: T.Tensor((128,), "float32"), B: T.Tensor((131,), "float32")):
        with T.Kernel(1, threads=128):
            sums = T.alloc_fragment((131,), "float32")
            T.clear(sums)
            for i in T.Parallel(128):
                for k in range(4):
                    sums[i + k] += A[i]
            T.copy(sums, B)

    a, b = numbers("float32", 128), np.zeros(131, "f4")
    mode.run(tilewright.compile(smear), a, b)
    np.testing.assert_array_equal(b, np.convolve(a, np.ones(4)))


@every_mode
def test_a_xor_reducer_counts_its_old_value_once(mode):
    @T.prim_func
    def parity(A: T.Tensor((1024,), "int32"), C: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            bits = T.alloc_reducer((1,), "int32", "bitxor")
            T.fill(bits, 5)
            for step in range(2):
                for i in T.Parallel(1024):
                    bits[0] ^= A[i] + step
                T.finalize_reducer(bits)
            C[0] = bits[0]

    a = np.random.default_rng(0).integers(0, 1000, 1024).astype("i4")
    mode.run(tilewright.compile(parity), a, c := np.zeros(1, "i4"))
    assert c[0] == np.bitwise_xor.reduce([5, *a, *(a + 1)])
