"""Run-time numbers, and Python's operators on them."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any, TypeAlias

from tilewright.ir import arithmetic, integers
from tilewright.ir.arithmetic import apply, cast, fits
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT32, INT64, POINTER, UINT64, DType
from tilewright.ir.expr import Const, Expr, Op, Var
from tilewright.ir.integers import as_index
from tilewright.ir.operators import COMPARISONS
from tilewright.ir.statements import Let
from tilewright.language import dtypes
from tilewright.language.builder import active, error
from tilewright.language.values.naming import named
from tilewright.language.values.promotion import common_type, holds, literal_type

Operand: TypeAlias = "Scalar | int | float | bool"
Integer: TypeAlias = "Scalar | int"

LARGEST_EXPRESSION = 200
"""An intermediate of more nodes gets a `Let`, so that expressions stay shallow."""

_WRAPPING = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor", "not"})
"""The low bits of their results depend on the low bits of their operands alone."""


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
        return operate("neg", self)

    def __abs__(self) -> Scalar:
        return operate("abs", self)

    def __invert__(self) -> Scalar:
        if (dtype := self._expr.dtype).is_float:
            raise error(f"`~` needs an integer or a bool, not {dtype}")
        return wrap(apply("not", self._read())) if dtype is BOOL else operate("not", self)


class Promoted(Scalar):
    """An intermediate of a narrow integer dtype. As in C it has 32 bits, until it is stored, named or converted."""

    __slots__ = ("_wide",)

    def __init__(self, narrow: Expr, wide: Expr) -> None:
        super().__init__(wrap(narrow)._expr)
        self._wide = wrap(wide)

    def __pos__(self) -> Scalar:
        return Promoted(self._read(), self._wide._read())


def show(expr: Expr) -> str:
    """An expression as a message quotes it."""
    text = repr(integers.as_large_index(expr) if integers.is_signed_word(expr) and not expr.buffers else expr)
    return text if len(text) < 60 else text[:56] + " ..."


def _as_int32(name: str) -> Any:
    def method(self: Folded, *others: Any) -> Any:
        if len(others) > 1 or not all(isinstance(other, int) for other in others):
            return getattr(int, name)(self, *others)
        return folded(getattr(Scalar(Const(int(self), INT32)), name)(*others))

    return method


class Folded(int):
    """A run-time `int32` whose value the compiler has worked out. As an index, it never counts from the end."""

    __add__, __radd__, __sub__, __rsub__ = map(_as_int32, ("__add__", "__radd__", "__sub__", "__rsub__"))
    __mul__, __rmul__, __neg__, __abs__ = map(_as_int32, ("__mul__", "__rmul__", "__neg__", "__abs__"))
    __floordiv__, __mod__, __rfloordiv__ = map(_as_int32, ("__floordiv__", "__mod__", "__rfloordiv__"))
    __rmod__, __lshift__, __rlshift__ = map(_as_int32, ("__rmod__", "__lshift__", "__rlshift__"))
    __rshift__, __rrshift__, __invert__ = map(_as_int32, ("__rshift__", "__rrshift__", "__invert__"))
    __and__, __or__, __xor__, __pow__ = map(_as_int32, ("__and__", "__or__", "__xor__", "__pow__"))
    __rand__, __ror__, __rxor__ = map(_as_int32, ("__rand__", "__ror__", "__rxor__"))
    dtype = dtypes.from_ir(INT32)

    def astype(self, dtype: Any) -> Scalar:
        return Scalar(Const(int(self), INT32)).astype(dtype)


def folded(value: Scalar) -> Scalar | Folded:
    return Folded(value._expr.value) if isinstance(value._expr, Const) and value._expr.dtype is INT32 else value


def keeping_kind(result: Any, *operands: Any) -> Any:
    """What Python made of static operands, which is still an `int32` if one of them was."""
    is_int32 = any(isinstance(each, Scalar | Folded) and type_of(each) is INT32 for each in operands)
    return Folded(result) if is_int32 and type(result) is int and holds(INT32, result) else result


def is_scalar(value: object) -> bool:
    return isinstance(value, (Scalar, int, float, Real))


def wrap(expr: Expr) -> Scalar:
    return Scalar(named("part", expr) if expr.size > LARGEST_EXPRESSION else expr)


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


def unwrap(value: Any) -> Expr:
    """A scalar's expression; a literal has its own type."""
    if isinstance(value, Scalar):
        return value._read()
    number = _number(value)
    return Const(number, literal_type(number))


def convert(value: Any, dtype: DType) -> Expr:
    if not isinstance(value, Scalar):
        is_special = isinstance(value, str) and value in ("inf", "-inf", "nan")
        return Const(float(value) if is_special else _number(value), dtype)
    expr = (value._wide if isinstance(value, Promoted) and dtype is not value._expr.dtype else value)._read()
    widens = expr.dtype is INT32 and dtype in (INT64, UINT64)
    if widens or (dtype.is_float and integers.is_long_count(expr)):
        expr = integers.widened(expr)
    elif dtype.is_float and isinstance(expr, Op) and expr.name == "pow" and expr.dtype.is_integer:
        expr = _float_power(expr.args[0], expr.args[1], dtype)
    return cast(expr, dtype)


def to_index(value: Any, what: str = "an index", is_large: bool = False) -> Expr:
    """With `is_large`, for a tensor that 32 bits cannot span."""
    if type(value) is int:
        return Const(value)
    expr = unwrap(value._wide if isinstance(value, Promoted) else value)
    if expr.dtype.is_float or expr.dtype is POINTER:
        raise error(f"{what} must be an integer, but `{value}` is {expr.dtype}", "divide with //, or use T.int32(x)")
    return integers.as_large_index(expr) if is_large else integers.as_position(expr)


def to_int(value: Any, what: str) -> int:
    if not isinstance(index := to_index(value, what), Const):
        raise error(f"{what} must be known at compile time, but it is `{value}`")
    return index.value


def to_condition(value: Any) -> Expr:
    """Whether the value is not zero."""
    if not isinstance(value, Scalar):
        return arithmetic.TRUE if value else arithmetic.FALSE
    return value._read() if value._expr.dtype is BOOL else binary("ne", value, 0)._expr


def type_of(value: Any) -> DType:
    return value._expr.dtype if isinstance(value, Scalar) else literal_type(_number(value))


def meeting_type(*values: Any, wraps: bool = False) -> DType:
    return common_type([_number(value) if _is_literal(value) else type_of(value) for value in values], wraps)


def _is_literal(value: Any) -> bool:
    """An `int32` keeps its dtype, even where the compiler has worked out its value."""
    return not isinstance(value, Scalar | Folded)


def promote(*values: Any) -> list[Expr]:
    dtype = meeting_type(*values)
    return [convert(value, dtype) for value in values]


def promote_to_float(*values: Any) -> list[Expr]:
    dtype = meeting_type(*values) if any(type_of(value).is_float for value in values) else FLOAT32
    return [convert(value, dtype) for value in values]


_BITWISE = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_INTEGER_ONLY = {"floordiv": "//", "floormod": "%", "truncdiv": "T.truncdiv", "truncmod": "T.truncmod"}


def binary(name: str, left: Any, right: Any) -> Scalar:
    """An operator of the IR on two operands, promoted."""
    if name in _BITWISE:
        return _bitwise(name, left, right)
    if name == "pow":
        return _power(left, right)
    if name == "div":
        return wrap(apply(name, *promote_to_float(left, right)))
    if name in _INTEGER_ONLY and (dtype := meeting_type(left, right)).is_float:
        raise error(f"`{_INTEGER_ONLY[name]}` needs integers, not {dtype}", "use T.floor(a / b) or T.fmod")
    return operate(name, left, right)


def operate(name: str, *values: Any, dtype: DType | None = None) -> Scalar:
    """An operator on values that meet in `dtype`, or else as promotion has it."""
    dtype = dtype or meeting_type(*values, wraps=name in _WRAPPING)
    if dtype is POINTER:
        raise error("there is no arithmetic on addresses", "take the address of the element you want")
    dtype = INT32 if dtype is BOOL else dtype
    operands = [convert(value, dtype) for value in values]
    if dtype.is_integer and dtype.bits < 32:
        return _in_32_bits(name, values, operands)
    if name in COMPARISONS:
        return wrap(_compare(name, *operands))
    if dtype is INT32 and _overflows_in_folding(name, operands):
        operands = [operand if _is_literal(value) else _as_data(operand) for value, operand in zip(values, operands)]
    if name not in (*_WRAPPING, "shl") and any(map(integers.is_long_count, operands)):
        return wrap(cast(apply(name, *(cast(as_index(operand), INT64) for operand in operands)), dtype))
    return wrap(apply(name, *operands))


def _overflows_in_folding(name: str, operands: list[Expr]) -> bool:
    if name not in ("add", "sub", "mul") or not all(isinstance(operand, Const) for operand in operands):
        return False
    return not fits(apply(name, *(cast(operand, INDEX) for operand in operands)), INT32)


def _as_data(constant: Expr) -> Expr:
    """Hides a value from folding, since whether a sum of it wraps depends on how that sum is used."""
    if (builder := active()) is None:
        return constant
    builder.emit(Let(var := Var("known", INT32), constant, at=builder.at))
    return var


def _in_32_bits(name: str, values: tuple[Any, ...], narrow: list[Expr]) -> Scalar:
    dtype = narrow[0].dtype
    converted = [isinstance(value, Scalar) and value._expr.dtype is not dtype for value in values]
    wide = [cast(n, INT32) if was else convert(value, INT32) for value, n, was in zip(values, narrow, converted)]
    are_held = all(fits(operand, dtype) for operand in wide)
    if name in COMPARISONS:
        return wrap(_compare(name, *(narrow if are_held else wide)))
    result = apply(name, *wide)
    wrapped = apply(name, *narrow) if are_held or name in _WRAPPING else cast(result, dtype)
    return wrap(wrapped) if fits(result, dtype) else Promoted(wrapped, result)


def _bitwise(name: str, left: Any, right: Any) -> Scalar:
    if (dtype := meeting_type(left, right, wraps=True)).is_float:
        raise error(f"`{_BITWISE[name]}` needs integers, not {dtype}", "get at a float's bits with T.reinterpret")
    if dtype is BOOL and name in ("and", "or", "xor"):
        return wrap(apply("ne" if name == "xor" else name, *promote(left, right)))
    if _is_literal(left) != _is_literal(right):
        other, literal = (left, _number(right)) if _is_literal(right) else (right, _number(left))
        own = type_of(other)
        is_mask = name == "and" and own.kind == "uint" and literal < 0 and (own.bits >= 32 or holds(INT32, literal))
        dtype = own if own.is_integer and (holds(own, literal) or is_mask) else meeting_type(left, right)
    return operate(name, left, right, dtype=dtype)


def _compare(name: str, a: Expr, b: Expr) -> Expr:
    are_indices = a.dtype.is_integer and a.dtype is not UINT64 and (a.variables or b.variables)
    if are_indices and any(_counts_positions(integers.as_position(side)) for side in (a, b)):
        return apply(name, as_index(a), as_index(b))
    return apply(name, a, b)


def _counts_positions(index: Expr) -> bool:
    """Whether a loop index or a size is part of the exact arithmetic, and not just inside a load or a cast."""
    if index.dtype is not INDEX:
        return False
    return isinstance(index, Var) or any(map(_counts_positions, index.args))


def _power(base: Any, exponent: Any) -> Scalar:
    count = unwrap(exponent)
    if isinstance(count, Const) and count.dtype.is_integer and count.value >= 0:
        return _repeated(base if isinstance(base, Scalar) else Scalar(unwrap(base)), count.value)
    if isinstance(count, Const) or meeting_type(base, exponent, wraps=True).is_float:
        return wrap(apply("pow", *promote_to_float(base, exponent)))
    if type(base) is int and base == 2 and count.low >= 0 and count.high < 31:
        return operate("shl", 1, exponent)
    return operate("pow", base, exponent, dtype=meeting_type(base, exponent, 0))


def _repeated(factor: Scalar, count: int) -> Scalar:
    if count > 8:
        root = _repeated(factor, count // 2)
        return root * root * factor if count % 2 else root * root
    dtype = INT32 if factor._expr.dtype is BOOL else factor._expr.dtype
    result = Scalar(Const(1, dtype)) if not count else +factor if dtype is factor._expr.dtype else factor * 1
    for _ in range(count - 1):
        result *= factor
    return result


def _float_power(base: Expr, count: Expr, dtype: DType) -> Expr:
    """A power of integers that goes straight to a float keeps its fraction and its size, as in Python."""
    if base.low == base.high == 2 and dtype is not FLOAT64:
        return apply("exp2", cast(count, FLOAT32))
    return apply("pow", cast(base, FLOAT64), cast(count, FLOAT64))
