"""Layouts that programs write themselves, and what annotating a buffer with one does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright import layout as digits
from tilewright.diagnostics import ProgramError
from tilewright.ir import tiles
from tilewright.ir.arithmetic import apply, cast, equal, less, product, rewriter, select, substituter
from tilewright.ir.buffers import Buffer, Region, Scope, constants, is_static
from tilewright.ir.expr import Const, Element, Expr, Load, Op, Sum, Var
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.traverse import buffers_in, effects, find, map_elements, map_operands, transform
from tilewright.language.buffers.addressed_tiles import check_addresses, swizzled_tiles
from tilewright.language.buffers.declarations import Shape, to_shape
from tilewright.language.buffers.placements import check_one_to_one, digits_of, tabulated
from tilewright.language.buffers.tensors import Array, describe
from tilewright.language.builder import Builder, OpenKernel, building, current, error
from tilewright.language.tiles.transfers import largest_shape, works_alone
from tilewright.language.values.scalars import Integer, convert, from_extent, from_index, to_index, to_int
from tilewright.layout.hints import SharedHint
from tilewright.layout.shared import SharedLayout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import Instruction
from tilewright.nvidia.escapes import Assert
from tilewright.nvidia.sync import LaunchControl

SAMPLE_SIZE = 7680
"""What a dynamic size is taken to be when a layout is tried. Maps that need round sizes find it round."""


def _symbolically(function: Callable[..., Any], variables: Sequence[Var]) -> tuple[Expr, ...]:
    """The function's results for any indices."""
    with building(None):  # no statement may be emitted, and these variables belong to no block
        results = _flattened(function(*map(from_index, variables)))
        found = tuple(to_index(result, "a layout's coordinate") for result in results)
    if any(result.buffers for result in found):
        raise error("a layout cannot depend on a buffer's contents")
    return found


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, tuple | list) else [value]


def _largest(index: Expr, extents: Mapping[Var, Expr]) -> Expr:
    """An upper bound on a coordinate, in terms of the dynamic sizes."""
    if isinstance(index, Var):
        return extents[index] - 1 if index in extents else index
    if isinstance(index, Sum):
        terms = zip(index.args, index.coefficients)
        return sum(((_largest(a, extents) if n > 0 else Const(a.low)) * n for a, n in terms), Const(index.constant))
    if isinstance(index, Op) and index.name == "floordiv" and isinstance(index.args[1], Const):
        return _largest(index.args[0], extents) // index.args[1]
    if isinstance(index, Op) and index.name == "mul" and min(arg.low for arg in index.args) >= 0:
        return product(_largest(arg, extents) for arg in index.args)
    return Const(index.high)


class Layout:
    """Says where a buffer's elements are stored: `forward_fn(*index)` gives coordinates, laid out row-major."""

    def __init__(self, shape: Shape, forward_fn: Callable[..., Any]) -> None:
        self._extents = to_shape(shape)
        self._indices = tuple(Var.below(f"i{axis}", extent) for axis, extent in enumerate(self._extents))
        self._coordinates = _symbolically(forward_fn, self._indices)

    def _at(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        # The coordinates were simplified for indices in range, so callers guard the others.
        return tuple(map(substituter(dict(zip(self._indices, indices, strict=True))), self._coordinates))

    def _output_extents(self) -> tuple[Expr, ...]:
        extents = dict(zip(self._indices, self._extents))
        return tuple(_largest(coordinate, extents) + 1 for coordinate in self._coordinates)

    def _check(self) -> None:
        known = frozenset[Var]().union(*(expr.variables for expr in (*self._extents, *self._coordinates)))
        sizes = dict.fromkeys(known - set(self._indices), SAMPLE_SIZE)
        extents = {index: tabulated(extent, sizes) or 0 for index, extent in zip(self._indices, self._extents)}
        check_one_to_one(self._coordinates, extents, sizes)

    def get_input_shape(self) -> list[Integer]:
        """The shape of the buffers that it describes."""
        return list(map(from_extent, self._extents))

    def get_output_shape(self) -> list[Integer]:
        """The extents of the coordinates."""
        return list(map(from_extent, self._output_extents()))

    def map_forward_index(self, indices: Sequence[Integer]) -> list[Integer]:
        """The coordinates of an element."""
        return list(map(from_extent, self._at([to_index(index) for index in indices])))

    def __call__(self, *indices: Integer) -> list[Integer]:
        return self.map_forward_index(indices)


class Fragment:
    """Says which thread holds each element of a fragment, or runs each iteration of a parallel loop.

    `forward_fn(*index)` returns (thread, register); or `forward_thread_fn` and `forward_index_fn` give them apart.
    With `replicate` above 1, the function that gives the thread also receives the number of the copy.
    """

    def __init__(
        self,
        shape: Shape,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self._shape = tuple(to_int(from_extent(extent), "a fragment's extent") for extent in to_shape(shape))
        self._copies = to_int(replicate, "replicate")
        self._indices = tuple(Var.below(f"i{axis}", n) for axis, n in enumerate((*self._shape, self._copies)))
        if (placing := forward_fn or forward_thread_fn) is None:
            raise error("T.Fragment needs forward_fn or forward_thread_fn")
        if forward_fn and (forward_thread_fn or forward_index_fn):
            raise error("T.Fragment takes forward_fn, or forward_thread_fn and forward_index_fn, but not both")
        if self._copies < 1:
            raise error(f"replicate must be at least 1, not {self._copies}")
        takes_copy = self._copies > 1 or _required_arguments(placing) == len(self._indices)
        self._thread, *register = _symbolically(placing, self._indices if takes_copy else self._indices[:-1])
        self._register = tuple(register)
        if forward_index_fn:
            self._register = _symbolically(forward_index_fn, self._indices[:-1])

    def get_input_shape(self) -> list[int]:
        """The shape of the fragments or loops that it describes."""
        return list(self._shape)

    def get_thread_size(self) -> int:
        """One more than the highest thread that it uses."""
        return self._thread.high + 1

    def _digits(self, builder: Builder) -> digits.Layout | None:
        """The same layout as digits. Without that form it is dropped, which the kernel must not be able to tell."""
        kernel = builder.in_kernel("a T.Fragment")
        found = digits_of(self._thread, self._register, self._indices, (*self._shape, self._copies), kernel.threads)
        if found is None and all(self._shape):
            kernel.dropped_layouts.append(builder.at)
        return found


def _required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in parameters)


def loop_digits(fragment: Any, extents: Sequence[Expr], builder: Builder) -> digits.Layout | None:
    if not isinstance(fragment, Fragment):
        raise error(f"loop_layout must be a T.Fragment, not {type(fragment).__name__}")
    if not is_static(extents) or constants(extents) != fragment._shape:
        raise error(f"the layout has shape {list(fragment._shape)}, but the loop has extents {list(extents)}")
    return fragment._digits(builder)


def copy_digits(
    fragment: Any, source: Region, target: Region, builder: Builder, alone: bool = False
) -> digits.Layout | None:
    """A copy's layout, without its dimensions of extent 1. The copy may be of a part of it."""
    if alone or works_alone(builder, source, target):
        raise error("each thread makes this copy by itself, so it cannot have a loop_layout", "leave it out")
    if not isinstance(fragment, Fragment):
        raise error(f"loop_layout must be a T.Fragment, not {type(fragment).__name__}")
    axes = [axis for axis, side in enumerate(fragment._shape) if side != 1]
    shape = [fragment._shape[axis] for axis in axes]
    if len(shape) != len(target.shape) or any(most > side for most, side in zip(largest_shape(source, target), shape)):
        raise error(f"the layout has shape {list(fragment._shape)}, but the copy is of {describe(target)}")
    layout = fragment._digits(builder)
    kept = [axes.index(axis) if axis in axes else None for axis in range(len(fragment._shape))]
    return layout.with_axes(shape, kept) if layout and shape else None


class PartialFragment(Fragment):
    """Suggests which threads keep the parts of a reducer's elements. The compiler chooses, as no result can tell."""

    def __init__(self, *args: Any, combine: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def annotate_layout(layout_map: Mapping[Array, Any]) -> None:
    """Gives buffers layouts, for the whole of the enclosing kernel.

    On a fragment it fixes which thread holds what. On a global tensor it changes where the elements are stored.
    On shared memory it is a hint, unless the tile has a descriptor.
    """
    builder = current("T.annotate_layout")
    kernel = builder.in_kernel("T.annotate_layout")
    for array, layout in layout_map.items():
        if not isinstance(array, Array):
            raise error(f"only a whole buffer can have a layout, not `{array}`")
        if (buffer := array._buffer).scope is Scope.LOCAL:  # each thread has all of it, whatever the layout says
            continue
        if isinstance(layout, PartialFragment):
            if buffer.reduction is None:
                raise error(f"a T.PartialFragment is for a reducer, and `{buffer.name}` is not one", "use T.Fragment")
            continue
        if callable(layout) and not isinstance(layout, Layout):
            layout = Layout(array.shape, layout)
        fitting = {Scope.FRAGMENT: Fragment, Scope.GLOBAL: Layout}.get(buffer.scope, (Layout, SharedHint))
        if not isinstance(layout, fitting):
            wanted = "T.Fragment" if buffer.scope is Scope.FRAGMENT else "T.Layout"
            raise error(f"{buffer.scope.value} `{buffer.name}` takes a {wanted}, not {type(layout).__name__}")
        if isinstance(layout, Fragment):
            if layout._shape != buffer.static_shape:
                raise error(f"the layout has shape {list(layout._shape)}, unlike {describe(buffer.whole)}")
            layout = layout._digits(builder)
        elif isinstance(layout, Layout):
            layout._check()
            if buffer.scope is Scope.GLOBAL:
                _check_storage(builder, buffer, layout)
        if layout is not None:
            kernel.layouts[buffer] = layout, builder.at


def _check_storage(builder: Builder, tensor: Buffer, layout: Layout) -> None:
    if layout._extents != tensor.shape or tensor.declared_strides is not None:
        raise error(f"a layout on {describe(tensor.whole)} needs that same shape, and a tensor without strides")
    if any(coordinate.low < 0 for coordinate in layout._coordinates):
        raise error("a layout's coordinates cannot be negative")
    needed, size = product(layout._output_extents()), product(tensor.shape)
    if is_static([needed, size]) and needed.low > size.low:
        raise error(f"the layout needs room for {needed} elements, but {describe(tensor.whole)} has {size}")
    if is_static([needed, size]) and needed.low < size.low:
        raise error(f"the layout has {needed} places for the {size} elements of {describe(tensor.whole)}")
    offset = tensor.view(tensor.name, layout._output_extents()).offset(layout._coordinates)
    last = _largest(offset, dict(zip(layout._indices, layout._extents)))
    if not is_static([needed, size]) and needed is not size:
        fits = apply("or", less(last, size), equal(size, 0))
        builder.emit(Assert(fits, f"the layout needs more room than {tensor.name} has", at=builder.at))


def annotate_safe_value(safe_value_map: Mapping[Array, Any]) -> None:
    """Sets what reads beyond a global tensor's edge give in the enclosing kernel, in place of zero."""
    builder = current("T.annotate_safe_value")
    for array, value in safe_value_map.items():
        if not isinstance(array, Array) or not isinstance(filler := convert(value, array._buffer.dtype), Const):
            raise error("T.annotate_safe_value maps whole buffers to constants")
        if (tensor := array._buffer).scope is not Scope.GLOBAL:
            raise error(
                f"`{tensor.name}` is {tensor.scope.value}, so it has no safe edge", "annotate the tensor instead"
            )
        if builder.in_kernel("T.annotate_safe_value").safe_values.setdefault(tensor, filler) is not filler:
            raise error(f"`{tensor.name}` has another safe value in this kernel", "use T.if_then_else for one of them")


def apply_annotations(kernel: OpenKernel, body: Block) -> tuple[Block, dict[Buffer, Any]]:
    """The kernel's body with its global tensors' annotations carried out, and its fragments' layouts."""
    if kernel.dropped_layouts and _tells_threads_apart(kernel, body):
        raise ProgramError(
            "this layout does more than split and reorder indices, and the kernel depends on which thread does what",
            kernel.dropped_layouts[0],
            "make the thread's number of `//` and `%` of each index by itself, with no gaps between the numbers",
        )
    for buffer in buffers_in(body):
        if (value := kernel.safe_values.get(buffer, kernel.safe_values.get(buffer.root))) is not None:
            body = _with_safe_value(as_loops(body, buffer), buffer, cast(value, buffer.dtype))
    swizzled = {b: x for b, x in kernel.layouts.items() if b.scope is Scope.SHARED and not _is_row_major(b, x[0])}
    described = swizzled_tiles(body, swizzled, kernel.settled)
    for buffer, (layout, at) in kernel.layouts.items():
        if buffer.root in kernel.settled and stored_as(buffer, layout) != kernel.settled[buffer.root]:
            message = f"this layout is not the one that the descriptors of `{buffer.root.name}` were made for"
            raise ProgramError(message, at, "give the tile one layout, before its first descriptor")
    for buffer, (layout, at) in kernel.layouts.items():
        if buffer.scope is Scope.GLOBAL:
            body = _stored_by(as_loops(body, buffer), buffer, layout)
        elif buffer in swizzled:
            places = None if isinstance(layout, SharedHint) else partial(_places, buffer, layout)
            check_addresses(body, buffer, places, described.get(buffer), at)
    return body, described | {b: layout for b, (layout, _) in kernel.layouts.items() if b.scope is Scope.FRAGMENT}


def _tells_threads_apart(kernel: OpenKernel, body: Block) -> bool:
    shares = any(buffer.scope is Scope.LOCAL for buffer in effects(*find(body, tiles.Parallel)).writes)
    steers = any(not isinstance(stmt, Atomic | Assert | LaunchControl) for stmt in find(body, Instruction))
    return shares or steers or kernel.thread in effects(*body).uses


def _is_row_major(buffer: Buffer, layout: Layout | SharedHint) -> bool:
    if isinstance(layout, SharedHint):
        return not layout.widest_bytes
    stored = buffer.view("stored", layout._output_extents())
    return layout._extents == buffer.shape and stored.offset(layout._coordinates) is buffer.offset(layout._indices)


def stored_as(buffer: Buffer, layout: Layout | SharedHint) -> SharedLayout | None:
    """The storage that an annotation stands for, where descriptors make it binding. `None` is row-major."""
    if _is_row_major(buffer, layout):
        return None
    (rows, columns), size = (1, *buffer.static_shape)[-2:], buffer.dtype.bytes
    widths = [width for width in (128, 64, 32, 16) if columns * size % width == 0 and rows % 8 == 0]
    if isinstance(layout, SharedHint):
        found = [SharedLayout(rows, columns * size, width) for width in widths if 16 < width <= layout.widest_bytes]
    else:
        import numpy as np

        places = np.array(_places(buffer, layout))
        tried = (SharedLayout(height, columns * size, width) for height in (rows, 8) for width in widths)
        found = [one for one in tried if np.array_equal(one.offset(np.arange(len(places)), size), places)]
    if not found or not buffer.is_whole_view:
        raise error(
            f"no matrix descriptor can follow the layout of {describe(buffer.whole)}",
            "give a whole tile of 8 n rows a named swizzle, or store it in blocks of 8 rows by 16 bytes",
        )
    return found[0]


def _places(buffer: Buffer, layout: Layout) -> list[int]:
    """Where the layout stores each element, in row-major order."""
    import numpy as np

    offset = buffer.view("stored", layout._output_extents()).offset(layout._coordinates)
    return np.ravel(tabulated(offset, dict(zip(layout._indices, np.indices(constants(layout._extents)))))).tolist()


def as_loops(body: Block, tensor: Buffer) -> Block:
    """Copies to and from the tensor become parallel loops, whose accesses can be rewritten."""

    def rule(stmt: Stmt) -> Stmt | None:
        if not isinstance(stmt, tiles.Copy) or tensor not in (stmt.source.buffer, stmt.target.buffer):
            return None
        if stmt.barrier is not None or stmt.multicast:
            what = "T.copy_cluster" if stmt.barrier is None else "T.tma_copy"
            message = f"{what} cannot load `{tensor.name}`, whose elements are placed one by one"
            raise ProgramError(message, stmt.at, "use T.copy")
        return stmt.as_loop()

    return transform(body, rule)


def _stored_by(body: Block, tensor: Buffer, layout: Layout) -> Block:
    extents = layout._output_extents()
    exact = product(extents) is product(tensor.shape)
    stored = tensor.view(tensor.name, extents if exact else [product(tensor.shape)])

    def moved(element: Element) -> Expr:
        first, *rest = layout._at(element.args)
        if not exact:  # the tensor's own size must bound the access
            first, rest = tensor.view(tensor.name, extents).offset([first, *rest]), []
        return type(element)(stored, (select(tensor.contains(element.args), first, -1), *rest))

    return map_elements(body, [tensor], moved)


def _with_safe_value(body: Block, tensor: Buffer, value: Expr) -> Block:
    def guarded(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer is tensor:
            return select(tensor.contains(expr.args), expr, value)
        return expr

    change = rewriter(guarded, lambda expr: tensor in expr.buffers)

    def rule(stmt: Stmt) -> Stmt:
        changed, target = map_operands(stmt, change), getattr(stmt, "target", None)
        if isinstance(target, Load):  # it names a place, and is not read
            return replace(changed, target=Load(target.buffer, tuple(map(change, target.args))))  # type: ignore[call-arg]
        return changed

    return transform(body, rule)
