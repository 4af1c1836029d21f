"""Loads stay wide, and are made once, through tables, under conditions and from rows that are not aligned."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode


@tilewright.jit
def through_tiles(rows, cols, dtype, pitch=None, shift=0):
    """Tiles that start `shift` columns early, and overhang the tensor at both ends."""
    height = T.dynamic("height") if rows is None else rows
    source = T.StridedTensor((height, cols), (pitch, 1), dtype) if pitch else T.Tensor((height, cols), dtype)

    @T.prim_func
    def tiles(A: source, B: T.Tensor((128, 192), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((128, 64), dtype)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(A[0, step * 64 - shift], tile)
                T.copy(tile, B[0, step * 64])

    return tiles


def counting(rows, cols, dtype):
    return (np.arange(rows * cols) % 127 + 1).reshape(rows, cols).astype(dtype)


@every_mode
@pytest.mark.parametrize(
    ("rows", "cols", "dtype", "options"),
    [
        (128, 133, "float16", {}),
        (99, 133, "float16", {}),
        (None, 131, "float16", {"shift": 3}),
        (99, 133, "int8", {}),
        (99, 130, "int8", {"shift": 5}),
        (99, 128, "float16", {"shift": 1}),
        (99, 133, "float16", {"pitch": 141}),
    ],
)
def test_rows_that_are_not_aligned(mode, rows, cols, dtype, options):
    kernel, height, shift = through_tiles(rows, cols, dtype, **options), rows or 77, options.get("shift", 0)
    pitch = options.get("pitch", cols)
    a = counting(height, pitch, dtype)[:, :cols]
    mode.run(kernel, a, b := np.ones((128, 192), dtype))
    np.testing.assert_array_equal(b, np.pad(a, ((0, 128 - height), (shift, 192 - cols - shift))))
    assert "*(const uint4*)&A[" in kernel.get_kernel_source(arch="sm_80")


@every_mode
def test_a_tensor_that_starts_anywhere_or_has_no_rows(mode):
    kernel = through_tiles(None, 131, "float16")
    for a in (counting(1, 5 * 131 + 1, "f2")[0, 1:].reshape(5, 131), counting(0, 131, "f2")):
        mode.run(kernel, a, b := np.ones((128, 192), "f2"))
        np.testing.assert_array_equal(b, np.pad(a, ((0, 128 - len(a)), (0, 61))))


@every_mode
@pytest.mark.parametrize(("cols", "pitch"), [(61, 3), (61, 133)], ids=["overlapping", "with gaps"])
def test_a_strided_view_ends_where_its_tensor_does(mode, cols, pitch):
    size = 63 * pitch + cols

    @T.prim_func
    def windows(A: T.Tensor((size,), "float16"), B: T.Tensor((64, 64), "float16")):
        view = T.Tensor((64, cols), "float16", data=A.data, strides=(pitch, 1))
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(view[0, 0], tile)
            T.copy(tile, B)

    mode.run(tilewright.compile(windows), a := counting(1, size, "f2")[0], b := np.ones((64, 64), "f2"))
    np.testing.assert_array_equal(b, [np.pad(a[row * pitch :][:cols], (0, 64 - cols)) for row in range(64)])


@every_mode
def test_a_tensor_that_the_kernel_writes_is_read_exactly(mode):
    @T.prim_func
    def doubled(A: T.Tensor((128, 133), "float16")):
        with T.Kernel(2, 3, threads=128) as (row, col):
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(A[row * 64, col * 64], tile)
            for i, j in T.Parallel(64, 64):
                A[row * 64 + i, col * 64 + j] = tile[i, j] * 2

    mode.run(tilewright.compile(doubled), a := counting(128, 133, "f2"))
    np.testing.assert_array_equal(a, counting(128, 133, "f2") * 2)


@every_mode
def test_a_shifted_vector_beside_aligned_ones(mode):
    @T.prim_func
    def shifted(A: T.Tensor((2048,), "float16"), W: T.Tensor((2043,), "float16"), B: T.Tensor((8, 2048), "float16")):
        with T.Kernel(8, threads=128) as by:
            for j in T.Parallel(2048):
                B[by, j] = A[j] + W[j - by]

    kernel, a, w = tilewright.compile(shifted), counting(1, 2048, "f2")[0], counting(1, 2043, "f2")[0, ::-1].copy()
    mode.run(kernel, a, w, b := np.zeros((8, 2048), "f2"))
    np.testing.assert_array_equal(b, [a + np.pad(w, (by, 5))[:2048] for by in range(8)])
    assert "*(const uint4*)&W[" in kernel.get_kernel_source(arch="sm_80")


@tilewright.jit
def scaled_rows(cols, dtype, result, rows_each):
    width = T.dynamic("width") if cols is None else cols

    @T.prim_func
    def rows(A: T.Tensor((9, width), dtype), W: T.Tensor((width,), dtype), B: T.Tensor((9, width), result)):
        with T.Kernel(T.ceildiv(9, rows_each), threads=128) as block:
            for i, j in T.Parallel(rows_each, width):
                B[block * rows_each + i, j] = A[block * rows_each + i, j] + W[j]

    return rows


@every_mode
@pytest.mark.parametrize(
    ("cols", "dtype", "result", "rows_each"),
    [(1027, "float16", "float16", 1), (1030, "float16", "float32", 2), (None, "float32", "float32", 1)],
)
def test_long_rows_are_stored_in_aligned_vectors(mode, cols, dtype, result, rows_each):
    kernel = scaled_rows(cols, dtype, result, rows_each)
    for width in [cols] if cols else [1, 3, 1029]:
        a, w = counting(9, width, dtype), counting(1, width, dtype)[0]
        mode.run(kernel, a, w, b := np.zeros((9, width), result))
        np.testing.assert_array_equal(b, a + w)
    source = kernel.get_kernel_source(arch="sm_80")
    assert "*(uint4*)&B[" in source and "*(const uint4*)&A[" in source


@tilewright.jit
def paged(in_shared):
    """The old rows come through a table, the new ones follow them, and zeros fill the tile."""

    @T.prim_func
    def paged(
        Pages: T.Tensor((96, 64), "float16"),
        New: T.Tensor((20, 64), "float16"),
        Table: T.Tensor((4,), "int32"),
        Out: T.Tensor((64, 64), "float16"),
        old: T.int32,
    ):
        with T.Kernel(1, threads=128):
            tile, table = T.alloc_shared((64, 64), "float16"), T.alloc_shared((4,), "int32") if in_shared else Table
            if in_shared:
                T.copy(Table, table)
            for i, j in T.Parallel(64, 64):
                if i < old and i % 2 == 0:
                    tile[i, j] = Pages[table[i // 16] * 16 + i % 16, j]
                elif i < old:
                    tile[i, j] = -Pages[table[i // 16] * 16 + i % 16, j]
                else:
                    tile[i, j] = New[i - old, j]
            T.copy(tile, Out)

    return paged


@every_mode
@pytest.mark.parametrize("in_shared", [False, True])
def test_rows_from_several_places(mode, in_shared):
    pages, new, table = counting(96, 64, "f2"), counting(20, 64, "f2") + 200, np.array([5, -1, 2, 9], "i4")
    mode.run(paged(in_shared), pages, new, table, out := np.ones((64, 64), "f2"), 37)
    old = np.concatenate([pages[80:], np.zeros((16, 64)), pages[32:37]]) * (-1) ** np.arange(37)[:, None]
    np.testing.assert_array_equal(out, np.concatenate([old, new, np.zeros((7, 64))]))


def test_a_table_is_read_once_for_each_vector():
    source = paged(False).get_kernel_source(arch="sm_80")
    assert source.count("Table[") == 1
    assert source.count("Pages[") == source.count("*(const uint4*)&Pages[") > 0


@every_mode
def test_a_table_that_the_kernel_writes_is_read_each_time(mode):
    @T.prim_func
    def chase(Next: T.Tensor((1,), "int32"), A: T.Tensor((8,), "int32"), B: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.unroll(4):
                B[i] = A[Next[0]]
                Next[0] = B[i]

    a, b = np.array([3, 0, 7, 2, 0, 0, 0, 5], "i4"), np.zeros(4, "i4")
    mode.run(tilewright.compile(chase), np.zeros(1, "i4"), a, b)
    assert b.tolist() == [3, 2, 7, 5]


def test_a_launch_of_one_thread_keeps_its_short_loops():
    def counting_up(blocks):
        @T.prim_func
        def count(A: T.Tensor((4,), "int32"), B: T.Tensor((blocks, 4), "int32")):
            with T.Kernel(blocks, threads=1) as block:
                for i in T.serial(4):
                    B[block, i] = A[i] + 1

        return tilewright.compile(count).get_kernel_source("sm_80")

    assert "uint4" in counting_up(2) and "uint4" not in counting_up(1)


@every_mode
@pytest.mark.parametrize("in_place", [False, True])
def test_a_walk_between_tiles_loads_ahead_only_what_it_leaves_alone(mode, numbers, in_place):
    @T.prim_func
    def sums(A: T.Tensor((16, 72), "float32"), B: T.Tensor((16, 72), "float32")):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((16, 72), "float32"), T.alloc_fragment((16,), "float32")
            b = a if in_place else T.alloc_shared((16, 72), "float32")
            T.copy(A, a)
            T.copy(A, b)
            T.clear(total)
            for i in T.Parallel(16):
                for j in T.serial(64):
                    total[i] = T.max(total[i], a[i, j]) + 1
                    b[i, j + 8] = total[i]
            T.copy(b, B)

    a, b = numbers("float32", 16, 72), np.zeros((16, 72), "f4")
    want, total = a.copy(), 0
    for j in range(64):
        total = want[:, j + 8] = np.maximum(total, (want if in_place else a)[:, j]) + 1
    mode.run(kernel := tilewright.compile(sums), a, b)
    np.testing.assert_array_equal(b, want)
    assert in_place or "a_lanes_7" in kernel.get_kernel_source("sm_80")
