"""Finds narrow values in the 32-bit words that hold them, and makes floats of them by bit operations.

The conversion instructions take one integer at a time, at half the rate of arithmetic or less. But an integer in the
low bits of a float whose last place is 1 is that float plus the integer, and one exact subtraction leaves the integer.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from tilewright.ir import ranges
from tilewright.ir.arithmetic import ZERO, apply, cast, reinterpret, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, UINT16, UINT32, DType, unsigned
from tilewright.ir.expr import Const, Expr, Load, Op
from tilewright.ir.integers import as_index
from tilewright.nvidia import words


class Field(NamedTuple):
    """Bits of a word, from `position` up. Those around them may be anything."""

    word: Expr
    position: Expr

    def shifted(self, to: int) -> Expr:
        """The word with the field at bit `to`, which is 0 unless the position's range lies to one side of it."""
        distance = self.position - to
        name, count = ("shr", distance) if distance.low >= 0 else ("shl", -distance)
        return apply(name, self.word, cast(count, UINT32))


class Integer(NamedTuple):
    """`stored + offset`, where `stored` has so many `bits`."""

    stored: Expr
    bits: int
    is_signed: bool
    offset: int

    @staticmethod
    def of(value: Expr) -> Integer:
        offset = 0
        match value:
            case Op(name="add" | "sub" as name, args=(rest, Const(value=constant))) if is_exact(value):
                value, offset = rest, constant if name == "add" else -constant
        is_signed = value.low < 0
        return Integer(value, max(-value.low - 1, value.high, 1).bit_length() + is_signed, is_signed, offset)

    @property
    def flip(self) -> int:
        """What to xor `stored` with, which adds as much and leaves it positive."""
        return self.is_signed << self.bits - 1

    @property
    def middle(self) -> int:
        """Of the values that it can have."""
        return self.offset + 2 ** (self.bits - 1) - self.flip

    def fit_in_pairs(self, dtype: DType) -> bool:
        is_byte = dtype is BFLOAT16 and self.bits == 8 and dtype.convert(self.middle) == self.middle
        return is_byte or self.bias(dtype) is not None

    def bias(self, dtype: DType) -> float | None:
        """What to subtract once it is in the low bits of such a float, if those hold it and the float holds that."""
        bias = 2.0**dtype.mantissa_bits + self.flip - self.offset
        return bias if self.bits <= dtype.mantissa_bits and dtype.convert(bias) == bias else None


def is_exact(op: Op) -> bool:
    """Whether an integer operator cannot wrap."""
    exact = ranges.without_wrapping(op.name, op.args)
    return exact is not None and op.dtype.smallest <= exact[0] and exact[1] <= op.dtype.largest


class Registers:
    """Views of local arrays in whole words."""

    def __init__(self) -> None:
        self._views: dict[tuple[Buffer, int], Buffer] = {}

    def part(self, element: Load, bits: int) -> tuple[Load, Expr]:
        """The aligned `bits` that hold an element, and its position in them."""
        buffer, root = element.buffer, element.buffer.root
        if (root, bits) not in self._views:
            self._views[root, bits] = root.view(f"{root.name}_u{bits}", [root.size_bytes * 8 // bits], unsigned(bits))
        start = element.args[0] * buffer.dtype.bits + buffer.offset_bytes * 8
        return self._views[root, bits].load(start // bits), start % bits

    def field(self, value: Expr, bits: int, word_bits: int = 32) -> Field:
        """Where the lowest `bits` of a value are, as near to their storage as can be seen."""
        match value:
            case Load() if is_register(value):
                if bits <= value.dtype.bits < (widest := gcd(value.buffer.root.size_bytes * 8, word_bits)):
                    word, position = self.part(value, widest)
                    return Field(cast(word, UINT32), position)
            case Op(name="cast" | "reinterpret", args=(source,)) if bits <= min(source.dtype.bits, value.dtype.bits):
                keeps_bits = value.name == "reinterpret" or (source.dtype.is_integer and value.dtype.is_integer)
                if keeps_bits and source.dtype.bits <= 32:
                    return self.field(source, bits, word_bits)
            case Op(name="and", args=(source, Const(value=mask))) if ~mask & (1 << bits) - 1 == 0:
                return self.field(source, bits, word_bits)
            case Op(name="shr", args=(source, count)) if value.dtype.bits <= 32:
                by = as_index(count)
                if by.low >= 0 and bits + by.high <= value.dtype.bits:
                    whole = self.field(source, bits + by.high, word_bits)
                    return Field(whole.word, whole.position + by)
        as_integer = reinterpret(value, unsigned(value.dtype.bits)) if value.dtype.is_float else value
        return Field(cast(as_integer, UINT32), ZERO)


def is_register(value: Expr) -> bool:
    """Whether it is an element of a local array."""
    return (
        isinstance(value, Load) and value.buffer.scope is Scope.LOCAL and bool(value.args and value.buffer.root.shape)
    )


def side_by_side(low: Field, high: Field, bits: int, at: int = 0) -> Expr:
    """A word whose halves have the two fields, at their bottom or `at` their top. Their other bits may be anything."""
    if low.word is high.word and isinstance(gap := high.position - low.position, Const):
        if gap.value == 16 and (at == 0 or isinstance(low.position, Const)):
            return low.shifted(at)
        if 0 < gap.value < 16 and low.word.high < 2 ** (16 - gap.value) and low.position is ZERO:
            return low.word * ((1 + 2 ** (16 - gap.value)) << at)  # the two copies do not meet
    sources, chosen = [], []
    for first, field in ((0, low), (4, high)):
        # The permutation moves whole bytes. The shift by the rest is common to the fields of a word.
        field = field if isinstance(field.position % 8, Const) else Field(field.shifted(0), ZERO)
        byte = first + field.position // 8
        sources.append(Field(field.word, field.position % 8).shifted(at % 8))
        chosen += [byte, byte + int(bits > 8)]
    return words.permute(*sources, *chosen)


def pair_of_integers(low: Field, high: Field, integer: Integer, dtype: DType) -> Expr:
    """Both as 16-bit floats, given that they `fit_in_pairs`."""
    unit = dtype.to_bits(2.0**dtype.mantissa_bits)
    if (bias := integer.bias(dtype)) is not None:
        mask, flips = words.twice(2**integer.bits - 1), words.twice(unit | integer.flip)
        biased = words.mask_and_flip(side_by_side(low, high, integer.bits), mask, flips)
        return words.arithmetic("sub", dtype, biased, constants(bias, dtype))
    # The eighth bit lands in the exponent, and so makes the subtrahend 128 or 256.
    both = side_by_side(low, high, 8)
    seven = words.mask_and_flip(both, words.twice(0x7F), words.twice(unit))
    eighth = words.mask_and_flip(both, words.twice(0x80), words.twice(unit | 0x80 - integer.flip))
    signed = words.arithmetic("sub", dtype, seven, eighth)
    return words.arithmetic("add", dtype, signed, constants(integer.middle, dtype)) if integer.middle else signed


def single_of_integer(field: Field, integer: Integer) -> Expr:
    """As a float32, given that it has a `bias`."""
    bias = integer.bias(FLOAT32)
    assert bias is not None
    unit = FLOAT32.to_bits(2.0**FLOAT32.mantissa_bits)
    if integer.bits in (8, 16) and field.position is not ZERO and field.position % integer.bits is ZERO:
        if integer.bits == 8 and integer.is_signed and not integer.offset:
            return _single_of_signed_byte(field)
        flips = sum(integer.flip << start for start in range(0, 32, integer.bits))
        byte = field.position // 8
        bits = words.permute(field.word ^ flips, Const(unit, UINT32), byte, 4 if integer.bits == 8 else byte + 1, 4, 7)
    else:
        mask, flip = Const(2**integer.bits - 1, UINT32), Const(unit | integer.flip, UINT32)
        bits = words.mask_and_flip(field.shifted(0), mask, flip)
    return apply("ieee_sub", reinterpret(bits, FLOAT32), bias)


def _single_of_signed_byte(field: Field) -> Expr:
    """A word's bytes go three ways, so that no pipe is the limit and none needs its sign flipped."""
    number, bias = field.position // 8, 1.5 * 2.0**FLOAT32.mantissa_bits
    converted = cast(words.signed_byte(field.word, number), FLOAT32)
    widened = cast(words.signed_byte_plus(field.word, number, 0), FLOAT32)
    biased = reinterpret(words.signed_byte_plus(field.word, number, FLOAT32.to_bits(bias)), FLOAT32)
    even = select(apply("eq", number, 0), converted, widened)
    return select(apply("eq", number % 2, 0), even, apply("ieee_sub", biased, bias))


def pair_of_small_floats(low: Field, high: Field, source: DType, dtype: DType) -> Expr:
    """Floats of 8 bits or less as 16-bit ones. Only float16 gets their infinities and NaNs.

    The same exponent and mantissa bits in the wider float are a power of two too small, subnormals included.
    """
    top = side_by_side(low, high, source.bits, 16 - source.bits)
    last = dtype.mantissa_bits - source.mantissa_bits
    size = apply("and", apply("shr", top, 16 - source.bits - last), words.twice(2 ** (source.bits - 1) - 1 << last))
    small = apply("or", apply("and", top, words.twice(0x8000)), size)
    scale = constants(2.0 ** (dtype.exponent_bias - source.exponent_bias), dtype)
    scaled = words.arithmetic("mul", dtype, small, scale)
    if source is not FLOAT8_E4M3:
        return scaled
    # Its NaN is here the largest number, 1.875. That alone overflows, and infinity times zero is NaN.
    assert dtype is FLOAT16
    probe = words.arithmetic("mul", dtype, small, constants(36864, dtype))
    return words.arithmetic("fma", dtype, probe, constants(0, dtype), scaled)


def constants(value: float, dtype: DType) -> Const:
    return words.twice(dtype.to_bits(value))


def half_of(pair: Expr, which: Expr, dtype: DType) -> Expr:
    """One of a pair of 16-bit floats."""
    return reinterpret(cast(Field(pair, which * 16).shifted(0), UINT16), dtype)


def single_of_half(pair: Expr, which: Expr, dtype: DType) -> Expr:
    """One of a pair of 16-bit floats, as a float32."""
    if dtype is FLOAT16:
        return cast(half_of(pair, which, dtype), FLOAT32)
    is_low = apply("eq", which, 0)
    return reinterpret(select(is_low, apply("shl", pair, 16), apply("and", pair, 0xFFFF0000)), FLOAT32)
