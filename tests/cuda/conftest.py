import pytest

from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.mirror import mirror  # noqa: F401
from tilewright.cuda import database


@pytest.fixture(autouse=True)
def _extensions_end_with_the_test(monkeypatch):
    monkeypatch.setattr(database, "_extensions", ())
