"""Threads, the kinds of storage, fragments' layouts, views and bounds."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import count, floats, ints, same, small, zeros
from tests.support.modes import ON_GPU, SIMULATED, every_mode, modes
from tilewright import jit
from tilewright.layout import make_swizzled_layout


@every_mode
def test_indices_of_blocks_and_threads(mode):
    @jit
    def kernel(y: ints(2, 3, 2, 2, 4, 8)):
        with T.Kernel(2, 3, 2, threads=(8, 4, 2)) as (bx, by, bz):
            tx, ty, tz = T.get_thread_bindings()
            block = (T.get_block_binding(2) * T.get_block_extent(1) + by) * 2 + bx
            for lane in T.thread_binding(8, "threadIdx.x"):
                y[bz, by, bx, tz, ty, lane] = block * 64 + T.get_warp_idx() * 32 + T.get_lane_idx() + tx - lane

    mode.run(kernel, y := zeros(2, 3, 2, 2, 4, 8, dtype="int32"))
    same(y, count(*y.shape))


@every_mode
def test_what_happens_once_and_what_on_every_thread(mode):
    @jit
    def kernel(x: ints(4, 64), counts: ints(5), rows: ints(4)):
        with T.Kernel(1, threads=96):
            T.atomic_add(counts[0], 1)
            for _ in T.Parallel(50):
                T.atomic_add(counts[1], 1)
            tile, sums, total = (
                T.alloc_fragment((4, 64), "int32"),
                T.alloc_fragment(4, "int32"),
                T.alloc_fragment(1, "int32"),
            )
            T.copy(x, tile)
            T.reduce_sum(tile, sums)
            for i in T.Parallel(4):
                rows[i] += sums[i]
                T.atomic_add(counts[2], sums[i])
            T.reduce_sum(sums, total)
            if total[0] > 0:
                counts[3] += total[0]
            T.atomic_add(counts[4], total[0])

    mode.run(kernel, x := count(4, 64), counts := zeros(5, dtype="int32"), rows := count(4))
    same(counts, [96, 50, x.sum(), x.sum(), 96 * x.sum()])
    same(rows, x.sum(1) + count(4))


@every_mode
def test_barriers_are_implicit_in_hand_indexed_code(mode):
    @jit
    def kernel(x: ints(128), y: ints(128)):
        with T.Kernel(1, threads=128):
            t, tile = T.get_thread_binding(), T.alloc_shared(128, "int32")
            tile[t] = x[t]
            for level in T.serial(7):
                if t < 64 >> level:
                    tile[t] += tile[t + (64 >> level)]
            y[t] = tile[0] - x[t]

    mode.run(kernel, x := count(128), y := count(128))
    same(y, x.sum() - x)


@every_mode
def test_parallel_loops_of_any_extent(mode):
    @jit
    def kernel(y: ints(7, 45), shares: ints(1), n: T.int32):
        with T.Kernel(1, threads=40):
            mine = T.alloc_var("int32")
            for i in T.Parallel(7):
                for j in T.Parallel(n):
                    mine += 1
                    for k, m in T.grid(2, 3):
                        y[i, j] += k * m + i
            T.atomic_add(shares[0], mine)

    mode.run(kernel, y := zeros(7, 45, dtype="int32"), shares := zeros(1, dtype="int32"), 43)
    same(y, (3 + 6 * count(7, 1)) * (count(45) < 43))
    assert shares[0] == 7 * 43


@every_mode
def test_fragments_at_permuted_merged_and_divided_indices(mode):
    @jit
    def kernel(x: floats(16, 64), y: floats(64, 16), sums: floats(16)):
        with T.Kernel(1):
            a, scaled = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            peaks, flipped = T.alloc_fragment((16, 2), "float32"), T.alloc_fragment((64, 16), "float32")
            row = T.alloc_fragment(16, "float32")
            T.copy(x, a)
            T.reduce_absmax(T.reshape(a, (16, 2, 32)), peaks)
            for i, j in T.Parallel(8, 64):
                for r in T.serial(2):
                    scaled[i * 2 + r, j] = a[i * 2 + r, j] * peaks[i * 2 + r, j // 32]
            for i, j in T.Parallel(64, 16):
                flipped[i, j] = scaled[j, i]
            T.copy(flipped, y)
            T.clear(row)
            for i, j in T.Parallel(16, 64):
                row[i] += a[i, j]
            T.copy(row, sums)

    mode.run(kernel, x := small(16, 64) * count(16, 64, dtype="float32"), y := zeros(64, 16), sums := zeros(16))
    same(y, (x * abs(x).reshape(16, 2, 32).max(2).repeat(32, 1)).T)
    same(sums, x.sum(1))


@every_mode
def test_a_fragment_at_several_and_at_data_dependent_indices(mode):
    @jit
    def kernel(x: ints(24, 24), y: ints(24, 24), walked: ints(1)):
        with T.Kernel(1):
            a = T.alloc_fragment((24, 24), "int32")
            T.copy(x, a)
            for i, j in T.Parallel(24, 24):
                y[i, j] = a[i, j] + a[j, i] * a[3, 5] + a[a[i, j] % 24, 0]
            total = T.alloc_var("int32")
            for k in T.serial(24):
                total += a[k, k]
            walked[0] = total

    mode.run(kernel, x := count(24, 24) * 7, y := count(24, 24), walked := count(1))
    same(y, x + x.T * x[3, 5] + x[x % 24, 0])
    assert walked[0] == x.trace()


@every_mode
def test_a_serial_loop_walks_a_fragment_in_registers(mode):
    @jit
    def kernel(x: floats(4, 1024), y: floats(1024)):
        with T.Kernel(1):
            a, total = T.alloc_fragment((4, 1024), "float32"), T.alloc_fragment(1024, "float32")
            T.copy(x, a)
            T.clear(total)
            for i in T.serial(4):
                for j in T.Parallel(1024):
                    total[j] += a[i, j] * i
            T.copy(total, y)

    mode.run(kernel, x := small(4, 1024), y := zeros(1024))
    same(y, np.arange(4) @ x)
    assert "__shared__" not in kernel.get_kernel_source()


@every_mode
def test_a_fragment_grows_to_hold_the_loop_that_fills_it(mode, warned):
    @jit
    def kernel(x: floats(64), y: floats(64, 16)):
        with T.Kernel(1):
            row = T.alloc_fragment(2, "float32")
            for i in T.Parallel(64):
                row[i] = x[i]  # here
            for i, j in T.Parallel(64, 16):
                y[i, j] = row[i] + j

    with warned(r"past the end of `row` \(2 float32\).*allocate it as 64"):
        mode.run(kernel, x := small(64), y := zeros(64, 16))
    same(y, x[:, None] + count(16))


@every_mode
def test_ranges_of_threads_work_side_by_side(mode):
    @jit
    def kernel(x: floats(8, 96), y: floats(3, 8)):
        with T.Kernel(1, threads=256):
            t = T.get_thread_binding()
            tile, row = T.alloc_fragment((8, 96), "float32"), T.alloc_fragment(8, "float32")
            if t < 128:
                T.copy(x, tile)
                T.reduce_max(tile, row)
                T.copy(row, y[0, :])
            elif t < 192:
                T.copy(x, tile)
                T.reduce_sum(tile, row)
                T.copy(row, y[1, :])
            else:
                for i in T.Parallel(8):
                    T.atomic_add(y[2, i], i)

    mode.run(kernel, x := small(8, 96), y := zeros(3, 8))
    same(y, [x.max(1), x.sum(1), count(8)])


@every_mode
def test_bounds_are_judged_in_each_dimension(mode):
    @jit
    def kernel(x: ints(4, 5), rows: ints(6), read: ints(3, 6), written: ints(4, 5)):
        with T.Kernel(1):
            for i in T.Parallel(6):
                read[0, i] = x[1, i]
                read[1, i] = x[rows[i], 2]
                read[2, i] = x[-1, i - 1]
                written[0, i] = 7
                T.atomic_add(written[rows[i], 4], 1)

    rows, written = np.array([-1, 1, 3, 4, 2**30, 3], "int32"), zeros(4, 5, dtype="int32")
    mode.run(kernel, count(4, 5) + 1, rows, read := count(3, 6), written)
    same(read, [[6, 7, 8, 9, 10, 0], [0, 8, 18, 0, 0, 18], [0, 16, 17, 18, 19, 20]])
    same(written, [[7] * 5, [0, 0, 0, 0, 1], [0] * 5, [0, 0, 0, 0, 2]])


@every_mode
def test_a_safe_value_takes_the_place_of_zero(mode):
    @jit
    def kernel(x: floats(5), y: floats(2, 8)):
        with T.Kernel(1):
            T.annotate_safe_value({x: -9})
            tile = T.alloc_shared(8, "float32")
            T.copy(x[0], tile)
            for i in T.Parallel(8):
                y[0, i], y[1, i] = tile[i], x[i + 1]

    mode.run(kernel, count(5, dtype="float32"), y := zeros(2, 8))
    same(y, [[0, 1, 2, 3, 4, -9, -9, -9], [1, 2, 3, 4, -9, -9, -9, -9]])


@every_mode
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
def test_views_share_their_bits(mode, allocate):
    @jit
    def kernel(x: T.Tensor((6, 8), "uint16"), y: T.Tensor((24,), "uint32")):
        with T.Kernel(1, threads=32):
            tile = allocate((3, 16), "uint16")
            T.copy(T.reshape(x, (3, -1)), tile)
            T.copy(T.view(tile, (2, 12), "uint32"), T.Tensor((2, 12), "uint32", y.data))

    mode.run(kernel, x := count(6, 8, dtype="uint16"), y := zeros(24, dtype="uint32"))
    same(y, x.view("uint32").ravel())


@every_mode
def test_strided_tensors_and_pointers(mode):
    @jit
    def kernel(x, y: T.ptr):
        m, pitch = T.dynamic("m, pitch")
        x: T.StridedTensor[[m, 6], [pitch, 1], T.float32]
        out = T.make_tensor(y, (6, m), "float32")
        with T.Kernel(m) as row:
            for flat in T.parallel(6, 12):
                _, column = T.index_to_coordinates(flat, (2, 6))
                out[column, row] = x[row, column] + x.strides[0]

    mode.run(kernel, x := small(5, 9)[:, 2:8], y := zeros(6, 5))
    same(y, x.T + 9)


@every_mode
def test_a_layout_on_a_tensor_moves_its_elements(mode):
    def tiled(tensor):
        return T.Layout(tensor.shape, lambda i, j: [j // 4, i, j % 4])

    @jit
    def kernel(x: floats(6, 8), stored: floats(6, 8), y: floats(6, 8)):
        with T.Kernel(1):
            T.annotate_layout({stored: tiled(stored)})
            T.atomic_add(stored, x)
        with T.Kernel(1):
            T.annotate_layout({stored: tiled(stored)})
            T.copy(stored, y)

    mode.run(kernel, x := count(6, 8, dtype="float32"), stored := zeros(6, 8), y := zeros(6, 8))
    same(stored.reshape(2, 6, 4), x.reshape(6, 2, 4).transpose(1, 0, 2))
    same(y, x)


@every_mode
def test_layouts_on_chip_keep_the_meaning(mode):
    @jit
    def kernel(x: floats(32, 8), y: floats(32, 8)):
        with T.Kernel(1, threads=64):
            tile, held = T.alloc_shared((32, 8), "float32"), T.alloc_fragment((32, 8), "float32")
            scale = T.alloc_local(1, "float32")
            by_rows = T.Fragment((32, 8), lambda i, j, copy: (i + 32 * copy, j), replicate=2)
            one = T.Fragment((1,), forward_thread_fn=lambda i: i)
            T.annotate_layout({tile: make_swizzled_layout(tile), held: by_rows, scale: one})
            scale[0] = 2
            T.copy(x, tile)
            T.copy(tile, held)
            for i, j in T.Parallel(
                32, 8, loop_layout=T.Fragment((32, 8), forward_thread_fn=lambda i, j: j * 8 + i % 8)
            ):
                y[i, j] += held[i, j] * scale[0]

    mode.run(kernel, x := small(32, 8), y := zeros(32, 8))
    same(y, 2 * x)


@pytest.mark.parametrize("how", ["fragment", "loop"])
@modes(*SIMULATED, *ON_GPU)
def test_a_fragment_layout_says_which_thread_runs_what(mode, how):
    @jit
    def kernel(y: ints(16, 8)):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_fragment((16, 8), "int32")
            layout = T.Fragment(
                (16, 8), forward_thread_fn=lambda i, j: j * 4 + i // 4, forward_index_fn=lambda i, j: i % 4
            )
            if how == "fragment":
                T.annotate_layout({held: layout})
            for i, j in T.Parallel(16, 8, loop_layout=layout if how == "loop" else None):
                held[i, j] = t
            T.copy(held, y)

    mode.run(kernel, y := count(16, 8))
    same(y, count(8) * 4 + count(16, 1) // 4)


@every_mode
@pytest.mark.parametrize("rows", [64, 50])
def test_a_fragment_that_holds_each_threads_own_values_is_a_local_array(mode, rows):
    @jit
    def kernel(x: floats(rows, 8), y: floats(rows)):
        with T.Kernel(1, threads=64):
            total, doubled = T.alloc_fragment((2,), "float32"), T.alloc_fragment((1,), "float32")
            T.clear(total)
            if (tx := T.get_thread_binding()) < rows:
                for k in T.serial(8):
                    total[k % 2] += x[tx, k]
                doubled[0] = total[0] * 2
                y[tx] = doubled[0] + total[1]

    mode.run(kernel, x := small(rows, 8), y := zeros(rows))
    same(y, 2 * x[:, ::2].sum(1) + x[:, 1::2].sum(1))


@every_mode
def test_a_fragment_set_in_a_branch_is_seen_by_all_only_if_one_thread_is_named(mode):
    @jit
    def kernel(x: ints(64), y: ints(64)):
        with T.Kernel(1, threads=64):
            found, tx = T.alloc_fragment((1,), "int32"), T.get_thread_binding()
            own = T.alloc_fragment((1,), "int32")
            own[0] = 0
            if tx == 40:
                found[0] = x[tx]
            if x[tx] % 3 == 1:
                own[0] = 100
            y[tx] = found[0] + own[0]

    mode.run(kernel, count(64), y := zeros(64, dtype="int32"))
    same(y, 40 + 100 * (count(64) % 3 == 1))


@every_mode
def test_a_layout_says_which_thread_runs_an_iteration(mode):
    @jit
    def kernel(x: ints(8, 32), owners: ints(128), sums: ints(64)):
        with T.Kernel(1, threads=64):
            tx, tile, total = T.get_thread_binding(), T.alloc_fragment((8, 32), "int32"), T.alloc_var("int32")
            for i in T.Parallel(128, loop_layout=T.Fragment((128,), forward_fn=lambda i: (i // 2, i % 2))):
                owners[i] = tx
            T.annotate_layout({tile: T.Fragment((8, 32), forward_fn=lambda i, j: (j // 4 * 8 + i, j % 4))})
            T.copy(x, tile)
            for i, j in T.Parallel(8, 32):
                total += tile[i, j]
            sums[tx] = total

    mode.run(kernel, x := count(8, 32), owners := zeros(128, dtype="int32"), sums := zeros(64, dtype="int32"))
    same(owners, count(128) // 2)
    same(sums, x.reshape(8, 8, 4).sum(2).T.ravel())


@every_mode
def test_an_allocation_without_dimensions_and_a_variable_that_starts_infinite(mode):
    @jit
    def kernel(y: floats(1)):
        with T.Kernel(1):
            cell = T.alloc_shared((), "float32")
            cell[()] = T.alloc_var("float32", "-inf", "local.var")
            y[0] = cell[()]

    mode.run(kernel, y := zeros(1))
    same(y, -np.inf)


@every_mode
def test_a_parallel_loop_over_a_local_array_sets_all_of_each_threads(mode):
    @jit
    def kernel(x: floats(64, 8), y: floats(64, 8), total: floats(1)):
        with T.Kernel(1, threads=64):
            tx, own, parts = T.get_thread_binding(), T.alloc_local((2, 4), "float32"), T.alloc_local((2,), "float32")
            for i, j in T.Parallel(2, 4):
                own[i, j] = x[tx, i * 4 + j]
            for i in T.Parallel(2):
                parts[i] = 0
                for j in T.serial(4):
                    own[i, j] *= 2
            T.copy(T.reshape(own, (8,)), y[tx, :])
            for i in T.Parallel(64):  # these iterations share elements, so they are divided as usual
                parts[i % 2] += x[i, 0]
            T.atomic_add(total[0], parts[0] + parts[1])

    mode.run(kernel, x := small(64, 8), y := zeros(64, 8), total := zeros(1))
    same(y, 2 * x)
    same(total, x[:, 0].sum())


@every_mode
def test_a_threads_own_copy_may_overlap_itself(mode):
    @jit
    def kernel(y: ints(2, 32, 8)):
        with T.Kernel(1, threads=32):
            own, tx = T.alloc_local(8, "int32"), T.get_thread_binding()
            for i in T.serial(8):
                own[i] = i
            T.copy(own[0:7], own[1:8])
            T.copy(own, y[0, tx, :])
        for row in T.Parallel(32):
            T.copy(y[1, row, 0:7], y[1, row, 1:8])

    mode.run(kernel, y := np.tile(np.arange(8, dtype="i4"), (2, 32, 1)))
    assert (y == [0, 0, 1, 2, 3, 4, 5, 6]).all()


@every_mode
def test_each_parallel_iteration_starts_its_own_variable_at_zero(mode):
    @jit
    def kernel(y: ints(256)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                total = T.alloc_var("int32")
                for k in T.serial(3):
                    total += i + k
                y[i] = total

    mode.run(kernel, y := np.zeros(256, "i4"))
    same(y, 3 * np.arange(256) + 3)


@every_mode
def test_an_outputs_size_may_be_named_again(mode):
    @T.prim_func
    def doubled(x: ints(2, T.dynamic("n")), y: ints(2, T.dynamic("n"))):
        with T.Kernel(T.ceildiv(y.shape[1], 128)) as block:
            for i, j in T.Parallel(2, 128):
                y[i, block * 128 + j] = 2 * x[i, block * 128 + j]

    kernel = tilewright.compile(doubled, out_idx=[1])
    for n in 160, 7:
        same(mode.run(kernel, x := np.arange(2 * n, dtype="i4").reshape(2, n)), 2 * x)
