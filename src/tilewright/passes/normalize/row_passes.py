"""Where an MMA's result is used up at once and leaves the registers no room, the two halves of its rows take turns.

    part = a @ b                    part = a[:64] @ b;  top += part * scale[:64]
    total += part * scale     ->    part = a[64:] @ b;  bottom += part * scale[64:]

Every fragment that shares those rows is cut in two. Legal when no statement mixes one row of them with another,
and nothing between the MMA and the last use of its result changes their operands or signals.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.analysis.accesses import elements
from tilewright.analysis.dependence import anchor_in
from tilewright.analysis.liveness import overwrites
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Const, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Let, Role, Stmt
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import (
    buffers_in,
    children,
    contains,
    effects,
    find,
    map_blocks,
    map_elements,
    own_effects,
    renew,
    substitute_in,
)
from tilewright.nvidia.base import WARPGROUP
from tilewright.passes.context import Context
from tilewright.passes.normalize.thread_count import ROOM_BYTES

WGMMA_ROWS = 64


def multiply_in_passes(kernel: Kernel, context: Context) -> Kernel:
    if not context.has("wgmma") or kernel.threads % WARPGROUP or contains(kernel.body, Role):
        return kernel
    room, least_rows = kernel.threads * ROOM_BYTES, 2 * WGMMA_ROWS * (kernel.threads // WARPGROUP)
    for loop in (loop for loop in find(kernel.body, For) if loop.stages):
        needed = sum(buffer.size_bytes for buffer in effects(loop).buffers if buffer.scope is Scope.FRAGMENT)
        for gemm in (stmt for stmt in loop.body if isinstance(stmt, Gemm)):
            part = gemm.c.buffer
            if not room < needed <= room + part.size_bytes // 2 or gemm.mnk[0] % least_rows:
                continue
            if (family := _with_same_rows(part, kernel)) and (life := _life(part, family, loop, kernel)):
                message = f"runs in two passes of {gemm.mnk[0] // 2} rows, so that the fragments fit in registers"
                context.remark("row_passes", message, gemm.at)
                return replace(kernel, body=_Halves(family, part, life).block(kernel.body))
    return kernel


def _users(block: Block, family: set[Buffer]) -> Iterator[Stmt]:
    for stmt in block:
        if not family.isdisjoint((effects(stmt) if stmt.collective else own_effects(stmt)).buffers):
            yield stmt
        elif not stmt.collective:
            yield from _users(children(stmt), family)


def _row_index(loop: Parallel, family: set[Buffer]) -> Var | None:
    """The loop's index that picks the row in each of its accesses to the fragments."""
    picked = {(e.args[0], e.buffer.shape[0]) for e in elements(loop.body, Scope.FRAGMENT) if e.buffer in family}
    return next((var for var, extent in zip(loop.vars, loop.extents) if picked == {(var, extent)}), None)


def _with_same_rows(part: Buffer, kernel: Kernel) -> set[Buffer] | None:
    """The fragments whose rows go with those of `part`, if every use of them is row by row."""
    family, size = {part}, 0
    while size < len(family):
        size = len(family)
        for stmt in list(_users(kernel.body, family)):
            if isinstance(stmt, Parallel) and stmt.layout is None and (row := _row_index(stmt, family)) is not None:
                family.update(e.buffer for e in elements(stmt.body, Scope.FRAGMENT) if e.args[:1] == (row,))
                if any(b.scope in (Scope.FRAGMENT, Scope.LOCAL) for b in effects(stmt).writes - family):
                    return None
            elif not (isinstance(stmt, Gemm) and _can_halve(stmt)):
                return None
    is_placed = any(buffer.root in family for buffer in kernel.layouts)
    is_viewed = any(buffer.base and buffer.root in family for buffer in buffers_in(kernel.body))
    return None if is_placed or is_viewed or any(buffer.reduction for buffer in family) else family


def _can_halve(gemm: Gemm) -> bool:
    is_plain = gemm.c.is_whole and len(gemm.c.extents) == 2 and not gemm.asynchronous and gemm.metadata is None
    in_memory = all(buffer.scope is Scope.SHARED for buffer in (gemm.a.buffer, gemm.b.buffer))
    return is_plain and in_memory and not gemm.clear.buffers


def _life(part: Buffer, family: set[Buffer], loop: For, kernel: Kernel) -> Block | None:
    """The statements from the one that sets `part` to its last use, if their second halves may all come last."""
    users = list(_users(kernel.body, {part}))
    if any(stmt not in loop.body for stmt in users) or not overwrites(users[0], part):
        return None
    life = loop.body[loop.body.index(users[0]) : loop.body.index(users[-1]) + 1]
    halved = list[Stmt]()
    for stmt in life:
        if family.isdisjoint(effects(stmt).buffers):
            if not isinstance(stmt, Let | Copy | Parallel) or effects(stmt).conflicts_with(effects(*halved)):
                return None
        elif stmt.collective and effects(stmt).writes <= family:
            halved.append(stmt)
        else:
            return None
    return None if anchor_in(life) else life


class _Halves:
    def __init__(self, family: set[Buffer], part: Buffer, life: Block) -> None:
        self._family, self._life, self._rows = family, life, Const(part.static_shape[0] // 2)
        ordered = sorted(family, key=lambda buffer: buffer.serial)
        top, bottom = ({b: replace(b, shape=(self._rows, *b.shape[1:])) for b in ordered} for _ in range(2))
        self._sides = (ZERO, top), (self._rows, bottom | {part: top[part]})

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        put_off: list[Stmt] = []
        for stmt in block:
            if stmt.collective and not self._family.isdisjoint(effects(stmt).buffers):
                first, second = (self._half(stmt, *side) for side in self._sides)
                result += first
                put_off += second
            else:
                result.append(stmt if stmt.collective else map_blocks(stmt, self.block))
            if stmt not in self._life[:-1]:
                result += put_off
                put_off.clear()
        return tuple(result)

    def _half(self, stmt: Stmt, start: Expr, halves: Mapping[Buffer, Buffer]) -> Block:
        if isinstance(stmt, Gemm):
            a, axis = stmt.a, len(stmt.a.origin) - (1 if stmt.transpose_a else 2)
            extents = (*a.extents[:axis], self._rows, *a.extents[axis + 1 :])
            rows = Region(a.buffer, a.indices((start,), (axis,)), extents)
            return (replace(stmt, a=rows, c=halves[stmt.c.buffer].whole),)
        assert isinstance(stmt, Parallel)
        old = _row_index(stmt, self._family)
        assert old is not None
        row = Var.below(old.name, self._rows)
        body = map_elements(stmt.body, halves, lambda e: type(e)(halves[e.buffer], (row, *e.args[1:])))
        axes = [(row, self._rows) if var is old else (var, extent) for var, extent in zip(stmt.vars, stmt.extents)]
        indices, extents = zip(*axes)
        return renew((replace(stmt, vars=indices, extents=extents, body=substitute_in(body, {old: start + row})),))
