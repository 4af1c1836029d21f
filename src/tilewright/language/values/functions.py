"""Functions of scalars. Mathematical ones keep a float's dtype, and take an integer as float32."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.ir import arithmetic
from tilewright.ir.arithmetic import apply
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, unsigned
from tilewright.ir.expr import Const
from tilewright.language import dtypes
from tilewright.language.builder import error
from tilewright.language.control.branches import Select
from tilewright.language.keywords import to_flag
from tilewright.language.values.scalars import (
    Integer,
    Operand,
    Scalar,
    binary,
    convert,
    is_scalar,
    keeping_kind,
    operate,
    promote_to_float,
    type_of,
    unwrap,
    wrap,
)
from tilewright.language.values.vectors import each_lane, is_vector, reinterpreted

_ROUNDINGS = {"ties-to-even": "round", "ties-away-from-zero": "round_away"}


def _are_ints(*values: Any) -> bool:
    return all(hasattr(value, "__index__") and not isinstance(value, Scalar) for value in values)


def _truncated(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _binary(name: str, on_ints: Callable[[int, int], int], a: Any, b: Any) -> Any:
    """Python integers give a Python integer, so that host code can use the same functions."""
    return keeping_kind(on_ints(operator.index(a), operator.index(b)), a, b) if _are_ints(a, b) else binary(name, a, b)


def floordiv(a: Integer, b: Integer) -> Any:
    """`a // b`, which rounds toward minus infinity."""
    return _binary("floordiv", operator.floordiv, a, b)


def floormod(a: Integer, b: Integer) -> Any:
    """`a % b`, which has the sign of `b`."""
    return _binary("floormod", operator.mod, a, b)


def ceildiv(a: Integer, b: Integer) -> Any:
    """`(a + b - 1) // b`: how many tiles of `b` cover `a`. Also for host code."""
    return floordiv(a + (b - 1), b)


def align_up(a: Integer, b: Integer) -> Any:
    """The least multiple of `b` that is not below `a`. Also for host code."""
    return ceildiv(a, b) * b


def truncdiv(a: Integer, b: Integer) -> Any:
    """The quotient rounded toward zero, as in C."""
    return _binary("truncdiv", _truncated, a, b)


def truncmod(a: Integer, b: Integer) -> Any:
    """The remainder with the sign of `a`, as in C."""
    return _binary("truncmod", lambda x, y: x - _truncated(x, y) * y, a, b)


def min(a: Operand, b: Operand, *more: Operand) -> Any:
    """The smallest operand. A NaN is ignored."""
    least = _binary("min", builtins.min, a, b)
    return min(least, *more) if more else least


def max(a: Operand, b: Operand, *more: Operand) -> Any:
    """The largest operand. A NaN is ignored."""
    most = _binary("max", builtins.max, a, b)
    return max(most, *more) if more else most


def clamp(x: Operand, min_val: Operand, max_val: Operand) -> Any:
    """`min(max(x, min_val), max_val)`."""
    return min(max(x, min_val), max_val)


def abs(x: Operand) -> Any:
    """The absolute value."""
    return builtins.abs(x) if _are_ints(x) else operate("abs", x)


def bitwise_and(a: Integer, b: Integer) -> Any:
    """`a & b`."""
    return a & b


def bitwise_or(a: Integer, b: Integer) -> Any:
    """`a | b`."""
    return a | b


def bitwise_xor(a: Integer, b: Integer) -> Any:
    """`a ^ b`."""
    return a ^ b


def bitwise_not(x: Integer) -> Any:
    """`~x`."""
    return ~x


def shift_left(x: Integer, count: Integer) -> Any:
    """`x << count`."""
    return x << count


def shift_right(x: Integer, count: Integer) -> Any:
    """`x >> count`, which keeps the sign of a signed type."""
    return x >> count


def _bit_count(name: str, x: Integer) -> Scalar:
    if not (value := unwrap(x)).dtype.is_integer:
        raise error(f"T.{name} needs an integer, not {value.dtype}")
    return wrap(apply(name, value))


def popcount(x: Integer) -> Scalar:
    """How many bits are set."""
    return _bit_count("popcount", x)


def clz(x: Integer) -> Scalar:
    """How many zero bits come before the highest one."""
    return _bit_count("clz", x)


def __ffs(value: Integer) -> Scalar:
    """The place of the lowest bit that is set, counted from 1, or 0 if none is."""
    if not (dtype := type_of(value)).is_integer:
        raise error(f"T.__ffs needs an integer, not {dtype}")
    bits = cast(value, unsigned(builtins.max(dtype.bits, 32)))
    return bits.dtype.bits - clz(bits & -bits)


def __fns(mask: Integer, base: Integer, offset: Integer) -> Scalar:
    """The place of set bit number `offset`, counted up from bit `base`, or down if negative; all ones without one."""
    if not _are_integers(mask, base, offset):
        raise error("T.__fns needs integers")
    return wrap(arithmetic.cast(apply("fns", *(convert(part, INT32) for part in (mask, base, offset))), UINT32))


def cast(value: Operand, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Scalar:
    """Converts. Floats truncate to integers and round to even when narrowed; float8 saturates.

    With `round="rn"`, a conversion to tfloat32 rounds to its 10 bits, and with `sat` stops at its largest value.
    """
    target, saturates = dtypes.dtype(dtype), to_flag(sat, "sat")
    if round == "rs" or rbits is not None:
        raise error("stochastic rounding needs instructions newer than Hopper", "add the random bits before a cast")
    if round not in ("", "rn") or (round and not target._ir.is_float):
        raise error(f"a conversion to {target} cannot round by {round!r}", "use T.floor, T.ceil or T.round first")
    if not saturates and target._ir.is_float and target.bits <= 8:
        raise error(f"a conversion to {target} always saturates", "leave `sat` out")
    return _to_tf32(target(value), saturates) if round and target is dtypes.tfloat32 else target(value)


def _to_tf32(value: Any, saturates: bool) -> Any:
    if is_vector(value):
        return each_lane(_to_tf32, value, saturates)
    bits, largest = reinterpret(value, UINT32), (2 - 2.0**-10) * 2.0**127
    rounded = reinterpret((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000, FLOAT32)
    return Select(isnan(value), value, clamp(rounded, -largest, largest) if saturates else rounded)


def Cast(dtype: Any, value: Operand) -> Scalar:
    """`T.cast`, with the dtype first."""
    return dtypes.dtype(dtype)(value)


def reinterpret(value: Any, dtype: Any) -> Scalar:
    """The same bits as another dtype of the same width. The arguments may come in either order."""
    if not (is_scalar(value) or is_vector(value)):
        value, dtype = dtype, value
    if is_vector(value) or dtypes.dtype(dtype).lanes > 1:
        return reinterpreted(Scalar(unwrap(value)) if is_scalar(value) else value, dtypes.dtype(dtype), reinterpret)
    bits, target = unwrap(value), dtypes.to_ir(dtype)
    if bits.dtype.bits != target.bits:
        widths = f"{bits.dtype} has {bits.dtype.bits} bits and {target} has {target.bits}"
        raise error(f"T.reinterpret keeps the bits, but {widths}", "convert to an integer of the right width first")
    if isinstance(bits, Const) and not target.is_float:
        return Scalar(Const(bits.dtype.to_bits(bits.value), target))
    return wrap(arithmetic.reinterpret(bits, target))


def infinity(dtype: Any) -> Scalar:
    """Positive infinity; the largest value of a type that has none."""
    held = dtypes.to_ir(dtype)
    return Scalar(Const(math.inf if held.has_infinity else held.largest, held))


def max_value(dtype: Any) -> Scalar:
    """The largest finite value."""
    held = dtypes.to_ir(dtype)
    return Scalar(Const(held.largest, held))


def min_value(dtype: Any) -> Scalar:
    """The most negative finite value."""
    held = dtypes.to_ir(dtype)
    return Scalar(Const(held.smallest, held))


def on_floats(name: str, *operands: Any) -> Any:
    if any(map(is_vector, operands)):
        return each_lane(partial(on_floats, name), *operands)
    return wrap(apply(name, *promote_to_float(*operands)))


def _are_integers(*operands: Operand) -> bool:
    return not any(type_of(operand).is_float for operand in operands)


def _rounding(name: str, x: Operand) -> Scalar:
    return on_floats(name, x) if type_of(x).is_float else +x if isinstance(x, Scalar) else Scalar(unwrap(x))


def _test(name: str, x: Operand) -> Scalar:
    return on_floats(name, x) if type_of(x).is_float else Scalar(Const(name == "isfinite", BOOL))


def pow(x: Operand, y: Operand) -> Scalar:
    """`x ** y`. A constant integer power is repeated multiplication, and integers give an integer."""
    return binary("pow", x, y)


def sigmoid(x: Operand) -> Scalar:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-Scalar(promote_to_float(x)[0])))


def fma(a: Operand, b: Operand, c: Operand) -> Scalar:
    """`a * b + c`, rounded once."""
    return binary("add", binary("mul", a, b), c) if _are_integers(a, b, c) else on_floats("fma", a, b, c)


def exp(x: Operand) -> Scalar:
    """e to the power `x`."""
    return on_floats("exp", x)


def exp2(x: Operand) -> Scalar:
    """2 to the power `x`."""
    return on_floats("exp2", x)


def exp10(x: Operand) -> Scalar:
    """10 to the power `x`."""
    return on_floats("exp10", x)


def expm1(x: Operand) -> Scalar:
    """`exp(x) - 1`, accurate near zero."""
    return on_floats("expm1", x)


def log(x: Operand) -> Scalar:
    """The natural logarithm."""
    return on_floats("log", x)


def log2(x: Operand) -> Scalar:
    """The logarithm to base 2."""
    return on_floats("log2", x)


def log10(x: Operand) -> Scalar:
    """The logarithm to base 10."""
    return on_floats("log10", x)


def log1p(x: Operand) -> Scalar:
    """`log(1 + x)`, accurate near zero."""
    return on_floats("log1p", x)


def sqrt(x: Operand) -> Scalar:
    """The square root."""
    return on_floats("sqrt", x)


def rsqrt(x: Operand) -> Scalar:
    """`1 / sqrt(x)`."""
    return on_floats("rsqrt", x)


def sin(x: Operand) -> Scalar:
    """The sine of `x` radians."""
    return on_floats("sin", x)


def cos(x: Operand) -> Scalar:
    """The cosine of `x` radians."""
    return on_floats("cos", x)


def tan(x: Operand) -> Scalar:
    """The tangent of `x` radians."""
    return on_floats("tan", x)


def asin(x: Operand) -> Scalar:
    """The inverse sine."""
    return on_floats("asin", x)


def acos(x: Operand) -> Scalar:
    """The inverse cosine."""
    return on_floats("acos", x)


def atan(x: Operand) -> Scalar:
    """The inverse tangent."""
    return on_floats("atan", x)


def sinh(x: Operand) -> Scalar:
    """The hyperbolic sine."""
    return on_floats("sinh", x)


def cosh(x: Operand) -> Scalar:
    """The hyperbolic cosine."""
    return on_floats("cosh", x)


def tanh(x: Operand) -> Scalar:
    """The hyperbolic tangent."""
    return on_floats("tanh", x)


def asinh(x: Operand) -> Scalar:
    """The inverse hyperbolic sine."""
    return on_floats("asinh", x)


def acosh(x: Operand) -> Scalar:
    """The inverse hyperbolic cosine."""
    return on_floats("acosh", x)


def atanh(x: Operand) -> Scalar:
    """The inverse hyperbolic tangent."""
    return on_floats("atanh", x)


def erf(x: Operand) -> Scalar:
    """The error function."""
    return on_floats("erf", x)


def atan2(y: Operand, x: Operand) -> Scalar:
    """The angle of the point (`x`, `y`)."""
    return on_floats("atan2", y, x)


def fmod(x: Operand, y: Operand) -> Scalar:
    """The remainder of `x / y`, with the sign of `x`."""
    return binary("truncmod", x, y) if _are_integers(x, y) else on_floats("fmod", x, y)


def copysign(x: Operand, y: Operand) -> Scalar:
    """The magnitude of `x` with the sign of `y`."""
    if _are_integers(x, y):
        return Select(binary("lt", y, 0), -operate("abs", x), operate("abs", x))
    return on_floats("copysign", x, y)


def hypot(x: Operand, y: Operand) -> Scalar:
    """`sqrt(x * x + y * y)`, with no overflow on the way."""
    return on_floats("hypot", x, y)


def ldexp(x: Operand, exponent: Integer) -> Scalar:
    """`x * 2**exponent`, rounded once."""
    if type_of(exponent).is_float:
        raise error(f"the exponent of T.ldexp must be an integer, not {type_of(exponent)}", "use x * T.exp2(exponent)")
    (value,) = promote_to_float(x)
    wide = value.dtype if value.dtype.bits >= 32 else FLOAT32
    count = convert(clamp(exponent, 0 if type_of(exponent).kind == "uint" else -4096, 4096), wide)
    return wrap(arithmetic.cast(apply("ldexp", arithmetic.cast(value, wide), count), value.dtype))


def nextafter(x: Operand, y: Operand) -> Scalar:
    """The float next to `x`, on the side of `y`. It has the dtype of `x`."""
    start = Scalar(promote_to_float(x)[0])
    if start.dtype.bits < 16:
        raise error(f"T.nextafter needs a float of 16 bits or more, not {start.dtype}")
    word, rises = unsigned(start.dtype.bits), start < y
    step = Select(start == 0, Select(rises, 1, 1 - 2 ** (word.bits - 1)), Select(rises == (start > 0), 1, -1))
    bits = Select(start == 0, cast(0, word), reinterpret(start, word)) + cast(step, word)
    moved = reinterpret(cast(bits, word), start.dtype)
    return Select(rises | (start > y), moved, Select(isnan(start), start, cast(y, start.dtype)))


def clamp_symmetric(x: Any, limit: Any) -> Any:
    """`x`, kept from `-limit` to `limit`, in its own dtype. A NaN in either gives a NaN."""
    if is_vector(x):
        return each_lane(clamp_symmetric, x, limit)
    (value,) = promote_to_float(x)
    return wrap(apply("copysign", apply("min_nan", apply("abs", value), convert(limit, value.dtype)), value))


def floor(x: Operand) -> Scalar:
    """Rounds down, keeping the dtype."""
    return _rounding("floor", x)


def ceil(x: Operand) -> Scalar:
    """Rounds up, keeping the dtype."""
    return _rounding("ceil", x)


def trunc(x: Operand) -> Scalar:
    """Rounds toward zero, keeping the dtype."""
    return _rounding("trunc", x)


def round(x: Operand, rounding_mode: str = "ties-to-even") -> Scalar:
    """Rounds to the nearest whole number, keeping the dtype. The other mode is "ties-away-from-zero"."""
    if rounding_mode not in _ROUNDINGS:
        raise error(f"the rounding mode must be {' or '.join(map(repr, _ROUNDINGS))}, not {rounding_mode!r}")
    return _rounding(_ROUNDINGS[rounding_mode], x)


def isnan(x: Operand) -> Scalar:
    """Whether `x` is a NaN."""
    return _test("isnan", x)


def isinf(x: Operand) -> Scalar:
    """Whether `x` is infinite."""
    return _test("isinf", x)


def isfinite(x: Operand) -> Scalar:
    """Whether `x` is neither infinite nor a NaN."""
    return _test("isfinite", x)
