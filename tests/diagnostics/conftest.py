import linecache
import traceback
import warnings
from contextlib import contextmanager

import pytest

from tilewright.diagnostics import TilewrightError, TilewrightWarning

MOST_LINES = 15


@pytest.fixture(autouse=True)
def no_false_alarms():
    with warnings.catch_warnings():
        warnings.simplefilter("error", TilewrightWarning)
        yield


def _is_marked(file, line):
    return linecache.getline(file, line).rstrip().endswith("# here")


@pytest.fixture
def refused():
    """Checks for a short error with this message, with a caret under the line that ends with `# here`."""

    @contextmanager
    def refused(message):
        with pytest.raises(TilewrightError, match=f"(?s){message}") as caught:
            yield
        error = caught.value
        assert _is_marked(error.at.file, error.at.line)
        first, source, carets, *_ = str(error).replace(error.message, "").splitlines()
        assert first.startswith(f"{error.at.file}:{error.at.line}: ") and source.endswith("# here") and "^" in carets
        assert len(str(error).splitlines()) <= MOST_LINES
        own = [frame.name for frame in traceback.extract_tb(error.__traceback__) if "/tilewright/" in frame.filename]
        assert len(own) <= 1 and (error.__suppress_context__ or not error.__context__), own

    return refused


@pytest.fixture
def warned():
    """Checks for one warning with this message, at the line that ends with `# here`."""

    @contextmanager
    def warned(message):
        with pytest.warns(TilewrightWarning, match=f"(?s){message}") as caught:
            yield
        (warning,) = caught
        assert _is_marked(warning.filename, warning.lineno)

    return warned
