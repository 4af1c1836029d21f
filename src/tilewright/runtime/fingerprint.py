"""Everything that a built variant depends on, as one key."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence

from tilewright.cuda import headers
from tilewright.ir import traverse
from tilewright.ir.program import Program

# The traced program, which is in the key, is all that a build gets from these rooms.
_NO_PART_IN_BUILDING = ("aot", "autotuner", "cli", "compat", "kernel", "language", "ops", "profiler", "report")


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        total.update(b"%d:%s" % (len(data), data))
    return total.hexdigest()


def own_code() -> str:
    """The part of Tilewright that builds kernels."""
    return _code(_NO_PART_IN_BUILDING)


def all_code() -> str:
    return _code(())


@functools.cache
def _code(but: tuple[str, ...]) -> str:
    """By content, since version numbers miss edits and timestamps differ between the machines of a cluster."""
    root, parts = os.path.dirname(os.path.dirname(__file__)), list[str | bytes]()
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(set(inner) - {"__pycache__", *(but if folder == root else ())})
        for file in (os.path.join(folder, name) for name in sorted(names) if name.endswith((".py", ".json"))):
            with open(file, "rb", buffering=0) as stream:
                parts += (file.removeprefix(root), stream.read())
    return digest(*parts)


def of_program(program: Program) -> str:
    """Remarks and device assertions name source lines, so those count too."""
    places = (stmt.at for stmt in traverse.walk(program.body))
    return digest(repr(program), *dict.fromkeys(map(str, (program.at, *places))))


def of_function(function: object) -> str:
    """Its own text, without what it calls: enough to tell that a different check is being asked for."""
    import inspect

    try:
        return inspect.getsource(getattr(function, "func", function))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return getattr(function, "__qualname__", type(function).__qualname__)


def of_headers(texts: Iterable[str], flags: Sequence[str]) -> str | None:
    """The user's headers that these texts and flags include, at any depth; None if a macro hides a name."""
    if (found := headers.included(texts, flags)) is None:
        return None
    return digest(*(part for file, content in found.contents.items() for part in (str(file), content)))
