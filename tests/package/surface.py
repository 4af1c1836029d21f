"""The public names, signatures and command-line options, one to a line. `make pin` stores them in surface.txt."""

import dataclasses
import enum
import functools
import importlib
import inspect

import typer

from tilewright.autotuner.search import Settings
from tilewright.cli.app import app
from tilewright.diagnostics import TOPICS, Remark
from tilewright.ir.schedule import RoleSize
from tilewright.ir.schedule_table import Row, ScheduleTable
from tilewright.kernel.jit import JITFunction
from tilewright.kernel.options import CompileOptions

ROOMS = ("language", "layout", "ops", "sparse", "profiler", "autotuner", "testing", "compat", "cuda", "cuda.toolkit")
MODULES = ("tilewright", *(f"tilewright.{room}" for room in ROOMS))
OPAQUE = ("tilewright.ir", "tilewright.language", "tilewright.layout")
"""Classes from here are passed around by users, who do not look inside."""


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, whose text differs between Python versions."""

    def plain(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = Shown(default.name)
        elif default is not parameter.empty and " at 0x" in repr(default):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(plain, inspect.signature(function).parameters.values()))))


def is_function(value):
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def describe(label, value):
    if not inspect.isclass(value):
        yield label + (signature(value) if is_function(value) else "")
        return
    yield f"{label}: class"
    if issubclass(value, enum.Enum):
        yield from (f"{label}.{name} = {member.value!r}" for name, member in value.__members__.items())
    elif not value.__module__.startswith(OPAQUE):
        ours = [base for base in value.__mro__ if base.__module__.startswith("tilewright")]
        names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
        for name in sorted(name for name in names if not name.startswith("_")):
            member = getattr(value, name, None)
            yield f"{label}.{name}" + (
                signature(member) if inspect.isfunction(member) or inspect.ismethod(member) else ""
            )


def commands(label, command):
    words = ("|".join(option.opts + option.secondary_opts) for option in command.params)
    yield " ".join((label, *words))
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{label} {name}", inner)


def functions_and_classes(module):
    return [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]


def members(module):
    return sorted(getattr(module, "__all__", None) or functions_and_classes(module))


def lines():
    for name in MODULES:
        module = importlib.import_module(name)
        for member in members(module):
            yield from describe(f"{name}.{member}", getattr(module, member))
    yield from describe("a jitted function", JITFunction)
    for label, kind in {"a remark": Remark, "a schedule": ScheduleTable, "a row": Row, "a role": RoleSize}.items():
        yield from (f"{label}: {field.name}" for field in dataclasses.fields(kind))
    yield from (f"the name of a remark: {name}" for name in TOPICS)
    for label, options in (("jit", CompileOptions), ("autotune", Settings)):
        yield from (f"an option of {label}: {field.name} = {field.default}" for field in dataclasses.fields(options))
    yield from commands("$ tilewright", typer.main.get_command(app))


if __name__ == "__main__":
    print(*lines(), sep="\n")
