"""`tilewright inspect`."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli import scripts
from tilewright.diagnostics import TilewrightError

if TYPE_CHECKING:
    from tilewright.kernel.compiled import JITKernel

_NAME_ONE = "name one with --kernel 'make(1024)', or for an eager function --kernel 'add.compile(n=1024)'"


def inspect(
    file: Annotated[Path, typer.Argument(help="A Python script that makes kernels.", exists=True, dir_okay=False)],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments, after `--`.")] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(metavar="EXPRESSION", help="Only import the script, and inspect this, such as 'matmul(1024)'."),
    ] = None,
    arch: Annotated[str | None, typer.Option(help="By default the kernel's target, the GPU's, or sm_90a.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write one self-contained page here.", dir_okay=False)] = None,
) -> None:
    """Run a script, and show what the compiler makes of each of its kernels. It needs no GPU."""
    from tilewright import report
    from tilewright.runtime import targets

    targets.read_target(arch)  # a misspelt one should not cost a run of the script
    page = html and html.expanduser().absolute()  # the script may change folder
    if page:
        _check_writable(page)
    with _as_module(file, "__inspected__" if kernel else "__main__", arguments or []) as module:
        found = _named(module, kernel) if kernel else _made_by(module)
    distinct = {(each._builder.fingerprint, each._target): each for each in found}.values()
    inspections = [report.inspect(each._builder, targets.choose(arch, each._target)) for each in distinct]
    print("\n\n\n".join(map(report.as_text, inspections)))
    if page:
        try:
            page.write_text(report.as_page(inspections), encoding="utf-8")
        except OSError as error:
            raise TilewrightError(f"cannot write {html}: {error.strerror}") from None
        print(f"wrote {html}", file=sys.stderr)


def _check_writable(page: Path) -> None:
    """In `inspect a.py --html b.py`, a script has taken the place of a page's name."""
    if not page.parent.is_dir():
        raise TilewrightError(f"cannot write {page}: there is no folder {page.parent}")
    if page.suffix.lower() not in (".html", ".htm") and page.is_file() and page.stat().st_size:
        with contextlib.suppress(OSError), page.open("rb") as stream:
            if not stream.read(64).startswith(b"<!doctype html>"):
                fix = "name the page to write, as in --html page.html"
                raise TilewrightError(f"--html would overwrite {page}, which is not a page", fix=fix)


@contextlib.contextmanager
def _as_module(file: Path, name: str, arguments: list[str]) -> Iterator[ModuleType]:
    """An empty module, in the surroundings that Python gives a script."""
    module, before = ModuleType(name), (sys.path[:], sys.modules["__main__"])
    module.__file__ = os.path.abspath(file)
    sys.modules[name] = module
    sys.path.insert(0, str(file.resolve().parent))
    try:
        with scripts.running([str(file), *arguments]):
            yield module
    finally:
        sys.path[:], sys.modules["__main__"] = before


def _run(module: ModuleType) -> str | None:
    """Says why the script stopped early, if it did."""
    assert module.__file__
    try:
        exec(compile(Path(module.__file__).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except TilewrightError:
        raise
    except SystemExit as leaving:
        return f"the script exited with {leaving.code!r}" if leaving.code else None
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
        ]
        return f"the script stopped{f' at line {lines[-1]}' if lines else ''} with {type(error).__name__}: {error}"
    return None


def _made_by(module: ModuleType) -> list[JITKernel]:
    """The kernels that it makes before it ends or fails, as one that wants a GPU will; else those that it could."""
    from tilewright.ir.program import Program
    from tilewright.kernel import compiled
    from tilewright.kernel.jit import JITFunction

    made: list[JITKernel] = []
    compiled.collectors.append(made)
    try:
        failure = _run(module)
    finally:
        compiled.collectors.pop()
    candidates = (value for value in vars(module).values() if isinstance(value, Program) or _needs_nothing(value))
    if not (found := made or [_as_kernel(value) for value in list(candidates)]):
        message = f"{failure}, before it made a kernel" if failure else "the script made no kernel"
        has_functions = any(isinstance(value, JITFunction) for value in vars(module).values())
        raise TilewrightError(message, fix=_NAME_ONE if has_functions or not failure else None)
    if failure:
        print(f"warning: {failure}; these are the kernels that it had by then", file=sys.stderr)
    return found


def _needs_nothing(value: object) -> bool:
    from tilewright.kernel.jit import JITFunction

    if not isinstance(value, JITFunction):
        return False
    return all(p.default is not p.empty for p in value.signature.parameters.values())


def _named(module: ModuleType, expressions: list[str]) -> list[JITKernel]:
    if failure := _run(module):
        print(f"warning: {failure}", file=sys.stderr)
    found = []
    for expression in expressions:
        try:
            value = eval(expression, vars(module))
        except TilewrightError:
            raise
        except Exception as error:
            raise TilewrightError(f"--kernel {expression} fails with {type(error).__name__}: {error}") from None
        found.append(_as_kernel(value))
    return found


def _as_kernel(value: Any) -> JITKernel:
    from tilewright.ir.program import Program
    from tilewright.kernel.compiled import JITKernel
    from tilewright.kernel.jit import JITFunction

    if isinstance(value, JITFunction | Program):
        return value.compile() if isinstance(value, JITFunction) else JITKernel(value)
    if not isinstance(value, JITKernel):
        raise TilewrightError(f"--kernel gives a value of type {type(value).__name__}, not a kernel", fix=_NAME_ONE)
    return value
