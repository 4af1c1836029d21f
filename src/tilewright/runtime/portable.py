"""A program as bytes, for another process that has Tilewright but none of the user's code."""

from __future__ import annotations

import dataclasses
import io
import pickle
from typing import Any

from tilewright.ir.buffers import Buffer
from tilewright.ir.expr import Const, Element, Op, Sum, Var
from tilewright.ir.program import Program


class _Pickler(pickle.Pickler):
    """Rebuilds expressions through their constructors, which intern them."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.symbols: dict[int, Buffer | Var] = {}

    def reducer_override(self, value: Any) -> Any:
        match value:
            case Var():
                self.symbols[value.order[1]] = value
                return Var, (value.name, value.dtype, value.low, value.high, value.divisor)
            case Buffer():
                self.symbols[value.serial] = value
                return Buffer, tuple(getattr(value, field.name) for field in dataclasses.fields(Buffer) if field.init)
            case Const():
                return Const, (value.value, value.dtype)
            case Sum():
                return Sum, (value.args, value.coefficients, value.constant)
            case Op():
                return Op, (value.name, value.args, value.dtype)
            case Element():
                return type(value), (value.buffer, value.args)
        return NotImplemented


def pack(program: Program) -> bytes:
    """Symbols go first and oldest first, because their age orders the terms of sums and a kernel's arguments."""
    (survey := _Pickler(io.BytesIO())).dump(program)
    _Pickler(stream := io.BytesIO()).dump(([survey.symbols[age] for age in sorted(survey.symbols)], program))
    return stream.getvalue()


def unpack(packed: bytes) -> Program:
    return pickle.loads(packed)[1]
