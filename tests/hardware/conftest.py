import os

import pytest

from tests.diagnostics.conftest import no_false_alarms, refused, warned  # noqa: F401

MAY_HANG = ("test_between_blocks.py", "test_descriptors.py", "test_declared_schedules.py", "test_single_wgmma.py")


def pytest_collection_modifyitems(items):
    """What could hang a GPU runs only where it is asked for, in a process with a time limit."""
    for item in items if not os.environ.get("TILEWRIGHT_TEST_WAITS") else ():
        if item.path.name in MAY_HANG and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="set TILEWRIGHT_TEST_WAITS=1"))
