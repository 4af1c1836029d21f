"""Loads that run ahead into registers.

for k: use(A[k])      ->      next = A[0]
                              for k: held = next; next = A[k + 1]; use(held)
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import replace

from tilewright.analysis.streams import fetched_layout
from tilewright.ir.arithmetic import ZERO, less, rewriter
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Expr, Load
from tilewright.ir.statements import Block, For, Stmt, Store
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import branch, effects, map_expressions, transform
from tilewright.layout import Layout, SharedLayout
from tilewright.passes.sync.staging import in_iteration

Layouts = MutableMapping[Buffer, Layout | SharedLayout]


def with_prefetch(loop: For, sources: Mapping[Parallel, list[Load]], layouts: Layouts) -> tuple[Block, For]:
    """The first fetches, and the loop. `sources` has the loads to fetch, for parallel loops that have their layouts."""
    fetches: list[Parallel] = []
    moves: list[Stmt] = []

    def from_registers(user: Stmt) -> Stmt | None:
        if not isinstance(user, Parallel) or user not in sources or user.layout is None:
            return None
        held: dict[Expr, Expr] = {}
        for source in sources[user]:
            indices = tuple(var for var in user.vars if var in source.variables)
            layout = fetched_layout(user, source)
            name, shape = source.buffer.name, layout.shape
            now, later = (Buffer.of(f"{name}_{when}", shape, source.dtype, Scope.FRAGMENT) for when in ("held", "next"))
            layouts.update({now: layout, later: layout})
            fetch = Store(later.load(*indices), source, at=user.at)
            fetches.append(Parallel(indices, now.shape, (fetch,), layout, at=user.at))
            moves.append(Copy(later.whole, now.whole, at=user.at))
            held[source] = now.load(*indices)
        change = rewriter(lambda node: held.get(node, node), lambda node: node.buffers)
        return replace(user, body=map_expressions(user.body, change))

    body = transform(loop.body, from_registers)
    fetching = replace(loop, body=(*loop.body, *fetches))

    def fetch(number: Expr, chosen: list[Parallel]) -> Block:
        return branch(less(number, loop.extent), in_iteration(fetching, number, chosen))

    changing = [one for one in fetches if not effects(one).uses <= effects(loop).uses]
    return fetch(ZERO, fetches), replace(loop, body=(*moves, *fetch(loop.var + 1, changing), *body))
