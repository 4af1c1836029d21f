"""Reads the options of an operation: flags, choices, and the `annotations` that stand for keywords."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.diagnostics import suggest
from tilewright.language.builder import current, error
from tilewright.language.values.scalars import Scalar, to_int

WSID = "tl.ws_op_id"

_SPELLINGS = {"parallel_loop_layout": "loop_layout"}

_HINTS = frozenset(
    {
        "batch",
        "coalesced_width",
        "disable_tma",
        "enable_fadd2",
        "eviction_policy",
        "k_pack",
        "no_implicit_async_commit_wait",
        "num_stages",
        "parallel_async_without_async_commit_wait",
        "parallel_prefer_async",
        "prefer_async",
        "prefer_instruction",
        "tl_pipelined_num_stages",
        "use_tma",
    }
)
_HINT_PREFIXES = ("pragma_unroll", "pragma_auto_unroll", "software_pipeline_", "tl_pipeline_")

_CHOICES = {
    "eviction_policy": ("evict_normal", "evict_first", "evict_last"),
    "prefer_instruction": ("tma", "cp_async", "sync"),
    "replication": ("all", "none"),
}
_FLAGS = ("explicit", "prefer_async", "use_tma")


def to_flag(value: Any, what: str) -> bool:
    """Any text would count as true, "False" too, so only what plainly is true or false will do."""
    if isinstance(value, Scalar):
        return bool(to_int(value, what))
    if value is not None and (isinstance(value, str) or value not in (False, True)):
        raise error(f"{what} must be True or False, not {value!r:.60}")
    return bool(value)


def check_hints(**hints: Any) -> None:
    """Hints change no result. One of the wrong kind is most likely an argument in the wrong place."""
    for name, value in hints.items():
        if value is None:
            continue
        if name in _FLAGS:
            to_flag(value, name)
        elif name not in _CHOICES:
            to_int(value, name)
        elif not isinstance(value, str) or value not in _CHOICES[name]:
            raise error(f"{name} must be one of {', '.join(_CHOICES[name])}, not {value!r:.60}")


def annotated(annotations: Any, **keywords: Any) -> list[Any]:
    """The values of these keywords, unless `annotations` gives others. What else it holds must be a hint."""
    if annotations is not None and not isinstance(annotations, Mapping):
        raise error(f"annotations must be a dictionary, not {type(annotations).__name__}")
    for key, value in (annotations or {}).items():
        if (name := _SPELLINGS.get(key, str(key))) in keywords:
            keywords[name] = value
        elif name == WSID:
            _label(value)
        elif not _is_hint(name):
            fix = suggest(name, [*keywords, *_HINTS]) or 'leave it out; a label of your own needs a prefix: "my.label"'
            raise error(f"the annotation {key!r} is not supported here, and might change the result", fix)
    return list(keywords.values())


def _label(name: str) -> None:
    """The id lasts until the Python statement ends."""
    if not (builder := current("an id")).block.in_parallel:
        builder.begin_label(name)
        builder.block.has_open_label = True


def _is_hint(name: str) -> bool:
    owner, dot, _ = name.partition(".")
    is_label = bool(dot) and owner not in ("tl", "tir", "tirx")
    return is_label or name in _HINTS or name.startswith(_HINT_PREFIXES)
