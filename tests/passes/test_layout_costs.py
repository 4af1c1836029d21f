"""The compiler's own layouts and swizzles waste neither sectors nor passes over the banks."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tests.support.remarks import lowered, missed
from tilewright import cuda
from tilewright.analysis.costs import bank_passes, sectors
from tilewright.ir.statements import If
from tilewright.ir.traverse import find, kernels
from tilewright.layout import SharedLayout
from tilewright.nvidia.moves import VectorMove
from tilewright.report.accesses import accesses


def memory_accesses(kernel):
    (lowered,) = kernels(kernel._builder.lowered(cuda.parse_architecture("sm_90a"), kernel._best))
    return accesses(lowered)


def transpose(rows, columns, source, target, tile, way):
    @T.prim_func
    def transposed(X: T.Tensor((rows, columns), source), Y: T.Tensor((columns, rows), target)):
        with T.Kernel(T.ceildiv(columns, tile), T.ceildiv(rows, tile), threads=256) as (bx, by):
            if way == "directly":
                for j, i in T.Parallel(tile, tile):
                    Y[bx * tile + j, by * tile + i] = X[by * tile + i, bx * tile + j]
            elif way == "into a tile":
                y = T.alloc_shared((tile, tile), target)
                for i, j in T.Parallel(tile, tile):
                    y[j, i] = X[by * tile + i, bx * tile + j]
                T.copy(y, Y[bx * tile, by * tile])
            else:
                x = (T.alloc_shared if way == "from a tile" else T.alloc_fragment)((tile, tile), source)
                T.copy(X[by * tile, bx * tile], x)
                for j, i in T.Parallel(tile, tile):
                    Y[bx * tile + j, by * tile + i] = x[i, j]

    return tilewright.compile(transposed)


WAYS = ["directly", "into a tile", "from a tile", "from a fragment"]


@every_mode
@pytest.mark.parametrize(
    ("way", "rows", "tile"), [*((way, 144, 128) for way in WAYS), (WAYS[1], 144, 256), (WAYS[2], 141, 32)]
)
def test_a_transposing_cast_with_ragged_edges(mode, numbers, way, rows, tile):
    x, y = numbers("bfloat16", rows, 136), numbers("float8_e4m3fn", 136, rows)
    mode.run(transpose(rows, 136, "bfloat16", "float8_e4m3fn", tile, way), x, y)
    np.testing.assert_array_equal(y.astype("f4"), x.astype("f4").T)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("source", "target", "tile"),
    [
        ("bfloat16", "float8_e4m3fn", 128),
        ("float32", "float32", 32),
        ("float16", "float16", 64),
        ("int8", "int8", 128),
        ("float16", "float16", 256),
    ],
)
def test_transposes_waste_nothing(source, target, tile, way):
    assert not [access for access in memory_accesses(transpose(1024, 2048, source, target, tile, way)) if access.flaw]


@pytest.mark.parametrize(
    ("source", "target"), [("float32", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float16", "float32")]
)
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_converting_copies_are_wide_and_coalesced(source, target, allocate):
    @T.prim_func
    def convert(X: T.Tensor((64, 256), source), Y: T.Tensor((64, 256), target)):
        with T.Kernel(1, threads=128):
            x = allocate((64, 256), source)
            T.copy(X, x)
            T.copy(x, Y)

    for access in memory_accesses(tilewright.compile(convert)):
        assert not access.flaw
        assert access.how.endswith(("8-byte vectors", "16-byte vectors"))


def test_passes_and_sectors_are_counted_as_the_hardware_does():
    lanes = np.arange(32)[None, :]
    assert [bank_passes(lanes * step, 4).max() for step in (0, 2, 4, 8, 128, 132)] == [1, 1, 1, 2, 32, 1]
    assert bank_passes(lanes * 32, 16).tolist() == [2, 2, 2, 2]
    assert [int(count[0]) for count in sectors(lanes * 32, 16)] == [32, 16]


@pytest.mark.parametrize("row_bytes", [32, 192, 256])
def test_each_swizzle_for_threads_moves_whole_chunks_within_the_tile(row_bytes):
    offsets, swizzles = np.arange(64 * row_bytes), SharedLayout.for_threads(row_bytes, 64 * row_bytes)
    assert swizzles
    for places in (swizzle.offset(offsets, 1) for swizzle in swizzles):
        np.testing.assert_array_equal(np.sort(places), offsets)
        np.testing.assert_array_equal(places % 16, offsets % 16)


@every_mode
def test_two_stores_to_one_tile_are_both_wide(mode, numbers):
    @T.prim_func
    def rotate(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            y = T.alloc_shared((64, 64), "float16")
            for i, j in T.Parallel(64, 32):
                y[i, j] = X[i, j] - X[i, j + 32]
                y[i, j + 32] = X[i, j] + X[i, j + 32]
            T.copy(y, Y)

    kernel, x, y = tilewright.compile(rotate), numbers("float16", 64, 64), np.zeros((64, 64), "f2")
    mode.run(kernel, x, y)
    np.testing.assert_array_equal(y, np.hstack([x[:, :32] - x[:, 32:], x[:, :32] + x[:, 32:]]))
    assert all(access.how.endswith("vectors") for access in memory_accesses(kernel))


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_an_accumulator_leaves_in_whole_sectors(mode, numbers, dtype):
    @T.prim_func
    def scattered(A: T.Tensor((64, 16), "float16"), rows: T.Tensor((64,), "int32"), C: T.Tensor((64, 64), dtype)):
        with T.Kernel(1, threads=128):
            a, acc = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                if i < 50 and j < 61:
                    C[rows[i], j] = acc[i, j]

    kernel, a, c = tilewright.compile(scattered), numbers("float16", 64, 16), numbers(dtype, 64, 64)
    rows, wanted = np.arange(64, dtype="i4") * 7 % 64, c.copy()
    wanted[rows[:50], :61] = (a.astype("f4") @ a.T)[:50, :61]
    mode.run(kernel, a, rows, c)
    np.testing.assert_array_equal(c.astype("f4"), wanted.astype("f4"))
    assert ("C", "8-byte vectors", None) in [(a.name, a.how, a.flaw) for a in memory_accesses(kernel)]


@every_mode
@pytest.mark.parametrize("carried", [False, True])
def test_rows_that_a_serial_loop_fills_are_shared_among_warps_unless_one_needs_the_last(mode, numbers, carried):
    @T.prim_func
    def sums(X: T.Tensor((8, 256), "float32"), S: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=128):
            x, totals = T.alloc_fragment((8, 256), "float32"), T.alloc_fragment((8,), "float32")
            for i in T.serial(8):
                for j in T.Parallel(256):
                    x[i, j] = X[i, j] + (T.if_then_else(i > 0, x[T.max(i - 1, 0), j], 0) if carried else 0)
            T.reduce_sum(x, totals, dim=1)
            T.copy(totals, S)

    kernel, x, s = tilewright.compile(sums), numbers("float32", 8, 256), np.zeros(8, "f4")
    mode.run(kernel, x, s)
    np.testing.assert_array_equal(s, x.sum(axis=1).cumsum() if carried else x.sum(axis=1))
    assert ("__syncthreads" in kernel.get_kernel_source(arch="sm_90a")) == carried


@pytest.mark.parametrize("rows", [1, 2])
def test_a_fragment_that_is_stored_narrower_later_wastes_nothing(rows):
    @T.prim_func
    def twice(
        X: T.Tensor((rows, 8192), "bfloat16"),
        Y: T.Tensor((rows, 8192), "bfloat16"),
        Z: T.Tensor((rows, 8192), "float8_e4m3fn"),
    ):
        with T.Kernel(1024, threads=256):
            x, peak = T.alloc_fragment((rows, 8192), "float32"), T.alloc_fragment((rows,), "float32")
            for i, j in T.Parallel(rows, 8192):
                x[i, j] = X[i, j]
                Y[i, j] = x[i, j]
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(rows, 8192):
                Z[i, j] = x[i, j] / peak[i]

    assert not [access for access in memory_accesses(tilewright.compile(twice)) if access.flaw]


@every_mode
def test_both_short_axes_of_small_matrices_reduce_within_a_warp(mode, numbers):
    @T.prim_func
    def centre(A: T.Tensor((32, 4, 4), "float32"), B: T.Tensor((32, 4, 4), "float32")):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((32, 4, 4), "float32"), T.alloc_fragment((32, 4), "float32")
            T.copy(A, x)
            T.reduce_sum(x, sums, dim=1)
            for n, i, j in T.Parallel(32, 4, 4):
                B[n, i, j] = x[n, i, j] - sums[n, j]

    a, b = numbers("float32", 32, 4, 4), np.zeros((32, 4, 4), "f4")
    mode.run(kernel := tilewright.compile(centre), a, b)
    np.testing.assert_array_equal(b, a - a.sum(1, keepdims=True))
    assert "__syncthreads" not in kernel.get_kernel_source("sm_90a")


@every_mode
def test_rows_that_are_written_out_one_by_one_stay_in_registers(mode, numbers):
    @T.prim_func
    def sums(A: T.Tensor((2, 3, 1024), "float16"), B: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=128):
            parts, total = T.alloc_fragment((2, 1024), "float32"), T.alloc_fragment((2,), "float32")
            T.clear(parts)
            for step in T.serial(3):
                for j in T.Parallel(1024):
                    parts[0, j] += A[0, step, j]
                    parts[1, j] += A[1, step, j]
            T.reduce_sum(parts, total, dim=1)
            T.copy(total, B)

    mode.run(kernel := tilewright.compile(sums), a := numbers("float16", 2, 3, 1024), b := np.zeros(2, "f4"))
    np.testing.assert_array_equal(b, a.astype("f4").sum((1, 2)))
    assert "fragment_in_registers" not in missed(kernel)
    assert "A" in {move.source.buffer.name for move in find(lowered(kernel).body, VectorMove)}


@every_mode
def test_a_row_that_is_worked_on_often_is_not_padded_to_whole_vectors(mode, numbers):
    @T.prim_func
    def peaks(A: T.Tensor((160,), "float32"), B: T.Tensor((6,), "float32")):
        with T.Kernel(1, threads=32):
            row, peak = T.alloc_fragment((160,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(A, row)
            for step in T.serial(6):
                T.reduce_max(row, peak, dim=0)
                B[step] = peak[0]
                for j in T.Parallel(160):
                    row[j] = T.if_then_else(row[j] == peak[0], -1, row[j])

    a = np.random.default_rng(0).permutation(160).astype("f4")
    mode.run(kernel := tilewright.compile(peaks), a, b := np.zeros(6, "f4"))
    np.testing.assert_array_equal(b, range(159, 153, -1))
    assert "float row[5];" in kernel.get_kernel_source("sm_90a")


@every_mode
@pytest.mark.parametrize("width", [128, 8], ids=["along one row", "over several"])
def test_a_tile_is_gathered_at_a_stride_with_no_branch(mode, numbers, width):
    @T.prim_func
    def patches(A: T.Tensor((16, 128 // width, 2 * width - 3), "float16"), B: T.Tensor((64, 128), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 128), "float16")
            for i, j in T.Parallel(64, 128):
                tile[i, j] = A[i % 16, j // width, j % width * 2 + i // 16 - 2]
            T.copy(tile, B)

    a, (i, j) = numbers("float16", 16, 128 // width, 2 * width - 3), np.ogrid[:64, :128]
    mode.run(kernel := tilewright.compile(patches), a, b := np.ones((64, 128), "f2"))
    np.testing.assert_array_equal(b, np.pad(a, ((0, 0), (0, 0), (2, 3)))[i % 16, j // width, j % width * 2 + i // 16])
    assert not find(lowered(kernel).body, If)
    stores = [move for move in find(lowered(kernel).body, VectorMove) if move.target.buffer.name == "tile"]
    assert {move.size_bytes for move in stores} == {4 if width == 128 else 16}
