"""What a tile load is in the normal form: a copy, or a parallel loop over the tile's axes with one store."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.accesses import axes_by_contiguity, contiguous_accesses, may_fault
from tilewright.analysis.conditions import conjuncts, margin, margin_in_bounds
from tilewright.analysis.liveness import box
from tilewright.ir.arithmetic import TRUE, all_of, cast, negate, select, substituter
from tilewright.ir.buffers import Region, Scope, constants, is_static
from tilewright.ir.expr import Const, Expr, Load, Op, Var
from tilewright.ir.statements import Store
from tilewright.ir.tiles import Copy, Parallel
from tilewright.ir.traverse import map_expressions

MOST_PIECES = 16


def is_tile_load(copy: Copy) -> bool:
    return copy.source.buffer.scope is Scope.GLOBAL and copy.target.buffer.scope is Scope.SHARED


def masked(value: Expr) -> tuple[Expr, Expr]:
    """The condition without which the value is zero, and what it is otherwise."""
    if not isinstance(value, Op):
        return all_of(()), value
    if value.name == "cast":
        condition, inner = masked(value.args[0])
        return condition, cast(inner, value.dtype)
    if value.name != "select":
        return all_of(()), value
    test, zero = value.args[0], Const(0, value.dtype)
    (if_first, first), (if_second, second) = masked(value.args[1]), masked(value.args[2])
    if second is zero or first is zero:
        return (all_of((test, if_first)), first) if second is zero else (all_of((negate(test), if_second)), second)
    condition = if_first if if_first is if_second else negate(_neither(test, if_first, if_second))
    return condition, _either(test, first, second)


def only_moves(loop: Parallel) -> bool:
    """Whether it copies runs of elements as they are, or else zeros."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store) or not loop.vars:
        return False
    return {masked(store.value)[1], store.target} <= set(contiguous_accesses(loop, axes_by_contiguity(loop)[0]))


def _neither(test: Expr, if_first: Expr, if_second: Expr) -> Expr:
    return all_of((negate(all_of((test, if_first))), negate(all_of((negate(test), if_second)))))


def _either(test: Expr, a: Expr, b: Expr) -> Expr:
    """A choice between two elements of one tensor is one element, at a chosen place."""
    if isinstance(a, Load) and isinstance(b, Load) and a.buffer is b.buffer:
        return Load(a.buffer, tuple(_one_of(test, x, y) for x, y in zip(a.args, b.args)))
    return select(test, a, b)


def _one_of(test: Expr, a: Expr, b: Expr) -> Expr:
    """With what they have in common outside the choice, if that can be worked out whichever is chosen."""
    return b + select(test, a - b, 0) if _reads_only_tensors(b) else select(test, a, b)


def _reads_only_tensors(index: Expr) -> bool:
    """An index into anything else may be in bounds only under the program's own conditions."""
    return all(buffer.scope is Scope.GLOBAL or not buffer.shape for buffer in index.buffers) and not may_fault(index)


def as_copy(loop: Parallel) -> Copy | None:
    """The copy of a box of a tensor that the loop amounts to. Outside its tensor, a box holds zeros."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store):
        return None
    condition, source = masked(store.value)
    source = source.args[0] if isinstance(source, Op) and source.name == "cast" else source
    if not isinstance(source, Load) or source.buffer.scope is not Scope.GLOBAL:
        return None
    written, read = box(store.target, loop), box(source, loop)
    if written is None or read is None or written[1] != read[1]:
        return None
    bounds = {margin(test) for test in conjuncts(source.buffer.contains(source.args))} - {None}
    wanted = all_of(test for test in conjuncts(condition) if margin_in_bounds(test) not in bounds)
    (first, *rest), extents = read[0].origin, read[0].extents
    if not wanted.variables.isdisjoint(loop.vars) or not (condition is TRUE or all(map(_reads_only_tensors, rest))):
        return None
    return Copy(Region(source.buffer, (select(wanted, first, -extents[0]), *rest), extents), written[0], at=loop.at)


def as_copies(load: Copy | Parallel) -> list[Copy] | None:
    """The fewest equal copies that make up the load, such as one for each page."""
    if isinstance(load, Copy):
        return [load]
    if load.layout is not None or not is_static(load.extents):
        return None
    for count in range(1, MOST_PIECES + 1):
        for axis, extent in enumerate(constants(load.extents)):
            if extent % (8 * count) == 0 and (copies := _pieces(load, axis, count)):
                return copies
    return None


def _pieces(load: Parallel, axis: int, count: int) -> list[Copy] | None:
    whole, length = load.vars[axis], load.extents[axis] // count
    part = Var.below(whole.name, length)
    indices, extents = (
        (*old[:axis], new, *old[axis + 1 :]) for old, new in ((load.vars, part), (load.extents, length))
    )
    copies = []
    for number in range(count):
        body = map_expressions(load.body, substituter({whole: length * number + part}))
        if (copy := as_copy(replace(load, vars=indices, extents=extents, body=body))) is None:  # type: ignore[arg-type]
            return None
        copies.append(copy)
    return copies
