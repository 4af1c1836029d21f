"""Instructions that move elements between registers, memory and the caches."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

from tilewright.ir.arithmetic import TRUE, ZERO, fits
from tilewright.ir.buffers import Scope
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Address, Element, Expr, Load
from tilewright.nvidia.base import WARP, Instruction, Writer, ptx, registers, wide, word
from tilewright.nvidia.machine import CHUNK_BYTES, Machine, np

_VECTOR_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
READ_AHEAD_BYTES = 256


def read_only_load(out: Writer, source: Element, c_type: str, size_bytes: int) -> str:
    """The text of a load that the compiler may move past stores, and need not repeat."""
    count, bits = (size_bytes // 4, 32) if size_bytes > 4 else (1, 8 * size_bytes)
    word_type, constraint = ("unsigned", "r") if bits == 32 else ("unsigned short", "h")
    slots = ", ".join(f"%{n}" for n in range(count))
    text = f"ld.global.nc{f'.v{count}' * (count > 1)}.u{bits} {f'{{{slots}}}' if count > 1 else slots}, [%{count}];"
    results = ", ".join(f'"={constraint}"(y.words[{n}])' for n in range(count))
    definition = (
        f"TW_INLINE {c_type} $NAME(const void* at) {{\n"
        f"    union {{ {word_type} words[{count}]; {c_type} value; }} y;\n"
        f'    asm("{text}" : {results} : "l"(at));\n'
        "    return y.value;\n}"
    )
    return f"{out.helper('load_read_only', definition)}({out.pointer(source)})"


class VectorMove(Instruction):
    """Moves up to 16 bytes, or zeros if there is no `source`. Both ends are aligned to the size, and in bounds."""

    target: Address
    source: Address | None
    size_bytes: int
    reads_ahead: bool = False
    """For whole words of a tensor that does not change, on their way to registers: L2 fetches those around them too."""

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        if self.reads_ahead and self.source:
            count = self.size_bytes // 4
            text = f"ld.global.nc.L2::{READ_AHEAD_BYTES}B{f'.v{count}' * (count > 1)}.b32 $to, [$at];"
            operands = registers(out, "to", self.target, count, "="), wide("at", out.pointer(self.source))
            return ptx(out, f"load_ahead_x{count}", text, *operands, touches_memory=False)
        vector = _VECTOR_TYPES[self.size_bytes]
        value = f"*(const {vector}*){out.pointer(self.source)}" if self.source else "{}"
        if self.source and self.source.buffer.root in out.escaping:
            value = read_only_load(out, self.source, vector, self.size_bytes)
        tensor, offset = self.target.buffer, self.target.args[0] if self.target.args else ZERO
        count = self.size_bytes * 8 // tensor.dtype.bits
        if tensor.scope is Scope.GLOBAL and not fits(offset, INT32) and offset.divisor % count == 0:
            # From a 64-bit index of elements, NVRTC may store the vector a word at a time.
            return f"(({vector}*){out.pointer(tensor.address(0))})[{out.expr(offset // count)}] = {value};"
        return f"*({vector}*){out.pointer(self.target)} = {value};"

    def simulate(self, machine: Machine) -> None:
        size = self.size_bytes
        machine.write(self.target, machine.read(self.source, size, size) if self.source else np.zeros(size, "u1"), size)


class _MatrixMove(Instruction):
    target: Address
    source: Address
    count: int
    transposed: bool = False

    reads = ("source",)
    writes = ("target",)

    def _spellings(self) -> tuple[str, str]:
        """Of the helper function, and of the instruction."""
        form = f"x{self.count}{'.trans' * self.transposed}"
        return f"{self.needs()}_{form.replace('.', '_')}", f"{self.needs()}.sync.aligned.m8n8.{form}.shared.b16"


class LoadMatrix(_MatrixMove):
    """`ldmatrix`: a warp loads `count` matrices of 8 rows of 16 bytes, one into each 32-bit register.

    Lane `8 j + r` gives the address of row `r` of matrix `j`.
    """

    def needs(self) -> str:
        return "ldmatrix"

    def cuda(self, out: Writer) -> str:
        helper, instruction = self._spellings()
        held, row = registers(out, "to", self.target, self.count, "="), word("row", out.shared_address(self.source))
        return ptx(out, helper, f"{instruction} $to, [$row];", held, row)

    def simulate(self, machine: Machine) -> None:
        machine.require_warps("ldmatrix")
        gives_row = machine.threads % WARP < 8 * self.count
        rows = machine.read(self.source, CHUNK_BYTES, CHUNK_BYTES, only=gives_row, by_warp=True)
        lanes = rows.shape[:-1]
        halves = rows.view(np.uint16).reshape(*lanes[:-1], -1, WARP * 8)
        held = halves.take(_matrix_places(self.count, self.transposed), axis=-1)
        machine.write(self.target, held.reshape(*lanes, -1).view(np.uint8), 4)


class StoreMatrix(_MatrixMove):
    """`stmatrix`: the inverse of `LoadMatrix`."""

    def needs(self) -> str:
        return "stmatrix"

    def cuda(self, out: Writer) -> str:
        helper, instruction = self._spellings()
        row, held = word("row", out.shared_address(self.target)), registers(out, "from", self.source, self.count)
        return ptx(out, helper, f"{instruction} [$row], $from;", row, held)

    def simulate(self, machine: Machine) -> None:
        machine.require_warps("stmatrix")
        held = machine.read(self.source, 4 * self.count, 4)
        lanes = held.shape[:-1]
        halves = np.zeros((*lanes[:-1], lanes[-1] // WARP, WARP * 8), np.uint16)
        halves[..., _matrix_places(self.count, self.transposed)] = held.view(np.uint16).reshape(*halves.shape[:-1], -1)
        gives_row = machine.threads % WARP < 8 * self.count
        machine.write(self.target, halves.reshape(*lanes, 8).view(np.uint8), CHUNK_BYTES, only=gives_row, by_warp=True)


class AsyncCopy(Instruction):
    """`cp.async`: starts to copy 4, 8 or 16 aligned bytes from global to shared memory.

    Unless `valid`, it writes zeros and does not read `source`, which may then be out of bounds.
    """

    target: Address
    source: Address
    size_bytes: int
    valid: Expr = TRUE

    reads = ("source",)
    writes = ("target",)

    def needs(self) -> str:
        return "cp_async"

    def cuda(self, out: Writer) -> str:
        size = self.size_bytes
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$to], [$from], {size}"
        ends = word("to", out.shared_address(self.target)), wide("from", out.pointer(self.source))
        if self.valid is TRUE:
            return ptx(out, f"cp_async_{size}", f"{text};", *ends)
        wanted = word("bytes", f"{out.operand(self.valid)} ? {size} : 0")
        return ptx(out, f"cp_async_{size}_or_zeros", f"{text}, $bytes;", *ends, wanted)

    def simulate(self, machine: Machine) -> None:
        size = self.size_bytes
        machine.start_copy(self.target, machine.read(self.source, size, size, only=machine.value(self.valid)))


class AsyncCommit(Instruction):
    """Closes this thread's group of `AsyncCopy`s, which may be empty."""

    def needs(self) -> str:
        return "cp_async"

    def cuda(self, out: Writer) -> str:
        return ptx(out, "cp_async_commit", "cp.async.commit_group;")

    def simulate(self, machine: Machine) -> None:
        machine.commit("copies")


class AsyncWait(Instruction):
    """Waits until at most the newest `pending` of this thread's groups of `AsyncCopy`s are unfinished."""

    pending: int

    def needs(self) -> str:
        return "cp_async"

    def cuda(self, out: Writer) -> str:
        return ptx(out, f"cp_async_wait_{self.pending}", f"cp.async.wait_group {self.pending};")

    def simulate(self, machine: Machine) -> None:
        machine.wait_for_groups("copies", self.pending)


@cache
def _matrix_places(count: int, transposed: bool) -> Any:
    """For each lane's 16-bit halves in order, where they lie in the warp's rows of eight halves laid end to end."""
    lane, matrix, half = np.indices((WARP, count, 2))
    row, column = lane // 4, 2 * (lane % 4) + half
    if transposed:
        row, column = column, row
    return ((8 * matrix + row) * 8 + column).ravel()


class Prefetch(Instruction):
    """Starts to bring the line of a tensor's element into a cache. With `keep`, L2 evicts that line last."""

    element: Address
    cache: Literal["L1", "L2"]
    keep: bool = False

    def cuda(self, out: Writer) -> str:
        keeps = self.keep and "cp_async" in out.arch.features  # priorities came with the same GPUs
        text = f"prefetch.global.{self.cache}{'::evict_last' * keeps} [$at];"
        return ptx(out, f"prefetch_{self.cache}", text, wide("at", out.pointer(self.element)), touches_memory=False)

    def simulate(self, machine: Machine) -> None:
        pass


class StoreHalf(Instruction):
    """Sets the half of `byte` at `shift` to `bits`, which are below 16.

    Another thread may have the byte's other half, or be storing the same value to this one.
    """

    byte: Load
    shift: Expr
    bits: Expr

    writes = ("byte",)

    def cuda(self, out: Writer) -> str:
        operands = out.pointer(self.byte), out.expr(self.shift), out.expr(self.bits)
        return f"{out.helper('store_half', _STORE_HALF)}({', '.join(operands)});"

    def simulate(self, machine: Machine) -> None:
        machine.store_half(self.byte, machine.value(self.shift), machine.value(self.bits))


_STORE_HALF = """\
TW_INLINE void $NAME(unsigned char* at, unsigned shift, unsigned bits) {
    const unsigned before = (unsigned long long)at & 3;
    unsigned* const word = (unsigned*)(at - before);
    atomicAnd(word, ~((15u ^ bits) << (8 * before + shift)));
    atomicOr(word, bits << (8 * before + shift));
}"""
