"""Keeps a small local array in registers though a thread chooses among its elements at run time.

    x = a[k * 4 + v]        ->      x = a[v] if k < 1 else a[4 + v] if k < 2 else a[8 + v]

A register cannot be addressed, so one such index would move the whole array to memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.accesses import elements
from tilewright.ir import dtypes
from tilewright.ir.arithmetic import ZERO, equal, less, nodes, select
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Address, Element, Expr, Load, Var
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, Let, Stmt, Store
from tilewright.ir.sums import join, split
from tilewright.ir.traverse import expressions, map_elements, transform, walk
from tilewright.nvidia.moves import VectorMove
from tilewright.passes.context import Context
from tilewright.passes.rewriting import repeat, temporary

MOST_CHOICES = 8
WORD_BYTES = 4


class _Choice(NamedTuple):
    """Where `chooser` has this value, the element is at `place`."""

    chooser: Expr
    value: int
    place: Expr


_Choices = list[_Choice]


def choose_registers(kernel: Kernel, context: Context) -> Kernel:
    constant = _compile_time_variables(kernel.body)
    chosen = [e for e in elements(kernel.body, Scope.LOCAL) if e.args and not _is_fixed(e.args[0], constant)]
    if not chosen:
        return kernel
    choices = {element: _choices(element, constant) for element in chosen}
    lost = {element.buffer.root for element in chosen if not choices[element]}
    for stmt in walk(kernel.body):
        places = [node for node in nodes(*expressions(stmt)) if isinstance(node, Address)]
        written = () if isinstance(stmt, Store) else stmt.written_operands()
        lost |= {e.buffer.root for e in (*places, *written) if e in choices and not _moves_words(stmt, e)}
    choices = {element: found for element, found in choices.items() if element.buffer.root not in lost}

    def rule(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Store) and stmt.target in choices:
            return tuple(_store(stmt, choices[stmt.target]))
        if isinstance(stmt, VectorMove) and stmt.source in choices:
            return _move(stmt, choices[stmt.source])
        return None

    def load(element: Element) -> Expr:
        found = choices.get(element)
        return _selected(found, element.buffer.load) if found else element

    body = map_elements(transform(kernel.body, rule), {element.buffer for element in choices}, load)
    return replace(kernel, body=body)


def _compile_time_variables(body: Block) -> set[Var]:
    """Those that unrolling can turn into constants."""
    found: set[Var] = set()
    for stmt in walk(body):
        if isinstance(stmt, For | Let) and _is_fixed(stmt.extent if isinstance(stmt, For) else stmt.value, found):
            found.add(stmt.var)
    return found


def _is_fixed(expr: Expr, constant: set[Var]) -> bool:
    return not expr.buffers and expr.variables <= constant


def _choices(element: Element, constant: set[Var]) -> _Choices:
    (index,), (size,) = element.args, element.buffer.static_shape
    if any(buffer.scope is Scope.LOCAL and buffer.shape for buffer in index.buffers):
        return []
    varying = join({atom: scale for atom, scale in split(index)[0].items() if not _is_fixed(atom, constant)})
    fixed, step = index - varying, varying.divisor
    values = range(-(-varying.low // step) * step, varying.high + 1, step)
    if fixed.low + varying.low < 0 or fixed.high + varying.high >= size or len(values) > MOST_CHOICES:
        if isinstance(element, Address) or size > MOST_CHOICES:
            return []
        varying, fixed, values = index, ZERO, range(size)
    return [_Choice(varying, value, fixed + value) for value in values]


def _selected(choices: _Choices, value_at: Callable[[Expr], Expr]) -> Expr:
    """By halves. Of a chain of tests for equality, NVRTC makes branches."""
    if (middle := len(choices) // 2) == 0:
        return value_at(choices[0].place)
    is_earlier = less(choices[middle].chooser, choices[middle].value)
    return select(is_earlier, _selected(choices[:middle], value_at), _selected(choices[middle:], value_at))


def _store(store: Store, choices: _Choices) -> Iterator[Stmt]:
    value = Var("stored", store.value.dtype)
    yield Let(value, store.value, at=store.at)
    for chooser, case, index in choices:
        place = store.target.buffer.load(index)
        yield Store(place, select(equal(chooser, case), value, place), at=store.at)


def _moves_words(stmt: Stmt, operand: object) -> bool:
    if not isinstance(stmt, VectorMove) or operand is not stmt.source or operand is stmt.target:
        return False
    return stmt.size_bytes >= WORD_BYTES and stmt.source is not None and stmt.source.buffer.dtype.bits <= 32


def _move(move: VectorMove, choices: _Choices) -> Block:
    """Narrow elements are chosen a word at a time."""
    assert move.source is not None
    array, count = move.source.buffer, move.size_bytes // WORD_BYTES
    words = array.view(array.name, [array.size_bytes // WORD_BYTES], dtypes.UINT32)
    held, packed = temporary(f"{array.name}_chosen", count, dtypes.UINT32), 8 * WORD_BYTES // array.dtype.bits

    def pick(word: Expr) -> Block:
        value = _selected(choices, lambda index: words.load(index // packed + word))
        return (Store(Load(held, (word,)), value, at=move.at),)

    return (*repeat("word", count, pick), replace(move, source=held.address(0)))
