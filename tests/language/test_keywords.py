"""A keyword, an annotation or a layout is honoured or refused, unless it cannot change a result."""

from contextlib import nullcontext

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import count, floats, ints, same, zeros
from tests.support.modes import AS_WRITTEN, every_mode
from tilewright import jit
from tilewright.diagnostics import TilewrightWarning

NO_BARRIERS = {tilewright.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def by_columns(rows=8, columns=64):
    return T.Fragment((rows, columns), forward_fn=lambda i, j: (j, i))


@every_mode
@pytest.mark.parametrize("group", [0, 1])
@pytest.mark.parametrize("how", ["copy", "annotation", "async_copy"])
def test_a_thread_finds_what_the_layout_had_it_copy(mode, how, group):
    @jit(pass_configs=NO_BARRIERS)
    def kernel(x: ints(3, 8, 128), y: ints(128), rows: T.int32):
        with T.Kernel(1, threads=256):
            tile, t = T.alloc_shared((2, 8, 128), "int32"), T.get_thread_binding() % 128
            with T.ws(group):
                source, target, layout = x[1, 0:rows, :], tile[1, 0:rows, :], by_columns(8, 128)
                if how == "copy":
                    T.copy(source, target, loop_layout=layout)
                elif how == "annotation":
                    T.copy(source, target, annotations={"parallel_loop_layout": layout})
                else:
                    T.async_copy(source, target, loop_layout=layout)
                    T.ptx_wait_group(0)
                for i in T.serial(rows):
                    y[t] += tile[1, i, t]

    mode.run(kernel, x := count(3, 8, 128), y := zeros(128, dtype="int32"), 7)
    same(y, x[1, :7].sum(0))


@every_mode
def test_an_asynchronous_copy_waits_for_other_threads_that_read_its_tile(mode):
    @jit(pass_configs=NO_BARRIERS)
    def kernel(x: ints(3, 8, 64), y: ints(64)):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((8, 64), "int32"), T.get_thread_binding()
            for step in T.serial(3):
                T.async_copy(x[step, :, :], tile, loop_layout=by_columns())
                T.ptx_wait_group(0)
                T.sync_threads()
                y[t] += tile[step, 63 - t]

    with (
        pytest.warns(TilewrightWarning, match="a tile operation changes tile") if mode is AS_WRITTEN else nullcontext()
    ):
        mode.run(kernel, x := count(3, 8, 64), y := zeros(64, dtype="int32"))
    same(y, x[0, 0, ::-1] + x[1, 1, ::-1] + x[2, 2, ::-1])


@every_mode
def test_a_copy_of_part_of_its_layout_keeps_its_threads(mode):
    @jit(pass_configs=NO_BARRIERS)
    def kernel(x: ints(8, 64), y: ints(64), columns: T.int32):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((8, 64), "int32"), T.get_thread_binding()
            T.async_copy(x[:, 0:columns], tile[:, 0:columns], loop_layout=by_columns())
            T.ptx_wait_group(0)
            if t < columns:
                y[t] = tile[5, t]

    mode.run(kernel, x := count(8, 64), y := zeros(64, dtype="int32"), 40)
    same(y[:40], x[5, :40])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_copy_that_each_thread_makes_for_itself_gets_no_barrier(arch):
    @T.prim_func
    def kernel(x: ints(3, 8, 64), y: ints(64)):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((8, 64), "int32"), T.get_thread_binding()
            for step in T.serial(3):
                T.async_copy(x[step, :, :], tile, loop_layout=by_columns())
                T.ptx_wait_group(0)
                y[t] += tile[step, t]

    assert "__syncthreads" not in tilewright.compile(kernel, pass_configs=NO_BARRIERS).get_kernel_source(arch)


@every_mode
def test_a_ragged_layout_and_one_on_an_outer_loop_say_who_runs_what(mode):
    @jit
    def kernel(y: ints(100), z: ints(32, 3)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(100, loop_layout=T.Fragment((100,), forward_thread_fn=lambda i: i // 2 % 32)):
                y[i] = T.get_thread_binding()
            halved = T.Fragment((32,), forward_thread_fn=lambda i: i // 2)
            for i in T.Parallel(32, annotations={"parallel_loop_layout": halved}):
                for j in T.Parallel(3):
                    z[i, j] = T.get_thread_binding()

    mode.run(kernel, y := count(100), z := count(32, 3))
    same(y, count(100) // 2 % 32)
    same(z, count(32, 3) // 6)


@every_mode
def test_a_layout_without_digits_is_dropped_only_if_nothing_can_tell(mode, refused):
    @jit
    def kernel(y: ints(32), tells=False):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32, loop_layout=T.Fragment((32,), forward_thread_fn=lambda i: i ^ 5)):  # here
                y[i] = T.get_thread_binding() if tells else i

    mode.run(kernel, y := zeros(32, dtype="int32"))
    same(y, count(32))
    with refused("depends on which thread does what"):
        kernel(y, tells=True)


@every_mode
def test_annotations_stand_for_keywords(mode):
    @jit
    def kernel(x: floats(32), y: floats(3)):
        with T.Kernel(1, threads=32):
            T.reduce_max(x, y[0:1], annotations={"nan_propagate": True, "my.label": 1})
            T.reduce_min(x, y[1:2], annotations={"enable_fadd2": False})
            T.atomic_max(y[2], x[3], annotations={"nan_propagate": True})

    mode.run(kernel, np.where(count(32) == 3, np.nan, 1).astype("float32"), y := zeros(3))
    same(y, [np.nan, 1, np.nan])


def laid_out(buffer, function):
    T.annotate_layout({buffer: T.Layout(buffer.shape, function)})


MISUSES = {
    "annotation 'cluster_mask' is not supported": lambda x, s, f: T.copy(x, s, annotations={"cluster_mask": 3}),
    "annotation 'nan_propogate'.*nan_propagate": lambda x, s, f: T.reduce_max(
        f, x[:, 0], annotations={"nan_propogate": 1}
    ),
    "annotations must be a dictionary": lambda x, s, f: T.clear(s, annotations=["fast"]),
    "disable_tma must be True or False": lambda x, s, f: T.copy(x, s, disable_tma="False"),
    "eviction_policy must be one of": lambda x, s, f: T.copy(x, s, eviction_policy="first"),
    "clear must be True or False": lambda x, s, f: T.reduce_sum(f, x[:, 0], clear="False"),
    "reverse must be True or False": lambda x, s, f: T.cumsum(s, reverse="no"),
    "transpose_B must be True or False": lambda x, s, f: T.gemm(s, s, f, transpose_B="N"),
    "clear_accum must be True or False": lambda x, s, f: T.gemm(s, s, f, clear_accum="False"),
    "return_prev must be True or False": lambda x, s, f: T.atomic_add(x[0, 0], 1, return_prev="acquire"),
    "scope cannot be 'shared'": lambda x, s, f: T.alloc_var("int32", scope="shared"),
    "'release' cannot apply to T.atomic_load": lambda x, s, f: T.atomic_load(x[0, 0], "release"),
    "'acq_rel' cannot apply to T.atomic_store": lambda x, s, f: T.atomic_store(x[0, 0], 1, "acq_rel"),
    "needs 4 adjacent elements": lambda x, s, f: T.atomic_addx4(x[0, 0:2], s[0, 0]),
    "would lose the signs": lambda x, s, f: T.reduce_absmax(f, T.alloc_fragment(64, "uint32")),
    "has no safe edge": lambda x, s, f: T.annotate_safe_value({s: 1}),
    "has another safe value": lambda x, s, f: [T.annotate_safe_value({x: value}) for value in (1, 2)],
    r"shape \[8, 64\], but the copy is of": lambda x, s, f: T.copy(x, s, loop_layout=by_columns()),
    "by itself, so it cannot have a loop_layout": lambda x, s, f: T.copy(x[0, 0], s[0, 0], loop_layout=by_columns()),
    r"one place: \(i0\) = \(0\) and \(32\)": lambda x, s, f: laid_out(x, lambda i, j: [i % 32, j]),
    r"one place: \(i0, i1\) = \(0, 1\) and \(1, 0\)": lambda x, s, f: laid_out(s, lambda i, j: [i + j]),
    r"one place: \(i0, i1\) = \(0, 0\) and \(0, 2\)": lambda x, s, f: T.annotate_layout(
        {f: T.Fragment((64, 64), lambda i, j: (i, j % 2))}
    ),
    "but not both": lambda x, s, f: T.Fragment((4,), lambda i: (i, 0), lambda i: i),
}


@pytest.mark.parametrize("message", MISUSES)
def test_what_cannot_be_honoured_is_refused(message, refused):
    with refused(message):

        @T.prim_func
        def main(x: floats(64, 64)):
            with T.Kernel(1):
                MISUSES[message](x, T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32"))  # here


def test_a_layout_for_more_threads_than_run_it_is_refused(refused):
    @T.prim_func
    def main(y: ints(256)):
        with T.Kernel(1, threads=256), T.ws(1):
            for i in T.Parallel(256, loop_layout=T.Fragment((256,), forward_thread_fn=lambda i: i)):  # here
                y[i] = T.get_thread_binding()

    with refused("uses 256 threads, but only 128 run"):
        tilewright.compile(main).get_kernel_source("sm_90a")


def test_a_layout_that_would_lose_parts_of_a_sum_is_refused(refused):
    @T.prim_func
    def main(x: ints(8, 64), y: ints(8)):
        with T.Kernel(1, threads=64):
            sums = T.alloc_fragment(8, "int32")
            T.clear(sums)
            for i, j in T.Parallel(8, 64, loop_layout=by_columns()):  # here
                sums[i] += x[i, j]
            T.copy(sums, y)

    with refused("several threads update one element of sums"):
        tilewright.compile(main).get_kernel_source("sm_90a")


@every_mode
def test_a_safe_value_holds_for_views(mode):
    @jit
    def kernel(x: ints(2, 2), y: ints(6)):
        with T.Kernel(1):
            T.annotate_safe_value({x: -1})
            T.copy(T.reshape(x, (4,))[0], y)

    mode.run(kernel, count(2, 2), y := count(6))
    same(y, [0, 1, 2, 3, -1, -1])


def test_a_layout_on_a_tensor_of_dynamic_size_must_fit_at_each_call():
    @jit
    def kernel(x):
        n = T.dynamic("n")
        x: T.Tensor[[n], T.int32]
        with T.Kernel(1):
            laid_out(x, lambda i: [i % 4, i // 4])
            for i in T.Parallel(n):
                x[i] = i

    kernel(x := count(8))
    same(x, [0, 4, 1, 5, 2, 6, 3, 7])
    with pytest.raises(tilewright.TilewrightError, match="needs more room than x has"):
        kernel(count(9))


@pytest.mark.parametrize(("order", "ptx"), [("release", "red.release"), ("acq_rel", "atom.acq_rel")])
def test_a_tile_atomic_keeps_its_order(order, ptx):
    @T.prim_func
    def main(x: floats(32, 64), y: floats(32, 64)):
        with T.Kernel(2):
            T.atomic_add(y, x, annotations={"memory_order": order})

    source = tilewright.compile(main).get_kernel_source("sm_90a")
    assert ptx in source and "relaxed" not in source
