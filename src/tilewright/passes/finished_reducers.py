"""Lets a program change a reducer's answer, as in `r[i] = rsqrt(r[i])`, which every holder must then do alike.

From `Combine` until it is filled again, a reducer that is written is an ordinary fragment.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Combine, elementwise
from tilewright.ir.traverse import effects, find, replace_buffers
from tilewright.passes.context import Context
from tilewright.passes.liveness import overwrites
from tilewright.passes.rewriting import rewrite_blocks


def free_finished_reducers(kernel: Kernel, context: Context) -> Kernel:
    def visit(block: Block) -> Iterator[Stmt]:
        rest = list(block)
        while rest:
            yield (stmt := rest.pop(0))
            if not isinstance(stmt, Combine):
                continue
            reducer = stmt.buffer
            reused = (overwrites(s, reducer) or any(c.buffer is reducer for c in find((s,), Combine)) for s in rest)
            end = next((position for position, found in enumerate(reused) if found), len(rest))
            if reducer in effects(*rest[:end]).writes:
                answer = replace(reducer, reduction=None)
                yield elementwise(reducer.whole, answer.whole, stmt.at)
                changing = replace_buffers(rest[:end], {reducer: answer})
                rest[:end] = (*changing, elementwise(answer.whole, reducer.whole, stmt.at))

    return replace(kernel, body=rewrite_blocks(kernel.body, visit))
