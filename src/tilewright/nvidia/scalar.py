"""Values in CUDA: constants, conversions, and the texts of `ir.operators`, guarded where C++ means something else.

Operands arrive as text that needs no parentheses, and results leave the same way. Floats narrower than 32 bits are
enums of their bits, since their C++ types would need a header.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.ir import dtypes, ranges
from tilewright.ir.arithmetic import fits
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT16, INT32, INT64, DType
from tilewright.ir.expr import Const, Expr, Op
from tilewright.ir.operators import DIVISIONS, OPERATORS, SYMBOLS, operator_on
from tilewright.nvidia.base import Writer

NARROW_FLOATS = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
    dtypes.FLOAT8_E8M0: "e8m0",
    dtypes.FLOAT4_E2M1: "e2m1",
}
HALF_OPERATORS = {
    **{name: name for name in ("neg", "abs", "min", "max")},
    **{f"{name}_nan": f"{name}.NaN" for name in ("min", "max")},
    **{f"{prefix}{name}": f"{name}.rn" for name in ("add", "sub", "mul") for prefix in ("", "ieee_")},
    "fma": "fma.rn",
}
"""Those that have an instruction for 16-bit floats. With `.rn`, ptxas fuses none of them."""
_MAY_NEGATE = ("neg", "abs", "add", "sub", "mul", "pow", "floordiv", "truncdiv")
_Operand = TypeVar("_Operand")
_CONVERSION_NAMES = {"int32": "int", "uint32": "uint", "int64": "ll", "index": "ll", "uint64": "ull"}


def operator(out: Writer, op: Expr, operands: list[str]) -> str:
    """Any operator on values. Index arithmetic is the printer's own, since it has no fixed width."""
    assert isinstance(op, Op)
    name, dtype = op.name, op.args[-1].dtype
    if name == "select":
        return "({} ? {} : {})".format(*operands)
    if name == "cast":
        return cast(out, operands[0], op.args[0], op.dtype)
    if name == "reinterpret":
        return reinterpret(out, operands[0], dtype, op.dtype)
    if dtype is BOOL and name in ("and", "or", "not"):
        return f"(!{operands[0]})" if name == "not" else f"({f' {SYMBOLS[name] * 2} '.join(operands)})"
    if dtype.is_float and dtype.bits == 16 and name in HALF_OPERATORS and "cvt_bf16" in out.arch.features:
        _, instruction, given = half_instruction(name, dtype, operands, lambda bits: f"{out.type(dtype)}({bits:#x})")
        return inline_ptx(out, instruction, dtype, [dtype] * len(given), given)
    if dtype in NARROW_FLOATS:
        singles = [convert(out, operand, dtype, FLOAT32) for operand in operands]
        text = f"{_odd_fma(out)}({', '.join(singles)})" if name == "fma" else _plain(out, name, FLOAT32, singles)
        if dtype is dtypes.FLOAT8_E5M2 and op.dtype is dtype:
            return f"{_keeping_infinity(out)}({text})"
        return text if op.dtype is BOOL else convert(out, text, FLOAT32, dtype)
    return _plain(out, name, dtype, operands) if dtype.is_float else _integer(out, op, dtype, operands)


def half_instruction(
    name: str, dtype: DType, operands: Sequence[_Operand], constant: Callable[[int], _Operand]
) -> tuple[str, str, Sequence[_Operand]]:
    """The operator that does its work, that one's instruction, and its operands. `constant` makes one from its bits."""
    if dtype is BFLOAT16 and HALF_OPERATORS[name] in ("add.rn", "sub.rn", "mul.rn"):  # which only Hopper has
        (a, b), (one, minus_one, zero) = operands, (constant(dtype.to_bits(x)) for x in (1.0, -1.0, -0.0))
        operands = {"add": (a, one, b), "sub": (b, minus_one, a), "mul": (a, b, zero)}[name.removeprefix("ieee_")]
        name = "fma"
    return name, f"{HALF_OPERATORS[name]}.{NARROW_FLOATS[dtype]}", operands


def inline_ptx(out: Writer, instruction: str, result: DType, types: Sequence[DType], operands: Sequence[str]) -> str:
    """A call of a helper that is one instruction, with no effect but its result. A literal operand may follow it."""
    instruction, *literal = instruction.split()

    def register(dtype: DType) -> tuple[str, str]:
        return (
            ("f", "float") if dtype is FLOAT32 else ("h", "unsigned short") if dtype.bits == 16 else ("r", "unsigned")
        )

    parameters, inputs = [], []
    for name, dtype in zip("abc", types):
        letter, c_type = register(dtype)
        parameters.append(f"{out.type(dtype)} {name}")
        inputs.append(f'"{letter}"({name if out.type(dtype) == c_type else f"({c_type}){name}"})')
    (letter, c_type), slots = register(result), ", ".join(f"%{number}" for number in range(len(types) + 1))
    slots = ", ".join((slots, *literal))
    value = "y" if out.type(result) == c_type else f"{out.type(result)}(y)"
    body = f'{c_type} y; asm("{instruction} {slots};" : "={letter}"(y) : {", ".join(inputs)}); return {value};'
    definition = f"TW_INLINE {out.type(result)} $NAME({', '.join(parameters)}) {{ {body} }}"
    return f"{out.helper(instruction.replace('.rn', '').replace('.', '_'), definition)}({', '.join(operands)})"


def _keeping_infinity(out: Writer) -> str:
    dtype = dtypes.FLOAT8_E5M2
    name, infinity = out.type(dtype), f"__float_as_uint(x) >> 24 & 0x80 | {dtype.to_bits(math.inf):#x}"
    body = f"return isinf(x) ? {name}({infinity}) : {_narrowing(out, dtype)}(x);"
    return out.helper(f"{name}_result", f"TW_INLINE {name} $NAME(float x) {{ {body} }}")


def _odd_fma(out: Writer) -> str:
    """Of the two floats around an inexact value, the odd one rounds to a narrower type as the value itself does."""
    body = "const float below = __fmaf_rd(a, b, c); return __float_as_uint(below) & 1 ? below : __fmaf_ru(a, b, c);"
    return out.helper("odd_fma", f"TW_INLINE float $NAME(float a, float b, float c) {{ {body} }}")


def _odd_float(out: Writer, source: DType) -> str:
    """The float32 nearest to zero, made odd if that is inexact. See `_odd_fma`."""
    c_type = out.type(source)
    kind = _CONVERSION_NAMES.get(source, "double")
    body = f"const float y = __{kind}2float_rz(x); return __uint_as_float(__float_as_uint(y) | (({c_type})y != x));"
    return out.helper(f"odd_from_{kind}", f"TW_INLINE float $NAME({c_type} x) {{ {body} }}")


def _plain(out: Writer, name: str, dtype: DType, operands: list[str]) -> str:
    """The table's text."""
    letters = {"f": "", "fd": "d", "ll": "ll"} if dtype.bits == 64 else {"f": "f", "fd": "f", "ll": ""}
    text = operator_on(name, dtype).cuda.format(*operands, **letters)
    if not text.endswith(";"):
        return text
    c_type = out.type(dtype)
    parameters = ", ".join(f"{c_type} {letter}" for letter in ("x", "ab", "abc")[len(operands) - 1])
    return f"{out.helper(name, f'TW_INLINE {c_type} $NAME({parameters}) {{ {text} }}')}({', '.join(operands)})"


def _integer(out: Writer, op: Op, dtype: DType, operands: list[str]) -> str:
    name, listed, c_type = op.name, ", ".join(operands), out.type(dtype)
    if op.dtype is BOOL and dtype is not BOOL:
        return _plain(out, name, dtype, operands)
    if OPERATORS[name].result is INT32:
        count = _plain(out, name, dtype, [convert(out, listed, dtype, dtypes.unsigned(dtype.bits))])
        return f"({count} - {32 - dtype.bits})" if name == "clz" and dtype.bits < 32 else count
    exact = ranges.without_wrapping(name, op.args)
    may_wrap = not (exact and dtype.smallest <= exact[0] and exact[1] <= dtype.largest)
    may_wrap = may_wrap or (name == "shl" and op.args[0].low < 0)
    if may_wrap and name in ("add", "sub", "mul", "neg", "shl") and (dtype.kind == "int" or dtype.bits < 32):
        # Signed overflow is undefined in C++, and narrow operands are promoted to a signed type.
        bits = dtypes.unsigned(max(dtype.bits, 32))
        operands = [
            constant(out, bits.convert(arg.value), bits) if isinstance(arg, Const) else f"({out.type(bits)}){operand}"
            for arg, operand in zip(op.args, operands)
        ]
    elif dtype.bits >= 32:
        c_type = ""
    if name in DIVISIONS:
        text = division(out, op, dtype if dtype.bits >= 32 else INT32, operands)
    elif name == "pow":
        text = f"{_power(out)}<{out.type(dtype)}>({listed})"
    elif name in ("shl", "shr") and not 0 <= op.args[1].low <= op.args[1].high < max(dtype.bits, 32):
        text = f"{_any_shift(out, name)}({', '.join(operands)})"
    elif name == "abs" and may_wrap and dtype.bits >= 32:
        body = "return x < 0 ? (Int)(0ull - x) : x;"
        text = f"{out.helper('abs', f'template <class Int> TW_INLINE Int $NAME(Int x) {{ {body} }}')}({listed})"
    else:
        text = listed if name == "abs" and dtype.kind != "int" else _plain(out, name, dtype, operands)
    if may_wrap and dtype.bits == 16 and name in _MAY_NEGATE:
        text = _kept_wide(out, text)
    return convert(out, text, INT32, dtype) if dtype.bits < 8 else f"({c_type}){text}" if c_type else text


def _kept_wide(out: Writer, text: str) -> str:
    """Keeps arithmetic in 32 bits until it is cut to 16. Where `neg.s16` of -32768 is widened, ptxas gives 32768."""
    definition = 'TW_INLINE int $NAME(int x) { asm("" : "+r"(x)); return x; }'
    return f"{out.helper('kept_wide', definition)}({text})"


def _power(out: Writer) -> str:
    definition = (
        "template <class Int> TW_INLINE Int $NAME(Int x, Int count) {\n"
        "    if (count < 0 && x != 1 && x != (Int)-1) return 0;\n"
        "    unsigned long long power = 1, factor = x;\n"
        "    for (unsigned long long left = count < 0 ? count & 1 : count; left; left >>= 1, factor *= factor)\n"
        "        power *= left & 1 ? factor : 1;\n"
        "    return (Int)power;\n}"
    )
    return out.helper("pow", definition)


def _any_shift(out: Writer, name: str) -> str:
    """C++ leaves a shift undefined once its count reaches the width. Here all bits are then shifted out."""
    gone = "0" if name == "shl" else "x >> (8 * sizeof(x) - 1) >> 1"
    definition = (
        "template <class Int> TW_INLINE Int $NAME(Int x, unsigned long long count) {\n"
        f"    return count < 8 * sizeof(x) ? x {SYMBOLS[name]} count : {gone};\n}}"
    )
    return out.helper(name, definition)


def division(out: Writer, op: Op, width: DType, operands: list[str]) -> str:
    """A quotient or remainder of integers. C++ leaves division by zero undefined, and `smallest / -1` too."""
    (top, by), c_type, is_quotient = op.args, out.type(width), op.name.endswith("div")
    is_natural = top.low >= 0 and by.low >= 0
    may_be_zero = by.low <= 0 <= by.high
    may_overflow = width.kind == "int" and top.low == width.smallest and by.low <= -1 <= by.high
    floors = op.name.startswith("floor") and not is_natural

    def plain(a: str, b: str) -> str:
        if is_natural and width.kind == "int":  # unsigned division is the shorter
            return f"({c_type})((unsigned {c_type}){a} {'/' if is_quotient else '%'} {b})"
        return f"({a} {'/' if is_quotient else '%'} {b})"

    if not (may_be_zero or may_overflow or floors):
        return plain(*operands)
    special = " || ".join(["b == 0"] * may_be_zero + ["b == -1"] * may_overflow)
    lines = [f"const {c_type} by = {f'{special} ? 1 : b' if special else 'b'};"]
    result = plain("a", "by")
    if floors:
        lines.append("const bool adjust = a % by != 0 && (a < 0) != (by < 0);")
        result += " - adjust" if is_quotient else " + (adjust ? by : 0)"
    if special and is_quotient:
        lines.append(f"const {c_type} quotient = {result};")
        result = f"{special} ? ({c_type})((unsigned {c_type})a * b) : quotient" if may_overflow else "b ? quotient : 0"
    body = "".join(f"\n    {line}" for line in (*lines, f"return {result};"))
    definition = f"TW_INLINE {c_type} $NAME({c_type} a, {c_type} b) {{{body}\n}}"
    return f"{out.helper(op.name, definition)}({', '.join(operands)})"


def constant(out: Writer, value: float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype in NARROW_FLOATS:
        return f"{out.type(dtype)}({dtype.to_bits(value):#x})"
    if dtype.is_float and not math.isfinite(value):
        bits = dtypes.unsigned(dtype.bits)
        return reinterpret(out, f"{dtype.to_bits(value):#x}{'ull' if dtype is FLOAT64 else 'u'}", bits, dtype)
    if dtype.is_float:
        digits = next(f"{value:.{n}g}" for n in (6, 9, 17) if dtype.convert(float(f"{value:.{n}g}")) == value)
        text = digits + ".0" * digits.lstrip("-").isdigit() + "f" * (dtype is FLOAT32)
    else:
        suffix = "u" * (dtype.kind == "uint" and dtype.bits >= 32) + "ll" * (dtype.bits == 64)
        # The most negative value has no literal.
        text = f"{value + 1}{suffix} - 1" if value == dtype.smallest < 0 else f"{value}{suffix}"
    text = f"({text})" if text.startswith("-") else text
    return f"({out.type(dtype)}){text}" if dtype.bits < 32 else text


def reinterpret(out: Writer, text: str, source: DType, target: DType) -> str:
    if source in (FLOAT32, FLOAT64):
        text = f"__float_as_uint({text})" if source is FLOAT32 else f"(unsigned long long)__double_as_longlong({text})"
        source = dtypes.unsigned(source.bits)
    if target in (FLOAT32, FLOAT64):
        return f"__uint_as_float({text})" if target is FLOAT32 else f"__longlong_as_double({text})"
    if target.bits < 8:
        return f"({out.type(target)}){convert(out, f'(int){text}', INT32, dtypes.UINT4 if target.is_float else target)}"
    if target is INT16 and source is dtypes.UINT16:
        text = _kept_wide(out, text)
    return text if source is target else f"({out.type(target)}){text}"


def cast(out: Writer, text: str, value: Expr, target: DType) -> str:
    """`convert`, with what the value's range allows."""
    if value.dtype.is_integer and target.is_float and target.bits <= 32 and value.dtype.bits < 32:
        # From a narrow register the conversion runs at a quarter of the rate.
        body = 'float y; asm("cvt.rn.f32.s32 %0, %1;" : "=f"(y) : "r"(x)); return y;'
        function = out.helper("from_int", f"TW_INLINE float $NAME(int x) {{ {body} }}")
        return convert(out, f"{function}({text})", FLOAT32, target)
    if value.dtype.is_integer and target in NARROW_FLOATS and max(-value.low, value.high) <= 2**24:
        return convert(out, f"(float){text}", FLOAT32, target)
    if target is INT16 and not value.dtype.is_float and not fits(value, INT16):
        return f"({out.type(target)}){_kept_wide(out, f'(int){text}')}"
    if value.dtype in (INT16, dtypes.UINT16) and target.bits > 16 and out.arch.capability >= (10, 0):
        # For Blackwell, NVRTC also narrows arithmetic whose operands it knows to have 16 bits.
        return convert(out, _kept_wide(out, text), INT32, target)
    return convert(out, text, stored_type(value), target)


def stored_type(expr: Expr) -> DType:
    """The type of the C++ value."""
    return expr.dtype if expr.dtype is not INDEX else INT32 if fits(expr, INT32) else INT64


def convert(out: Writer, text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    if source in NARROW_FLOATS:
        return convert(out, f"{_widening(out, source)}({text})", FLOAT32, target)
    if target in NARROW_FLOATS:
        # Of the integers that float32 rounds, only bfloat16 and e8m0 hold any.
        rounds = source is FLOAT64 or (target.largest > 2**24 and source.is_integer and source.bits >= 32)
        single = f"{_odd_float(out, source)}({text})" if rounds else convert(out, text, source, FLOAT32)
        return f"{_narrowing(out, target)}({single})"
    if source.is_float and target.is_integer:
        if target.bits >= 32:
            kind = _CONVERSION_NAMES[target]
            call = f"__{out.type(source)}2{kind}_rz"
            if source is FLOAT32 and target.bits == 32:
                return f"{call}({text})"
            # Conversions to or from 64 bits turn NaN into the sign bit.
            header = f"TW_INLINE {out.type(target)} $NAME({out.type(source)} x)"
            function = out.helper(f"{out.type(source)}_to_{kind}", f"{header} {{ return x == x ? {call}(x) : 0; }}")
            return f"{function}({text})"
        text = f"min(max({convert(out, text, source, INT32)}, {target.smallest}), {target.largest})"
    if target.bits < 8:
        text = f"((({text} & 15) ^ 8) - 8)" if target.kind == "int" else f"({text} & 15)"
    return f"({out.type(target)}){text}"


def _widening(out: Writer, dtype: DType) -> str:
    name, bits = out.type(dtype), "(unsigned short)x"
    if dtype is BFLOAT16:
        body = "return __uint_as_float((unsigned)x << 16);"
    elif dtype is dtypes.FLOAT8_E8M0:  # its least value is a subnormal, and its last a NaN
        body = "return __uint_as_float((unsigned)x << 23 | ((unsigned char)((int)x + 1) < 2) << 22);"
    elif dtype is FLOAT16:
        body = f'float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"({bits})); return y;'
    elif dtype is dtypes.FLOAT8_E5M2:
        body = f"return {_widening(out, FLOAT16)}({out.type(FLOAT16)}({bits} << 8));"
    elif dtype is dtypes.FLOAT8_E4M3 and "cvt_fp8" in out.arch.features:
        pair = inline_ptx(out, "cvt.rn.f16x2.e4m3x2", dtypes.UINT32, [dtypes.UINT16], [bits])
        body = f"return {_widening(out, FLOAT16)}({out.type(FLOAT16)}({pair} & 0xffff));"
    else:
        # The same bits in a float16 are a power of two too small, subnormals included.
        sign, scale = 1 << (dtype.bits - 1), 2.0 ** (FLOAT16.exponent_bias - dtype.exponent_bias)
        moved = f"({bits} & {sign:#x}) << {16 - dtype.bits} | ({bits} & {sign - 1:#x}) << {10 - dtype.mantissa_bits}"
        nan = f"({bits} & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : " * (dtype is dtypes.FLOAT8_E4M3)
        body = f"return {nan}{_widening(out, FLOAT16)}({out.type(FLOAT16)}({moved})) * {scale}f;"
    return out.helper(f"from_{name}", f"TW_INLINE float $NAME({name} x) {{ {body} }}")


def _narrowing(out: Writer, dtype: DType) -> str:
    name, features = out.type(dtype), out.arch.features
    if dtype is FLOAT16:
        body = f'unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return {name}(y);'
    elif dtype is BFLOAT16 and "cvt_bf16" in features:  # the form for one value runs at a quarter of the rate
        pair = inline_ptx(out, "cvt.rn.bf16x2.f32", dtypes.UINT32, [FLOAT32] * 2, ["0.0f", "x"])
        body = f"return {name}({pair} & 0xffff);"
    elif dtype is BFLOAT16:
        rounded = "(y + 0x7fff + (y >> 16 & 1)) >> 16"
        body = f"const unsigned y = __float_as_uint(x); return {name}(x != x ? 0x7fff : {rounded});"
    elif dtype is dtypes.FLOAT8_E8M0:
        code = "size > 0x7f800000u ? 0xffu : size <= 0x400000u ? 0u : min((size + 0x7fffffu) >> 23, 0xfeu)"
        body = f"const unsigned size = __float_as_uint(x) & 0x7fffffffu; return {name}({code});"
    elif dtype.bits == 8 and "cvt_fp8" in features:
        pair = f"cvt.rn.satfinite.{NARROW_FLOATS[dtype]}x2.f32 %0, %1, %1;"
        body = f'unsigned short y; asm("{pair}" : "=h"(y) : "f"(x)); return {name}(y & 0xff);'
    elif dtype is dtypes.FLOAT4_E2M1:
        # Its code is the least of four lines, which adding 2^23 rounds to even. A product's NaN has no sign.
        body = (
            "\n    const float half = __fmul_rn(x, 0.5f), size = fabsf(half), zero = 8388608.0f;"
            "\n    const float low = fminf(fmaf(size, 4.0f, zero), fmaf(size, 2.0f, zero + 2));"
            "\n    const float code = fminf(low, fminf(size + (zero + 4), zero + 7));"
            f"\n    return {name}(__float_as_uint(half) >> 28 & 8 | __float_as_uint(code) & 7);\n"
        )
    else:
        lowest, kept, sign = 1 - dtype.exponent_bias, dtype.mantissa_bits, 1 << (dtype.bits - 1)
        body = (
            f"\n    if (x != x) return {name}({sign - 1:#x});"
            f"\n    const float size = fminf(fabsf(x), {dtype.largest}f);"
            f"\n    const int exponent = max((__float_as_int(size) >> 23) - 127, {lowest});"
            f"\n    const int units = __float2int_rn(size * __int_as_float((127 + {kept} - exponent) << 23));"
            f"\n    const int sign = __float_as_int(x) < 0 ? {sign:#x} : 0;"
            f"\n    return {name}(sign | (((exponent - ({lowest})) << {kept}) + units));\n"
        )
    return out.helper(f"to_{name}", f"TW_INLINE {name} $NAME(float x) {{ {body} }}")
