"""Does the arithmetic and conversions of narrow values on whole registers, two lanes to an instruction.

    for v in range(8):                       for v in range(8): wide[v] = f(v)
        y[v] = bfloat16(f(v)) * x[v]   ->    for p in range(4): y2[p] = mul2(round2(wide[2 p], wide[2 p + 1]), x2[p])

A store to a local array is put off to a loop over pairs, if nothing that stays behind can tell. Elsewhere each lane
computes its pair and takes its own half, and the C++ compiler finds that two lanes have the work in common.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tilewright.analysis.accesses import elements
from tilewright.ir.arithmetic import ZERO, cast, equal, nodes, select, substitute, with_args
from tilewright.ir.buffers import Buffer, Scope, is_always_safe
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INDEX
from tilewright.ir.expr import Const, Element, Expr, Load, Op, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.traverse import effects, expressions, find, map_expressions, renew, transform, walk
from tilewright.passes.context import Context
from tilewright.passes.lower import bit_fields
from tilewright.passes.lower.bit_fields import Integer, Registers, is_register
from tilewright.passes.lower.pairs import (
    EIGHT_BITS,
    HALVES,
    SMALL_FLOATS,
    Pairs,
    Unpaired,
    converts_through_single,
)
from tilewright.passes.rewriting import repeat, rewrite_blocks, temporary

LONGEST_SERIAL = 32
"""The C++ compiler unrolls such a loop by itself."""
LARGEST_INLINED = 100


def pack_lanes(kernel: Kernel, context: Context) -> Kernel:
    if not (context.options.vectorize and context.has("cvt_bf16")):
        return kernel
    registers, converts_fp8 = Registers(), context.has("cvt_fp8")

    def rule(loop: Stmt) -> Block | None:
        if not isinstance(loop, For) or not isinstance(loop.extent, Const) or loop.extent.value % 2:
            return None
        is_unrolled = loop.kind == "unrolled" or (loop.kind == "serial" and loop.extent.value <= LONGEST_SERIAL)
        if not is_unrolled or not all(isinstance(stmt, Let | Store | If) for stmt in walk(loop.body)):
            return None
        values = nodes(*(expr for stmt in walk(loop.body) for expr in expressions(stmt)))
        if not any(_is_narrow(value) or _is_cast_of_integer(value) for value in values):
            return None
        parts = _Loop(loop, registers, converts_fp8).in_steps()
        return tuple(stmt for part in parts for stmt in _Loop(part, registers, converts_fp8).packed() or (part,))

    body = rewrite_blocks(kernel.body, lambda block: _join_neighbours(block, registers, converts_fp8))
    return replace(kernel, body=transform(body, rule))


def _is_narrow(value: Expr) -> bool:
    return value.dtype.is_float and value.dtype.bits < 32


def _is_cast_of_integer(value: Expr) -> bool:
    match value:
        case Op(name="cast", args=(source,)):
            return value.dtype.is_float and source.dtype.is_integer and source.dtype is not INDEX
    return False


def _starts_pair(element: Element) -> bool:
    buffer, bits = element.buffer, 2 * element.buffer.dtype.bits
    if not is_register(element) or element.args[0].divisor % 2:
        return False
    return buffer.offset_bytes * 8 % bits == 0 and buffer.root.size_bytes * 8 % bits == 0


def _gains_by_pairs(value: Expr, converts_fp8: bool) -> bool:
    if value.dtype in EIGHT_BITS:
        is_cast = isinstance(value, Op) and value.name == "cast"
        return converts_fp8 and is_cast and converts_through_single(value.args[0])
    return value.dtype in HALVES and (is_register(value) or isinstance(value, Op))


class _Loop:
    def __init__(self, loop: For, registers: Registers, converts_fp8: bool) -> None:
        self._loop, self._lane, self._registers, self._converts_fp8 = loop, loop.var, registers, converts_fp8
        self._known, self._written = effects(loop).uses | {loop.var}, effects(loop).writes

    def in_steps(self) -> list[For]:
        """Where it updates an array several times, a loop for each statement, so that each can be done in pairs."""
        loop = self._loop
        targets = [stmt.target.buffer.root for stmt in loop.body if isinstance(stmt, Store)]
        if len(set(targets)) == len(targets) or len(targets) < len(loop.body):
            return [loop]
        if not self._own_to_lanes(loop.body).issuperset(targets):
            return [loop]
        return [step for stmt in loop.body for step in find(renew((replace(loop, body=(stmt,)),)), For)]

    def packed(self) -> Block | None:
        loop, body = self._loop, tuple(self._inlined(self._loop.body))
        pair = Var.below("pair", loop.extent.low // 2)
        kept, put_off = self._split(body, pair)
        kept = map_expressions(kept, self._by_halves)
        if kept == body:
            return None
        lanes = (replace(loop, body=_without_idle_names(kept)),) if _without_idle_names(kept) else ()
        pairs = repeat("pair", pair.high + 1, lambda n: map_expressions(put_off, lambda e: substitute(e, {pair: n})))
        return (*lanes, *pairs)

    def _is_stable(self, value: Expr) -> bool:
        return value.variables <= self._known and value.roots.isdisjoint(self._written)

    def _inlined(self, body: Block) -> Iterator[Stmt]:
        """Names would hide where a narrow value comes from."""
        values: dict[Var, Expr] = {}
        for stmt in body:
            (stmt,) = map_expressions((stmt,), lambda e: substitute(e, values)) if values else (stmt,)
            if isinstance(stmt, Let) and _is_worth_inlining(stmt.value) and self._is_stable(stmt.value):
                values[stmt.var] = stmt.value
            else:
                yield stmt

    def _own_to_lanes(self, body: Block) -> set[Buffer]:
        """The local arrays of which each lane touches only an element of its own."""
        touched: dict[Buffer, set[Element]] = defaultdict(set)
        for element in elements(body, Scope.LOCAL):
            touched[element.buffer.root].add(element)

        def is_own(element: Element, *others: Element) -> bool:
            start = element.args[0] - self._lane if element.args else self._lane
            return not others and self._lane not in start.variables and self._is_stable(start)

        return {root for root, found in touched.items() if is_own(*found)}

    def _split(self, body: Block, pair: Var) -> tuple[Block, Block]:
        """What is still done lane by lane, and what is then done for each pair."""
        own = self._own_to_lanes(body)
        kept: list[Stmt] = []
        put_off: list[Stmt] = []

        def is_at_hand(value: Expr) -> bool:
            unsettled = self._written - own | effects(*kept).writes
            return value.variables <= self._known and value.roots.isdisjoint(unsettled)

        for stmt in reversed(body):
            if not (
                isinstance(stmt, Store)
                and stmt.target.buffer.root in own - effects(*kept).buffers
                and _starts_pair(first := substitute(stmt.target, {self._lane: pair * 2}))  # type: ignore[arg-type]
                and _gains_by_pairs(stmt.value, self._converts_fp8)
            ):
                kept.insert(0, stmt)
                continue
            aside: dict[Expr, Load] = {}

            def set_aside(value: Expr, stmt: Store = stmt, aside: dict[Expr, Load] = aside) -> Expr:
                held = temporary(f"{stmt.target.buffer.name}_part", self._loop.extent.low, value.dtype)
                return aside.setdefault(value, held.load(self._lane))

            pairs = Pairs(self._lane, pair * 2, self._registers, self._converts_fp8, is_at_hand, set_aside)
            word = pairs.of(stmt.value)
            if stmt.value in aside:
                kept.insert(0, stmt)
                continue
            assert isinstance(first, Load)
            kept[:0] = (Store(held, value, at=stmt.at) for value, held in aside.items())
            put_off.insert(0, Store(self._registers.part(first, word.dtype.bits)[0], word, at=stmt.at))
        return tuple(kept), tuple(put_off)

    def _is_harmless(self, value: Expr) -> bool:
        """Whether a lane may evaluate it for its neighbour too, which might not have got that far."""
        even, odd = ({self._lane: self._lane // 2 * 2 + half} for half in (0, 1))

        def is_safe(load: Load) -> bool:
            return is_always_safe(load) or substitute(load, even) is substitute(load, odd)

        return self._is_stable(value) and all(is_safe(node) for node in nodes(value) if isinstance(node, Load))

    def _by_halves(self, value: Expr) -> Expr:
        if self._lane not in value.variables:
            return value
        if isinstance(value, Op):
            try:
                return self._own_half(value)
            except Unpaired:
                pass
        return with_args(value, tuple(map(self._by_halves, value.args)))

    def _own_half(self, value: Op) -> Expr:
        lane, source = self._lane, value.args[0]
        pairs = Pairs(lane, lane // 2 * 2, self._registers, self._converts_fp8, self._is_harmless)
        if value.dtype in HALVES and _is_computed(value):
            return bit_fields.half_of(pairs.of(value), lane % 2, value.dtype)
        if value.name != "cast" or value.dtype is not FLOAT32:
            raise Unpaired
        if source.dtype in SMALL_FLOATS or (source.dtype in HALVES and _is_computed(source)):
            dtype = source.dtype if source.dtype in HALVES else FLOAT16 if source.dtype in EIGHT_BITS else BFLOAT16
            return bit_fields.single_of_half(pairs.of(cast(source, dtype)), lane % 2, dtype)
        if source.dtype is BFLOAT16 and is_register(source):  # ptxas would move a high half down, and then up again
            word, position = self._registers.field(source, 16)
            return bit_fields.single_of_half(word, position // 16, BFLOAT16)
        if _is_cast_of_integer(value) and (integer := Integer.of(source)).bias(FLOAT32) is not None:
            field = self._registers.field(integer.stored, integer.bits)
            if field.position is not ZERO or integer.offset:
                return bit_fields.single_of_integer(field, integer)
        raise Unpaired


def _is_computed(value: Expr) -> bool:
    """A change of sign costs nothing where the value is used."""
    if isinstance(value, Op) and value.name in ("neg", "abs"):
        return _is_computed(value.args[0])
    return isinstance(value, Op) and value.name not in ("reinterpret", "select")


def _is_worth_inlining(value: Expr) -> bool:
    is_small_integer = value.dtype.is_integer and value.dtype is not INDEX and value.high - value.low < 2**16
    return (_is_narrow(value) or is_small_integer) and value.size <= LARGEST_INLINED


def _without_idle_names(block: Block) -> Block:
    kept: list[Stmt] = []
    used: set[Var] = set()
    for stmt in reversed(block):
        if not isinstance(stmt, Let) or stmt.var in used:
            kept.append(stmt)
            used |= effects(stmt).uses
    return tuple(reversed(kept))


def _join_neighbours(block: Block, registers: Registers, converts_fp8: bool) -> Block:
    """Two stores in a row that fill one register, as those of a `T.bfloat16x2` do, become one."""
    seconds = {second for first, second in pairwise(block) if _are_neighbours(first, second)}
    if not seconds:
        return block
    result: list[Stmt] = []
    values: dict[Var, Expr] = {}
    lane = Var.below("lane", 2)
    pairs = Pairs(lane, ZERO, registers, converts_fp8, lambda _: True, lambda value: value)
    for stmt, following in zip(block, (*block[1:], None)):
        if following in seconds:
            assert isinstance(stmt, Store) and isinstance(following, Store)
            word = pairs.of(_either(lane, substitute(stmt.value, values), substitute(following.value, values)))
            stmt = Store(registers.part(stmt.target, word.dtype.bits)[0], word, at=stmt.at)
        if isinstance(stmt, Let) and _is_worth_inlining(value := substitute(stmt.value, values)):
            values[stmt.var] = value
        is_private = isinstance(stmt, Let | Store)  # anything else may let other threads change memory
        values = {var: v for var, v in values.items() if is_private and v.roots.isdisjoint(effects(stmt).writes)}
        result += [stmt] * (stmt not in seconds)
    return _without_idle_names(tuple(result))


def _are_neighbours(first: Stmt, second: Stmt) -> bool:
    return (
        isinstance(first, Store)
        and isinstance(second, Store)
        and first.target.dtype in HALVES
        and _starts_pair(first.target)
        and second.target is first.target.buffer.load(first.target.args[0] + 1)
        and first.target.buffer.root not in second.value.roots | second.target.args[0].roots
    )


def _either(lane: Var, low: Expr, high: Expr) -> Expr:
    """One expression that is `low` in lane 0 and `high` in lane 1, with as much in common as can be."""
    if low is high:
        return low
    if isinstance(low, Load) and low.args and high is low.buffer.load(low.args[0] + 1):
        return low.buffer.load(low.args[0] + lane)
    match low, high:
        case Op(), Op() if low.dtype.is_float and low.name == high.name != "select":
            if low.args[0].dtype is high.args[0].dtype:
                return with_args(low, tuple(_either(lane, *sides) for sides in zip(low.args, high.args)))
    return select(equal(lane, 0), low, high)
