"""Gives a meaning in registers or shared memory to fragments that are used outside parallel loops, or by several teams.

An access outside any parallel loop is made on behalf of the whole team. A small fragment is therefore held by every
thread, and a large one moves to shared memory; one that a product anchors visits it for just those statements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import nodes
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Role, Stmt, Store
from tilewright.ir.tiles import Combine, Gemm, Parallel, Reduce, elementwise, parallel
from tilewright.ir.traverse import (
    buffers_in,
    children,
    contains,
    effects,
    expressions,
    find,
    map_blocks,
    own_effects,
    renew,
    replace_buffers,
    transform,
    walk,
)
from tilewright.isa.atomics import Atomic
from tilewright.isa.sync import ThreadExit
from tilewright.isa.tensor_core import PinRegisters
from tilewright.layout import Layout
from tilewright.passes.coalescing import elements
from tilewright.passes.context import Context, statements
from tilewright.passes.liveness import may_jump
from tilewright.passes.loop_forms import with_serial_sums
from tilewright.passes.rewriting import rewrite
from tilewright.passes.uniformity import Uniformity

LARGEST_REPLICATED = 32


def moved(kernel: Kernel, roots: Iterable[Buffer], scope: Scope) -> Kernel:
    """The kernel with those buffers, and their views, in another scope."""
    swaps = {root: replace(root, scope=scope) for root in roots}
    views = [buffer for buffer in buffers_in(kernel.body) if buffer.base in swaps] if swaps else []
    swaps |= {view: replace(view, scope=scope, base=swaps[view.root]) for view in views}
    layouts = {buffer: layout for buffer, layout in kernel.layouts.items() if buffer not in swaps}
    if not swaps:
        return kernel
    body = transform(kernel.body, lambda s: with_serial_sums(s, swaps) if isinstance(s, Parallel) else None)
    return replace(kernel, body=replace_buffers(body, swaps), layouts=layouts)


def share_reinterpreted_fragments(kernel: Kernel, context: Context) -> Kernel:
    """A fragment seen as another type needs bytes that can be addressed, and so does one changed by atomics."""
    roots = [b.root for b in buffers_in(kernel.body) if b.scope is Scope.FRAGMENT and b.dtype is not b.root.dtype]
    atomics = (stmt.target.buffer for stmt in walk(kernel.body) if isinstance(stmt, Atomic))
    roots += [buffer.root for buffer in atomics if buffer.scope is Scope.FRAGMENT]
    for root in roots:
        context.remark("layout", f"{root.name} lives in shared memory, to be addressed there", root.at, missed=True)
    return moved(kernel, dict.fromkeys(roots), Scope.SHARED)


def teams_using(kernel: Kernel) -> dict[Buffer, list[range]]:
    """For each fragment, the innermost teams that touch it."""
    found: dict[Buffer, set[range]] = defaultdict(set)
    for stmt, team in statements(kernel):
        if isinstance(stmt, Parallel) or not stmt.blocks:
            touched = effects(stmt).buffers
        else:
            touched = frozenset(buffer.root for expr in expressions(stmt) for buffer in expr.buffers)
        for buffer in touched:
            if buffer.scope is Scope.FRAGMENT:
                found[buffer].add(team)
    return {
        buffer: sorted((t for t in teams if not any(o != t and encloses(t, o) for o in teams)), key=lambda t: t.start)
        for buffer, teams in found.items()
    }


def encloses(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def separate_teams(kernel: Kernel, context: Context) -> Kernel:
    """Teams that use one fragment side by side each get their own. A loop that sets it for them all sets each.

    One that carries values from a team to another lives in shared memory instead.
    """
    for buffer, teams in teams_using(kernel).items():
        if _changes_hands(kernel, buffer, teams):
            context.remark("layout", f"{buffer.name} lives in shared memory, to reach other threads", buffer.at, True)
            kernel = moved(kernel, [buffer], Scope.SHARED)
        elif len(teams) > 1:
            kernel = _separate(kernel, buffer, teams)
    return kernel


def _changes_hands(kernel: Kernel, buffer: Buffer, teams: list[range]) -> bool:
    if buffer.reduction or not contains(kernel.body, Role):
        return False
    uses = [(stmt, team) for stmt, team in statements(kernel) if not stmt.blocks and buffer in effects(stmt).buffers]
    if any(isinstance(stmt, Gemm) and team not in teams for stmt, team in uses):
        return True
    writers = {team for stmt, team in uses if buffer in effects(stmt).writes}
    collective = set(walk(find(kernel.body, Parallel)))
    for stmt, team in statements(kernel):
        is_bare = stmt not in collective and not stmt.collective and buffer in own_effects(stmt).reads
        if is_bare and any(writer != team and encloses(team, writer) for writer in writers):
            return True
    return len(teams) > 1 and 0 < len(writers.intersection(teams)) < len(teams)


def _separate(kernel: Kernel, buffer: Buffer, teams: list[range]) -> Kernel:
    views = [view for view in buffers_in(kernel.body) if view.base is buffer]
    swaps = {team: {buffer: replace(buffer)} for team in teams}
    for own in swaps.values():
        own |= {view: replace(view, base=own[buffer]) for view in views}

    def rule(stmt: Stmt, team: range) -> Block | None:
        touched = effects(stmt)
        if buffer not in touched.buffers:
            return (stmt,)
        if team in swaps:
            return replace_buffers((stmt,), swaps[team])
        if stmt.blocks and not isinstance(stmt, Parallel):
            return None
        if touched.writes == {buffer}:
            copies = (
                Role(t, renew(replace_buffers((stmt,), swaps[t])), at=stmt.at) for t in teams if encloses(team, t)
            )
            return tuple(copies)
        raise ProgramError(
            f"the fragment {buffer.name} is used by separate ranges of threads, and here by all of them together",
            stmt.at,
            fix="pass the values through shared memory",
        )

    return rewrite(kernel, rule)


def _bare_statements(block: Block, uniformity: Uniformity, divergent: bool = False) -> Iterator[tuple[Stmt, bool]]:
    """The statements outside parallel loops, and whether only some of a team's threads may reach each."""
    for stmt in block:
        yield stmt, divergent
        if stmt.blocks and not isinstance(stmt, Parallel):
            yield from _bare_statements(children(stmt), uniformity, divergent or uniformity.diverges(stmt))


def _own_fragments(stmt: Stmt) -> set[Buffer]:
    return {b.root for expr in expressions(stmt) for b in expr.buffers if b.scope is Scope.FRAGMENT}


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
    teams, layouts = teams_using(kernel), dict(kernel.layouts)
    operands = (s for s in walk(kernel.body) if isinstance(s, Gemm | Reduce | Combine | PinRegisters))
    needs_registers = effects(*operands).buffers
    shared, visiting = [], set()
    for buffer in bare:
        small = prod(buffer.static_shape) <= LARGEST_REPLICATED or buffer.reduction
        if small and (buffer.reduction or buffer not in per_thread) and buffer not in layouts:
            layouts[buffer] = Layout.replicated(buffer.static_shape, teams[buffer][0])
            continue
        context.remark("layout", f"{buffer.name} goes through shared memory to be indexed freely", buffer.at, True)
        if buffer in needs_registers:
            visiting.add(buffer)
        else:
            shared.append(buffer)
    fragments = {b for b in buffers_in(kernel.body) if b.scope is Scope.SHARED}
    kernel = moved(_visit_shared(replace(kernel, layouts=layouts), visiting), shared, Scope.SHARED)
    return _store_once(kernel, {b for b in buffers_in(kernel.body) if b.scope is Scope.SHARED} - fragments)


def _visit_shared(kernel: Kernel, visiting: set[Buffer]) -> Kernel:
    mirrors = {buffer: replace(buffer, scope=Scope.SHARED) for buffer in sorted(visiting, key=lambda b: b.serial)}

    def rule(stmt: Stmt, team: range) -> Block | None:
        whole = not any(inner.collective or isinstance(inner, Role) for inner in walk((stmt,)))
        # A jump out of it would skip the copy back.
        whole = whole and not (may_jump((stmt,)) and mirrors.keys() & effects(stmt).writes)
        wanted = effects(stmt).buffers if whole and not isinstance(stmt, PinRegisters) else _own_fragments(stmt)
        swaps = {buffer: mirror for buffer, mirror in mirrors.items() if buffer in wanted}
        if not swaps:
            return (stmt,) if whole or isinstance(stmt, Parallel) else None
        before = [elementwise(buffer.whole, mirror.whole, stmt.at) for buffer, mirror in swaps.items()]
        if not whole:  # only its own expressions read the mirrors
            hollow = replace_buffers((map_blocks(stmt, lambda _: ()),), swaps)[0]
            inner = {name: rewrite(replace(kernel, body=getattr(stmt, name)), rule).body for name in stmt.blocks}
            return (*before, replace(hollow, **inner))  # type: ignore[arg-type]
        after = [elementwise(swaps[b].whole, b.whole, stmt.at) for b in swaps if b in effects(stmt).writes]
        return (*before, *replace_buffers((stmt,), swaps), *after)

    return rewrite(kernel, rule) if mirrors else kernel


def _store_once(kernel: Kernel, former_fragments: set[Buffer]) -> Kernel:
    """A store that all threads would make alike is made once, if it updates memory or passes on a fragment's value."""
    uniformity = Uniformity(kernel)
    some_left = False

    def rule(stmt: Stmt, team: range) -> Block | None:
        nonlocal some_left
        some_left = some_left or (uniformity.diverges(stmt) and contains((stmt,), ThreadExit))
        if isinstance(stmt, Parallel) or uniformity.diverges(stmt) or some_left:
            return (stmt,)
        if not isinstance(stmt, Store) or stmt.target.buffer.scope not in (Scope.GLOBAL, Scope.SHARED):
            return None
        loaded = {node.buffer for node in nodes(stmt.value) if isinstance(node, Load)}
        matters = any(b is stmt.target.buffer or b.scope is Scope.FRAGMENT or b in former_fragments for b in loaded)
        if not matters or uniformity.varies(*expressions(stmt)):
            return None
        return (parallel((), lambda: (stmt,), stmt.at),)

    return rewrite(kernel, rule)
