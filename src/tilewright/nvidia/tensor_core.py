"""MMAs: `mma.sync` for a warp, and `wgmma` for a warpgroup. Operand types are those of the buffers."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, Literal, NamedTuple

from tilewright.diagnostics import ExecutionError
from tilewright.ir import dtypes
from tilewright.ir.arithmetic import FALSE, TRUE, ZERO
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Address, Expr
from tilewright.nvidia import sparsity
from tilewright.nvidia.base import WARP, WARPGROUP, Instruction, Operand, Writer, ptx, registers, word
from tilewright.nvidia.machine import CHUNK_BYTES, Machine, meaning, np, swizzle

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


def wgmma_feature(a: dtypes.DType, b: dtypes.DType) -> str:
    """What a target must have for `wgmma` to take these types."""
    return "wgmma_mixed_sign" if a.is_integer and a is not b else "wgmma"


@cache
def wgmma_widths(inputs: dtypes.DType) -> tuple[int, ...]:
    return tuple(n for n in range(8, 257, 8) if inputs.is_float or n <= 24 or n % 16 == 0)


def _types(c: Address, a: Address, b: Address) -> list[str]:
    return [_SUM_TYPES[c.buffer.dtype], _INPUT_TYPES[a.buffer.dtype], _INPUT_TYPES[b.buffer.dtype]]


class TensorCoreInstruction(Instruction):
    """Multiplies `a` by `b` into `c`. An operand in registers is the address of each thread's first."""

    c: Address
    a: Address
    b: Address

    reads: ClassVar[tuple[str, ...]] = ("c", "a", "b")
    writes = ("c",)


class Mma(TensorCoreInstruction):
    """`c += a @ b` for 16 rows and 8 columns, all in registers. `k_bytes` is 32, or 16 as on Turing.

    With a register of `metadata`, `a` is sparse, and `b` twice as deep.
    """

    k_bytes: int = K_BYTES
    metadata: Address | None = None
    selector: int = 0
    saturates: bool = False
    in_halves: bool = False
    """Whether each byte of `a` and `b` is two 4-bit integers, the low one first."""

    reads = ("c", "a", "b", "metadata")

    def needs(self) -> str:
        inputs = self.a.buffer.dtype
        if inputs.is_float and inputs.bits == 8:
            return "mma_fp8"
        return "mma_f16_k8" if inputs is dtypes.FLOAT16 and self.k_bytes < K_BYTES else "mma"

    @property
    def depth_bytes(self) -> int:
        return self.k_bytes * (2 if self.metadata else 1)

    def cuda(self, out: Writer) -> str:
        shape, types = f"m16n8k{self.depth_bytes // self.a.buffer.dtype.bytes}", _types(self.c, self.a, self.b)
        # PTX takes TF32 operands only in untyped registers.
        a = Operand("a", "r", f"(unsigned*){out.pointer(self.a)}", self.k_bytes // 8)
        b = Operand("b", "r", f"(unsigned*){out.pointer(self.b)}", self.depth_bytes // 16)
        if self.in_halves:
            shape, types = f"m16n8k{2 * self.depth_bytes}", [name.replace("8", "4") for name in types]
        opcode = f"mma{'.sp' * bool(self.metadata)}.sync.aligned.{shape}.row.col{'.satfinite' * self.saturates}"
        places = [word("e", f"*(unsigned*){out.pointer(self.metadata)}")] if self.metadata else []
        return ptx(
            out,
            f"mma_{shape}_{'_'.join(types)}",
            f"{opcode}.{'.'.join(types)}.{types[0]} $c, $a, $b, $c{f', $e, {self.selector}' * len(places)};",
            registers(out, "c", self.c, self.c.buffer.dtype.bytes, "+"),
            a,
            b,
            *places,
            touches_memory=False,
        )

    def simulate(self, machine: Machine) -> None:
        machine.require_warps("mma.sync")
        dtype, inputs = self.c.buffer.dtype, self.a.buffer.dtype
        a = _from_registers(machine.read(self.a, self.k_bytes // 2, 4), inputs, "a")
        b = _from_registers(machine.read(self.b, self.depth_bytes // 4, 4), self.b.buffer.dtype, "b")
        if self.in_halves:
            a, b = _halves(a, inputs), _halves(b.swapaxes(-1, -2), self.b.buffer.dtype).swapaxes(-1, -2)
        if self.metadata:
            codes = sparsity.from_registers(machine.read(self.metadata, 4, 4), inputs, self.selector)
            a = sparsity.expanded(a, codes, inputs)
        c = machine.read(self.c, 4 * dtype.bytes, 4).view(meaning.array_type(dtype))
        product = _to_registers(a @ b)
        if self.saturates:
            product = np.clip(product + c, dtype.smallest, dtype.largest) - c
        machine.write(self.c, meaning.add_product(c, product, dtype).view(np.uint8), 4)


class DoubleMma(TensorCoreInstruction):
    """`c += a @ b` in float64, for 8 rows, 8 columns and a depth of 4. A lane has one element of each input."""

    def needs(self) -> str:
        return "mma"

    def cuda(self, out: Writer) -> str:
        c, a, b = (out.pointer(operand) for operand in (self.c, self.a, self.b))
        operands = Operand("c", "+d", c, 2), Operand("a", "d", a, 1), Operand("b", "d", b, 1)
        text = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 $c, $a, $b, $c;"
        return ptx(out, "mma_m8n8k4_f64", text, *operands, touches_memory=False)

    def simulate(self, machine: Machine) -> None:
        machine.require_warps("mma.sync")
        c, a, b = (
            machine.read(operand, 8 * count, 8).view(np.float64).reshape(-1, 8, 4 * count)
            for operand, count in ((self.c, 2), (self.a, 1), (self.b, 1))
        )
        machine.write(self.c, (c + a @ b.swapaxes(-1, -2)).reshape(-1, 2).view(np.uint8), 8)


def _halves(rows: Any, dtype: dtypes.DType) -> Any:
    """Rows of bytes as rows of 4-bit integers, signed if the bytes are."""
    halves = sparsity.nibbles_of(rows.astype(np.int64).astype(np.uint8)).astype(np.float64)
    return halves - 16 * (halves >= 8) * (dtype is dtypes.INT8)


def descriptor_bits(swizzle_bytes: int, leading_bytes: int, stride_bytes: int) -> int:
    """A matrix descriptor, less its start address."""
    return {0: 0, 128: 1, 64: 2, 32: 3}[swizzle_bytes] << 62 | stride_bytes >> 4 << 32 | leading_bytes >> 4 << 16


class Step(NamedTuple):
    """How many elements past those of a chain's first instruction the operands of another start."""

    c: int = 0
    a: int = 0
    b: int = 0
    metadata: int = 0


class Wgmma(TensorCoreInstruction):
    """Starts `c = (c if accumulate else 0) + a @ b` for 64 rows and `n` columns.

    `b` is in shared memory, and `a` there or in four registers. A shared operand's descriptor is its bits, with its
    address (before swizzling) in the low 14. A `transposed` operand is stored with K as its rows.

    With several `steps` it is a chain of such instructions, where each but the first on its part of `c` accumulates.
    """

    n: int
    accumulate: Expr
    a_bits: int
    b_bits: int
    a_transposed: bool = False
    b_transposed: bool = False
    steps: tuple[Step, ...] = (Step(),)
    fenced: bool = False
    """Whether it begins with a `WgmmaFence`. Its registers then need no `PinRegisters` before it."""
    metadata: Address | None = None
    """A register. With it, `a` is sparse, and `b` twice as deep."""
    in_place: bool = False
    """Whether `c` keeps its registers even if it is overwritten."""
    selector: int = 0
    negated: bool = False
    """Whether the product is subtracted."""
    shifts: tuple[Expr, Expr] = (ZERO, ZERO)
    """The chunks that the program's own descriptors lie past `a` and `b`, as stored. Lowering adds them in."""

    reads = ("c", "a", "b", "metadata")

    @property
    def operands(self) -> tuple[Address, ...]:
        """In the order of a `Step`."""
        return (self.c, self.a, self.b, self.metadata) if self.metadata else (self.c, self.a, self.b)

    @property
    def depth_bytes(self) -> int:
        return K_BYTES * (2 if self.metadata else 1)

    def needs(self) -> str:
        return wgmma_feature(self.a.buffer.dtype, self.b.buffer.dtype)

    def cuda(self, out: Writer) -> str:
        inputs, sums, last = self.a.buffer.dtype, self.c.buffer.dtype, Step(*map(max, zip(*self.steps)))
        shape, c_count = f"m64n{self.n}k{self.depth_bytes // inputs.bytes}", self.n * sums.bytes // 8
        types = ".".join(_types(self.c, self.a, self.b))
        opcode = f"wgmma.mma_async{'.sp' * bool(self.metadata)}.sync.aligned.{shape}.{types}"
        codes = range(last.metadata // 2 + 1 if self.metadata else 0)
        in_registers = self.a.buffer.scope is not Scope.SHARED
        flags = [-1 if self.negated else 1, 1] if inputs.is_float else []
        if inputs.bits == 16:
            flags += [self.b_transposed] if in_registers else [self.a_transposed, self.b_transposed]

        def low_word(name: str, start: Address, bits: int) -> Operand:
            """Only the low word of a descriptor varies, so only it is computed."""
            return word(name, out.descriptor(start) + (f" + {bits & 0xFFFFFFFF:#x}" if bits & 0xFFFFFFFF else ""))

        def descriptor(name: str, offset: int, bits: int) -> str:
            distance = offset * inputs.bytes // CHUNK_BYTES
            return f"add.s32 low, ${name}, {distance}; mov.b64 {name}, {{low, {bits >> 32:#x}}}; "

        def instruction(step: Step, opens: bool) -> str:
            c, a = step.c * sums.bytes // 4, step.a * inputs.bytes // 4
            before = descriptor("a", step.a, self.a_bits) * (not in_registers) + descriptor("b", step.b, self.b_bits)
            operands = [f"$c[{c}:{c + c_count}]", f"$a[{a}:{a + 4}]" if in_registers else "a", "b"]
            operands += [*[f"$e{step.metadata // 2}, {self.selector}"] * bool(self.metadata), "p" if opens else "1"]
            return f"{before}{opcode} {', '.join((*operands, *(str(int(flag)) for flag in flags)))};"

        lines = (
            "{ .reg .pred p; .reg .b32 low; .reg .b64 a, b; setp.ne.u32 p, $add, 0;",
            *["wgmma.fence.sync.aligned;"] * self.fenced,
            *map(instruction, self.steps, self._openings()),
        )
        c_total = last.c * sums.bytes // 4 + c_count
        overwrites = self.accumulate is FALSE and c_total == c_count * sum(self._openings())
        return ptx(
            out,
            f"wgmma_{shape}_{'rs' if in_registers else 'ss'}" + f"_x{len(self.steps)}" * (len(self.steps) > 1),
            "\n".join(lines) + " }",
            registers(out, "c", self.c, c_total, "=" if overwrites and not self.in_place else "+"),
            *(Operand(f"e{n}", "+r", f"((unsigned*){out.pointer(self.operands[-1])})[{n}]") for n in codes),
            # A mere input could share registers with `c`, which is written before the last step reads.
            Operand("a", "+r", f"(unsigned*){out.pointer(self.a)}", last.a * inputs.bytes // 4 + 4)
            if in_registers
            else low_word("a", self.a, self.a_bits),
            low_word("b", self.b, self.b_bits),
            word("add", out.expr(self.accumulate)),
            touches_memory=self.fenced,
        )

    def _openings(self) -> list[bool]:
        """Whether each step is the first on its part of `c`."""
        parts = [step.c for step in self.steps]
        return [parts.index(part) == number for number, part in enumerate(parts)]

    @cached_property
    def links(self) -> tuple[Wgmma, ...]:
        """The chain's instructions, one by one."""
        if len(self.steps) == 1:
            return (replace(self, fenced=False),)

        def link(step: Step, opens: bool) -> Wgmma:
            moved = (x.buffer.address(x.args[0] + offset) for x, offset in zip(self.operands, step))
            starts: dict[str, Any] = dict(zip(Step._fields, moved))
            return replace(self, **starts, accumulate=self.accumulate if opens else TRUE, steps=(Step(),), fenced=False)

        return tuple(map(link, self.steps, self._openings()))

    def simulate(self, machine: Machine) -> None:
        if self.fenced:
            machine.fence_registers()
        for link in self.links:
            link._start(machine)

    def _start(self, machine: Machine) -> None:
        machine.require_warps("wgmma", WARPGROUP)
        dtype, inputs = self.c.buffer.dtype, self.a.buffer.dtype
        in_registers = self.a.buffer.scope is not Scope.SHARED
        if self.n not in wgmma_widths(inputs):
            raise ExecutionError(f"wgmma has no {inputs} form with {self.n} columns")
        if (self.a_transposed and in_registers) or ((self.a_transposed or self.b_transposed) and inputs.bits != 16):
            raise ExecutionError("wgmma transposes only 16-bit operands in shared memory")
        accumulate = machine.uniform(self.accumulate, "whether a wgmma accumulates")
        registers = [(self.c, self.n // 2 * dtype.bytes), *[(self.a, 16)] * in_registers]
        registers += [(self.metadata, 4)] if self.metadata else []
        c, *held = (machine.registers(*operand) for operand in registers)
        a_shift, b_shift = (machine.uniform(shift, "a matrix descriptor") for shift in self.shifts)
        b = _SharedMatrix(machine, self.b, self.b_bits + b_shift, self.n, self.b_transposed, self.depth_bytes)
        a = None if in_registers else _SharedMatrix(machine, self.a, self.a_bits + a_shift, 64, self.a_transposed)
        warps = machine.threads[::WARP] // WARP % 4

        def multiply() -> None:
            left = a.values().reshape(4, 16, -1)[warps] if a else _from_registers(held[0][...], inputs, "a")
            if self.metadata:
                left = sparsity.expanded(left, sparsity.from_registers(held[-1][...], inputs, self.selector), inputs)
            product = _to_registers((-left if self.negated else left) @ b.values().T)
            sums = c[...].view(meaning.array_type(dtype)) if accumulate else None
            c[...] = np.ascontiguousarray(meaning.add_product(sums, product, dtype)).view(np.uint8)

        machine.start_mma(registers, [(matrix.buffer, matrix.rows) for matrix in (a, b) if matrix], multiply)


class WgmmaFence(Instruction):
    """Must come between an ordinary access to a `Wgmma`'s registers and that `Wgmma`, and before the first one."""

    operands: tuple[Region, ...] = ()
    """The registers of the program's own `Wgmma`s after it."""

    def needs(self) -> str:
        return "wgmma"

    def cuda(self, out: Writer) -> str:
        return ptx(out, "wgmma_fence", "wgmma.fence.sync.aligned;")

    def simulate(self, machine: Machine) -> None:
        machine.fence_registers()


class WgmmaCommit(Instruction):
    def needs(self) -> str:
        return "wgmma"

    def cuda(self, out: Writer) -> str:
        return ptx(out, "wgmma_commit", "wgmma.commit_group.sync.aligned;")

    def simulate(self, machine: Machine) -> None:
        machine.commit("mmas")


class WgmmaWait(Instruction):
    """Waits until at most the newest `pending` groups of MMAs are unfinished."""

    pending: int
    retires: tuple[Region, ...] = ()
    """Operands of the tile MMAs that end here: for placing barriers, they are in use until now."""

    def needs(self) -> str:
        return "wgmma"

    def cuda(self, out: Writer) -> str:
        return ptx(out, f"wgmma_wait_{self.pending}", f"wgmma.wait_group.sync.aligned {self.pending};")

    def simulate(self, machine: Machine) -> None:
        machine.wait_for_groups("mmas", self.pending)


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

    def simulate(self, machine: Machine) -> None:
        """Only the C++ compiler sees it."""


@cache
def _operand_places(operand: Literal["a", "b"], count: int, per_register: int) -> Any:
    """For each element of a warp's matrix, its place among the lanes' `count` elements laid end to end."""
    lane, i = np.indices((WARP, count))
    register, k = i // per_register, per_register * (lane % 4) + i % per_register
    if operand == "a":
        row, column = lane // 4 + 8 * (register % 2), k + 4 * per_register * (register // 2)
    else:
        row, column = k + 4 * per_register * register, lane // 4
    places = np.empty((row.max() + 1, column.max() + 1), np.intp)
    places[row, column] = lane * count + i
    return places


def _from_registers(data: Any, dtype: dtypes.DType, operand: Literal["a", "b"]) -> Any:
    """Each warp's matrix, from its lanes' bytes."""
    values = meaning.mma_operand(data.view(meaning.array_type(dtype)), dtype)
    count = values.shape[-1]
    by_warp = values.reshape(*values.shape[:-2], -1, WARP * count)
    return by_warp.take(_operand_places(operand, count, 4 // dtype.bytes), axis=-1)


@cache
def _accumulator_places(columns: int) -> Any:
    lane, i = np.indices((WARP, columns // 2))
    return (lane // 4 + 8 * (i // 2 % 2)) * columns + 8 * (i // 4) + 2 * (lane % 4) + i % 2


def _to_registers(matrices: Any) -> Any:
    """Each lane's accumulator elements, from its warp's 16 rows."""
    *iterations, warps, _, columns = matrices.shape
    held = matrices.reshape(*iterations, warps, -1).take(_accumulator_places(columns), axis=-1)
    return held.reshape(*iterations, warps * WARP, -1)


class _SharedMatrix:
    """The operand that a descriptor names: `extent` along M or N, by `k_bytes` of K."""

    def __init__(
        self, machine: Machine, start: Address, bits: int, extent: int, transposed: bool, k_bytes: int = K_BYTES
    ) -> None:
        descriptor = bits + ((machine.shared_address(start, CHUNK_BYTES) & 0x3FFFF) >> 4)
        self.buffer, self.transposed = start.buffer, transposed
        chunks = _described_chunks(descriptor, extent, transposed, k_bytes)
        self.memory, self.rows = machine.chunks(start.buffer, chunks)

    def values(self) -> Any:
        dtype = self.buffer.dtype
        stored = self.memory.take(self.rows, axis=0).reshape(len(self.rows), -1).view(meaning.array_type(dtype))
        values = meaning.mma_operand(stored, dtype)
        return values.T if self.transposed else values


@lru_cache(maxsize=1024)
def _described_chunks(descriptor: int, extent: int, transposed: bool, k_bytes: int) -> Any:
    """The address of each chunk of each stored row."""
    if descriptor & ~0xC000_3FFF_3FFF_3FFF:
        raise ExecutionError(f"the matrix descriptor {descriptor:#018x} has a base offset or a reserved bit set")
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (0, 128, 64, 32)[descriptor >> 62]
    row, chunk = np.indices((k_bytes // 2, extent // 8) if transposed else (extent, k_bytes // CHUNK_BYTES))
    if not width:
        between_rows, between_chunks = (leading, stride) if transposed else (stride, leading)
        return start + row // 8 * between_rows + row % 8 * CHUNK_BYTES + chunk * between_chunks
    byte = chunk * CHUNK_BYTES
    along_row = byte // width * leading + byte % width if transposed else byte
    return swizzle(start + row // 8 * stride + row % 8 * width + along_row, width)
