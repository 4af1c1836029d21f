import sys

import pytest

from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.fake_runtime import FakeRuntime
from tests.support.fake_torch import cuda  # noqa: F401


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return FakeRuntime(tmp_path_factory.mktemp("runtime"))


@pytest.fixture(autouse=True)
def _without_aliases_afterwards(monkeypatch):
    """`tilewright build` makes `import tilelang` work, and here it runs in the tests' own process."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.partition(".")[0] == "tilelang":
            del sys.modules[name]
