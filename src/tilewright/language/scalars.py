"""Run-time numbers: Python's operators on them, and the rules of promotion."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, TypeAlias

from tilewright.ir import arithmetic
from tilewright.ir.arithmetic import apply, as_index, cast, fits
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INDEX, INT32, INT64, POINTER, UINT64, DType
from tilewright.ir.expr import Const, Expr, Op, Var
from tilewright.language import dtypes
from tilewright.language.builder import active, error

Operand: TypeAlias = "Scalar | int | float | bool"
Integer: TypeAlias = "Scalar | int"

LARGEST_EXPRESSION = 200
"""An intermediate of more nodes gets a `Let`, so that expressions stay shallow."""

LARGEST_TRANSPARENT = 60
"""A named integer of up to this many nodes gets no `Let`, so that analyses see through the name."""


def _operator(name: str, reflected: bool = False) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if not is_scalar(other):
            return NotImplemented
        return binary(name, other, self) if reflected else binary(name, self, other)

    return method


class Scalar:
    """A number that is known only when the kernel runs."""

    __slots__ = ("_expr", "_moment")
    __array_ufunc__ = None  # NumPy's numbers then leave operators to this class

    def __init__(self, expr: Expr) -> None:
        self._expr = expr
        self._moment = builder.now() if expr.buffers and (builder := active()) else None

    def _read(self) -> Expr:
        """An expression that, in the next statement, has the value that Python's order of evaluation gives."""
        if builder := active():
            self._expr = builder.as_of(self._expr, self._moment)
        return self._expr

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.from_ir(self._expr.dtype)

    @property
    def value(self) -> Any:
        """The Python number that a constant holds."""
        return self._constant("a Python number", None)

    def astype(self, dtype: Any) -> Scalar:
        """The value, converted."""
        return wrap(convert(self, dtypes.to_ir(dtype)))

    def _constant(self, wanted: str, fix: str | None) -> Any:
        if not isinstance(self._expr, Const):
            raise error(f"`{self}` is known only at run time, so it cannot be used as {wanted}", fix)
        return self._expr.value

    def __bool__(self) -> bool:
        expr = self._expr
        if isinstance(expr, Op) and expr.name in ("eq", "ne") and not active():
            return expr.name == "ne"  # host code asks whether a size is this very number
        fix = "branch on it in the kernel's own body, in a @T.macro, or with T.if_then_else"
        return bool(self._constant("a Python truth value", fix))

    def __index__(self) -> int:
        fix = "`range` makes a run-time loop; to index a Python list, loop over `list(range(...))`"
        return self._constant("a Python integer", fix).__index__()

    def __int__(self) -> int:
        return int(self._constant("a Python integer", "convert it with T.int32(x)"))

    def __float__(self) -> float:
        return float(self._constant("a Python float", "use T's functions, such as T.exp for math.exp"))

    def __hash__(self) -> int:
        return hash(self._expr.value) if isinstance(self._expr, Const) else id(self)

    def __repr__(self) -> str:
        return repr(self._expr.value) if isinstance(self._expr, Const) else show(self._expr)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __divmod__(self, other: Operand) -> tuple[Scalar, Scalar]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Scalar, Scalar]:
        return other // self, other % self

    def __round__(self) -> Scalar:
        value = self._read()
        return wrap(cast(apply("round", value), INT32) if value.dtype.is_float else value)

    def __pos__(self) -> Scalar:
        return wrap(self._read())

    def __neg__(self) -> Scalar:
        return wrap(apply("neg", _arithmetic(self._read())))

    def __abs__(self) -> Scalar:
        return wrap(apply("abs", _arithmetic(self._read())))

    def __invert__(self) -> Scalar:
        if (value := self._read()).dtype.is_float:
            raise error(f"`~` needs an integer or a bool, not {value.dtype}")
        return wrap(apply("not", value))


def show(expr: Expr) -> str:
    """An expression as a message quotes it."""
    text = repr(as_index(expr) if expr.dtype in (INT32, INT64) and not expr.buffers else expr)
    return text if len(text) < 60 else text[:56] + " ..."


def is_scalar(value: object) -> bool:
    return isinstance(value, (Scalar, int, float, Real))


def wrap(expr: Expr) -> Scalar:
    return Scalar(named("part", expr) if expr.size > LARGEST_EXPRESSION else expr)


def named(name: str, expr: Expr) -> Expr:
    """What a name stands for once `expr` is assigned to it."""
    builder = active()
    if builder is None or isinstance(expr, Const | Var) or expr.dtype is POINTER:
        return expr
    if not (expr.buffers or expr.dtype.is_float):
        if expr.size <= LARGEST_TRANSPARENT:
            return expr
        if expr.dtype in (INT32, INT64) and fits(exact := as_index(expr), expr.dtype):
            return cast(exact if exact.size <= LARGEST_TRANSPARENT else builder.let(name, exact), expr.dtype)
    return builder.let(name, expr)


def from_index(index: Expr, dtype: DType = INT32) -> Scalar:
    """An index or a size as programs see it."""
    return Scalar(cast(index, dtype if fits(index, dtype) else INT64))


def from_extent(extent: Expr) -> Integer:
    return extent.value if isinstance(extent, Const) else from_index(extent)


def _number(value: Any) -> int | float:
    if type(value) in (int, float, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    if hasattr(value, "_region"):
        raise error(f"`{value}` is a tile, where one number is needed", "index it, in a T.Parallel loop")
    raise error(f"a number is needed, not {type(value).__name__} {value!r:.60}")


def _literal_type(value: float) -> DType:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FLOAT32
    for dtype in (INT32, INT64, UINT64):
        if dtype.smallest <= value <= dtype.largest:
            return dtype
    raise error(f"{value} does not fit in 64 bits")


def unwrap(value: Any) -> Expr:
    """A scalar's expression; a literal has its own type."""
    if isinstance(value, Scalar):
        return value._read()
    number = _number(value)
    return Const(number, _literal_type(number))


def convert(value: Any, dtype: DType) -> Expr:
    if isinstance(value, Scalar):
        return cast(value._read(), dtype)
    return Const(float(value) if isinstance(value, str) and value in ("inf", "-inf", "nan") else _number(value), dtype)


def to_index(value: Any, what: str = "an index") -> Expr:
    if type(value) is int:
        return Const(value)
    if (expr := unwrap(value)).dtype.is_float or expr.dtype is POINTER:
        raise error(f"{what} must be an integer, but `{value}` is {expr.dtype}", "divide with //, or use T.int32(x)")
    return as_index(expr)


def to_int(value: Any, what: str) -> int:
    if not isinstance(index := to_index(value, what), Const):
        raise error(f"{what} must be known at compile time, but it is `{value}`")
    return index.value


def to_condition(value: Any) -> Expr:
    """Whether the value is not zero."""
    if not isinstance(value, Scalar):
        return arithmetic.TRUE if value else arithmetic.FALSE
    return value._read() if value._expr.dtype is BOOL else binary("ne", value, 0)._expr


def common_type(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if POINTER in (a, b):
        raise error("an address cannot be combined with a number", "take the address of the element you want")
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if BOOL in (a, b):
        return a if b is BOOL else b
    if a.bits != b.bits:
        return a if a.bits > b.bits else b
    if a.is_float:
        return FLOAT16 if BFLOAT16 in (a, b) else FLOAT32
    return a if a.kind == "uint" else b


def type_of(value: Any) -> DType:
    return value._expr.dtype if isinstance(value, Scalar) else _literal_type(_number(value))


def promote(*values: Any) -> list[Expr]:
    dtype = type_of(values[0])
    for value in values[1:]:
        dtype = common_type(dtype, type_of(value))
    return [convert(value, dtype) for value in values]


def promote_to_float(*values: Any) -> list[Expr]:
    return [operand if operand.dtype.is_float else cast(operand, FLOAT32) for operand in promote(*values)]


def _arithmetic(value: Expr) -> Expr:
    if value.dtype is POINTER:
        raise error("there is no arithmetic on addresses", "take the address of the element you want")
    return cast(value, INT32) if value.dtype is BOOL else value


_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_INTEGER_ONLY = {"floordiv": "//", "floormod": "%", "truncdiv": "T.truncdiv", "truncmod": "T.truncmod"}


def binary(name: str, left: Any, right: Any) -> Scalar:
    """An operator of the IR on two operands, promoted."""
    if name in _BITWISE:
        return wrap(_bitwise(name, left, right))
    if name == "pow":
        return _power(left, right)
    a, b = promote_to_float(left, right) if name == "div" else promote(left, right)
    if name in ("lt", "le", "eq", "ne"):
        return wrap(_compare(name, a, b))
    if name in _INTEGER_ONLY and a.dtype.is_float:
        raise error(f"`{_INTEGER_ONLY[name]}` needs integers, not {a.dtype}", "use T.floor(a / b) or T.fmod")
    return wrap(apply(name, _arithmetic(a), _arithmetic(b)))


def _bitwise(name: str, left: Any, right: Any) -> Expr:
    def adopt(literal: Any, other: Any) -> Any:
        if isinstance(literal, Scalar) or not isinstance(other, Scalar) or isinstance(_number(literal), float):
            return literal
        dtype = other._expr.dtype
        holds = dtype.is_integer and -(2 ** (dtype.bits - 1)) <= literal < 2**dtype.bits
        return Scalar(convert(literal, dtype)) if holds else literal

    a, b = promote(adopt(left, right), adopt(right, left))
    if a.dtype.is_float:
        raise error(f"`{_BITWISE[name]}` needs integers, not {a.dtype}", "get at a float's bits with T.reinterpret")
    if a.dtype is BOOL and name in ("and", "or", "xor"):
        return apply("ne" if name == "xor" else name, a, b)
    return apply(name, _arithmetic(a), _arithmetic(b))


def _compare(name: str, a: Expr, b: Expr) -> Expr:
    a, b = _arithmetic(a), _arithmetic(b)
    if a.dtype.is_integer and a.dtype is not UINT64 and (a.variables or b.variables):
        exact = as_index(a), as_index(b)
        if any(map(_counts_positions, exact)):
            return apply(name, *exact)
    return apply(name, a, b)


def _counts_positions(index: Expr) -> bool:
    """Whether a loop index or a size is part of the exact arithmetic, and not just inside a load or a cast."""
    if index.dtype is not INDEX:
        return False
    return isinstance(index, Var) or any(map(_counts_positions, index.args))


def _is_whole(base: Expr, count: Expr) -> bool:
    """Whether the power is surely an integer that its base's dtype holds."""
    if not (base.dtype.is_integer and count.dtype.is_integer and count.low >= 0 and count.high < 64):
        return False
    return max(-base.low, base.high) ** count.high <= base.dtype.largest


def _by_squaring(factor: Scalar, count: Scalar) -> Scalar:
    one = Const(1, factor._expr.dtype)
    result: Expr = one
    for bit in range(int(count._expr.high).bit_length()):
        chosen = arithmetic.select(to_condition((count >> bit) & 1), factor._read(), one)
        result, factor = apply("mul", result, chosen), factor * factor
    return wrap(result)


def _power(base: Any, exponent: Any) -> Scalar:
    count = unwrap(exponent)
    if not (isinstance(count, Const) and count.dtype.is_integer and count.value >= 0):
        if type(base) is int and base == 2 and count.dtype.is_integer and count.low >= 0:
            return binary("shl", 1, exponent)
        if _is_whole(unwrap(base), count):
            return _by_squaring(Scalar(_arithmetic(unwrap(base))), Scalar(count))
        return wrap(apply("pow", *promote_to_float(base, exponent)))
    factor = Scalar(_arithmetic(unwrap(base)))
    if count.value > 8:
        root = _power(factor, count.value // 2)
        return root * root * factor if count.value % 2 else root * root
    result = factor if count.value else Scalar(Const(1, factor._expr.dtype))
    for _ in range(count.value - 1):
        result *= factor
    return result
