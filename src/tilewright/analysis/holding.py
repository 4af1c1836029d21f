"""How a parallel loop's layout and a fragment's relate, given the indices by which the loop reaches the fragment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

import numpy as np

from tilewright._records import Value
from tilewright.analysis.accesses import only_contributes, told_apart
from tilewright.analysis.enumeration import LARGEST_TABLE, tables, within
from tilewright.analysis.thread_groups import encloses
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.buffers import Buffer, constants
from tilewright.ir.expr import Element, Var
from tilewright.ir.sums import split
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import effects
from tilewright.layout import Digit, Layout
from tilewright.layout.fitting import digits_of, fit, guess, tabulate
from tilewright.nvidia.base import WARP


class Access(Value):
    loop: Parallel
    element: Element
    is_store: bool
    accumulates: bool
    """Whether it is a store in a loop that reads the same fragment too."""

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    @cached_property
    def is_partial(self) -> bool:
        """An update of a reducer, which any one holder may make."""
        return self.accumulates and self.buffer.reduction is not None and only_contributes(self.loop, self.buffer)

    @cached_property
    def _extents(self) -> tuple[int, ...]:
        return constants(self.loop.extents)

    @cached_property
    def _plain_axes(self) -> list[int | None] | None:
        """For each axis of the loop, the fragment's axis that it indexes in full, if the indices are only that."""
        axes: list[int | None] = [None] * len(self.loop.vars)
        for axis, (position, size) in enumerate(zip(self.element.args, self.buffer.static_shape)):
            if position in self.loop.vars:
                own = self.loop.vars.index(position)
                if axes[own] is not None or self._extents[own] != size:
                    return None
                axes[own] = axis
            elif position is not ZERO or size != 1:
                return None
        return axes

    @property
    def permutation(self) -> list[int] | None:
        """The same, if the loop reaches each element once."""
        if (plain := self._plain_axes) is None or len(plain) != len(self.element.args):
            return None
        if any(axis is None and extent != 1 for axis, extent in zip(plain, self._extents)):
            return None
        # The index of an axis of one has been folded to zero.
        unit_axes = (axis for axis in range(len(plain)) if axis not in plain)
        return [next(unit_axes) if axis is None else axis for axis in plain]

    def _iterations(self, numbers: np.ndarray) -> Sequence[np.ndarray]:
        return np.unravel_index(numbers, self._extents) if self._extents else ()

    @property
    def walked_axes(self) -> set[int]:
        """The fragment's axes whose index is the same in every iteration, and varies: a serial loop walks them."""
        indices = enumerate(self.element.args)
        return {axis for axis, index in indices if index.variables and index.variables.isdisjoint(self.loop.vars)}

    @property
    def paired_axes(self) -> list[tuple[int, int]]:
        """Each axis of the loop that is by itself an index, with the fragment's axis."""
        indices = enumerate(self.element.args)
        return [(self.loop.vars.index(index), axis) for axis, index in indices if index in self.loop.vars]

    def _indices(self, iterations: Sequence[object], others: int | None) -> list[np.ndarray] | None:
        return tables(self.element.args, dict(zip(self.loop.vars, iterations)), others)

    @cached_property
    def _iteration_of(self) -> np.ndarray | None:
        """For each element, flat, the number of some iteration that reaches it, or -1."""
        numbers, shape = np.arange(prod(self._extents)), self.buffer.static_shape
        indices = self._indices(self._iterations(numbers), 0) if 0 < len(numbers) <= LARGEST_TABLE else None
        if indices is None:
            return None
        found, inside = np.full(prod(shape), -1), np.broadcast_to(within(indices, shape), numbers.shape)
        reached = [np.broadcast_to(index, numbers.shape)[inside] for index in indices]
        found[np.ravel_multi_index(reached, shape)] = numbers[inside]
        return found

    @cached_property
    def repeated_axes(self) -> frozenset[int]:
        """The loop's axes along which two iterations may reach one element."""
        moving = [axis for axis, extent in enumerate(self._extents) if extent > 1]
        unsure = [axis for axis in moving if self.loop.vars[axis] not in self.element.args]
        if all(self.loop.vars[axis] not in self.element.variables for axis in unsure):
            return frozenset(unsure)
        # Indices are tried with other variables at zero, which says nothing of those that change inside the loop.
        shifts = not self.element.variables <= {*self.loop.vars, *effects(self.loop).uses}
        if self._iteration_of is None or (shifts and self.accumulates and not self._is_one_to_one()):
            return frozenset(unsure if self.accumulates else ())
        iterations, shape = self._iterations(np.arange(prod(self._extents))), self.buffer.static_shape
        indices = self._indices(iterations, 0)
        assert indices is not None
        inside = within(indices, shape)
        if self.accumulates and self._may_change_pattern(bool(np.all(inside))):
            apart = told_apart(self.element, self.loop)
            return frozenset(axis for axis in unsure if self.loop.vars[axis] not in apart)
        chosen = self._iteration_of[np.ravel_multi_index([index[inside] for index in indices], shape)]
        witness = self._iterations(chosen)
        return frozenset(axis for axis in unsure if (witness[axis] != iterations[axis][inside]).any())

    def _may_change_pattern(self, all_inside: bool) -> bool:
        """Whether variables from outside the loop can do more than shift the elements that are reached at zero."""
        outside = self.element.variables & effects(self.loop).uses
        terms = (term.variables for index in self.element.args for term in split(index)[0])
        return bool(outside) and (not all_inside or any(term & outside and term - outside for term in terms))

    def _is_one_to_one(self) -> bool:
        """Whether no two iterations meet, whatever values the variables bound inside the loop take."""
        numbers = np.arange(prod(self._extents))
        given = dict.fromkeys(effects(self.loop).uses, 0) | dict(zip(self.loop.vars, self._iterations(numbers)))
        if (indices := tables(self.element.args, given)) is None:
            return False
        inside, shape = within(indices, self.buffer.static_shape), self.buffer.static_shape
        reached = np.ravel_multi_index([index[inside] for index in indices], shape)
        pairs = reached * len(numbers) + np.broadcast_to(numbers, inside.shape)[inside]
        return len(np.unique(pairs)) == len(np.unique(reached))

    def loop_layout(self, layout: Layout) -> Layout | None:
        """The loop layout that puts each iteration with the holders of its element, if iterations share none."""
        if self.repeated_axes:
            return None
        if (axes := self._plain_axes) is not None:
            return layout.with_axes(
                self._extents, [axes.index(a) if a in axes else None for a in range(len(layout.shape))]
            )
        if self._iteration_of is None:
            return None
        if layout.padded_shape != layout.shape:
            return self._padded_loop_layout(layout, self._iteration_of.reshape(layout.shape))
        numbers = self._iteration_of[np.ravel_multi_index(tabulate(layout), layout.shape)]
        numbers = numbers[:, (numbers >= 0).any(axis=0)]
        if numbers.size == 0 or (numbers < 0).any():
            return None
        return fit(self._extents, self._iterations(numbers), layout.first_thread) if self._extents else None

    def _padded_loop_layout(self, layout: Layout, iteration_of: np.ndarray) -> Layout | None:
        """Follows each digit as far as the fragment goes, and takes its padding to go on in the same way."""

        def followed(digits: Sequence[Digit]) -> Iterator[Digit | None]:
            for digit in digits:
                steps = np.moveaxis(iteration_of, digit.axis, -1).reshape(-1, layout.shape[digit.axis])[0]
                steps = steps[:: digit.stride or len(steps)][: digit.extent]
                if not digit.stride:
                    yield digit
                else:
                    known = (steps >= 0).all() and self._extents
                    yield from (known and digits_of(np.stack(self._iterations(steps), -1), digit.extent)) or [None]

        threads, registers = list(followed(layout.threads)), list(followed(layout.registers))
        if None in threads + registers:
            return None
        found = Layout(self._extents, tuple(filter(None, threads)), tuple(filter(None, registers)), layout.first_thread)
        return found if found.is_valid and self.is_held(found, layout) else None

    def extended_layout(self, layout: Layout, width: int) -> Layout | None:
        """A loop layout for a loop with one more axis than the fragment: the fragment's replicas share that axis."""
        axes = self._plain_axes
        if axes is None or len(self.repeated_axes) != 1:
            return None
        (new,), size = self.repeated_axes, self._extents[min(self.repeated_axes)]
        known = layout.with_axes(
            self._extents, [axes.index(a) if a in axes else None for a in range(len(layout.shape))]
        )
        if self.is_store and not self.is_partial:
            return Layout(known.shape, known.threads, (Digit(size, new, 1), *known.registers), known.first_thread)
        while size % (width * layout.replicas) and width > 1:
            width //= 2
        threads, stride = [], width
        for digit in known.threads:
            spreads = not digit.stride and size % (stride * digit.extent) == 0
            threads.append(Digit(digit.extent, new, stride) if spreads else digit)
            stride *= digit.extent if spreads else 1
        registers = (Digit(width, new, 1), Digit(size // stride, new, stride), *known.registers)
        return Layout(known.shape, tuple(threads), registers, known.first_thread)

    def fragment_layout(self, loop_layout: Layout) -> Layout | None:
        """A layout for the fragment under which the loop's threads hold what they reach."""
        shape = self.buffer.static_shape
        if self._plain_axes is not None:
            layout: Layout | None = loop_layout.with_axes(shape, self._plain_axes)
        else:
            indices = self._indices(tabulate(loop_layout), 0)
            layout = guess(shape, indices, loop_layout.first_thread) if indices and loop_layout.shape else None
        return layout if layout is not None and self.is_held(loop_layout, layout) else None

    def is_held(self, loop_layout: Layout, layout: Layout) -> bool:
        """Whether each thread finds what it reaches in a register that the thread index does not choose.

        A store must reach every holder, too.
        """
        if not encloses(layout.group, loop_layout.group):
            return False
        if self.is_store and not self.is_partial and loop_layout.replicas != layout.replicas:
            return False
        if layout.replicas == layout.thread_count:
            return True
        if self._plain_axes is not None and loop_layout.with_axes(layout.shape, self._plain_axes) == layout:
            return True
        iterations = tabulate(loop_layout)
        # Where all threads hold all of an axis, any index will do, even one that is not known here.
        spread = [position if layout.spreads(axis) else ZERO for axis, position in enumerate(self.element.args)]
        indices = tables(spread, {_ANY: np.array(loop_layout.group)[:, None]} | dict(zip(self.loop.vars, iterations)))
        if indices is None:
            return False
        outside = ~(within(iterations, loop_layout.shape) & within(indices, layout.shape))
        pairs = layout.holder_digits(np.array(loop_layout.group)[:, None], indices)
        if not all(((own == needed) | outside).all() for own, needed in pairs):
            return False
        registers = np.broadcast_to(layout.register(indices), indices[0].shape)
        return bool(((registers == registers[..., :1, :]) | outside).all())

    def is_in_warp(self, loop_layout: Layout, layout: Layout) -> bool:
        """Whether a lane of its own warp holds what each thread reads, in a register that is the same for all."""
        threads = np.array(loop_layout.group)[:, None]
        indices = tables(self.element.args, {_ANY: threads} | dict(zip(self.loop.vars, tabulate(loop_layout))))
        if not indices:
            return False
        near = layout.nearest_holder(threads, indices) // WARP == threads // WARP
        registers = np.broadcast_to(layout.register(indices), indices[0].shape)
        return bool((near | ~within(indices, layout.shape)).all() and (registers == registers[..., :1, :]).all())


_ANY = Var("thread")
"""Gives a table its axis of threads even when no index depends on them."""
