"""Puts loops in the forms that layouts and barriers are worked out on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import combinations

from tilewright.analysis.accesses import elements, only_contributes, told_apart
from tilewright.ir.arithmetic import ONE, all_of, less, select
from tilewright.ir.buffers import Buffer, Scope, is_static
from tilewright.ir.expr import Element, Expr, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Loop, Stmt, Store
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import (
    branch,
    buffers_in,
    effects,
    expressions,
    find,
    map_blocks,
    map_elements,
    renew,
    substitute_in,
    transform,
)
from tilewright.passes.context import Context
from tilewright.passes.normalize.continues import without_continue


def tidy_loops(kernel: Kernel, context: Context) -> Kernel:
    """Fragments are reached through their bases, `continue` is a branch, and a fragment's loops have fixed extents."""
    views = [buffer for buffer in buffers_in(kernel.body) if buffer.scope is Scope.FRAGMENT and buffer.base]

    def through_base(element: Element) -> Expr:
        root = element.buffer.root
        return type(element)(root, root.indices(element.buffer.offset(element.args)))

    def rule(loop: Stmt) -> Stmt | None:
        # A fragment may yet have to pass through shared memory.
        if isinstance(loop, For | Loop) and any(
            b.scope in (Scope.SHARED, Scope.FRAGMENT) for b in effects(loop).writes
        ):
            return map_blocks(loop, without_continue)  # a barrier can follow a branch, but not a jump
        if not isinstance(loop, Parallel):
            return None
        loop = replace(loop, body=transform(without_continue(loop.body), _as_one_store))
        single = {var: extent - 1 for var, extent in zip(loop.vars, loop.extents) if extent is ONE}
        loop = replace(loop, body=substitute_in(loop.body, single)) if single else loop
        loop = _within_fragments(loop) if is_static(loop.extents) else _with_constant_extents(loop)
        if is_static(loop.extents):
            return loop
        written = effects(loop).writes
        fragments = [b for b in written if b.scope is Scope.FRAGMENT and not only_contributes(loop, b)]
        return _with_constant_extents(with_serial_sums(loop, fragments, only_unknown=True))

    body = map_elements(kernel.body, views, through_base) if views else kernel.body
    return replace(kernel, body=transform(transform(body, _apart), rule))


def _as_one_store(stmt: Stmt) -> Stmt | None:
    """An element of a tensor that both sides of a branch store is stored in any case, and so can join a vector."""
    match stmt:
        case If(then=(Store() as first,), otherwise=(Store() as second,)) if first.target is second.target:
            if first.target.buffer.scope is Scope.GLOBAL:
                return replace(first, value=select(stmt.condition, first.value, second.value))
    return None


def _apart(loop: Stmt) -> Block | None:
    """Sums along all of a loop's axes would leave it to one thread, so independent ones get a loop each."""
    if not isinstance(loop, Parallel) or not all(isinstance(stmt, Let | Store) for stmt in loop.body):
        return None
    names, stores = find(loop.body, Let), find(loop.body, Store)
    sums = (s.target for s in stores if s.target.buffer.scope is Scope.FRAGMENT and s.target.buffer in s.value.buffers)
    summed = [
        axes for target in sums if (axes := set(loop.vars) - _behind(target, loop)) and not target.buffer.reduction
    ]
    if any(axes == set(loop.vars) for axes in summed) or set[Var]().union(*summed) != set(loop.vars) or not summed:
        return None
    if any(effects(a).conflicts_with(effects(b)) for a, b in combinations(stores, 2)):
        return None
    if effects(*names).reads & effects(*stores).writes:
        return None
    return tuple(part for store in stores for part in renew((replace(loop, body=(*names, store)),)))


def with_serial_sums(loop: Parallel, fragments: Collection[Buffer], only_unknown: bool = False) -> Parallel:
    """An axis becomes a serial loop if iterations along it may store to one element of these fragments.

    That keeps their order where no layout can: along an axis of unknown length, or once the fragment is shared.
    """
    meeting: set[Var] = set()
    for target in (store.target for store in find(loop.body, Store) if store.target.buffer.root in fragments):
        unsure = set(loop.vars) - told_apart(target, loop)
        meeting |= unsure if target.buffer.root in effects(loop).reads else unsure - _behind(target, loop)
    kept, body = [], loop.body
    for var, extent in zip(loop.vars, loop.extents):
        if var in meeting and not (only_unknown and is_static([extent])):
            body = (For(var, extent, body, at=loop.at),)
        else:
            kept.append((var, extent))
    if body is loop.body:
        return loop
    return Parallel(tuple(var for var, _ in kept), tuple(extent for _, extent in kept), body, at=loop.at)


def _behind(element: Element, loop: Parallel) -> frozenset[Var]:
    """The variables that its indices may depend on."""
    return element.variables if element.variables <= {*loop.vars, *effects(loop).uses} else frozenset(loop.vars)


def _certain_elements(block: Block) -> set[Element]:
    """Those that an iteration must reach if it is to have any effect."""
    match block:
        case (If(then=then, otherwise=()),):
            return _certain_elements(then)
    found: set[Element] = set()
    for stmt in block:
        if isinstance(stmt, If):
            found |= _certain_elements(stmt.then) & _certain_elements(stmt.otherwise) if stmt.otherwise else set()
        elif isinstance(stmt, For) and stmt.extent.low > 0:
            found |= _certain_elements(stmt.body) if len(block) == 1 else set()
        roots = list(expressions(stmt))
        while roots:
            if (expr := roots.pop()).buffers:
                found.update([expr] if isinstance(expr, Element) else [])
                roots += expr.args[:1] if isinstance(expr, Op) and expr.name in ("select", "and", "or") else expr.args
    return found


def _within_fragments(loop: Parallel) -> Parallel:
    """Iterations that could only reach past a fragment's end have no thread to run them, as in TileLang."""
    beyond = [
        (element, index, size)
        for element in elements(loop.body, Scope.FRAGMENT)
        for index, size in zip(element.args, element.buffer.shape)
        if index in loop.vars and index.high >= size.high
    ]
    for element, index, size in beyond if loop.layout is None else ():
        if element in _certain_elements(loop.body):
            extents = (size if var is index and n.high > size.high else n for var, n in zip(loop.vars, loop.extents))
            loop = replace(loop, extents=tuple(extents))
    return loop


def _with_constant_extents(loop: Parallel) -> Parallel:
    if not elements(loop.body, Scope.FRAGMENT):
        return loop
    accesses = [access for access in _certain_elements(loop.body) if access.buffer.scope is Scope.FRAGMENT]
    extents, tests = list(loop.extents), []
    for axis, (var, extent) in enumerate(zip(loop.vars, loop.extents)):
        if not is_static([extent]):
            sizes = [size.high for access in accesses for i, size in zip(access.args, access.buffer.shape) if i is var]
            bound = min([extent.high, *sizes])
            if bound > 2**16:
                return loop
            extents[axis] = ONE * max(bound, 1)
            tests.append(less(var, extent))
    return replace(loop, extents=tuple(extents), body=branch(all_of(tests), loop.body))
