"""What an instruction may ask of the interpreter.

An instruction is simulated for many lanes at once. A value is a scalar where all lanes agree, and otherwise an array
whose last axis is the threads; earlier axes are iterations of loops that run together. Bytes add a last axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tilewright._lazy import OnFirstUse, np
from tilewright._records import Value
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address, Expr, Load, Var

if TYPE_CHECKING:
    from tilewright.nvidia import meaning
else:
    meaning = OnFirstUse("tilewright.nvidia.meaning")

__all__ = ["CHUNK_BYTES", "Machine", "Mbarrier", "Queue", "Wait", "Waits", "Work", "meaning", "np", "swizzle"]

CHUNK_BYTES = 16
"""The unit in which TMA, `wgmma` and `ldmatrix` address shared memory."""


class Wait(Value):
    """Why threads cannot go on yet."""

    ready: Callable[[], bool]
    reason: Callable[[], str]
    on_other_blocks: bool = False


Waits = Iterator[Wait] | None
Work = Callable[[], None]
Queue = Literal["copies", "stores", "writes", "mmas"]
"""What threads commit in groups: `cp.async`, TMA stores' reads of their boxes, their writes, and `wgmma`."""


def swizzle(addresses: Any, width_bytes: int) -> Any:
    """Where TMA and `wgmma` find the bytes of these shared addresses."""
    return addresses ^ ((addresses >> 7 & width_bytes // CHUNK_BYTES - 1) << 4) if width_bytes else addresses


class Mbarrier(Protocol):
    def arrive(self, threads: Any, visitor: Any = None) -> None: ...

    def expect(self, size_bytes: int) -> None: ...

    def wait(self, parity: int, threads: Any) -> Iterator[Wait]: ...


class Machine(Protocol):
    """The lanes that run an instruction. Its methods act on the active ones, and raise `ExecutionError` on a fault."""

    threads: Any
    """Each lane's index in its block."""
    mask: Any
    """Which lanes are active: `True` for all, or an array."""

    def value(self, expr: Expr) -> Any: ...

    def uniform(self, expr: Expr, what: str) -> int:
        """An integer on which the lanes must agree."""

    def define(self, var: Var, value: Any) -> None: ...

    def active(self, *values: Any) -> list[Any]:
        """Each value as a flat array, with an entry for each active lane."""

    def cases(self, *values: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
        """Each combination of integers that occurs, with the threads that have it."""

    def where(self) -> str:
        """Names the block, for messages."""

    def require_warps(self, what: str, size: int = 32) -> None:
        """Each aligned group of `size` threads must be active as a whole, or not at all."""

    def read(self, address: Address, size: int, alignment: int, only: Any = True, by_warp: bool = False) -> Any:
        """Each lane's `size` bytes. An access `by_warp` is made on behalf of all its lanes."""

    def write(self, address: Address, data: Any, alignment: int, only: Any = True, by_warp: bool = False) -> None: ...

    def update(self, target: Load, operator: str, value: Any, order: str, wants_old: bool) -> Any:
        """An atomic operation by each lane in turn."""

    def store_half(self, byte: Load, shift: Any, bits: Any) -> None:
        """Sets the four bits at each lane's `shift` to those of `bits`."""

    def add_vector(self, target: Address, data: Any) -> None:
        """Atomically adds each lane's bytes, as elements of the target."""

    def shared_address(self, address: Address, alignment: int) -> int:
        """A 32-bit address on which the lanes agree."""

    def chunks(self, buffer: Buffer, addresses: Any) -> tuple[Any, Any]:
        """The shared memory that holds `buffer` as rows of a chunk each, and the rows at these addresses."""

    def registers(self, address: Address, size: int) -> Any:
        """Each lane's bytes, which `[...]` reads or writes as they are then."""

    def tensor(self, buffer: Buffer, box: Sequence[slice], strides_bytes: Sequence[int]) -> Any:
        """A live view of a box of global memory, counted from the buffer's first element."""

    def reach_by_tma(self, buffer: Buffer, part: Any, kind: Literal["load", "store", "sum"]) -> None:
        """Notes that one thread starts such a copy of this part of a `tensor`."""

    def each_thread(self) -> Iterator[Machine]:
        """The active lanes, one at a time."""

    def start_copy(self, target: Address, data: Any) -> None:
        """A `cp.async` of each lane's bytes."""

    def start_load(self, box: Buffer, rows: Any, barrier: Address, work: Work) -> None:
        """A TMA load, whose `work` fills these rows of `chunks`."""

    def start_store(self, box: Buffer, rows: Any, work: Work) -> None: ...

    def start_mma(
        self, registers: Sequence[tuple[Address, int]], shared: Sequence[tuple[Buffer, Any]], work: Work
    ) -> None:
        """A `wgmma`. It updates the first of the `registers`, each with its size, and reads everything else."""

    def commit(self, queue: Queue) -> None: ...

    def wait_for_groups(self, queue: Queue, pending: int) -> None: ...

    def fence_registers(self) -> None: ...

    def fence_proxy(self, memory: Scope) -> None: ...

    def init_mbarrier(self, address: Address, count: int) -> None: ...

    def mbarriers(self, address: Address, value: Any = 0) -> Iterator[tuple[Mbarrier, int, Any]]:
        """Each combination of a barrier and a value that occurs, with the threads that have it."""

    def arrive_after_copies(self, address: Address, is_extra: bool) -> None:
        """An arrival that `is_extra` is first added to those that the phase needs."""

    def barrier(self, number: Expr, threads: Expr | None, waits: bool = True) -> list[Wait]:
        """Arrives at the named barriers, and returns what lanes that `waits` must then wait for."""

    def warp_barrier(self, lanes: Any) -> None: ...

    def arrive_in_cluster(self, relaxed: bool) -> None: ...

    def wait_in_cluster(self) -> Iterator[Wait]: ...

    def visits(self, ranks: Any, *places: Address) -> Iterator[tuple[Machine, list[Address]]]:
        """For each of the lanes' `ranks`: those lanes at work on that block's shared memory, and the places there."""

    def grid_barrier(self) -> Iterator[Wait]: ...

    def trade_registers(self, count: int, increase: bool) -> Iterator[Wait]: ...

    def exit(self) -> None: ...

    def debug(self, block: Sequence[int]) -> None:
        """Opens the debugger, if this is the block with these indices."""
