"""Instructions by which a warp's lanes exchange values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.ir.dtypes import UINT32
from tilewright.ir.expr import Const, Expr, Var
from tilewright.isa.base import WARP, Instruction, Writer

ALL_LANES = Const(0xFFFFFFFF, UINT32)


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Instruction):
    """CUDA's `__shfl_*_sync`, on a value of any dtype. `lane` is the source lane, the XOR mask or the distance."""

    result: Var
    kind: Literal["index", "xor", "down", "up"]
    value: Expr
    lane: Expr
    width: int = WARP
    mask: Expr = ALL_LANES

    binds = ("result",)

    def cuda(self, out: Writer) -> str:
        function = "__shfl_sync" if self.kind == "index" else f"__shfl_{self.kind}_sync"
        value, narrow = out.expr(self.value), self.value.dtype.bits < 32
        operands = [out.expr(self.mask), f"(int)({value})" if narrow else value, out.expr(self.lane)]
        call = f"{function}({', '.join(operands + [str(self.width)] * (self.width != WARP))})"
        return out.define(self.result, f"({out.type(self.result.dtype)}){call}" if narrow else call)


@dataclass(frozen=True, eq=False, repr=False)
class Vote(Instruction):
    """A uint32 with a bit for each lane of `mask` whose `condition` holds."""

    result: Var
    condition: Expr
    mask: Expr = ALL_LANES

    binds = ("result",)

    def cuda(self, out: Writer) -> str:
        return out.define(self.result, f"__ballot_sync({out.expr(self.mask)}, {out.expr(self.condition)})")


@dataclass(frozen=True, eq=False, repr=False)
class Elect(Instruction):
    """True in the first lane of a whole warp. Unlike a test of the lane, it tells ptxas that one thread goes on."""

    result: Var

    binds = ("result",)

    def cuda(self, out: Writer) -> str:
        function = out.helper(
            "elect",
            "TW_INLINE bool $NAME() {\n    unsigned chosen;\n"
            '    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));\n'
            "    return chosen;\n}",
        )
        return out.define(self.result, f"{function}()")
