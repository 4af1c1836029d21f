"""TMA sees what the kernel has written to a tensor, and the kernel sees what TMA has stored there."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered
from tilewright import interpreter
from tilewright.diagnostics import ExecutionError
from tilewright.ir.buffers import Scope
from tilewright.ir.statements import For
from tilewright.ir.traverse import find, transform
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tma import BulkWait, ProxyFence

SIDE = 64


@tilewright.jit
def round_trip(writer, reader, meeting="block", blocks=2, trips=2):
    """Each trip writes its number over a tile of `W`, and counts the elements that are then read as anything else."""

    @T.prim_func
    def round_trip(W: T.Tensor((blocks * SIDE, SIDE), "int32"), Stale: T.Tensor((1,), "int32")):
        with T.Kernel(blocks, threads=256) as bx:
            out, back = T.alloc_shared((SIDE, SIDE), "int32"), T.alloc_shared((SIDE, SIDE), "int32")
            landed, tx = T.alloc_barrier(256), T.get_thread_binding()
            first = ((bx + 1) % blocks if meeting == "grid" else bx) * SIDE
            for trip in T.serial(trips):
                if writer == "tma":
                    T.fill(out, trip + 1)
                    T.tma_copy(out, W[bx * SIDE, 0])
                    T.tma_store_wait()
                elif writer == "atomics":
                    for k in T.serial(SIDE // 4):
                        T.atomic_add(W[bx * SIDE + tx % SIDE, k * 4 + tx // SIDE], 1)
                else:
                    for i, j in T.Parallel(SIDE, SIDE):  # scattered, so that the stores queue up
                        W[bx * SIDE + (j * 7 + i) % SIDE, i] = trip + 1
                if meeting == "grid":
                    T.sync_grid()
                elif meeting == "block":
                    T.sync_threads()
                if reader == "tma":
                    T.tma_copy(W[first, 0], back, barrier=landed)
                    T.mbarrier_arrive(landed)
                    T.mbarrier_wait_parity(landed, trip % 2)
                else:
                    T.copy(W[first, 0], back)
                for i, j in T.Parallel(SIDE, SIDE):
                    if back[i, j] != trip + 1:
                        T.atomic_add(Stale[0], 1)
                if meeting == "grid":
                    T.sync_grid()

    return round_trip


PAIRS = [("loop", "tma"), ("atomics", "tma"), ("tma", "tma"), ("tma", "loop")]


@every_mode
@pytest.mark.parametrize("meeting", ["block", "grid", "implicit"])
@pytest.mark.parametrize(("writer", "reader"), PAIRS)
def test_nothing_stale_is_read(mode, writer, reader, meeting):
    blocks, trips = (100, 500) if mode.gpu else (2, 2)
    w, stale = np.zeros((blocks * SIDE, SIDE), "i4"), np.zeros(1, "i4")
    mode.run(round_trip(writer, reader, meeting, blocks, trips), w, stale)
    assert stale[0] == 0 and (w == trips).all()


def is_global_fence(stmt):
    return isinstance(stmt, ProxyFence) and stmt.memory is Scope.GLOBAL


@pytest.mark.parametrize("meeting", ["block", "grid"])
@pytest.mark.parametrize(("writer", "reader"), PAIRS)
def test_the_simulator_misses_neither_the_fence_nor_the_wait(writer, reader, meeting):
    def weaken(stmt):
        return () if is_global_fence(stmt) else replace(stmt, written=False) if isinstance(stmt, BulkWait) else None

    program = lowered(round_trip(writer, reader, meeting))
    arrays = {tensor: np.zeros(tensor.static_shape, "i4") for tensor in program.tensors}
    with pytest.raises(ExecutionError, match="may overtake the TMA store" if writer == "tma" else "no global proxy"):
        interpreter.run(replace(program, body=transform(program.body, weaken)), arrays)


@tilewright.jit
def relay():
    @T.prim_func
    def relay(X: T.Tensor((4 * SIDE, SIDE), "int32"), Y: T.Tensor((4 * SIDE, SIDE), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((SIDE, SIDE), "int32")
            for k in T.serial(4):
                T.copy(X[k * SIDE, 0], tile)
                T.tma_copy(tile, Y[k * SIDE, 0])
                T.sync_threads()
                T.tma_store_wait()

    return relay


@every_mode
def test_a_tile_is_refilled_only_once_the_storing_thread_has_waited(mode):
    x = np.arange(4 * SIDE * SIDE, dtype="i4").reshape(-1, SIDE)
    mode.run(relay(), x, y := np.zeros_like(x))
    np.testing.assert_array_equal(y, x)


@every_mode
def test_the_block_waits_for_a_role_that_stores(mode):
    @T.prim_func
    def handed_over(W: T.Tensor((SIDE, SIDE), "int32"), Y: T.Tensor((SIDE, SIDE), "int32")):
        with T.Kernel(1, threads=256):
            tile, filled = T.alloc_shared((SIDE, SIDE), "int32"), T.alloc_barrier(128)
            with T.ws(0):
                T.fill(tile, 7)
                T.mbarrier_arrive(filled)
            with T.ws(1):
                T.mbarrier_wait_parity(filled, 0)
                T.tma_copy(tile, W)
                T.tma_store_wait()
            T.copy(W, Y)

    mode.run(tilewright.compile(handed_over), np.zeros((SIDE, SIDE), "i4"), y := np.zeros((SIDE, SIDE), "i4"))
    assert (y == 7).all()


def test_a_tensor_that_only_tma_touches_costs_nothing():
    body = lowered(relay()).body
    assert not any(map(is_global_fence, find(body, ProxyFence)))
    assert not any(wait.written for wait in find(body, BulkWait))


@tilewright.jit
def turned_then_multiplied(turns):
    Square = T.Tensor((SIDE, SIDE), "float16")

    @T.prim_func
    def turned_then_multiplied(A: Square, C: Square):
        with T.Kernel(1, threads=128):
            a, b = (T.alloc_shared((SIDE, SIDE), "float16") for _ in range(2))
            total = T.alloc_fragment((SIDE, SIDE), "float32")
            T.copy(A, a)
            T.clear(total)
            for _ in T.serial(2):
                for _ in T.serial(turns):
                    for i, j in T.Parallel(SIDE, SIDE):
                        b[i, j] = a[SIDE - 1 - j, i]
                    for i, j in T.Parallel(SIDE, SIDE):
                        a[i, j] = b[SIDE - 1 - i, j]
                T.gemm(a, a, total)
            T.copy(total, C)

    return turned_then_multiplied


@every_mode
def test_only_the_last_barrier_before_an_mma_has_a_fence(mode):
    a, c = np.random.default_rng(0).integers(-2, 3, (SIDE, SIDE)).astype("f2"), np.zeros((SIDE, SIDE), "f2")
    mode.run(kernel := turned_then_multiplied(3), a, c)
    turned = a[::-1, ::-1].T
    np.testing.assert_array_equal(c, turned @ turned + a @ a)
    (inner,) = (loop for loop in find(lowered(kernel).body, For) if loop.kind == "serial" and loop.extent.high == 3)
    assert find(inner.body, Barrier) and not find(inner.body, ProxyFence)
