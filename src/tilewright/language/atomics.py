"""Atomic operations on global and shared memory."""

from __future__ import annotations

from typing import Any

from tilewright.ir.arithmetic import cast
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Const, Expr, Load, Var
from tilewright.isa.atomics import Atomic, Order
from tilewright.language.builder import Builder, current, error
from tilewright.language.copies import each_element, element_at, paired
from tilewright.language.loops import counted
from tilewright.language.scalars import Operand, Scalar, convert
from tilewright.language.tensors import Element, Tile, place_of, region_of

_ORDERS: dict[str | None, Order] = {
    None: "relaxed",
    "relaxed": "relaxed",
    "consume": "acquire",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
    "seq_cst": "seq_cst",
}


def _emit(builder: Builder, operator: Any, target: Load, value: Expr, order: str | None, returns: bool = False) -> Any:
    if order not in _ORDERS:
        raise error(f"memory_order must be one of {', '.join(filter(None, _ORDERS))}, not {order!r}")
    if target.buffer.scope not in (Scope.GLOBAL, Scope.SHARED):
        scope = target.buffer.scope.value
        raise error(f"atomics work on global and shared memory, but `{target.buffer.name}` is {scope}", "use `+=`")
    if target.dtype.bits < 8:
        raise error(f"there are no atomics on {target.dtype}")
    if target.dtype.is_float and operator in ("and", "or", "xor"):
        raise error(f"an atomic `{operator}` needs integers, not {target.dtype}")
    operator = operator if target.dtype.is_float else operator.removesuffix("_nan")
    result = Var(builder.take_name("previous"), target.dtype) if returns else None
    builder.emit(Atomic(result, operator, target, cast(value, target.dtype), _ORDERS[order], at=builder.at))
    return result and Scalar(result)


def _update(operator: str, dst: Any, value: Any, order: str | None, returns: bool) -> Any:
    what = f"T.atomic_{operator.removesuffix('_nan')}"
    builder = current(what)
    if not isinstance(dst, Tile) and not isinstance(value, Tile):
        target = place_of(dst, f"the destination of {what}")
        return _emit(builder, operator, target, convert(value, target.dtype), order, returns)
    if returns:
        raise error(f"{what} can return the previous value of one element only", "call it in a T.Parallel loop")
    if isinstance(value, Tile):
        source, region = paired(value, dst, what)
        with each_element(builder, region, source) as offsets:
            _emit(builder, operator, element_at(region, offsets), element_at(source, offsets), order)
    else:
        region = region_of(dst, f"the destination of {what}")
        amount = builder.settle(convert(value, region.buffer.dtype))
        with each_element(builder, region) as offsets:
            _emit(builder, operator, element_at(region, offsets), amount, order)
    return None


def atomic_add(
    dst: Tile | Element,
    value: Tile | Operand,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    *,
    annotations: Any = None,
) -> Any:
    """Adds atomically. With two scalars each thread adds once, and gets the old value if `return_prev`.

    With a buffer or a slice it is a tile operation, whose regions follow the rules of `T.copy`.
    """
    return _update("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Tile | Element,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    nan_propagate: bool = False,
    *,
    annotations: Any = None,
) -> Any:
    """As `atomic_add`, keeping the larger. A NaN loses, or with `nan_propagate` wins."""
    return _update("max" + "_nan" * nan_propagate, dst, value, memory_order, return_prev)


def atomic_min(
    dst: Tile | Element,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    nan_propagate: bool = False,
    *,
    annotations: Any = None,
) -> Any:
    """As `atomic_add`, keeping the smaller. A NaN loses, or with `nan_propagate` wins."""
    return _update("min" + "_nan" * nan_propagate, dst, value, memory_order, return_prev)


def atomic_mul(dst: Tile | Element, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, multiplying."""
    return _update("mul", dst, value, memory_order, return_prev)


def atomic_or(dst: Tile | Element, value: Any, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, with `|`."""
    return _update("or", dst, value, memory_order, return_prev)


def _add_several(count: int, dst: Any, value: Any, return_prev: bool) -> None:
    what = f"T.atomic_addx{count}"
    builder = current(what)
    if return_prev:
        raise error(f"{what} cannot return the previous values", "use T.atomic_add on each element")
    target, source = place_of(dst, f"the destination of {what}"), place_of(value, f"the source of {what}")
    with counted(builder, "lane", Const(count), "vectorized") as lane:
        places = (Load(place.buffer, (*place.args[:-1], place.args[-1] + lane)) for place in (target, source))
        _emit(builder, "add", next(places), next(places), None)


def atomic_addx2(dst: Element, value: Element, return_prev: bool = False) -> None:
    """Adds the two elements that start at `value` to those that start at `dst`, each atomically."""
    _add_several(2, dst, value, return_prev)


def atomic_addx4(dst: Element, value: Element, return_prev: bool = False) -> None:
    """Adds the four elements that start at `value` to those that start at `dst`, each atomically."""
    _add_several(4, dst, value, return_prev)


def atomic_load(src: Element, memory_order: str = "seq_cst") -> Scalar:
    """Reads an element that other threads may be writing."""
    place = place_of(src, "the operand of T.atomic_load")
    return _emit(current(), "load", place, Const(0, place.dtype), memory_order, returns=True)


def atomic_store(dst: Element, src: Operand, memory_order: str = "seq_cst") -> None:
    """Writes an element that other threads may be reading."""
    place = place_of(dst, "the destination of T.atomic_store")
    _emit(current(), "exchange", place, convert(src, place.dtype), memory_order)
