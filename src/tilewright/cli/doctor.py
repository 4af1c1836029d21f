"""`tilewright doctor`."""

import platform
from dataclasses import asdict
from typing import Annotated

import typer
from rich.text import Text

from tilewright._version import __version__
from tilewright.cli.output import JsonFlag, console, print_json
from tilewright.cuda import parse_architecture
from tilewright.cuda.diagnosis import Diagnosis, Trial, diagnose
from tilewright.diagnostics import TilewrightError

_STYLES = {"chosen": "green", "passed over": "yellow", "note": "yellow", "error": "red"}


def doctor(
    arch: Annotated[str, typer.Option(help="What to compile for when there is no GPU.")] = "sm_90a",
    as_json: JsonFlag = False,
) -> None:
    """Check the driver, the GPUs and the compilers with a real compile and launch, and say how to fix each problem."""
    from tilewright.runtime import targets

    report = diagnose(parse_architecture(arch).name)
    for read_setting in (targets.forced, targets.simulated):
        try:
            read_setting()
        except TilewrightError as error:
            report.add("error", error)
    if as_json:
        print_json({"ok": report.ok, "tilewright": __version__, "python": platform.python_version(), **asdict(report)})
    else:
        _print(report)
    raise typer.Exit(0 if report.ok else 1)


def _line(label: str, text: str, indent: int = 0) -> None:
    heading = (" " * indent + label.ljust(13 - indent // 2) + " ", _STYLES.get(label, "bold"))
    console().print(Text.assemble(heading, text.replace("\n", "\n" + " " * len(heading[0]))), soft_wrap=True)


def _print(report: Diagnosis) -> None:
    _line("Tilewright", f"{__version__}, Python {platform.python_version()}")
    _line("Driver", f"CUDA {report.driver_cuda} ({report.driver_library})" if report.driver_cuda else "none")
    for gpu in report.gpus:
        size = f"{gpu.sm_count} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
        _line(f"GPU {gpu.ordinal}", f"{gpu.name}, capability {gpu.capability}, {size}")
    listed = set()
    for trial in report.trials:
        print()
        _line(trial.architecture, "no GPU" if trial.gpu is None else f"GPU {trial.gpu}")
        if trial.architecture not in listed:
            _print_compilers(trial)
            listed.add(trial.architecture)
        _line("compile", "ok" if trial.compiled else "failed", 2)
        tried = trial.compiled and trial.gpu is not None
        _line("launch", "ok" if trial.launched else "failed" if tried else "not tried", 2)
    for problem in report.problems:
        print()
        _line(problem.severity, problem.problem)
        if problem.fix:
            _line("fix", problem.fix)


def _print_compilers(trial: Trial) -> None:
    for found in trial.compilers:
        if found.path:
            name = f"{found.kind} {found.version}" if found.version else found.kind
            _line(found.verdict, f"{name} from {found.place}: {found.path}\n{found.reason}", 2)
    if empty := [found.place for found in trial.compilers if found.kind == "nvrtc" and not found.path]:
        _line("no nvrtc in", ", ".join(empty), 2)
