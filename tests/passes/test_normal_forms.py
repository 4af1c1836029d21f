"""The small rewrites, each where it applies and where it must not."""

import ml_dtypes
import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered
from tilewright.ir.traverse import contains, find
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import VectorMove
from tilewright.nvidia.tma import TensorStore

N = 64


@every_mode
def test_a_barrier_inside_a_parallel_loop_stays(mode):
    @T.prim_func
    def reverse(A: T.Tensor((128,), "int32"), B: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            line = T.alloc_shared((128,), "int32")
            for i in T.Parallel(128):
                line[i] = A[i]
                T.sync_threads()
                B[i] = line[127 - i]

    mode.run(tilewright.compile(reverse), a := np.arange(128, dtype="i4"), b := np.zeros(128, "i4"))
    np.testing.assert_array_equal(b, a[::-1])


@tilewright.jit
def branches(changes):
    @T.prim_func
    def branches(A: T.Tensor((4, N, N), "float16"), Flags: T.Tensor((4,), "int32"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, acc, flag = T.alloc_shared((N, N), "float16"), T.alloc_fragment((N, N), "float32"), T.alloc_var("int32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                flag = Flags[k]
                if flag > 0:
                    T.copy(A[k, :, :], a)
                    if changes:
                        flag -= 1
                if flag > 0:
                    T.gemm(a, a, acc)
            T.copy(acc, C)

    return branches


@pytest.mark.parametrize("changes", [False, True])
def test_two_branches_are_one_unless_the_first_changes_the_condition(changes):
    (schedule,) = branches(changes).schedule("sm_90a")
    assert [entry.engine for entry in schedule.loads] == ([] if changes else ["tma"])


@every_mode
@pytest.mark.parametrize("changes", [False, True])
def test_the_second_branch_sees_the_condition_as_it_is(mode, numbers, changes):
    a, flags, c = numbers("float16", 4, N, N), np.array([1, 0, 2, 1], "i4"), np.ones((N, N), "f4")
    mode.run(branches(changes), a, flags, c)
    np.testing.assert_array_equal(c, (a.astype("f4") @ a)[flags > changes].sum(0))


@every_mode
@pytest.mark.parametrize(("dtype", "last"), [("int32", -1), ("int32", 130), ("int32", 2**31 - 1), ("int64", 2**63 - 1)])
def test_a_guard_on_the_index_bounds_the_loop_whatever_its_limit(mode, numbers, dtype, last):
    @T.prim_func
    def bounded(A: T.Tensor((4 * N, N), "float16"), Last: T.Tensor((1,), dtype), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((N, N), "float16"), T.alloc_fragment((N, N), "float32")
            limit = Last[0]
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                if k * N <= limit:
                    T.copy(A[k * N, 0], a)
                    T.gemm(a, a, acc)
            T.copy(acc, C)

    a, c = numbers("float16", 4, N, N), np.ones((N, N), "f4")
    mode.run(tilewright.compile(bounded), a.reshape(-1, N), np.array([last], dtype), c)
    np.testing.assert_array_equal(c, (a.astype("f4") @ a)[np.arange(4) * N <= last].sum(0))


def calling(function, prelude=None):
    @T.prim_func
    def calling(A: T.Tensor((8,), "float32"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32, prelude=prelude):
            for i in T.Parallel(8):
                B[i] = T.call_extern("float32", function, A[i])

    return tilewright.compile(calling)


@every_mode
@pytest.mark.parametrize(
    ("function", "expected"),
    [("roundf", [-3, -2, -1, 1, 2, 3, 4, 5]), ("rintf", [-2, -2, 0, 0, 2, 2, 4, 4]), ("floor", range(-3, 5))],
)
def test_a_call_of_a_mathematical_function_is_its_operator(mode, function, expected):
    mode.run(calling(function), np.arange(-2.5, 5, dtype="f4"), b := np.ones(8, "f4"))
    np.testing.assert_array_equal(b, expected)


def test_a_call_is_pure_unless_the_program_mentions_the_function():
    def purity(*call):
        return {stmt.is_pure for stmt in find(lowered(calling(*call)).body, Extern)}

    assert purity("erfcf") == {True}
    assert purity("erfcf", "#define erfcf(x) (x)") == purity("floorf", "#define floorf(x) (x)") == {False}


@tilewright.jit
def casts(*dtypes):
    @T.prim_func
    def casts(A: T.Tensor((2048,), dtypes[0]), B: T.Tensor((2048,), dtypes[2])):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(2048):
                B[i] = T.cast(T.cast(A[i], dtypes[1]), dtypes[2])

    return casts


@every_mode
@pytest.mark.parametrize(
    "dtypes",
    [
        ("int16", "float32", "bfloat16"),
        ("int16", "float16", "float32"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float16", "float32", "bfloat16"),
        ("float8_e4m3fn", "float32", "bfloat16"),
        ("float8_e5m2", "float16", "float32"),
    ],
    ids="-".join,
)
def test_a_cast_on_the_way_rounds_if_it_can(mode, dtypes):
    first, middle, last = (np.dtype(getattr(ml_dtypes, name, name)) for name in dtypes)
    a = (np.arange(2048) * 33).astype(f"u{first.itemsize}").view(first)
    mode.run(casts(*dtypes), a, b := np.zeros(2048, last))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            b.astype("f4"), a.astype("f4").astype(middle).astype("f4").astype(last).astype("f4")
        )


@every_mode
def test_registers_beyond_a_guard_are_not_widened(mode, numbers):
    @T.prim_func
    def rotate(A: T.Tensor((8,), "float8_e4m3fn"), B: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=1):
            held = T.alloc_local((8,), "float8_e4m3fn")
            for v in T.vectorized(8):
                held[v] = A[v]
            for v in T.vectorized(8):
                B[v] = T.if_then_else(v < 2, T.float32(held[v + 6]), T.float32(held[v - 2]))

    mode.run(tilewright.compile(rotate), a := numbers("float8_e4m3fn", 8), b := np.ones(8, "f4"))
    np.testing.assert_array_equal(b, np.roll(a.astype("f4"), 2))


@tilewright.jit
def added(mirrored):
    @T.prim_func
    def added(A: T.Tensor((N, N), "float16"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((N, N), "float16"), T.alloc_fragment((N, N), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(N, N):
                acc[i, j] = C[N - 1 - i if mirrored else i, j]
            T.gemm(a, a, acc)
            T.copy(acc, C)

    return added


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_result_leaves_by_tma_if_each_warp_read_only_its_own_part(mirrored):
    assert contains(lowered(added(mirrored)).body, TensorStore) != mirrored


@every_mode
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_result_replaces_what_it_started_from(mode, numbers, mirrored):
    a, c = numbers("float16", N, N), numbers("float32", N, N)
    expected = (c[::-1] if mirrored else c) + a.astype("f4") @ a
    mode.run(added(mirrored), a, c)
    np.testing.assert_array_equal(c, expected)


@tilewright.jit
def tiled(blocks):
    @T.prim_func
    def tiled(A: T.Tensor((3 * N, 2 * N), "float16"), C: T.Tensor((3 * N, 3 * N), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            a, b = T.alloc_shared((N, N), "float16"), T.alloc_shared((N, N), "float16")
            acc = T.alloc_fragment((N, N), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[block // 3 * N, k * N], a)
                T.copy(A[block % 3 * N, k * N], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[block // 3 * N, block % 3 * N])

    return tiled


def test_a_flat_grid_of_whole_rows_goes_in_bands():
    assert [tiled(blocks).schedule("sm_90a")[0].tile_order for blocks in (9, 8)] == ["bands", "rows"]


@every_mode
@pytest.mark.parametrize("blocks", [9, 8])
def test_a_flat_grid_runs_just_its_own_blocks(mode, numbers, blocks):
    mode.run(tiled(blocks), a := numbers("float16", 3 * N, 2 * N), c := np.zeros((3 * N, 3 * N), "f4"))
    reached = np.kron(np.arange(9).reshape(3, 3) < blocks, np.ones((N, N)))
    np.testing.assert_array_equal(c, a.astype("f4") @ a.T * reached)


@tilewright.jit
def chained(transposed):
    @T.prim_func
    def chained(A: T.Tensor((4, N, N), "float16"), C: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            a, b, weights = (T.alloc_shared((N, N), "float16") for _ in range(3))
            scores, acc = T.alloc_fragment((N, N), "float32"), T.alloc_fragment((N, N), "float32")
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k, :, :], a)
                T.copy(A[3 - k, :, :], b)
                T.gemm(a, a, scores, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, b, acc, transpose_A=transposed)
            T.copy(acc, C)

    return chained


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tile_between_two_products_is_registers_and_lets_the_second_lag(transposed):
    (schedule,) = chained(transposed).schedule("sm_90a")
    assert [entry.stage for entry in schedule.mmas] == [0, int(not transposed)]


@every_mode
@pytest.mark.parametrize("transposed", [False, True])
def test_a_tile_carries_one_product_to_the_next(mode, numbers, transposed):
    mode.run(chained(transposed), a := numbers("float16", 4, N, N), c := np.ones((N, N), "f4"))
    scores = a.astype("f4") @ a
    np.testing.assert_array_equal(c, ((scores.transpose(0, 2, 1) if transposed else scores) @ a[::-1]).sum(0))


@every_mode
def test_a_scaled_exponent_keeps_its_value_under_fast_math(mode):
    @T.prim_func
    def powers(A: T.Tensor((8,), "float32"), B: T.Tensor((3, 8), "float32"), scale: T.float32):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                B[0, i] = T.exp(A[i] * scale - A[7] * scale)
                B[1, i] = T.exp(A[i] / 4 + 1)
                B[2, i] = T.exp(A[i] * 1e30 - 3e38)

    kernel = tilewright.compile(powers, pass_configs={"tl.enable_fast_math": True})
    a = np.array([-np.inf, -3, -1, 0, 0.5, 1, 2, 3], "f4")
    mode.run(kernel, a, b := np.ones((3, 8), "f4"), 0.5)
    np.testing.assert_allclose(b, [np.exp((a - 3) / 2), np.exp(a / 4 + 1), np.zeros(8)], rtol=1e-5)


@tilewright.jit
def stored_on_both_sides():
    @T.prim_func
    def both(A: T.Tensor((N, N), "float32"), Rows: T.Tensor((N,), "int32"), B: T.Tensor((N, N), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(N, N):
                if Rows[i] > j:
                    B[i, j] = A[i, j // Rows[i]]
                else:
                    B[i, j] = -1

    return both


def test_a_store_on_both_sides_of_a_branch_is_a_vector():
    assert contains(lowered(stored_on_both_sides()).body, VectorMove)


@every_mode
def test_each_side_of_such_a_branch_is_computed_only_where_it_is_taken(mode, numbers):
    a, rows, b = numbers("float32", N, N), np.arange(N, dtype="i4"), np.zeros((N, N), "f4")
    mode.run(stored_on_both_sides(), a, rows, b)
    np.testing.assert_array_equal(b, np.where(rows[:, None] > rows, a[:, :1], -1))
