"""The fast paths: one generated function that checks PyTorch tensors and launches, and one that only launches."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tilewright.ir.dtypes import DTYPES
from tilewright.runtime import arrays, formulas, plan, torch_names
from tilewright.runtime.binding import Call
from tilewright.runtime.contract import measures
from tilewright.runtime.formulas import python
from tilewright.runtime.frameworks import Framework, Torch
from tilewright.runtime.generated import define, indent, tuple_text
from tilewright.runtime.launcher import LAUNCH, Launcher
from tilewright.runtime.lookalikes import Lookalikes
from tilewright.runtime.placements import Placements
from tilewright.runtime.plan import Formula, Signature
from tilewright.runtime.storage import storage_dtypes, storage_layout

Entry = Callable[..., Any]
"""Takes a call's arguments, and optionally the function that is to get any call which it has no quick way to make."""

_settings = getattr(os.environ, "_data", os.environb)
setting = _settings.get
"""Reads a variable of the environment, in bytes. `os.environ.get` would cost a tenth of a launch."""
_STREAMS_KEPT = 64


def torch_namespace(torch: Any, ordinal: int) -> dict[str, Any]:
    """What a generated function needs to serve PyTorch on one device."""
    return {
        "settings": _settings,
        "current_stream": torch_names.current_stream(torch),
        "empty": torch_names.allocator(torch, ordinal),
        "note_writes": torch_names.note_writes(torch),
        "uint8": torch.uint8,
        "address": torch.Tensor.data_ptr,  # quicker than finding the method at each call
    }


def same_arch() -> str:
    value = _settings.get(name := b"TILEWRIGHT_ARCH")
    return f"{name!r} not in settings" if value is None else f"settings.get({name!r}) == {value!r}"


def tested(reads: list[str], tests: list[str], otherwise: str) -> list[str]:
    """Statements that return `otherwise` if a read raises, or a test fails."""
    attempt = indent((*reads, f"fits = {' and '.join(tests)}"))
    return ["try:", *attempt, "except Exception:", "    fits = False", f"if not fits: return {otherwise}"]


def checked_entry(launcher: Launcher, call: Call, framework: Torch, otherwise: Entry) -> Entry:
    """Serves calls that need the same variant and device as `call`, and hands any other, unjudged, to `otherwise`."""
    signature, torch, ordinal = launcher.signature, framework.torch, launcher.device.ordinal
    placements = Placements(launcher, torch, list(call.arrays))
    namespace = launcher.namespace | torch_namespace(torch, ordinal)
    namespace |= {"older": otherwise, **placements.namespace}
    reads, tests = _argument_reads(signature, call)
    measuring, rules = _contract_checks(signature, call, torch, ordinal, namespace)
    if placements.recalls_sizes:
        reads, tests = [*reads, *placements.recalling(measuring, rules)], [*tests, "fits"]
    else:
        reads, tests = [*reads, *measuring], [*tests, *rules]
    lines = tested(reads, [*tests, same_arch()], "otherwise(args)")
    for position in dict.fromkeys(signature["outputs"]):
        tensor = plan.tensors(signature)[position]
        namespace[f"dtype{position}"] = getattr(torch, storage_dtypes(tensor["dtype"])[0])
        shape, strides = (tuple_text(map(python, entries)) for entries in storage_layout(tensor))
        lines += [f"a{position} = empty({shape}, {strides}, dtype{position})", f"p{position} = address(a{position})"]
    for number, size in enumerate(launcher.plan["scratch_bytes"]):
        lines.append(f"scratch{number} = empty(({python(formulas.exact('max', size, 0))},), (1,), uint8)")
        lines.append(f"w{number} = address(scratch{number})")
    lines.append(f"stream = current_stream({ordinal})")
    if launcher.minds_graphs:
        namespace["captures"] = torch_names.capture_test(torch, ordinal)
        lines.append("in_graph = stream and captures()")
    lines += placements.launch_lines()
    if written := [f"a{position}" for position in call.arrays if plan.tensors(signature)[position]["written"]]:
        lines.append(f"note_writes({tuple_text(written)})")
    if results := [f"a{position}" for position in signature["outputs"]]:
        lines.append(f"return {results[0] if len(results) == 1 else '[' + ', '.join(results) + ']'}")
    return define("launch_checked", "args, otherwise=older", lines, namespace)


def _argument_reads(signature: Signature, call: Call) -> tuple[list[str], list[str]]:
    """Statements that read the addresses and scalars, and tests of the arguments that `call` had no array for."""
    positions, tensors = plan.inputs(signature), plan.tensors(signature)
    reads = [tuple_text(f"{'a' if position in tensors else 'p'}{position}" for position in positions) + " = args"]
    tests: list[str] = []
    for position in positions:
        if (param := signature["params"][position])["kind"] == "scalar":
            tests.append(_scalar_test(f"p{position}", param))
        elif position in call.arrays:
            reads.append(f"p{position} = address(a{position})")
        else:
            reads.append(f"p{position} = 0")
            tests.append(f"a{position} is None")
    return reads, tests


def _contract_checks(
    signature: Signature, call: Call, torch: Any, ordinal: int, namespace: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Statements that measure the arrays, and the tests of `call`'s contract. Either may raise on a misfit."""
    contract, tensors, reads = call.checker.contract, plan.tensors(signature), []
    rules = [rule.holds for rule in contract.rules]
    fixed, tall, likeness, plain_reads, quick_reads = [], [], [], [], []
    for at, (position, array) in enumerate(call.arrays.items()):
        name, tensor, (extents, strides, dense) = (
            f"a{position}",
            tensors[position],
            measures(position, tensors[position]),
        )
        namespace[f"dtype{position}"] = array.owner.dtype
        likeness += arrays.torch_likeness(name, f"dtype{position}", ordinal)
        layout = f"{dense} = {name}.is_contiguous()"
        layout = layout if tensor["strides"] is None else f"{tuple_text(strides)} = {name}.stride()"
        measuring = [f"{tuple_text(extents)} = {name}.shape", layout]
        if not any(map(formulas.symbols, (*tensor["shape"], *(tensor["strides"] or ())))):
            fixed.append(at)
            likeness += _take(rules, [*extents, *strides, dense])
        elif tensor["strides"] is None and not any(map(formulas.symbols, tensor["shape"][1:])) and all(array.shape[1:]):
            # Only the number of rows varies, and counting elements is quicker than reading a shape.
            tall.append(at)
            row = math.prod(array.shape[1:])
            likeness += _take(rules, [*extents[1:], dense])
            quick_reads.append(f"{extents[0]} = {name}.numel()" + f" // {row}" * (row > 1))
        else:
            reads += measuring
            continue
        plain_reads += measuring
    names = [f"a{position}" for position in call.arrays]
    namespace["lookalikes"] = Lookalikes(torch, [array.owner for array in call.arrays.values()], fixed, tall)
    plainly = f"alike = {' and '.join(likeness)} and lookalikes.missed({', '.join(names)})"
    reads += [f"if alike := {Lookalikes.test(names)}:", *indent(quick_reads), "else:", *indent((*plain_reads, plainly))]
    reads += [f"{size} = {python(value)}" for size, value in contract.sizes.items()]
    placement = _placement_test(signature, call, rules, namespace)
    return reads, ["alike", *map(python, rules), placement]


def _take(rules: list[Formula], symbols: Iterable[str]) -> list[str]:
    """Removes the rules that speak only of these symbols, and gives their text."""
    known = set(symbols)
    taken = [rule for rule in rules if formulas.symbols(rule) <= known]
    rules[:] = [rule for rule in rules if rule not in taken]
    return list(map(python, taken))


def _placement_test(signature: Signature, call: Call, rules: list[Formula], namespace: dict[str, Any]) -> str:
    """All that the addresses and the sizes decide."""
    overlaps = call.checker.overlaps
    symbols = sorted({*(f"p{position}" for position in call.arrays), *call.checker.contract.sizes, *overlaps.symbols})
    namespace["to_copy"] = overlaps.to_copy
    tests = [*_variant_tests(signature, call), *_take(rules, symbols), f"not to_copy({', '.join(overlaps.symbols)})"]
    return Placements.test(symbols, tests)


def _scalar_test(symbol: str, param: plan.Scalar) -> str:
    """Whether it needs no conversion."""
    dtype = DTYPES[param["dtype"]]
    if dtype.is_float:
        return f"(type({symbol}) is float or type({symbol}) is int) and abs({symbol}) <= {dtype.largest!r}"
    return f"type({symbol}) is {'bool' if dtype == 'bool' else 'int'}"


def _variant_tests(signature: Signature, call: Call) -> list[str]:
    """Whether the arguments meet the very guards that those of `call` did."""
    touched = [position for position in call.arrays if plan.tensors(signature)[position]["touched"]]
    tests = [f"p{position} % {plan.ALIGNMENT_BYTES}" for position in touched if position not in call.guards.aligned]
    if aligned := [f"p{position}" for position in touched if position in call.guards.aligned]:
        tests.append(f"not ({' | '.join(aligned)}) % {plan.ALIGNMENT_BYTES}")
    for number, (size, divisor) in enumerate(zip(signature["sizes"], call.guards.divisors)):
        tests.append(f"n{number} {'>' if divisor else '<='} 0")
        if divisor and size["pitch"]:
            modulus = min(2 * divisor, plan.LARGEST_DIVISOR)
            tests.append(f"n{number} % {modulus} == {divisor % modulus}")
    return tests


def bound_entry(
    launcher: Launcher, framework: Framework, call: Call, result: Any, written: list[Any], plainly: Callable[[], Any]
) -> Callable[[], Any]:
    """Repeats one call. Its frames are packed once for each stream and never written again, so threads share them."""
    recorded: dict[object, Any] = {}
    values = call.values
    # This raises whatever the plan itself refuses.
    launcher.record(0, values | {f"w{number}": 0 for number in range(len(launcher.plan["scratch_bytes"]))})
    if launcher.plan["scratch_bytes"] or framework.needs_ordering or call.copied:
        return plainly

    def record(key: object, stream: int) -> Any:
        if len(recorded) >= _STREAMS_KEPT:
            recorded.clear()
        launches = recorded[key] = launcher.record(stream, values)
        return launches

    namespace = launcher.namespace | {"current_stream": framework.stream, "known": recorded.get, "record": record}
    namespace |= {"result": result, "plainly": plainly, "identity": launcher.counters and launcher.counters.identity}
    lines = [
        "key = stream = current_stream()",
        *["if (key := identity(stream)) is None: return plainly()"] * bool(launcher.counters),
        *["if stream and is_capturing(stream): return plainly()"] * (launcher.minds_graphs and not launcher.counters),
        "for arguments in known(key) or record(key, stream):",
        f"    {LAUNCH}",
        *["note_writes(written)"] * bool(written),
        "return result",
    ]
    if written:
        namespace |= {"note_writes": torch_names.note_writes(sys.modules["torch"]), "written": tuple(written)}
    return define("launch_bound", "", lines, namespace)
