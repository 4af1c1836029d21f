"""Source positions, errors, warnings and remarks."""

from __future__ import annotations

import difflib
import functools
import linecache
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar, cast

from tilewright._version import __version__

Function = TypeVar("Function", bound=Callable[..., Any])

_OWN_FILES = (os.path.dirname(__file__) + os.sep, contextmanager.__code__.co_filename)


@dataclass(frozen=True, slots=True)
class Position:
    """A place in the user's source. Columns count characters from 0; `end_column` 0 marks the whole line."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The line with carets under this place, or nothing when the file cannot be read."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return ""
        indent = len(text) - len(text.lstrip())
        start = max(self.column, indent)
        end = min(self.end_column, len(text)) if self.end_column > start else len(text)
        margin = " " * len(str(self.line))
        return f" {self.line} | {text[indent:]}\n {margin} | {' ' * (start - indent)}{'^' * max(end - start, 1)}"


def describe(message: str, at: Position | None, fix: str | None) -> str:
    """The text of an error or a warning: the rule, the user's line and a way out."""
    parts = [f"{at}: {message}", at.excerpt()] if at else [message]
    return "\n".join(part for part in (*parts, fix and f"fix: {fix}") if part)


class TilewrightError(Exception):
    """Base of every error that Tilewright raises on purpose."""

    def __init__(self, message: str, at: Position | None = None, fix: str | None = None) -> None:
        self.args = (message,)  # torch.compile cannot trace super().__init__, and would hide the message
        self.message, self.at, self.fix = message, at, fix

    def __str__(self) -> str:
        return describe(self.message, self.at, self.fix)


class ProgramError(TilewrightError):
    """The program breaks a rule of the language, or asks for more than the target has."""


class ArgumentError(TilewrightError):
    """A call's arguments do not match the kernel's parameters. Nothing was launched."""


class ExecutionError(TilewrightError):
    """The interpreter met a fault: a race, a deadlock, a failed assertion or an access out of bounds."""


class ToolchainError(TilewrightError):
    """A CUDA library is missing, does not fit, or reported a failure."""


class InternalError(TilewrightError):
    """A fault in Tilewright itself."""


class TilewrightWarning(UserWarning):
    """The program is legal, but probably does not mean what it says."""


def caller() -> Position | None:
    """The user's line that called into Tilewright."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return frame and Position(frame.f_code.co_filename, frame.f_lineno)


def plainly_reported(function: Function) -> Function:
    """For what users call: its errors name a line of theirs, and carry none of our frames."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TilewrightError as error:
            error.at = error.at or caller()
            raise error.with_traceback(None) from error.__cause__

    return cast(Function, call)


@contextmanager
def our_fault(doing: str, program: Any) -> Iterator[None]:
    """Turns whatever was not raised on purpose into an `InternalError`, and writes a reproducer."""
    try:
        yield
    except (Warning, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, TilewrightError) and (not isinstance(error, InternalError) or error.fix):
            raise
        cause = error.message if isinstance(error, InternalError) else f"{type(error).__name__}: {error}"
        raise InternalError(
            f"a fault in Tilewright, not in your program, while {doing} {program.name}: {cause}",
            getattr(error, "at", None) or program.at,
            fix=f"please report it, with {_reproducer(doing, program)}",
        ) from error


def _reproducer(doing: str, program: object) -> str:
    import tempfile
    import traceback

    text = f"Tilewright {__version__}, while {doing}\n\n{traceback.format_exc()}\n"
    try:
        text += repr(program)
        with tempfile.NamedTemporaryFile("w", prefix="tilewright-fault-", suffix=".txt", delete=False) as file:
            file.write(text)
    except (OSError, RecursionError):
        return "this traceback"
    return f"the file {file.name}"


def warn(message: str, at: Position | None = None, fix: str | None = None) -> None:
    """Warns once for each line and message."""
    file, line = (at.file, at.line) if at else ("tilewright", 0)
    text = describe(message, None, fix)
    warnings.warn_explicit(text, TilewrightWarning, file, line, registry=_warned.setdefault(file, {}))


_warned: dict[str, dict[str | tuple[str, type[Warning], int], int]] = {}


TOPICS = {
    "tensor_cores": "product",
    "wgmma": "product",
    "operand_in_place": "product",
    "folded_clear": "clear",
    "pipelining": "pipeline",
    "extra_stages": "pipeline",
    "tile_load": "pipeline",
    "tma_load": "pipeline",
    "producer": "pipeline",
    "prefetch": "pipeline",
    "warm_cache": "access",
    "copying_producer": "pipeline",
    "overlap": "overlap",
    "mma_in_flight": "overlap",
    "ping_pong": "overlap",
    "own_schedule": "overlap",
    "persistence": "schedule",
    "tile_order": "schedule",
    "occupancy": "schedule",
    "clusters": "schedule",
    "split_k": "schedule",
    "dependent_launch": "schedule",
    "unrolling": "schedule",
    "tma_copy": "copy",
    "tma_store": "store",
    "vectors": "access",
    "fragment_in_registers": "layout",
    "operand_in_registers": "layout",
    "deferred_sum": "reduction",
    "skipped_mask": "mask",
    "more_threads": "threads",
    "register_trades": "registers",
    "row_passes": "registers",
    "no_spills": "registers",
    "asynchronous_wgmma": "registers",
    "newest_instructions": "toolchain",
}
"""The name of each optimisation, and the topic that it is listed under. Users' tests rely on the names."""


@dataclass(frozen=True, slots=True)
class Remark:
    """What a pass did at a line, or why it could not."""

    name: str
    """Of the optimisation."""
    message: str
    at: Position | None = None
    fix: str | None = None
    """The way out, if the optimisation was missed. It starts with "none" where the hardware leaves none."""

    @property
    def topic(self) -> str:
        return TOPICS[self.name]

    @property
    def missed(self) -> bool:
        return self.fix is not None

    def __str__(self) -> str:
        text = f"missed {self.topic}: {self.message}; fix: {self.fix}" if self.fix else f"{self.topic}: {self.message}"
        return f"{self.at}: {text}" if self.at else text


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """A fix that names the choice nearest to a misspelt word, if one is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else None
