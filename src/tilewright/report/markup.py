"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import html
import zlib
from collections.abc import Iterable

from tilewright.diagnostics import Position


class Markup(str):
    """Already escaped."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Children may be nested iterables. In an attribute's name `_` stands for `-`, or at the end for nothing."""
    given = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    opening = "".join(f' {key}="{html.escape(str(value))}"' for key, value in given)
    return Markup(f"<{name}{opening}>{joined(children)}</{name}>")


def joined(children: object) -> Markup:
    if isinstance(children, Markup):
        return children
    if isinstance(children, Iterable) and not isinstance(children, str):
        return Markup("".join(map(joined, children)))
    return Markup("" if children is None else html.escape(str(children)))


def line_key(at: Position | None) -> str | None:
    """Elements with the same `data-at` light up together. It keeps the folders of the user's files off the page."""
    return f"{zlib.crc32(at.file.encode(errors='replace')):x}:{at.line}" if at else None


def section(title: str, note: str, *children: object) -> Markup:
    return tag("section", tag("h3", title), tag("p", note, class_="note"), children)


def table(headings: Iterable[str], rows: Iterable[Markup]) -> Markup:
    return tag("table", tag("tr", (tag("th", heading) for heading in headings)), rows)
