"""Runs `tilewright` in the tests' own process, without changing what later tests import."""

import sys
from unittest import mock

import pytest

from tilewright.cli import main
from tilewright.compat.finder import TILELANG, TVM


def command(*arguments):
    """Gives the exit status."""
    try:
        # A script's folder goes on the path, where its files would hide packages.
        with mock.patch.object(sys, "path", sys.path[:]), pytest.raises(SystemExit) as leaving:
            main(list(map(str, arguments)))
    finally:
        # Other finders stay: a package that was imported meanwhile may have replaced Python's own with one.
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in (TILELANG, TVM)]
        for name in [name for name in sys.modules if name.partition(".")[0] in ("tilelang", "tvm")]:
            del sys.modules[name]
    return leaving.value.code or 0
