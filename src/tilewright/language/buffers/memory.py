"""Allocations, and views of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.ir.arithmetic import ONE, ZERO, product
from tilewright.ir.buffers import Buffer, Scope, is_static, unflatten
from tilewright.ir.dtypes import UINT64
from tilewright.ir.expr import Const
from tilewright.language import dtypes
from tilewright.language.buffers.declarations import Shape, StridedTensor, Tensor, overlay, tensor_of, to_shape
from tilewright.language.buffers.tensors import Array, Variable, describe, store
from tilewright.language.builder import current, error, inside_kernel
from tilewright.language.keywords import annotated, check_hints
from tilewright.language.values.scalars import (
    Integer,
    Operand,
    Scalar,
    from_extent,
    from_index,
    is_scalar,
    show,
    to_index,
    to_int,
)
from tilewright.language.values.vectors import VectorVariable, array_of, lane_extent, store_lanes

_SCOPES = {
    "global": Scope.GLOBAL,
    "shared": Scope.SHARED,
    "shared.dyn": Scope.SHARED,
    "local.fragment": Scope.FRAGMENT,
    "local": Scope.LOCAL,
    "local.var": Scope.LOCAL,
}


def _allocate(shape: Shape, dtype: Any, scope: str, reduction: str | None = None) -> Array:
    if scope not in _SCOPES or _SCOPES[scope] is Scope.GLOBAL:
        raise error(f"the scope must be one of {', '.join(list(_SCOPES)[1:])}, not {scope!r}")
    builder, kind = current("an allocation"), _SCOPES[scope]
    if kind is not Scope.LOCAL:
        builder.in_kernel(f"{kind.value} storage")
    name, extents = builder.take_name(kind.value), to_shape(shape) or (ONE,)
    on_host = kind is Scope.SHARED and all(builder.is_known_on_host(extent) for extent in extents)
    if not is_static(extents) and not on_host:
        raise error(
            f"the shape of `{name}` must be known at compile time{' or at the launch' * (kind is Scope.SHARED)}, "
            f"but it is ({', '.join(map(show, extents))})",
            "use a tile of fixed size, and loop over the run-time size",
        )
    element = dtypes.dtype(dtype)
    buffer = Buffer(name, extents + lane_extent(element), element._ir, kind, reduction=reduction, at=builder.at)
    return array_of(buffer, element)


def alloc_shared(shape: Shape, dtype: Any, scope: str = "shared.dyn") -> Array:
    """A tile in the block's shared memory. Its contents start undefined. Its shape may use dynamic sizes."""
    return _allocate(shape, dtype, scope)


def alloc_fragment(shape: Shape, dtype: Any, scope: str = "local.fragment") -> Array:
    """A tile whose elements are spread over the registers of the block's threads. Its contents start undefined."""
    return _allocate(shape, dtype, scope)


def alloc_local(shape: Shape, dtype: Any, scope: str = "local") -> Array:
    """An array of which each thread has its own. Its contents start undefined."""
    return _allocate(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, init: Operand | None = None, scope: str = "local.var") -> Any:
    """A scalar that each thread can assign to, used by name without an index.

    With `init` it is set each time this statement runs; without, it is zero when the kernel starts, or in a
    parallel loop each time.
    """
    builder = current("T.alloc_var")
    scopes = [arg for arg in args if isinstance(arg, str) and arg in _SCOPES]
    for named in (*scopes, scope):
        if _SCOPES.get(named) is not Scope.LOCAL:
            raise error(f"each thread has its own variable, so its scope cannot be {named!r}", "use T.alloc_buffer")
    given = [arg for arg in (*args, init) if arg is not None and not (isinstance(arg, str) and arg in scopes)]
    if len(given) > 1:
        raise error("T.alloc_var takes one initial value")
    if not given and builder.block.in_parallel:  # or it would start from whichever iteration the thread ran last
        given = [0]
    name, element = builder.take_name("variable"), dtypes.dtype(dtype)
    if element.lanes > 1:
        vector = VectorVariable([builder.variable(f"{name}_{lane}", element._ir) for lane in range(element.lanes)])
        if given:
            store_lanes(vector, given[0])
        return vector
    place = builder.variable(name, element._ir)
    if given:
        store(place, given[0])
    return Variable(place)


def alloc_global(shape: Shape, dtype: Any, scope: str = "global") -> Array:
    """Uninitialised global memory that lives for one call, shared by the program's kernels."""
    builder = current("T.alloc_global")
    if scope != "global":
        raise error(f"T.alloc_global cannot have the scope {scope!r}", "use T.alloc_buffer")
    if builder.block.kind != "host":
        raise error("T.alloc_global must come outside kernels and run-time control flow")
    builder.scratch.append(tensor_of(builder.take_name("scratch"), Tensor(shape, dtype)))
    return Array(builder.scratch[-1])


def alloc_buffer(shape: Shape, dtype: Any = "float32", scope: str = "global", *, annotations: Any = None) -> Array:
    """An allocation in the named scope: "global", "shared", "local.fragment" or "local"."""
    annotated(annotations)
    return alloc_global(shape, dtype) if scope == "global" else _allocate(shape, dtype, scope)


def alloc_reducer(shape: Shape, dtype: Any, op: str = "sum", replication: str | None = None) -> Array:
    """A fragment in which each thread keeps a partial "sum", "max" or "min", until `T.finalize_reducer`."""
    check_hints(replication=replication)
    operators = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}
    if op not in operators:
        raise error(f"op must be one of {', '.join(operators)}, not {op!r}")
    if op.startswith("bit") and dtypes.dtype(dtype)._ir.is_float:
        raise error(f"a {op!r} reducer needs integers, not {dtype}")
    return _allocate(shape, dtype, "local.fragment", operators[op])


def to_arrive_counts(arrive_count: int | Sequence[int]) -> tuple[int, ...]:
    given: Any = [arrive_count] if is_scalar(arrive_count) else arrive_count
    counts = tuple(to_int(count, "a barrier's count") for count in given)
    if not counts or not all(0 < count < 2**20 for count in counts):
        raise error(f"a barrier's count must be from 1 to {2**20 - 1}, not {arrive_count}")
    return counts


def alloc_barrier(arrive_count: int | Sequence[int]) -> Array:
    """An mbarrier whose phases end after `arrive_count` arrivals, or an array of them from a list of counts."""
    builder = inside_kernel("T.alloc_barrier")
    counts = to_arrive_counts(arrive_count)
    name = builder.take_name("barrier")
    return Array(Buffer(name, (Const(len(counts)),), UINT64, Scope.SHARED, arrive_counts=counts, at=builder.at))


def view(src: Array, shape: Shape | None = None, dtype: Any = None, strides: Shape | None = None) -> Array:
    """The same bits, row-major, with another shape or dtype. Without a shape, the last extent adapts to the dtype.

    A view of a tensor may have `strides` of its own, counted in its own elements.
    """
    if not isinstance(src, Array):
        raise error(f"only a whole buffer can be viewed, not `{src}`")
    buffer, builder = src._buffer, current("T.view")
    kind = dtypes.dtype(src.dtype if dtype is None else dtype)
    if strides is not None:
        return overlay(buffer, StridedTensor(src.shape if shape is None else shape, strides, kind))
    element, lanes = kind._ir, lane_extent(kind)
    if buffer.strides != replace(buffer, declared_strides=None).strides:
        raise error(f"`{buffer.name}` has strides of its own, so it has no row-major view")
    bits = product(buffer.shape) * buffer.dtype.bits
    if shape is None:
        last = max(len(src.shape) - 1, 0)
        row_bits = product(buffer.shape[last:]) * buffer.dtype.bits
        extents = [*buffer.shape[:last], row_bits // (element.bits * kind.lanes), *lanes]
    else:
        given: Any = [shape] if is_scalar(shape) else shape
        extents = [*(to_index(extent, "an extent") for extent in given), *lanes]
    if extents.count(free := Const(-1)) == 1:
        extents[extents.index(free)] = bits // (product(extents) * -element.bits)
    surplus = product(extents) * element.bits - bits
    if surplus is not ZERO and (isinstance(surplus, Const) or buffer.scope is not Scope.GLOBAL):
        wanted = f"{' x '.join(map(show, extents))} {element}"
        raise error(f"{describe(buffer.whole)} cannot be viewed as {wanted}: the number of bits differs")
    if any(extent.high < 0 or extent.buffers for extent in extents):
        raise error("a view's extents cannot be negative, or read from a tensor")
    return array_of(buffer.overlay(builder.take_name(f"{buffer.name}_view"), extents, element), kind)


def reshape(src: Array, shape: Shape) -> Array:
    """The same elements, row-major, with another shape."""
    return view(src, shape)


def index_to_coordinates(index: Integer, shape: Shape) -> list[Integer]:
    """The row-major indices of the element at a flat `index`."""
    extents = to_shape(shape)
    first, *rest = unflatten(to_index(index), extents)
    kind = from_index if isinstance(index, Scalar) else from_extent
    return [kind(coordinate) for coordinate in (first % extents[0], *rest)]
