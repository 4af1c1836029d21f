"""Functions written at run time, for paths on which a loop over a description would cost more than a launch."""

from __future__ import annotations

import functools
import itertools
import linecache
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

_serial = itertools.count()


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


def tuple_text(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def define(name: str, header: str, body: Iterable[str], namespace: dict[str, Any]) -> Callable[..., Any]:
    exec(_compiled(name, (f"def {name}({header}):", *indent(body := tuple(body)))), scope := dict(namespace))
    function = scope[name]
    function.body = body
    function.__code__ = function.__code__.replace()  # Python adapts a code object to one set of globals
    return function


def inlined(function: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """The body and the namespace of a function that `define` made, for one that saves itself the call."""
    return (body, function.__globals__) if (body := getattr(function, "body", None)) else None


@functools.cache
def _compiled(name: str, lines: tuple[str, ...]) -> CodeType:
    """With the text on record for tracebacks."""
    file, ended = f"<tilewright {name} {next(_serial)}>", [f"{line}\n" for line in lines]
    linecache.cache[file] = (0, None, ended, file)
    return compile("".join(ended), file, "exec")
