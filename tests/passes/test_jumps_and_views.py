"""Control flow and aliases that a pass must see through: `continue`, `break`, and views in conditions."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tilewright.diagnostics import ProgramError

TILE, Row = (64, 64), T.Tensor((256,), "int32")


@every_mode
@pytest.mark.parametrize("counts", [False, True])
def test_a_nested_continue_skips_a_pipelined_trip(mode, numbers, counts):
    @T.prim_func
    def sparse(A: T.Tensor((64, 512), "float16"), Keep: T.Tensor((8,), "int32"), C: T.Tensor(TILE, "float32")):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32")
            tested = T.alloc_var("float32", init=0)
            T.clear(acc)
            for k in T.Pipelined(8, num_stages=2):
                if k > 2:
                    if counts:
                        tested += 1
                    if Keep[k] == 0:
                        continue
                T.copy(A[0, k * 64], a)
                T.gemm(a, a, acc, transpose_B=True)
            for i, j in T.Parallel(*TILE):
                C[i, j] = acc[i, j] + tested

    a, keep, c = numbers("float16", 64, 512), np.array([0, 1, 0, 0, 1, 0, 1, 0], "i4"), np.zeros(TILE, "f4")
    mode.run(tilewright.compile(sparse), a, keep, c)
    tiles = np.split(a.astype("f4"), 8, axis=1)
    np.testing.assert_array_equal(c, sum(tiles[k] @ tiles[k].T for k in (0, 1, 2, 4, 6)) + 5 * counts)


@every_mode
def test_a_continue_before_a_grid_barrier_skips_what_follows_it_too(mode):
    @T.prim_func
    def halves(First: Row, Second: Row):
        with T.Kernel(2, threads=128) as block:
            for i in T.Parallel(128):
                if i >= 100:
                    continue
                First[block * 128 + i] = 1
                T.sync_grid()
                Second[block * 128 + i] = First[(1 - block) * 128 + i] + 1

    mode.run(tilewright.compile(halves), np.zeros(256, "i4"), second := np.zeros(256, "i4"))
    np.testing.assert_array_equal(second, 2 * (np.arange(256) % 128 < 100))


def rounds_that_end(last):
    @T.prim_func
    def rounds(Out: Row):
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(128):
                for t in range(4):
                    Out[block * 128 + i] += 1
                    T.sync_grid()
                    if t == last(i):
                        break

    return tilewright.compile(rounds)


@every_mode
def test_all_iterations_may_leave_a_loop_around_a_grid_barrier_together(mode):
    mode.run(rounds_that_end(lambda i: 1), out := np.zeros(256, "i4"))
    assert (out == 2).all()


def test_iterations_may_not_leave_it_one_by_one():
    with pytest.raises(ProgramError, match="every thread of every block must reach"):
        rounds_that_end(lambda i: i % 4)


@every_mode
def test_a_tile_that_is_read_only_through_a_view_in_a_condition_is_written(mode):
    @T.prim_func
    def flagged(A: T.Tensor(TILE, "float16"), C: T.Tensor(TILE, "float32"), Flag: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            a, staged = T.alloc_shared(TILE, "float16"), T.alloc_shared(TILE, "float32")
            acc = T.alloc_fragment(TILE, "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, staged)
            T.copy(staged, C)
            if T.reshape(staged, (4096,))[5] == 64:
                Flag[0] = 1

    mode.run(tilewright.compile(flagged), np.ones(TILE, "f2"), np.zeros(TILE, "f4"), flag := np.zeros(1, "i4"))
    assert flag[0] == 1


def test_a_view_whose_shape_the_kernel_computes_is_refused():
    @T.prim_func
    def ragged(A: T.Tensor((256, 128), "float32"), Lengths: T.Tensor((4,), "int32")):
        with T.Kernel(4) as block:
            rows = Lengths[block]
            part = T.Tensor((rows, 128), "float32", data=A.data)
            part[block, 0] = 1

    with pytest.raises(ProgramError, match=r"(?s)shape of the view part depends on a value.*part\[block, 0\] = 1"):
        tilewright.compile(ragged)


@tilewright.jit(out_idx=[1])
def windows_of_rows(count):
    @T.prim_func
    def windows_of_rows(A: T.Tensor((16, 32), "float16"), B: T.Tensor((count, 8, 32), "float16")):
        windows = T.Tensor((16, 16, 32), "float16", data=A.data, strides=(32, 32, 1))
        with T.Kernel(count) as first:
            tile = T.alloc_shared((8, 32), "float16")
            T.copy(windows[first, first % 2 - 3, 0], tile)
            T.copy(tile, B[first, 0, 0])

    return windows_of_rows


@every_mode
def test_a_view_with_overlapping_strides_has_bounds_of_its_own(mode):
    a = np.arange(512, dtype="f2").reshape(16, 32)
    want = [np.pad(a[first:], ((3 - first % 2, 0), (0, 0)))[:8] for first in range(11)]
    np.testing.assert_array_equal(mode.run(windows_of_rows(11), a), want)


def test_a_view_that_leaves_its_tensor_is_reported():
    with pytest.raises(tilewright.TilewrightError, match="outside the array's memory"):
        windows_of_rows(12)(np.zeros((16, 32), "f2"))


def test_an_address_that_is_chosen_at_run_time_is_refused():
    @T.prim_func
    def either(first: T.int32, A: Row, B: Row):
        with T.Kernel(1):
            T.call_extern("handle", "poke", T.access_ptr(A[0], "w") if first else T.access_ptr(B[0], "w"))

    with pytest.raises(ProgramError, match=r"(?s)address cannot be chosen at run time.*poke"):
        tilewright.compile(either)


@every_mode
def test_each_iteration_keeps_its_variables_across_a_grid_barrier(mode):
    @T.prim_func
    def mirrored(A: Row, B: Row, C: Row):
        with T.Kernel(1, threads=128):
            own, bonus = T.alloc_var("int32", 0), T.alloc_var("int32", 7)
            for i in T.Parallel(256):
                large = T.alloc_var("int32")
                own = A[i]
                if A[i] > 200:
                    large, bonus = 1000, 0
                B[i] = own
                T.sync_grid()
                C[i] = own + B[255 - i] + large + bonus

    a = np.arange(256, dtype="i4")
    mode.run(tilewright.compile(mirrored), a, np.zeros_like(a), c := np.zeros_like(a))
    np.testing.assert_array_equal(c, 255 + np.where(a > 200, 1000, 7))


def test_a_viewed_array_is_refused_across_a_grid_barrier():
    @T.prim_func
    def viewed(A: Row, C: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(256):
                kept = T.alloc_local((4,), "int32")
                kept[3] = A[i]
                T.sync_grid()
                C[i] = T.reshape(kept, (2, 2))[1, 1]

    with pytest.raises(ProgramError, match=r"kept is .* through a view, and cannot be kept for each iteration"):
        tilewright.compile(viewed)


@every_mode
def test_some_threads_may_skip_a_store_to_an_accumulator(mode):
    @T.prim_func
    def marked(A: T.Tensor(TILE, "float16"), C: T.Tensor(TILE, "float32")):
        with T.Kernel(1, threads=128):
            a, acc, tx = T.alloc_shared(TILE, "float16"), T.alloc_fragment(TILE, "float32"), T.get_thread_binding()
            T.copy(A, a)
            for k in range(3):
                T.gemm(a, a, acc, clear_accum=k == 0)
                if tx >= 64:
                    continue
                acc[tx, 5] += 1
            T.copy(acc, C)

    mode.run(tilewright.compile(marked), np.ones(TILE, "f2"), c := np.zeros(TILE, "f4"))
    assert (c == 192 + 3 * (np.arange(64) == 5)).all()


@every_mode
def test_sums_of_unknown_length_that_a_view_reads_between_iterations(mode):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n,), "int32"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1):
            totals = T.alloc_fragment((4,), "int32")
            square = T.view(totals, (2, 2))
            T.fill(totals, 1)
            for _ in range(3):
                for i in T.Parallel(n):
                    totals[0] += A[i] * square[0, 1]
                for i in T.Parallel(n):
                    totals[1] += A[i]
            T.copy(totals, Y)

    mode.run(tilewright.compile(kernel), np.ones(5, "int32"), y := np.zeros(4, "int32"))
    assert y.tolist() == [1 + 5 * (1 + 6 + 11), 16, 1, 1]


@every_mode
def test_products_stored_to_windows_that_overlap_keep_their_order(mode):
    @T.prim_func
    def kernel(A: T.Tensor((3, 64, 64), "float16"), Y: T.Tensor((80, 64), "float32")):
        windows = T.view(Y, (3, 64, 64), strides=(8 * 64, 64, 1))
        with T.Kernel(1):
            a, product = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for step in range(3):
                T.copy(A[step, :, :], a)
                T.gemm(a, a, product, clear_accum=True)
                T.copy(product, windows[step, :, :])

    a = np.random.default_rng(0).integers(-2, 3, (3, 64, 64)).astype("float16")
    mode.run(tilewright.compile(kernel), a, y := np.zeros((80, 64), "float32"))
    np.testing.assert_array_equal(y, np.concatenate([(a[0] @ a[0])[:8], (a[1] @ a[1])[:8], a[2] @ a[2]]))


@tilewright.jit
def streamed_and_viewed(use):
    @T.prim_func
    def viewed(A: T.Tensor((256, 64), "float16"), B: T.Tensor((256, 128), "uint8"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, raw = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 128), "uint8")
            b, acc = T.view(raw, (64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            flat, part = T.view(raw, (4096,), "float16"), T.Tensor((64,), "float16", data=raw.data)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k * 64, 0], a)
                T.copy(B[k * 64, 0], raw)
                if use == "changed":
                    for i, j in T.Parallel(64, 64):
                        b[i, j] += 1
                if use in ("operand", "changed"):
                    T.gemm(a, b, acc)
                elif use == "elements":
                    for i, j in T.Parallel(64, 64):
                        acc[i, j] += flat[j * 64 + i]
                else:
                    T.gemm(a, a, acc)
                    for i, j in T.Parallel(64, 64):
                        acc[i, j] += flat[j * 64 + i] if use == "beside" else part[j]
            T.copy(acc, C)

    return viewed


VIEWED_USES = {
    "operand": lambda a, b: a @ b,
    "changed": lambda a, b: a @ (b + 1),
    "elements": lambda a, b: b.swapaxes(1, 2),
    "beside": lambda a, b: a @ a + b.swapaxes(1, 2),
    "part": lambda a, b: a @ a + b[:, :1],
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("use", VIEWED_USES)
def test_a_tile_is_loaded_ahead_if_its_views_are_of_all_of_it(use, arch):
    (schedule,) = streamed_and_viewed(use).schedule(arch)
    assert any(entry.name == "raw" and entry.versions > 1 for entry in schedule.loads) == (use != "part")


@every_mode
@pytest.mark.parametrize("use", VIEWED_USES)
def test_a_view_shows_its_own_iterations_tile(mode, numbers, use):
    a, b, c = numbers("float16", 256, 64), numbers("float16", 256, 64), np.zeros((64, 64), "f4")
    mode.run(streamed_and_viewed(use), a, b.view("u1"), c)
    np.testing.assert_array_equal(c, VIEWED_USES[use](*(x.astype("f4").reshape(4, 64, 64) for x in (a, b))).sum(0))
