import pytest

from tests.support.command import command as tilewright
from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.mirror import mirror  # noqa: F401


@pytest.fixture
def command(capsys):
    """Runs `tilewright` in this process, and gives its exit status, its output and its error output."""

    def run(*arguments):
        return tilewright(*arguments), *capsys.readouterr()

    return run
