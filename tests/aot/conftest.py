import pytest

from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.fake_runtime import FakeRuntime
from tests.support.fake_torch import cuda  # noqa: F401


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    return FakeRuntime(tmp_path_factory.mktemp("runtime"))
