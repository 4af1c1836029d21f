"""The command `tilewright`. Each subcommand has a file here, and a line in app.py."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from tilewright.diagnostics import TilewrightError


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and exits: with 1 after an error raised on purpose, with 2 after a usage error."""
    from tilewright.cli.app import app

    try:
        app(args=arguments, prog_name="tilewright")
    except TilewrightError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
