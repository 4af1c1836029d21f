"""Single `wgmma` instructions, their descriptors, and the emitters that write them."""

import numpy as np
import pytest

import tilewright.language as T
from tests.hardware.test_sparse import pruned, typed
from tests.language.arrays import floats, halves, same, small, zeros
from tests.support.modes import SIMULATED, on_hopper
from tilewright import jit, layout, sparse
from tilewright.diagnostics import ExecutionError, ProgramError

FULL, HALF, QUARTER = (getattr(layout, f"make_{width}_bank_swizzled_layout") for width in ("full", "half", "quarter"))
HALVES = ("fp16", "fp16", "fp32")


def by_columns(tile):
    unit = 16 // tile.dtype.bytes
    return T.Layout(tile.shape, lambda i, j: [j // unit, i, j % unit])


def by_rows(tile):
    unit = 16 // tile.dtype.bytes
    return T.Layout(tile.shape, lambda i, j: [i // 8, j // unit, i % 8, j % unit])


def written_out(tile):
    return T.Layout(tile.shape, lambda i, j: T.get_swizzle_layout(i, j, tile.shape[1], tile.dtype))


@T.macro
def store(total, c):
    thread = T.get_thread_binding()
    for i in T.unroll(total.shape[0]):
        c[thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2] = total[i]


@T.macro
def finish():
    T.warpgroup_commit_batch()
    T.warpgroup_wait(0)


@on_hopper
@pytest.mark.parametrize(("keep_a", "keep_b"), [(True, True), (False, True), (True, False), (False, False)])
def test_descriptors_walk_along_swizzled_tiles(mode, keep_a, keep_b):
    @jit
    def kernel(a: halves(128, 64), b: halves(64, 32), c: floats(64, 32)):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 32), "float16")
            total, desc_a, desc_b = T.alloc_local(16, "float32"), T.alloc_wgmma_desc(), T.alloc_descriptor()
            T.annotate_layout({left: FULL(left), right: HALF(right)})
            T.copy(a, left)
            T.copy(b, right)
            T.initialize_wgmma_descriptor(desc_a, T.access_ptr(left[64, 0], "r"), 1, 1, 64)
            T.initialize_wgmma_descriptor(desc_b, right.access_ptr("r"), 2, 0, 32)
            T.warpgroup_fence_operand(total)
            T.warpgroup_arrive()
            for k in T.serial(4):
                operands = desc_a.data, 2 * k, desc_b.data, 0, total.data, 0
                T.ptx_wgmma_ss("float32", "m64n32k16", True, False, *HALVES, *operands, k > 0, keep_a, keep_b)
                T.increase_descriptor_offset(desc_b, 1024)
            finish()
            store(total, c)

    a, b = small(128, 64), small(64, 32)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(64, 32))
    same(c, a[64:] @ b * (1 if keep_a == keep_b else -1))


@on_hopper
def test_a_plain_tile_is_read_as_its_bytes_lie(mode):
    @jit
    def kernel(a: halves(64, 16), b: halves(16, 16), c: floats(64, 16)):
        with T.Kernel(1, threads=128):
            blocks, held = T.alloc_shared((2, 2, 8, 8), "float16"), T.alloc_local(8, "float16")
            total, desc, thread = T.alloc_local(8, "float32"), T.alloc_wgmma_desc(), T.get_thread_binding()
            for n, k in T.Parallel(16, 16):
                blocks[n // 8, k // 8, n % 8, k % 8] = b[n, k]
            for i in T.unroll(8):
                row, column = T.mma_store_index_map(thread % 32, i)
                held[i] = a[thread // 32 * 16 + row, column]
            T.fill(total, 1)
            T.initialize_wgmma_descriptor(desc, blocks.data, 0, 8, 16)
            T.warpgroup_arrive()
            T.ptx_wgmma_rs("float32", "m64n16k16", True, *HALVES, held.data, 0, desc.data, 0, total.data, 0, 1, 1, 1)
            finish()
            store(total, c)

    a, b = small(64, 16), small(16, 16)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(64, 16))
    same(c, a @ b.T + 1)


@on_hopper
@pytest.mark.parametrize(("in_registers", "selector"), [(False, 0), (False, 1), (True, 1)])
def test_one_sparse_instruction(mode, in_registers, selector):
    @jit
    def kernel(a: halves(64, 16), e: T.Tensor((64, 2), "int16"), b: halves(8, 32), c: floats(64, 8)):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 16), "float16"), T.alloc_shared((8, 32), "float16")
            held, codes, total = T.alloc_local(8, "float16"), T.alloc_local(4, "int16"), T.alloc_local(4, "float32")
            desc_a, desc_b, thread = T.alloc_wgmma_desc(), T.alloc_wgmma_desc(), T.get_thread_binding()
            T.annotate_layout({left: QUARTER(left), right: HALF(right)})
            T.copy(a, left)
            T.copy(b, right)
            for i in T.unroll(8):
                row, column = T.mma_store_index_map(thread % 32, i)
                held[i] = a[thread // 32 * 16 + row, column]
            for i in T.unroll(2):
                own = e[thread // 32 * 16 + thread % 32 // 4 + 8 * i, thread % 2]
                codes[2 + i] = T.if_then_else(thread % 4 // 2 == selector, own, 0x4444)
            T.initialize_wgmma_descriptor(desc_a, left.data, 3, 1, 16)
            T.initialize_wgmma_descriptor(desc_b, right.data, 2, 1, 32)
            rest = codes.data, 2, selector, desc_b.data, 0, total.data, 0, False, True, True
            T.warpgroup_arrive()
            if in_registers:
                T.ptx_wgmma_sp_rs("float32", "m64n8k32", True, *HALVES, held.data, 0, *rest)
            else:
                T.ptx_wgmma_sp_ss("float32", "m64n8k32", True, True, *HALVES, desc_a.data, 0, *rest)
            finish()
            store(total, c)

    a, b = pruned(64, 32, "float16"), small(8, 32)
    mode.run(kernel, *sparse.compress(a.astype("f2")), b.astype("f2"), c := zeros(64, 8))
    same(c, a @ b.T)


def shape(rows, k, flipped):
    return (k, rows) if flipped else (rows, k)


def stored(values, dtype, flipped):
    return typed(values.T if flipped else values, dtype)


def emitted(dtype, sums, tile, warps, flip_a, flip_b, lay_a, lay_b, by_atoms):
    """Without `lay_a`, A is a fragment."""
    (m, n, k), (rows, columns) = tile, warps
    emitter = T.WGMMATensorCoreIntrinEmitter(dtype, dtype, sums, flip_a, flip_b, *warps, m // rows, n // columns, k)

    @jit
    def kernel(
        a: T.Tensor(shape(m, 5 * k, flip_a), dtype),
        b: T.Tensor(shape(n, 5 * k, not flip_b), dtype),
        c: T.Tensor((m, n), sums),
    ):
        with T.Kernel(1, threads=emitter.threads):
            left = (T.alloc_shared if lay_a else T.alloc_fragment)(shape(m, k, flip_a), dtype)
            right, total = T.alloc_shared(shape(n, k, not flip_b), dtype), T.alloc_fragment((m, n), sums)
            emitter._assign_b_shared_layout(lay_b(right))
            layouts = (lay_a or emitter.make_mma_load_layout)(left), emitter.make_mma_store_layout(total)
            T.annotate_layout({left: layouts[0], total: layouts[1]})
            if by_atoms:
                desc_a, desc_b, for_b = (
                    T.alloc_wgmma_desc(),
                    T.alloc_wgmma_desc(),
                    emitter.compute_wgmma_b_desc_params(right),
                )
                emitter.init_wgmma_b_desc(desc_b, right, for_b)
                if lay_a:
                    emitter.init_wgmma_a_desc(desc_a, left, for_a := emitter.compute_wgmma_a_desc_params(left))
            for step in T.Pipelined(5, num_stages=2):
                T.copy(a[shape(0, step * k, flip_a)], left)
                T.copy(b[shape(0, step * k, not flip_b)], right)
                if by_atoms:
                    emitter.wgmma_fence_c(total)
                    emitter.wgmma_arrive()
                    for j, i, inner in T.grid(
                        emitter.wgmma_num_inst_n, emitter.wgmma_num_inst_m, emitter.wgmma_num_k_atoms
                    ):
                        if lay_a:
                            emitter.wgmma_ss_atom(desc_a, desc_b, total, i, j, inner, for_a, for_b, step == 0)
                        else:
                            emitter.wgmma_rs_atom(left, desc_b, total, i, j, inner, for_b, step == 0)
                    emitter.wgmma_commit()
                    emitter.wgmma_wait()
                else:
                    emitter.wgmma(left, right, total, clear_accum=step == 0)
            T.copy(total, c)

    return kernel


@on_hopper
@pytest.mark.parametrize("by_atoms", [False, True])
@pytest.mark.parametrize(
    ("dtype", "sums", "tile", "warps", "flip_a", "flip_b", "lay_a", "lay_b"),
    [
        ("float16", "float32", (64, 64, 32), (4, 1), False, False, HALF, FULL),
        ("bfloat16", "float32", (256, 64, 32), (8, 2), True, False, FULL, FULL),
        ("float16", "float16", (64, 320, 32), (4, 1), True, True, QUARTER, QUARTER),
        ("float16", "float32", (256, 24, 32), (8, 1), False, True, None, written_out),
        ("int8", "int32", (128, 96, 256), (4, 2), False, True, FULL, QUARTER),
        ("float32", "float32", (64, 16, 16), (4, 1), False, True, None, by_rows),
        ("float8_e4m3fn", "float32", (128, 16, 64), (4, 2), False, True, by_rows, by_columns),
        ("float16", "float32", (128, 32, 32), (4, 2), True, False, by_columns, by_rows),
    ],
)
def test_the_emitter_multiplies(mode, dtype, sums, tile, warps, flip_a, flip_b, lay_a, lay_b, by_atoms):
    m, n, k = tile
    a, b = small(m, 5 * k), small(n, 5 * k)
    kernel = emitted(dtype, sums, tile, warps, flip_a, flip_b, lay_a, lay_b, by_atoms)
    mode.run(kernel, stored(a, dtype, flip_a), stored(b, dtype, not flip_b), c := np.zeros((m, n), sums))
    same(c, (a @ b.T).astype(sums))


@on_hopper
@pytest.mark.parametrize("groups", [1, 2])
def test_consumers_multiply_the_stages_that_a_producer_loads(mode, groups):
    @jit
    def kernel(a: halves(64 * groups, 384), b: halves(32, 384), c: floats(64 * groups, 32)):
        with T.Kernel(1, threads=128 + 128 * groups):
            thread = T.get_thread_binding()
            emitter = T.WGMMATensorCoreIntrinEmitter(
                *HALVES, False, True, 4 * groups, 1, 16, 32, 64, thread_var=thread - 128
            )
            left, right = T.alloc_shared((3, 64 * groups, 64), "float16"), T.alloc_shared((3, 32, 64), "float16")
            full, free = T.alloc_barrier([128] * 3), T.alloc_barrier([128 * groups] * 3)
            total = T.alloc_fragment((64 * groups, 32), "float32")
            T.annotate_layout({total: emitter.make_mma_store_layout(total)})
            if thread < 128:
                for k in T.serial(6):
                    T.mbarrier_wait_parity(free[k % 3], k // 3 + 1)
                    T.tma_copy(a[0, k * 64], left[k % 3, :, :], barrier=full[k % 3])
                    T.tma_copy(b[0, k * 64], right[k % 3, :, :], barrier=full[k % 3])
                    T.ptx_arrive_barrier(full[k % 3])
            else:
                T.clear(total)
                for k in T.serial(6):
                    T.mbarrier_wait_parity(full[k % 3], k // 3)
                    emitter.wgmma(left[k % 3, :, :], right[k % 3, :, :], total, wg_wait=1)
                    if k > 0:
                        T.ptx_arrive_barrier(free[(k - 1) % 3])
                emitter.wgmma_wait(0)
                T.copy(total, c)

    a, b = small(64 * groups, 384), small(32, 384)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(64 * groups, 32))
    same(c, a @ b.T)


@on_hopper
def test_one_descriptor_serves_two_tiles_that_threads_write_and_a_tile_product_reads(mode):
    emitter = T.WGMMATensorCoreIntrinEmitter(*HALVES, False, True, 8, 1, 16, 16, 32)

    @jit
    def kernel(a: halves(128, 64), b: halves(3, 16, 32), c: floats(128, 16), d: floats(128, 128)):
        with T.Kernel(1, threads=256):
            left, first, second = (T.alloc_shared(size, "float16") for size in ((128, 64), (16, 32), (16, 32)))
            total, square = T.alloc_local(8, "float32"), T.alloc_fragment((128, 128), "float32")
            desc_a, desc_b = T.alloc_wgmma_desc(), T.alloc_wgmma_desc()
            T.copy(a, left)
            T.clear(total)
            emitter.init_wgmma_a_desc(desc_a, left[:, 32:], for_a := emitter.compute_wgmma_a_desc_params(left[:, 32:]))
            for n in T.serial(3):
                for tile, scale in ((first, 1), (second, 2)):
                    for i, j in T.Parallel(16, 32):
                        tile[i, j] = b[n, i, j] * scale
                    emitter.init_wgmma_b_desc(desc_b, tile, for_b := emitter.compute_wgmma_b_desc_params(tile))
                    emitter.wgmma_arrive()
                    for k in T.unroll(2):
                        emitter.wgmma_ss_atom(desc_a, desc_b, total, 0, 0, k, for_a, for_b)
                    finish()
            emitter.stmatrix(total, c)
            T.gemm(left, left, square, transpose_B=True, clear_accum=True)
            T.copy(square, d)

    a, b = small(128, 64), small(3, 16, 32)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(128, 16), d := zeros(128, 128))
    same(c, 3 * a[:, 32:] @ b.sum(0).T)
    same(d, a @ a.T)


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "codes", "flip", "in_registers", "wg_wait"),
    [
        ("float16", "int16", False, False, 0),
        ("bfloat16", "uint8", True, False, -1),
        ("int8", "int32", False, True, 0),
        ("float32", "int16", False, False, 0),
    ],
)
def test_the_sparse_emitter_multiplies(mode, dtype, codes, flip, in_registers, wg_wait):
    sums, k = "int32" if "int" in dtype else "float32", 256 // T.dtype(dtype).bytes
    emitter = T.WGSparseTensorCoreIntrinEmitter(dtype, codes, dtype, sums, flip, not flip, flip, 4, 2, 32, 32, k)
    shapes = [shape(rows, depth, flip) for rows, depth in ((128, k // 2), (128, k // emitter.e_factor), (64, k))]

    @jit
    def kernel(
        a: T.Tensor(shapes[0], dtype),
        e: T.Tensor(shapes[1], codes),
        b: T.Tensor(shapes[2], dtype),
        c: T.Tensor((128, 64), sums),
    ):
        with T.Kernel(1, threads=emitter.threads):
            left = (T.alloc_fragment if in_registers else T.alloc_shared)(a.shape, dtype)
            places, right, total = (
                T.alloc_shared(e.shape, codes),
                T.alloc_shared(b.shape, dtype),
                T.alloc_fragment(c.shape, sums),
            )
            T.annotate_layout({total: emitter.make_mma_store_layout(total)})
            if in_registers:
                T.annotate_layout({left: emitter.make_mma_load_layout(left)})
            T.copy(a, left)
            T.copy(e, places)
            T.copy(b, right)
            for n in T.serial(2):
                (emitter.wgmma_rs if in_registers else emitter.wgmma_ss)(left, places, right, total, n == 0, wg_wait)
            T.warpgroup_wait(0)
            T.copy(total, c)

    a, b = pruned(128, k, dtype), small(64, k)
    kept, metadata = sparse.compress(typed(a, dtype), codes)
    given = stored(kept, dtype, flip), stored(metadata, codes, flip), stored(b, dtype, flip)
    mode.run(kernel, *given, c := np.zeros((128, 64), sums))
    same(c, 2 * a @ b.T)


@pytest.mark.parametrize(
    ("lay", "size", "transposed", "fields"),
    [
        (HALF, (64, 32), False, (64, 1, 32, 32, 2, None)),
        (FULL, (32, 64), True, (128, 0, 64, 64, 4, None)),
        (FULL, (128, 256), True, (128, 1024, 64, 64, 4, None)),
        (HALF, (64, 128), False, (64, 1, 32, 32, 2, 2048)),
        (QUARTER, (32, 64), True, (32, 64, 16, 16, 1, None)),
    ],
)
def test_a_layout_gives_the_fields_that_tilelang_finds(lay, size, transposed, fields):
    found = []

    @T.prim_func
    def kernel():
        with T.Kernel(1):
            tile = T.alloc_shared(size, "float16")
            found.append(T.compute_gmma_descriptor(lay(tile), tile, transposed))

    (p,) = found
    strides = p.leading_byte_offset, p.stride_byte_offset
    assert (
        p.swizzle_mode.swizzle_byte_size(),
        *strides,
        p.swizzle_atom_elems,
        p.k_atom_size,
        p.k_panel_elems,
    ) == fields


def faulty(fault):
    @jit
    def kernel(a: halves(64, 16), c: floats(64, 64)):
        with T.Kernel(1, threads=128):
            tile, other = T.alloc_shared((64, 16), "float16"), T.alloc_shared((64, 16), "float16")
            total, desc = T.alloc_local(32, "float32"), T.alloc_wgmma_desc()
            if fault == "odd layout":
                T.annotate_layout({tile: T.Layout(tile.shape, lambda i, j: [j, i])})
            elif fault != "late layout":
                T.annotate_layout({tile: QUARTER(tile)})
            T.copy(a, tile)
            if fault != "unset":
                T.initialize_wgmma_descriptor(desc, tile[0, 4 * (fault == "unaligned")], 3, 1, 16)
            if fault == "late layout":
                T.annotate_layout({tile: QUARTER(tile)})
            if fault == "branch" and a[0, 0] > 0:
                T.initialize_wgmma_descriptor(desc, other.data, 3, 1, 16)
            for _ in T.serial(2):
                if fault != "unfenced":
                    T.warpgroup_arrive()
                name, sign = "m64n60k16" if fault == "shape" else "m64n64k16", -1 if fault == "sign" else 1
                T.ptx_wgmma_ss("float32", name, True, True, *HALVES, desc, 0, desc, 0, total, 0, 0, sign, 1)
                if fault == "loop":
                    T.initialize_wgmma_descriptor(desc, other.data, 3, 1, 16)
            if fault != "unawaited":
                finish()
            store(total, c)

    return kernel


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("odd layout", "no matrix descriptor can follow the layout of `tile`"),
        ("late layout", "not the one that the descriptors of `tile` were made for"),
        ("unset", "`desc` describes nothing yet"),
        ("unaligned", "a multiple of 16 bytes, not 8 bytes into `tile`"),
        ("branch", "would depend on a run-time branch or loop"),
        ("loop", "would depend on a run-time branch or loop"),
        ("shape", "must be m64nNk16"),
        ("sign", "scale_in_a must be True or False"),
    ],
)
def test_a_mistake_is_refused(fault, message):
    with pytest.raises(ProgramError, match=message):
        faulty(fault)(np.ones((64, 16), "f2"), zeros(64, 64))


@pytest.mark.parametrize(("fault", "message"), [("unfenced", "no wgmma fence"), ("unawaited", "is in flight")])
def test_the_simulator_finds_a_missing_fence_or_wait(fault, message):
    with pytest.raises(ExecutionError, match=message):
        SIMULATED[1].run(faulty(fault), np.ones((64, 16), "f2"), zeros(64, 64))


def test_an_older_gpu_is_named():
    with pytest.raises(ProgramError, match="needs warpgroup products, which this build for sm_80 lacks"):
        SIMULATED[0].run(faulty(None), np.ones((64, 16), "f2"), zeros(64, 64))


def pipelined(pending):
    emitter = T.WGMMATensorCoreIntrinEmitter(*HALVES, False, True, 4, 1, 16, 64, 64)

    @jit
    def kernel(a: halves(4 * 64, 640), b: halves(2 * 64, 640), c: floats(4 * 64, 2 * 64)):
        with T.Kernel(4, 2, threads=128) as (row, column):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({total: emitter.make_mma_store_layout(total)})
            T.clear(total)
            for k in T.Pipelined(10, num_stages=2):
                if pending:
                    T.warpgroup_wait(0)
                T.copy(a[row * 64, k * 64], left)
                T.copy(b[column * 64, k * 64], right)
                emitter.wgmma(left, right, total, wg_wait=pending)
            T.warpgroup_wait(0)
            T.copy(total, c[row * 64, column * 64])

    return kernel


@on_hopper
@pytest.mark.parametrize("pending", [0, -1])
def test_a_tile_is_not_loaded_again_while_instructions_read_it(mode, pending):
    a, b = small(256, 640), small(128, 640)
    mode.run(pipelined(pending), a.astype("f2"), b.astype("f2"), c := zeros(256, 128))
    same(c, a @ b.T)


@pytest.mark.parametrize(("pending", "by_tma"), [(0, True), (-1, False)])
def test_a_producer_loads_the_tiles_whose_instructions_end_within_the_iteration(monkeypatch, pending, by_tma):
    monkeypatch.setenv("TILEWRIGHT_ARCH", "sm_90a")
    assert ("tma_load" in pipelined(pending).compile().get_kernel_source()) == by_tma
