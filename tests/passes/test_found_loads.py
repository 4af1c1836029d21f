"""Which engine each way of filling a tile gets, and that the tile holds what the program says on every trip."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tilewright.ops.programs.gemm import gemm

N, TRIPS = 64, 4
ROWS = N * TRIPS
CASES = {}


def case(engine, expected, stage=0):
    """`engine` is `None` if the load must stay where it is. `expected(tensors, k)` is the tile of trip `k`."""

    def register(load):
        CASES[load.__name__] = SimpleNamespace(load=T.macro(load), engine=engine, stage=stage, expected=expected)

    return register


def summed(load):
    """The sum of the tiles that `load` makes, each multiplied by another that comes by TMA."""

    @T.prim_func
    def summed(
        A: T.Tensor((ROWS, N), "float16"),
        B: T.Tensor((ROWS, N), "float16"),
        Packed: T.Tensor((ROWS, N), "int8"),
        Rows: T.Tensor((ROWS,), "int32"),
        Scale: T.Tensor((ROWS,), "float32"),
        C: T.Tensor((N, N), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, tile = T.alloc_shared((N, N), "float16"), T.alloc_shared((N, N), "float16")
            table, acc = T.alloc_shared((N,), "int32"), T.alloc_fragment((N, N), "float32")
            T.clear(acc)
            for k in T.Pipelined(TRIPS, num_stages=2):
                T.copy(A[k * N, 0], left)
                load(SimpleNamespace(B=B, Packed=Packed, Rows=Rows, Scale=Scale, table=table), tile, k)
                T.gemm(left, tile, acc)
            T.copy(acc, C)

    return tilewright.compile(summed)


def box(tensor, k):
    return tensor[k * N : (k + 1) * N]


def plain(x, k):
    return box(x.B, k)


@case("tma", plain)
def named_and_flat(x, tile, k):
    for n in T.Parallel(N * N):
        value = x.B[k * N + n // N, n % N]
        tile[n // N, n % N] = value


@case("tma", plain)
def halves(x, tile, k):
    T.copy(x.B[k * N : (k + 1) * N, : N // 2], tile[:, : N // 2])
    T.copy(x.B[k * N : (k + 1) * N, N // 2 :], tile[:, N // 2 :])


@case("tma", plain)
def through_a_fragment(x, tile, k):
    held = T.alloc_fragment((N, N), "float16")
    T.copy(x.B[k * N, 0], held)
    T.copy(held, tile)


@case("tma", plain)
def between_spare_barriers(x, tile, k):
    T.sync_threads()
    T.copy(x.B[k * N, 0], tile)
    T.sync_threads()


@case("tma", lambda x, k: plain(x, k) * (x.Rows[k] % 2))
def cleared_unless_wanted(x, tile, k):
    T.clear(tile)
    if x.Rows[k] % 2 == 1:
        T.copy(x.B[k * N, 0], tile)


@case("tma", lambda x, k: x.B[(x.Rows[k * 4 : k * 4 + 4, None] % 16 * 16 + np.arange(16)).ravel()])
def pages(x, tile, k):
    for i, j in T.Parallel(N, N):
        tile[i, j] = x.B[x.Rows[k * 4 + i // 16] % 16 * 16 + i % 16, j]


@case("cp.async", lambda x, k: x.B[box(x.Rows, k)])
def gathered_by_a_staged_table(x, tile, k):
    T.copy(x.Rows[k * N : (k + 1) * N], x.table)
    for i, j in T.Parallel(N, N):
        tile[i, j] = x.B[x.table[i], j]


@case("cp.async", lambda x, k: plain(x, k) * (np.arange(N) < 40 + k)[:, None])
def masked_within_the_tensor(x, tile, k):
    for i, j in T.Parallel(N, N):
        if i < 40 + k:
            tile[i, j] = x.B[k * N + i, j]
        else:
            tile[i, j] = 0


@case("cp.async", lambda x, k: x.B[box(x.Rows, k)])
def gathered_by_a_fragment_that_is_used_again(x, tile, k):
    rows = T.alloc_fragment((N,), "int32")
    T.copy(x.Rows[k * N : (k + 1) * N], rows)
    for i, j in T.Parallel(N, N):
        tile[i, j] = x.B[rows[i], j]
    T.copy(x.Rows[:N], rows)
    T.copy(rows, x.table)


@case("cp.async", lambda x, k: x.B[box(x.Rows, k)] * (k * N + np.arange(N) < 200)[:, None])
def gathered_up_to_a_length(x, tile, k):
    for i, j in T.Parallel(N, N):
        tile[i, j] = T.if_then_else(k * N + i < 200, x.B[x.Rows[k * N + i], j], 0)


@case("registers", lambda x, k: box(x.Packed, k) * box(x.Scale, k)[:, None], stage=-1)
def staged_and_scaled(x, tile, k):
    packed = T.alloc_shared((N, N), "int8")
    T.copy(x.Packed[k * N, 0], packed)
    for i, j in T.Parallel(N, N):
        tile[i, j] = packed[i, j] * x.Scale[k * N + i]


@case("tma", lambda x, k: np.vstack([x.B[:16], plain(x, k)[16:]]))
def partly_replaced(x, tile, k):
    T.copy(x.B[k * N, 0], tile)
    T.copy(x.B[:16, :], tile[:16, :])


@case(None, lambda x, k: np.vstack([x.B[: N // 2], plain(x, k)[N // 2 :]]))
def half_kept_from_the_first_trip(x, tile, k):
    if k == 0:
        T.copy(x.B[: N // 2, :], tile[: N // 2, :])
    T.copy(x.B[k * N + N // 2 : (k + 1) * N, :], tile[N // 2 :, :])


@case(None, lambda x, k: x.B[box(x.Rows, k - 1)] if k else plain(x, 0))
def gathered_by_the_last_trips_table(x, tile, k):
    for i, j in T.Parallel(N, N):
        tile[i, j] = x.B[T.if_then_else(k > 0, x.table[i], i), j]
    T.copy(x.Rows[k * N : (k + 1) * N], x.table)


@case(None, lambda x, k: np.vstack([x.B[:8], x.B[box(x.Rows, k)[: N - 8] // 2]]))
def gathered_by_a_changed_table_under_a_guard(x, tile, k):
    T.copy(x.Rows[k * N : (k + 1) * N], x.table)
    for i in T.Parallel(N):
        x.table[i] //= 2
    for i, j in T.Parallel(N, N):
        tile[i, j] = T.if_then_else(i < 8, x.B[i, j], x.B[x.table[i - 8], j])


@case(None, lambda x, k: x.B[box(x.Rows, k) // 2])
def gathered_by_a_changed_fragment(x, tile, k):
    rows = T.alloc_fragment((N,), "int32")
    T.copy(x.Rows[k * N : (k + 1) * N], rows)
    for i in T.Parallel(N):
        rows[i] //= 2
    for i, j in T.Parallel(N, N):
        tile[i, j] = x.B[rows[i], j]


@pytest.mark.parametrize("name", CASES)
def test_the_engine(name):
    (schedule,) = summed(CASES[name].load).schedule("sm_90a")
    found = [(entry.role, entry.engine, entry.stage) for entry in schedule.loads if entry.name == "tile"]
    assert found == ([("producer", CASES[name].engine, CASES[name].stage)] if CASES[name].engine else [])


@every_mode
@pytest.mark.parametrize("name", CASES)
def test_the_tile(mode, numbers, name):
    a, b, packed = (numbers(dtype, ROWS, N) for dtype in ("float16", "float16", "int8"))
    rows, scale = (np.arange(ROWS, dtype="i4") * 37 + 5) % ROWS, numbers("float32", ROWS)
    mode.run(summed(CASES[name].load), a, b, packed, rows, scale, c := np.zeros((N, N), "f4"))
    x = SimpleNamespace(B=b, Packed=packed, Rows=rows, Scale=scale)
    np.testing.assert_array_equal(c, sum(box(a, k).astype("f4") @ CASES[name].expected(x, k) for k in range(TRIPS)))


@every_mode
def test_a_fragment_keeps_what_its_tensor_held_when_it_was_loaded(mode, numbers):
    @T.prim_func
    def swap(A: T.Tensor((N, N), "float16"), B: T.Tensor((N, N), "float16"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            held, tile = T.alloc_fragment((N, N), "float16"), T.alloc_shared((N, N), "float16")
            acc = T.alloc_fragment((N, N), "float32")
            T.copy(A, held)
            T.copy(B, A)
            T.copy(held, tile)
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, C)

    a, b, c = numbers("float16", N, N), numbers("float16", N, N), np.zeros((N, N), "f4")
    mode.run(tilewright.compile(swap), a.copy(), b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ a)


@every_mode
def test_each_thread_makes_its_own_store_beside_a_load(mode, numbers):
    @T.prim_func
    def beside(A: T.Tensor((2 * N, N), "float16"), Out: T.Tensor((2, 128), "int32"), C: T.Tensor((2, N, N), "float32")):
        with T.Kernel(2, threads=128) as bx:
            tile, own = T.alloc_shared((N, N), "float16"), T.alloc_shared((128,), "int32")
            acc, tx = T.alloc_fragment((N, N), "float32"), T.get_thread_binding()
            if bx == 0:
                T.copy(A[0, 0], tile)
                own[tx] = tx
            else:
                T.copy(A[N, 0], tile)
                own[tx] = -tx
            T.gemm(tile, tile, acc, clear_accum=True)
            T.copy(acc, C[bx, :, :])
            Out[bx, tx] = own[127 - tx]

    a, out, c = numbers("float16", 2 * N, N), np.zeros((2, 128), "i4"), np.zeros((2, N, N), "f4")
    mode.run(tilewright.compile(beside), a, out, c)
    np.testing.assert_array_equal(out, np.outer([1, -1], np.arange(128)[::-1]))
    np.testing.assert_array_equal(c, a.reshape(2, N, N).astype("f4") @ a.reshape(2, N, N))


@tilewright.jit
def converted(dtype, threads, tiles):
    """Both operands are converted, and the rows of the second depend on the trips before. Tiles are uneven."""
    rows = threads // 2

    @T.prim_func
    def converted(
        A: T.Tensor((rows, ROWS), dtype),
        B: T.Tensor((ROWS, N), dtype),
        Steps: T.Tensor((TRIPS,), "int32"),
        C: T.Tensor((tiles, rows, N), "float32"),
    ):
        with T.Kernel(tiles, threads=threads) as bx:
            a, b = T.alloc_shared((rows, N), "float16"), T.alloc_shared((N, N), "float16")
            acc, top = T.alloc_fragment((rows, N), "float32"), T.alloc_var("int32")
            T.clear(acc)
            for k in T.Pipelined(bx % (TRIPS + 1), num_stages=2):
                top += Steps[k]
                T.copy(A[0, k * N], a)
                T.copy(B[top, 0], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[bx, :, :])

    return converted


def test_only_what_can_be_worked_out_ahead_is_prefetched():
    (schedule,) = converted("int8", 128, 11).schedule("sm_90a")
    assert {entry.name: (entry.engine, entry.stage) for entry in schedule.loads} == {
        "a": ("registers", -1),
        "b": ("registers", 0),
    }
    assert (schedule.roles[-1].threads, schedule.persistence) == (128, "dynamic")


@every_mode
@pytest.mark.parametrize(("dtype", "threads"), [("int8", 128), ("float8_e4m3fn", 256), ("float32", 384)])
def test_a_converting_producer_draws_uneven_tiles(mode, numbers, dtype, threads):
    tiles = 700 if mode.gpu else 11
    a, b, steps = numbers(dtype, threads // 2, ROWS), numbers(dtype, ROWS, N), np.array([3, 50, -20, 90], "i4")
    mode.run(converted(dtype, threads, tiles), a, b, steps, c := np.ones((tiles, threads // 2, N), "f4"))
    terms = [box(a.T, k).T.astype("f4") @ b[top : top + N].astype("f4") for k, top in enumerate(steps.cumsum())]
    np.testing.assert_array_equal(c, np.cumsum([0 * terms[0], *terms], 0)[np.arange(tiles) % (TRIPS + 1)])


@tilewright.jit
def streamed(moves):
    """A loop with no product, whose rows start at a place that its trips may work out as they go."""

    @T.prim_func
    def streamed(
        A: T.Tensor((ROWS, N), "float16"), Rows: T.Tensor((ROWS,), "int32"), C: T.Tensor((8, N), "float32"), n: T.int32
    ):
        with T.Kernel(1, threads=128):
            total, shift = T.alloc_fragment((8, N), "float32"), T.alloc_var("int32")
            T.clear(total)
            for k in T.Pipelined(n, num_stages=2):
                if moves:
                    shift += 3
                top = k * 8 + shift
                for i, j in T.Parallel(8, N):
                    total[i, j] += A[Rows[top + i], j] * Rows[k]
            T.copy(total, C)

    return streamed


@pytest.mark.parametrize("moves", [False, True])
def test_a_load_into_registers_leads_if_its_place_is_known_ahead(moves):
    (schedule,) = streamed(moves).schedule("sm_90a")
    assert [(entry.name, entry.stage) for entry in schedule.loads] == ([] if moves else [("total", -1)])


@every_mode
@pytest.mark.parametrize(("moves", "trips"), [(False, 0), (False, 1), (False, 5), (True, 5)])
def test_each_trip_gets_its_own_registers(mode, numbers, moves, trips):
    a, rows = numbers("float16", ROWS, N), (np.arange(ROWS, dtype="i4") * 37 + 5) % ROWS
    mode.run(streamed(moves), a, rows, c := np.ones((8, N), "f4"), trips)
    terms = (a[rows[k * 8 + 3 * (k + 1) * moves :][:8]].astype("f4") * rows[k] for k in range(trips))
    np.testing.assert_array_equal(c, sum(terms))


def widening(depth):
    @T.prim_func
    def widening(A: T.Tensor((N, depth), "float16"), B: T.Tensor((N, depth), "int8"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((N, N), "float16"), T.alloc_shared((N, N), "float16")
            acc = T.alloc_fragment((N, N), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(depth, N), num_stages=2):
                T.copy(A[0, k * N], a)
                T.copy(B[0, k * N], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)

    return tilewright.compile(widening)


@every_mode
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("depth", [N, 5 * N, 6 * N + 16])
def test_rows_that_are_converted_in_short_steps(mode, numbers, depth, is_dynamic):
    a, b, c = numbers("float16", N, depth), numbers("int8", N, depth), np.zeros((N, N), "f4")
    mode.run(widening(T.dynamic("depth") if is_dynamic else depth), a, b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b.T)


@pytest.mark.parametrize(("depth", "reads_ahead"), [(2 * N, False), (8 * N, True)])
def test_the_cache_reads_ahead_along_long_rows(depth, reads_ahead):
    assert ("L2::256B" in widening(depth).get_kernel_source("sm_90a")) == reads_ahead


def block_scaled(is_named):
    """Each step's product is scaled by row, on the way to a sum that is scattered."""
    steps = T.dynamic("steps")

    @T.prim_func
    def block_scaled(
        A: T.Tensor((2 * N, N), "float16"),
        Scale: T.Tensor((N + 5, steps), "float32"),
        Place: T.Tensor((2 * N,), "int32"),
        C: T.Tensor((2 * N, N), "float16"),
    ):
        with T.Kernel(2, threads=128) as bx:
            a, scale = T.alloc_shared((N, N), "float16"), T.alloc_fragment((N,), "float32")
            part, acc = T.alloc_fragment((N, N), "float32"), T.alloc_fragment((N, N), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[bx * N, 0], a)
                if is_named:
                    T.copy(Scale[bx * N : (bx + 1) * N, k], scale)
                T.gemm(a, a, part, clear_accum=True)
                for i, j in T.Parallel(N, N):
                    acc[i, j] += part[i, j] * (scale[i] if is_named else Scale[bx * N + i, k])
            for i, j in T.Parallel(N, N):
                if Place[bx * N + i] > 0:
                    C[Place[bx * N + i], j] = acc[i, j] * (6 // Place[bx * N + i] + 1)

    return tilewright.compile(block_scaled)


@pytest.mark.parametrize(("rows", "blocks", "versions"), [(1024, 1, 8), (2048, 2, 4)])
def test_a_small_grid_has_more_shared_memory_for_stages(rows, blocks, versions):
    kernel = gemm(rows, 1024, 4096, block_m=64, block_n=128, block_k=64, stages=2, threads=128)
    (schedule,) = kernel.schedule("sm_90a")
    assert (schedule.blocks_per_sm, [load.versions for load in schedule.loads]) == (blocks, [versions] * 2)


@every_mode
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("steps", [1, 5])
def test_block_scaled_products(mode, numbers, is_named, steps):
    a, scale = np.sign(numbers("float16", 2 * N, N)), np.sign(numbers("float32", N + 5, steps))
    place = np.arange(2 * N, dtype="i4")[::-1] - 3
    mode.run(block_scaled(is_named), a, scale, place, c := np.zeros((2 * N, N), "f2"))
    tiles, want = a.reshape(2, N, N).astype("f4"), np.zeros_like(c)
    sums = (tiles @ tiles).reshape(-1, N) * np.pad(scale.sum(1), (0, N - 5))[:, None]
    want[place[place > 0]] = sums[place > 0] * (6 // place[place > 0] + 1)[:, None]
    np.testing.assert_array_equal(c, want)


def test_a_scattered_result_leaves_a_gathering_producer_its_registers():
    @T.prim_func
    def experts(
        X: T.Tensor((512, 512), "bfloat16"),
        W: T.Tensor((256, 512), "bfloat16"),
        Slot: T.Tensor((1024,), "int32"),
        Y: T.Tensor((1024, 256), "bfloat16"),
    ):
        with T.Kernel(8, threads=256) as by:
            x, w = T.alloc_shared((128, 64), "bfloat16"), T.alloc_shared((256, 64), "bfloat16")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(128, 64):
                    x[i, j] = X[T.max(Slot[by * 128 + i], 0) // 2, k * 64 + j]
                T.copy(W[0, k * 64], w)
                T.gemm(x, w, acc, transpose_B=True)
            for i, j in T.Parallel(128, 256):
                if Slot[by * 128 + i] >= 0:
                    Y[Slot[by * 128 + i], j] = acc[i, j]

    (schedule,) = tilewright.compile(experts).schedule("sm_90a")
    assert [entry.role for entry in schedule.loads] == ["producer"] * 2


@every_mode
def test_a_tile_that_takes_part_of_a_running_sum_is_loaded_on_time(mode, numbers):
    @T.prim_func
    def feedback(X: T.Tensor((TRIPS, N, 32), "int32"), width: T.int32, Y: T.Tensor((N, 32), "int32")):
        with T.Kernel(1, threads=256):
            tile, total = T.alloc_shared((N, 32), "int32"), T.alloc_fragment((N, 32), "int32")
            T.clear(total)
            for k in T.Pipelined(TRIPS, num_stages=2):
                T.copy(X[k, :, :], tile)
                T.copy(total, tile[:, 0:width])
                for i, j in T.Parallel(N, 32):
                    total[i, j] += tile[i, j] + 1
            T.copy(total, Y)

    x, want = numbers("int32", TRIPS, N, 32), np.zeros((N, 32), "i4")
    mode.run(tilewright.compile(feedback), x, 23, y := np.zeros_like(want))
    for tile in x:
        want += np.where(np.arange(32) < 23, want, tile) + 1
    np.testing.assert_array_equal(y, want)
