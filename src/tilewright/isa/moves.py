"""Instructions that move several elements at once between registers and memory."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.arithmetic import TRUE
from tilewright.ir.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16
from tilewright.ir.expr import Address, Expr
from tilewright.isa.base import Instruction, Writer, ptx, registers, wide, word

_VECTOR_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


@dataclass(frozen=True, eq=False, repr=False)
class VectorMove(Instruction):
    """Moves up to 16 bytes, or zeros if there is no `source`. Both ends are aligned to the size, and in bounds."""

    target: Address
    source: Address | None
    size_bytes: int

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        vector = _VECTOR_TYPES[self.size_bytes]
        value = f"*(const {vector}*){out.pointer(self.source)}" if self.source else "{}"
        return f"*({vector}*){out.pointer(self.target)} = {value};"


@dataclass(frozen=True, eq=False, repr=False)
class ConvertPair(Instruction):
    """Casts two float32 values into neighbouring registers of a 16- or 8-bit float type, the first at an even index."""

    target: Address
    low: Expr
    high: Expr

    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        dtype = self.target.buffer.dtype
        pair = {
            FLOAT16: "f16x2",
            BFLOAT16: "bf16x2",
            FLOAT8_E4M3: "satfinite.e4m3x2",
            FLOAT8_E5M2: "satfinite.e5m2x2",
        }[dtype]
        both, constraint = ("unsigned", "r") if dtype.bits == 16 else ("unsigned short", "h")
        function = out.helper(
            f"convert_pair_{out.type(dtype)}",
            f"TW_INLINE void $NAME({out.type(dtype)}* to, float low, float high) {{\n"
            f'    asm("cvt.rn.{pair}.f32 %0, %1, %2;" : "={constraint}"(*({both}*)to) : "f"(high), "f"(low));\n}}',
        )
        return f"{function}({out.pointer(self.target)}, {out.expr(self.low)}, {out.expr(self.high)});"


@dataclass(frozen=True, eq=False, repr=False)
class LoadMatrix(Instruction):
    """`ldmatrix`: a warp loads `count` matrices of 8 rows of 16 bytes, one into each 32-bit register.

    Lane `8 j + r` gives the address of row `r` of matrix `j`.
    """

    target: Address
    source: Address
    count: int
    transposed: bool = False

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        form = f"x{self.count}{'.trans' * self.transposed}"
        return ptx(
            out,
            f"ldmatrix_{form.replace('.', '_')}",
            f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 $to, [$row];",
            registers(out, "to", self.target, self.count, "="),
            word("row", out.shared_address(self.source)),
        )


@dataclass(frozen=True, eq=False, repr=False)
class StoreMatrix(Instruction):
    """`stmatrix`: the inverse of `LoadMatrix`."""

    target: Address
    source: Address
    count: int
    transposed: bool = False

    reads = ("source",)
    writes = ("target",)

    def cuda(self, out: Writer) -> str:
        form = f"x{self.count}{'.trans' * self.transposed}"
        return ptx(
            out,
            f"stmatrix_{form.replace('.', '_')}",
            f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$row], $from;",
            word("row", out.shared_address(self.target)),
            registers(out, "from", self.source, self.count),
        )


@dataclass(frozen=True, eq=False, repr=False)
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

    def cuda(self, out: Writer) -> str:
        size = self.size_bytes
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$to], [$from], {size}"
        ends = word("to", out.shared_address(self.target)), wide("from", out.pointer(self.source))
        if self.valid is TRUE:
            return ptx(out, f"cp_async_{size}", f"{text};", *ends)
        wanted = word("bytes", f"{out.expr(self.valid)} ? {size} : 0")
        return ptx(out, f"cp_async_{size}_or_zeros", f"{text}, $bytes;", *ends, wanted)


@dataclass(frozen=True, eq=False, repr=False)
class AsyncCommit(Instruction):
    """Closes this thread's group of `AsyncCopy`s, which may be empty."""

    def cuda(self, out: Writer) -> str:
        return ptx(out, "cp_async_commit", "cp.async.commit_group;")


@dataclass(frozen=True, eq=False, repr=False)
class AsyncWait(Instruction):
    """Waits until at most the newest `pending` of this thread's groups of `AsyncCopy`s are unfinished."""

    pending: int

    def cuda(self, out: Writer) -> str:
        return ptx(out, f"cp_async_wait_{self.pending}", f"cp.async.wait_group {self.pending};")
