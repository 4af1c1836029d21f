"""Checks a call's arguments against a signature, and finds the dynamic sizes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.cuda import driver
from tilewright.diagnostics import ArgumentError, Position
from tilewright.ir.dtypes import DTYPES
from tilewright.runtime import arrays, formulas, plan
from tilewright.runtime.arrays import ANY_DEVICE, HOST, Array
from tilewright.runtime.plan import Formula, Guards, Scalar, Signature, Tensor

# Sub-byte elements arrive two to a byte, along the last dimension.
_PACKED = {
    "int4": ("int8", "uint8"),
    "uint4": ("uint8", "int8"),
    "float4_e2m1fn": ("uint8", "int8", "float4_e2m1fn_x2"),
}


def storage_dtypes(dtype: str) -> tuple[str, ...]:
    """The array types that can hold this element type. Outputs get the first."""
    return _PACKED.get(dtype, (dtype,))


def is_packed(tensor: Tensor) -> bool:
    return tensor["dtype"] in _PACKED and bool(tensor["shape"])


def storage_layout(tensor: Tensor) -> tuple[list[Formula], list[Formula]]:
    """The shape and strides with which to allocate an output."""
    shape, strides = list(tensor["shape"]), tensor["strides"]
    if is_packed(tensor):
        shape[-1] = formulas.exact("floordiv", formulas.exact("add", shape[-1], 1), 2)
        strides = strides and [*(formulas.exact("floordiv", stride, 2) for stride in strides[:-1]), strides[-1]]
    if strides is None:
        strides = [1] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            inner = strides[axis + 1]
            strides[axis] = shape[axis + 1] if inner == 1 else formulas.exact("mul", inner, shape[axis + 1])
    return shape, strides


def measured(position: int, tensor: Tensor) -> dict[str, Formula]:
    """What each extent and declared stride must be, by a symbol for what it is: `e0_1`, `s0_1`."""
    extents = {f"e{position}_{axis}": extent for axis, extent in enumerate(tensor["shape"])}
    return extents | {f"s{position}_{axis}": stride for axis, stride in enumerate(tensor["strides"] or ())}


def derivations(signature: Signature, entries: dict[str, Formula]) -> dict[str, Formula]:
    """For each size that `measured` entries determine: a formula in their symbols and in the sizes before it."""
    found: dict[str, Formula] = {}
    for symbol, formula in entries.items():
        if isinstance(formula, str) and formula.startswith("n"):
            found.setdefault(formula, symbol)
    unknown = {f"n{number}" for number in range(len(signature["sizes"]))} - set(found)
    for _ in range(len(unknown)):
        for symbol, formula in entries.items():
            if len(wanted := formulas.symbols(formula) & unknown) == 1:
                (size,) = wanted
                if (solution := formulas.solve(formula, size, symbol)) is not None:
                    found[size] = solution
                    unknown.remove(size)
    return found


@dataclass
class Call:
    """Arguments that have passed the checks."""

    arrays: dict[int, Array]
    """By position; without outputs, and without tensors that were `None`."""
    values: dict[str, Any]
    """By symbol: addresses, scalars and sizes."""
    device: int | None
    """None when no argument says."""
    guards: Guards


def refuse(signature: Signature, message: str, fix: str | None = None) -> ArgumentError:
    return ArgumentError(f"{signature['name']}: {message}", Position(*at) if (at := signature["at"]) else None, fix)


def check(signature: Signature, args: Sequence[Any]) -> Call:
    params, positions = signature["params"], plan.inputs(signature)
    if len(args) != len(positions):
        names = ", ".join(params[position]["name"] for position in positions)
        outputs = ", ".join(params[position]["name"] for position in signature["outputs"])
        fix = f"leave out {outputs}: the call allocates and returns that" if len(args) == len(params) else None
        raise refuse(signature, f"takes {len(positions)} arguments ({names}), but got {len(args)}", fix)
    given: dict[int, Array] = {}
    values: dict[str, Any] = {}
    for position, value in zip(positions, args):
        param = params[position]
        if param["kind"] == "scalar":
            values[f"p{position}"] = _scalar(signature, param, value)
        elif not param["touched"] and (value is None or param["shape"] == [0]):  # the second is an unused T.ptr
            values[f"p{position}"] = 0
        else:
            given[position] = _array(signature, param, value)
            values[f"p{position}"] = given[position].address
    device = _device(signature, given)
    _bind_sizes(signature, given, values)
    aligned = tuple(
        position
        for position, tensor in plan.tensors(signature).items()
        if tensor["touched"] and values.get(f"p{position}", 0) % plan.ALIGNMENT_BYTES == 0
    )
    divisors = tuple(plan.divisor_of(size, values[f"n{number}"]) for number, size in enumerate(signature["sizes"]))
    return Call(given, values, device, Guards(aligned, divisors))


def _scalar(signature: Signature, param: Scalar, value: Any) -> Any:
    name, dtype = param["name"], DTYPES[param["dtype"]]
    number = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
    if dtype.kind == "pointer" and not isinstance(number, int):
        array = arrays.describe(value)
        number = array.address if array else 0 if value is None else value
    try:
        if isinstance(number, str | bytes):
            raise TypeError
        if dtype.is_float:
            return dtype.convert(float(number))
        number = operator.index(int(number) if isinstance(number, float) and number.is_integer() else number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        got = repr(value) if isinstance(value, float | str | None) else f"a {type(value).__name__}"
        raise refuse(signature, f"{name} needs a scalar of type {dtype}, but got {got}") from None
    if dtype == "bool":
        return bool(number)
    if not param["low"] <= number <= param["high"]:
        raise refuse(signature, f"{name} needs an {dtype} from {param['low']} to {param['high']}, but got {number}")
    return int(number)


def _array(signature: Signature, param: Tensor, value: Any) -> Array:
    name = param["name"]
    try:
        array = arrays.describe(value)
    except ArgumentError as error:
        raise refuse(signature, f"cannot use {name}: {error.message}") from None
    if array is None:
        got = "None, and the kernel uses it" if value is None else f"a {type(value).__name__}"
        raise refuse(signature, f"{name} needs a tensor, but got {got}")
    if array.dtype not in storage_dtypes(param["dtype"]):
        packing = f" (two to an element of {' or '.join(storage_dtypes(param['dtype']))})" * is_packed(param)
        raise refuse(signature, f"{name} needs dtype {param['dtype']}{packing}, but got {array.dtype}")
    if len(array.shape) != len(param["shape"]):
        needs = f"{len(param['shape'])} dimensions, shape {_show(signature, param['shape'])}"
        raise refuse(signature, f"{name} needs {needs}, but got {len(array.shape)}, shape {array.shape}")
    if param["written"] and not array.writable:
        raise refuse(signature, f"{name} is written by the kernel, but got a read-only array")
    if array.device != HOST and array.address % (element_bytes := DTYPES[param["dtype"]].bytes):
        raise refuse(signature, f"{name} needs an address that {element_bytes} divides, but got {array.address:#x}")
    return array


def _device(signature: Signature, given: dict[int, Array]) -> int | None:
    placed = [(position, array.device) for position, array in given.items() if array.device != ANY_DEVICE]
    for other in placed:
        if other[1] != placed[0][1]:
            first, second = (
                f"{signature['params'][position]['name']} is on {'the cpu' if device == HOST else f'cuda:{device}'}"
                for position, device in (placed[0], other)
            )
            raise refuse(signature, f"all tensors need to be on one device, but {first} and {second}")
    return placed[0][1] if placed else driver.current_device().ordinal if given else None


def logical_layout(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """An array's shape and strides, counted in the parameter's elements."""
    if not is_packed(tensor):
        return tuple(shape), tuple(strides)
    return (*shape[:-1], shape[-1] * 2), (*(stride * 2 for stride in strides[:-1]), strides[-1])


def _bind_sizes(signature: Signature, given: dict[int, Array], values: dict[str, Any]) -> None:
    tensors = plan.tensors(signature)
    entries: dict[str, Formula] = {}
    idle: dict[str, Formula] = {}  # strides that no element depends on, and that frameworks therefore set freely
    seen = dict(values)
    for position, array in given.items():
        shape, strides = logical_layout(tensors[position], array.shape, array.strides)
        for number, (symbol, formula) in enumerate(measured(position, tensors[position]).items()):
            is_idle = number >= len(shape) and (0 in shape or shape[number - len(shape)] == 1)
            (idle if is_idle else entries)[symbol] = formula
            seen[symbol] = max((shape + strides)[number], 0) if is_idle else (shape + strides)[number]
    sources = derivations(signature, entries | idle)
    for symbol, formula in sources.items():
        values[symbol] = seen[symbol] = formulas.evaluate(formula, seen)
    for number, size in enumerate(signature["sizes"]):
        if f"n{number}" not in sources and size["used"]:
            fix = f"pass a tensor that has {size['name']} as an extent or stride, or make it a scalar parameter"
            raise refuse(signature, f"no argument gives the dynamic size {size['name']}", fix)
        value = values.setdefault(f"n{number}", 0)
        if f"n{number}" in sources and (not size["low"] <= value <= size["high"] or value % size["divisor"]):
            needs = f"from {size['low']} to {size['high']}" + f" in steps of {size['divisor']}" * (size["divisor"] > 1)
            source = _source(signature, sources[f"n{number}"])
            raise refuse(signature, f"{size['name']} needs to be {needs}, but {source} makes it {value}")
    for position, array in given.items():
        _check_layout(signature, tensors[position], array, values, sources)
    for position in signature["outputs"]:
        shape = tuple(formulas.evaluate(extent, values) for extent in tensors[position]["shape"])
        if min(shape, default=0) < 0:
            raise refuse(signature, f"these arguments give the output {tensors[position]['name']} the shape {shape}")


def _check_layout(
    signature: Signature, tensor: Tensor, array: Array, values: dict[str, Any], sources: dict[str, Formula]
) -> None:
    name, (shape, strides) = tensor["name"], logical_layout(tensor, array.shape, array.strides)

    def compare(what: str, declared: list[Formula], got: tuple[int, ...], axes: Sequence[int]) -> None:
        for axis in axes:
            if not formulas.symbols(declared[axis]) <= {*sources, *(s for s in values if s.startswith("p"))}:
                continue
            if formulas.evaluate(declared[axis], values) != got[axis]:
                known = [
                    f"{_show_one(signature, symbol)} = {values[symbol]} from {_source(signature, sources.get(symbol))}"
                    for symbol in sorted(formulas.symbols(declared[axis]))
                ]
                needs = _show(signature, declared) + f" with {', '.join(known)}" * bool(known)
                unpacked = " (counting two elements to a byte)" * is_packed(tensor)
                raise refuse(signature, f"{name} needs {what} {needs}, but got {got}{unpacked}")

    compare("shape", tensor["shape"], shape, range(len(shape)))
    moving = [axis for axis, extent in enumerate(array.shape) if extent > 1 and 0 not in shape]
    if tensor["strides"] is not None:
        compare("strides", tensor["strides"], strides, moving)
        return
    dense = arrays.row_major(array.shape)
    if any(array.strides[axis] != dense[axis] for axis in moving):
        message = f"{name} needs to be contiguous, with strides {dense}, but got strides {array.strides}"
        raise refuse(signature, message, "pass a contiguous copy, or declare the parameter with T.StridedTensor")


def _source(signature: Signature, formula: Formula | None) -> str:
    """The tensor that a size was read from."""
    read = sorted(symbol for symbol in formulas.symbols(formula or 0) if symbol[0] in "es")
    return signature["params"][int(read[0][1:].partition("_")[0])]["name"] if read else "the call"


def _show_one(signature: Signature, formula: Formula) -> str:
    names = {f"n{number}": size["name"] for number, size in enumerate(signature["sizes"])}
    names |= {f"p{number}": param["name"] for number, param in enumerate(signature["params"])}
    return formulas.python(formula, names)


def _show(signature: Signature, entries: list[Formula]) -> str:
    return f"({', '.join(_show_one(signature, entry) for entry in entries)}{',' * (len(entries) == 1)})"
