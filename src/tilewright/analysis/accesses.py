"""How a loop reaches memory: which elements, along which axes, and whether two iterations can meet."""

from __future__ import annotations

from tilewright.ir.arithmetic import ONE, nodes, substitute
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Const, Element, Expr, Load, Op, Var
from tilewright.ir.statements import Block, Break, Continue, For, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import (
    contains,
    effects,
    expressions,
    find,
    own_effects,
    walk,
)
from tilewright.nvidia.sync import ThreadExit

MOST_WRITTEN_OUT = 8
"""Statements of a short loop, over all of its iterations."""


def elements(block: Block, *scopes: Scope) -> list[Element]:
    """The distinct loads, store targets and addresses in those scopes."""
    exprs = (expr for stmt in walk(block) for expr in expressions(stmt) if expr.buffers)
    return [node for node in nodes(*exprs) if isinstance(node, Element) and node.buffer.scope in scopes]


def eager_elements(*exprs: Expr) -> list[Element]:
    """Those that are reached whichever way the expressions' own conditions go."""
    found, roots = dict[Expr, None](), list(exprs)
    while roots:
        if (expr := roots.pop()).buffers and expr not in found:
            found[expr] = None
            is_lazy = isinstance(expr, Op) and expr.name in ("select", "and", "or") and expr.args[0].dtype is BOOL
            roots += expr.args[:1] if is_lazy else expr.args
    return [expr for expr in found if isinstance(expr, Element)]


def may_fault(*exprs: Expr) -> bool:
    """Whether they read a tensor that its bounds do not keep safe, such as one at an address that may be null."""
    return any(buffer.may_overhang for expr in exprs for buffer in expr.buffers)


def may_load_ahead(expr: Expr, block: Block) -> bool:
    """Whether its loads from tensors are safe before the block, without the conditions that they have there."""
    if not may_fault(expr):
        return True
    return {node for node in nodes(expr) if isinstance(node, Load) and node.buffer.may_overhang} <= _certain(block)


def _certain(block: Block) -> set[Element]:
    found: set[Element] = set()
    for stmt in block:
        found.update(eager_elements(*expressions(stmt)))
        if isinstance(stmt, For) and stmt.extent.low > 0:
            found |= _certain(stmt.body)
        if contains((stmt,), Break, Continue, ThreadExit):
            break
    return found


def is_short(loop: For) -> bool:
    """Whether, inside a parallel loop, it is written out, so that each of its steps may move a vector."""
    is_fixed = (
        isinstance(loop.extent, Const) and loop.kind != "rolled" and not contains(loop.body, Break, Continue, For)
    )
    return is_fixed and loop.extent.high * len(list(walk(loop.body))) <= MOST_WRITTEN_OUT


def long_loops(block: Block) -> list[For]:
    return [loop for loop in find(block, For) if not is_short(loop)]


def _steps_by_one(element: Element, var: Var) -> bool:
    if var not in element.variables:
        return False
    offset = element.buffer.offset(element.args)
    terms = split(offset)[0]
    if not any(var in atom.variables for atom in terms if atom is not var):
        return terms.get(var) == 1
    return substitute(offset, {var: var + 1}) - offset is ONE


def contiguous_accesses(loop: Parallel, axis: int) -> list[Element]:
    return [e for e in elements(loop.body, Scope.GLOBAL, Scope.SHARED) if _steps_by_one(e, loop.vars[axis])]


def axes_by_contiguity(loop: Parallel) -> list[int]:
    """The loop's axes, the one along which most memory is contiguous first, and the others from the last."""
    axes = list(reversed(range(len(loop.vars))))

    def weight(axis: int) -> tuple[int, int]:
        """What each iteration has for itself comes before what a row or a column of them shares."""
        accesses = contiguous_accesses(loop, axis) if loop.extents[axis] is not ONE else []
        weights = {access: 4 if access.buffer.scope is Scope.GLOBAL else 1 for access in accesses}
        moving = {var for var in loop.vars if var.high > 0}
        return sum(n for access, n in weights.items() if moving <= access.variables), sum(weights.values())

    if len(axes) > 1:
        axes.insert(0, axes.pop(axes.index(max(axes, key=weight))))
    return axes


def told_apart(element: Element, loop: Parallel) -> set[Var]:
    """The loop's indices in which two iterations that reach the same element must agree."""
    outside, found = effects(loop), {var for var in loop.vars if var.high == 0}
    for position in (*element.args, element.buffer.offset(element.args)):
        terms = split(position)[0].items()
        moving = [(abs(by), x) for x, by in terms if not x.variables <= outside.uses or x.roots & outside.writes]
        moving.sort(key=lambda term: term[0])
        # A digit can be read off if all the smaller ones together cannot make up one step of it.
        while moving and (top := moving.pop())[0] > sum(by * (x.high - x.low) for by, x in moving):
            found.update(var for var in loop.vars if var is top[1])
    return found


def only_contributes(stmt: Stmt, reducer: Buffer) -> bool:
    """Whether all that the statement does with the buffer is what any one holder of a reducer may do to its part."""
    users = [inner for inner in walk((stmt,)) if reducer in own_effects(inner).buffers]
    updates = (isinstance(s, Store) and s.target.buffer is reducer and _extends(s.value, s.target) for s in users)
    return reducer.reduction is not None and bool(users) and all(updates)


def _extends(value: Expr, target: Load) -> bool:
    operator = target.buffer.reduction
    match value:
        case Op(name="cast", args=(inner,)):
            return _extends(inner, target)
        case Op(name="sub", args=(a, b)) if operator == "add":
            return _extends(a, target) and target.buffer not in b.buffers
        case Op(name=name, args=(a, b)) if name.removesuffix("_nan") == operator:
            return any(_extends(x, target) and target.buffer not in y.buffers for x, y in ((a, b), (b, a)))
        case Op(name="select", args=(test, a, b)):
            return target.buffer not in test.buffers and _extends(a, target) and _extends(b, target)
    return value is target
