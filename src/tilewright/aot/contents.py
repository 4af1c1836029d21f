"""What a bundle holds, as the plain JSON values that its manifest stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypedDict

from tilewright.cuda.elf import Variable
from tilewright.cuda.targets import Target
from tilewright.diagnostics import TilewrightError
from tilewright.runtime import plan
from tilewright.runtime.plan import Guards, Launch, Plan, Signature

Mode = Literal["driver", "runtime"]
NO_VARIANT = "it needs tensors and rows on 16-byte boundaries, and sizes above 0"
_ANY_LATER_GPU = 9999


class BundleError(TilewrightError):
    """A bundle or an object cannot be made or used."""


class Variant(TypedDict):
    """A plan, and the `Guards` that arguments must meet for it."""

    aligned: list[int]
    divisors: list[int]
    plan: Plan


class Kernel(TypedDict):
    signature: Signature
    module: str
    variants: dict[str, list[Variant]]
    """By architecture. A call takes the first that fits."""


class Choice(TypedDict):
    """One image of each fatbin, and the compute capabilities that can run it, as in sm_86."""

    arch: str
    ptx: bool
    lowest: int
    highest: int


class Module(TypedDict):
    """The code of one fatbin."""

    variables: dict[str, Variable]
    """By the name that the bundle's user gives."""


class Contents(TypedDict):
    name: str
    mode: Mode
    choices: list[Choice]
    """By preference, which is also their order in each fatbin."""
    kernels: dict[str, Kernel]
    modules: dict[str, Module]


class Site(NamedTuple):
    kernel: str
    arch: str
    variant: Variant
    launch: Launch


def guards_of(variant: Variant) -> Guards:
    return Guards(tuple(variant["aligned"]), tuple(variant["divisors"]))


def sites(contents: Contents) -> Iterator[Site]:
    for name, kernel in contents["kernels"].items():
        for arch, variants in kernel["variants"].items():
            for variant in variants:
                yield from (Site(name, arch, variant, step) for step in plan.launches(variant["plan"]["steps"]))


def choices_of(targets: Sequence[Target]) -> list[Choice]:
    """Cubins before PTX, and the newest and most specific first."""
    found = []
    newest_first = sorted(targets, key=lambda t: (t.arch.capability, " fa".find(t.arch.suffix)), reverse=True)
    for ptx in (False, True):
        for arch in (target.arch for target in newest_first if (target.ptx if ptx else target.cubin)):
            major, minor = arch.capability
            family_end = _ANY_LATER_GPU if ptx and not arch.suffix else 10 * major + 9
            highest = 10 * major + minor if arch.suffix == "a" else family_end
            found.append(Choice(arch=arch.name, ptx=ptx, lowest=10 * major + minor, highest=highest))
    return found


def describe(choices: Sequence[Choice]) -> str:
    return ", ".join(c["arch"].replace("sm_", "compute_") if c["ptx"] else c["arch"] for c in reversed(choices))


def architectures(choices: Sequence[Choice]) -> list[str]:
    return list(dict.fromkeys(choice["arch"] for choice in choices))
