"""Files to write and host commands to run on them, which can be shown instead."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilewright.aot.contents import BundleError
from tilewright.diagnostics import ToolchainError

_TOOLS = {"CC": ("cc", "gcc", "clang"), "AR": ("ar", "llvm-ar")}


def tool(variable: str) -> list[str]:
    """The command in $CC or $AR, else the first of the usual ones that is installed."""
    text = os.environ.get(variable, "").strip()
    try:
        words = [text] if shutil.which(text) else shlex.split(text)
    except ValueError as error:
        raise ToolchainError(f"cannot read ${variable} ({text}): {error}") from None
    words = words or [next(filter(shutil.which, _TOOLS[variable]), _TOOLS[variable][0])]
    return [os.path.abspath(words[0]) if os.sep in words[0] else words[0], *words[1:]]


def require_tools(*variables: str, otherwise: str = "") -> None:
    for variable in variables:
        if not shutil.which(name := tool(variable)[0]):
            fix = f"install gcc or clang with binutils, or name the program in ${variable}{otherwise}"
            raise ToolchainError(f"cannot find the host tool {name}", fix=fix)


def compile_command(source: str, output: str) -> list[str]:
    return [*tool("CC"), "-O2", "-fPIC", "-c", source, "-o", output]


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BundleError(f"cannot write {error.filename2 or error.filename or 'a file'}: {error.strerror}") from None


@dataclass(frozen=True)
class Recipe:
    """Commands name files relative to a private folder, so that no path of the user's reaches them or the results."""

    wrapper: str
    wrapper_text: Callable[[bool], str]
    """Told whether to leave out the embedded bytes."""
    files: Mapping[str, str | bytes]
    commands: Sequence[Sequence[str]]
    results: Mapping[str, Path]
    """Where each finished file goes, in order."""

    def shown(self) -> str:
        texts = {name: text for name, text in self.files.items() if name.endswith(".h") and isinstance(text, str)}
        parts = [f"==> {name} <==\n{text}" for name, text in (texts | {self.wrapper: self.wrapper_text(True)}).items()]
        commands = [*self.commands, *(["install", "-D", name, str(path)] for name, path in self.results.items())]
        return "\n".join((*parts, "==> commands <==", *map(shlex.join, commands)))

    def run(self) -> None:
        """Nothing reaches its place unless every command has succeeded, and each file appears by a rename."""
        with writing(), tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            for name in (self.wrapper, *self.files, *self.results):
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            for name, content in {self.wrapper: self.wrapper_text(False), **self.files}.items():
                Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)
            for command in self.commands:
                done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
                if done.returncode:
                    said = (done.stdout + done.stderr).decode(errors="replace").strip()
                    raise ToolchainError(f"`{shlex.join(command)}` failed with status {done.returncode}:\n{said}")
            _install({Path(folder, name): path for name, path in self.results.items()})


def _install(places: Mapping[Path, Path]) -> None:
    partials = {path: path.with_name(f".{os.urandom(8).hex()}.partial") for path in places.values()}
    try:
        for source, path in places.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, partials[path])
        for path, partial in partials.items():
            partial.replace(path)
    finally:
        for partial in filter(os.path.exists, partials.values()):
            partial.unlink()
