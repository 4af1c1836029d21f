"""The CUDA text of the scalar operators and conversions.

Operands arrive as text that needs no parentheses, and results leave the same way. Floats narrower than 32 bits are
enums of their bits, since their C++ types would need a header.
"""

from __future__ import annotations

import math

from tilewright.ir import dtypes, ranges
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.expr import Expr, Op
from tilewright.isa.base import Writer

NARROW_FLOATS = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
    dtypes.FLOAT4_E2M1: "e2m1",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "truncdiv": "/", "truncmod": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBRARY_NAMES = {"abs": "fabs", "min": "fmin", "max": "fmax", "round": "rint"}
_APPROXIMATE = {"fast_exp2": "ex2.approx.ftz", "fast_log2": "lg2.approx.ftz", "fast_rcp": "rcp.approx.ftz"}
_APPROXIMATE |= {"fast_tanh": "tanh.approx"}


def operator(out: Writer, op: Expr, operands: list[str]) -> str:
    """Any operator on values. Index arithmetic is the printer's own, since it has no fixed width."""
    assert isinstance(op, Op)
    name, dtype = op.name, op.args[-1].dtype
    if name == "select":
        return "({} ? {} : {})".format(*operands)
    if name in ("cast", "reinterpret"):
        return (convert if name == "cast" else reinterpret)(out, operands[0], dtype, op.dtype)
    if dtype is BOOL and name in ("and", "or", "not"):
        return f"(!{operands[0]})" if name == "not" else f"({f' {_INFIX[name] * 2} '.join(operands)})"
    if dtype in NARROW_FLOATS:
        text = _float(out, name, FLOAT32, [convert(out, operand, dtype, FLOAT32) for operand in operands])
        return text if op.dtype is BOOL else convert(out, text, FLOAT32, dtype)
    return _float(out, name, dtype, operands) if dtype.is_float else _integer(out, op, dtype, operands)


def _float(out: Writer, name: str, dtype: DType, operands: list[str]) -> str:
    listed, single = ", ".join(operands), dtype is FLOAT32
    if name in _INFIX:
        return f"({f' {_INFIX[name]} '.join(operands)})"
    if name == "neg":
        return f"(-{listed})"
    if name in ("isnan", "isinf", "isfinite"):
        return f"(bool){name}({listed})"
    if name.endswith("_nan"):
        c_type, plain = out.type(dtype), _float(out, name[:3], dtype, ["a", "b"])
        body = f"TW_INLINE {c_type} $NAME({c_type} a, {c_type} b) {{ return a != a ? a : b != b ? b : {plain}; }}"
        return f"{out.helper(name, body)}({listed})"
    if name.startswith("ieee_"):
        return f"__{'f' if single else 'd'}{name[5:]}_rn({listed})"
    if name in _APPROXIMATE:
        body = f'float y; asm("{_APPROXIMATE[name]}.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;'
        return f"{out.helper(name, f'TW_INLINE float $NAME(float x) {{ {body} }}')}({listed})"
    if name.startswith("fast_"):
        return f"__{name[5:]}f({listed})"
    return f"{_LIBRARY_NAMES.get(name, name)}{'f' * single}({listed})"


def _integer(out: Writer, op: Op, dtype: DType, operands: list[str]) -> str:
    name, listed, c_type = op.name, ", ".join(operands), out.type(dtype)
    if op.dtype is BOOL and dtype is not BOOL:
        return f"({f' {_INFIX[name]} '.join(operands)})"
    if name in ("popcount", "clz"):
        bits = convert(out, listed, dtype, dtypes.unsigned(dtype.bits))
        count = f"__{name[:4]}{'ll' * (dtype.bits == 64)}({bits})"
        return f"({count} - {32 - dtype.bits})" if name == "clz" and dtype.bits < 32 else count
    exact = ranges.without_wrapping(name, op.args)
    may_wrap = not (exact and dtype.smallest <= exact[0] and exact[1] <= dtype.largest)
    if may_wrap and name in ("add", "sub", "mul", "neg", "shl") and (dtype.kind == "int" or dtype.bits < 32):
        # Signed overflow is undefined in C++, and narrow operands are promoted to a signed type.
        operands = [f"({out.type(dtypes.unsigned(max(dtype.bits, 32)))}){operand}" for operand in operands]
    elif dtype.bits >= 32:
        c_type = ""
    if name in ("floordiv", "floormod"):
        text = floor_division(out, name, out.type(dtype), operands, min(arg.low for arg in op.args) >= 0)
    elif name in ("shl", "shr") and not 0 <= op.args[1].low <= op.args[1].high < max(dtype.bits, 32):
        text = f"{_any_shift(out, name)}({', '.join(operands)})"
    elif name in _INFIX:
        text = f"({f' {_INFIX[name]} '.join(operands)})"
    elif name in ("neg", "not"):
        text = f"({'-' if name == 'neg' else '~'}{operands[0]})"
    else:
        text = listed if name == "abs" and dtype.kind != "int" else f"{name[:3]}({listed})"
    return convert(out, text, INT32, dtype) if dtype.bits < 8 else f"({c_type}){text}" if c_type else text


def _any_shift(out: Writer, name: str) -> str:
    """C++ leaves a shift undefined once its count reaches the width. Here all bits are then shifted out."""
    gone = "0" if name == "shl" else "x >> (8 * sizeof(x) - 1) >> 1"
    definition = (
        "template <class Int> TW_INLINE Int $NAME(Int x, unsigned long long count) {\n"
        f"    return count < 8 * sizeof(x) ? x {_INFIX[name]} count : {gone};\n}}"
    )
    return out.helper(name, definition)


def floor_division(out: Writer, name: str, c_type: str, operands: list[str], natural: bool) -> str:
    """`floordiv` or `floormod`. C rounds toward zero, which agrees only on `natural` numbers."""
    if natural:
        return f"({(' / ' if name == 'floordiv' else ' % ').join(operands)})"
    result = "a / b - adjust" if name == "floordiv" else "a % b + (adjust ? b : 0)"
    definition = (
        "template <class Int> TW_INLINE Int $NAME(Int a, Int b) {\n"
        f"    const bool adjust = a % b != 0 && (a < 0) != (b < 0);\n    return {result};\n}}"
    )
    return f"{out.helper(name, definition)}<{c_type}>({', '.join(operands)})"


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
    return text if source is target else f"({out.type(target)}){text}"


def convert(out: Writer, text: str, source: DType, target: DType) -> str:
    if source is target:
        return text
    if source in NARROW_FLOATS:
        return convert(out, f"{_widening(out, source)}({text})", FLOAT32, target)
    if target in NARROW_FLOATS:
        return f"{_narrowing(out, target)}({convert(out, text, source, FLOAT32)})"
    if source.is_float and target.is_integer:
        if target.bits >= 32:
            kind = {"int32": "int", "uint32": "uint", "uint64": "ull"}.get(target, "ll")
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
    elif dtype is FLOAT16:
        body = f'float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"({bits})); return y;'
    elif dtype is dtypes.FLOAT8_E5M2:
        body = f"return {_widening(out, FLOAT16)}({out.type(FLOAT16)}({bits} << 8));"
    else:
        # The same bits in a float16 are a power of two too small, subnormals included.
        sign, scale = 1 << (dtype.bits - 1), 2.0 ** (FLOAT16.exponent_bias - dtype.exponent_bias)
        moved = f"({bits} & {sign:#x}) << {16 - dtype.bits} | ({bits} & {sign - 1:#x}) << {10 - dtype.mantissa_bits}"
        nan = f"({bits} & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : " * (dtype is dtypes.FLOAT8_E4M3)
        body = f"return {nan}{_widening(out, FLOAT16)}({out.type(FLOAT16)}({moved})) * {scale}f;"
    return out.helper(f"from_{name}", f"TW_INLINE float $NAME({name} x) {{ {body} }}")


def _narrowing(out: Writer, dtype: DType) -> str:
    name, features = out.type(dtype), out.arch.features
    if dtype is FLOAT16 or (dtype is BFLOAT16 and "cvt_bf16" in features):
        body = (
            f'unsigned short y; asm("cvt.rn.{NARROW_FLOATS[dtype]}.f32 %0, %1;" : "=h"(y) : "f"(x)); return {name}(y);'
        )
    elif dtype is BFLOAT16:
        rounded = "(y + 0x7fff + (y >> 16 & 1)) >> 16"
        body = f"const unsigned y = __float_as_uint(x); return {name}(x != x ? 0x7fff : {rounded});"
    elif dtype.bits == 8 and "cvt_fp8" in features:
        pair = f"cvt.rn.satfinite.{NARROW_FLOATS[dtype]}x2.f32 %0, %1, %1;"
        body = f'unsigned short y; asm("{pair}" : "=h"(y) : "f"(x)); return {name}(y & 0xff);'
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
