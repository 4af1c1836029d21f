"""The package as its users get it."""

import ast
import importlib
import inspect
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.package import surface
from tilewright import cuda

pytestmark = pytest.mark.network

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_small_pure_typed_and_whole(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert wheel.name.endswith("-py3-none-any.whl") and wheel.stat().st_size < 1_000_000
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"tilewright"}
    sources = (file for file in (ROOT / "src").rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    assert {str(file.relative_to(ROOT / "src")) for file in sources} | {"tilewright/py.typed"} <= names


def code_and_places(source):
    class WithoutProse(ast.NodeTransformer):
        def visit_Expr(self, node):
            return None if isinstance(node.value, ast.Constant) else node

        def visit_Pass(self, node):
            return None

    tree = WithoutProse().visit(ast.parse(source))
    return ast.dump(tree), [(node.lineno, node.col_offset) for node in ast.walk(tree) if hasattr(node, "lineno")]


def test_the_wheel_lacks_only_the_prose_of_internal_modules(wheel):
    archive, sources = zipfile.ZipFile(wheel), ROOT / "src"
    shipped = {file: archive.read(str(file.relative_to(sources))) for file in sources.rglob("*.py")}
    lean = {file for file, text in shipped.items() if text != file.read_bytes()}
    assert sources / "tilewright/passes/pipeline.py" in lean
    for file in lean:
        assert code_and_places(shipped[file]) == code_and_places(file.read_bytes()), file
        assert b"__doc__" not in shipped[file], file
    modules = map(importlib.import_module, surface.MODULES)
    homes = {inspect.getmodule(getattr(module, name)) for module in modules for name in surface.members(module)}
    homes |= set(map(inspect.getmodule, (surface.ScheduleTable, surface.RoleSize)))
    assert not lean & {Path(home.__file__) for home in homes if hasattr(home, "__file__")}


def test_the_sdist_holds_the_project_and_nothing_that_lies_beside_it(dist):
    (sdist,) = dist.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        tops = {Path(name).parts[1] for name in archive.getnames()}
    assert {"src", "tests", "examples", "docs", "Makefile", "LICENSE"} <= tops
    assert {top for top in tops if top.startswith(".")} <= {".gitignore"}


def check_every_architecture(place, major):
    script, examples = Path(__file__).with_name("compile_examples.py"), place.folder / "examples"
    built = list(map(json.loads, place.run("python", script, PYTHONPATH=str(examples)).splitlines()))
    (release,) = {tuple(each["release"]) for each in built}
    assert release[0] == major and all(Path(each["compiler"]).is_relative_to(place.folder) for each in built)
    wanted = [name for name in cuda.supported_capabilities(release) if float(name) >= 7.5]
    assert [each["capability"] for each in built] == [name for name in wanted for _ in range(3)]
    for each in built:
        uses, capability = set(each["instructions"]), each["capability"]
        assert each["is_elf"]
        if (capability, major) == ("9.0", 11):
            assert "newest_instructions" in each["missed"]
        if each["example"] == "solver":
            assert uses == {"ld.acquire.gpu"}
        elif capability == "9.0" and major >= 12:
            assert uses == {"wgmma.mma_async", "cp.async.bulk"}
        else:
            assert "mma.sync" in uses and set(each["engines"]) == {"mma.sync"}
            assert any(name.startswith("cp.async") for name in uses) == (capability != "7.5")


@pytest.mark.parametrize(("python", "major"), [("3.10", 11), (None, 12), ("3.13", 13)])
def test_the_wheel_beside_each_nvrtc(environment, wheel, python, major):
    place = environment(python)
    place.install(f"{wheel}[cu{major}]")
    examples = shutil.copytree(ROOT / "examples", place.folder / "examples")
    assert place.run("python", "-c", "import tilewright; print(tilewright.__file__)").startswith(str(place.folder))
    assert f"nvrtc {major}." in place.run("tilewright", "doctor")
    check_every_architecture(place, major)
    if python:
        assert place.run("python", examples / "demo.py", "--cpu").count("a cubin of") == 4


@pytest.mark.parametrize("python", ["3.10", "3.13"])
def test_from_a_git_url(environment, python):
    place = environment(python)
    clone = place.clone()
    place.install(f"git+{clone.as_uri()}", "nvidia-cuda-nvrtc-cu11")  # the smallest NVRTC
    shutil.rmtree(clone / "src")
    assert place.run("python", clone / "examples/demo.py", "--cpu").count("a cubin of") == 4
