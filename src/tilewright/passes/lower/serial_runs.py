"""Moves whole vectors in a serial loop that walks along memory. Its lanes stay in order, so it needs no promise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from math import gcd

from tilewright.analysis.accesses import elements, is_short
from tilewright.ir import dtypes
from tilewright.ir.arithmetic import product, substitute
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Address, Const, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.traverse import effects, find, map_blocks, substitute_in, walk
from tilewright.nvidia.moves import VectorMove
from tilewright.passes.context import VECTOR_BYTES, Context
from tilewright.passes.lower.vectorize import WIDEST, Vectorizer, within_swizzles
from tilewright.passes.rewriting import repeat

MOST_UNROLLED_STEPS = 512
"""Statements of a serial loop, over all of its iterations."""


def vectorize_serial_loops(kernel: Kernel, context: Context) -> Kernel:
    # A launch of one thread only sets something up, and stays as it was written.
    if not context.options.vectorize or kernel.threads * product(kernel.grid).high == 1:
        return kernel

    def in_runs(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, For) or (width := _run_of(stmt)) < 2:
            return None
        lane = Var.below(stmt.var.name, width := within_swizzles(stmt, width))
        vectorizer = Vectorizer(lane, stmt.body[0] if len(stmt.body) == 1 else stmt, None, context)

        def vector(number: Expr) -> Block:
            return vectorizer.loop(substitute_in(stmt.body, {stmt.var: number * width + lane}))

        runs, size = stmt.extent.high // width, len(list(walk(stmt.body)))
        is_brief = stmt.kind == "unrolled" or stmt.extent.high * size <= MOST_UNROLLED_STEPS
        is_batched = WIDEST * size <= MOST_UNROLLED_STEPS and _passes_between_tiles(stmt)
        batch = gcd(runs, WIDEST // width) if is_batched else 1

        def vectors(number: Expr) -> Block:
            return _fetching_first([vector(number * batch + n) for n in range(batch)], stmt.body)

        result = repeat("run", runs // batch, vectors, "unrolled" if is_brief else "serial")
        return result if vectorizer.widened else None

    return replace(kernel, body=_outside_vectors(kernel.body, in_runs))


def _outside_vectors(block: Block, rule: Callable[[Stmt], Block | None]) -> Block:
    """Applies the rule to each loop, but for those that a vectorized loop around them will write out."""

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, For) and stmt.kind == "vectorized" and all(map(is_short, find(stmt.body, For))):
            return (stmt,)
        return rule(stmt) or (map_blocks(stmt, lambda inner: _outside_vectors(inner, rule)),)

    return tuple(new for stmt in block for new in visit(stmt))


def _run_of(loop: For) -> int:
    """How many iterations of a plain serial loop fill a vector of each tile or tensor that it walks along."""
    if loop.kind not in ("serial", "unrolled") or loop.unroll or not isinstance(loop.extent, Const):
        return 1
    if not all(isinstance(s, Let | Store | If) for s in walk(loop.body)):
        return 1
    if any(store.is_async for store in find(loop.body, Store)):
        return 1
    lane, sizes = Var.below("lane", 2), []
    for element in elements(loop.body, Scope.GLOBAL, Scope.SHARED):
        if any(var.dtype is dtypes.POINTER for var in element.variables):
            return 1  # only vectorized loops are given a test of the address
        pair = substitute(element.args[0], {loop.var: Var.below("pair", loop.extent // 2) * 2 + lane})
        sizes += [element.dtype.bits] * (lane not in (pair - lane).variables)
    return gcd(loop.extent.value, 8 * VECTOR_BYTES // min(sizes)) if sizes and min(sizes) >= 8 else 1


def _passes_between_tiles(loop: For) -> bool:
    """NVRTC cannot tell shared buffers apart, so each load of such a loop would wait for the store before it."""
    touched = effects(loop)
    return all(any(b.scope is Scope.SHARED for b in buffers) for buffers in (touched.reads, touched.writes))


def _fetching_first(runs: list[Block], body: Block) -> Block:
    """The runs of a loop with this body, with their loads of what it does not write ahead of them all."""

    def is_fetch(stmt: Stmt) -> bool:
        match stmt:
            case VectorMove(source=Address() as source) if stmt.target.buffer.transient:
                return not any(Vectorizer.is_written(buffer, body) for buffer in source.buffers | {source.buffer})
        return False

    counts = [len(list(takewhile(is_fetch, run))) for run in runs]
    return (
        *(stmt for run, count in zip(runs, counts) for stmt in run[:count]),
        *(stmt for run, count in zip(runs, counts) for stmt in run[count:]),
    )
