"""The tile loads that may run ahead of their uses, and what an iteration of their loop consists of.

A load may run ahead if it overwrites its whole tile from tensors that the kernel does not write, and if all that reads
what it loaded follows it in the same block. Its address and its conditions must be worked out ahead too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tilewright._records import Value
from tilewright.analysis.accesses import may_fault, may_load_ahead
from tilewright.analysis.clusters import written_from_afar
from tilewright.analysis.liveness import is_live_after, may_jump, overwrites
from tilewright.analysis.signals import has_opaque, is_asynchronous
from tilewright.analysis.slicing import project, support
from tilewright.ir.arithmetic import TRUE, all_of, nodes
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Expr, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Break, Continue, For, If, Let, Loop, Role, Stmt, Store
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import buffers_in, effects, expressions, find, has_collective, walk
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.tensor_core import Wgmma, WgmmaCommit, WgmmaFence, WgmmaWait


class Stream(Value):
    load: Copy | Parallel
    tile: Buffer
    first_use: Stmt
    last_use: Stmt
    loop: For | None
    """The innermost loop around it."""

    @property
    def is_pipelined(self) -> bool:
        return bool(self.loop and self.loop.stages)


def streams(kernel: Kernel) -> list[Stream]:
    return list(_streams(kernel, kernel.body, None))


def _streams(kernel: Kernel, block: Block, loop: For | None) -> Iterator[Stream]:
    for position, stmt in enumerate(block):
        if isinstance(stmt, Copy | Parallel) and (tile := _loaded_tile(stmt, kernel)):
            span = tuple(_until_replaced(block[position + 1 :], tile, kernel))
            uses = [later for later in span if tile in effects(later).buffers]
            uses = _until_mmas_end(uses, span, tile)
            if (
                uses
                and all(view.is_whole_view for view in buffers_in(uses) if view.base is tile)
                and not may_jump(span[: span.index(uses[-1]) + 1])
                and not any(is_asynchronous(use) and tile in effects(use).reads for use in walk(uses))
                and not is_live_after(kernel.body, uses[-1], tile)
            ):
                yield Stream(stmt, tile, uses[0], uses[-1], loop)
        elif isinstance(stmt, For | If | Loop | Role):
            for name in stmt.blocks:
                inner = stmt if isinstance(stmt, For) else loop if isinstance(stmt, If) else None
                yield from _streams(kernel, getattr(stmt, name), inner)


def _until_mmas_end(uses: list[Stmt], span: Block, tile: Buffer) -> list[Stmt]:
    """The program's own `wgmma`s use the tile from their fence until it waits for them all. Without that, no uses."""
    if not (starts := [use for use in uses if tile in effects(*find((use,), Wgmma)).reads]):
        return uses
    fences = [stmt for stmt in span[: span.index(starts[0])] if isinstance(stmt, WgmmaFence)]
    is_committed = False
    for stmt in span[span.index(starts[-1]) + 1 :]:
        is_committed |= isinstance(stmt, WgmmaCommit)
        if is_committed and isinstance(stmt, WgmmaWait) and not stmt.pending:
            return sorted({*fences[-1:], *uses, stmt}, key=span.index)
    return []


def _until_replaced(block: Block, tile: Buffer, kernel: Kernel) -> Iterator[Stmt]:
    last_use = None
    for stmt in block:
        reloads = not stmt.collective and tile in effects(stmt).writes
        if overwrites(stmt, tile) or (last_use and reloads and not is_live_after(kernel.body, last_use, tile)):
            return
        last_use = stmt if tile in effects(stmt).buffers else last_use
        yield stmt


def _loaded_tile(stmt: Stmt, kernel: Kernel) -> Buffer | None:
    touched = effects(stmt)
    sources = {buffer for buffer in touched.reads if buffer.scope is Scope.GLOBAL}
    if len(touched.writes) != 1 or not sources or sources & effects(kernel).writes:
        return None
    (tile,) = touched.writes
    is_load = tile.scope is Scope.SHARED and overwrites(stmt, tile)
    is_load = is_load and not (kernel.cluster and tile in written_from_afar(kernel.body))
    return tile if is_load and not is_asynchronous(stmt) and not has_opaque((stmt,)) else None


def can_shift(statements: Collection[Stmt], loop: For, kernel: Kernel) -> bool:
    """Whether their names and conditions can be worked out in another iteration: what those read does not change."""
    needs = support(project(loop.body, statements), statements)
    return effects(*needs).reads.isdisjoint(changing_in(loop, kernel)) and all(
        isinstance(stmt, Let | If) for stmt in walk(needs)
    )


def can_lead(stream: Stream, kernel: Kernel) -> bool:
    """Whether the load of a later iteration can be issued now."""
    loop, reads = stream.loop, effects(stream.load).reads
    if loop is None or may_jump(loop.body) or any(buffer.scope is Scope.FRAGMENT for buffer in reads):
        return False
    return reads.isdisjoint(changing_in(loop, kernel)) and can_shift([stream.load], loop, kernel)


def fetchable_loads(
    user: Parallel, written: frozenset[Buffer], in_subscripts: bool = False, common_too: bool = False
) -> list[Load]:
    """Its outermost loads from tensors that do not change, at places that are known before it starts.

    Those that all its iterations have in common count only with `common_too`.
    """
    known, roots = {*user.vars, *effects(user).uses}, [expr for stmt in walk(user.body) for expr in expressions(stmt)]
    if in_subscripts:
        roots = [index for node in nodes(*roots) if isinstance(node, Load) for index in node.args]
    found: dict[Load, None] = {}
    while roots:
        expr = roots.pop(0)
        # What a pointer leads to has no bounds test, and the loop may be guarding it.
        is_fixed = all(b.scope is Scope.GLOBAL and b not in written and not b.is_address_space for b in expr.roots)
        is_fixed = is_fixed and isinstance(expr, Load) and may_load_ahead(expr, user.body)
        if (
            isinstance(expr, Load)
            and is_fixed
            and expr.variables <= known
            and (common_too or expr.variables & {*user.vars})
        ):
            found[expr] = None
        else:
            roots += (arg for arg in expr.args if arg.buffers)
    return list(found)


def fetched_layout(user: Parallel, source: Load) -> Layout:
    """For a fragment that has an axis for each of the loop's indices that the load depends on."""
    assert user.layout is not None
    axes = [axis for axis, var in enumerate(user.vars) if var in source.variables]
    places = [axes.index(axis) if axis in axes else None for axis in range(len(user.vars))]
    return user.layout.with_axes([user.layout.shape[axis] for axis in axes], places)


def changing_in(loop: For, kernel: Kernel) -> frozenset[Buffer]:
    changing = effects(loop).writes
    if any(s.orders_others if isinstance(s, Atomic) else getattr(s, "waits", False) for s in walk(loop.body)):
        # An iteration may be waiting for what another block or another role writes.
        changing |= {buffer for buffer in effects(kernel).writes if buffer.scope is Scope.GLOBAL}
        changing |= {b for b in effects(*find(kernel.body, Role)).writes if b.scope is Scope.SHARED}
        changing |= written_from_afar(kernel.body)
    return changing


def can_run_apart(loads: Collection[Stmt], kernel: Kernel) -> bool:
    """Whether a role of its own can work out when and where to make these loads."""
    projection, changing = project(kernel.body, loads), effects(kernel).writes
    needs, touched = walk(support(projection, loads)), effects(*projection)
    return (
        kernel.thread not in touched.uses
        and not any(buffer.scope is not Scope.LOCAL and buffer in changing for buffer in touched.reads)
        and all(isinstance(stmt, Let | Store | If | For | Loop | Break | Continue) for stmt in needs)
    )


class Iteration(Value):
    """A loop's body as `names`, then `if predicate: body`."""

    names: Block
    predicate: Expr
    body: Block


def only_reads_tensors(names: Block) -> bool:
    """Whether all their loads have bounds tests that keep them safe."""
    values = [expr for name in names for expr in expressions(name)]
    return all(buffer.scope is Scope.GLOBAL for buffer in effects(*names).reads) and not may_fault(*values)


def iteration_of(loop: For) -> Iteration:
    names, tests, body = list[Stmt](), list[Expr](), loop.body
    while body and isinstance(last := body[-1], If) and not last.otherwise and has_collective((last,)):
        if not all(isinstance(stmt, Let) for stmt in body[:-1]):
            break
        # Names under a condition may be worked out without it, as long as they load only from tensors.
        if tests and not only_reads_tensors(body[:-1]):
            break
        names, tests, body = [*names, *body[:-1]], [*tests, last.condition], last.then
    return Iteration(tuple(names), all_of(tests) if tests else TRUE, body)
