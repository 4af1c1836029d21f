"""Products with a 2:4 sparse left operand, and products with scales along K."""

import ml_dtypes
import numpy as np
import pytest

import tilewright.language as T
from tests.language.arrays import floats, halves, same, small, zeros
from tests.support.modes import every_mode, on_hopper
from tilewright import jit, sparse
from tilewright.diagnostics import ProgramError, TilewrightError


def typed(values, dtype):
    return np.ascontiguousarray(values.astype(getattr(ml_dtypes, dtype, dtype)))


def pruned(rows, columns, dtype):
    """Each group keeps places of its own, some of which hold zeros too."""
    kept, group = sparse.GROUP_CONFIG[T.dtype(dtype)]
    order = np.random.default_rng(rows).random((rows, columns // group, group)).argsort(axis=-1)
    return small(rows, columns) * (order < kept).reshape(rows, columns)


def test_compression_keeps_the_nonzero_elements_and_says_where_they_were():
    dense = np.array([[0, 1, 0, 2, 3, 4, 0, 0, 0, 0, 5, -0.0, 0, 0, 6, 7]], "f2")
    kept, metadata = sparse.compress(dense)
    same(kept, [[1, 2, 3, 4, 0, 5, 6, 7]])
    assert (metadata.dtype, metadata.view("u2").tolist()) == (np.int16, [[0b11_10_10_00_01_00_11_01]])
    kept, metadata = sparse.compress(np.array([[0, 1, 2, 0]], "f4"), "uint8")
    assert (kept.tolist(), metadata.tolist()) == ([[1, 2]], [[0b0100_1110]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "float8_e5m2"])
def test_a_tensor_is_compressed_as_an_array_is(dtype):
    torch = pytest.importorskip("torch")
    dense = pruned(8, 64, dtype)
    ours = sparse.compress(torch.from_numpy(dense).to(getattr(torch, dtype)))
    for tensor, array in zip(ours, sparse.compress(typed(dense, dtype))):
        same(tensor.double().numpy(), array.astype("f8"))


def test_a_matrix_that_is_not_sparse_is_refused():
    dense = np.zeros((4, 16), "f2")
    dense[2, 9:12] = 1
    with pytest.raises(TilewrightError, match=r"more than 2 of the 4 elements from \[2, 8\] are nonzero"):
        sparse.compress(dense)


def sparse_product(dtype, codes, tile, flip_a=False, flip_b=False, threads=128, in_fragments=False):
    """Two tiles of rows, of which the second is ragged, by four steps along K."""
    (m, n, k), factor = tile, sparse.get_e_factor(dtype, codes)
    sums, rows = "int32" if "int" in dtype else "float32", 2 * m - 16

    def shape(rows, columns, flipped):
        return (columns, rows) if flipped else (rows, columns)

    @jit
    def kernel(
        a: T.Tensor(shape(rows, 4 * k // 2, flip_a), dtype),
        e: T.Tensor(shape(rows, 4 * k // factor, flip_a), codes),
        b: T.Tensor(shape(4 * k, n, flip_b), dtype),
        c: T.Tensor((rows, n), sums),
    ):
        with T.Kernel(2, threads=threads) as block:
            allocate = T.alloc_fragment if in_fragments else T.alloc_shared
            left, places = allocate(shape(m, k // 2, flip_a), dtype), allocate(shape(m, k // factor, flip_a), codes)
            right, total = T.alloc_shared(shape(k, n, flip_b), dtype), T.alloc_fragment((m, n), sums)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(a[shape(block * m, step * k // 2, flip_a)], left)
                T.copy(e[shape(block * m, step * k // factor, flip_a)], places)
                T.copy(b[shape(step * k, 0, flip_b)], right)
                T.gemm_sp(left, places, right, total, flip_a, flip_a, flip_b, clear_accum=step == 0)
            T.copy(total, c[block * m, 0])

    dense, b = pruned(rows, 4 * k, dtype), small(4 * k, n)
    a, e = (np.ascontiguousarray(x.T if flip_a else x) for x in sparse.compress(typed(dense, dtype), codes))
    return kernel, (a, e, typed(b.T if flip_b else b, dtype), np.full((rows, n), -1, sums)), (dense @ b).astype(sums)


CASES = {
    "halves": ("float16", "int16", (128, 64, 128)),
    "both transposed": ("bfloat16", "uint8", (64, 32, 64), True, True),
    "warpgroups side by side": ("float16", "int32", (64, 128, 32), False, False, 256),
    "from fragments": ("float16", "int16", (64, 32, 64), False, True, 128, True),
    "integers": ("int8", "int32", (64, 32, 128), False, True),
    "integers by rows": ("int8", "int16", (32, 24, 64), True, False, 64),
    "8-bit floats": ("float8_e4m3fn", "int32", (64, 16, 64), False, True),
    "tf32": ("float32", "int16", (64, 16, 32), False, True),
    "too shallow": ("float16", "int8", (32, 16, 24)),
    "too shallow in tf32": ("float32", "int8", (32, 16, 12), True),
}


@every_mode
@pytest.mark.parametrize("case", CASES)
def test_a_sparse_product_is_the_dense_one(mode, case):
    kernel, arguments, want = sparse_product(*CASES[case])
    mode.run(kernel, *arguments)
    same(arguments[-1], want)


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sp.sync"), ("sm_90a", "wgmma.mma_async.sp")])
def test_it_runs_on_the_sparse_tensor_cores(arch, instruction):
    kernel, _, _ = sparse_product(*CASES["halves"])
    assert instruction in kernel.compile().get_kernel_source(arch=arch)


def test_tma_loads_metadata_whose_rows_are_short():
    kernel, _, _ = sparse_product(*CASES["warpgroups side by side"])
    assert "e_map" in kernel.compile().get_kernel_source(arch="sm_90a")


@every_mode
def test_sparse_products_run_in_the_background(mode):
    @jit
    def kernel(a: halves(64, 64), e: T.Tensor((64, 8), "int16"), b: halves(128, 32), c: floats(64, 32)):
        with T.Kernel(1):
            left, places = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 8), "int16")
            right, total = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((64, 32), "float32")
            for source, tile in ((a, left), (e, places), (b, right)):
                T.copy(source, tile)
            T.clear(total)
            for k in T.serial(4):
                part = left[:, k * 16 : k * 16 + 16], places[:, k * 2 : k * 2 + 2], right[k * 32 : k * 32 + 32, :]
                T.wgmma_gemm_sp(*part, total)
            T.wait_wgmma(0)
            T.copy(total, c)

    dense, b = pruned(64, 128, "float16"), small(128, 32)
    mode.run(kernel, *sparse.compress(dense.astype("f2")), b.astype("f2"), c := zeros(64, 32))
    same(c, dense @ b)


@on_hopper
@pytest.mark.parametrize("selector", [0, 1])
def test_one_sparse_instruction(mode, selector):
    @jit
    def kernel(a: halves(16, 16), e: T.Tensor((16, 2), "int16"), b: halves(32, 8), c: floats(16, 8)):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_local(8, "float16"), T.alloc_local(8, "float16")
            places, total = T.alloc_local(2, "int16"), T.alloc_local(4, "float32")
            row, quad = T.get_thread_binding() // 4, T.get_thread_binding() % 4
            for i in T.unroll(8):
                left[i] = a[row + i // 2 % 2 * 8, i // 4 * 8 + quad * 2 + i % 2]
                right[i] = b[i // 2 * 8 + quad * 2 + i % 2, row]
            for i in T.unroll(2):
                places[i] = e[row + 8 * i, quad % 2] if quad // 2 == selector else 0x4444
            T.clear(total)
            operands = left, 0, right, 0, total, 0, places, 0
            T.ptx_mma_sp("float32", "m16n8k32", "row", "col", "fp16", "fp16", "fp32", *operands, selector)
            for i in T.unroll(4):
                c[row + i // 2 * 8, quad * 2 + i % 2] = total[i]

    dense, b = pruned(16, 32, "float16"), small(32, 8)
    mode.run(kernel, *sparse.compress(dense.astype("f2")), b.astype("f2"), c := zeros(16, 8))
    same(c, dense @ b)


@pytest.mark.parametrize(
    ("kept", "columns", "codes", "message"),
    [
        (32, 4, "int16", "K is 64 on the left and 32 on the right"),
        (16, 4, "int16", "cannot describe 64 x 32 elements of float16"),
        (16, 2, "float16", "metadata in integers of 8 to 32 bits"),
    ],
)
def test_operands_that_do_not_fit_are_refused(kept, columns, codes, message):
    with pytest.raises(ProgramError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                left, places = T.alloc_shared((64, kept), "float16"), T.alloc_shared((64, columns), codes)
                T.gemm_sp(left, places, T.alloc_shared((32, 8), "float16"), T.alloc_fragment((64, 8), "float32"))


@every_mode
@pytest.mark.parametrize(("scales", "columns", "run"), [("uint32", 1, 16), ("float8_e8m0fnu", 2, 32)])
def test_four_bit_operands_have_scales_of_a_byte(mode, scales, columns, run):
    @jit
    def kernel(a: floats(64, 64), given: T.Tensor((64, columns), scales), c: floats(64, 64)):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float4_e2m1fn"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            runs = {"sf_a_granularity_k": run, "sf_b_granularity_k": run}
            T.gemm_blockscaled(tile, tile, total, given, given, transpose_B=True, clear_accum=True, k_start=0, **runs)
            T.copy(total, c)

    a, factors = small(64, 64), 2 ** small(64, 64 // run)
    held = typed(factors, "float8_e4m3fn").view("u4") if scales == "uint32" else typed(factors, scales)
    mode.run(kernel, a, held, c := zeros(64, 64))
    same(c, (scaled := a * factors.repeat(run, axis=1)) @ scaled.T)


@every_mode
@pytest.mark.parametrize(("scales", "runs"), [("float32", (128, 128)), ("uint32", (32, 64))])
def test_scales_apply_to_their_runs(mode, scales, runs):
    per_element = 4 if scales == "uint32" else 1
    columns = [256 // run // per_element for run in runs]

    @jit
    def kernel(
        a: T.Tensor((64, 256), "float8_e4m3fn"),
        b: T.Tensor((32, 256), "float8_e4m3fn"),
        a_scales: T.Tensor((64, columns[0]), scales),
        b_scales: T.Tensor((32, columns[1]), scales),
        c: floats(64, 32),
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 128), "float8_e4m3fn"), T.alloc_shared((32, 128), "float8_e4m3fn")
            held, total = T.alloc_shared((64, columns[0]), scales), T.alloc_fragment((64, 32), "float32")
            T.copy(a_scales, held)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 128], left)
                T.copy(b[0, k * 128], right)
                T.gemm_blockscaled(
                    left, right, total, held, b_scales, transpose_B=True, clear_accum=k == 0,
                    k_start=k * 128, sf_a_granularity_k=runs[0], sf_b_granularity_k=runs[1],
                )  # fmt: skip
            T.copy(total, c)

    a, b = small(64, 256), small(32, 256)
    powers = [small(rows, 256 // run, seed=1) for rows, run in zip((64, 32), runs)]
    given = [(x + 127).astype("u1").view("u4") if scales == "uint32" else 2**x for x in powers]
    mode.run(kernel, typed(a, "float8_e4m3fn"), typed(b, "float8_e4m3fn"), *given, c := np.full((64, 32), np.nan, "f4"))
    left, right = (x * (2**power).repeat(run, axis=1) for x, power, run in zip((a, b), powers, runs))
    same(c, left @ right.T)


@every_mode
@pytest.mark.parametrize(
    ("dtype", "codes", "flip", "columns", "in_fragments"),
    [
        ("float16", "int16", False, 32, False),
        ("bfloat16", "uint8", True, 24, False),
        ("int8", "int32", False, 16, False),
        ("float32", "int32", True, 8, False),
        ("float16", "int16", False, 16, True),
    ],
)
def test_the_sparse_emitter_multiplies(mode, dtype, codes, flip, columns, in_fragments):
    sums, n = "int32" if "int" in dtype else "float32", 2 * columns
    emitter = T.SparseTensorCoreIntrinEmitter(dtype, codes, dtype, sums, flip, not flip, flip, 2, 2, 32, columns, 128)
    a, b = pruned(64, 128, dtype), small(n, 128)
    given = [
        np.ascontiguousarray(x.T if flip else x) for x in (*sparse.compress(typed(a, dtype), codes), typed(b, dtype))
    ]
    kept_type, codes_type, right_type = (T.Tensor(x.shape, x.dtype.name) for x in given)

    @jit
    def kernel(x: kept_type, e: codes_type, y: right_type, c: T.Tensor((64, n), sums)):
        with T.Kernel(1, threads=emitter.threads):
            left, places, right = (T.alloc_shared(tensor.shape, tensor.dtype) for tensor in (x, e, y))
            held_e = T.alloc_local(emitter.warp_rows * emitter.local_size_e, codes)
            total = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, sums)
            for tensor, tile in ((x, left), (e, places), (y, right)):
                T.copy(tensor, tile)
            if in_fragments:
                held_a, held_b = T.alloc_fragment(x.shape, dtype), T.alloc_fragment(y.shape, dtype)
                for held, side, tile in ((held_a, "A", left), (held_b, "B", right)):
                    T.annotate_layout({held: emitter.make_mma_load_layout(held, side)})
                    T.copy(tile, held)
            else:
                held_a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
                held_b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            T.clear(total)
            for step in T.serial(128 // emitter.micro_size_k):
                if not in_fragments:
                    emitter.ldmatrix_a(held_a, left, step)
                    emitter.ldmatrix_b(held_b, right, step)
                emitter.ldmatrix_e(held_e, places, step)
                emitter.mma_sp(held_a, held_e, held_b, total, step)
            emitter.stmatrix(total, c)

    mode.run(kernel, *given, c := np.zeros((64, n), sums))
    same(c, a @ b.T)
