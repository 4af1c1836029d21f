"""Functions of 32-bit registers that hold several narrow values, the first in the lowest bits.

Each gives the bits that its scalar counterpart gives for each value: it rounds once, to even, and keeps subnormals.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from typing import Any

from tilewright._records import Value
from tilewright.ir.arithmetic import apply, cast, index
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT16, UINT32, DType, unsigned
from tilewright.ir.expr import Const, Expr, Intrinsic
from tilewright.nvidia.base import Writer
from tilewright.nvidia.machine import meaning, np
from tilewright.nvidia.scalar import NARROW_FLOATS, half_instruction, inline_ptx


class Function(Value):
    """One instruction that only computes."""

    name: str
    """As PTX spells it."""
    simulate: Callable[..., Any] = field(compare=False)

    def cuda(self, out: Writer, call: Expr, operands: Sequence[str]) -> str:
        return inline_ptx(out, self.name, call.dtype, [arg.dtype for arg in call.args], operands)


def twice(bits: int) -> Const:
    """A word with these 16 bits in both halves."""
    return Const(bits * 0x10001, UINT32)


def permute(first: Expr, second: Expr, *chosen: Expr | int) -> Expr:
    """Four of the eight bytes of two words, by their numbers."""
    selector = sum((index(number) * 16**place for place, number in enumerate(chosen)), index(0))
    return Intrinsic(Function("prmt.b32", _permuted), (first, second, cast(selector, UINT32)), UINT32)


def mask_and_flip(word: Expr, mask: Expr, flips: Expr) -> Expr:
    """`word & mask ^ flips`. Of that, ptxas would make an instruction for each constant."""
    return Intrinsic(Function("lop3.b32 0x6a", lambda a, b, c: a & b ^ c), (word, mask, flips), UINT32)


def signed_byte(word: Expr, number: Expr) -> Expr:
    """In the words that let a conversion pick the byte by itself."""
    function = Function(
        "bfe.s32", lambda word, start, _: np.asarray(word >> start).astype(np.int8).astype(np.int32)[()]
    )
    return Intrinsic(function, (word, cast(number * 8, UINT32), Const(8, UINT32)), INT32)


def signed_byte_plus(word: Expr, number: Expr, term: int) -> Expr:
    weights = apply("shl", Const(1, UINT32), cast(number * 8, UINT32))
    return Intrinsic(Function("dp4a.s32.s32", _dot_of_bytes), (word, weights, Const(term, INT32)), INT32)


def arithmetic(name: str, dtype: DType, *pairs: Expr) -> Expr:
    """One of `scalar.HALF_OPERATORS`, on pairs of 16-bit floats."""
    operator, instruction, operands = half_instruction(name, dtype, pairs, twice)

    def simulate(*words: Any) -> Any:
        return _joined(meaning.operator(operator, dtype, dtype)(*(_split(word, dtype) for word in words)), dtype)

    return Intrinsic(Function(f"{instruction}x2", simulate), tuple(operands), UINT32)


def from_singles(dtype: DType, low: Expr, high: Expr) -> Expr:
    """Two float32 values as a pair of 16- or 8-bit floats."""

    def simulate(high: Any, low: Any) -> Any:
        return _joined(meaning.convert(np.stack(np.broadcast_arrays(low, high), axis=-1), FLOAT32, dtype), dtype)

    return Intrinsic(Function(f"{_conversion_to(dtype)}.f32", simulate), (high, low), unsigned(2 * dtype.bits))


def convert(pair: Expr, source: DType, target: DType) -> Expr:
    """Between a pair of 8-bit floats and a pair of float16, either way."""
    assert FLOAT16 in (source, target) and BFLOAT16 not in (source, target)
    function = Function(f"{_conversion_to(target)}.{NARROW_FLOATS[source]}x2", partial(_converted, source, target))
    return Intrinsic(function, (pair,), UINT32 if target is FLOAT16 else UINT16)


def _conversion_to(dtype: DType) -> str:
    return f"cvt.rn{'.satfinite' * (dtype.bits == 8)}.{NARROW_FLOATS[dtype]}x2"


def _converted(source: DType, target: DType, pair: Any) -> Any:
    return _joined(meaning.convert(_split(pair, source), source, target), target)


def _split(pair: Any, dtype: DType) -> Any:
    """Its two values, along a new last axis."""
    return np.ascontiguousarray(np.asarray(pair)[..., None]).view(meaning.array_type(dtype))


def _joined(values: Any, dtype: DType) -> Any:
    return np.ascontiguousarray(values).view(f"u{2 * dtype.bytes}")[..., 0][()]


def _permuted(first: Any, second: Any, selector: Any) -> Any:
    both = np.asarray(second, np.uint64) << np.uint64(32) | np.asarray(first, np.uint64)
    numbers = [np.asarray(selector >> np.uint32(4 * place) & np.uint32(7), np.uint64) for place in range(4)]
    chosen = [(both >> number * np.uint64(8) & np.uint64(255)).astype(np.uint32) for number in numbers]
    return sum((byte << np.uint32(8 * place) for place, byte in enumerate(chosen)), np.uint32(0))


def _dot_of_bytes(first: Any, second: Any, term: Any) -> Any:
    return (_split(first, INT8).astype(np.int32) * _split(second, INT8)).sum(-1, dtype=np.int32) + term
