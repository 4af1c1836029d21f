"""What a warp pays to reach memory: sectors of a tensor, and passes over the banks of shared memory.

Layouts are chosen by these counts, and the inspection page shows them.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import gcd, prod

import numpy as np

from tilewright._records import Value
from tilewright.analysis.accesses import elements, long_loops
from tilewright.analysis.enumeration import tables
from tilewright.ir.arithmetic import nodes
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Element, Load, Op
from tilewright.ir.statements import Block, For, If, Loop, Stmt, Store
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import children, expressions, find, walk
from tilewright.layout import Digit, Layout, SharedLayout
from tilewright.layout.fitting import Table, tabulate
from tilewright.layout.shared import CHUNK_BYTES, LINE_BYTES
from tilewright.nvidia.base import WARP

BANK_BYTES, SECTOR_BYTES = 4, 32

BARRIER_COST = 32
"""In instructions, as every cost is."""
TYPICAL_ITERATIONS = 16
"""What a longer serial loop counts as."""
SAMPLED_ACCESSES = 4
_LONG = 2**10
"""Stands for the sizes of a tensor that are known only at run time."""


def _distinct(numbers: Table) -> Table:
    """Each row sorted, with -1 in the place of repeats."""
    numbers = np.sort(numbers, axis=-1)
    numbers[..., 1:][numbers[..., 1:] == numbers[..., :-1]] = -1
    return numbers


def _count(numbers: Table) -> Table:
    return np.count_nonzero(_distinct(numbers) >= 0, axis=-1)


def bank_passes(starts: Table, size: int) -> Table:
    """For each group of lanes that the banks serve at once, how many passes it takes.

    `starts` has a row for each access of a warp: the byte at which each lane's `size` bytes start, or -1.
    """
    unit = max(size, BANK_BYTES)
    groups = _distinct(starts.reshape(-1, min(LINE_BYTES // unit, starts.shape[-1])) // unit)
    banks = np.where(groups < 0, -1, groups % (LINE_BYTES // unit))
    return (banks[..., None] == np.arange(LINE_BYTES // unit)).sum(axis=1).max(axis=-1)


def sectors(starts: Table, size: int) -> tuple[Table, Table]:
    """For each such row, how many sectors it touches, and how few could hold its bytes."""
    return _count(starts // SECTOR_BYTES), -(-_count(starts) * size // SECTOR_BYTES)


class Traffic(Value):
    """A sample of the accesses by which a loop's first warp reaches one element."""

    buffer: Buffer
    writes: bool
    starts: Table
    """As for `bank_passes`, in a buffer that is not swizzled."""
    size: int
    count: int
    """How many accesses the sample stands for."""

    def _passes(self, swizzle: SharedLayout | None) -> Table:
        return bank_passes(swizzle.offset(self.starts, 1) if swizzle else self.starts, self.size)

    def cost(self, swizzle: SharedLayout | None = None) -> float:
        if self.buffer.scope is Scope.SHARED:
            sampled = float(self._passes(swizzle).sum()) + len(self.starts) * _address_work(self.buffer, swizzle)
        else:  # the first level of cache keeps what a load leaves of a sector, but each store goes on to the second
            lines = _count(self.starts // LINE_BYTES).sum()
            sampled = float(lines + sectors(self.starts, self.size)[0].sum() / (1 if self.writes else 2))
        return self.count * (1 + sampled / len(self.starts))

    def is_wasteful(self, swizzle: SharedLayout | None = None) -> bool:
        if self.buffer.scope is Scope.SHARED:
            return bool(self._passes(swizzle).max() > 1)
        touched, needed = sectors(self.starts, self.size)
        return bool((touched >= 2 * needed).any())


def _address_work(tile: Buffer, swizzle: SharedLayout | None) -> int:
    """Where rows or slices do not start on the swizzle's period, each address must be worked out by itself."""
    if swizzle is None or not swizzle.lines_per_key:
        return 0
    *outer, row, _ = (stride.low * tile.dtype.bytes for stride in tile.strides)
    period = 8 * swizzle.lines_per_key * LINE_BYTES
    regular = (row % LINE_BYTES == 0 or LINE_BYTES % row == 0) and all(
        n % period == 0 or period % n == 0 for n in outer
    )
    return 0 if regular else 8


def byte_offsets(element: Element, loop: Parallel, position: list[Table]) -> Table | None:
    """Of the element in these iterations, on the first iteration of other loops. `None` if data decides."""
    buffer = element.buffer
    sizes = {var: _LONG for side in (*buffer.shape, *buffer.strides) for var in side.variables}
    found = tables([buffer.offset(element.args)], sizes | dict(zip(loop.vars, position)), 0)
    return None if found is None else (found[0] - min(found[0].min(), 0) // _LONG * _LONG) * buffer.dtype.bits // 8


def traffic(loop: Parallel, layout: Layout, *scopes: Scope) -> list[Traffic]:
    """A vector follows the layout's first register digit. A load may also follow the second, if that is a run too."""
    runs = [digit.extent for digit in layout.registers[: 2 if layout.turned() else 1]]
    sampled = min(layout.register_count, max(prod(runs), SAMPLED_ACCESSES))
    lanes = np.array(layout.group[:WARP])
    position = layout.element(np.resize(lanes, WARP)[None, :], np.arange(sampled)[:, None])
    stored, found = {store.target for store in find(loop.body, Store)}, []
    steps: dict[Element, int] = {}
    singly = {e for inner in long_loops(loop.body) for e in elements(inner.body, *scopes) if inner.var in e.variables}
    for inner in find(loop.body, For):
        for element in (e for e in elements(inner.body, *scopes) if inner.var in e.variables):
            steps[element] = steps.get(element, 1) * max(min(inner.extent.high, TYPICAL_ITERATIONS), 1)
    for element in elements(loop.body, *scopes) if loop.vars else ():
        if isinstance(element, Load) and (starts := byte_offsets(element, loop, position)) is not None:
            writes, bits = element in stored, element.dtype.bits
            width, starts = _vectors(starts, runs[0] if runs and element not in singly else 1, bits)
            if width == 1 and len(runs) > 1 and not writes and element not in singly:
                width, starts = _vectors(starts.reshape(runs[1], -1, WARP).swapaxes(0, 1), runs[1], bits)
            # The compiler loads once what several of a thread's iterations share.
            moves = np.flatnonzero(np.diff(starts[:, 0], prepend=-1))
            count = steps.get(element, 1) * layout.register_count * len(moves) // sampled
            size = max(width * bits // 8, 1)
            found.append(Traffic(element.buffer, writes, starts[moves[:SAMPLED_ACCESSES]], size, max(count, 1)))
    return found


def _vectors(starts: Table, run: int, bits: int) -> tuple[int, Table]:
    """How many of a lane's next elements make one aligned access, and where those accesses start."""
    starts, width = starts.reshape(-1, WARP), gcd(run, 8 * CHUNK_BYTES // bits)
    while width > 1:
        if len(starts) % width == 0:
            parts = starts.reshape(-1, width, WARP)
            in_order = (parts - parts[:, :1] == np.arange(width)[:, None] * bits // 8).all()
            if in_order and not (parts[:, 0] % max(width * bits // 8, 1)).any():
                return width, parts[:, 0]
        width //= 2
    return 1, starts


def repetitions(block: Block, times: int = 1) -> dict[Stmt, int]:
    """How much each statement outside parallel loops counts, for the serial loops around it."""
    found = dict.fromkeys(block, times)
    for stmt in (stmt for stmt in block if stmt.blocks and not stmt.collective):
        length = stmt.extent.high if isinstance(stmt, For) else TYPICAL_ITERATIONS if isinstance(stmt, Loop) else 1
        found |= repetitions(children(stmt), times * max(min(length, TYPICAL_ITERATIONS), 1))
    return found


def index_work(loop: Parallel, layout: Layout) -> float:
    """A thread's divisions and tests of indices. It makes once for a whole run those that do not change along it."""
    run = layout.registers[0] if layout.registers else Digit(1)
    total = 0.0
    for node in nodes(*(expr for stmt in walk(loop.body) for expr in expressions(stmt))):
        if isinstance(node, Op) and node.dtype in (INDEX, BOOL) and not node.variables.isdisjoint(loop.vars):
            total += 1 if loop.vars[run.axis] in node.variables else 1 / run.extent
    return total * layout.register_count


def busy_share(loop: Parallel, layout: Layout) -> float:
    """Of the iterations of its busiest thread, the part that passes the loop's guard."""
    match loop.body:
        case (If(condition=guard, otherwise=()),) if guard.variables <= set(loop.vars):
            if passes := tables([guard], dict(zip(loop.vars, tabulate(layout)))):
                return float(passes[0].mean(axis=-1).max())
    return 1


def open_swizzles(tile: Buffer) -> list[SharedLayout | None]:
    """The ways to store a tile that nothing has fixed: first those that TMA knows too."""
    if len(tile.shape) < 2 or tile.dtype.bits < 8 or tile.base:
        return [None]
    rows, row_bytes = tile.static_shape[-2], tile.static_shape[-1] * tile.dtype.bytes
    widest = filter(None, [SharedLayout.widest(rows, row_bytes)])
    return [None, *widest, *SharedLayout.for_threads(row_bytes, tile.size_bytes)]


class Costs(Value):
    """Of loops, for one warp: an instruction for each iteration, and the memory that they reach."""

    layouts: Mapping[Buffer, object]
    settled: bool
    """Whether tiles without a layout stay row-major. Until then each access counts with the swizzle it likes best."""

    def of(self, loop: Parallel, layout: Layout) -> float:
        memory = sum(map(self._access, traffic(loop, layout, Scope.GLOBAL, Scope.SHARED)))
        return layout.register_count + memory

    def _access(self, part: Traffic) -> float:
        swizzle = self.layouts.get(part.buffer.root)
        if isinstance(swizzle, SharedLayout):
            return part.cost(swizzle)
        is_open = part.buffer.scope is Scope.SHARED and not self.settled and part.is_wasteful()
        return min(map(part.cost, open_swizzles(part.buffer))) if is_open else part.cost()
