"""Runs code that imports `tilelang`, with no edit. Also a pytest plugin: `pytest -p tilewright.compat`."""

from __future__ import annotations

import sys

from tilewright.diagnostics import TilewrightError

__all__ = ["install"]


def install() -> None:
    """Makes `import tilelang` and its submodules resolve to Tilewright in this process.

    `import tvm` then gives a few aliases too, unless a real TVM is installed.
    """
    from tilewright.compat.finder import TILELANG, TVM

    if TILELANG in sys.meta_path:
        return
    if "tilelang" in sys.modules:
        raise TilewrightError(
            "the real tilelang has already been imported",
            fix="call tilewright.compat.install() before it, or start the program with `tilewright run`",
        )
    sys.meta_path.insert(0, TILELANG)
    sys.meta_path.append(TVM)


def pytest_addoption() -> None:
    """The first hook that pytest calls, before it imports any conftest.py."""
    install()
