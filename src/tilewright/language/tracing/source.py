"""Finds a function's syntax tree, and the variables around its definition."""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any

from tilewright.diagnostics import Position, ProgramError

# Keyed by identity: code objects that differ only in their variables' annotations are equal.
_trees: dict[int, ast.FunctionDef] = {}


def definition(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    if (tree := _trees.get(id(code))) is None:
        linecache.checkcache(code.co_filename)
        tree = _parse(linecache.getlines(code.co_filename, function.__globals__), code.co_firstlineno)
        if tree is None or tree.name != code.co_name:
            raise ProgramError(
                f"the source of `{code.co_name}` cannot be read, or has changed since it was imported",
                Position(code.co_filename, code.co_firstlineno),
                "define kernels with `def`, in a file or a notebook cell",
            )
        _trees[id(code)] = tree
        weakref.finalize(code, _trees.pop, id(code), None)
    return tree


def _parse(lines: list[str], first: int) -> ast.FunctionDef | None:
    """Parses only the definition that starts on line `first`, since kernels live in long files."""
    if first > len(lines):
        return None
    indent = _indent(lines[first - 1])
    lead = "\n" * (first - 2) + "if 1:\n" if indent else "\n" * (first - 1)
    for end in range(first, len(lines) + 1):
        # The definition ends before a line that is indented no further, unless that is inside brackets or a string.
        if end < len(lines) and (_indent(lines[end]) > indent or lines[end].lstrip()[:1] in ("", "#", ")")):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python gave them when it compiled the file
                found = ast.parse(lead + "".join(lines[first - 1 : end])).body[0]
        except (SyntaxError, IndexError):
            continue
        found = found.body[0] if isinstance(found, ast.If) else found
        return found if isinstance(found, ast.FunctionDef) else None
    return None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def surroundings(function: FunctionType) -> dict[str, Any]:
    """The variables of the enclosing functions that are still running. Postponed annotations may mention them."""
    found: dict[str, Any] = {}
    if not function.__code__.co_flags & _POSTPONED_ANNOTATIONS and not any(
        type(annotation) is str for annotation in function.__annotations__.values()
    ):
        return found
    inner = function.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_locals is not frame.f_globals and _encloses(frame.f_code, inner):
            found, inner = {**frame.f_locals, **found}, frame.f_code
        frame = frame.f_back
    return found


_POSTPONED_ANNOTATIONS = annotations.compiler_flag


def _encloses(outer: CodeType, inner: CodeType) -> bool:
    return outer.co_filename == inner.co_filename and any(
        isinstance(code, CodeType) and (code is inner or _encloses(code, inner)) for code in outer.co_consts
    )
