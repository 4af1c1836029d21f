"""Single tensor-core instructions, and the emitter that writes them for a block."""

import ml_dtypes
import numpy as np
import pytest

import tilewright.language as T
from tests.language.arrays import floats, halves, same, small, zeros
from tests.support.modes import every_mode, on_hopper
from tilewright import jit
from tilewright.diagnostics import ExecutionError, ProgramError


def typed(values, dtype):
    return values.astype(getattr(ml_dtypes, dtype, dtype))


@every_mode
def test_a_warp_loads_and_multiplies_by_hand(mode):
    @jit
    def kernel(a: halves(16, 32), b: halves(32, 8), c: floats(16, 8)):
        with T.Kernel(1, threads=32):
            left, right = T.alloc_shared((16, 32), "float16"), T.alloc_shared((32, 8), "float16")
            words, held, total = T.alloc_local(8, "uint32"), T.alloc_local(8, "float16"), T.alloc_local(4, "float32")
            lane = T.get_thread_binding()
            T.copy(a, left)
            T.copy(b, right)
            T.clear(total)
            T.ptx_ldmatrix(True, 4, T.access_ptr(right[lane, 0], "r"), T.access_ptr(held, "w"))
            for k in T.serial(2):
                row = T.access_ptr(left[lane % 16, k * 16 + lane // 16 * 8], "r")
                T.ptx_ldmatrix(False, 4, row, T.access_ptr(words[4 * k], "w"))
                T.ptx_mma(
                    "float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32",
                    words.data, 4 * k, held.data, 4 * k, total.data, 0, False,
                )  # fmt: skip
            for i in T.serial(4):
                c[lane // 4 + i // 2 * 8, lane % 4 * 2 + i % 2] = total[i]

    a, b = small(16, 32), small(32, 8)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(16, 8))
    same(c, a @ b)


def one_instruction(dtype, k, sums, saturate=False):
    unit = 32 // T.dtype(dtype).bits

    @jit
    def kernel(a: T.Tensor((16, k), dtype), b: T.Tensor((8, k), dtype), c: T.Tensor((16, 8), sums)):
        with T.Kernel(1, threads=32):
            left, right, total = T.alloc_local(k // 2, dtype), T.alloc_local(k // 4, dtype), T.alloc_local(4, sums)
            row, quad = T.get_thread_binding() // 4, T.get_thread_binding() % 4
            for i in T.unroll(k // 2):
                left[i] = a[row + i // unit % 2 * 8, i // (2 * unit) * 4 * unit + quad * unit + i % unit]
            for i in T.unroll(k // 4):
                right[i] = b[row, i // unit * 4 * unit + quad * unit + i % unit]
            for i in T.unroll(4):
                total[i] = c[row + i // 2 * 8, quad * 2 + i % 2]
            T.ptx_mma(sums, f"m16n8k{k}", "row", "col", dtype, dtype, sums, left, 0, right, 0, total, 0, saturate)
            for i in T.unroll(4):
                c[row + i // 2 * 8, quad * 2 + i % 2] = total[i]

    return kernel


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "k", "sums"), [("bfloat16", 8, "float32"), ("float32", 4, "float32"), ("int8", 16, "int32")]
)
def test_the_shallow_shapes(mode, dtype, k, sums):
    a, b, c = small(16, k), small(8, k), small(16, 8)
    mode.run(one_instruction(dtype, k, sums), typed(a, dtype), typed(b, dtype), out := c.astype(sums))
    same(out, (a @ b.T + c).astype(sums))


@on_hopper
def test_an_integer_sum_saturates(mode):
    a, b, c = np.ones((16, 32), "i1"), np.ones((8, 32), "i1"), np.full((16, 8), 2**31 - 9, "i4")
    mode.run(one_instruction("int8", 32, "int32", saturate=True), a, b, c)
    same(c, np.full((16, 8), 2**31 - 1, "i4"))


@every_mode
def test_doubles_keep_their_bits(mode):
    @jit
    def kernel(a: T.Tensor((8, 4), "float64"), b: T.Tensor((8, 4), "float64"), c: T.Tensor((8, 8), "float64")):
        with T.Kernel(1, threads=32):
            inputs, total = T.alloc_local(2, "float64"), T.alloc_local(2, "float64")
            row, quad = T.get_thread_binding() // 4, T.get_thread_binding() % 4
            inputs[0], inputs[1] = a[row, quad], b[row, quad]
            T.copy(c[row, 2 * quad : 2 * quad + 2], total)
            T.ptx_mma("float64", "m8n8k4", "row", "col", "fp64", "fp64", "fp64", inputs, 0, inputs, 1, total, 0)
            T.copy(total, c[row, 2 * quad : 2 * quad + 2])

    a, b = small(8, 4, dtype="f8") + 2**40, small(8, 4, dtype="f8", seed=1)
    mode.run(kernel, a, b, c := np.ones((8, 8)))
    same(c, a @ b.T + 1)


@every_mode
@pytest.mark.parametrize("held", ["int32", "int4"])
def test_four_bit_integers(mode, held):
    @jit
    def kernel(a: T.Tensor((16, 64), "int32"), b: T.Tensor((8, 8), "int32"), c: T.Tensor((16, 8), "int32")):
        with T.Kernel(1, threads=32):
            left, right, total = T.alloc_local(32, "int4"), T.alloc_local(2, "int32"), T.alloc_local(4, "int32")
            row, quad = T.get_thread_binding() // 4, T.get_thread_binding() % 4
            for i in T.unroll(32):
                left[i] = a[row + i // 8 % 2 * 8, i // 16 * 32 + quad * 8 + i % 8]
            right[0], right[1] = b[row, quad], b[row, quad + 4]
            T.clear(total)
            operands = T.view(left, dtype=held), 0, right, 0, total, 0
            T.ptx_mma("int32", "m16n8k64", "row", "col", "int4", "uint4", "int32", *operands)
            for i in T.unroll(4):
                c[row + i // 2 * 8, quad * 2 + i % 2] = total[i]

    a, b = small(16, 64, dtype="i4") * 2 - 2, small(8, 64, dtype="i4") * 2 + 9
    mode.run(kernel, a, (b[:, ::2] + 16 * b[:, 1::2]).astype("u1").view("i4"), c := np.zeros((16, 8), "i4"))
    same(c, a @ b.T)


def emitted(dtype, sums, flip_a, flip_b, columns, m_first, in_fragments):
    emitter = T.TensorCoreIntrinEmitter(dtype, dtype, sums, flip_a, flip_b, 2, 2, 32, columns, 64, is_m_first=m_first)
    n, step = 2 * columns, emitter.micro_size_k

    def shape(rows, k, flipped):
        return (k, rows) if flipped else (rows, k)

    @jit
    def kernel(
        a: T.Tensor(shape(64, 128, flip_a), dtype),
        b: T.Tensor(shape(2 * n, 128, not flip_b), dtype),
        c: T.Tensor((64, 2 * n), sums),
    ):
        with T.Kernel(2, threads=emitter.threads) as block:
            left, right = T.alloc_shared(shape(64, 64, flip_a), dtype), T.alloc_shared(shape(n, 64, not flip_b), dtype)
            if in_fragments:
                held_a = T.alloc_fragment(shape(64, 64, flip_a), dtype)
                held_b = T.alloc_fragment(shape(n, 64, not flip_b), dtype)
                total = T.alloc_fragment((64, n), sums)
                layouts = emitter.make_mma_load_layout(held_a, "A"), emitter.make_mma_load_layout(held_b, "B")
                T.annotate_layout({held_a: layouts[0], held_b: layouts[1], total: emitter.make_mma_store_layout(total)})
            else:
                held_a = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
                held_b = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
                total = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, sums)
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[shape(0, k * 64, flip_a)], left)
                T.copy(b[shape(block * n, k * 64, not flip_b)], right)
                if in_fragments:
                    T.copy(left, held_a)
                    T.copy(right, held_b)
                for inner in T.serial(64 // step):
                    if not in_fragments:
                        emitter.ldmatrix_a(held_a, left, inner)
                        emitter.ldmatrix_b(held_b, right, inner)
                    emitter.mma(held_a, held_b, total, inner)
            if in_fragments:
                T.copy(total, c[0, block * n])
            else:
                emitter.stmatrix(total, c, pid_m=0, pid_n=block)

    return kernel


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "sums", "flip_a", "flip_b", "columns", "m_first", "in_fragments"),
    [
        ("float16", "float32", False, True, 32, False, False),
        ("float16", "float16", True, False, 24, True, False),
        ("int8", "int32", False, False, 16, False, False),
        ("float32", "float32", True, True, 8, False, False),
        ("float8_e4m3fn", "float32", False, True, 16, True, False),
        ("bfloat16", "float32", False, False, 32, False, True),
        ("int8", "int32", True, True, 8, True, True),
    ],
)
def test_the_emitter_multiplies(mode, dtype, sums, flip_a, flip_b, columns, m_first, in_fragments):
    a, b = small(64, 128), small(4 * columns, 128)
    given = (np.ascontiguousarray(typed(x.T if flip else x, dtype)) for x, flip in ((a, flip_a), (b, not flip_b)))
    kernel = emitted(dtype, sums, flip_a, flip_b, columns, m_first, in_fragments)
    mode.run(kernel, *given, c := np.zeros((64, 4 * columns), sums))
    same(c, (a @ b.T).astype(sums))


@every_mode
def test_the_emitters_layout_counts_the_threads_of_a_role(mode):
    emitter = T.TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 2, 2, 16, 16, 16)

    @jit
    def kernel(a: halves(32, 16), c: floats(2, 32, 32)):
        with T.Kernel(1, threads=256):
            tile, total = T.alloc_shared((32, 16), "float16"), T.alloc_fragment((32, 32), "float32")
            held_a, held_b = T.alloc_local(8, "float16"), T.alloc_local(8, "float16")
            T.annotate_layout({total: emitter.make_mma_store_layout(total)})
            T.copy(a, tile)
            for group in (0, 1):
                with T.ws(group):
                    T.fill(total, group)
                    emitter.ldmatrix_a(held_a, tile, 0)
                    emitter.ldmatrix_b(held_b, tile, 0)
                    emitter.mma(held_a, held_b, total)
                    T.copy(total, c[group, :, :])

    mode.run(kernel, (a := small(32, 16)).astype("f2"), c := zeros(2, 32, 32))
    same(c, [a @ a.T, a @ a.T + 1])


def staged(layout):
    emitter = T.TensorCoreIntrinEmitter("float16", "float16", "float32", False, True, 2, 1, 16, 32, 32)

    @jit
    def kernel(a: halves(32, 32), c: halves(2, 2, 16, 16)):
        with T.Kernel(1, threads=64):
            tiles, blocks = T.alloc_shared((2, 32, 32), "float16"), T.alloc_shared((2, 2, 16, 16), "float16")
            held_a, held_b = T.alloc_local(8, "float16"), T.alloc_local(16, "float16")
            total = T.alloc_local(16, "float32")
            T.annotate_layout({tiles: T.Layout(tiles.shape, layout)})
            T.copy(a, tiles[1, :, :])
            T.clear(total)
            for k in T.serial(2):
                emitter.ldmatrix_a(held_a, tiles[1, :, :], k)
                emitter.ldmatrix_b(held_b, tiles[1, :, :], k)
                for i, j in T.grid(emitter.mma_num_inst_m, emitter.mma_num_inst_n):
                    emitter.mma_atom(held_a, held_b, total, i, j, k)
            emitter.stmatrix(total, blocks)
            T.copy(blocks, c)

    return kernel


@every_mode
def test_the_emitter_reads_a_swizzled_stage_and_stores_blocks(mode):
    kernel = staged(lambda stage, i, j: [stage, *T.get_swizzle_layout(i, j, 32, "float16")])
    mode.run(kernel, (a := small(32, 32)).astype("f2"), c := np.zeros((2, 2, 16, 16), "f2"))
    same(c.transpose(0, 2, 1, 3).reshape(32, 32), (a @ a.T).astype("f2"))


def test_a_layout_that_would_change_what_ldmatrix_reads_is_refused():
    with pytest.raises(ProgramError, match="depends on the layout given to it"):
        staged(lambda stage, i, j: [stage, j, i]).compile()


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "count", "message"),
    [
        ("m16n16k16", "col", "fp16", 8, "must be m16n8k8 or m16n8k16"),
        ("m16n8k16", "row", "fp16", 8, 'must be "row" and "col"'),
        ("m16n8k16", "col", "int16", 8, "multiplies int16 by int16"),
        ("m16n8k16", "col", "fp16", 4, "takes 16 bytes of whole registers from element 0 of `held`"),
    ],
)
def test_an_instruction_that_does_not_exist_is_refused(shape, layout, dtype, count, message):
    with pytest.raises(ProgramError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1, threads=32):
                held, total = T.alloc_local(count, "float16"), T.alloc_local(4, "float32")
                T.ptx_mma("float32", shape, "row", layout, dtype, dtype, "fp32", held, 0, held, 0, total, 0, False)


def test_part_of_a_warp_cannot_load_a_matrix():
    @jit
    def kernel(a: halves(8, 8)):
        with T.Kernel(1, threads=32):
            tile, held = T.alloc_shared((8, 8), "float16"), T.alloc_local(2, "float16")
            T.copy(a, tile)
            if T.get_thread_binding() % 2:
                T.ptx_ldmatrix(False, 1, T.address_of(tile[T.get_thread_binding() % 8, 0]), held.data)

    with pytest.raises(ExecutionError, match="ldmatrix needs every thread of a warp"):
        kernel(np.ones((8, 8), "f2"))


@every_mode
@pytest.mark.parametrize("transposed", [False, True])
def test_the_helpers_load_clear_and_store_a_block(mode, transposed):
    @jit
    def kernel(a: halves(16, 16), b: halves(16, 16), c: floats(32, 48)):
        with T.Kernel(1, threads=64):
            left, right = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 16), "float16")
            held, total = T.alloc_local(16, "float16"), T.alloc_local(16, "float32")
            lane, warp = T.get_lane_idx(), T.get_warp_idx()
            T.copy(a, left)
            T.copy(b, right)
            T.fill(total, 5)
            T.mma_fill("float32", 8, total.data, 8)
            T.ptx_ldmatrix(False, 4, T.address_of(left[T.get_ldmatrix_offset("A", lane, 0, 16)]), held.data)
            row = T.get_ldmatrix_offset("B", lane, 0, 16, "float16", transposed)
            T.ptx_ldmatrix(not transposed, 4, T.address_of(right[row]), T.address_of(held[8]))
            for n in T.unroll(2):
                T.ptx_mma(
                    "float32",
                    "m16n8k16",
                    "row",
                    "col",
                    "fp16",
                    "fp16",
                    "fp32",
                    held,
                    0,
                    held,
                    8 + 4 * n,
                    total,
                    8 + 4 * n,
                )
            for n in T.unroll(2):
                T.mma_store("float32", 16, 16, T.access_ptr(c[16 * warp, 32 * n], "w"), total.data, 8 * n, 48)

    a, b = small(16, 16), small(16, 16, seed=1)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := zeros(32, 48))
    same(c, np.tile(np.hstack([np.full((16, 16), 5), zeros(16, 16), a @ (b.T if transposed else b)]), (2, 1)))


@every_mode
@pytest.mark.parametrize(
    ("a_layout", "b_layout", "sums"), [("row", "col", "float32"), ("col", "row", "float16"), ("row", "row", "float32")]
)
def test_voltas_instruction_makes_four_products(mode, a_layout, b_layout, sums):
    @jit
    def kernel(a: halves(4, 8, 4), b: halves(4, 4, 8), c: T.Tensor((4, 8, 8), sums)):
        with T.Kernel(1, threads=32):
            held, total, lane = T.alloc_local(8, "float16"), T.alloc_local(8, sums), T.get_thread_binding()
            which, high, low = lane // 4 % 4, lane // 16 * 4, lane % 4
            for i in T.unroll(4):
                held[i] = a[which, high + low, i] if a_layout == "row" else a[which, high + i, low]
                held[4 + i] = b[which, i, high + low] if b_layout == "col" else b[which, low, high + i]
            T.fill(total, 1)
            T.ptx_mma_sm70("m16n16k4", a_layout, b_layout, "fp16", "fp16", sums, held, 0, held, 4, total, 0)
            for i in T.unroll(8):
                row, column = (low, i) if sums == "float16" else (low % 2 + (i & 2), (i & 5) + (low & 2))
                c[which, high + row, column] = total[i]

    a, b = small(4, 8, 4), small(4, 4, 8)
    mode.run(kernel, a.astype("f2"), b.astype("f2"), c := np.zeros((4, 8, 8), sums))
    same(c, a @ b + 1)


def in_blocks(matrix, kind, is_a, depth):
    """As TileLang's loads expect an operand of that kind."""
    if not kind:
        return matrix
    blocks, lane, half, unit = (
        matrix.reshape(-1, 16, matrix.shape[1] // depth, depth).swapaxes(1, 2),
        np.arange(32)[:, None],
        depth // 2,
        depth // 8,
    )
    i = np.arange(half)
    given = (lane % 16, lane // 16 * half + i) if is_a else (lane // 16 * 8 + lane % 8, lane // 8 % 2 * half + i)
    lower, later = (i // unit % 2, i // unit // 2) if is_a else (i // unit // 2, i // unit % 2)
    held = lane // 4 + 8 * lower, later * half + lane % 4 * unit + i % unit
    row, k = {1: np.indices((16, depth)), 2: given, 3: held}[kind]
    return blocks[..., row, k].reshape(blocks.shape)


@every_mode
@pytest.mark.parametrize(
    ("dtype", "kind_a", "kind_b", "packing"),
    [("float16", 0, 0, 1), ("float16", 1, 2, 1), ("float16", 3, 1, 1), ("int8", 2, 3, 1), ("float16", 0, 3, 2)],
)
def test_the_ladder_emitter_reads_operands_laid_out_in_blocks(mode, dtype, kind_a, kind_b, packing):
    sums, depth = ("int32", 32) if dtype == "int8" else ("float32", 16)
    kinds = {"transform_kind_a": kind_a, "transform_kind_b": kind_b, "num_elems_per_byte": packing}
    emitter = T.TensorCoreIntrinEmitterWithLadderTransform(dtype, dtype, sums, False, True, 2, 2, 32, 32, 64, **kinds)
    a, b = small(64, 128), small(64, 128, seed=1) + 3
    laid_a, laid_b = typed(in_blocks(a, kind_a, True, depth), dtype), typed(in_blocks(b, kind_b, False, depth), dtype)
    laid_b = (laid_b[..., ::2] + 16 * laid_b[..., 1::2]).astype("i1") if packing > 1 else laid_b
    left_type, right_type = (T.Tensor(x.shape, x.dtype.name) for x in (laid_a, laid_b))

    @jit
    def kernel(x: left_type, y: right_type, c: T.Tensor((64, 64), sums)):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared(x.shape, x.dtype), T.alloc_shared(y.shape, y.dtype)
            held_a, held_b = T.alloc_local(depth, dtype), T.alloc_local(depth, dtype)
            packed, total = T.alloc_local(depth // 2, "int8"), T.alloc_local(32, sums)
            T.copy(x, left)
            T.copy(y, right)
            T.clear(total)
            for chunk, step in T.grid(2, 64 // depth):
                emitter.ldmatrix_a(held_a, left, step, rk=chunk)
                emitter.ldmatrix_b(packed if packing > 1 else held_b, right, step, rk=chunk)
                for i in T.unroll(depth * (packing > 1)):
                    held_b[i] = packed[i // 2] >> 4 * (i % 2) & 15
                emitter.mma(held_a, held_b, total)
            emitter.stmatrix(total, c)

    mode.run(kernel, np.ascontiguousarray(laid_a), np.ascontiguousarray(laid_b), c := np.zeros((64, 64), sums))
    same(c, a @ b.T)
