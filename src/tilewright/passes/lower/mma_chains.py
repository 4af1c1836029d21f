"""Joins the `wgmma` instructions of an unrolled loop into one chain, which NVRTC digests much faster.

Legal when the loop holds nothing else, and each instruction's operands lie at a constant distance from the first's.
The instructions and their order stay as they were. The chain takes in the fence before it, and since it names all of
its registers, no write to them can move past that fence: their pins go.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilewright.ir.arithmetic import substituter
from tilewright.ir.expr import Const, Expr
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Stmt
from tilewright.ir.traverse import contains, map_operands
from tilewright.nvidia.tensor_core import PinRegisters, Step, Wgmma, WgmmaFence
from tilewright.passes.context import Context
from tilewright.passes.rewriting import rewrite_blocks

MOST_REGISTERS = 224
"""A chain needs all of its sums in registers at once."""


def chain_mmas(kernel: Kernel, context: Context) -> Kernel:
    return replace(kernel, body=rewrite_blocks(kernel.body, _with_chains)) if contains(kernel.body, Wgmma) else kernel


def _with_chains(block: Block) -> list[Stmt]:
    result: list[Stmt] = []
    for stmt in block:
        if result and isinstance(result[-1], WgmmaFence) and (chain := _chain(stmt)):
            del result[-1]
            held = [operand.buffer for operand in chain.operands]
            while result and isinstance(result[-1], PinRegisters) and result[-1].buffer in held:
                del result[-1]
            # Free to choose, ptxas gives a result that is made twice in a row a second set of registers, and spills.
            again = any(isinstance(earlier, Wgmma) and earlier.c is chain.c for earlier in result)
            stmt = replace(chain, fenced=True, in_place=again)
        result.append(stmt)
    return result


def _chain(stmt: Stmt) -> Wgmma | None:
    loops = []
    while isinstance(stmt, For) and stmt.kind == "unrolled" and isinstance(stmt.extent, Const) and len(stmt.body) == 1:
        loops.append(stmt)
        (stmt,) = stmt.body
    if not isinstance(stmt, Wgmma):
        return None
    iterations = itertools.product(*(map(Const, range(loop.extent.high)) for loop in loops))
    links = [
        map_operands(stmt, substituter(dict(zip((loop.var for loop in loops), iteration)))) for iteration in iterations
    ]
    steps = []
    for link in links:
        distances = [own - first for own, first in zip(_starts(link), _starts(links[0]))]
        # Registers are named from the first one up.
        if not all(isinstance(distance, Const) and distance.value >= 0 for distance in distances):
            return None
        steps.append(Step(*(distance.low for distance in distances)))
    chain = replace(links[0], steps=tuple(steps))
    last = max(step.c for step in steps) + chain.n // 2
    if last * chain.c.buffer.dtype.bytes // 4 > MOST_REGISTERS:
        return None
    return chain if all(a.accumulate is b.accumulate for a, b in zip(chain.links, links)) else None


def _starts(link: Wgmma) -> list[Expr]:
    return [operand.args[0] for operand in link.operands]
