"""Statements that reach outside the computation: printing, assertions and calls of the user's own CUDA.

In that CUDA, a narrow float is a struct that converts to and from `float`. The kernel's enums would cast to their bits.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from tilewright.diagnostics import ExecutionError
from tilewright.ir.arithmetic import cast
from tilewright.ir.buffers import Buffer
from tilewright.ir.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, FLOAT64, INT64, UINT64, DType
from tilewright.ir.expr import Address, Const, Expr, Op, Var
from tilewright.ir.operators import COMPARISONS
from tilewright.ir.program import TensorMap
from tilewright.nvidia.base import Instruction, Writer
from tilewright.nvidia.machine import Machine, np
from tilewright.nvidia.scalar import convert


def c_string(text: str) -> str:
    """A C literal that means exactly this text."""
    plain = (32 <= byte < 127 and chr(byte) not in '"\\?' for byte in text.encode())
    return '"' + "".join(chr(byte) if ok else f"\\{byte:03o}" for byte, ok in zip(text.encode(), plain)) + '"'


class Print(Instruction):
    """Each thread prints one line: these texts and values, with nothing between them."""

    parts: tuple[str | Expr, ...]

    def cuda(self, out: Writer) -> str:
        pattern, values = "", []
        for part in self.parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%")
                continue
            form, wide = {"float": ("%g", FLOAT64), "uint": ("%llu", UINT64)}.get(part.dtype.kind, ("%lld", INT64))
            pattern += form
            values.append(f"({out.type(wide)})({out.expr(cast(part, wide))})")
        return f"printf({', '.join([c_string(pattern + chr(10)), *values])});"

    def simulate(self, machine: Machine) -> None:
        columns = machine.active(*(part if isinstance(part, str) else machine.value(part) for part in self.parts))
        forms = [
            str if isinstance(part, str) else (lambda x: f"{float(x):g}") if part.dtype.is_float else int
            for part in self.parts
        ]
        for line in zip(*columns):
            print(*(form(value) for form, value in zip(forms, line)), sep="")


class Assert(Instruction):
    """Stops the launch with `message` unless `condition` holds."""

    condition: Expr
    message: str = ""

    def cuda(self, out: Writer) -> str:
        file, line = (self.at.file, self.at.line) if self.at else ("", 0)
        fail = f'__assertfail({c_string(self.message or "device assertion")}, {c_string(file)}, {line}, "kernel", 1)'
        return f"if (!({out.expr(self.condition)})) {fail};"

    def simulate(self, machine: Machine) -> None:
        holds = machine.value(self.condition)
        if np.all(holds):
            return
        compared = self.condition.args if isinstance(self.condition, Op) and self.condition.name in COMPARISONS else ()
        shown = [side for side in compared if not isinstance(side, Const)]
        passed, threads, *values = machine.active(holds, machine.threads, *map(machine.value, shown))
        if not passed.all():
            first = passed.argmin()
            facts = "".join(f"; {side!r} is {value[first]}" for side, value in zip(shown, values))
            message = self.message or "device assertion"
            raise ExecutionError(f"assertion failed in thread {threads[first]} of {machine.where()}: {message}{facts}")


class Extern(Instruction):
    """Calls a CUDA function. It may read whatever its addresses point into, and write those of `written`."""

    result: Var | None
    function: str
    operands: tuple[Expr | TensorMap | str, ...]
    written: tuple[Buffer, ...] = ()
    is_pure: bool = False
    """Whether its result depends on its operands alone, and it has no other effect."""

    binds = ("result",)

    def read_operands(self) -> Iterator[Buffer]:
        yield from (operand.buffer for operand in self.operands if isinstance(operand, Address))
        yield from (operand.tensor for operand in self.operands if isinstance(operand, TensorMap))

    def written_operands(self) -> Iterator[Buffer]:
        return iter(self.written)

    def cuda(self, out: Writer) -> str:
        operands = (c_string(item) if isinstance(item, str) else _foreign_argument(out, item) for item in self.operands)
        call = f"{self.function}({', '.join(operands)})"
        return out.define(self.result, _foreign_result(out, call, self.result.dtype) if self.result else call)

    def simulate(self, machine: Machine) -> None:
        raise ExecutionError(
            f"the interpreter cannot call the CUDA function {self.function!r}",
            fix="run this kernel on a GPU, or write the call with the language's own operations",
        )


class Breakpoint(Instruction):
    """Opens the debugger when the interpreter gets here in the `block` with these indices; missing ones are 0."""

    block: tuple[int, ...] = ()

    def cuda(self, out: Writer) -> str:
        return "// A breakpoint, for the interpreter."

    def simulate(self, machine: Machine) -> None:
        machine.debug(self.block)


NUMBERS = {FLOAT16: "half_t", BFLOAT16: "bfloat16_t", FLOAT8_E4M3: "fp8_e4_t", FLOAT8_E5M2: "fp8_e5_t"}
"""TileLang's names for them."""


def number_type(out: Writer, dtype: DType) -> str:
    if out.has_cutlass:
        return f"::{NUMBERS[dtype]}"
    members = (
        f"{out.type(dtype)} bits;",
        "$NAME() = default;",
        f"TW_INLINE $NAME(float x) : bits({convert(out, 'x', FLOAT32, dtype)}) {{}}",
        f"TW_INLINE operator float() const {{ return {convert(out, 'bits', dtype, FLOAT32)}; }}",
        *(f"TW_INLINE $NAME& operator{sign}=(float x) {{ return *this = *this {sign} x; }}" for sign in "+-*/"),
    )
    return out.helper(NUMBERS[dtype], "struct $NAME {" + "".join(f"\n    {member}" for member in members) + "\n};")


def _foreign_argument(out: Writer, operand: Expr | TensorMap) -> str:
    if isinstance(operand, TensorMap):
        return f"(const struct CUtensorMap_st&){out.tensor_map(operand)}"
    text = out.expr(operand)
    if isinstance(operand, Address) and operand.buffer.dtype in NUMBERS:
        return f"({number_type(out, operand.buffer.dtype)}*)({text})"
    if operand.dtype in NUMBERS:
        return f"{number_type(out, operand.dtype)}({convert(out, text, operand.dtype, FLOAT32)})"
    return text


def _foreign_result(out: Writer, call: str, dtype: DType) -> str:
    for own, name in ((FLOAT16, "half"), (BFLOAT16, "bfloat16")):
        if dtype is own and re.match(rf"__(float|double)2{name}(_r[nzud])?\(", call):  # CUDA's, whose type is known
            return f"{out.type(dtype)}(__{name}_as_ushort({call}))"
    return convert(out, f"float({call})", FLOAT32, dtype) if dtype in NUMBERS else call
