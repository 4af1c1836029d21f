"""Everything that a built variant depends on, as one key."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilewright.cuda import headers
from tilewright.ir import traverse
from tilewright.ir.program import Program


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        total.update(b"%d:%s" % (len(data), data))
    return total.hexdigest()


@functools.cache
def own_code() -> str:
    """By content, since version numbers miss edits and timestamps differ between the machines of a cluster."""
    root = Path(__file__).parents[1]
    files = sorted(file for pattern in ("*.py", "*.json") for file in root.rglob(pattern))
    return digest(*(part for file in files for part in (str(file.relative_to(root)), file.read_bytes())))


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
