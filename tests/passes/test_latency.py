"""Loads that would each wait for memory are started early, or together."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered, made, planned
from tilewright.ir.expr import Const
from tilewright.ir.statements import For, If
from tilewright.ir.traverse import effects, find, kernels, walk
from tilewright.nvidia.moves import AsyncCopy, AsyncWait, Prefetch, VectorMove
from tilewright.nvidia.sync import Barrier, SetRegisters
from tilewright.ops.programs.gemm import gemm


@tilewright.jit
def turned_sum(blocks, steps, stages=0, dtype="float32", threads=128):
    """Each block adds up its tiles, transposed. The tensor ends within the last."""

    @T.prim_func
    def turned_sum(A: T.Tensor((blocks, steps * 32 - 3, 32), dtype), B: T.Tensor((blocks, 32, 32), dtype)):
        with T.Kernel(blocks, threads=threads) as block:
            tile, total = T.alloc_shared((32, 32), dtype), T.alloc_fragment((32, 32), dtype)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[block, step * 32, 0], tile)
                for i, j in T.Parallel(32, 32):
                    total[i, j] += tile[j, i]
            T.copy(total, B[block, 0, 0])

    return turned_sum


def check_turned_sum(mode, kernel, steps):
    a, b = np.random.default_rng(0).integers(0, 9, (2, steps * 32, 32)).astype("f4"), np.zeros((2, 32, 32), "f4")
    a[:, -3:] = 0
    mode.run(kernel, a[:, :-3].copy(), b)
    np.testing.assert_array_equal(b, a.reshape(2, steps, 32, 32).sum(1).swapaxes(1, 2))


@every_mode
def test_a_small_grid_prefetches_its_next_tile(mode):
    check_turned_sum(mode, kernel := turned_sum(2, 9), 9)
    (loop,) = (loop for loop in find(lowered(kernel).body, For) if loop.var.name == "step")
    (prefetch,) = find(loop.body, Prefetch)
    assert loop.var in prefetch.element.variables and "warm_cache" in made(kernel)


def test_a_grid_with_warps_to_spare_does_not():
    assert "warm_cache" not in made(turned_sum(4096, 9))


@every_mode
@pytest.mark.parametrize(("steps", "versions"), [(2, 3), (9, 4)])
def test_idle_shared_memory_lengthens_a_lead(mode, steps, versions):
    check_turned_sum(mode, kernel := turned_sum(2, steps, stages=2), steps)
    assert [load.versions for load in planned(kernel, "sm_80").loads] == [versions]


def test_a_lead_takes_no_memory_from_other_blocks():
    (load,) = planned(turned_sum(4096, 9, stages=2, dtype="float64"), "sm_80").loads
    assert load.versions == 2


@every_mode
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "bool", "float16", "float64"])
def test_a_prefetched_tensor_is_still_read_only(mode, dtype):
    @T.prim_func
    def kernel(A: T.Tensor((4, 128), dtype), B: T.Tensor((4, 128), dtype)):
        with T.Kernel(1, threads=128):
            row, tx = T.alloc_shared((128,), dtype), T.get_thread_binding()
            for step in T.serial(4):
                row[tx] = A[step, tx]
                B[step, tx] = row[127 - tx]

    a, b = np.random.default_rng(0).integers(-2, 3, (4, 128)).astype(dtype), np.zeros((4, 128), dtype)
    mode.run(compiled := tilewright.compile(kernel), a, b)
    np.testing.assert_array_equal(b, a[:, ::-1])
    assert "ld.global.nc" in compiled.get_kernel_source(arch="sm_90a")


@every_mode
def test_a_prefetch_reads_no_index_that_another_thread_is_writing(mode):
    @T.prim_func
    def kernel(Rows: T.Tensor((4,), "int32"), A: T.Tensor((8, 128), "float32"), B: T.Tensor((4, 128), "float32")):
        with T.Kernel(4, threads=128) as block:
            row, tx = T.alloc_shared((1,), "int32"), T.get_thread_binding()
            if tx == 0:
                row[0] = Rows[block]
            T.sync_threads()
            B[block, tx] = A[row[0], tx]

    rows, a, b = np.array([5, 0, 7, 2], "i4"), np.arange(1024, dtype="f4").reshape(8, 128), np.zeros((4, 128), "f4")
    mode.run(tilewright.compile(kernel), rows, a, b)
    np.testing.assert_array_equal(b, a[rows])


@every_mode
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_local])
def test_a_prefetch_reads_no_index_that_a_condition_keeps_in_bounds(mode, allocate):
    @T.prim_func
    def kernel(A: T.Tensor((8,), "float32"), B: T.Tensor((2, 128), "float32")):
        with T.Kernel(2, threads=128) as block:
            table, row, tx = allocate((8,), "int32"), T.alloc_shared((128,), "float32"), T.get_thread_binding()
            T.fill(table, 3)
            T.sync_threads()
            row[tx] = tx
            T.sync_threads()
            place = block * 100_000
            B[block, tx] = T.if_then_else(place < 8 and A[table[place]] > 0, 1000.0, 0.0) + row[127 - tx]

    mode.run(tilewright.compile(kernel), np.arange(8, dtype="f4"), b := np.zeros((2, 128), "f4"))
    np.testing.assert_array_equal(b, np.arange(128)[::-1] + np.array([[1000], [0]]))


def test_a_prefetch_does_not_spell_out_a_chain_of_names():
    @T.prim_func
    def kernel(A: T.Tensor((1024,), "float32"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            row, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            row[tx] = B[tx]
            T.sync_threads()
            key = T.cast(tx, "uint32")
            for _ in [0] * 14:
                key = (key ^ (key >> 7)) * T.uint32(2654435761)
            B[tx] = A[key % 1024] + row[127 - tx]

    assert len(tilewright.compile(kernel).get_kernel_source(arch="sm_90a")) < 5000


@every_mode
@pytest.mark.parametrize("multiplies", [False, True])
def test_extra_stages_take_nothing_from_a_tile_of_run_time_size(mode, numbers, multiplies):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((8, 64, 128), "float16"), X: T.Tensor((n,), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, x = T.alloc_shared((64, 128), "float16"), T.alloc_shared((n,), "float32")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(X, x)
            T.clear(total)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(A[k, 0, 0], a)
                if multiplies:
                    T.gemm(a, a, total, transpose_B=True)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[j, i] * x[n - 1 - k]
            T.copy(total, C)

    size = 16_000 if mode.gpu else 30_000  # beside two stages, the latter nearly fills a block of sm_80
    a, x, c = numbers("float16", 8, 64, 128), numbers("float32", size), np.zeros((64, 64), "f4")
    mode.run(tilewright.compile(kernel), a, x, c)
    terms = (multiplies * tile @ tile.T + tile[:, :64].T * weight for tile, weight in zip(a.astype("f4"), x[::-1]))
    np.testing.assert_array_equal(c, sum(terms))


@tilewright.jit
def walking(gap):
    """Each thread sums along its own row, in place, from `gap` elements before."""

    @T.prim_func
    def walking(A: T.Tensor((32, 72), "float32"), W: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_var("float32")
            for k in T.serial(64):
                total += A[tx, 8 + k - gap] * W[k]
                A[tx, 8 + k] = T.fmod(total, 7)

    return walking


@every_mode
@pytest.mark.parametrize("gap", [0, 1, 4, -1])
def test_a_serial_walk_moves_vectors_and_keeps_its_order(mode, gap):
    random = np.random.default_rng(0)
    a, w = random.integers(0, 5, (32, 72)).astype("f4"), random.integers(0, 3, 64).astype("f4")
    expected, total = np.pad(a, ((0, 0), (0, 1))), 0
    for k in range(64):
        total = total + expected[:, 8 + k - gap] * w[k]
        expected[:, 8 + k] = total % 7
    mode.run(kernel := walking(gap), a, w)
    np.testing.assert_array_equal(a, expected[:, :72])
    moved = {end.buffer.name for move in find(lowered(kernel).body, VectorMove) for end in (move.source, move.target)}
    assert "W" in moved and (gap or "A" in moved)


@every_mode
def test_a_load_that_is_replaced_unread_is_dropped(mode):
    Square = T.Tensor((64, 64), "float32")

    @T.prim_func
    def kernel(A: Square, B: Square, C: Square):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(A, tile)
            T.copy(B, tile)
            T.copy(C[:32, :], tile[:32, :])
            T.copy(tile, C)

    a, b, c = (np.full((64, 64), n, "f4") for n in (1, 2, 3))
    mode.run(compiled := tilewright.compile(kernel), a, b, c)
    assert c[:, 0].tolist() == [3] * 32 + [2] * 32
    assert "A[" not in compiled.get_kernel_source(arch="sm_80")


def test_a_role_takes_the_lowest_barrier_that_is_free():
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64,), "float32")
            T.sync_threads(1, 128)
            if T.get_thread_binding() >= 64:
                T.copy(A, tile)
                for i in T.Parallel(64):
                    A[i] = tile[63 - i]

    (launch,) = kernels(lowered(tilewright.compile(kernel)))
    assert {barrier.number.high for barrier in find(launch.body, Barrier) if barrier.threads} == {1, 2}


@pytest.mark.parametrize(("threads", "is_batched"), [(256, True), (512, False)])
def test_large_blocks_keep_their_registers_few(threads, is_batched):
    @T.prim_func
    def sums(X: T.Tensor((1000, 4, threads), "float32"), Y: T.Tensor((1000, threads), "float32")):
        with T.Kernel(1000, threads=threads) as bx:
            total = T.alloc_fragment((threads,), "float32")
            T.clear(total)
            for k in T.serial(4):
                for i in T.Parallel(threads):
                    total[i] += X[bx, k, i]
            T.copy(total, Y[bx, :])

    (launch,) = kernels(lowered(tilewright.compile(sums)))
    assert all(loop.kind == "unrolled" for loop in find(launch.body, For)) == is_batched


@pytest.mark.parametrize(
    ("blocks", "held", "is_staged", "bound"),
    [(512, 8, False, 4), (512, 128, False, 1), (1024, 48, True, 8), (1024, 48, False, 0), (2048, 48, True, 0)],
)
def test_a_small_grid_leaves_registers_for_all_its_blocks_if_that_is_easy(blocks, held, is_staged, bound):
    @T.prim_func
    def scaled(X: T.Tensor((blocks, 128 * held), "float32"), Y: T.Tensor((blocks, 128 * held), "float32")):
        with T.Kernel(blocks, threads=128) as bx:
            row = T.alloc_fragment((128 * held,), "float32")
            if is_staged:
                tile = T.alloc_shared((128 * held,), "float32")
                T.copy(X[bx, :], tile)
            T.copy(tile if is_staged else X[bx, :], row)
            for i in T.Parallel(128 * held):
                Y[bx, i] = row[i] * 2

    (launch,) = kernels(lowered(tilewright.compile(scaled)))
    assert launch.blocks_per_sm == bound


@pytest.mark.parametrize(("rounds", "is_cooperative", "bound"), [(1, False, 0), (4, False, 1), (4, True, 0)])
def test_rounds_that_fill_shared_memory_through_registers_may_all_be_in_flight(rounds, is_cooperative, bound):
    """Not where the whole grid must fit at once, which more registers could prevent."""
    shape = (4096, rounds * 512)

    @T.prim_func
    def turned(X: T.Tensor(shape, "float32"), Y: T.Tensor(shape, "float32")):
        with T.Kernel(4096, threads=128) as bx:
            tile, held = T.alloc_shared((4, rounds * 128), "float32"), T.alloc_local((4,), "float32")
            tx = T.get_thread_binding()
            for turn in T.unroll(rounds):
                for k in T.vectorized(4):
                    held[k] = X[bx, turn * 512 + tx * 4 + k]
                for k in T.unroll(4):
                    tile[k, turn * 128 + tx] = held[k]
            if is_cooperative:
                T.sync_grid()
            for i, j in T.Parallel(4, rounds * 128):
                Y[bx, i * rounds * 128 + j] = tile[i, j]

    (launch,) = kernels(lowered(tilewright.compile(turned)))
    assert launch.blocks_per_sm == bound


@every_mode
def test_gathered_rows_are_in_flight_together(mode, numbers):
    @T.prim_func
    def gather(A: T.Tensor((90, 64), "float16"), Rows: T.Tensor((64,), "int32"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            rows, tile = T.alloc_shared((64,), "int32"), T.alloc_shared((64, 64), "float16")
            T.copy(Rows, rows)
            for i, j in T.Parallel(64, 64):
                tile[i, j] = T.if_then_else(i < 60, A[rows[i], j], 0)
            T.fill(rows, 0)
            for i, j in T.Parallel(64, 64):
                B[i, j] = tile[j, i] + rows[i]

    a, rows, b = numbers("float16", 90, 64), np.arange(89, 25, -1, dtype="i4"), np.zeros((64, 64), "f2")
    mode.run(kernel := tilewright.compile(gather), a, rows, b)
    np.testing.assert_array_equal(b.T, a[rows] * (np.arange(64) < 60)[:, None])
    assert any(copy.target.buffer.name == "tile" for copy in find(lowered(kernel).body, AsyncCopy))


@every_mode
def test_a_gather_that_reads_a_rings_tile_waits_for_its_turn(mode, numbers):
    @T.prim_func
    def masked(A: T.Tensor((64, 128), "float16"), G: T.Tensor((8, 64), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, rows = T.alloc_shared((64, 32), "float16"), T.alloc_shared((4, 64), "float32")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, total, transpose_B=True)
                for i, j in T.Parallel(4, 64):
                    rows[i, j] = T.if_then_else(a[i, 0] > 0, G[i + k, j], 0)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += rows[i % 4, j]
            T.copy(total, C)

    a, g, c = numbers("float16", 64, 128), numbers("float32", 8, 64), np.zeros((64, 64), "f4")
    mode.run(tilewright.compile(masked), a, g, c)
    added = sum(g[k : k + 4] * (a[:4, k * 32, None] > 0) for k in range(4))
    np.testing.assert_array_equal(c, a.astype("f4") @ a.astype("f4").T + np.tile(added, (16, 1)))


@every_mode
def test_a_row_may_be_scattered_to_one_place_twice(mode, numbers):
    @T.prim_func
    def chosen(A: T.Tensor((16, 64), "float32"), Rows: T.Tensor((32,), "int32"), B: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((16, 64), "float32")
            T.clear(tile)
            for i, j in T.Parallel(32, 64):
                tile[Rows[i], j] = A[Rows[i], j]
            T.copy(tile, B)

    a, b = numbers("float32", 16, 64), np.ones((16, 64), "f4")
    mode.run(tilewright.compile(chosen), a, np.arange(32, dtype="i4") % 5, b)
    np.testing.assert_array_equal(b, a * (np.arange(16) < 5)[:, None])


@every_mode
@pytest.mark.parametrize(("reuses", "waits"), [(False, 1), (True, 2)])
def test_a_load_joins_the_one_before_it_unless_their_tile_is_one(mode, numbers, reuses, waits):
    @T.prim_func
    def subtract(A: T.Tensor((2048,), "float16"), B: T.Tensor((2048,), "float16"), C: T.Tensor((2048,), "float16")):
        with T.Kernel(1, threads=128):
            a, x, y = T.alloc_shared((2048,), "float16"), *(T.alloc_fragment((2048,), "float16") for _ in "xy")
            b = a if reuses else T.alloc_shared((2048,), "float16")
            T.copy(A, a)
            T.copy(a, x)
            T.copy(B, b)
            T.copy(b, y)
            for i in T.Parallel(2048):
                C[i] = x[i] - y[i]

    a, b, c = numbers("float16", 2048), np.arange(2048, dtype="f2") % 16, np.zeros(2048, "f2")
    mode.run(kernel := tilewright.compile(subtract), a, b, c)
    np.testing.assert_array_equal(c, a - b)
    assert len(find(lowered(kernel).body, AsyncWait)) == waits


@every_mode
@pytest.mark.parametrize("start", [-5, 2**31 - 20])
def test_a_mask_from_a_table_is_tested_in_32_bits(mode, start):
    @T.prim_func
    def masks(Start: T.Tensor((1,), "int32"), M: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            mask, first = T.alloc_fragment((64, 64), "float32"), Start[0]
            for i, j in T.Parallel(64, 64):
                mask[i, j] = T.if_then_else(i + 3 >= first + j, 1.0, 0.0) + T.if_then_else(first + j > i, 2.0, 0.0)
            T.copy(mask, M)

    mode.run(kernel := tilewright.compile(masks), np.array([start], "i4"), m := np.zeros((64, 64), "f4"))
    rows, keys = np.arange(64)[:, None], (start + np.arange(64)).astype("i4")
    np.testing.assert_array_equal(m, (rows + 3 >= keys) + 2 * (keys > rows))
    assert "long long" not in kernel.get_kernel_source("sm_80")


def test_consumers_ask_for_registers_only_once_the_producer_has_given_them():
    program = lowered(gemm(4096, 4096, 4096, block_m=128, block_n=256, threads=256))
    asking, giving = (stmt for stmt in walk(program.body) if isinstance(stmt, SetRegisters))
    order = [stmt for stmt in walk(program.body) if isinstance(stmt, SetRegisters | Barrier)]
    assert order[order.index(asking) - 1].threads is order[order.index(giving) + 1].threads is Const(384)


def test_one_large_block_hides_no_latency_by_itself():
    assert "warm_cache" in made(turned_sum(2, 9, threads=1024))


def test_a_lead_takes_memory_from_small_blocks_that_a_grid_may_not_have():
    (load,) = planned(turned_sum(T.dynamic("blocks"), 9, stages=2, threads=64)).loads
    assert load.versions > 2


@every_mode
@pytest.mark.parametrize("in_place", [False, True])
def test_a_ragged_round_loads_with_the_others(mode, numbers, in_place):
    @T.prim_func
    def kernel(A: T.Tensor((1792,), "float32"), B: T.Tensor((1792,), "float32"), C: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_fragment((1792,), "float32"), T.alloc_fragment((1,), "float32")
            for j in T.Parallel(1792):
                row[j] = (B if in_place else A)[j] * 2
                B[j] = row[j]
            T.reduce_sum(row, total, dim=0)
            T.copy(total, C)

    a = numbers("float32", 1792)
    mode.run(compiled := tilewright.compile(kernel), a, b := a.copy(), c := np.zeros(1, "f4"))
    np.testing.assert_array_equal([*b, *c], [*2 * a, 2 * a.sum()])
    first = next(loop for loop in find(lowered(compiled).body, For) if find(loop.body, VectorMove))
    assert ("B" in {buffer.name for buffer in effects(first).writes}) == in_place


@every_mode
def test_a_short_loop_is_tested_once_at_a_tensors_end(mode):
    @T.prim_func
    def kernel(A: T.Tensor((300,), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                for j in T.serial(3):
                    A[i * 3 + j] = i

    mode.run(compiled := tilewright.compile(kernel), a := np.zeros(300, "i4"))
    np.testing.assert_array_equal(a, np.arange(300) // 3)
    assert not any(find(loop.body, If) for loop in find(lowered(compiled).body, For))
