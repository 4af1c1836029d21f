"""Matrix products: `mma.sync` for a warp, and `wgmma` for a warpgroup. Operand types are those of the buffers."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import dtypes
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Address, Expr
from tilewright.isa.base import Instruction, Operand, Writer, ptx, registers, word

K_BYTES = 32
"""How much of each operand's row one instruction consumes."""

_INPUT_TYPES = {
    dtypes.FLOAT16: "f16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "tf32",
    dtypes.FLOAT8_E4M3: "e4m3",
    dtypes.FLOAT8_E5M2: "e5m2",
    dtypes.INT8: "s8",
    dtypes.UINT8: "u8",
}
_SUM_TYPES = {dtypes.FLOAT32: "f32", dtypes.FLOAT16: "f16", dtypes.INT32: "s32"}


def multiplies(a: dtypes.DType, b: dtypes.DType, c: dtypes.DType) -> bool:
    """Whether some tensor-core instruction takes these types."""
    if (
        a not in _INPUT_TYPES
        or b not in _INPUT_TYPES
        or (a is not b and (a.bits, b.bits, a.is_float) != (8, 8, b.is_float))
    ):
        return False
    return (
        c in (dtypes.FLOAT32, dtypes.FLOAT16)
        if a is dtypes.FLOAT16
        else c is (dtypes.FLOAT32 if a.is_float else dtypes.INT32)
    )


def _types(c: Address, a: Address, b: Address) -> list[str]:
    return [_SUM_TYPES[c.buffer.dtype], _INPUT_TYPES[a.buffer.dtype], _INPUT_TYPES[b.buffer.dtype]]


@dataclass(frozen=True, eq=False, repr=False)
class Mma(Instruction):
    """`c += a @ b` for 16 rows and 8 columns, all in registers. `k_bytes` is 32, or 16 for Turing's float16."""

    c: Address
    a: Address
    b: Address
    k_bytes: int = K_BYTES

    reads = ("c", "a", "b")
    writes = ("c",)

    def cuda(self, out: Writer) -> str:
        shape, types = f"m16n8k{self.k_bytes // self.a.buffer.dtype.bytes}", _types(self.c, self.a, self.b)
        # PTX takes TF32 operands only in untyped registers.
        a = Operand("a", "r", f"(unsigned*){out.pointer(self.a)}", self.k_bytes // 8)
        b = Operand("b", "r", f"(unsigned*){out.pointer(self.b)}", self.k_bytes // 16)
        return ptx(
            out,
            f"mma_{shape}_{'_'.join(types)}",
            f"mma.sync.aligned.{shape}.row.col.{'.'.join(types)}.{types[0]} $c, $a, $b, $c;",
            registers(out, "c", self.c, self.c.buffer.dtype.bytes, "+"),
            a,
            b,
            touches_memory=False,
        )


def descriptor_bits(swizzle_bytes: int, leading_bytes: int, stride_bytes: int) -> int:
    """A matrix descriptor, less its start address."""
    return {0: 0, 128: 1, 64: 2, 32: 3}[swizzle_bytes] << 62 | stride_bytes >> 4 << 32 | leading_bytes >> 4 << 16


@dataclass(frozen=True, eq=False, repr=False)
class Wgmma(Instruction):
    """Starts `c = (c if accumulate else 0) + a @ b` for 64 rows and `n` columns.

    `b` is in shared memory, and `a` there or in four registers. A shared operand's descriptor is its bits, with its
    address (before swizzling) in the low 14. A `transposed` operand is stored with K as its rows.
    """

    c: Address
    a: Address
    b: Address
    n: int
    accumulate: Expr
    a_bits: int
    b_bits: int
    a_transposed: bool = False
    b_transposed: bool = False

    reads = ("c", "a", "b")
    writes = ("c",)

    def cuda(self, out: Writer) -> str:
        inputs, types = self.a.buffer.dtype, _types(self.c, self.a, self.b)
        in_registers = self.a.buffer.scope is not Scope.SHARED
        shape = f"m64n{self.n}k{K_BYTES // inputs.bytes}"
        flags = [1, 1] if inputs.is_float else []
        if inputs.bits == 16:
            flags += [self.b_transposed] if in_registers else [self.a_transposed, self.b_transposed]

        def descriptor(name: str, start: Address, bits: int) -> tuple[str, Operand]:
            """Only the low word varies, so only it is computed."""
            low = out.descriptor(start) + (f" + {bits & 0xFFFFFFFF:#x}" if bits & 0xFFFFFFFF else "")
            return f".reg .b64 {name}; mov.b64 {name}, {{${name}, {bits >> 32:#x}}};", word(name, low)

        make_b, b = descriptor("b", self.b, self.b_bits)
        if in_registers:
            make_a, a = "", Operand("a", "r", f"(unsigned*){out.pointer(self.a)}", 4)
        else:
            make_a, a = descriptor("a", self.a, self.a_bits)
        return ptx(
            out,
            f"wgmma_{shape}_{'rs' if in_registers else 'ss'}",
            f"{{ .reg .pred p; setp.ne.u32 p, $add, 0; {make_a} {make_b} "
            f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(types)} $c, {'$a' if in_registers else 'a'}, b, p"
            f"{''.join(f', {int(flag)}' for flag in flags)}; }}",
            registers(out, "c", self.c, self.n * self.c.buffer.dtype.bytes // 8, "+"),
            a,
            b,
            word("add", out.expr(self.accumulate)),
            touches_memory=False,
        )


@dataclass(frozen=True, eq=False, repr=False)
class WgmmaFence(Instruction):
    """Must come between an ordinary access to a `Wgmma`'s registers and that `Wgmma`, and before the first one."""

    def cuda(self, out: Writer) -> str:
        return ptx(out, "wgmma_fence", "wgmma.fence.sync.aligned;")


@dataclass(frozen=True, eq=False, repr=False)
class WgmmaCommit(Instruction):
    def cuda(self, out: Writer) -> str:
        return ptx(out, "wgmma_commit", "wgmma.commit_group.sync.aligned;")


@dataclass(frozen=True, eq=False, repr=False)
class WgmmaWait(Instruction):
    """Waits until at most the newest `pending` groups of products are unfinished."""

    pending: int
    retires: tuple[Region, ...] = ()
    """Operands of the tile products that end here: for placing barriers, they are in use until now."""

    def cuda(self, out: Writer) -> str:
        return ptx(out, f"wgmma_wait_{self.pending}", f"wgmma.wait_group.sync.aligned {self.pending};")


@dataclass(frozen=True, eq=False, repr=False)
class PinRegisters(Instruction):
    """Does nothing, but the C++ compiler may not move accesses to the local array across it."""

    buffer: Buffer

    reads = writes = ("buffer",)

    def cuda(self, out: Writer) -> str:
        count = self.buffer.size_bytes // 4
        first = registers(out, "r", self.buffer.address(0), count, "+")
        c_type, pin = "float" if first.constraint == "+f" else "unsigned", f'"{first.constraint}"(r[i])'
        function = out.helper(
            "pin",
            f"template <int Count> TW_INLINE void $NAME({c_type}* r) {{\n"
            f'    TW_UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : {pin} :: "memory");\n}}',
        )
        return f"{function}<{count}>({first.text});"
