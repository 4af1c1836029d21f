"""The surroundings in which `build` and `inspect` run a user's Python."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout


@contextmanager
def running(argv: Sequence[str]) -> Iterator[None]:
    """It sees its own arguments and not the command's, and what it prints is no part of the command's output."""
    from tilewright import compat

    compat.install()
    before, sys.argv = sys.argv, list(argv)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv = before


@contextmanager
def in_the_same_folder() -> Iterator[None]:
    """Paths on the command line mean what they did when it was typed, also if a script changes folder."""
    folder = os.getcwd()
    try:
        yield
    finally:
        os.chdir(folder)
