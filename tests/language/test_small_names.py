"""Directed rounding, votes, raw words, lanes, schedulers, and the names that are left out."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import count, floats, halves, ints, same, small, zeros
from tests.language.elementwise import apply
from tests.support.modes import ON_GPU, every_mode, modes
from tilewright import TilewrightError, jit

DIRECTED = [
    (T.ieee_add, 2, lambda a, b: a + b),
    (T.ieee_sub, 2, lambda a, b: a - b),
    (T.ieee_mul, 2, lambda a, b: a * b),
    (T.ieee_fdiv, 2, lambda a, b: a / b),
    (T.ieee_fmaf, 3, lambda a, b, c: a * b + c),
    (T.ieee_frcp, 1, lambda a: 1 / a),
]


def exactly(values):
    return np.array([Fraction(float(value)) for value in values])


@every_mode
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_directed_roundings_enclose_the_exact_value(mode, dtype):
    operands = np.random.default_rng(0).normal(size=(3, 24)).astype(dtype)
    operands[:, 0] = 2, 4, 8
    cases = [*DIRECTED, (lambda x, way: T.ieee_fsqrt(abs(x), way), 1, abs)]
    ways = ("rd", "ru", "rz")
    functions = [partial(lambda f, n, way, *x: f(*x[:n], way), f, n, way) for f, n, _ in cases for way in ways]
    got = apply(mode, functions, dtype, *operands).reshape(len(cases), 3, -1)
    for (_, arity, compute), (down, up, inward) in zip(cases, got):
        want, power = compute(*map(exactly, operands[:arity])), 2 if compute is abs else 1
        assert (exactly(down) ** power <= want).all() and (want <= exactly(up) ** power).all()
        same(up, np.where(exactly(down) ** power == want, down, np.nextafter(down, np.inf)))
        same(inward, np.where(want < 0, up, down))


@every_mode
def test_directed_roundings_at_the_edges(mode):
    big, tiny = np.finfo("float32").max, 2.0**-149
    a, b = np.array([[big, 1, tiny, np.inf, 0], [big, -1, 0.25, 1, 0]], "float32")
    functions = [partial(f, rounding_mode=way) for f in (T.ieee_add, T.ieee_mul) for way in ("rd", "ru")]
    want = [[big, -0.0, 0.25, np.inf, 0], [np.inf, 0, 0.25 + 2.0**-25, np.inf, 0]]
    want += [[big, -1, 0, np.inf, 0], [np.inf, -1, tiny, np.inf, 0]]
    same(apply(mode, functions, "float32", a, b).view("uint32"), np.array(want, "float32").view("uint32"))


@every_mode
@pytest.mark.parametrize("dtype, tolerance", [("float16", 2e-3), ("float32", 1e-5), ("float64", 1e-14)])
def test_quick_functions_are_near(mode, dtype, tolerance):
    x = np.linspace(0.1, 1.4, 32).astype(dtype)
    names = ("exp", "log", "log2", "log10", "sin", "cos", "tan")
    functions = [*(getattr(T, f"__{name}") for name in names), T.__exp10, T.fast_rcp, lambda x: T.hypot(x, 2)]
    wide = x.astype("float64")
    want = [*(getattr(np, name)(wide) for name in names), 10**wide, 1 / wide, np.hypot(wide, 2)]
    np.testing.assert_allclose(apply(mode, functions, dtype, x), want, rtol=tolerance, atol=tolerance)


def test_a_name_with_two_underscores_works_within_a_class():
    class Library:
        def kernel(self):
            @jit
            def kernel(x: floats(1)):
                with T.Kernel(1):
                    x[0] = T.__exp(x[0])

            return kernel

    Library().kernel()(x := zeros(1))
    assert x[0] == 1


@every_mode
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_that_move_a_floats_bits(mode, dtype):
    x = np.array([0, -0.0, 1.5, -3, np.inf, np.nan, 2, 0], dtype)
    y = np.array([2, -2, -9, -4, 1, 1, 2, 0], dtype)
    functions = [T.nextafter, lambda x, y: T.ldexp(x, T.int32(y)), lambda x, _: T.clamp_symmetric(x, 1.75)]
    want = [np.nextafter(x, y), np.ldexp(x, y.astype(int)), x.clip(-1.75, 1.75)]
    same(apply(mode, functions, dtype, x, y), want)


@every_mode
def test_a_cast_to_tf32_rounds_when_asked(mode):
    x = np.array([1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-20, np.finfo("float32").max, np.nan], "float32")
    functions = [partial(T.cast, dtype=T.tfloat32, round="rn", sat=sat) for sat in (False, True)]
    want = [[1, 1 + 2**-9, -1 - 2**-10, top, np.nan] for top in (np.inf, (2 - 2**-10) * 2.0**127)]
    same(apply(mode, functions, "float32", x), want)


@every_mode
def test_places_of_set_bits(mode):
    x = np.array([0, 1, 0b101100, -(2**31)], "int32")
    functions = [T.__ffs, lambda x: T.__ffs(T.int64(x) << 20), lambda x: T.int32(T.__fns(x, 3, 2))]
    functions += [lambda x: T.int32(T.__fns(x, 31, -1)), lambda x: T.int32(T.__fns(x, 0, 0))]
    want = [[0, 1, 3, 32], [0, 21, 23, 52], [-1, -1, 5, -1], [-1, 0, 5, 31], [-1, 0, -1, -1]]
    same(apply(mode, functions, "int32", x), want)


@every_mode
def test_scales_of_eight_bits_round_up_to_a_power_of_two(mode):
    x = np.array([1, 1.0001, -3, 0, 2.0**-127, 1.5 * 2.0**-127, 2.0**127 * 1.5, np.inf, np.nan], "float32")
    scales = apply(mode, [T.float8_e8m0fnu, lambda _: T.float8_e8m0fnu(0.3)], "float8_e8m0fnu", x)
    same(scales.view("uint8"), [[127, 128, 129, 0, 0, 1, 254, 254, 255], [126] * 9])
    codes = np.arange(256, dtype="uint8")
    powers = np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0))
    got = apply(mode, [T.float32, lambda s: s * T.float32(0.75), T.bfloat16], "float64", codes.view("float8_e8m0fnu"))
    same(got, [powers, powers * 0.75, powers])


@every_mode
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_tiles_of_scales_convert_both_ways(mode, dtype):
    @jit
    def kernel(x: T.Tensor((1024,), dtype), scales: T.Tensor((1024,), "float8_e8m0fnu"), y: T.Tensor((1024,), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((1024,), "float8_e8m0fnu")
            T.copy(x, tile)
            T.copy(tile, scales)
            T.copy(tile, y)

    x, scales, y = (count(1024) % 100 + 1).astype(dtype), zeros(1024, dtype="float8_e8m0fnu"), zeros(1024, dtype=dtype)
    mode.run(kernel, x, scales, y)
    want = 2 ** np.ceil(np.log2(x.astype("float64")))
    same([scales.astype("float64"), y.astype("float64")], [want, want])


@every_mode
def test_a_warps_votes_and_matches(mode):
    @jit
    def kernel(x: floats(64), y: T.Tensor((7, 64), "int64")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            y[0, tx], y[1, tx] = T.match_any_sync(x[tx]), T.match_all_sync(T.int8(tx // 48))
            y[2, tx], y[3, tx] = T.clz(T.ballot(tx % 32 < 3)), T.shuffle_elect(32) + 2 * T.shuffle_elect(0)
            y[4, tx] = T.activemask()
            if tx % 32 < 4:
                y[5, tx], y[6, tx] = T.match_any_sync(tx % 2, 0xF), T.match_all_sync(7, 0xF)

    lanes, y = np.arange(64), zeros(7, 64, dtype="int64")
    mode.run(kernel, (lanes % 4).astype("float32"), y)
    few = lanes % 32 < 4
    want = [0x11111111 << lanes % 4, (lanes < 32) * 0xFFFFFFFF, [61] * 64, (lanes % 32 == 0) + 2 * (lanes == 0)]
    same(y, [*want, [0xFFFFFFFF] * 64, few * (5 << lanes % 2), few * 0xF])


@every_mode
@pytest.mark.parametrize("threads", [32, 80, 256])
def test_a_blocks_votes_are_barriers_too(mode, threads):
    @jit
    def kernel(x: ints(threads), y: ints(3, 4, threads)):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            for k in T.serial(3):
                x[tx] = tx + k
                y[k, 0, tx] = T.syncthreads_count(tx % 3 < k)
                y[k, 1, tx] = x[threads - 1 - tx]
                y[k, 2, tx], y[k, 3, tx] = T.syncthreads_or(tx == 31 and k == 1), T.syncthreads_and(tx + k)

    mode.run(kernel, zeros(threads, dtype="int32"), y := zeros(3, 4, threads, dtype="int32"))
    tx = np.arange(threads)
    same(y, [np.broadcast_arrays((tx % 3 < k).sum(), tx[::-1] + k, k == 1, k > 0) for k in range(3)])


@every_mode
@pytest.mark.parametrize(
    "bits, dtype", [(32, "float32"), (32, "int8"), (64, "float16"), (128, "bfloat16"), (128, "int64")]
)
def test_raw_words_pass_through_shared_memory(mode, bits, dtype):
    n = bits // T.dtype(dtype).bits
    ldg, stg, lds, sts = (getattr(T, f"{name}{bits}") for name in ("ldg", "stg", "lds", "sts"))

    @jit
    def kernel(x: T.Tensor((4, 8 * n), dtype), y: T.Tensor((32 * n,), dtype)):
        with T.Kernel(1, threads=32):
            tx, tile = T.get_thread_binding(), T.alloc_shared((32, n), dtype)
            T.prefetch_l2(x[tx, 0], "evict_last")
            T.prefetch_l1(x[0, tx])
            sts(tile[tx, 0], ldg(x[tx // 8, tx % 8 * n], pred=tx != 5))
            T.sync_threads()
            stg(y[tx * n : tx * n + n], lds(tile[31 - tx, :]), pred=tx != 0)

    x, y = (count(32, n) % 100).astype(dtype), np.ones(32 * n, dtype)
    mode.run(kernel, x.reshape(4, -1), y)
    x[5], x[31] = 0, 1
    same(y.reshape(32, n), x[::-1])
    assert bits < 128 or "ld.global.nc.v4" in kernel.get_kernel_source()


@every_mode
def test_words_run_on_into_the_next_row(mode):
    @jit
    def kernel(x: ints(16, 3), y: ints(6, 8)):
        with T.Kernel(1):
            for i in T.Parallel(6):
                T.stg256(y[i, 0], T.ldg256(x[i * 8 // 3, i * 8 % 3]) + T.uint32(T.__ldg(x[0, 1])))

    mode.run(kernel, x := count(16, 3), y := zeros(6, 8, dtype="int32"))
    same(y.ravel(), x.ravel() + 1)


@every_mode
def test_lanes_are_made_chosen_and_used_as_indices(mode):
    @jit
    def kernel(x: floats(8), y: floats(4, 8)):
        with T.Kernel(1, threads=1):
            evens = x[T.Ramp(0, 2, 4)]
            y[0, T.Ramp(7, -2, 4)] = evens + T.Broadcast(0.5, 4)
            low, high = T.vectorlow("float32x2", evens), T.vectorhigh("float32x2", evens)
            y[1, T.Ramp(0, 1, 4)] = T.vectorcombine("float32x4", T.fma2(low, high, high), T.fmul(low, high))
            y[2, 0:3] = T.Shuffle([evens, x[1]], [4, 3, 0])
            y[3, 0], y[3, 1] = T.extract_lane(high, 1), T.Div(T.int32(-x[7]), 2) * T.likely(T.GE(x[1], 1))

    mode.run(kernel, count(8, dtype="float32"), y := zeros(4, 8))
    rows = [[0, 6.5, 0, 4.5, 0, 2.5, 0, 0.5], [4, 18, 0, 12], [1, 6, 0], [6, -3]]
    same(y, [row + [0] * (8 - len(row)) for row in rows])


@every_mode
@pytest.mark.parametrize("column_major", [True, False])
def test_a_scheduler_deals_out_tiles_in_bands(mode, column_major):
    @jit
    def kernel(order: ints(35, 3)):
        with T.Kernel(4, threads=32) as worker:
            tiles = T.PersistentTileScheduler(9, 7, 4, swizzle_size=3, column_major=column_major, cluster_size=2)
            tiles.init(worker)
            while tiles.valid():
                for part, value in enumerate((tiles.m_idx, tiles.n_idx, tiles.current_iter)):
                    order[tiles.linear_idx, part] = value
                tiles.next_tile()

    mode.run(kernel, order := zeros(35, 3, dtype="int32"))
    tiles = sorted(np.ndindex(5, 7), key=lambda t: (t[1] // 3, *t) if column_major else (t[0] // 3, *t[::-1]))
    same(order, [(*tile, number // 4) for number, tile in enumerate(tiles)])


@every_mode
def test_a_class_of_helpers_may_branch_at_run_time(mode):
    @T.meta_class
    class Diagonal(T.BaseTileScheduler):
        _total_tiles, num_workers = 6, 1

        def update_current_idx(self, number):
            self._m_idx[0] = number
            if number % 2:
                self._n_idx[0] = number

    @jit
    def kernel(y: ints(6)):
        with T.Kernel(1, threads=1):
            tiles = Diagonal()
            tiles.init(0)
            while tiles.valid():
                y[tiles.m_idx] = tiles.n_idx
                tiles.next_tile()

    mode.run(kernel, y := zeros(6, dtype="int32"))
    same(y, [0, 1, 1, 3, 3, 5])


@every_mode
@pytest.mark.parametrize("op, reference", [("sum", np.add), ("bitxor", np.bitwise_xor), ("max", np.maximum)])
def test_a_reducers_seed_counts_once(mode, op, reference):
    @jit
    def kernel(x: ints(4, 256), seed: ints(1), y: ints(2, 4)):
        with T.Kernel(1):
            total, result = T.alloc_reducer((4,), "int32", op), T.alloc_fragment((4,), "int32")
            for k in T.serial(2):
                T.reducer_init(total, seed[0] + k)
                for i, j in T.Parallel(4, 256):
                    T.reducer_update(total[i], x[i, j])
                T.finalize_reducer(total, result)
                T.copy(result, y[k, :])

    mode.run(kernel, x := small(4, 256, dtype="int32"), np.array([3], "int32"), y := zeros(2, 4, dtype="int32"))
    same(y, [reference(reference.reduce(x, axis=1), seed) for seed in (3, 4)])


@every_mode
def test_a_prim_func_may_annotate_in_its_body_and_return_results(mode):
    @T.prim_func
    def program(x, scale: T.float32):
        n = T.int32()
        assert isinstance(n, T.Var) and not isinstance(n + 1, T.Var) and not isinstance(4, T.Var)
        x: T.Tensor[[n], T.float32]
        y = T.empty((2 * n,), T.float32)
        for i in T.Parallel(2 * n):
            y[i] = x[i // 2] * scale
        return y

    (kernel,) = tilewright.par_compile([program])
    same(mode.run(kernel, x := small(5), 2.0), x.repeat(2) * 2)


def test_keywords_give_the_constants_that_stand_alone_nowhere():
    @jit
    def repeated(x):
        n = T.const("n")
        x: T.Tensor[[2 * n], T.float32]
        times = T.const("times")
        y = T.empty((math.prod([times, n]),), T.float32)
        for i in T.Parallel(times * n):
            y[i] = x[i % n * 2]
        return y

    x = small(8)
    same(repeated.compile(n=4, times=3)(x), np.tile(x[::2], 3))
    same(repeated(x, n=4, times=2), np.tile(x[::2], 2))
    with pytest.raises(TilewrightError, match=r"(?s)nothing gives the constant n.*pass n="):
        repeated(x)


def test_an_annotation_stands_for_a_tensor_when_compiling():
    @jit
    def cleared(x):
        n = T.const("n")
        x: T.Tensor[[n], T.float32]
        for i in T.Parallel(n):
            x[i] = n

    kernel, missing = tilewright.par_compile([cleared.get_tir(floats(7)), None], ignore_error=True)
    kernel(x := zeros(7))
    assert (x == 7).all() and missing is None


@pytest.mark.parametrize(
    "use, reason",
    [
        (lambda: T.alloc_tcgen05_smem_desc, "newer than Hopper"),
        (lambda: T.tma_gather4, "newer than Hopper"),
        (lambda: T.mfma, "another vendor"),
        (lambda: T.sblock, "TVM's IR"),
        (lambda: T.bind, "TVM's IR"),
        (lambda: T.atomic(), "one of TileLang's modules"),
        (lambda: T.frobnicate, "has no T.frobnicate"),
        (lambda: T.Tensor((4,), T.float8_e4m3fnuz), "other vendors"),
        (lambda: T.Tensor((4,), "float6_e2m3fn"), "newer than Hopper"),
        (lambda: T.float16x64(0), "32 lanes"),
        (lambda: T.cast(1.0, "float16", round="rs", rbits=0), "newer than Hopper"),
        (lambda: T.cast(1.0, "float8_e5m2", sat=False), "always saturates"),
        (lambda: T.ieee_add(T.float16(1), T.float16(1), "rz"), 'only the rounding mode "rn"'),
        (lambda: T.ieee_mul(1.0, 2.0, "up"), "must be"),
        (lambda: T.ieee_frsqrt(T.float64(2)), "no form for float64"),
        (lambda: T.extract_lane(T.Broadcast(1, 2), 2), "there are 2 lanes"),
    ],
)
def test_what_is_left_out_says_why_and_guesses_nothing(use, reason):
    with pytest.raises(TilewrightError, match=reason) as raised:
        use()
    assert "did you mean" not in str(raised.value)


def test_a_misspelling_is_still_corrected():
    with pytest.raises(AttributeError, match="did you mean 'alloc_shared'"):
        _ = T.aloc_shared


@jit
def reversed_rows(x):
    m, n = T.dynamic("m, n")
    x: T.Tensor[[m, n], T.float16]
    y = T.empty((m, n), T.float32)
    with T.Kernel(1, name="flip"):
        tile, ends = T.alloc_shared((m, n), "float16"), T.alloc_shared((m,), "float32")
        fixed = T.alloc_shared((3,), "float32")
        T.copy(x, tile)
        T.fill(fixed, 100)
        for i in T.Parallel(m):
            ends[i] = tile[i, n - 1] + fixed[i % 3]
        for i, j in T.Parallel(m, n):
            y[i, j] = tile[m - 1 - i, j] + ends[i]
    return y


@every_mode
@pytest.mark.parametrize("shape", [(3, 5), (40, 64), (300, 128)])
def test_a_shared_tile_may_have_a_run_time_size(mode, shape):
    x = small(*shape, dtype="float16")
    same(mode.run(reversed_rows, x), x[::-1] + x[:, -1:] + 100)
    assert "\nflip(" in reversed_rows.get_kernel_source()


@every_mode
def test_a_shared_tile_that_does_not_fit_is_refused(mode):
    with pytest.raises(TilewrightError, match="run-time size"):
        mode.run(reversed_rows, zeros(1000, 128, dtype="float16"))


@every_mode
def test_a_tile_of_run_time_size_lies_beside_a_ring(mode):
    @jit
    def kernel(a: halves(64, 256), b: halves(256, 64), bias, c: floats(64, 64)):
        n = T.dynamic("n")
        bias: T.Tensor[[n], T.float32]
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, held = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((n,), "float32")
            T.copy(bias, held)
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[k * 64, 0], right)
                T.gemm(left, right, total)
            for i, j in T.Parallel(64, 64):
                c[i, j] = total[i, j] + held[j % n]

    a, b, bias = small(64, 256), small(256, 64), small(16)
    mode.run(kernel, a.astype("float16"), b.astype("float16"), bias, c := zeros(64, 64))
    same(c, a @ b + np.tile(bias, 4))


@every_mode
def test_each_warp_starts_its_own_copies(mode):
    @jit
    def kernel(x: halves(4, 256), y: halves(2, 128)):
        with T.Kernel(1):
            tx, tile, few = (
                T.get_thread_binding(),
                T.alloc_shared((4, 256), "float16"),
                T.alloc_shared((512,), "float16"),
            )
            landed = T.alloc_barrier([32] * 4)
            T.tma_copy(x[3 - tx // 32, :], tile[tx // 32, :], barrier=landed[tx // 32], leader_scope_threads=32)
            T.mbarrier_arrive(landed[tx // 32])
            T.mbarrier_wait_parity(landed[tx // 32], 0)
            y[0, tx] = tile[tx // 32, tx % 32]
            for v in T.vectorized(4):
                T.ptx_cp_async(T.access_ptr(few[tx * 4 + v], "w"), T.access_ptr(x[tx // 64, tx % 64 * 4 + v]), 1)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            y[1, tx] = few[tx * 4 + 3]

    mode.run(kernel, x := count(4, 256, dtype="float16"), y := zeros(2, 128, dtype="float16"))
    same(y, [x[::-1, :32].ravel(), x[:2, 3::4].ravel()])
    assert "cp.async.ca" in kernel.get_kernel_source()


@every_mode
def test_a_view_may_have_strides(mode):
    @jit
    def kernel(x: T.StridedTensor((4, 6), (8, 1)), y: floats(3, 4)):
        with T.Kernel(1):
            T.copy(T.view(x, (3, 4), strides=(2, 8)), y)

    x = count(4, 8, dtype="float32")[:, :6]
    mode.run(kernel, x, y := zeros(3, 4))
    same(y, x.T[::2])


SCALING = """
extern "C" __global__ void __launch_bounds__(64) scale(%s) {
    const int i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    if (i < count) to[i] = from[i] * 3;
}
"""


def scaling(parameters, renamed=()):
    text = SCALING % parameters
    for old, new in renamed:
        text = text.replace(old, new)
    n = T.dynamic("n")

    @T.prim_func
    def program(y: floats(n), x: floats(n)):
        T.CUDASourceCodeKernel(T.ceildiv(n, 64), threads=(16, 4), source_code_or_path=text, entry_name="scale")

    return tilewright.compile(program)


BY_ORDER = ("const float* __restrict__ from, float* to, int count",)
BY_NAME = "int count, float* to, const float* from", [("count", "n"), ("to", "y"), ("from", "x")]


@modes(*ON_GPU)
@pytest.mark.parametrize("form", [BY_ORDER, BY_NAME])
def test_a_kernel_in_cuda_gets_the_programs_tensors(mode, form):
    mode.run(scaling(*form), y := zeros(100), x := small(100))
    same(y, x * 3)


def test_a_kernel_in_cuda_compiles_unless_its_parameters_are_others():
    assert scaling(*BY_ORDER).cubin("sm_90a") and scaling(*BY_NAME).cubin("sm_80")
    with pytest.raises(TilewrightError, match=r"parameters \(count, to, from\) do not match"):
        scaling(BY_NAME[0])


def test_the_hosts_part_names_the_function_that_it_launches():
    assert '"function": "flip"' in reversed_rows.compile().get_host_source()
