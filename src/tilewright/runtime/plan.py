"""What the host must know to call a program, as plain JSON values: no kernel bodies, and no objects of the IR.

Values are named by symbols, never by the user's text: `p0` is the first parameter (a tensor's address, or a scalar),
`n0` a dynamic size, `w0` scratch, `c0` a counter buffer, `v0` a loop index or named value, and `sm_count` the device's.

Exported bundles store signatures and plans, and every later release must read them: add only keys that may be absent.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypedDict

Formula = bool | int | float | str | list[Any]
"""A number, a symbol, or `[operator, result dtype, operand dtype, *operands]`."""

ALIGNMENT_BYTES = 16
LARGEST_DIVISOR = 16


class TensorOptions(TypedDict, total=False):
    in_place: list[int]
    """The positions of the written tensors that may be this very input, since the work on it is elementwise."""
    marks: list[str]
    """Of `ir.program.Mark`."""


class Tensor(TensorOptions):
    kind: Literal["tensor"]
    name: str
    dtype: str
    shape: list[Formula]
    strides: list[Formula] | None
    """In elements; `None` is row-major."""
    touched: bool
    written: bool


class Scalar(TypedDict):
    kind: Literal["scalar"]
    name: str
    dtype: str
    low: int
    high: int


class Size(TypedDict):
    name: str
    low: int
    high: int
    divisor: int
    used: bool
    """Whether the body, or something that a call allocates, needs its value."""
    pitch: bool
    """Whether it is part of a stride, or of an extent other than the first."""


class SignatureOptions(TypedDict, total=False):
    follows_addresses: bool
    """Whether it may touch memory that is in none of its tensors."""


class Signature(SignatureOptions):
    name: str
    at: tuple[str, int] | None
    params: list[Tensor | Scalar]
    sizes: list[Size]
    outputs: list[int]


class Guards(NamedTuple):
    """A variant's `Facts`, by position. Each call's arguments meet exactly one set of guards."""

    aligned: tuple[int, ...]
    """The touched tensors that start on a 16-byte boundary."""
    divisors: tuple[int, ...]
    """For each size: 0 if it is not positive; else 1, or for a pitch the largest of 1, 2, 4, 8, 16 that divides it."""


class PointerArgument(TypedDict):
    kind: Literal["pointer"]
    symbol: str


class ValueArgument(TypedDict):
    kind: Literal["value"]
    symbol: str
    dtype: str


class MapArgument(TypedDict):
    """A tensor map. Dimensions go innermost first."""

    kind: Literal["map"]
    symbol: str
    offset_bytes: int
    dtype: str
    extents: list[Formula]
    strides_bytes: list[Formula]
    box: list[int]
    swizzle_bytes: int


Argument = PointerArgument | ValueArgument | MapArgument


class LaunchOptions(TypedDict, total=False):
    cluster: list[int]
    programmatic: bool
    """Whether it may start before the kernels ahead of it have ended, since it waits for them itself."""
    ordinary_in_graphs: bool
    """Whether it does without that while its stream is being captured."""
    needed_shared_bytes: Formula
    """If this launch may ask for less than `shared_bytes`."""


class Launch(LaunchOptions):
    kind: Literal["launch"]
    function: str
    at: tuple[str, int] | None
    grid: list[Formula]
    threads: int
    shared_bytes: int
    cooperative: bool
    arguments: list[Argument]


class Define(TypedDict):
    kind: Literal["define"]
    symbol: str
    value: Formula


class Require(TypedDict):
    kind: Literal["require"]
    condition: Formula
    message: str
    at: tuple[str, int] | None


class Repeat(TypedDict):
    kind: Literal["repeat"]
    symbol: str
    extent: Formula
    body: list[Step]


class Branch(TypedDict):
    kind: Literal["branch"]
    condition: Formula
    then: list[Step]
    otherwise: list[Step]


Step = Launch | Define | Require | Repeat | Branch


class Plan(TypedDict):
    """One variant of a program. Its functions are in one cubin."""

    scratch_bytes: list[Formula]
    counter_bytes: list[int]
    steps: list[Step]


def launches(steps: list[Step]) -> list[Launch]:
    """Every launch, at any depth."""
    found = []
    for step in steps:
        if step["kind"] == "launch":
            found.append(step)
        elif step["kind"] == "repeat":
            found += launches(step["body"])
        elif step["kind"] == "branch":
            found += launches(step["then"] + step["otherwise"])
    return found


def attributes(step: Launch) -> dict[str, Any]:
    """Every key of a launch beyond its shape and arguments is a keyword of `driver.launch_config`."""
    plain = ("kind", "function", "at", "grid", "threads", "shared_bytes", "needed_shared_bytes", "arguments")
    return {key: value for key, value in step.items() if key not in (*plain, "ordinary_in_graphs")}


def tensors(signature: Signature) -> dict[int, Tensor]:
    """The tensor parameters, by position."""
    return {position: param for position, param in enumerate(signature["params"]) if param["kind"] == "tensor"}


def inputs(signature: Signature) -> list[int]:
    """The positions of the parameters that the caller passes."""
    return [position for position in range(len(signature["params"])) if position not in signature["outputs"]]


def divisor_of(size: Size, value: int) -> int:
    return 0 if value <= 0 else min(value & -value, LARGEST_DIVISOR) if size["pitch"] else 1


def best_guards(signature: Signature) -> Guards:
    """The variant for well-aligned arguments."""
    touched = tuple(position for position, tensor in tensors(signature).items() if tensor["touched"])
    return Guards(touched, tuple(divisor_of(size, LARGEST_DIVISOR) for size in signature["sizes"]))


def implies(met: Guards, needed: Guards) -> bool:
    """Whether a variant lowered for `needed` is right for arguments that meet `met`."""
    sizes = zip(met.divisors, needed.divisors)
    return set(needed.aligned) <= set(met.aligned) and all(not by or (has and has % by == 0) for has, by in sizes)
