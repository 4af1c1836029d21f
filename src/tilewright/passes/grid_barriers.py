"""Splits a parallel loop at each grid barrier in its body, so that every thread reaches the barrier once.

for i in Parallel(n): a(i); sync_grid(); b(i)      ->      for i in Parallel(n): a(i)
                                                           sync_grid()
                                                           for i in Parallel(n): b(i)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import TRUE, all_of, negate
from tilewright.ir.buffers import Buffer, Scope, is_static
from tilewright.ir.expr import Element, Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Break, For, If, Let, Stmt, Store
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import (
    bound_by,
    branch,
    buffers_in,
    contains,
    effects,
    map_blocks,
    map_elements,
    renew,
    substitute_in,
    transform,
)
from tilewright.isa.sync import GridBarrier
from tilewright.passes.context import statements
from tilewright.passes.continues import without_continue
from tilewright.passes.liveness import may_jump
from tilewright.passes.rewriting import rewrite
from tilewright.passes.uniformity import Uniformity


def split_at_grid_barriers(kernel: Kernel) -> Kernel:
    if not contains(kernel.body, GridBarrier):
        return kernel

    def rule(loop: Stmt, team: range) -> Block | None:
        if not isinstance(loop, Parallel) or not contains(loop.body, GridBarrier):
            return None
        plain = transform(loop.body, lambda s: map_blocks(s, without_continue) if isinstance(s, For) else None)
        return tuple(_split(loop, _keep_per_iteration(loop, without_continue(plain), kernel), TRUE, TRUE))

    kernel = rewrite(kernel, rule)
    uniformity = Uniformity(kernel)
    for stmt, team in statements(kernel):
        if isinstance(stmt, GridBarrier) and len(team) < kernel.threads:
            raise _not_reached(stmt)
        if isinstance(stmt, If | For) and contains((stmt,), GridBarrier):
            test = stmt.condition if isinstance(stmt, If) else stmt.extent
            blocks = {var for var, extent in zip(kernel.block_indices, kernel.grid) if extent.high > 1}
            one_sided = not (
                isinstance(stmt, If) and all(contains(b, GridBarrier) for b in (stmt.then, stmt.otherwise))
            )
            if (uniformity.diverges(stmt) and kernel.thread in test.variables) or (
                test.variables & blocks and one_sided
            ):
                raise _not_reached(stmt)
    return replace(kernel, cooperative=True)


def _not_reached(stmt: Stmt) -> ProgramError:
    return ProgramError(
        "every thread of every block must reach T.sync_grid(), or the grid would hang, and here only some do",
        stmt.at,
        fix="move T.sync_grid() out of the branch or loop that depends on the thread, the block or the iteration",
    )


def _cuts(stmt: Stmt) -> bool:
    """Whether it holds what all iterations must do together: a barrier, or a jump out of a loop around one."""
    return contains((stmt,), GridBarrier) or may_jump((stmt,))


def _crossing_values(block: Block) -> Iterator[Var]:
    for cut, stmt in enumerate(block):
        if _cuts(stmt):
            yield from effects(*block[:cut]).defines & effects(*block[cut:]).uses
            for name in stmt.blocks:
                yield from _crossing_values(getattr(stmt, name))


def _keep_per_iteration(loop: Parallel, body: Block, kernel: Kernel) -> Block:
    """The body, with the values and variables that cross a barrier kept in fragments, one element an iteration."""
    values = set(_crossing_values(body))
    elsewhere = effects(*rewrite(kernel, lambda stmt, _: () if stmt is loop else None).body).buffers
    variables = [b for b in buffers_in(body) if b.scope is Scope.LOCAL and b not in elsewhere]
    if not values and not variables:
        return body
    if not is_static(loop.extents):
        raise ProgramError(
            "a value crosses T.sync_grid() inside a parallel loop whose extent is not a constant",
            loop.at,
            fix="store the value in a tensor before the barrier, and load it again afterwards",
        )

    def fragment(symbol: Var | Buffer, shape: tuple[Expr, ...] = ()) -> Buffer:
        return Buffer(symbol.name, (*loop.extents, *shape), symbol.dtype, Scope.FRAGMENT, at=loop.at)

    homes = {var: fragment(var).load(*loop.vars) for var in sorted(values, key=lambda var: var.order)}
    arrays = {buffer: fragment(buffer, buffer.shape) for buffer in variables}

    def save(block: Block) -> Iterator[Stmt]:
        for position, stmt in enumerate(block):
            yield replace(stmt, **{name: tuple(save(getattr(stmt, name))) for name in stmt.blocks})  # type: ignore[arg-type]
            if kept := {var: homes[var] for var in bound_by(stmt) if var in homes}:
                yield from (Store(home, var, at=stmt.at) for var, home in kept.items())
                yield from save(_reading(block[position + 1 :], kept))
                return

    def move(element: Element) -> Expr:
        return type(element)(arrays[element.buffer], (*loop.vars, *element.args))

    return map_elements(save(body), arrays, move)


def _reading(block: Block, homes: dict[Var, Load]) -> Block:
    """The statements, with each reading the saved values anew: a loop's extent may not load them itself."""
    result: list[Stmt] = []
    for stmt in block:
        needed = {var: home for var, home in homes.items() if var in effects(stmt).uses}
        if isinstance(stmt, For) and not contains((stmt,), GridBarrier):
            copies = {var: Var.like(var.name, var) for var in needed}
            result += (Let(copies[var], home, at=stmt.at) for var, home in needed.items())
            result += substitute_in((stmt,), copies)
        else:
            result += substitute_in((stmt,), needed)
    return tuple(result)


def _split(loop: Parallel, block: Block, condition: Expr, looping: Expr) -> Iterator[Stmt]:
    """`block` for the iterations where `condition` holds. The barriers themselves are for every thread.

    `looping` holds for the iterations that entered the innermost serial loop, which must all leave it together.
    """
    run: list[Stmt] = []
    for stmt in (*block, None):
        if stmt is not None and not _cuts(stmt):
            run.append(stmt)
            continue
        yield from renew((replace(loop, body=branch(condition, run)),)) if run else ()
        run = []
        if isinstance(stmt, GridBarrier) or (isinstance(stmt, Break) and condition is looping):
            yield stmt
        elif isinstance(stmt, For) and stmt.extent.variables.isdisjoint(loop.vars) and not stmt.extent.buffers:
            yield replace(stmt, body=tuple(_split(loop, stmt.body, condition, condition)))
        elif isinstance(stmt, If) and not stmt.condition.buffers:
            if stmt.condition.variables.isdisjoint(loop.vars):
                sides = (_split(loop, side, condition, looping) for side in (stmt.then, stmt.otherwise))
                yield from branch(stmt.condition, *sides)
            else:
                yield from _split(loop, stmt.then, all_of((condition, stmt.condition)), looping)
                yield from _split(loop, stmt.otherwise, all_of((condition, negate(stmt.condition))), looping)
        elif stmt is not None:
            raise _not_reached(stmt)
