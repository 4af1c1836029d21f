"""Which threads run a statement."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Role, Stmt
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import children, effects, own_effects


def with_groups(block: Block, group: range) -> Iterator[tuple[Stmt, range]]:
    """Every statement at any depth, with the threads that are its group."""
    for stmt in block:
        yield stmt, group
        if stmt.blocks:
            yield from with_groups(children(stmt), stmt.threads if isinstance(stmt, Role) else group)


def statements(kernel: Kernel) -> Iterator[tuple[Stmt, range]]:
    return with_groups(kernel.body, range(kernel.threads))


def groups_using(kernel: Kernel) -> dict[Buffer, list[range]]:
    """For each fragment, the innermost thread groups that touch it."""
    found: dict[Buffer, set[range]] = defaultdict(set)
    for stmt, group in statements(kernel):
        if isinstance(stmt, Parallel) or not stmt.blocks:
            touched = effects(stmt).buffers
        else:
            touched = own_effects(stmt).buffers
        for buffer in touched:
            if buffer.scope is Scope.FRAGMENT:
                found[buffer].add(group)
    return {
        buffer: sorted((t for t in groups if not any(o != t and encloses(t, o) for o in groups)), key=lambda t: t.start)
        for buffer, groups in found.items()
    }


def encloses(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
