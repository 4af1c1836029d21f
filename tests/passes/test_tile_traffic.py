"""How tiles reach and leave a product."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import ON_GPU, SIMULATED, every_mode, modes
from tests.support.remarks import lowered, made, missed, planned
from tilewright.ir.arithmetic import substitute
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Const
from tilewright.ir.traverse import find, kernels, walk
from tilewright.nvidia.moves import AsyncCopy, AsyncWait, VectorMove
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.nvidia.tma import TensorLoad
from tilewright.ops.programs.gemm import gemm

M, N, K, TILE = 200, 64, 96, 64
on_hopper = modes(SIMULATED[1], ON_GPU[0])


@tilewright.jit
def product(load="copy", store="copy", dtype="float16", columns=N):
    @T.prim_func
    def product(
        A: T.Tensor((M, K), "float16"),
        B: T.Tensor((N, K), "float16"),
        C: T.StridedTensor((M, columns), (N, 1), dtype),
        flags: T.Tensor((4,), "int32"),
    ):
        with T.Kernel(1 if store == "in a loop" else T.ceildiv(M, TILE), threads=128) as bx:
            a, b = T.alloc_shared((TILE, 32), "float16"), T.alloc_shared((N, 32), "float16")
            acc, staged = T.alloc_fragment((TILE, N), "float32"), T.alloc_shared((TILE, N), dtype)
            wanted = T.alloc_fragment((4,), "int32")
            T.copy(flags, wanted)
            for turn in T.serial(8 if store == "in a loop" else 1):
                row = (bx + turn % 4) * TILE
                T.clear(acc)
                for k in T.Pipelined(K // 32, num_stages=1):
                    if load != "flagged" or wanted[k] != 0:
                        if load == "loop":
                            for i, j in T.Parallel(TILE, 32):
                                a[i, j] = T.if_then_else(row + i < M, A[row + i, k * 32 + j], 0)
                        elif load == "masked loop":
                            for i, j in T.Parallel(TILE, 32):
                                a[i, j] = T.if_then_else(row + i < flags[3], A[row + i, k * 32 + j], 0)
                        elif load == "branches" and k == 1:
                            T.copy(A[row, 0], a)
                        else:
                            T.copy(A[row, k * 32], a)
                        T.copy(B[0, k * 32], b)
                        T.gemm(a, b, acc, transpose_B=True)
                if store == "masked":
                    T.copy(acc, staged)
                    for i, j in T.Parallel(TILE, N):
                        if row + i < flags[3]:
                            C[row + i, j] = staged[i, j]
                elif store == "shifted":
                    T.copy(acc, C[row - flags[0], 0])
                elif store == "atomic":
                    T.atomic_add(C[row : row + TILE, :], acc)
                else:
                    for i, j in T.Parallel(TILE, N):
                        C[row + i, j] = acc[i, j] + turn

    return product


def run(mode, numbers, columns=N, dtype="float16", **wording):
    a, b, c = numbers("float16", M, K), numbers("float16", N, K), np.full((M, N), 7, dtype)
    kernel = product(dtype=dtype, columns=columns, **wording)
    mode.run(kernel, a, b, c[:, :columns], np.array([3, 0, 1, 150], "i4"))
    return a.astype("f8"), b.T.astype("f8"), c, kernel


@on_hopper
@pytest.mark.parametrize("load", ["copy", "loop", "masked loop", "branches", "flagged"])
def test_loads(mode, numbers, load):
    a, b, c, kernel = run(mode, numbers, load=load)
    if load in ("branches", "flagged"):
        a[:, 32:64] = a[:, :32] * (load == "branches")
    a[150:] *= load != "masked loop"
    np.testing.assert_array_equal(c, a @ b)
    produced = [(e.name, e.versions) for e in planned(kernel).loads if e.role == "producer"]
    assert produced == [("a", 3), ("b", 3)]


@on_hopper
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("store", ["copy", "masked", "shifted", "atomic", "in a loop"])
def test_stores(mode, numbers, store, dtype):
    a, b, c, kernel = run(mode, numbers, store=store, dtype=dtype)
    rows, whole = np.arange(M)[:, None], a @ b
    wanted = {
        "masked": np.where(rows < 150, whole, 7),
        "shifted": np.vstack([whole[3:], np.zeros((3, N))]),
        "atomic": whole + 7,
        "in a loop": whole + 4 + rows // TILE,
    }
    np.testing.assert_array_equal(c, wanted.get(store, whole))
    assert "tma_store" in made(kernel)


@modes(*SIMULATED, *ON_GPU)
def test_a_small_load_that_tma_cannot_make_starts_before_the_product(mode, numbers):
    @T.prim_func
    def scaled(A: T.Tensor((N, K), "float16"), by: T.Tensor((300,), "float32"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, factors = T.alloc_shared((N, 32), "float16"), T.alloc_shared((N,), "float32")
            part, total = T.alloc_fragment((N, N), "float32"), T.alloc_fragment((N, N), "float32")
            T.clear(total)
            for k in T.Pipelined(K // 32, num_stages=1):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                T.copy(by[k * 65], factors)
                for i, j in T.Parallel(N, N):
                    total[i, j] += part[i, j] * factors[j]
            T.copy(total, C)

    a, by, c = numbers("float16", N, K), numbers("float32", 300), np.zeros((N, N), "f4")
    mode.run(kernel := tilewright.compile(scaled), a, by, c)
    parts = np.split(a.astype("f8"), 3, axis=1)
    np.testing.assert_array_equal(c, sum(x @ x.T * by[k * 65 :][:N] for k, x in enumerate(parts)))
    order = [type(stmt) for stmt in walk(lowered(kernel).body) if isinstance(stmt, AsyncCopy | Wgmma | AsyncWait)]
    assert order == [AsyncCopy, Wgmma, AsyncWait]


@on_hopper
def test_a_row_that_ends_inside_16_bytes_keeps_what_lies_beyond_it(mode, numbers):
    a, b, c, kernel = run(mode, numbers, columns=59)
    np.testing.assert_array_equal(c, np.where(np.arange(N) < 59, a @ b, 7))
    assert "tma_store" in missed(kernel) - made(kernel)


@every_mode
def test_the_guard_of_a_store_also_guards_its_value(mode, numbers):
    Rows = T.Tensor((100, 64), "float32")

    @T.prim_func
    def weighted(A: T.Tensor((100, 64), "float16"), Weights: Rows, C: Rows):
        with T.Kernel(2, threads=128) as block:
            a, weights = T.alloc_shared((64, 64), "float16"), T.alloc_shared((100, 64), "float32")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(Weights, weights)
            T.copy(A[block * 64, 0], a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if block * 64 + i < 100:
                    C[block * 64 + i, j] = acc[i, j] * weights[block * 64 + i, j]

    a, weights = numbers("float16", 100, 64), numbers("float32", 100, 64)
    mode.run(tilewright.compile(weighted), a, weights, c := np.zeros_like(weights))
    tiles = np.split(np.pad(a.astype("f4"), ((0, 28), (0, 0))), 2)
    np.testing.assert_array_equal(c, np.concatenate([tile @ tile.T for tile in tiles])[:100] * weights)


def test_tma_reaches_no_tensor_that_is_longer_than_it_can_count():
    rows, length = T.dynamic("rows, length", dtype="int64")

    @T.prim_func
    def biased(
        A: T.Tensor((rows, 64), "float16"), Bias: T.Tensor((length,), "float16"), C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            a, bias = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64,), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(rows, 64), num_stages=2):
                T.copy(A[k * 64, 0], a)
                T.copy(Bias[k * 64], bias)
                T.gemm(a, a, acc, transpose_A=True)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += bias[j]
            T.copy(acc, C)

    kernel = tilewright.compile(biased)
    assert "tma_load" in missed(kernel)
    (load,) = (stmt for stmt in walk(lowered(kernel).body) if isinstance(stmt, TensorLoad))
    (size,) = (height := load.tensor_map.extents[1]).variables
    assert [substitute(height, {size: Const(n)}).value for n in (2**30, 2**31)] == [2**30, 0]


def test_a_float32_result_is_staged_without_bank_conflicts():
    kernel = gemm(128, 128, 64, "float16", "float32", block_m=64, block_n=128, threads=128)
    (launch,) = kernels(lowered(kernel))
    moves = [move for move in find(launch.body, VectorMove) if move.target.buffer.scope is Scope.SHARED]
    assert moves
    for move in moves:
        (offset,) = move.target.args
        for trip in range(8):
            others = {var: Const(trip % (var.high + 1), var.dtype) for var in offset.variables}
            words = [substitute(offset, others | {launch.thread: Const(lane)}).low for lane in range(16)]
            assert len({word // 2 % 16 for word in words}) == 16  # half a warp's 8-byte stores go together
