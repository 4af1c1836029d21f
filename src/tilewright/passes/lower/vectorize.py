"""Widens the memory accesses of short per-thread loops to 16 bytes.

    for v in vectorized(8):                  a = load 16 bytes at A[base]
        B[base + v] = f(A[base + v])   ->    for v in range(8): b[v] = f(a[v])
                                             store b as 16 bytes at B[base]

A serial loop that walks along memory is cut into such loops too.

An access moves out of the loop if it is contiguous and aligned, if the conditions on it are the same for all lanes, and
if nothing else in the loop can see the difference. Where a bound may fall inside a vector, that vector is done by the
scalar loop. Narrow loads that are not aligned are left to `realignment`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from math import gcd

from tilewright._records import Value
from tilewright.analysis.accesses import elements, is_short, may_fault
from tilewright.analysis.conditions import conjuncts, margin, throughout
from tilewright.analysis.signals import is_opaque
from tilewright.ir import dtypes
from tilewright.ir.arithmetic import (
    FALSE,
    TRUE,
    ZERO,
    all_of,
    apply,
    negate,
    nodes,
    rewriter,
    substitute,
    with_args,
)
from tilewright.ir.buffers import Buffer, Scope, is_always_safe
from tilewright.ir.expr import Address, Const, Element, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Break, Continue, For, If, Let, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.traverse import (
    branch,
    effects,
    expressions,
    map_expressions,
    renew,
    substitute_in,
    transform,
    walk,
)
from tilewright.nvidia.atomics import Atomic, VectorAtomicAdd
from tilewright.nvidia.base import Instruction
from tilewright.nvidia.moves import AsyncCopy, VectorMove
from tilewright.passes.context import VECTOR_BYTES, Context, Obstacle
from tilewright.passes.lower.realignment import Realigner, needs_realigning
from tilewright.passes.rewriting import repeat, temporary, written_out

WIDEST = 32
_Move = Callable[..., Instruction]
_STEERED = Obstacle(
    "the loop jumps, synchronises or makes a call that may have effects", "move that to a loop of its own"
)
_ENTANGLED = Obstacle(
    "its condition differs from element to element, or the loop touches the tensor at another index",
    "do the work in a fragment, and move that with T.copy",
)


class _Use(Value):
    element: Element
    path: tuple[Expr, ...]
    """The conditions under which it happens. `FALSE` stands for an inner loop."""
    writer: Stmt | None = None


def vectorize(kernel: Kernel, context: Context) -> Kernel:
    realigner = Realigner(context)

    def rule(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, For) or stmt.kind != "vectorized":
            return None
        if not isinstance(stmt.extent, Const):
            return (replace(stmt, kind="serial"),)
        width = gcd(stmt.extent.value, WIDEST)
        in_registers = any(b.scope is Scope.LOCAL and b.shape for b in effects(stmt).buffers)
        scalar = replace(stmt, kind="unrolled" if in_registers or stmt.extent.value <= WIDEST else "serial")
        opaque = any(
            s.orders_others if isinstance(s, Atomic) else isinstance(s, Break | Continue) or is_opaque(s)
            for s in walk(stmt.body)
        )
        if width == 1 or not context.options.vectorize:
            return (scalar,)
        if opaque:
            _remark_on_scalars(stmt, (), _STEERED, context)
            return (scalar,)
        count, stmt = stmt.extent.value, replace(stmt, body=transform(stmt.body, _short_written_out))
        width = within_swizzles(stmt, width)
        lane = Var.below(stmt.var.name, width)
        vectorizer = Vectorizer(lane, stmt, realigner, context)

        def vector(number: Expr) -> Block:
            return vectorizer.loop(substitute_in(stmt.body, {stmt.var: number * width + lane}))

        result = repeat("part", count // width, vector, scalar.kind)  # type: ignore[arg-type]
        _remark_on_scalars(stmt, result, _ENTANGLED, context)
        return result if vectorizer.widened else (scalar,)

    def single(stmt: Stmt) -> Block | None:
        """A store that stayed scalar can still be asynchronous, if its element is large enough."""
        if not isinstance(stmt, Store) or not stmt.is_async:
            return None
        source, valid = _guarded_load(stmt.value)
        if source is None or source.buffer.scope is not Scope.GLOBAL or source.dtype.bytes < 4:
            return (replace(stmt, is_async=False),)
        return (AsyncCopy(_address(stmt.target), _address(source), source.dtype.bytes, valid, at=stmt.at),)

    body = transform(transform(kernel.body, rule), single)
    return replace(kernel, body=realigner.with_ends(body, kernel.read_early))


def _short_written_out(loop: Stmt) -> Block | None:
    return written_out(loop) if isinstance(loop, For) and is_short(loop) else None


def _remark_on_scalars(loop: For, result: Block, obstacle: Obstacle, context: Context) -> None:
    """On the loads and stores of tensors that are contiguous and aligned, and still not in vectors."""
    exempt = {e.buffer for e in elements(result, Scope.GLOBAL) if isinstance(e, Address)}
    exempt |= {stmt.target.buffer for stmt in walk(loop.body) if isinstance(stmt, Atomic)}
    for element in elements(loop.body, Scope.GLOBAL):
        if element.buffer in exempt or not isinstance(element, Load) or loop.var not in element.variables:
            continue
        start = element.args[0] - loop.var
        is_aligned = context.divides(2, start) and context.alignment_bytes(element.buffer) > element.dtype.bytes
        if start.variables <= effects(loop).uses and is_aligned:
            context.missed("vectors", f"{element.buffer.name} is moved an element at a time", obstacle, loop.at)


def within_swizzles(loop: For, width: int) -> int:
    """A swizzled tile is contiguous for only 16 bytes at a time."""

    def is_contiguous(element: Element, lanes: int) -> bool:
        lane, part = Var.below("lane", lanes), Var.below("part", loop.extent // lanes)
        return lane not in (substitute(element.args[0], {loop.var: part * lanes + lane}) - lane).variables

    for element in elements(loop.body, Scope.SHARED):
        lanes = 8 * VECTOR_BYTES // element.dtype.bits
        if lanes < width and not is_contiguous(element, width) and is_contiguous(element, lanes):
            width = lanes
    return width


def _address(element: Element, offset: Expr | int = 0) -> Address:
    return element.buffer.address(element.args[0] + offset)


def _guarded_load(value: Expr) -> tuple[Load | None, Expr]:
    """The load, if the value is one or else zero, and the condition for the load."""
    tests = []
    while isinstance(value, Op) and value.name == "select" and value.args[2] is Const(0, value.dtype):
        tests.append(value.args[0])
        value = value.args[1]
    return value if isinstance(value, Load) else None, all_of(tests)


def _uses(block: Block, path: tuple[Expr, ...]) -> Iterator[_Use]:
    for stmt in block:
        target = stmt.target if isinstance(stmt, Store | Atomic) else None
        for expr in (*target.args, stmt.value) if isinstance(stmt, Store | Atomic) and target else expressions(stmt):
            yield from _reads(expr, path)
        if target is not None:
            yield _Use(target, path, stmt)
        if isinstance(stmt, If):
            yield from _uses(stmt.then, (*path, *conjuncts(stmt.condition)))
            yield from _uses(stmt.otherwise, (*path, *conjuncts(negate(stmt.condition))))
        elif stmt.blocks:
            yield from _uses(getattr(stmt, stmt.blocks[0]), (*path, FALSE))


def _by_element(uses: Iterable[_Use]) -> dict[Element, list[_Use]]:
    groups: dict[Element, list[_Use]] = defaultdict(list)
    for use in uses:
        groups[use.element].append(use)
    return groups


def _reads(expr: Expr, path: tuple[Expr, ...]) -> Iterator[_Use]:
    if not expr.buffers:
        return
    paths = [path] * len(expr.args)
    if isinstance(expr, Op) and expr.name in ("select", "and", "or") and expr.args[0].dtype is dtypes.BOOL:
        sides = [(*path, *conjuncts(expr.args[0])), (*path, *conjuncts(negate(expr.args[0])))]
        paths = [path, *(sides[1:] if expr.name == "or" else sides)]
    for arg, under in zip(expr.args, paths):
        yield from _reads(arg, under)
    if isinstance(expr, Element):
        yield _Use(expr, path)


class Vectorizer:
    def __init__(self, lane: Var, origin: Stmt, realigner: Realigner | None, context: Context) -> None:
        self._lane, self._width, self._at, self._context = lane, lane.high + 1, origin.at, context
        self._realigner, self.widened = realigner, False

    def _scalar(self, body: Block) -> Block:
        return renew((For(self._lane, Const(self._width), body, "unrolled", at=self._at),)) if body else ()

    def _is_fixed(self, expr: Expr, body: Block, but_for_lane: bool = False) -> bool:
        """Whether it can be computed before the loop."""
        inside = effects(*body)
        outside = inside.uses if but_for_lane else inside.uses - {self._lane}
        return expr.variables <= outside and not any(self.is_written(buffer, body) for buffer in expr.buffers)

    @staticmethod
    def is_written(buffer: Buffer, body: Block) -> bool:
        stores = (stmt.target.buffer for stmt in walk(body) if isinstance(stmt, Store | Atomic))
        return any(_may_alias(buffer, other) for other in stores)

    def loop(self, body: Block) -> Block:
        match body:
            case (Let() as first, *rest) if self._is_fixed(first.value, body):
                return (first, *self.loop(tuple(rest)))
            case (If() as first, If() as second, *rest) if first.condition is second.condition:
                if first.condition.roots.isdisjoint(effects(first).writes):
                    both = replace(first, then=first.then + second.then, otherwise=first.otherwise + second.otherwise)
                    return self.loop((both, *rest))
        bounds = self._bounds(body)
        alike = {test: substitute(test, {self._lane: ZERO}) for test in bounds if self._is_alike(test)}
        if alike:
            return self.loop(self._assume(body, alike))
        match body:
            case (If() as only,) if self._is_fixed(only.condition, body):
                return branch(only.condition, self.loop(only.then), self.loop(only.otherwise))
        if self._realigner and (realigned := self._realign(body, self._realigner)):
            return realigned
        if not bounds:
            return self._widen(body)
        whole = all_of(part for test, guards in bounds.items() for part in (*guards, self._for_all_lanes(test)))
        inner = self._assume(body, dict.fromkeys(bounds, TRUE))
        if whole is FALSE or inner == body or any(negate(test) in bounds for test in bounds):
            return self._scalar(body)
        return branch(whole, renew(self.loop(inner)), self._scalar(body))

    def _bounds(self, body: Block) -> dict[Expr, list[Expr]]:
        """The tests that bound the lane, each with the conditions without which its own loads may not be made."""
        found: dict[Expr, list[Expr]] = {}
        fills_tile = all(buffer.scope is Scope.SHARED for buffer in effects(*body).writes)
        for use in (use for use in _uses(body, ()) if use.element.buffer.scope is not Scope.LOCAL):
            if fills_tile and self._is_gathered(use.element, body):
                continue  # a second form would keep such loads from being in flight together
            for place, test in enumerate(use.path):
                if test in found or self._lane not in test.variables or margin(test) is None:
                    continue
                is_safe = _stays_in_memory(test) and all(b.scope is not Scope.GLOBAL for b in test.buffers)
                guards = [] if is_safe else [t for t in use.path[:place] if t not in found]
                if self._is_fixed(test, body, but_for_lane=True) and all(self._is_fixed(t, body) for t in guards):
                    found[test] = guards
        return found

    def _is_gathered(self, element: Element, body: Block) -> bool:
        is_own = element.buffer.scope is Scope.GLOBAL and self._lane in element.variables
        return is_own and self._start(element, body) is None

    def _realign(self, body: Block, realigner: Realigner) -> Block:
        loads: list[Stmt] = []
        lanes: dict[Expr, Expr] = {}
        for element, group in _by_element(_uses(body, ())).items():
            start = self._start(element, body) if self._width * element.dtype.bytes % VECTOR_BYTES == 0 else None
            if (
                start
                and is_always_safe(first := start.args[0])
                and needs_realigning(start.buffer, first, self._context)
            ):
                held = temporary(f"{element.buffer.name}_lanes", self._width, element.dtype)
                wanted = all_of(filter(is_always_safe, self._fixed_tests(group, body)))
                loads += realigner.load(held, start, wanted, self._at)
                lanes[element], self.widened = held.load(self._lane), True
        change = rewriter(lambda e: lanes.get(e, e), lambda e: e.buffers)
        return (*loads, *self.loop(map_expressions(body, change))) if lanes else ()

    def _fixed_tests(self, uses: list[_Use], body: Block) -> list[Expr]:
        """The conditions on all of the uses that can be tested before the loop."""
        common = (test for test in uses[0].path if test is not FALSE and all(test in use.path for use in uses))
        return [test for test in common if self._is_fixed(test, body)]

    def _is_alike(self, test: Expr) -> bool:
        """Whether its outcome can only change between one vector and the next."""
        gap = margin(test)
        assert gap is not None
        step = split(gap)[0].get(self._lane, 0)
        rest = gap - self._lane * step
        return (
            abs(step) == 1
            and self._lane not in rest.variables
            and self._context.divides(self._width, rest - int(step > 0))
        )

    def _for_all_lanes(self, test: Expr) -> Expr:
        worst = throughout(test, {self._lane: Const(self._width)})
        return (
            worst
            if worst is not FALSE
            else all_of(substitute(test, {self._lane: Const(n)}) for n in range(self._width))
        )

    @staticmethod
    def _assume(body: Block, outcomes: dict[Expr, Expr]) -> Block:
        both = outcomes | {negate(test): negate(outcome) for test, outcome in outcomes.items()}
        done: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if expr not in done:
                done[expr] = both[expr] if expr in both else with_args(expr, tuple(map(visit, expr.args)))
            return done[expr]

        return map_expressions(body, visit)

    def _start(self, element: Element, body: Block) -> Element | None:
        """Lane 0's element, if the lanes' elements are consecutive."""
        if not element.args or not isinstance(element, Load):
            return None
        first = element.args[0] - self._lane
        return Load(element.buffer, (first,)) if self._is_fixed(first, body) else None

    def _is_beside(self, element: Element, start: Element) -> bool:
        """Whether it lies outside the vector at `start`."""
        if element.buffer is not start.buffer or not isinstance(element, Load):
            return False
        gap = element.args[0] - start.args[0]
        return gap.low >= self._width or gap.high < 0

    def _chunk_bytes(self, *starts: Element) -> int:
        """The widest move that all the starts are aligned for, or 0 if that is no more than an element."""
        bits = starts[0].dtype.bits
        size = min(VECTOR_BYTES, self._width * bits // 8, *(self._context.alignment_bytes(s.buffer) for s in starts))
        offsets = [self._context.if_aligned(start.args[0]) for start in starts]
        while size * 8 > bits and not all(self._context.divides(size * 8 // bits, offset) for offset in offsets):
            size //= 2
        return size if size * 8 > bits else 0

    def _moves(self, kind: _Move, target: Element, source: Element | None, size: int, *more: Expr) -> Block:
        count = size * 8 // target.dtype.bits
        self.widened = True

        def move(number: Expr) -> Block:
            ends = _address(target, number * count), source and _address(source, number * count)
            return (kind(*ends, size, *more, at=self._at),)

        return repeat("chunk", self._width // count, move)

    def _fetch(self, target: Element, source: Element, size: int, condition: Expr) -> Block:
        zeros = self._moves(VectorMove, target, None, size) if condition is not TRUE else ()
        return branch(condition, self._moves(VectorMove, target, source, size), zeros)

    def _plain_copy(self, body: Block) -> Block | None:
        match body:
            case (Store() as store,):
                load, valid = _guarded_load(store.value)
            case _:
                return None
        target, source = self._start(store.target, body), load and self._start(load, body)
        if (
            target is None
            or source is None
            or _may_alias(target.buffer, source.buffer)
            or not self._is_fixed(valid, body)
        ):
            return None
        if (
            size := self._chunk_bytes(target, source)
        ) == 0 or target.buffer.scope is source.buffer.scope is Scope.LOCAL:
            return None
        if store.is_async and size >= 4 and source.buffer.scope is Scope.GLOBAL:
            return self._moves(AsyncCopy, target, source, size, valid)
        whole = min(VECTOR_BYTES, self._width * target.dtype.bits // 8)
        if size != whole:
            return None
        if valid is TRUE or target.buffer.scope is Scope.LOCAL:
            return self._fetch(target, source, size, valid)
        held = temporary(f"{source.buffer.name}_lanes", self._width, source.dtype).load(0)  # one store, and not two
        return (*self._fetch(held, source, size, valid), *self._moves(VectorMove, target, held, size))

    def _widen(self, body: Block) -> Block:
        if (copy := self._plain_copy(body)) is not None:
            return copy
        uses = list(_uses(body, ()))
        before: list[Stmt] = []
        after: list[Stmt] = []
        lanes: dict[Expr, Expr] = {}
        zero_unless: dict[Expr, set[Expr]] = {}
        flushed: dict[Buffer, set[Expr]] = {}
        for element, group in _by_element(uses).items():
            start = self._start(element, body) if element.buffer.scope is not Scope.LOCAL else None
            size = self._chunk_bytes(start) if start else 0
            others = [
                use for use in uses if use.element is not element and _may_alias(use.element.buffer, element.buffer)
            ]
            others = [use for use in others if not (start and self._is_beside(use.element, start))]
            writes = [use for use in group if use.writer]
            if start is None or not size or (others and (writes or any(use.writer for use in others))):
                continue
            fixed = self._fixed_tests(group, body)
            held = temporary(f"{element.buffer.name}_lanes", self._width, element.dtype)
            if writes:
                kind = self._writing(group, size)
                if kind is None or not any(set(use.path) == set(fixed) for use in writes):
                    continue
                after += branch(all_of(fixed), self._moves(kind, start, held.load(0), size))
                flushed[held] = set(fixed)
                if not group[0].writer or set(group[0].path) != set(fixed):
                    before += self._fetch(held.load(0), start, size, all_of(fixed))
            else:
                cases = {use: self._fixed_tests([use], body) for use in group}
                if not all(self._may_load_early(use, tests) for use, tests in cases.items()):
                    continue
                needed = reduce(partial(apply, "or"), dict.fromkeys(map(all_of, cases.values())))
                before += self._fetch(held.load(0), start, size, needed)
                zero_unless[held.load(self._lane)] = set(fixed)
            lanes[element] = held.load(self._lane)

        def in_registers(expr: Expr) -> Expr:
            match expr:
                case Op(name="select", args=(test, chosen, zero)) if zero is Const(0, expr.dtype):
                    return chosen if set(conjuncts(test)) <= zero_unless.get(chosen, set()) else expr
            return lanes.get(expr, expr)

        body = transform(
            map_expressions(body, rewriter(in_registers, lambda e: e.buffers)), partial(_in_registers, flushed)
        )
        return (*before, *self._scalar(body), *after)

    def _writing(self, group: list[_Use], size: int) -> _Move | None:
        match group:
            case [_Use(writer=Atomic(result=None, operator="add", order="relaxed"), element=element)]:
                wide = element.dtype in (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16) and size >= 8
                available = self._context.has("vector_atomics")
                return VectorAtomicAdd if wide and available and element.buffer.scope is Scope.GLOBAL else None
        return None if any(isinstance(use.writer, Atomic) for use in group) or FALSE in group[0].path else VectorMove

    def _may_load_early(self, use: _Use, fixed: list[Expr]) -> bool:
        """Whether the load stays in bounds without the conditions that cannot be tested ahead."""
        dropped = [test for test in use.path if test not in fixed]
        (offset,), (size,) = use.element.args, use.element.buffer.shape
        if dropped and (use.element.buffer.may_overhang or not _stays_in_memory(offset, *fixed)):
            return False
        if use.element.buffer.scope is Scope.SHARED:
            return not dropped or (offset.low >= 0 and offset.high < size.low)
        return FALSE not in dropped and not any(margin(test) is not None for test in dropped)


def _stays_in_memory(*exprs: Expr) -> bool:
    """Whether their loads are safe wherever the bounds on indices around them still hold."""
    loads = (node for node in nodes(*exprs) if isinstance(node, Load))
    return not may_fault(*exprs) and all(
        e.buffer.scope is Scope.GLOBAL or e.buffer.contains(e.args) is TRUE for e in loads
    )


def _in_registers(flushed: dict[Buffer, set[Expr]], stmt: Stmt) -> Stmt | None:
    """What was redirected to a temporary is a plain store. It needs no condition that the temporary leaves under."""
    match stmt:
        case If(then=(Store(target=held, value=Load() as value) as only,), otherwise=()) if held.buffer in flushed:
            if set(conjuncts(stmt.condition)) <= flushed[held.buffer] and value.buffer.scope is Scope.LOCAL:
                return only if is_always_safe(value) else None
    if isinstance(stmt, Store | Atomic) and stmt.target.buffer.transient:
        return Store(stmt.target, stmt.value, at=stmt.at)
    return None


def _may_alias(a: Buffer, b: Buffer) -> bool:
    if a.root is not b.root or a.scope is not Scope.SHARED:
        return a.root is b.root
    return a.offset_bytes < b.offset_bytes + b.size_bytes and b.offset_bytes < a.offset_bytes + a.size_bytes
