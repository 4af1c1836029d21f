"""Makes bounds explicit and buffers flat.

    A[i, j]      ->      A_flat[i * n + j] if i < m and j < n else 0

A test is dropped where ranges, loop extents or an enclosing condition already prove it. Shared buffers become views of
one array, and their offsets take in their swizzles.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.conditions import conjuncts, least, margin, without_quotient
from tilewright.ir.arithmetic import TRUE, ZERO, all_of, negate, product, select, with_args
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import UINT8
from tilewright.ir.expr import Address, Const, Element, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.traverse import branch, map_blocks, map_operands
from tilewright.layout.shared import CHUNK_BYTES, SharedLayout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.moves import AsyncCopy
from tilewright.nvidia.tensor_core import PinRegisters, Wgmma
from tilewright.passes.context import Context
from tilewright.passes.rewriting import local

Known = frozenset[Expr]


def lower_addresses(kernel: Kernel, context: Context) -> Kernel:
    lowering = _Lowering(kernel, context)
    body = tuple(lowering.block(kernel.body, frozenset()))
    return replace(kernel, body=body, layouts={}, placement={})


class _Lowering:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._kernel, self._context = kernel, context
        self._arena = Buffer.of("shared", (kernel.shared_bytes,), UINT8, Scope.SHARED)
        self._flat: dict[Buffer, Buffer] = {}
        self._extents: dict[Var, Expr] = dict(zip(kernel.block_indices, kernel.grid))
        self._done: dict[tuple[Expr, Known], Expr] = {}

    def flat(self, buffer: Buffer) -> Buffer:
        if buffer not in self._flat:
            size = [product(buffer.shape)]
            if buffer.scope is Scope.SHARED:
                start = self._kernel.placement[buffer.root].start + buffer.offset_bytes
                flat = replace(self._arena.view(buffer.name, size, buffer.dtype, start), at=buffer.at)
            elif buffer.scope is Scope.GLOBAL:
                flat = buffer.view(buffer.name, size)
            elif buffer.base is not None:
                flat = self.flat(buffer.base).view(buffer.name, size, buffer.dtype, buffer.offset_bytes)
            else:
                flat = buffer if len(buffer.shape) <= 1 else replace(buffer, shape=tuple(size))
            self._flat[buffer] = flat
        return self._flat[buffer]

    def _flatten(self, element: Element, indices: tuple[Expr, ...]) -> Element:
        buffer, flat = element.buffer, self.flat(element.buffer)
        offset, layout = buffer.offset(indices), self._kernel.layouts.get(buffer.root)
        if isinstance(layout, SharedLayout) and buffer.dtype.bits < 8:
            offset = layout.offset(offset // 2, 1) * 2 + offset % 2
        elif isinstance(layout, SharedLayout):
            offset = layout.offset(offset, buffer.dtype.bytes)
        return type(element)(flat, (offset,) if flat.shape else ())

    def _guard(self, element: Element, indices: tuple[Expr, ...], known: Known) -> Expr:
        if element.buffer.scope is not Scope.GLOBAL:
            return TRUE
        return all_of(test for test in conjuncts(element.buffer.contains(indices)) if not self._is_proven(test, known))

    def _is_proven(self, test: Expr, known: Known) -> bool:
        if (gap := margin(test)) is None:
            return False
        if any((gap - (other - 1) * _ratio(gap, other)).low > 0 for other in known):
            return True
        worst = least(gap, {var: self._extents[var] for var in gap.variables if var in self._extents})
        if worst is not None and self._context.informed(worst).low > 0:
            return True
        for var in [var for var in reversed(self._extents) if var in gap.variables]:  # an extent may use outer indices
            gap = without_quotient(least(gap, {var: self._extents[var]}) or gap)
        return gap.low > 0

    def expr(self, expr: Expr, known: Known) -> Expr:
        if not expr.buffers:
            return expr
        if (result := self._done.get((expr, known))) is None:
            if isinstance(expr, Op) and expr.name == "select":
                condition, (_, chosen, otherwise) = self.expr(expr.args[0], known), expr.args
                sides = (
                    self.expr(chosen, _assuming(known, condition)),
                    self.expr(otherwise, _assuming(known, negate(condition))),
                )
                result = select(condition, *sides)
            else:
                args = tuple(self.expr(arg, known) for arg in expr.args)
                result = self._flatten(expr, args) if isinstance(expr, Element) else with_args(expr, args)
                if isinstance(expr, Load):
                    result = select(self._guard(expr, args, known), result, Const(0, expr.dtype))
            self._done[expr, known] = result
        return result

    def _place(self, element: Element, known: Known) -> tuple[Element, Expr]:
        indices = tuple(self.expr(arg, known) for arg in element.args)
        return self._flatten(element, indices), self._guard(element, indices, known)

    def block(self, block: Block, known: Known) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Store | Atomic):
                yield from self._write(stmt, known)
            elif isinstance(stmt, If):
                condition = self.expr(stmt.condition, known)
                then = self.block(stmt.then, _assuming(known, condition))
                yield from branch(condition, then, self.block(stmt.otherwise, _assuming(known, negate(condition))))
            else:
                lowered = map_operands(stmt, lambda expr: self.expr(expr, known))
                if isinstance(stmt, For):
                    self._extents[stmt.var] = stmt.extent
                elif isinstance(stmt, AsyncCopy) and isinstance(lowered, AsyncCopy):
                    lowered = replace(lowered, valid=all_of((lowered.valid, self._place(stmt.source, known)[1])))
                elif isinstance(lowered, Extern):
                    lowered = replace(lowered, written=tuple(map(self.flat, lowered.written)))
                elif isinstance(lowered, PinRegisters):
                    lowered = replace(lowered, buffer=self.flat(lowered.buffer))
                elif isinstance(lowered, Wgmma):
                    a, b = map(_past, (lowered.a, lowered.b), lowered.shifts)
                    lowered = replace(lowered, a=a, b=b, shifts=(ZERO, ZERO))
                yield map_blocks(lowered, lambda inner: self.block(inner, known))

    def _write(self, stmt: Store | Atomic, known: Known) -> Iterator[Stmt]:
        target, guard = self._place(stmt.target, known)
        assert isinstance(target, Load)
        lowered = replace(stmt, target=target, value=self.expr(stmt.value, _assuming(known, guard)))
        if isinstance(lowered, Store) or lowered.result is None or guard is TRUE:
            yield from branch(guard, (lowered,))
            return
        old, kept, at = Var("old", target.dtype), local("old", (), target.dtype).load(), stmt.at
        taken = replace(lowered, result=old), Store(kept, old, at=at)
        yield from branch(guard, taken, (Store(kept, Const(0, old.dtype), at=at),))
        yield Let(lowered.result, kept, at=at)


def _past(start: Address, chunks: Expr) -> Address:
    return start.buffer.address(start.args[0] + chunks * (CHUNK_BYTES // start.buffer.dtype.bytes))


def _ratio(a: Expr, b: Expr) -> int:
    """How many of `b` would cancel one of its terms in `a`, and at least one."""
    ours, theirs = split(a)[0], split(b)[0]
    return max(min((ours[atom] // scale for atom, scale in theirs.items() if atom in ours), default=1), 1)


def _assuming(known: Known, condition: Expr) -> Known:
    """Margins that are known to be positive. Those that load are left out, since memory changes."""
    margins = (margin(part) for part in conjuncts(condition))
    return known.union(gap for gap in margins if gap is not None and not gap.buffers)
