"""What every instruction provides, and what it may ask of the CUDA printer."""

from __future__ import annotations

import re
from typing import ClassVar, Protocol

from tilewright._records import Value
from tilewright.cuda.architecture import Architecture
from tilewright.ir.buffers import Buffer
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.expr import Element, Expr, Var
from tilewright.ir.program import TensorMap
from tilewright.ir.statements import Stmt
from tilewright.nvidia.machine import Machine, Waits

WARP, WARPGROUP = 32, 128
REGISTERS_PER_SM = 65536


def registers_each(threads: int) -> int:
    """Registers are split between four schedulers, so warps count in fours."""
    return min(REGISTERS_PER_SM // (-(-threads // WARPGROUP) * WARPGROUP) // 8 * 8, 248)


class Writer(Protocol):
    """The CUDA printer, as instructions see it."""

    arch: Architecture
    has_mbarriers: bool
    has_cutlass: bool
    """Whether the user's CUDA has its number types from CUTLASS."""
    escaping: frozenset[Buffer]
    """Read-only tensors whose addresses go to inline PTX. NVRTC then fears that any store may change them."""

    def expr(self, expr: Expr) -> str:
        """Text to stand alone, as an argument or between brackets."""

    def operand(self, expr: Expr) -> str:
        """Text that any operator may stand beside."""

    def type(self, dtype: DType) -> str: ...

    def pointer(self, element: Element) -> str:
        """A typed pointer to the element."""

    def shared_address(self, element: Element) -> str:
        """The element's 32-bit address in shared memory."""

    def descriptor(self, element: Element) -> str:
        """The address field of a matrix descriptor that starts at the element."""

    def tensor_map(self, tensor_map: TensorMap) -> str:
        """The parameter's name."""

    def define(self, var: Var | None, value: str) -> str:
        """The statement that gives `value` to `var`, or only evaluates it."""

    def helper(self, name: str, definition: str) -> str:
        """Puts a definition before the kernel, once, and returns its name. `$NAME` in it stands for that name."""


class Instruction(Stmt):
    """Each thread that reaches it runs it. An `Address` operand names the first of consecutive elements."""

    waits: ClassVar[bool] = False
    """Whether it may wait for threads of other warps."""

    def needs(self) -> str | None:
        """Its feature in the CUDA database, which knows the GPUs and releases that have it. None if all do."""
        return None

    def cuda(self, out: Writer) -> str:
        raise NotImplementedError

    def simulate(self, machine: Machine) -> Waits:
        """Does what the hardware would. One that may have to wait returns its reasons, one after another."""
        raise NotImplementedError


class Operand(Value):
    """An operand of inline PTX. With a `count`, it is that many registers, and `text` points to the first."""

    name: str
    constraint: str
    text: str
    count: int = 0


_C_TYPES = {"r": "unsigned", "f": "float", "l": "unsigned long long", "h": "unsigned short", "d": "double"}


def word(name: str, text: str) -> Operand:
    return Operand(name, "r", text)


def wide(name: str, text: str) -> Operand:
    return Operand(name, "l", f"(unsigned long long){text}")


def registers(out: Writer, name: str, first: Element, count: int, access: str = "") -> Operand:
    """`count` 32-bit registers. `access` is "=" if they are written, and "+" if read too."""
    if first.buffer.dtype is FLOAT32:
        return Operand(name, f"{access}f", out.pointer(first), count)
    return Operand(name, f"{access}r", f"(unsigned*){out.pointer(first)}", count)


def _passing(operand: Operand) -> str:
    return "*" if operand.count else "&" * (len(operand.constraint) > 1)


def bare_ptx(instruction: str, touches_memory: bool = True) -> str:
    """In no helper. With line information, some such helpers crash NVRTC 11.8 and 12.0."""
    clobbers = ' ::: "memory"' * touches_memory
    return f'asm volatile("{instruction};"{clobbers});'


def ptx(out: Writer, name: str, text: str, *operands: Operand, touches_memory: bool = True) -> str:
    """A call of a helper that holds `text`. Results must come first among the operands.

    In the text, `$name` stands for an operand, and `$name[4:8]` for some of its registers.
    """
    slots: dict[str, list[str]] = {}
    outputs: list[str] = []
    inputs: list[str] = []
    for operand in operands:
        values = [f"{operand.name}[{i}]" for i in range(operand.count)] or [operand.name]
        slots[operand.name] = [f"%{len(outputs) + len(inputs) + i}" for i in range(len(values))]
        (outputs if len(operand.constraint) > 1 else inputs).extend(f'"{operand.constraint}"({v})' for v in values)
    vectors = {operand.name for operand in operands if operand.count}

    def fill(match: re.Match[str]) -> str:
        numbers = ", ".join(slots[match[1]][int(match[2]) : int(match[3])] if match[2] else slots[match[1]])
        return f"{{{numbers}}}" if match[1] in vectors else numbers

    text = re.sub(r"\$(\w+)(?:\[(\d+):(\d+)\])?", fill, text).replace("\n", '\\n"\n        "')
    parameters = ", ".join(f"{_C_TYPES[o.constraint[-1]]}{_passing(o)} {o.name}" for o in operands)
    sections = [f'"{text}"', ", ".join(outputs), ", ".join(inputs), *['"memory"'] * touches_memory]
    body = ("\n        : " if operands else " : ").join(sections)
    function = out.helper(name, f"TW_INLINE void $NAME({parameters}) {{\n    asm volatile({body});\n}}")
    return f"{function}({', '.join(operand.text for operand in operands)});"
