"""Under fast math, a fragment is not scaled by a positive constant until it is used, where a multiply-add does it.

    for i, j in Parallel(m, n): s[i, j] *= c            top = max(s); peak = top * c
    peak = max(s)                                 ->    for i, j in Parallel(m, n): s[i, j] = f(s[i, j] * c)
    for i, j in Parallel(m, n): s[i, j] = f(s[i, j])

Legal when nothing else sees the scaled values, and they are moderate: fused, `s * c - peak` is not quite zero at the
peak. A choice of zero or an infinity, as in a mask, stays where it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.accesses import elements
from tilewright.analysis.liveness import box, is_live_after, may_jump
from tilewright.ir.arithmetic import apply, rewriter, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Const, Expr, Load, Op
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Let, Stmt, Store
from tilewright.ir.tiles import Gemm, Parallel, Reduce, assign
from tilewright.ir.traverse import buffers_in, contains, effects, map_blocks, map_expressions
from tilewright.passes.context import Context
from tilewright.passes.normalize.exponentials import LARGEST_SCORE, is_bounded, moderate_fragments, without_factor

FARTHEST = 16
"""How many statements a scale may move down past."""


def sink_scales(kernel: Kernel, context: Context) -> Kernel:
    if not context.options.fast_math or not contains(kernel.body, Gemm):
        return kernel
    scores = moderate_fragments(kernel, LARGEST_SCORE) - {buffer.base for buffer in buffers_in(kernel.body)}

    def visit(block: Block) -> Iterator[Stmt]:
        todo = list(reversed(block))
        while todo:
            stmt = todo.pop()
            if isinstance(stmt, Parallel) and (found := _without_scale(stmt)) and found[1] in scores:
                kept, tile, factor = found
                if moved := _scaled_at_use(todo[: -FARTHEST - 1 : -1], tile, factor, kernel, block):
                    todo[-moved[0] :] = reversed(moved[1])
                    yield from kept
                    continue
            yield stmt if stmt.collective else map_blocks(stmt, visit)

    return replace(kernel, body=tuple(visit(kernel.body)))


def _without_scale(loop: Parallel) -> tuple[Block, Buffer, float] | None:
    """What is left of a loop that scales or caps a whole fragment, with that fragment and the factor."""
    *names, store = loop.body or (None,)
    if not isinstance(store, Store) or not all(isinstance(name, Let) for name in names):
        return None
    own, factors = store.target, set[float]()

    def plain(value: Expr) -> Expr:
        if isinstance(value, Op) and value.name == "select":
            return select(value.args[0], *map(plain, value.args[1:]))
        if not (isinstance(value, Const) and abs(value.value) in (0, math.inf)):
            value, factor = without_factor(value)
            factors.add(factor if value is own or is_bounded(value) else math.nan)
        return value

    if own.buffer.scope is not Scope.FRAGMENT or own.dtype is not FLOAT32 or not _covers(own, loop):
        return None
    value = plain(store.value)
    if len(factors) != 1 or (factor := factors.pop()) == 1 or not 2.0**-20 < factor < 2.0**20:
        return None
    rest = replace(loop, body=(*loop.body[:-1], replace(store, value=value)))
    return () if value is own else (rest,), own.buffer, factor


def _covers(element: Load, loop: Parallel) -> bool:
    swept = box(element, loop)
    return swept is not None and swept[0].is_whole


def _scaled_at_use(
    following: list[Stmt], tile: Buffer, factor: float, kernel: Kernel, block: Block
) -> tuple[int, list[Stmt]] | None:
    """How many of the statements are to be replaced, and by what."""
    changed: list[Stmt] = []
    for count, stmt in enumerate(following, 1):
        if may_jump((stmt,)):
            return None
        if tile not in effects(stmt).buffers:
            changed.append(stmt)
        elif isinstance(stmt, Reduce) and stmt.operator in ("max", "min") and stmt.target.buffer is not tile:
            if stmt.target.buffer.dtype is not FLOAT32 or stmt.target.buffer.scope is not Scope.FRAGMENT:
                return None
            changed += _scaled_extreme(stmt, factor)
        elif isinstance(stmt, Parallel) and (body := _scaling_reads(stmt, tile, factor)):
            is_last = tile in effects(stmt).writes or (stmt in block and not is_live_after(kernel.body, stmt, tile))
            return (count, [*changed, replace(stmt, body=body)]) if is_last else None
        else:
            return None
    return None


def _scaled_extreme(reduction: Reduce, factor: float) -> Block:
    target = reduction.target
    top = Buffer.of(f"{target.buffer.name}_unscaled", target.buffer.shape, FLOAT32, Scope.FRAGMENT, reduction.at)

    def value(*offsets: Expr) -> Expr:
        old, new = (Load(buffer, target.indices(offsets)) for buffer in (target.buffer, top))
        return new * factor if reduction.clear else apply(reduction.operator, old, new * factor)

    return replace(reduction, target=replace(target, buffer=top), clear=True), assign(target, value, reduction.at)


def _scaling_reads(loop: Parallel, tile: Buffer, factor: float) -> Block | None:
    """The loop's body, if each iteration has an element of its own, and surely replaces it or only reads it."""
    own, *others = (element for element in elements(loop.body, Scope.FRAGMENT) if element.buffer is tile)
    if others or not isinstance(own, Load) or not _covers(own, loop):
        return None
    end = next((n for n, stmt in enumerate(loop.body) if tile in effects(stmt).writes), len(loop.body))
    scaled = rewriter(lambda expr: own * factor if expr is own else expr, lambda expr: tile in expr.buffers)
    before = map_expressions(loop.body[:end], scaled)
    if end == len(loop.body):
        return before
    if may_jump(loop.body) or not isinstance(store := loop.body[end], Store):
        return None
    return *before, replace(store, value=scaled(store.value)), *loop.body[end + 1 :]
