"""Implicit barriers stand wherever threads pass values on, and only where all of those threads arrive."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered
from tilewright.diagnostics import TilewrightWarning
from tilewright.ir.statements import For, Store
from tilewright.ir.traverse import find, walk
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.sync import Barrier

Row = T.Tensor((128,), "float32")
each_architecture = pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])


def order_of(kernel, arch, kinds):
    return [type(stmt) for stmt in walk(lowered(kernel, arch).body) if isinstance(stmt, kinds)]


@tilewright.jit
def tree_sum(loop, threads_known=True):
    @T.prim_func
    def tree_sum(A: Row, counts: T.Tensor((2,), "int32"), total: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            sums, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            T.copy(A, sums)
            if loop == "continue":
                for level in range(7):
                    if tx >= 64 >> level:
                        continue
                    sums[tx] += sums[tx + (64 >> level)]
            elif tx < (64 if threads_known else counts[0]):
                if loop == "while":
                    distance = T.alloc_var("int32", init=64)
                    while distance > 0:
                        if tx < distance:
                            sums[tx] += sums[tx + distance]
                        distance //= 2
                else:
                    for level in range(counts[1]):
                        if loop == "break" and level == counts[0]:
                            break
                        if tx < 64 >> level:
                            sums[tx] += sums[tx + (64 >> level)]
            if tx == 0:
                total[0] = sums[0]

    return tree_sum


@every_mode
@pytest.mark.parametrize("loop", ["continue", "while", "loaded length"])
def test_the_levels_of_a_tree_sum_follow_one_another(mode, loop):
    a, total = np.arange(128, dtype="f4"), np.zeros(1, "f4")
    mode.run(tree_sum(loop), a, np.array([64, 7], "i4"), total)
    assert total[0] == a.sum()


@every_mode
def test_a_loop_of_loaded_length_has_its_barriers_under_a_loaded_condition(mode):
    a, total = np.arange(128, dtype="f4"), np.zeros(1, "f4")
    mode.run(tree_sum("loaded length", threads_known=False), a, np.array([64, 7], "i4"), total)
    assert total[0] == a.sum()


@each_architecture
def test_a_loop_that_needs_a_barrier_and_can_hold_none_is_warned_about(arch):
    with pytest.warns(TilewrightWarning, match="threads may race on shared memory in this loop"):
        lowered(tree_sum("break", threads_known=False), arch)


@every_mode
def test_two_warps_keep_in_step_in_a_loop_whose_length_is_loaded(mode):
    @T.prim_func
    def rotate(A: T.Tensor((64,), "float32"), trips: T.Tensor((1,), "int32"), C: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            ring, tx = T.alloc_shared((64,), "float32"), T.get_thread_binding()
            T.copy(A, ring)
            if tx < 64:
                for _ in range(trips[0]):
                    taken = ring[(tx + 33) % 64]
                    ring[tx] = taken + 1
            T.copy(ring, C)

    a, c = np.arange(64, dtype="f4"), np.zeros(64, "f4")
    mode.run(tilewright.compile(rotate), a, np.array([3], "i4"), c)
    np.testing.assert_array_equal(c, np.roll(a, -3 * 33) + 3)


@every_mode
@pytest.mark.parametrize("inside", ["branch", "loop"])
def test_two_warps_do_not_wait_for_their_threads_that_went_another_way(mode, numbers, inside):
    @T.prim_func
    def own_sums(A: Row, B: Row, n: T.int32):
        with T.Kernel(1, threads=128):
            sums, tx = T.alloc_shared((256,), "float32"), T.get_thread_binding()
            T.clear(sums)
            own = T.alloc_var("int32", init=tx)  # hides that no two threads meet
            if inside == "loop":
                for _ in range(tx % 3):
                    if tx < 64:
                        for k in range(n):
                            sums[own] += A[k]
            elif A[tx] > 0:  # noqa: SIM102
                if tx < 64:
                    for k in range(n):
                        sums[own] += A[k]
            T.copy(sums[0:128], B)

    a, b, tx = numbers("float32", 128), np.zeros(128, "f4"), np.arange(128)
    a[:5] = 1, 2, 3, 4, 5
    mode.run(tilewright.compile(own_sums), a, b, 5)
    np.testing.assert_array_equal(b, 15 * (tx < 64) * (tx % 3 if inside == "loop" else a > 0))


@tilewright.jit
def histogram(read):
    @T.prim_func
    def histogram(A: T.Tensor((256,), "int32"), C: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=128):
            counts = T.alloc_shared((8,), "int32")
            T.clear(counts)
            for i in T.Parallel(256):
                T.atomic_add(counts[A[i]], 1)
            for i in T.Parallel(8):
                C[i] = T.atomic_load(counts[i]) if read == "load" else T.atomic_add(counts[i], 1, return_prev=True)

    return histogram


@each_architecture
@pytest.mark.parametrize("read", ["load", "add"])
def test_a_barrier_stands_before_an_atomic_whose_result_is_used(arch, read):
    assert order_of(histogram(read), arch, Atomic | Barrier) == [Barrier, Atomic, Barrier, Atomic]


@every_mode
@pytest.mark.parametrize("read", ["load", "add"])
def test_an_atomic_reads_what_all_earlier_atomics_added(mode, numbers, read):
    a, c = numbers("int32", 256) + 2, np.zeros(8, "i4")
    mode.run(histogram(read), a, c)
    np.testing.assert_array_equal(c, np.bincount(a, minlength=8))


@tilewright.jit
def broadcast():
    @T.prim_func
    def broadcast(A: Row, scratch: T.Tensor((1,), "float32"), B: Row):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                if i == 100:
                    scratch[0] = A[i]
            for i in T.Parallel(128):
                B[i] = scratch[0]

    return broadcast


@each_architecture
def test_a_barrier_stands_between_a_store_to_a_tensor_and_its_other_readers(arch):
    assert order_of(broadcast(), arch, Store | Barrier) == [Store, Barrier, Store]


@every_mode
def test_every_iteration_reads_what_one_of_the_loop_before_stored(mode):
    b = np.zeros(128, "f4")
    mode.run(broadcast(), np.arange(128, dtype="f4"), np.zeros(1, "f4"), b)
    np.testing.assert_array_equal(b, 100)


def test_waiting_on_a_plain_load_is_warned_about():
    @T.prim_func
    def spin(data: Row, flag: T.Tensor((1,), "int32"), B: Row):
        with T.Kernel(2, threads=128) as block:
            tx = T.get_thread_binding()
            if block == 0:
                data[tx] = 1.0
                T.sync_threads()
                if tx == 0:
                    T.atomic_add(flag[0], 1, memory_order="release")
            else:
                while flag[0] == 0:
                    pass
                B[tx] = data[tx]

    with pytest.warns(TilewrightWarning, match=r"(?s)waits for flag to change.*T\.atomic_load"):
        lowered(tilewright.compile(spin))


@every_mode
def test_a_variable_that_all_threads_set_alike_may_bound_a_loop_with_barriers(mode):
    @T.prim_func
    def reused(X: T.Tensor((128,), "int32"), Out: T.Tensor((128,), "int32"), trips: T.int32):
        with T.Kernel(1, threads=128):
            tile, value, tx = T.alloc_shared(128, "int32"), T.alloc_var("int32"), T.get_thread_binding()
            value = X[tx]
            Out[tx] = value
            value = trips
            for step in T.serial(value):
                tile[tx] = step + tx
                Out[tx] += tile[127 - tx]

    mode.run(tilewright.compile(reused), np.zeros(128, "i4"), out := np.zeros(128, "i4"), 2)
    np.testing.assert_array_equal(out, 2 * (127 - np.arange(128)) + 1)


@every_mode
def test_the_sides_of_a_divergent_branch_share_no_bytes(mode):
    @T.prim_func
    def sides(X: Row, Out: Row):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 32), "float32"), T.alloc_shared((128, 32), "float32")
            tx = T.get_thread_binding()
            if X[tx] < 64:
                left[tx, 0] = X[tx]
                Out[tx] = left[tx, 0]
            else:
                right[127 - tx, 0] = X[tx]
                Out[tx] = right[127 - tx, 0]

    mode.run(tilewright.compile(sides), x := np.arange(128, dtype="f4"), out := np.zeros(128, "f4"))
    np.testing.assert_array_equal(out, x)


@each_architecture
def test_a_barrier_follows_inline_cuda_that_writes_a_pipelined_tile(arch):
    @T.prim_func
    def negated(X: T.Tensor((4, 128), "float32"), Out: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=128, prelude="__device__ void negate(float* x) { *x = -*x; }"):
            tile = T.alloc_shared((128,), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[k, :], tile)
                T.call_extern("handle", "negate", T.access_ptr(tile[T.get_thread_binding()], "rw"))
                for i in T.Parallel(128):
                    Out[k, i] = tile[127 - i]

    order = order_of(tilewright.compile(negated), arch, Extern | Barrier)
    assert order[order.index(Extern) + 1 :][:1] == [Barrier]


@every_mode
def test_a_copy_between_rows_of_a_view_that_overlap(mode):
    @T.prim_func
    def kernel(A: T.Tensor((2051,), "int32")):
        windows = T.view(A, (2, 2048), strides=(3, 1))
        with T.Kernel(1):
            T.copy(windows[0, :], windows[1, :])

    mode.run(tilewright.compile(kernel), a := np.arange(2051, dtype="int32"))
    assert a.tolist() == [0, 1, 2, *range(2048)]


@pytest.mark.parametrize(("pitch", "barriers"), [(72, 1), (144, 0)], ids=["overlapping", "apart"])
def test_like_loops_over_a_strided_view(pitch, barriers):
    @T.prim_func
    def kernel(A: T.Tensor((2048,), "float32"), X: T.Tensor((8, 128), "float32")):
        windows = T.view(A, (8, 128), strides=(pitch, 1))
        with T.Kernel(1):
            signs = T.alloc_fragment((8, 128), "float32")
            T.copy(X, signs)
            for r, i in T.Parallel(8, 128):
                if signs[r, i] > 0:
                    windows[r, i] = 1
            for r, i in T.Parallel(8, 128):
                if signs[r, i] < 0:
                    windows[r, i] += 1

    assert sum(isinstance(stmt, Barrier) for stmt in walk(lowered(tilewright.compile(kernel)).body)) == barriers


@every_mode
@pytest.mark.filterwarnings("error::tilewright.diagnostics.TilewrightWarning")
def test_an_update_by_way_of_variables_is_made_once(mode):
    @T.prim_func
    def kernel(Y: T.Tensor((1,), "int32"), Z: T.Tensor((1,), "int32"), W: T.Tensor((1,), "int32"), reset: T.int32):
        with T.Kernel(1):
            count, carried, terms = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_local((2,), "int32")
            count = Y[0]
            if reset:
                count = 0
            Y[0] = count + 1
            terms[0] = Z[0]
            terms[1] = 2
            Z[0] = terms[0] + terms[1]
            for _ in range(3):
                W[0] = carried + 2
                carried = W[0]

    mode.run(tilewright.compile(kernel), *(counts := [np.ones(1, "int32") for _ in range(3)]), 0)
    assert np.concatenate(counts).tolist() == [2, 3, 6]


@tilewright.jit
def running_sums(workers, step):
    """Each worker adds up a column. With a step other than the number of columns, they read each other's sums."""

    @T.prim_func
    def running_sums(A: Row, B: Row):
        with T.Kernel(1, threads=128):
            sums, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            T.copy(A, sums)
            if 64 <= tx < 64 + workers:
                for row in range(1, 16):
                    sums[row * 8 + tx - 64] += sums[row * 8 + tx - 64 - step]
            T.copy(sums, B)

    return running_sums


@every_mode
@pytest.mark.parametrize(("workers", "step", "barriers"), [(1, 8, 0), (1, 3, 0), (4, 8, 0), (4, 7, 1)])
def test_threads_that_a_condition_keeps_out_cause_no_barrier(mode, workers, step, barriers):
    a, b, kernel = np.arange(128, dtype="f4"), np.zeros(128, "f4"), running_sums(workers, step)
    mode.run(kernel, a.copy(), b)
    for row in range(8, 128, 8):
        a[row : row + workers] += a[row - step : row - step + workers].copy()
    np.testing.assert_array_equal(b, a)
    loops = [loop for loop in find(lowered(kernel).body, For) if loop.var.name == "row"]
    assert len(find(loops, Barrier)) == barriers
