"""Gives a meaning in registers or shared memory to fragments that are used outside parallel loops.

An access outside any parallel loop is made on behalf of the whole group. A small fragment is therefore held by every
thread, and a large one moves to shared memory; one that an MMA anchors visits it for just those statements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from math import prod

from tilewright.analysis.accesses import elements
from tilewright.analysis.liveness import may_jump
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address, Element, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Combine, Gemm, Parallel, Reduce, elementwise, parallel
from tilewright.ir.traverse import (
    buffers_in,
    children,
    contains,
    effects,
    expressions,
    map_blocks,
    map_elements,
    replace_buffers,
    walk,
)
from tilewright.layout import Layout
from tilewright.nvidia.moves import LoadMatrix, VectorMove
from tilewright.nvidia.sync import ThreadExit
from tilewright.nvidia.tensor_core import PinRegisters, TensorCoreInstruction
from tilewright.passes.context import Context
from tilewright.passes.normalize.fragment_homes import moved, replica_group
from tilewright.passes.rewriting import rewrite

LARGEST_REPLICATED = 32


def _bare_statements(block: Block, uniformity: Uniformity, divergent: bool = False) -> Iterator[tuple[Stmt, bool]]:
    """The statements outside parallel loops, and whether only some of a group's threads may reach each."""
    for stmt in block:
        yield stmt, divergent
        if stmt.blocks and not isinstance(stmt, Parallel):
            yield from _bare_statements(children(stmt), uniformity, divergent or uniformity.diverges(stmt))


def _own_fragments(stmt: Stmt) -> set[Buffer]:
    indexed = (part for expr in expressions(stmt) for part in (expr.args if _is_registers(stmt, expr) else (expr,)))
    return {b for expr in indexed for b in expr.roots if b.scope is Scope.FRAGMENT}


def _is_registers(stmt: Stmt, operand: Expr) -> bool:
    """Whether it points to each thread's own part of a fragment, as `fragment.data` does for one of any size."""
    if not isinstance(operand, Address) or operand.buffer.scope is not Scope.FRAGMENT:
        return False
    is_tile = prod(operand.buffer.static_shape) > LARGEST_REPLICATED and set(operand.args) == {ZERO}
    return isinstance(stmt, TensorCoreInstruction | LoadMatrix | VectorMove) or (is_tile and not operand.buffer.base)


def place_bare_fragments(kernel: Kernel, context: Context) -> Kernel:
    uniformity = Uniformity(kernel)
    bare: dict[Buffer, None] = {}
    per_thread = {e.buffer for e in elements(kernel.body, Scope.FRAGMENT) if isinstance(e, Address)}
    for stmt, divergent in _bare_statements(kernel.body, uniformity):
        bare |= dict.fromkeys(sorted(_own_fragments(stmt), key=lambda buffer: buffer.serial))
        if isinstance(stmt, Store) and (divergent or uniformity.varies(*expressions(stmt))):
            per_thread.add(stmt.target.buffer)
    if not bare:
        return _store_once(kernel, set())
    layouts = dict(kernel.layouts)
    operands = (s for s in walk(kernel.body) if isinstance(s, Gemm | Reduce | Combine | PinRegisters))
    needs_registers = effects(*operands).buffers
    needs_registers |= {b for s in walk(kernel.body) for x in expressions(s) if _is_registers(s, x) for b in x.roots}
    shared, visiting = [], set()
    for buffer in bare:
        small = prod(buffer.static_shape) <= LARGEST_REPLICATED or buffer.reduction
        if small and (buffer.reduction or buffer not in per_thread) and buffer not in layouts:
            layouts[buffer] = Layout.replicated(buffer.static_shape, replica_group(kernel, buffer))
            continue
        message = f"{buffer.name} goes through shared memory to be indexed freely"
        fix = "index it only in T.Parallel loops, or use T.alloc_local for values that are each thread's own"
        context.remark("fragment_in_registers", message, buffer.at, fix=fix)
        if buffer in needs_registers:
            visiting.add(buffer)
        else:
            shared.append(buffer)
    fragments = {b for b in buffers_in(kernel.body) if b.scope is Scope.SHARED}
    kernel = moved(_visit_shared(replace(kernel, layouts=layouts), visiting), shared, Scope.SHARED)
    return _store_once(kernel, {b for b in buffers_in(kernel.body) if b.scope is Scope.SHARED} - fragments)


def _visit_shared(kernel: Kernel, visiting: set[Buffer]) -> Kernel:
    mirrors = {buffer: replace(buffer, scope=Scope.SHARED) for buffer in sorted(visiting, key=lambda b: b.serial)}

    def in_mirror(element: Element) -> Expr:
        return type(element)(mirrors[element.buffer], element.args)

    def rule(stmt: Stmt, group: range) -> Block | None:
        whole = not any(inner.collective or isinstance(inner, Role) for inner in walk((stmt,)))
        # A jump out of it would skip the copy back.
        whole = whole and not (may_jump((stmt,)) and mirrors.keys() & effects(stmt).writes)
        whole = whole and not any(_is_registers(s, x) for s in walk((stmt,)) if stmt.blocks for x in expressions(s))
        in_place = isinstance(stmt, PinRegisters) or any(_is_registers(stmt, x) for x in expressions(stmt))
        wanted = effects(stmt).buffers if whole and not in_place else _own_fragments(stmt)
        swaps = {buffer: mirror for buffer, mirror in mirrors.items() if buffer in wanted}
        if not swaps:
            return (stmt,) if whole or isinstance(stmt, Parallel) else None
        before = [elementwise(buffer.whole, mirror.whole, stmt.at) for buffer, mirror in swaps.items()]
        if not whole:  # only its own expressions read the mirrors
            (hollow,) = map_elements((map_blocks(stmt, lambda _: ()),), swaps, in_mirror)
            inner = {name: rewrite(replace(kernel, body=getattr(stmt, name)), rule).body for name in stmt.blocks}
            return (*before, replace(hollow, **inner))  # type: ignore[arg-type]
        after = [elementwise(swaps[b].whole, b.whole, stmt.at) for b in swaps if b in effects(stmt).writes]
        return (*before, *replace_buffers((stmt,), swaps), *after)

    return rewrite(kernel, rule) if mirrors else kernel


def _store_once(kernel: Kernel, former_fragments: Collection[Buffer]) -> Kernel:
    once = set(uniform_stores(kernel, (Scope.GLOBAL, Scope.SHARED), former_fragments))
    return rewrite(kernel, lambda stmt, _: (parallel((), lambda: (stmt,), stmt.at),) if stmt in once else None)


def uniform_stores(kernel: Kernel, scopes: Collection[Scope], former_fragments: Collection[Buffer] = ()) -> list[Stmt]:
    """A store that all threads would make alike is made once, if it updates memory or passes on a fragment's value."""
    uniformity, found = Uniformity(kernel), list[Stmt]()
    pending = list(reversed(kernel.body))
    # What each name or variable was computed from. Shared memory needs no such care: a barrier follows the read.
    tensors: dict[Var | Buffer, frozenset[Buffer]] = defaultdict(frozenset)

    def behind(value: Expr) -> frozenset[Buffer]:
        return value.roots.union(*(tensors[name] for name in value.variables | value.roots))

    def adds_sources(stmt: Stmt) -> bool:
        """A store may be skipped, or set only part of an array, so earlier sources stay."""
        if not (isinstance(stmt, Let) or (isinstance(stmt, Store) and stmt.target.buffer.scope is Scope.LOCAL)):
            return False
        name = stmt.var if isinstance(stmt, Let) else stmt.target.buffer.root
        new = {b for b in behind(stmt.value) if b.scope is Scope.GLOBAL} - tensors[name]
        tensors[name] |= new
        return bool(new)

    while pending:
        if uniformity.diverges(stmt := pending.pop()):
            if contains((stmt,), ThreadExit):
                break
        elif not isinstance(stmt, Parallel):
            pending += reversed(children(stmt))
        adds_sources(stmt)
        while isinstance(stmt, For | Loop) and sum(map(adds_sources, walk(stmt.body))):
            pass  # an iteration may use what the one before it loaded
        if isinstance(stmt, Store) and stmt.target.buffer.scope in scopes and not uniformity.varies(*expressions(stmt)):
            own = stmt.target.buffer.root
            if any(b is own or b.scope is Scope.FRAGMENT or b in former_fragments for b in behind(stmt.value)):
                found.append(stmt)
    return found
