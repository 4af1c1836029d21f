"""A load that only the program's own condition keeps safe is never made ahead of that condition."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode

Table, Rows = T.Tensor((1,), T.ptr), T.Tensor((8, 1024), "float32")


def null():
    return np.zeros(1, "int64")


def counting(*shape):
    return (np.arange(np.prod(shape)) % 13 + 1).reshape(shape).astype("float32")


@every_mode
def test_an_optional_tensor_at_a_null_address(mode):
    @T.prim_func
    def kernel(P: Table, M: T.Tensor((1024,), "int32"), X: Rows, Y: Rows):
        with T.Kernel(1):
            pointer = P[0]
            scale = T.make_tensor(pointer, (1024,), "float32")
            for r, i in T.Parallel(8, 1024):
                Y[r, i] = X[r, i] if T.isnullptr(pointer) else X[r, i] * scale[0]
            for r, i in T.Parallel(8, 1024):
                Y[r, i] += scale[i] if M[i] != 0 else 1

    mode.run(tilewright.compile(kernel), null(), np.zeros(1024, "int32"), x := counting(8, 1024), y := 0 * x)
    np.testing.assert_array_equal(y, x + 1)


@every_mode
@pytest.mark.parametrize("leaves", [False, True], ids=["in a branch", "before a break"])
def test_a_pipelined_loop_that_reads_through_an_address(mode, leaves):
    @T.prim_func
    def kernel(P: Table, X: Rows, Y: Rows, Ends: T.Tensor((1,), "int32"), n: T.int32):
        with T.Kernel(1):
            pointer, tile = P[0], T.alloc_shared((1024,), "float32")
            keep = T.make_tensor(pointer, (8,), "int32")
            for r in T.Pipelined(8, num_stages=2):
                if leaves:
                    wanted = keep[r] if r > n else 1
                    if r >= Ends[0]:
                        break
                    T.copy(X[r * wanted, :], tile)
                    T.copy(tile, Y[r, :])
                elif r < n and not T.isnullptr(pointer):
                    wanted = keep[r]
                    if wanted > 0:
                        T.copy(X[r, :], tile)
                        T.copy(tile, Y[r, :])

    mode.run(tilewright.compile(kernel), null(), x := counting(8, 1024), y := 0 * x, np.int32([5]), 5)
    np.testing.assert_array_equal(y, x * (np.arange(8) < 5 * leaves)[:, None])


@every_mode
@pytest.mark.parametrize("pitch", [96, None], ids=["strided", "rounded up to whole rows"])
def test_a_view_that_overhangs_its_tensor(mode, pitch):
    n, step = T.dynamic("n"), pitch or 256

    @T.prim_func
    def kernel(A: T.Tensor((n,), "float32"), Y: T.Tensor((256,), "float32")):
        rows = T.view(A, (T.ceildiv(n, step), 256), strides=pitch and (pitch, 1))
        with T.Kernel(1):
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for r in T.Pipelined(8, num_stages=2):
                for i in T.Parallel(256):
                    if r * step + i < n:
                        total[i] += rows[r, i]
            T.copy(total, Y)

    mode.run(tilewright.compile(kernel), a := counting(700), y := counting(256))
    np.testing.assert_array_equal(y, sum(np.pad(a, (0, 2048))[r * step :][:256] for r in range(8)))


@every_mode
@pytest.mark.parametrize("form", ["shared", "written", "masked"])
def test_a_table_that_is_shorter_than_the_loop(mode, form):
    @T.prim_func
    def kernel(Starts: T.Tensor((4,), "int32"), M: Rows, X: Rows, Y: Rows):
        with T.Kernel(1):
            table = Starts if form == "written" else T.alloc_shared((4,), "int32")
            for i in T.Parallel(4):
                table[i] = i
            for r in range(8):
                for i in T.Parallel(1024):
                    if form == "masked":
                        Y[r, i] = X[table[r] % 8, i] if M[r, i] != 0 else -1
                    else:
                        Y[r, i] = X[r, table[r] + i] if r < 4 else -1

    x, expected = counting(8, 1024), np.full((8, 1024), -1, "float32")
    expected[:4] = x[:4] if form == "masked" else [np.pad(x[r, r:], (0, r)) for r in range(4)]
    mode.run(tilewright.compile(kernel), np.zeros(4, "int32"), np.float32(expected >= 0), x, y := 0 * x)
    np.testing.assert_array_equal(y, expected)


@tilewright.jit
def doubling(walk, reach):
    """Each walk stays within the tensor, unless it is made to `reach` one element further."""
    n = T.dynamic("n")

    @T.prim_func
    def doubling(A: T.Tensor((n,), "int32"), B: T.Tensor((n,), "int32")):
        with T.Kernel(n // 64 if walk == "whole tiles" else 3, threads=64) as block:
            start = block * 64 + T.get_thread_binding()
            if walk == "whole tiles":
                B[start] = 2 * A[start + reach]
            else:
                for i in T.serial(start, n, 192):
                    B[i] = 2 * A[i + reach]

    return doubling


@every_mode
@pytest.mark.parametrize("reach", [0, 1])
@pytest.mark.parametrize("walk", ["whole tiles", "strides"])
def test_bounds_that_a_quotient_keeps_need_no_test(mode, walk, reach):
    memory, b = np.arange(1, 450, dtype="i4"), np.zeros(448, "i4")
    mode.run(kernel := doubling(walk, reach), memory[:448], b)
    assert b.tolist() == [2 * value for value in [*range(1, 449), 0][reach:][:448]]
    body = kernel.get_kernel_source(arch="sm_90a").partition("__global__")[2]
    assert "if (" not in body and ("?" in body) == bool(reach)
