"""Decides where a fragment lives: in the registers of one thread group, of each of several, or in shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.analysis.thread_groups import encloses, groups_using, statements
from tilewright.diagnostics import ProgramError
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Role, Stmt, Store
from tilewright.ir.tiles import Combine, Gemm, Parallel
from tilewright.ir.traverse import (
    buffers_in,
    contains,
    effects,
    find,
    own_effects,
    renew,
    replace_buffers,
    transform,
    walk,
)
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.moves import LoadMatrix, VectorMove
from tilewright.nvidia.tensor_core import TensorCoreInstruction
from tilewright.passes.context import Context
from tilewright.passes.normalize.loop_forms import with_serial_sums
from tilewright.passes.rewriting import rewrite


def moved(kernel: Kernel, roots: Iterable[Buffer], scope: Scope) -> Kernel:
    """The kernel with those buffers, and their views, in another scope."""
    swaps = {root: replace(root, scope=scope) for root in roots}
    views = [buffer for buffer in buffers_in(kernel.body) if buffer.base in swaps] if swaps else []
    swaps |= {view: replace(view, scope=scope, base=swaps[view.root]) for view in views}
    layouts = {buffer: layout for buffer, layout in kernel.layouts.items() if buffer not in swaps}
    if not swaps:
        return kernel
    for stmt in (s for s in walk(kernel.body) if isinstance(s, TensorCoreInstruction | LoadMatrix | VectorMove)):
        for root in effects(stmt).buffers & swaps.keys() if scope is Scope.SHARED else ():
            raise ProgramError(
                f"this needs {root.name} in registers, but its other uses put it in shared memory",
                stmt.at,
                fix="copy it to another buffer for atomics, for views of another dtype, and for other threads",
            )
    body = transform(kernel.body, lambda s: with_serial_sums(s, swaps) if isinstance(s, Parallel) else None)
    return replace(kernel, body=replace_buffers(body, swaps), layouts=layouts)


def share_reinterpreted_fragments(kernel: Kernel, context: Context) -> Kernel:
    """A fragment seen as another type needs bytes that can be addressed, and so does one changed by atomics."""
    roots = [b.root for b in buffers_in(kernel.body) if b.scope is Scope.FRAGMENT and b.dtype is not b.root.dtype]
    atomics = (stmt.target.buffer for stmt in walk(kernel.body) if isinstance(stmt, Atomic))
    roots += [buffer.root for buffer in atomics if buffer.scope is Scope.FRAGMENT]
    for root in roots:
        message = f"{root.name} lives in shared memory, to be addressed there"
        fix = "use T.reinterpret on its elements in place of a view, and a reduction in place of atomics"
        context.remark("fragment_in_registers", message, root.at, fix=fix)
    return moved(kernel, dict.fromkeys(roots), Scope.SHARED)


def replica_group(kernel: Kernel, buffer: Buffer) -> range:
    """The threads that must each hold all of it: its innermost group, or a wider one that reads it or sums into it."""
    in_loops = set(walk(find(kernel.body, Parallel)))
    uses = [(stmt, group, own_effects(stmt)) for stmt, group in statements(kernel)]
    readers = [
        group
        for stmt, group, own in uses
        if buffer in own.reads
        and not stmt.collective
        and (stmt not in in_loops or (buffer.reduction and own.writes == {buffer}))
    ]
    widest = max(*groups_using(kernel)[buffer][:1], *readers, range(0), key=len)
    for stmt, group, own in uses:
        if buffer in own.writes and not encloses(group, widest):
            raise ProgramError(
                f"only some of the threads that use {buffer.name} change it here",
                stmt.at,
                fix="pass the values through shared memory",
            )
    return widest


def check_reducer_groups(kernel: Kernel) -> Kernel:
    """Each range of threads has a reducer of its own, so no wider group can finalize what ranges have added."""
    uses = list(statements(kernel))
    for finalize, group in uses:
        if isinstance(finalize, Combine):
            reducer = finalize.buffer
            adders = {own for stmt, own in uses if isinstance(stmt, Store) and stmt.target.buffer is reducer}
            inner = [own for own in adders if own != group and encloses(group, own)]
            if any(one.stop <= other.start for one in inner for other in inner):
                raise ProgramError(
                    f"separate ranges of threads add into {reducer.name}, and their parts cannot be joined here",
                    finalize.at,
                    fix="finalize a reducer in each range, and join the results through shared memory",
                )
    return kernel


def separate_groups(kernel: Kernel, context: Context) -> Kernel:
    """Groups that use one fragment side by side each get their own. A loop that sets it for them all sets each.

    One that carries values from a group to another lives in shared memory instead.
    """
    if not contains(kernel.body, Role):
        return kernel
    for buffer, groups in groups_using(kernel).items():
        if changes_hands(kernel, buffer, groups):
            message = f"{buffer.name} lives in shared memory, to reach other threads"
            context.remark("fragment_in_registers", message, buffer.at, fix="read it in the threads that write it")
            kernel = moved(kernel, [buffer], Scope.SHARED)
        elif len(groups) > 1:
            kernel = _separate(kernel, buffer, groups)
    layouts = dict(kernel.layouts)
    for buffer, (group, *_) in groups_using(kernel).items():
        # A given layout counts the block's threads if it can, and else those of the group.
        if isinstance(layout := layouts.get(buffer), Layout) and layout.group.stop <= group.start:
            layouts[buffer] = replace(layout, first_thread=group.start) if layout.thread_count <= len(group) else layout
    return replace(kernel, layouts=layouts)


def changes_hands(kernel: Kernel, buffer: Buffer, groups: list[range]) -> bool:
    if buffer.reduction:
        return False
    uses = [(stmt, group) for stmt, group in statements(kernel) if buffer in own_effects(stmt).buffers]
    if any(isinstance(stmt, Gemm) and group not in groups for stmt, group in uses):
        return True
    writers = {group for stmt, group in uses if buffer in own_effects(stmt).writes}
    collective = set(walk(find(kernel.body, Parallel)))
    for stmt, group in statements(kernel):
        is_bare = stmt not in collective and not stmt.collective and buffer in own_effects(stmt).reads
        if is_bare and any(writer != group and encloses(group, writer) for writer in writers):
            return True
    read_by_all = any(group not in groups and buffer in own_effects(stmt).reads for stmt, group in uses)
    return len(groups) > 1 and (
        0 < len(writers.intersection(groups)) < len(groups) or (read_by_all and writers.isdisjoint(groups))
    )


def _separate(kernel: Kernel, buffer: Buffer, groups: list[range]) -> Kernel:
    views = [view for view in buffers_in(kernel.body) if view.base is buffer]
    swaps = {group: {buffer: replace(buffer)} for group in groups}
    for own in swaps.values():
        own |= {view: replace(view, base=own[buffer]) for view in views}

    def rule(stmt: Stmt, group: range) -> Block | None:
        touched = effects(stmt)
        if buffer not in touched.buffers:
            return (stmt,)
        if group in swaps:
            return replace_buffers((stmt,), swaps[group])
        if stmt.blocks and not isinstance(stmt, Parallel):
            return None
        if touched.writes == {buffer}:
            copies = (
                Role(t, renew(replace_buffers((stmt,), swaps[t])), at=stmt.at) for t in groups if encloses(group, t)
            )
            return tuple(copies)
        raise ProgramError(
            f"the fragment {buffer.name} is used by separate ranges of threads, and here by all of them together",
            stmt.at,
            fix="pass the values through shared memory",
        )

    given = {own[buffer]: kernel.layouts[buffer] for own in swaps.values() if buffer in kernel.layouts}
    return replace(rewrite(kernel, rule), layouts={**kernel.layouts, **given})
