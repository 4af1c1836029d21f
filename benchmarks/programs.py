"""Loads one text of a tile program under either compiler. Only the import lines change."""

import importlib
import re
import sys
import tempfile
import types
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "ops": ROOT / "src/tilewright/ops/programs",
    "examples": ROOT / "examples",
    "benchmarks": ROOT / "benchmarks/kernels",
}
for_tilelang = {}
"""Entries for the `pass_configs` of every program that TileLang is given."""


def swap_imports(text):
    text = re.sub(r"^import tilewright$", "import tilelang as tilewright", text, flags=re.MULTILINE)
    return re.sub(r"^import tilewright\.", "import tilelang.", text, flags=re.MULTILINE)


@cache
def swapped_copies():
    """A temporary folder of the programs as TileLang is to read them. Make it before forking, so that it is removed."""
    copies = tempfile.TemporaryDirectory(prefix="tilewright-benchmarks-")
    for name, folder in FOLDERS.items():
        Path(copies.name, name).mkdir()
        for path in folder.glob("*.py"):
            Path(copies.name, name, path.name).write_text(swap_imports(path.read_text()))
    return copies


def program(library, name):
    """An object such as "ops.gemm.gemm" (folder, module, name), for "tilewright" or "tilelang"."""
    folder, module, attribute = name.split(".")
    package = f"{folder}_under_{library}"
    if package not in sys.modules:
        path = FOLDERS[folder] if library == "tilewright" else Path(swapped_copies().name, folder)
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(path)]
    found = getattr(importlib.import_module(f"{package}.{module}"), attribute)
    if library == "tilelang" and for_tilelang and hasattr(found, "pass_configs"):
        found.pass_configs = (found.pass_configs or {}) | for_tilelang
    return found
