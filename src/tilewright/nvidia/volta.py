"""Volta's MMA, which later GPUs still run, slowly."""

from __future__ import annotations

from typing import Any

from tilewright.ir.dtypes import FLOAT16
from tilewright.nvidia.base import WARP, Writer, ptx, registers
from tilewright.nvidia.machine import Machine, meaning, np
from tilewright.nvidia.tensor_core import TensorCoreInstruction


class QuadPairMma(TensorCoreInstruction):
    """Four products of 8 x 4 by 4 x 8 halves. Product `q` is held by the four lanes from `4 q`, and from `16 + 4 q`."""

    a_layout: str
    b_layout: str

    def needs(self) -> str:
        return "mma_f16_k4"

    def cuda(self, out: Writer) -> str:
        sums = self.c.buffer.dtype
        kind = f"m8n8k4.{self.a_layout}.{self.b_layout}.f{sums.bits}.f16.f16.f{sums.bits}"
        inputs = registers(out, "a", self.a, 2), registers(out, "b", self.b, 2)
        text, c = f"mma.sync.aligned.{kind} $c, $a, $b, $c;", registers(out, "c", self.c, 2 * sums.bytes, "+")
        return ptx(out, "mma_m8n8k4", text, c, *inputs, touches_memory=False)

    def simulate(self, machine: Machine) -> None:
        machine.require_warps("mma.sync")
        dtype = self.c.buffer.dtype
        a = _by_depth(machine.read(self.a, 8, 4), self.a_layout == "row")
        b = _by_depth(machine.read(self.b, 8, 4), self.b_layout == "col")
        lane, i = np.indices((WARP, 8))
        row, column = (lane % 4, i) if dtype is FLOAT16 else (lane % 2 + (i & 2), (i & 5) + (lane & 2))
        product = (a @ b.swapaxes(-1, -2))[:, lane // 4 % 4, row + lane // 16 * 4, column].reshape(-1, 8)
        c = machine.read(self.c, 8 * dtype.bytes, 4).view(meaning.array_type(dtype))
        machine.write(self.c, meaning.add_product(c, product, dtype).view(np.uint8), 4)


def _by_depth(data: Any, lanes_hold_depth: bool) -> Any:
    """Each warp's four operands, with K last."""
    held = meaning.mma_operand(data.view(np.float16), FLOAT16).reshape(-1, 2, 4, 4, 4).swapaxes(1, 2)
    return (held if lanes_hold_depth else held.swapaxes(-1, -2)).reshape(-1, 4, 8, 4)
