"""Parallel loops outside kernels, what the host may not do, and grid barriers."""

import inspect

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered
from tilewright.ir.traverse import kernels
from tilewright.ops.programs.gemm import gemm

rows, columns = T.dynamic("rows"), T.dynamic("columns")
Matrix, Vector = T.Tensor((rows, columns), "int32"), T.Tensor((rows,), "int32")


@T.prim_func
def nests(x: Matrix, sums: Vector, rounds: T.int32):
    for _ in T.serial(rounds):
        for i in T.parallel(1, rows):
            for j in T.parallel(2, columns):
                x[i, j] += i * j
    for i in T.Parallel(rows):
        sums[i] = 0
        for j in T.Parallel(columns):
            sums[i] += x[i, j]


@every_mode
@pytest.mark.parametrize("shape", [(37, 301), (3, 1), (0, 5), (300, 16)])
def test_nests_launch_in_order_with_their_starts_and_serial_loops(mode, shape):
    x, sums = np.ones(shape, "i4"), np.full(shape[0], -1, "i4")
    mode.run(tilewright.compile(nests), x, sums, 3)
    i, j = np.indices(shape)
    np.testing.assert_array_equal(x, 1 + 3 * i * j * (j >= 2))
    np.testing.assert_array_equal(sums, x.sum(1))


def test_a_loop_gets_wide_accesses_and_wide_indices():
    @T.prim_func
    def increment(x: T.Tensor((3, 2**30), "int8")):
        for i, j in T.Parallel(3, 2**30):
            x[i, j] += 1

    source = tilewright.compile(increment).get_kernel_source(arch="sm_80")
    assert "uint4" in source and "4096ll" in source


def host_store(x: Vector):
    x[0] = 1  # here


def host_condition(x: Vector):
    if x[0] > 0:  # here
        for i in T.Parallel(rows):
            x[i] = 0


def shared_outside(x: Vector):
    tile = T.alloc_shared((8,), "int32")  # here
    for i in T.Parallel(8):
        tile[i] = x[i]


def many_threads(x: Vector):
    with T.Kernel(1, threads=2048):  # here
        x[0] = 1


def tall_grid(x: Vector):
    with T.Kernel(1, 70000):  # here
        x[0] = 1


def barrier_for_one_block(x: Vector):
    with T.Kernel(4) as block:
        if block == 0:  # here
            T.sync_grid()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (host_store, "x is device memory"),
        (host_condition, "x is device memory"),
        (shared_outside, "shared storage is only allowed inside a kernel"),
        (many_threads, "threads=2048"),
        (tall_grid, "at most 65535 blocks along y"),
        (barrier_for_one_block, "every thread of every block"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(tilewright.TilewrightError, match=message) as caught:
        tilewright.compile(T.prim_func(function))
    lines, first = inspect.getsourcelines(function)
    assert lines[caught.value.at.line - first].endswith("# here\n")


def test_too_much_shared_memory_is_listed_by_buffer():
    listing = r"block on sm_80 has 166912:\n +163840 bytes  b: 256x64 bfloat16, 5 stages\n +81920 bytes  a: 128x64"
    with pytest.raises(tilewright.TilewrightError, match=listing):
        lowered(gemm(512, 512, 512, stages=5), "sm_80")


@tilewright.jit
def rotate(loop):
    @T.prim_func
    def rotate(x: T.Tensor((4, 40), "int32")):
        with T.Kernel(4, threads=32) as block:
            for _ in T.Pipelined(3, num_stages=2) if loop == "pipelined" else T.serial(3):
                for i in T.Parallel(40):
                    passed = x[(block + 1) % 4, i]
                    T.sync_grid()
                    x[block, i] = passed + 1
                T.sync_grid()

    return rotate


@every_mode
@pytest.mark.parametrize("loop", ["serial", "pipelined"])
def test_a_parallel_loop_is_split_at_a_grid_barrier(mode, loop):
    x = np.arange(160, dtype="i4").reshape(4, 40)
    wanted = np.roll(x, -3, 0) + 3
    mode.run(rotate(loop), x)
    np.testing.assert_array_equal(x, wanted)
    assert kernels(lowered(rotate(loop)))[0].cooperative


@every_mode
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [5000, rows], ids=["static", "dynamic"])
def test_a_copy_outside_kernels_may_overlap_itself(mode, length):
    @T.prim_func
    def shift(x: T.Tensor((length,), "int32")):
        T.copy(x[0 : length - 1], x[1:length])

    mode.run(tilewright.compile(shift), x := np.arange(5000, dtype="i4"))
    np.testing.assert_array_equal(x, np.maximum(np.arange(5000) - 1, 0))
