"""Computes an expression of narrow floats for two neighbouring lanes at once, in the halves of one register."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from tilewright._records import Value
from tilewright.analysis.conditions import conjuncts
from tilewright.ir.arithmetic import ZERO, apply, cast, keeps_value, reinterpret, select, substitute
from tilewright.ir.buffers import is_always_safe
from tilewright.ir.dtypes import (
    BFLOAT16,
    FLOAT4_E2M1,
    FLOAT8_E4M3,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    INDEX,
    UINT16,
    UINT32,
    DType,
)
from tilewright.ir.expr import Const, Expr, Load, Op, Var
from tilewright.nvidia import words
from tilewright.nvidia.scalar import HALF_OPERATORS
from tilewright.passes.lower import bit_fields
from tilewright.passes.lower.bit_fields import Field, Integer, Registers

HALVES = (FLOAT16, BFLOAT16)
EIGHT_BITS = (FLOAT8_E4M3, FLOAT8_E5M2)
SMALL_FLOATS = (*EIGHT_BITS, FLOAT4_E2M1)


class Unpaired(Exception):
    """A part of the expression cannot be had for both lanes."""


class Pairs(Value):
    lane: Var
    first: Expr
    """The even lane of the two."""
    registers: Registers
    converts_fp8: bool
    is_at_hand: Callable[[Expr], bool]
    """Whether an expression may be evaluated, for either lane, where the pair is."""
    set_aside: Callable[[Expr], Expr] | None = None
    """Has a value computed lane by lane beforehand, and returns the register that then holds it."""

    def sides(self, value: Expr) -> tuple[Expr, Expr]:
        return substitute(value, {self.lane: self.first}), substitute(value, {self.lane: self.first + 1})

    def _fields(self, value: Expr, bits: int, word_bits: int = 32) -> tuple[Field, Field]:
        low, high = self.sides(value if self.is_at_hand(value) else self._aside(value))
        return self.registers.field(low, bits, word_bits), self.registers.field(high, bits, word_bits)

    def _aside(self, value: Expr) -> Expr:
        if self.set_aside is None:
            raise Unpaired
        return self.set_aside(value)

    def of(self, value: Expr) -> Expr:
        """The two lanes of a 16-bit float, or of a cast to an 8-bit one."""
        dtype = value.dtype
        if isinstance(value, Const):
            return bit_fields.constants(value.value, dtype)
        if not isinstance(value, Op) or value.name == "reinterpret" or (dtype in HALVES and self._is_common(value)):
            return self._joined(value)
        if value.name == "cast":
            return self._converted(value)
        if value.name == "select":
            return self._chosen(value)
        if value.name in HALF_OPERATORS:
            return words.arithmetic(value.name, dtype, *map(self.of, value.args))
        return self._rounded(apply(value.name, *(cast(arg, FLOAT32) for arg in value.args)), dtype)

    def _chosen(self, choice: Op) -> Expr:
        test, *values = choice.args
        unaided = replace(self, set_aside=None)  # what is set aside is computed whichever side is chosen
        with suppress(Unpaired):
            if self._is_common(test) and all(map(self.is_at_hand, values)):
                return select(self.sides(test)[0], *map(unaided.of, values))
            if self.is_at_hand(choice) and is_always_safe(values[0]) and values[1] is Const(0, choice.dtype):
                return apply("and", unaided.of(values[0]), self._mask(test))
        return self._joined(choice)

    def _mask(self, test: Expr) -> Expr:
        """Ones in each half whose lane passes. The parts are kept apart, as other runs share some of them."""
        mask: Expr = Const(0xFFFFFFFF, UINT32)
        for part in conjuncts(test) if is_always_safe(test) else [test]:
            low, high = self.sides(part)
            halves = [(low, 0xFFFFFFFF)] if low is high else [(low, 0xFFFF), (high, 0xFFFF0000)]
            ones = (select(holds, Const(bits, UINT32), Const(0, UINT32)) for holds, bits in halves)
            mask = apply("and", mask, reduce(partial(apply, "or"), ones))
        return mask

    def _is_common(self, value: Expr) -> bool:
        low, high = self.sides(value)
        return low is high and self.is_at_hand(value)

    def _joined(self, value: Expr) -> Expr:
        low, high = self._fields(value, 16)
        if self.set_aside is None and low != high and high != (low.word, low.position + 16):
            raise Unpaired  # it would cost as much to gather the two as pairing saves
        return bit_fields.side_by_side(low, high, 16)

    def _converted(self, value: Op) -> Expr:
        (source,), dtype = value.args, value.dtype
        if dtype in EIGHT_BITS and source.dtype is FLOAT16:
            return words.convert(self.of(source), FLOAT16, dtype)
        if dtype in HALVES:
            if source.dtype in SMALL_FLOATS:
                return self._widened(source, dtype)
            if source.dtype is FLOAT32 and (narrow := _in_halves(source, dtype)) is not None:
                return self.of(narrow)
            if source.dtype.is_integer and (pair := self._of_integer(source, dtype)) is not None:
                return pair
        if not converts_through_single(source):
            return self._joined(value)
        return self._rounded(cast(source, FLOAT32), dtype)

    def _rounded(self, single: Expr, dtype: DType) -> Expr:
        is_ready = isinstance(single, Load) and self.is_at_hand(single)
        return words.from_singles(dtype, *self.sides(single if is_ready else self._aside(single)))

    def _of_integer(self, value: Expr, dtype: DType) -> Expr | None:
        if value.dtype is INDEX or not self.is_at_hand(value):
            return None
        if self._is_common(value):
            return self._joined(cast(value, dtype))
        integer = Integer.of(value)
        if integer.fit_in_pairs(dtype):
            return bit_fields.pair_of_integers(*self._fields(integer.stored, integer.bits), integer, dtype)
        match value:
            case Op(name="add" | "sub", args=terms) if all(keeps_value(term, dtype) for term in terms):
                if bit_fields.is_exact(value):  # as of a weight and its zero point
                    return self.of(apply(value.name, *(cast(term, dtype) for term in terms)))
        return None

    def _widened(self, small: Expr, dtype: DType) -> Expr:
        source = small.dtype
        # The instruction can take either half of a register, but ptxas sees that only of a 16-bit value.
        low, high = self._fields(small, source.bits, 16 if self.converts_fp8 and source in EIGHT_BITS else 32)
        if source is FLOAT4_E2M1:
            return bit_fields.pair_of_small_floats(low, high, source, dtype)
        if not self.converts_fp8:
            pair = bit_fields.pair_of_small_floats(low, high, source, FLOAT16)
        elif high == (low.word, low.position + 8):
            pair = words.convert(cast(low.shifted(0), UINT16), source, FLOAT16)
        else:
            low, high = (f if f.position % 8 is ZERO else Field(f.shifted(0), ZERO) for f in (low, high))
            both = words.permute(low.word, high.word, low.position // 8, 4 + high.position // 8, 0, 4)
            pair = words.convert(cast(both, UINT16), source, FLOAT16)
        if dtype is FLOAT16:
            return pair
        singles = (reinterpret(bit_fields.single_of_half(pair, ZERO + n, FLOAT16), UINT32) for n in (0, 1))
        return words.permute(*singles, 2, 3, 6, 7)  # their low halves are zero, or a NaN's


def converts_through_single(value: Expr) -> bool:
    """Whether its cast to a narrow float may be one from float32."""
    return value.dtype.bits < 32 or keeps_value(value, FLOAT32)


def _in_halves(single: Expr, dtype: DType) -> Expr | None:
    """The same operator in `dtype`, if that holds its operands: it then rounds as a cast of its result does."""
    if not isinstance(single, Op) or single.name not in HALF_OPERATORS or single.name == "fma":
        return None
    operands = []
    for operand in single.args:
        source = operand.args[0] if isinstance(operand, Op) and operand.name == "cast" else operand
        is_held = isinstance(source, Const) and dtype.convert(source.value) == source.value
        if not is_held and not keeps_value(source, dtype):
            return None
        operands.append(cast(source, dtype))
    return apply(single.name, *operands)
