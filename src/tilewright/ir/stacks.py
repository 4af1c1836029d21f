"""Gives buffers a leading dimension of stages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tilewright.ir.arithmetic import ONE, index
from tilewright.ir.buffers import Buffer, Region
from tilewright.ir.expr import Expr
from tilewright.ir.rings import Ring
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Reduce, Scan
from tilewright.ir.traverse import buffers_in, map_elements, operand_fields, transform


def stacked(ring: Ring) -> dict[Buffer, Buffer]:
    return {buffer: replace(buffer, shape=(index(ring.stages), *buffer.shape), stacked=True) for buffer in ring.buffers}


def in_stage(block: Iterable[Stmt], stacks: Mapping[Buffer, Buffer], stage: Expr) -> Block:
    block = tuple(block)
    views = {view: stacks[view.root] for view in buffers_in(block) if view.base in stacks}
    stacks = {**stacks, **{v: replace(v, shape=(base.shape[0], *v.shape), base=base) for v, base in views.items()}}

    def move(value: Any) -> Any:
        if isinstance(value, Region) and value.buffer in stacks:
            return Region(stacks[value.buffer], (stage, *value.origin), (ONE, *value.extents))
        if isinstance(value, Buffer):
            return stacks.get(value, value)
        return tuple(map(move, value)) if isinstance(value, tuple) else value

    def rule(stmt: Stmt) -> Stmt:
        old = {name: getattr(stmt, name) for name in operand_fields(type(stmt))}
        changes = {name: new for name, value in old.items() if (new := move(value)) != value}
        if isinstance(stmt, Reduce | Scan) and stmt.source.buffer in stacks:
            changes["axis"] = stmt.axis + 1
        return replace(stmt, **changes) if changes else stmt

    return map_elements(transform(block, rule), stacks, lambda e: type(e)(stacks[e.buffer], (stage, *e.args)))
