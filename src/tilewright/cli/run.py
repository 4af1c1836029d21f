"""`tilewright run`: Python, with `import tilelang` served by Tilewright."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from tilewright.diagnostics import TilewrightError

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def run(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGUMENTS]...", help="A script, or -m and a module; then its arguments."),
    ],
) -> None:
    """Run a program that imports tilelang, with no edit: `run script.py args`, or `run -m module args`."""
    first = program[0]
    if program == ["-m"]:
        raise TilewrightError("-m needs the name of a module")
    if not first.startswith("-") and not os.path.exists(first):
        raise TilewrightError(f"there is no script {first}", fix="for a module, write `tilewright run -m module`")
    # Python itself runs the program, so `__main__`, tracebacks and exit codes are its own, and children inherit this.
    startup = str(Path(__file__).parents[1] / "compat" / "startup")
    path = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *program], os.environ | {"PYTHONPATH": path})
