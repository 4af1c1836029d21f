from pathlib import Path

import pytest

from tilewright import report
from tilewright.runtime import targets


@pytest.fixture(scope="session")
def script():
    return Path(__file__).with_name("kernels.py")


@pytest.fixture(scope="session")
def line_of(script):
    """The number of the line of kernels.py that ends with this comment."""
    lines = script.read_text().splitlines()
    return lambda word: next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {word}"))


@pytest.fixture(scope="session")
def inspect():
    return lambda kernel, arch="sm_90a": report.inspect(kernel._builder, targets.choose(arch, None))
