"""`tilewright archs`."""

from typing import Annotated, Any

import typer

from tilewright import cuda
from tilewright.cli.output import JsonFlag, print_json, print_table
from tilewright.cuda.records import dotted

SETTINGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}  # for nvcc's -gencode and -arch


def archs(
    context: typer.Context,
    architectures: Annotated[
        list[str] | None,
        typer.Argument(help="A list such as '8.0;9.0a+PTX', '80-real', 'Hopper', 'native' or 'all-major'."),
    ] = None,
    release: Annotated[
        str | None, typer.Option("--cuda", help="Only what this CUDA release builds, such as 12.8.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="With --cuda: check for this host, such as aarch64-linux.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List GPU architectures, or check a list of them and spell it for nvcc, CMake and PyTorch."""
    if host and not release:
        raise typer.BadParameter("it needs --cuda too", param_hint="--host")
    if architectures == ["-h"]:
        print(context.get_help())
        return
    text = " ".join(architectures or [])
    report: dict[str, Any] = {}
    targets: list[cuda.Target] = []
    if release:
        configuration = cuda.configure(release, text or "default", host=host)
        targets = list(configuration.targets)
        report |= _describe_release(configuration)
    elif architectures:
        targets = cuda.parse_architectures(text)
    entries = [entry for entry in cuda.capabilities() if not release or entry.is_supported(release)]
    if text:
        entries = list(dict.fromkeys(cuda.capability(target.arch) for target in targets))
    if targets:
        report["targets"], report["nvcc"] = list(map(str, targets)), cuda.nvcc_flags(targets)
        report["cmake"], report["torch"] = cuda.cmake_architectures(targets), cuda.torch_arch_list(targets)
    rows = [_describe(entry) for entry in entries]
    if as_json:
        print_json({**report, "capabilities": rows})
        return
    print_table(["capability", "name", "CUDA", "suffixes", "shared KiB", "features"], map(_table_row, rows))
    if report:
        print()
    for key, value in report.items():
        print(f"{key.replace('_', ' '):<14}{' '.join(value) if isinstance(value, list) else value}")


def _describe_release(configuration: cuda.Configuration) -> dict[str, Any]:
    release = configuration.release
    return {
        "cuda": str(release),
        "system": configuration.system,
        "driver_floor": cuda.driver_floor(release.version),
        "gcc": "{} to {}".format(*release.gcc),
        "clang": "{} to {}".format(*release.clang),
        "supported": cuda.supported_capabilities(release.version),
        "default": cuda.default_capabilities(release.version),
    }


def _describe(entry: cuda.Capability) -> dict[str, Any]:
    releases = {name: getattr(entry, name) for name in ("first", "last", "default_until")}
    return {
        "capability": str(entry),
        **{name: value for name, value in vars(entry).items() if name != "version"},
        **{name: value and dotted(value) for name, value in releases.items()},
        "suffixes": {suffix: dotted(entry.first_release(suffix)) for suffix in entry.suffixes},
    }


def _table_row(row: dict[str, Any]) -> list[str]:
    features = [*row["features"], *(f"{name}(a)" for name in row["suffix_features"].get("a", ()))]
    return [
        row["capability"],
        row["name"] + (" Jetson" if row["jetson"] else ""),
        f"{row['first']} to {row['last']}" if row["last"] else f"{row['first']} on",
        " ".join(row["suffixes"]),
        f"{row['shared_kib_per_block']} of {row['shared_kib_per_sm']}",
        " ".join(features),
    ]
