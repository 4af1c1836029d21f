"""What the passes of one lowering know and share."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from math import gcd
from typing import NamedTuple

from tilewright.cuda.architecture import Architecture
from tilewright.diagnostics import TOPICS, Position, Remark
from tilewright.ir.arithmetic import substitute
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import POINTER
from tilewright.ir.expr import Expr, Var
from tilewright.ir.program import Facts, Options, Program

VECTOR_BYTES = 16
ALIGN = "pad or align the tensor so that rows and tiles start on multiples of 16 bytes"


class Obstacle(NamedTuple):
    """Why an optimisation cannot be made, and what the user can do about it."""

    reason: str
    fix: str


class Tactic(Enum):
    """An optimisation that costs registers or shared memory, and that a lowering may therefore do without."""

    OCCUPANCY = "occupancy", "several blocks on a multiprocessor"
    OVERLAP = "overlap", "overlapping MMAs"
    PERSISTENCE = "persistence", "persistent blocks"
    TMA_STORE = "tma_store", "storing through TMA"
    FOLDED_CLEAR = "folded_clear", "folding clears into MMAs"
    SPECIALIZATION = "producer", "warp specialisation"
    COPYING_PRODUCER = "copying_producer", "a producer that gathers or converts"
    REGISTER_OPERANDS = "operand_in_registers", "keeping a shared operand in registers"
    TIGHT_FIT = "more_threads", "keeping to the threads as written"
    PREFETCH = "prefetch", "fetching into registers ahead"
    FOUND_LOADS = "tile_load", "treating loops and branches as tile loads"
    WHOLE_MIRRORS = "fragment_in_registers", "passing whole fragments through shared memory"
    SPLIT_K = "split_k", "sharing a loop of MMAs among blocks"
    STAGED_HANDSHAKES = "pipelining", "stages for the tiles that its own roles hand over"
    REGISTER_TRADES = "register_trades", "the program's own register trades"

    def __init__(self, remark_name: str, description: str) -> None:
        self.remark_name, self.description = remark_name, description


@dataclass
class Context:
    program: Program
    arch: Architecture
    facts: Facts
    forgone: frozenset[Tactic] = frozenset()
    used: set[Tactic] = field(default_factory=set)
    remarks: dict[Remark, None] = field(default_factory=dict)
    counters: list[Buffer] = field(default_factory=list)

    @property
    def options(self) -> Options:
        return self.program.options

    def has(self, feature: str) -> bool:
        allowed = {"tma": self.options.tma, "wgmma": self.options.wgmma, "cp_async": self.options.async_copy}
        return feature in self.arch.features and allowed.get(feature, True)

    def allows(self, tactic: Tactic) -> bool:
        return tactic not in self.forgone

    def remark(self, name: str, message: str, at: Position | None, *, fix: str | None = None) -> None:
        """Says that the optimisation of this name was made, or with a `fix` that it was missed."""
        assert name in TOPICS, name
        self.remarks[Remark(name, message, at, fix)] = None

    def missed(self, name: str, loss: str, obstacle: Obstacle, at: Position | None) -> None:
        self.remark(name, f"{loss}: {obstacle.reason}", at, fix=obstacle.fix)

    @cached_property
    def _known_sizes(self) -> dict[Var, Expr]:
        return {size: Var(size.name, size.dtype, by, size.high, by) for size, by in self.facts.divisors}

    def informed(self, expr: Expr) -> Expr:
        """A stand-in whose range, divisor and folding reflect the facts. It is for asking questions only."""
        return substitute(expr, self._known_sizes)

    def if_aligned(self, offset: Expr) -> Expr:
        """`informed`, with each pointer on a vector's boundary. `branch_on_alignment` tests that for wide accesses."""
        pointers = (var for var in offset.variables if var.dtype is POINTER)
        aligned: dict[Var, Expr] = {var: Var(var.name, POINTER, var.low, var.high, VECTOR_BYTES) for var in pointers}
        return self.informed(substitute(offset, aligned))

    def divides(self, divisor: int, index: Expr) -> bool:
        return index.divisor % divisor == 0 or self.informed(index).divisor % divisor == 0

    def alignment_bytes(self, buffer: Buffer) -> int:
        """Of its first element, up to a vector's size."""
        root = buffer.root
        unknown = root.scope is Scope.GLOBAL and root in self.program.params and root not in self.facts.aligned
        return gcd(root.dtype.bytes if unknown else VECTOR_BYTES, buffer.offset_bytes)
