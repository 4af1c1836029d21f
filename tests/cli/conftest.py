import pytest

from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.mirror import mirror  # noqa: F401
from tilewright.cli import main


@pytest.fixture
def command(capsys):
    """Runs `tilewright` in this process, and gives its exit status, its output and its error output."""

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return caught.value.code or 0, *capsys.readouterr()

    return run
