import ast
import inspect
from pathlib import Path

import pytest

import tilewright
import tilewright.language as T
from tests.package import surface


def test_the_public_names_and_signatures_are_those_pinned():
    pinned, now = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface.lines())
    assert not sorted(pinned - now), "users rely on these: bring them back"
    assert not sorted(now - pinned), "make these private, or promise them for good with `make pin`"


@pytest.mark.parametrize("module", [tilewright, T], ids=lambda module: module.__name__)
def test_an_editor_finds_each_name_with_its_signature_and_docstring(module):
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assert set(module.__all__) <= imported | assigned

    members = {name: getattr(module, name) for name in module.__all__}
    written = {name: value for name, value in members.items() if inspect.isclass(value) or surface.is_function(value)}
    assert [name for name, value in written.items() if not value.__doc__] == []
    functions = {name: value for name, value in written.items() if not inspect.isclass(value)}
    assert [name for name, value in functions.items() if "<locals>" in getattr(value, "__qualname__", "<locals>")] == []
