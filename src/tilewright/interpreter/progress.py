"""A progress bar for launches that turn out to be long, shown only on a terminal."""

from __future__ import annotations

import sys
import time
from typing import Any

_QUIET_SECONDS = 2.0


class Progress:
    def __init__(self, name: str, blocks: int) -> None:
        self._name, self._blocks, self._done = name, blocks, 0
        self._show_at = time.monotonic() + _QUIET_SECONDS if sys.stderr and sys.stderr.isatty() else None
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self) -> None:
        self._done += 1
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
        elif self._show_at is not None and time.monotonic() >= self._show_at:
            from rich import console, markup, progress

            columns: tuple[Any, ...] = (
                *progress.Progress.get_default_columns(),
                progress.MofNCompleteColumn(),
                "blocks",
            )
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._bar.add_task(f"Interpreting {markup.escape(self._name)}", total=self._blocks, completed=self._done)
            self._bar.start()
