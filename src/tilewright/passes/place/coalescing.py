"""Layouts for loops and fragments that nothing else constrains: neighbouring threads touch neighbouring memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product as cartesian
from math import gcd, prod
from typing import TypeVar

from tilewright.analysis.accesses import axes_by_contiguity, contiguous_accesses, elements, long_loops
from tilewright.analysis.costs import Costs, index_work
from tilewright.ir.arithmetic import ONE, ZERO, all_of, at_most, ceildiv, less, maximum, product, substitute
from tilewright.ir.buffers import Scope, constants, is_static, unflatten
from tilewright.ir.expr import Const, Element, Expr, Var
from tilewright.ir.program import Kernel
from tilewright.ir.rings import Produce
from tilewright.ir.statements import Block, Stmt, Store
from tilewright.ir.sums import split
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import branch, contains, find, substitute_in
from tilewright.layout import Digit, Layout
from tilewright.nvidia.base import WARP, Instruction
from tilewright.passes.context import VECTOR_BYTES, Context
from tilewright.passes.place import odd_rows
from tilewright.passes.rewriting import rewrite

WIDEST_RUN = 32
MOST_UNROLLED = 256
"""Iterations of one thread in a layout of rectangles, which has no rounds."""
HEAVY_INDICES = 12
"""Operations for an element."""
CLEARLY = 1.1
MOST_PADDING = 1.5
"""Beyond this multiple of a fragment's elements, shorter runs may waste less than they cost."""
T = TypeVar("T")


def vector_width(accesses: Sequence[Element]) -> int:
    """Elements in one full vector of the narrowest type, as long as the widest needs no more than two."""
    bits = [access.buffer.dtype.bits for access in accesses]
    return min(8 * VECTOR_BYTES // min(bits), 16 * VECTOR_BYTES // max(bits)) if bits else 1


def aligned_width(loops: Sequence[Parallel], axis: int, context: Context) -> int:
    """The longest run that some tensor can serve in one access. Longer ones would only pull lanes apart."""
    widths = []
    for loop in loops:
        for access in (a for a in contiguous_accesses(loop, axis) if a.buffer.scope is Scope.GLOBAL):
            start, bits = access.buffer.offset(access.args) - loop.vars[axis], access.dtype.bits
            size = gcd(context.if_aligned(start).divisor * bits, 8 * context.alignment_bytes(access.buffer))
            widths.append(WIDEST_RUN if size == 8 * VECTOR_BYTES else max(size // bits, 8 // bits, 1))
    return max(widths, default=WIDEST_RUN)


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for first in (n for n in range(1, count + 1) if count % n == 0):
        yield from ((first, *rest) for rest in _factorings(count // first, parts - 1))


def tiled_layout(
    shape: Sequence[int], group: range, order: Sequence[int], width: int, whole_axes: Collection[int] = ()
) -> Layout:
    """Spreads `shape` over the group, `order[0]` fastest and in runs of up to `width`. `whole_axes` are not spread."""
    spread = [axis for axis in order if axis not in whole_axes and shape[axis] > 1]
    size = prod(shape[axis] for axis in spread)
    while width > 1 and (not spread or spread[0] != order[0] or shape[order[0]] % width or size < width * len(group)):
        width //= 2
    counts = [shape[axis] // (width if axis == order[0] else 1) for axis in spread]

    def cost(shares: tuple[int, ...]) -> tuple[int, ...]:
        rounds = [-(-count // share) for count, share in zip(counts, shares)]
        padded = sum(count % share != 0 for count, share in zip(counts, shares))
        # A row within one warp is as well coalesced as a longer one, and reduces by shuffles alone.
        row = -min(shares[0], WARP), shares[0]
        # With the inner axes spread first, a thread holds less of what the outer ones have in common.
        return prod(rounds), padded, shares[-1] * -(padded > 0), *row, *(-share for share in shares[1:-2])

    # Long lists of axes are cut short: the first few offer enough choice. The last share is that of the replicas.
    shares = min(_factorings(len(group), min(len(spread), 4) + 1), key=lambda s: cost(_padded(s, len(spread))))
    shares = _padded(shares, len(spread))
    threads, registers = [], [Digit(width, order[0], 1)] if order else []
    for axis, count, share in zip(spread, counts, shares):
        unit = width if axis == order[0] else 1
        threads.append(Digit(share, axis, unit))
        registers.append(Digit(-(-count // share), axis, unit * share))
    whole = [Digit(shape[axis], axis, 1) for axis in order if axis in whole_axes]
    registers[width > 1 : width > 1] = whole  # a run stays in adjacent registers
    return Layout(tuple(shape), (*threads, Digit(shares[-1])), tuple(registers), group.start)


def without_replicas(layout: Layout) -> Layout:
    """The replicas become padding, beyond the end of the first axis."""
    shape, threads = layout.shape or (1,), []
    stride = layout.padded_shape[0] if layout.shape else 1
    for digit in layout.threads:
        threads.append(digit if digit.stride else digit._replace(axis=0, stride=stride))
        stride *= 1 if digit.stride else digit.extent
    return Layout(shape, tuple(threads), layout.registers, layout.first_thread)


def _padded(shares: tuple[int, ...], axes: int) -> tuple[int, ...]:
    return (*shares[:-1], *(1,) * (axes + 1 - len(shares)), shares[-1])


def rivals(
    layout: Layout, order: Sequence[int], loops: Mapping[Parallel, Sequence[int]], context: Context
) -> Iterator[Layout]:
    """Layouts that may cost less than a tiled one, for loops that are each given with where its axes go."""
    along = {axis: [e for loop, axes in loops.items() for e in contiguous_accesses(loop, axes[axis])] for axis in order}
    first = layout.registers[0] if layout.registers else Digit(1)
    width = gcd(first.extent if (first.axis, first.stride) == (order[0], 1) else 1, vector_width(along[order[0]]))
    for narrower in _narrower(width, along[order[0]], any(long_loops(loop.body) for loop in loops)):
        yield tiled_layout(layout.shape, layout.group, order, narrower)
    if prod(layout.padded_shape) > MOST_PADDING * prod(layout.shape):
        yield from (tiled_layout(layout.shape, layout.group, order, width // by) for by in (2, 4, 8) if by <= width)

    def longest_run(axis: int, most: int) -> int:
        aligned = min(aligned_width([loop], axes[axis], context) for loop, axes in loops.items())
        return min(
            8 * VECTOR_BYTES // max(e.dtype.bits for e in along[axis]), aligned, 1 << max(most.bit_length() - 1, 0)
        )

    share = prod(layout.shape) // len(layout.group)
    for axis in (axis for axis in order[1:] if along[axis] and along[order[0]] and not len(layout.group) % WARP):
        for run in _and_half(longest_run(order[0], share)):
            for other, lanes in cartesian(
                _and_half(longest_run(axis, share // run)), (2, 4, 8) if run > 1 else (4, 8, 16)
            ):
                yield from _crossed(layout, order, Digit(lanes, order[0], run), Digit(WARP // lanes, axis, other))


def _and_half(run: int) -> list[int]:
    return [run, run // 2] if run > 1 else [run]


def _narrower(width: int, accesses: Sequence[Element], walks: bool) -> list[int]:
    """Two vectors side by side in each lane would each use half of every sector, or of the banks.

    And a loop that `walks`, in a serial loop of its own, makes those accesses an element at a time.
    """
    bits = [access.dtype.bits for access in accesses]
    halves = bits and width * max(bits) > 8 * VECTOR_BYTES and width * min(bits) >= 64
    singles = walks and width > 1 and min(bits, default=0) >= 8
    return [width // 2] * bool(halves) + [1] * singles


def _crossed(like: Layout, order: Sequence[int], *lanes: Digit) -> Iterator[Layout]:
    """A warp's lanes cover a rectangle, and so does each lane: for memory that is contiguous along two axes."""
    sides = {digit.axis: digit.extent * digit.stride for digit in lanes}
    if any(like.shape[axis] % side for axis, side in sides.items()):
        return
    coarse = [size // sides.get(axis, 1) for axis, size in enumerate(like.shape)]
    warps = tiled_layout(coarse, range(len(like.group) // WARP), order, 1)

    def scaled(digits: Iterable[Digit]) -> Iterator[Digit]:
        return (digit._replace(stride=digit.stride * sides.get(digit.axis, 1)) for digit in digits)

    runs = (Digit(digit.stride, digit.axis, 1) for digit in lanes)
    yield Layout(like.shape, (*lanes, *scaled(warps.threads)), (*runs, *scaled(warps.registers)), like.first_thread)


def cheapest(first: T, others: Iterable[T], cost: Callable[[T], float]) -> T:
    """The first stays unless another is clearly better: costs are estimates."""
    priced = [(cost(other) * CLEARLY, other) for other in dict.fromkeys(others) if other != first]
    return min([(cost(first), first), *priced], key=lambda pair: pair[0])[1] if priced else first


def led_by_memory(loop: Parallel, layout: Layout) -> Layout:
    """Where a thread has runs along two axes, the loop takes first the one that it stores along, or else loads."""
    if (turned := layout.turned()) is None:
        return layout
    stored = {store.target for store in find(loop.body, Store)}

    def claim(choice: Layout) -> tuple[bool, bool]:
        accesses = contiguous_accesses(loop, choice.registers[0].axis)
        return not stored.isdisjoint(accesses), bool(accesses)

    return max(layout, turned, key=claim)


def spread_free_loops(kernel: Kernel, context: Context) -> Kernel:
    """Deals out the loops that touch no fragment."""
    costs = Costs(kernel.layouts, settled=True)

    def rule(loop: Stmt, group: range) -> Block | None:
        if isinstance(loop, Produce) and loop.ring.across_roles:
            return (loop,)
        if not isinstance(loop, Parallel):
            return None
        return (spread_cheaply(loop, group, context, costs) if loop.layout is None else loop,)

    return rewrite(kernel, rule)


def spread_cheaply(loop: Parallel, group: range, context: Context, costs: Costs) -> Parallel:
    """By vectors, as `spread` does, or by rectangles if it transposes."""
    plain, order = spread(loop, group, context), axes_by_contiguity(loop)
    along = {axis: contiguous_accesses(loop, axis) if loop.extents[axis] is not ONE else [] for axis in order}
    if not order or contains(loop.body, Instruction):
        return plain
    assert plain.layout is not None
    width = plain.layout.register_count
    widths = _narrower(width, along[order[0]], bool(long_loops(loop.body)))
    # A longer run than a tensor's alignment can serve may still pay, by sharing the work of finding a row.
    if is_heavy := index_work(plain, plain.layout) > HEAVY_INDICES * width:
        widths.append(vector_width(along[order[0]]))
    elif width > 2 and any(_is_strided(access, loop.vars[order[0]]) for access in elements(loop.body, Scope.GLOBAL)):
        widths.append(2)
    others = [spread(loop, group, context, other) for other in widths if other != width]
    if is_static(loop.extents) and any(along[axis] for axis in order[1:]):
        shape, own_axes = constants(loop.extents), {loop: sorted(order)}
        for layout in rivals(tiled_layout(shape, group, order, 1), order, own_axes, context) if min(shape) > 0 else ():
            if layout.replicas == 1 and layout.register_count <= MOST_UNROLLED:
                others.append(replace(loop, layout=led_by_memory(loop, layout)))

    def cost(choice: Parallel) -> float:
        """Of an iteration: a layout may be only one round."""
        assert choice.layout is not None
        work = costs.of(choice, choice.layout) + is_heavy * index_work(choice, choice.layout)
        return work / prod(choice.layout.shape)

    return cheapest(plain, others, cost)


def _is_strided(element: Element, var: Var) -> bool:
    """Whether neighbouring iterations reach it a few bytes apart, so that lanes had better be neighbours too."""
    step = split(element.buffer.offset(element.args))[0].get(var, 0)
    return 1 < step <= VECTOR_BYTES // element.dtype.bytes


def spread(loop: Parallel, group: range, context: Context | None, width: int = 0) -> Parallel:
    """Deals a loop out vector by vector, round the group, whatever its extents. Without `context`, for any arguments.

    It becomes a loop over (vector, element in it), whose layout is one round; further rounds repeat it.
    """
    order = axes_by_contiguity(loop)
    indices = [loop.vars[axis] for axis in reversed(order)]
    extents: list[Expr] = [maximum(loop.extents[axis], 0) for axis in reversed(order)] or [ONE]
    accesses = contiguous_accesses(loop, order[0]) if order else []
    if not width:
        aligned = aligned_width([loop], order[0], context) if order and context else WIDEST_RUN
        width = min(vector_width(accesses), aligned)
    length = extents[-1]
    # Narrower vectors keep more threads busy, but packed elements that share a byte should share a thread.
    least = 2 if any(access.buffer.dtype.bits < 8 for access in accesses) else 1
    if accesses and any(store.is_async for store in find(loop.body, Store)):  # `cp.async` takes no less than a word
        least = max(least, 32 // max(access.dtype.bits for access in accesses))
    while width > least and (product(extents).high < width * len(group) or length.high < width):
        width //= 2
    early: Expr = ZERO
    if order and context and context.options.vectorize:
        width, early = odd_rows.run_for(loop, order[0], vector_width(accesses), len(group), context) or (width, ZERO)
    extents[-1] = ceildiv(length, width) if early is ZERO else ceildiv(length - 1, width) + 1
    vector, lane = Var.below("vector", product(extents)), Var.below("lane", width)
    *outer, last = unflatten(vector, [maximum(extent, 1) for extent in extents])
    position = last * width + lane - substitute(early, dict(zip(indices, outer)))
    body = substitute_in(loop.body, dict(zip(indices, (*outer, position))))
    whole = context.divides(width, length) if context else length.divisor % width == 0
    body = body if whole and early is ZERO else branch(all_of((at_most(0, position), less(position, length))), body)
    layout = Layout((len(group), width), (Digit(len(group), 0, 1),), (Digit(width, 1, 1),), group.start)
    return replace(loop, vars=(vector, lane), extents=(product(extents), Const(width)), body=body, layout=layout)
