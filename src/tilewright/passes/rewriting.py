"""Small builders and rewrites that several passes use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from tilewright.ir.arithmetic import ONE, ZERO, all_of, at_most, index, less
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Role, Stmt
from tilewright.ir.traverse import map_blocks, renew, substitute_in
from tilewright.nvidia.base import WARP

GroupRule = Callable[[Stmt, range], Iterable[Stmt] | None]


def rewrite(kernel: Kernel, rule: GroupRule) -> Kernel:
    """Offers each statement and its group to `rule`, outermost first. Where it returns `None`, goes on inside."""

    def visit(block: Block, group: range) -> Iterable[Stmt]:
        for stmt in block:
            if (new := rule(stmt, group)) is not None:
                yield from new
            else:
                inner = stmt.threads if isinstance(stmt, Role) else group
                yield map_blocks(stmt, lambda body, inner=inner: visit(body, inner))  # type: ignore[misc]

    return replace(kernel, body=tuple(visit(kernel.body, range(kernel.threads))))


def rewrite_blocks(block: Block, change: Callable[[Block], Iterable[Stmt]]) -> Block:
    """Applies `change` to every list of statements, innermost first."""
    return tuple(change(tuple(map_blocks(stmt, lambda inner: rewrite_blocks(inner, change)) for stmt in block)))


def repeat(
    name: str,
    extent: Expr | int,
    body: Callable[[Expr], Iterable[Stmt]],
    kind: Literal["serial", "unrolled", "vectorized", "rolled"] = "unrolled",
) -> Block:
    """A loop of `body(index)`, or no loop where one iteration or none is certain."""
    iterations = index(extent)
    if iterations.high <= 0:
        return ()
    if iterations is ONE:
        return tuple(body(ZERO))
    var = Var.below(name, iterations)
    inner = tuple(body(var))
    return (For(var, iterations, inner, kind, at=inner[0].at),) if inner else ()


def written_out(loop: For) -> Block:
    """The iterations of a loop of constant length, one after another."""
    return tuple(s for n in range(loop.extent.high) for s in renew(substitute_in(loop.body, {loop.var: index(n)})))


def local(name: str, shape: Sequence[int], dtype: DType) -> Buffer:
    return Buffer.of(name, shape, dtype, Scope.LOCAL)


def temporary(name: str, count: int, dtype: DType) -> Buffer:
    return Buffer(name, (index(count),), dtype, Scope.LOCAL, transient=True)


def thread_in_group(kernel: Kernel, group: range) -> Expr:
    """The block's thread index, in a form whose range says that it lies in `group`."""
    return (kernel.thread - group.start) % len(group) + group.start


def is_among(thread: Expr, threads: range) -> Expr:
    """By warps where it can be, which tells the compiler that a warp's lanes stay together."""
    unit = 1 if (threads.start | threads.stop) % WARP else WARP
    return all_of((at_most(threads.start // unit, thread // unit), less(thread // unit, threads.stop // unit)))
