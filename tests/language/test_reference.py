"""Every name of the language is in the reference, and shows its signature and a docstring in an editor."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright.language as T

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_has_every_name():
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "language.md").read_text()))
    assert set(T.__all__) - set(re.findall(r"\w+", code)) == set()


def test_the_pages_name_nothing_that_is_missing():
    text = (DOCS / "language.md").read_text() + (DOCS / "from-tilelang.md").read_text().partition("## Not supported")[0]
    assert [name for name in re.findall(r"\bT\.(\w+)", text) if not hasattr(T, name)] == []


@pytest.mark.parametrize("page", ["language.md", "from-tilelang.md"])
def test_the_pages_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (file := tmp_path / "page.py").write_text("\n".join(blocks))
    assert "assert" in file.read_text()
    subprocess.run([sys.executable, file], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


def test_every_function_has_a_docstring_and_annotations():
    lacking = []
    for name in T.__all__:
        if not callable(value := getattr(T, name)) or isinstance(value, T.dtype):
            continue
        plain = inspect.isfunction(value)
        signature = inspect.signature(value)
        unannotated = plain and any(p.annotation is p.empty for p in signature.parameters.values())
        if not value.__doc__ or unannotated:
            lacking.append(name)
    assert lacking == []
