"""Checks the rules that every stage of the IR keeps. A failure is a fault of whatever built the program."""

from __future__ import annotations

from tilewright.diagnostics import InternalError
from tilewright.ir.arithmetic import nodes
from tilewright.ir.buffers import Region
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Element, Expr, Var
from tilewright.ir.program import BLOCKS_PER_SM, SM_COUNT, Program
from tilewright.ir.statements import Block, Break, Continue, For, If, Let, Loop, Stmt, Store
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import bound_by, expressions


def check(program: Program) -> None:
    scalars = (param for param in program.params if isinstance(param, Var))
    _check_block(program.body, {SM_COUNT, BLOCKS_PER_SM, *program.sizes, *scalars}, in_loop=False, in_parallel=False)


def _check_block(block: Block, known: set[Var], in_loop: bool, in_parallel: bool) -> None:
    added: list[Var] = []
    for stmt in block:
        if fault := _fault(stmt, known, in_loop, in_parallel):
            raise InternalError(f"ill-formed IR: {fault}, in {repr(stmt).splitlines()[0]}", stmt.at)
        bound = bound_by(stmt)
        known.update(bound)
        is_parallel = isinstance(stmt, Parallel)
        loops = isinstance(stmt, For | Loop | Parallel)
        for name in stmt.blocks:
            _check_block(getattr(stmt, name), known, in_loop or loops, in_parallel or is_parallel)
        if stmt.blocks:
            known.difference_update(bound)
        else:
            added += bound
    known.difference_update(added)


def _fault(stmt: Stmt, known: set[Var], in_loop: bool, in_parallel: bool) -> str | None:
    exprs = expressions(stmt)
    if unbound := {var for expr in exprs for var in expr.variables} - known:
        return f"{sorted(var.name for var in unbound)} used out of scope"
    if any(var in known for var in bound_by(stmt)):
        return "a variable is bound twice"
    indices: list[Expr] = []
    for element in nodes(*(expr for expr in exprs if expr.buffers)):
        if isinstance(element, Element):
            indices += element.args
            if len(element.args) != len(element.buffer.shape):
                return f"{element!r} has the wrong number of indices"
    for region in (*stmt.read_operands(), *stmt.written_operands()):
        if isinstance(region, Region):
            indices += (*region.origin, *region.extents)
            if not len(region.origin) == len(region.extents) == len(region.buffer.shape):
                return f"a region of {region.buffer.name} has the wrong rank"
    extents = (stmt.extent,) if isinstance(stmt, For) else stmt.extents if isinstance(stmt, Parallel) else ()
    if any(position.dtype is not INDEX for position in (*indices, *extents)):
        return "an index or extent is not of the index type"
    if any(extent.buffers for extent in extents):
        return "an extent loads from memory"
    match stmt:
        case Let(var=left, value=right) | Store(target=left, value=right) if left.dtype is not right.dtype:
            return f"a {right.dtype} is assigned to a {left.dtype}"
        case If(condition=condition) if condition.dtype is not BOOL:
            return "the condition is not a bool"
        case Break() | Continue() if not in_loop:
            return "no loop to leave"
        case Copy(source=source, target=target) if source.shape != target.shape:
            return "the regions differ in shape"
    return "a collective statement inside a parallel loop" if stmt.collective and in_parallel else None
