"""A kernel's body as a declared schedule sees it: scopes, and in each the operations that roles can be given."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property

from tilewright._records import Record
from tilewright.analysis.conditions import conjuncts
from tilewright.analysis.signals import is_opaque
from tilewright.diagnostics import Position, ProgramError
from tilewright.ir.arithmetic import TRUE, all_of, negate
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Expr, Var
from tilewright.ir.program import LARGEST_SIZE
from tilewright.ir.statements import Block, Break, Continue, For, If, Let, Loop, Stmt
from tilewright.ir.traverse import Effects, children, contains, effects, renew, walk
from tilewright.language.builder import Label, without_labels
from tilewright.nvidia.escapes import Assert


class Operation(Record):
    """Statements that go to a role together. Those without a name only set a thread's own values."""

    name: str | None
    body: Block
    guard: Expr
    at: Position | None

    @cached_property
    def touched(self) -> Effects:
        own = effects(*self.body)
        return Effects(own.reads, own.writes, own.uses | self.guard.variables, own.defines)

    def everything(self) -> Iterator[Operation]:
        yield self

    def __str__(self) -> str:
        return repr(self.name) if self.name else "this value"


class Nest(Operation):
    """A scope. Its `body` is its loop, with nothing in it but what decides how often it runs."""

    parts: tuple[Operation, ...]
    iteration: Var

    def everything(self) -> Iterator[Operation]:
        yield self
        for part in self.parts:
            yield from part.everything()


def outline(name: str, body: Block, scopes: Collection[str], at: Position | None) -> Nest:
    return Nest(name, (), TRUE, at, tuple(_parts(body, TRUE, scopes)), Var.below("iteration", 1))


def _labelled(block: Block) -> Iterator[tuple[Label | None, Block]]:
    """Each outermost label with its statements, and each other statement by itself."""
    depth, start = 0, 0
    for position, stmt in enumerate(block):
        if isinstance(stmt, Label):
            start = start if depth else position
            depth += -1 if stmt.name is None else 1
            if not depth and isinstance(label := block[start], Label):
                yield label, block[start + 1 : position]
        elif not depth:
            yield None, (stmt,)


def _parts(block: Block, guard: Expr, scopes: Collection[str]) -> Iterator[Operation]:
    for label, body in _labelled(block):
        if label and label.name in scopes:
            yield from _scope(label, body, guard, scopes)
        elif label:
            _refuse_jumps(body)
            yield Operation(label.name, without_labels(body), guard, label.at)
        elif isinstance(stmt := body[0], If) and contains(body, Label):
            test = stmt.condition
            if test.buffers:
                taken = Var.like("taken", test)
                yield Operation(None, (Let(taken, test, at=stmt.at),), guard, stmt.at)
                # Tests of the thread index stay in sight, since they may make roles.
                test = all_of((*(part for part in conjuncts(test) if not part.buffers), taken))
            yield from _parts(stmt.then, all_of((guard, test)), scopes)
            yield from _parts(stmt.otherwise, all_of((guard, negate(test))), scopes)
        else:
            _refuse_jumps(body)
            if not _is_private(stmt):
                fix = "give it `annotations={T.WSID: ...}`, or put it under `with T.ws_op(...)`"
                raise ProgramError("this statement has no id, so the schedule gives it to no role", stmt.at, fix)
            yield Operation(None, body, guard, stmt.at)


def _is_private(stmt: Stmt) -> bool:
    shared = (
        s.collective or isinstance(s, Label) or (is_opaque(s) and not isinstance(s, Assert)) for s in walk((stmt,))
    )
    return not any(shared) and all(buffer.scope is Scope.LOCAL for buffer in effects(stmt).writes)


def _refuse_jumps(block: Block) -> None:
    for stmt in block:
        if isinstance(stmt, Break | Continue):
            message = "a scope's iteration cannot be left early: its other roles would go on"
            raise ProgramError(message, stmt.at, "put the test into the loop's condition, or the rest under an `if`")
        if not isinstance(stmt, For | Loop):
            _refuse_jumps(children(stmt))


def _scope(label: Label, body: Block, guard: Expr, scopes: Collection[str]) -> Iterator[Operation]:
    names = tuple(stmt for stmt in body if isinstance(stmt, Let))
    yield from _parts(names, guard, scopes)
    match [stmt for stmt in body if stmt not in names]:
        case []:  # it has no iterations
            yield Operation(label.name, (), guard, label.at)
            return
        case [For(kind="serial") as loop]:
            bare: Stmt = For(loop.var, loop.extent, (), unroll=loop.unroll, at=loop.at)
            inner, iteration = loop.body, loop.var
        case [Loop() as loop] if (end := _end_of_test(loop)) is not None:
            bare = Loop(renew(loop.body[: end + 1]), at=loop.at)
            inner, iteration = loop.body[:end] + loop.body[end + 1 :], Var.below("iteration", LARGEST_SIZE)
        case _:
            raise ProgramError(f"the scope {label.name!r} must be one serial loop, or a `while` with a test", label.at)
    yield Nest(label.name, (bare,), guard, label.at, tuple(_parts(inner, TRUE, scopes)), iteration)


def _end_of_test(loop: Loop) -> int | None:
    position, stmt = next(((n, s) for n, s in enumerate(loop.body) if not isinstance(s, Let)), (0, None))
    return position if isinstance(stmt, If) and [type(inner) for inner in children(stmt)] == [Break] else None
