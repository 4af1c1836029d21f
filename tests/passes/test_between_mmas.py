"""What a loop of MMAs is spared: waits for separate rings, barriers, fences and late indices."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import ON_GPU, SIMULATED, every_mode, modes
from tests.support.remarks import lowered, made, planned
from tilewright.ir.statements import For, If
from tilewright.ir.traverse import contains, effects, find, walk
from tilewright.nvidia.mbarrier import MbarrierWait
from tilewright.nvidia.moves import AsyncCopy
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tensor_core import Wgmma, WgmmaWait
from tilewright.nvidia.tma import ProxyFence

SIDE, STEPS = 64, 5
WAITS_AND_MMAS = Wgmma | WgmmaWait | MbarrierWait
on_hopper = modes(SIMULATED[1], ON_GPU[0])


def loops_with(kernel, kind):
    """The bodies of the loops that are not unrolled and have such an instruction."""
    loops = find(lowered(kernel).body, For)
    return [loop.body for loop in loops if loop.kind == "serial" and contains(loop.body, kind)]


def loop_with(kernel, kind):
    return loops_with(kernel, kind)[-1]


@tilewright.jit
def in_passes(second_row=SIDE, has_late_load=False):
    @T.prim_func
    def in_passes(
        A: T.Tensor((2 * SIDE, STEPS * SIDE), "float16"),
        B: T.Tensor((SIDE, STEPS * SIDE), "float16"),
        Scales: T.Tensor((STEPS, SIDE), "float32"),
        C: T.Tensor((2 * SIDE, SIDE), "float32"),
    ):
        with T.Kernel(1, threads=128):
            upper, lower, b = (T.alloc_shared((SIDE, SIDE), "float16") for _ in range(3))
            part, first, second = (T.alloc_fragment((SIDE, SIDE), "float32") for _ in range(3))
            scales = T.alloc_shared((SIDE,), "float32")
            T.clear(first)
            T.clear(second)
            for k in T.Pipelined(STEPS, num_stages=2):
                T.copy(A[0, k * SIDE], upper)
                T.copy(B[0, k * SIDE], b)
                T.copy(Scales[k, 0], scales)
                if not has_late_load:
                    T.copy(A[SIDE, k * SIDE], lower)
                T.gemm(upper, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    first[i, j] += part[i, j] * scales[i]
                if has_late_load:
                    T.copy(A[SIDE, k * SIDE], lower)
                T.gemm(lower, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    second[i, j] += part[i, j]
            T.copy(first, C[0, 0])
            T.copy(second, C[second_row, 0])

    return in_passes


@on_hopper
@pytest.mark.parametrize(("second_row", "has_late_load"), [(SIDE, False), (SIDE, True), (SIDE - 8, False)])
def test_two_passes(mode, numbers, second_row, has_late_load):
    a, b = numbers("float16", 2 * SIDE, STEPS * SIDE), numbers("float16", SIDE, STEPS * SIDE)
    scales, c = numbers("float32", STEPS, SIDE), np.zeros((2 * SIDE, SIDE), "f4")
    mode.run(in_passes(second_row, has_late_load), a, b, scales, c)
    wanted = np.zeros_like(c)
    wanted[:SIDE] = (a[:SIDE] * scales.T.repeat(SIDE, 1)) @ b.T
    wanted[second_row : second_row + SIDE] = a[SIDE:].astype("f4") @ b.T
    np.testing.assert_array_equal(c, wanted)


@pytest.mark.parametrize(("has_late_load", "waits"), [(False, 1), (True, 2)])
def test_tiles_share_the_ring_of_one_that_outlasts_them(has_late_load, waits):
    assert len(find(loop_with(in_passes(has_late_load=has_late_load), Wgmma), MbarrierWait)) == waits


def test_a_loop_whose_threads_read_a_tensor_waits_on_time():
    @T.prim_func
    def scaled(A: T.Tensor((SIDE, STEPS * SIDE), "float16"), C: T.Tensor((SIDE, SIDE), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((SIDE, SIDE), "float16")
            part, total = T.alloc_fragment((SIDE, SIDE), "float32"), T.alloc_fragment((SIDE, SIDE), "float32")
            T.clear(total)
            for k in T.Pipelined(STEPS, num_stages=3):
                T.copy(A[0, k * SIDE], a)
                T.gemm(a, a, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    total[i, j] += part[i, j] * A[i, k]
            T.copy(total, C)

    body = loop_with(tilewright.compile(scaled), Wgmma)
    assert [type(stmt) for stmt in walk(body) if isinstance(stmt, WAITS_AND_MMAS)] == [MbarrierWait, Wgmma, WgmmaWait]


def test_the_next_stage_is_awaited_under_the_last_mma():
    kinds = [type(stmt) for stmt in walk(loop_with(in_passes(), Wgmma)) if isinstance(stmt, WAITS_AND_MMAS)]
    assert kinds == [Wgmma, WgmmaWait, Wgmma, MbarrierWait, WgmmaWait]


@on_hopper
@pytest.mark.parametrize("gathers", [False, True])
def test_early_waits_in_loops_of_any_length(mode, numbers, gathers):
    counts = np.array([3, 0, 1, STEPS, 0, 0, 2] * (60 if mode.gpu else 2), "i4")

    @T.prim_func
    def scaled(
        A: T.Tensor((SIDE, STEPS * SIDE), "float16"),
        Counts: T.Tensor(counts.shape, "int32"),
        C: T.Tensor((len(counts), SIDE, SIDE), "float32"),
    ):
        with T.Kernel(len(counts), threads=128) as bx:
            a, b = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_shared((SIDE, SIDE), "float16")
            part, total = T.alloc_fragment((SIDE, SIDE), "float32"), T.alloc_fragment((SIDE, SIDE), "float32")
            T.clear(total)
            for k in T.Pipelined(Counts[bx], num_stages=3):
                for i, j in T.Parallel(SIDE, SIDE):
                    a[i, j] = A[i ^ 5 if gathers else i, k * SIDE + j]
                T.copy(A[0, k * SIDE], b)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    total[i, j] += part[i, j] * (k + 1)
            T.copy(total, C[bx, 0, 0])

    a, c = numbers("float16", SIDE, STEPS * SIDE), np.ones((len(counts), SIDE, SIDE), "f4")
    mode.run(tilewright.compile(scaled), a, counts, c)
    terms = [(k + 1) * b[np.arange(SIDE) ^ 5 * gathers] @ b.T for k, b in enumerate(np.split(a.astype("f4"), STEPS, 1))]
    np.testing.assert_array_equal(c, np.cumsum([0 * terms[0], *terms], 0)[counts])


def test_a_result_that_is_made_twice_keeps_its_registers():
    assert [mma.in_place for mma in find(loop_with(in_passes(), Wgmma), Wgmma)] == [False, True]


@pytest.mark.parametrize("second_row", [SIDE, SIDE - 8])
def test_parts_of_a_tensor_leave_by_tma_if_they_are_apart(second_row):
    assert ("tma_store" in made(in_passes(second_row))) == (second_row == SIDE)


@tilewright.jit(pass_configs={tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def wide_values(keys):
    """Two warpgroups share the columns of a result, and both need all the weights."""

    @T.prim_func
    def wide_values(
        Q: T.Tensor((SIDE, 256), "float16"),
        K: T.Tensor((STEPS * keys, 256), "float16"),
        C: T.Tensor((SIDE, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            q, k = T.alloc_shared((SIDE, 256), "float16"), T.alloc_shared((keys, 256), "float16")
            scores, weights = T.alloc_fragment((SIDE, keys), "float32"), T.alloc_shared((SIDE, keys), "float16")
            acc, peak = T.alloc_fragment((SIDE, 256), "float32"), T.alloc_fragment((SIDE,), "float32")
            T.copy(Q, q)
            T.clear(acc)
            for step in T.Pipelined(STEPS, num_stages=2):
                T.copy(K[step * keys, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(SIDE, keys):
                    weights[i, j] = scores[i, j] - peak[i]
                for i, j in T.Parallel(SIDE, 256):
                    acc[i, j] += peak[i]
                T.gemm(weights, k, acc)
            T.copy(acc, C)

    return wide_values


@on_hopper
@pytest.mark.parametrize("keys", [32, 64, 128])
def test_weights_reach_both_warpgroups(mode, numbers, keys):
    q, k, c = numbers("float16", SIDE, 256), numbers("float16", STEPS * keys, 256), np.zeros((SIDE, 256), "f4")
    mode.run(wide_values(keys), q, k, c)
    scores = (q.astype("f4") @ k.T).reshape(SIDE, STEPS, keys)
    peaks = scores.max(-1, keepdims=True)
    np.testing.assert_array_equal(c, (scores - peaks).reshape(SIDE, -1) @ k + peaks.sum(1))


def test_a_warpgroup_that_skips_an_mma_has_a_loop_of_its_own():
    bodies = loops_with(wide_values(64), Wgmma)
    assert [[mma.n for mma in body if isinstance(mma, Wgmma)] for body in bodies] == [[64, 128], [128]]


@on_hopper
def test_a_warpgroup_that_skips_the_last_mma_waits_for_the_one_before(mode, numbers):
    @tilewright.jit
    def kernel(
        A: T.Tensor((SIDE, SIDE), "float16"),
        B: T.Tensor((256, SIDE), "float16"),
        C: T.Tensor((SIDE, 256), "float32"),
        peaks: T.Tensor((SIDE,), "float32"),
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_shared((256, SIDE), "float16")
            wide, narrow = T.alloc_fragment((SIDE, 256), "float32"), T.alloc_fragment((SIDE, SIDE), "float32")
            peak = T.alloc_fragment((SIDE,), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, wide, transpose_B=True, clear_accum=True)
            T.gemm(a, a, narrow, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(SIDE, 256):
                wide[i, j] += 1
            T.reduce_max(narrow, peak, dim=1)
            T.copy(wide, C)
            T.copy(peak, peaks)

    a, b = numbers("float16", SIDE, SIDE), numbers("float16", 256, SIDE)
    mode.run(kernel, a, b, c := np.zeros((SIDE, 256), "f4"), peaks := np.zeros(SIDE, "f4"))
    np.testing.assert_array_equal(c, a.astype("f4") @ b.T + 1)
    np.testing.assert_array_equal(peaks, (a.astype("f4") @ a.T).max(1))


@pytest.mark.parametrize("keys", [64, 128])
def test_warpgroups_that_share_weights_meet_twice_and_fence_once(keys):
    kernel = wide_values(keys)
    body = loops_with(kernel, Wgmma)[0]
    assert [mma.n for mma in find(body, Wgmma)] == [64, 128]
    meetings = [barrier for barrier in find(body, Barrier) if not barrier.number.variables]  # the others are turns
    assert (len(meetings), len(find(body, ProxyFence))) == (2, 1)
    assert planned(kernel).ping_pong == (keys == 64)
    order = list(walk(body))
    assert (order.index(meetings[0]) < order.index(find(body, WgmmaWait)[0])) == (keys == 64)


@tilewright.jit
def gathered(rows_move):
    @T.prim_func
    def gathered(
        A: T.Tensor((100, STEPS * SIDE), "float16"),
        B: T.Tensor((SIDE, SIDE), "float16"),
        Rows: T.Tensor((2, STEPS, SIDE), "int32"),
        C: T.Tensor((2, SIDE, SIDE), "float32"),
    ):
        with T.Kernel(2, threads=128) as bx:
            a, b = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_shared((SIDE, SIDE), "float16")
            acc = T.alloc_fragment((SIDE, SIDE), "float32")
            if Rows[bx, 0, 0] != 0:
                T.clear(acc)
                for k in T.Pipelined(STEPS, num_stages=3):
                    for i, j in T.Parallel(SIDE, SIDE):
                        a[i, j] = A[Rows[bx, k * rows_move, i], k * SIDE + j]
                    T.copy(B, b)
                    T.gemm(a, b, acc)
                T.copy(acc, C[bx, 0, 0])

    return gathered


@on_hopper
@pytest.mark.parametrize("rows_move", [0, 1])
def test_rows_are_gathered_by_indices_that_come_early(mode, numbers, rows_move):
    a, b, c = numbers("float16", 100, STEPS * SIDE), numbers("float16", SIDE, SIDE), np.zeros((2, SIDE, SIDE), "f4")
    rows = np.random.default_rng(0).integers(1, 110, (2, STEPS, SIDE)).astype("i4")
    rows[1, 0, 0] = 0
    mode.run(gathered(rows_move), a, b, rows, c)
    tiles = np.split(np.pad(a.astype("f4"), ((0, 10), (0, 0))), STEPS, axis=1)
    np.testing.assert_array_equal(c[0], sum(tile[rows[0, k * rows_move]] for k, tile in enumerate(tiles)) @ b)
    assert not c[1].any()


def test_indices_that_do_not_move_are_read_before_the_loop():
    assert "Rows" not in {buffer.name for buffer in effects(*loop_with(gathered(0), AsyncCopy)).reads}


def test_tiles_that_may_be_skipped_are_drawn_from_a_counter():
    assert planned(gathered(0)).persistence == "dynamic"


@on_hopper
def test_a_tile_that_is_first_used_after_the_last_mma_is_not_awaited_early(mode, numbers):
    @T.prim_func
    def gated(
        Q: T.Tensor((SIDE, SIDE), "float16"),
        Gates: T.Tensor((STEPS, SIDE, SIDE), "float32"),
        C: T.Tensor((SIDE, SIDE), "float32"),
    ):
        with T.Kernel(1, threads=128):
            q, gate = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_shared((SIDE, SIDE), "float32")
            part, total = T.alloc_fragment((SIDE, SIDE), "float32"), T.alloc_fragment((SIDE, SIDE), "float32")
            most = T.alloc_fragment((SIDE,), "float32")
            T.copy(Q, q)
            T.clear(total)
            for k in T.Pipelined(STEPS, num_stages=3):
                T.copy(Gates[k, 0, 0], gate)
                T.gemm(q, q, part, transpose_B=True, clear_accum=True)
                T.reduce_max(part, most, dim=1)
                for i, j in T.Parallel(SIDE, SIDE):
                    total[i, j] += (part[i, j] - most[i]) * gate[i, j]
            T.copy(total, C)

    q, gates, c = numbers("float16", SIDE, SIDE), numbers("float32", STEPS, SIDE, SIDE), np.zeros((SIDE, SIDE), "f4")
    mode.run(tilewright.compile(gated), q, gates, c)
    scores = q.astype("f4") @ q.T
    np.testing.assert_array_equal(c, (scores - scores.max(1, keepdims=True)) * gates.sum(0))


@tilewright.jit
def doubled_rows():
    @T.prim_func
    def doubled_rows(A: T.Tensor((SIDE, SIDE), "float16"), C: T.Tensor((SIDE, 2 * SIDE), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((SIDE, SIDE), "float16"), T.alloc_shared((2 * SIDE, SIDE), "float16")
            acc, peak = T.alloc_fragment((SIDE, 2 * SIDE), "float32"), T.alloc_fragment((SIDE,), "float32")
            T.copy(A, a)
            T.copy(A[0, 0], b)
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            T.reduce_max(acc, peak, dim=1)
            for i, j in T.Parallel(SIDE, 2 * SIDE):
                if peak[i] > 128:
                    acc[i, j] += acc[i, j] + j
            T.copy(acc, C)

    return doubled_rows


@every_mode
def test_rows_that_pass_a_test_are_changed(mode, numbers):
    a, c = numbers("float16", SIDE, SIDE), np.zeros((SIDE, 2 * SIDE), "f4")
    mode.run(doubled_rows(), a, c)
    plain = np.pad(a.astype("f4") @ a.T, ((0, 0), (0, SIDE)))
    np.testing.assert_array_equal(
        c, np.where(plain.max(1, keepdims=True) > 128, 2 * plain + np.arange(2 * SIDE), plain)
    )


def test_a_long_row_is_tested_once():
    (guard,) = (s for s in find(lowered(doubled_rows()).body, If) if any(b.name == "peak" for b in s.condition.roots))
    assert [loop.extent.high for loop in find(guard.then, For)] == [32]


@tilewright.jit
def scaled_by_tensors(wording):
    """Each step's product has a scale for each row, and one for all."""

    @T.prim_func
    def scaled_by_tensors(
        A: T.Tensor((2 * SIDE - 3, STEPS * SIDE), "float16"),
        Rows: T.Tensor((2 * SIDE - 3, STEPS), "float32"),
        Whole: T.Tensor((2, STEPS), "float32"),
        Order: T.Tensor((STEPS,), "int32"),
        C: T.Tensor((2 * SIDE, SIDE), "float32"),
        steps: T.int32,
    ):
        with T.Kernel(2, threads=128) as bx:
            a, b = (T.alloc_shared((SIDE, SIDE), "float16") for _ in range(2))
            part, total = (T.alloc_fragment((SIDE, SIDE), "float32") for _ in range(2))
            scale = T.alloc_fragment((SIDE,), "float32")
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=2):
                step = Order[k] if wording == "through a table" else k
                T.copy(A[bx * SIDE, step * SIDE], a)
                T.copy(A[0, step * SIDE], b)
                if wording != "in the sum":
                    for i in T.Parallel(SIDE):
                        scale[i] = Rows[bx * SIDE + i, step] * Whole[bx, step]
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(SIDE, SIDE):
                    by = Rows[bx * SIDE + i, step] * Whole[bx, step] if wording == "in the sum" else scale[i]
                    total[i, j] += part[i, j] * by
            T.copy(total, C[bx * SIDE, 0])

    return scaled_by_tensors


@on_hopper
@pytest.mark.parametrize("wording", ["in a fragment", "in the sum", "through a table"])
def test_scales_are_read_an_iteration_early(mode, numbers, wording):
    a, rows = numbers("float16", 2 * SIDE - 3, STEPS * SIDE), numbers("float32", 2 * SIDE - 3, STEPS)
    whole, order = numbers("float32", 2, STEPS), np.array([3, 0, 4, 1, 2], "i4")
    for steps in (0, 1, STEPS):
        mode.run(scaled_by_tensors(wording), a, rows, whole, order, c := np.ones((2 * SIDE, SIDE), "f4"), steps)
        taken = np.isin(range(STEPS), order[:steps] if wording == "through a table" else range(steps))
        scales = rows * whole.repeat(SIDE, 0)[:-3] * taken
        np.testing.assert_array_equal(c, np.pad((a * scales.repeat(SIDE, 1)) @ a[:SIDE].T, ((0, 3), (0, 0))))
    assert "prefetch" in made(scaled_by_tensors(wording))


@pytest.mark.parametrize("async_copy", [True, False])
def test_a_producer_gathers_by_cp_async_into_all_the_stages_that_fit(async_copy):
    @T.prim_func
    def gathered(
        A: T.Tensor((512, 4096), "float16"), Rows: T.Tensor((128,), "int32"), C: T.Tensor((128, 256), "float32")
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((128, SIDE), "float16"), T.alloc_shared((256, SIDE), "float16")
            total = T.alloc_fragment((128, 256), "float32")
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(128, SIDE):
                    a[i, j] = A[Rows[i], k * SIDE + j]
                T.copy(A[0, k * SIDE], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C)

    loads = planned(tilewright.compile(gathered, pass_configs={"tl.enable_async_copy": async_copy})).loads
    assert [(load.engine, load.versions) for load in loads] == [("cp.async", 4), ("tma", 4)]
