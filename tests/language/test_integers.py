"""An integer expression has one value: named or not, stored, compared or used as an index."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.language.arrays import same, zeros
from tests.language.elementwise import apply
from tests.support.modes import AS_WRITTEN, SIMULATED, every_mode, modes
from tilewright import jit
from tilewright.diagnostics import ProgramError, TilewrightWarning


@every_mode
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_intermediates_have_32_bits(mode, dtype):
    limits = np.iinfo(dtype)
    a = np.array([limits.min, limits.max, limits.max // 2 + 1, 77], dtype)
    b = np.array([3, limits.max, 2, 100], dtype)
    functions = [
        lambda a, b: (a + b) >> 1,
        lambda a, b: a * b > b,
        lambda a, b: -a,
        lambda a, b: (a << 12) ^ ~b,
        lambda a, b: (a - b) // b,
        lambda a, b: (a - b) % b,
        lambda a, b: abs(a - b),
        lambda a, b: (a + b) & -16,
    ]
    want = [function(a.astype("int32"), b.astype("int32")) for function in functions]
    same(apply(mode, functions, "int32", a, b), want)
    same(apply(mode, functions, dtype, a, b), np.array(want).astype(dtype))


@every_mode
def test_a_narrow_intermediate_wraps_at_a_name_or_a_conversion(mode):
    @jit
    def kernel(x: T.Tensor((2,), "uint8"), table: T.Tensor((512,), "int32"), y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=1):
            total = x[0] + x[1]
            y[0] = total
            y[1] = T.uint8(x[0] + x[1])
            y[2] = T.if_then_else(x[0] > 0, x[0] + x[1], x[0])
            y[3] = T.Select(x[0] > 0, x[0] + x[1], x[0])
            y[4] = x[0] + x[1] if x[0] > 0 else 0
            y[5] = table[x[0] + x[1]]
            y[6] = T.float32(x[0] + x[1])
            y[7] = T.max(x[0] + x[1], x[0])

    mode.run(kernel, np.array([200, 100], "uint8"), np.arange(512, dtype="int32"), y := zeros(8, dtype="int32"))
    same(y, [44, 44, 44, 300, 300, 300, 300, 300])


NEGATIONS = {
    "minus": lambda x: -x,
    "from zero": lambda x: 0 - x,
    "times": lambda x: x * -1,
    "quotient": lambda x: x // -1,
    "complement": lambda x: ~x + 1,
    "absolute": lambda x: abs(x),
    "in 32 bits": lambda x: -T.int32(x),
    "in 64 bits": lambda x: -T.int64(x),
    "unsigned": lambda x: T.uint16(-T.uint16(x)),
    "by its bits": lambda x: T.reinterpret("int16", T.uint16(-T.int32(x))),
}


@every_mode
@pytest.mark.parametrize("negate", NEGATIONS.values(), ids=NEGATIONS)
def test_the_least_int16_is_its_own_negation_wherever_it_is_used(mode, negate):
    @jit
    def kernel(x: T.Tensor((1,), "int16"), narrow: T.Tensor((1,), "int16"), y: T.Tensor((4,), "int64")):
        with T.Kernel(1, threads=1):
            negated = T.int16(negate(x[0]))
            narrow[0] = negated
            y[0] = negated
            y[1] = negated > 0
            y[2] = negated >> 3
            y[3] = T.max(negated, x[0])

    mode.run(kernel, np.array([-32768], "int16"), narrow := zeros(1, dtype="int16"), y := zeros(4, dtype="int64"))
    same(narrow, [-32768])
    same(y, [-32768, 0, -4096, -32768])


SUMS = {
    "a hash of an index": lambda x, i: i * 1103515245 + 12345,
    "a hash of data": lambda x, i: x * 1103515245 + i,
    "data and an index": lambda x, i: x + i,
    "a small factor": lambda x, i: x * 31 - i,
    "a round factor": lambda x, i: i * 100000000,
    "a large start": lambda x, i: i + 2147483640,
    "a square": lambda x, i: x * x + i,
    "a power of an index": lambda x, i: i * i * i * i * i * i * i,
    "a shift": lambda x, i: (x << 7) + i,
}


@every_mode
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("name", SUMS)
def test_arithmetic_that_overflows_wraps_for_every_use(mode, name, dtype):
    def uses(h, table):
        return [h, h < 0, h <= 5, h // 7, h >> 16, table[h % 50], table[h - h // 16 * 16], T.max(h, 0)]

    @jit
    def kernel(x: T.Tensor((64,), dtype), table: T.Tensor((50,), dtype), y: T.Tensor((2, 8, 64), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                named = SUMS[name](x[i], T.cast(i, dtype))
                for side, h in enumerate([named, SUMS[name](x[i], T.cast(i, dtype))]):
                    for row, value in enumerate(uses(h, table)):
                        y[side, row, i] = value

    limits, table = np.iinfo(dtype), np.arange(50, dtype=dtype) * 3
    x = np.random.default_rng(0).integers(limits.min, limits.max, 64, dtype)
    x[::4], x[1::8] = limits.max, limits.min
    mode.run(kernel, x, table, y := zeros(2, 8, 64, dtype=dtype))
    h = SUMS[name](x, np.arange(64, dtype=dtype))
    want = [h, h < 0, h <= 5, h // 7, h >> 16, table[h % 50], table[h % 16], np.maximum(h, 0)]
    np.testing.assert_array_equal(y, np.array([want, want], dtype))


@every_mode
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_bound_on_a_sum_of_data_holds_for_each_lane_of_a_vector(mode, dtype):
    @jit
    def kernel(bounds: T.Tensor((4, 2), dtype), y: T.Tensor((4, 512), "float32")):
        with T.Kernel(4) as block:
            start, stop = bounds[block, 0], bounds[block, 1]
            for i in T.Parallel(512):
                if start + i < stop:
                    y[block, i] = 1

    limits = np.iinfo(dtype)
    bounds = np.array([[7, 300], [limits.max - 5, 0], [5, limits.min], [limits.min, limits.max]], dtype)
    mode.run(kernel, bounds, y := zeros(4, 512))
    same(y, bounds[:, :1] + np.arange(512, dtype=dtype) < bounds[:, 1:])


@every_mode
def test_a_sum_that_goes_into_64_bits_is_computed_in_64(mode):
    @jit
    def kernel(rows: T.Tensor((1,), "int32"), y: T.Tensor((4, 7), "int64")):
        with T.Kernel(4, threads=1) as b:
            offset = rows[0] * 2**20 + b
            chosen = rows[0] * 2**20 if b > 0 else rows[0]
            long = rows[0] * 2**20
            for step in list(range(40)):
                long = long + rows[0] * step
            scrambled = rows[0] * 1103515245
            values = [T.int64(b * 10**9), offset, rows[0] * 2**20 + b, T.int64(1) + offset, chosen, long, scrambled]
            for column, value in enumerate(values):
                y[b, column] = value

    mode.run(kernel, np.array([4096], "int32"), y := zeros(4, 7, dtype="int64"))
    wrapped = np.int64(4096 * 1103515245).astype("int32")
    assert y[3].tolist() == [3 * 10**9, 2**32 + 3, 2**32 + 3, 2**32 + 4, 2**32, 2**32 + 4096 * 780, wrapped]


@modes(AS_WRITTEN, *SIMULATED)
def test_a_name_changes_nothing_in_a_large_tensor(mode):
    @jit
    def kernel(x: T.Tensor((2**31 + 8,), "int8"), rows: T.Tensor((2,), "int32"), y: T.Tensor((5,), "int8")):
        with T.Kernel(1, threads=1):
            offset, by_data, bits = rows[0] * 2**20, rows[0] * rows[1], rows[0] << 23
            y[0], y[1], y[2] = x[rows[0] * 2**20], x[offset], x[by_data]
            y[3], y[4] = x[bits // 8], x[T.int64(by_data)]

    x = np.zeros(2**31 + 8, "int8")
    x[2**31] = 9
    mode.run(kernel, x, np.array([2048, 2**20], "int32"), y := zeros(5, dtype="int8"))
    same(y, [9] * 5)


@every_mode
def test_a_count_never_wraps(mode):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def kernel(a: T.Tensor((m,), "int8"), b: T.Tensor((n,), "int8"), y: T.Tensor((4,), "float64")):
        with T.Kernel(1, threads=1):
            last = m * n - 1
            y[0], y[1], y[2], y[3] = last // n, last % n, last > m, last

    mode.run(tilewright.compile(kernel), zeros(70000, dtype="i1"), zeros(60000, dtype="i1"), y := zeros(4, dtype="f8"))
    same(y, [69999, 59999, 1, 70000 * 60000 - 1])


@every_mode
def test_a_long_chain_of_choices_traces_quickly_and_rightly(mode):
    def collatz(value, where):
        for _ in range(60):
            value = where(value % 2 == 0, value // 2, 3 * value + 1)
        return value

    @jit
    def kernel(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            y[T.get_thread_binding()] = collatz(T.get_thread_binding(), T.if_then_else)

    mode.run(kernel, y := zeros(128, dtype="int32"))
    same(y, collatz(np.arange(128), np.where))


@every_mode
def test_a_literal_keeps_its_value(mode):
    functions = [lambda a: a > -1, lambda a: T.max(a, -7), lambda a: a // -2, lambda a: a & -4, lambda a: a | -16]
    same(apply(mode, functions, "int64", np.array([5], "uint32"))[:, 0], [1, 5, -3, 4, -11])
    same(apply(mode, [lambda a: a & 0xFFFFFFFF], "int64", np.array([-1], "int32")), [[2**32 - 1]])
    same(apply(mode, [lambda a: a & 0xF0], "int32", np.array([-1], "int8")), [[240]])
    same(apply(mode, [lambda a: a / 100000], "float32", np.array([50000], "float16")).round(2), [[0.5]])


@pytest.mark.parametrize(("dtype", "literal"), [("uint64", -1), ("int64", 2**63)])
def test_a_literal_that_no_dtype_shares_is_refused(dtype, literal):
    with pytest.raises(ProgramError, match=f"no integer dtype holds both {literal}"):
        apply(AS_WRITTEN, [lambda a: a > literal], "int32", np.array([5], dtype))


@every_mode
def test_functions_of_integers_stay_integers(mode):
    a, b = np.array([3, -7, 2**40 + 1], "int64"), np.array([39, 21, 1], "int64")
    functions = [T.pow, T.fmod, T.copysign, lambda a, b: T.fma(a, b, a), lambda a, b: 2**b]
    got = apply(mode, functions, "int64", a, b)
    np.testing.assert_array_equal(got, [a**b, np.fmod(a, b), abs(a), a * b + a, 2**b])


@every_mode
def test_a_power_that_goes_straight_to_a_float_keeps_its_fraction(mode):
    @jit
    def kernel(e: T.Tensor((3,), "int32"), y: T.Tensor((2, 3), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(3):
                scale = 2 ** e[i]
                y[0, i], y[1, i] = 1.0 * scale, 4 ** e[i]

    mode.run(kernel, e := np.array([-3, 0, 40], "int32"), y := zeros(2, 3))
    same(y, [2.0**e, 4.0**e])


@pytest.mark.parametrize("function", [T.floordiv, T.floormod, T.truncdiv, T.truncmod])
def test_division_by_zero_is_reported(function):
    with pytest.warns(TilewrightWarning, match="divided by zero"):
        same(apply(AS_WRITTEN, [function], "int32", np.array([7, 7], "int32"), np.array([0, 7], "int32"))[0, 0], 0)


@every_mode
def test_a_division_that_is_guarded_or_only_pads_a_tile_is_not_reported(mode):
    @jit
    def kernel(a: T.Tensor((5,), "int32"), y: T.Tensor((3, 5), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                gap = a[i] - 2
                y[0, i] = 100 // a[i]
                y[1, i] = 100 // gap if gap != 0 else -1
                y[2, i] = gap != 0 and 100 % gap == 0

    mode.run(kernel, np.arange(1, 6, dtype="int32"), y := zeros(3, 5, dtype="int32"))
    same(y, [[100, 50, 33, 25, 20], [-100, -1, 100, 50, 33], [1, 0, 1, 1, 0]])


@every_mode
def test_masks_and_divisors_beyond_their_operands_range(mode):
    @jit
    def kernel(x: T.Tensor((4,), "uint8"), w: T.Tensor((4,), "int64"), y: T.Tensor((3, 4), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                masked, never = (x[i] << 5) & -2654435769, T.cast(x[i] > 255, "int32")
                y[0, i] = masked
                y[1, i] = x[(w[i] >> 63) // 65535 % 4]
                y[2, i] = never.astype("int64") + x[i]

    x, w = np.array([0, 48, 200, 255], "uint8"), np.array([5, -5, -(2**63), 2**63 - 1])
    mode.run(kernel, x, w, y := zeros(3, 4, dtype="int64"))
    same(y, [(x.astype("int64") << 5) & -2654435769, x[[0, 3, 3, 0]], x])


@every_mode
@pytest.mark.parametrize("limit", [4, 3], ids=["proved", "tested"])
def test_a_choice_has_one_dtype_whether_or_not_its_condition_is_proved(mode, limit):
    @jit
    def kernel(x: T.Tensor((4,), "uint16"), h: T.Tensor((4,), "float16"), y: T.Tensor((6, 4), "float64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                total = x[i] + (x[i] if i < limit else -127)
                y[0, i] = total
                y[1, i] = (h[i] if i < limit else 0.0) * h[i]
                y[2, i] = (x[i] + x[i] if i < limit else x[i]) >> 1
                y[3, i] = i < limit and x[i]
                y[4, i] = i >= limit or x[i]
                y[5, i] = (x[i] if i >= limit else 1) > T.uint32(0)

    x, h = np.array([65535, 40000, 7, 0], "uint16"), np.full(4, 300, "float16")
    mode.run(kernel, x, h, y := zeros(6, 4, dtype="float64"))
    same(y[:, :3], [[131070, 80000, 14], [90000] * 3, [32767, 7232, 7], *[[1] * 3] * 3])


def test_a_side_that_is_proved_never_to_run_need_not_trace():
    @jit
    def kernel(y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                y[i] = i if i < 4 else [][0]

    kernel(y := zeros(4, dtype="int32"))
    same(y, range(4))


@every_mode
@pytest.mark.parametrize("limit", [4, 3], ids=["proved", "tested"])
def test_an_int32_stays_one_where_its_value_is_worked_out(mode, limit):
    @jit
    def kernel(u: T.Tensor((4,), "uint32"), b: T.Tensor((4,), "uint8"), y: T.Tensor((3, 4), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                one = T.int32(i < limit)
                shifted = b[i] << one
                y[0, i], y[1, i], y[2, i] = u[i] > -one, shifted, T.uint64(u[i]) < -one

    mode.run(kernel, np.full(4, 5, "uint32"), np.full(4, 200, "uint8"), y := zeros(3, 4, dtype="int64"))
    same(y[:, :3], [[0] * 3, [400] * 3, [1] * 3])


OVERFLOWS = {
    "a hash": (lambda s: (s * 1103515245 + 12345) % 1000, 468),
    "a hash's sign": (lambda s: s * 1103515245 > 0, 0),
    "a hash of a mask": (lambda s: (0xFFFF & s) * 1103515245, -865327877),
    "a hash of a maximum": (lambda s: T.max(s, 1) * 1103515245, -865327877),
    "a hash of a quotient": (lambda s: T.ceildiv(s, 1) * 1103515245, -865327877),
    "a sum that goes into 64 bits": (lambda s: s * 100000 * 100000 + 1, 70000000001),
    "a sum that is divided first": (lambda s: s * 100000 * 100000 // 8, 160065408),
    "a square": (lambda s: (s + 99999) * (s + 99999), 1411265444),
    "a power": (lambda s: s**20, -1199696159),
    "a shift": (lambda s: s << 30, -(2**30)),
    "a shift past the width": (lambda s: s << 63, 0),
    "a wide literal": (lambda s: s * 2654435769, 7 * 2654435769),
}


@every_mode
@pytest.mark.parametrize("blocks", [1, 2], ids=["proved", "computed"])
def test_an_int32_overflows_alike_whether_or_not_its_value_is_worked_out(mode, blocks):
    @jit
    def kernel(y: T.Tensor((blocks, 2, len(OVERFLOWS) + 1), "int64")):
        with T.Kernel(blocks, threads=1) as block:
            seed = block + 7
            for n, (function, _) in enumerate(OVERFLOWS.values()):
                y[block, 0, n], y[block, 1, n] = function(seed), function(block + 7)
            y[block, 0, -1], y[block, 1, -1] = int(min(seed, 7)) << 30, int(min(block + 7, 7)) << 30

    mode.run(kernel, y := zeros(blocks, 2, len(OVERFLOWS) + 1, dtype="int64"))
    same(y[0], [[*(value for _, value in OVERFLOWS.values()), -(2**30)]] * 2)


@every_mode
def test_a_sign_of_64_bits_as_a_subscript(mode):
    @jit
    def kernel(x: T.Tensor((128,), "uint16"), table: T.Tensor((97,), "int32"), y: T.Tensor((128,), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(128):
                scaled = 4294967295 * x[i]
                sign = -scaled >> 63
                y[i] = table[sign & 63]

    mode.run(kernel, np.arange(128, dtype="uint16"), np.arange(97, dtype="int32"), y := zeros(128, dtype="int64"))
    same(y, [0] + [63] * 127)


@every_mode
def test_the_low_bits_of_the_least_int64s_as_a_subscript(mode):
    least = -(2**63)

    @jit
    def kernel(x: T.Tensor((3,), "int64"), table: T.Tensor((4,), "int32"), y: T.Tensor((2, 3), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(3):
                y[0, i] = table[T.min(least + 1, x[i]) & 3]
                y[1, i] = table[T.min(least + 1, x[1]) & 3]

    table = np.array([10, 11, 12, 13], "int32")
    mode.run(kernel, np.array([least, least + 1, 7], "int64"), table, y := zeros(2, 3, dtype="int32"))
    same(y, [[10, 11, 11], [11, 11, 11]])
