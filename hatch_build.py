"""Keeps the wheel small: the compiler's internal packages go into it without their comments and docstrings.

Every line of code keeps its number, so a user's traceback still matches the repository.
"""

import ast
import io
import tempfile
import tokenize
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

INTERNAL = ("analysis", "aot", "interpreter", "ir", "language/tracing", "nvidia", "passes", "report", "runtime")
# The only files there that define something public. They stay whole, for `help()` and editors.
PUBLIC = ("aot/__init__.py", "aot/exporting.py", "ir/schedule.py", "ir/schedule_table.py", "runtime/cache.py")


def without_comments(source: str) -> str:
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            number, column = token.start
            lines[number - 1] = lines[number - 1][:column].rstrip()
    return "\n".join(lines)


def without_docstrings(source: str) -> str:
    """It relies on the formatter, which gives each statement lines of its own."""
    lines = source.split("\n")
    for parent in ast.walk(ast.parse(source)):
        if isinstance(parent, ast.Module | ast.ClassDef | ast.FunctionDef):
            for node in parent.body:
                match node:
                    case ast.Expr(ast.Constant(str()), lineno=first, end_lineno=int(last)):
                        lines[first - 1 : last] = [""] * (last - first + 1)
                        if len(parent.body) == 1:
                            lines[first - 1] = " " * node.col_offset + "pass"
    return "\n".join(lines)


class LeanWheel(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._copies = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        sources = Path(self.root, "src")
        for package in INTERNAL:
            for file in (sources / "tilewright" / package).rglob("*.py"):
                if file.relative_to(sources / "tilewright").as_posix() in PUBLIC:
                    continue
                name = file.relative_to(sources)
                copy = self._copies.name / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(without_docstrings(without_comments(file.read_text("utf-8"))), "utf-8")
                build_data["force_include"][str(copy)] = name.as_posix()

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._copies.cleanup()
