"""Installs toolkits. Each is built in a hidden folder, and appears when one link is swapped to point at it."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tilewright.cuda.compiler import forget_choices
from tilewright.cuda.discovery import toolkit_folders, toolkit_home
from tilewright.cuda.records import VersionLike, dotted, parse_version
from tilewright.cuda.toolkit.mirror import Mirror, Progress, download
from tilewright.cuda.toolkit.packages import Package, Toolkit
from tilewright.cuda.toolkit.unpacking import check_links, merge, unpack
from tilewright.diagnostics import ToolchainError

_RECEIPT = "tilewright-toolkit.json"
_BUILD = ".tilewright-build-"


@dataclass(frozen=True)
class Installation:
    """An installed toolkit: its folder, and each component's version and sha256."""

    release: str
    folder: Path
    components: Mapping[str, Mapping[str, str]]


def installed() -> list[Installation]:
    """Newest first."""
    found = []
    for folder in toolkit_folders():
        try:
            found.append(Installation(folder=folder, **json.loads((folder / _RECEIPT).read_bytes())))
        except (OSError, ValueError, TypeError):
            continue  # a folder that someone else put there
    return found


def install(
    toolkit: Toolkit, *, mirror: Mirror = None, progress: Progress | None = None, force: bool = False
) -> Installation:
    """Downloads, verifies, fixes up and publishes a toolkit, in place of any earlier one of its release.

    Nothing is done if the same archives are installed, unless `force`. `progress(package, bytes_so_far)` is called
    during downloads. A failure or an interruption leaves what was there before.
    """
    release = str(toolkit.configuration.release)
    link = toolkit_home() / f"cuda-{release}"
    components = {name: {"version": item.version, "sha256": item.sha256} for name, item in toolkit.packages.items()}
    result = Installation(release, link, components)
    with _changing(f"cannot install CUDA {release}") as home:
        if result in installed() and not force:
            return result
        if link.exists() and not link.is_symlink():
            raise ToolchainError(f"{link} exists, and Tilewright did not make it", fix="move it away")
        build = Path(tempfile.mkdtemp(prefix=_BUILD, dir=home))
        build.chmod(home.stat().st_mode & 0o777)
        (root := build / link.name).mkdir()
        for package in toolkit.packages.values():
            with tempfile.TemporaryDirectory(dir=build) as scratch:
                download(package, mirror, Path(scratch, "archive"), progress or (lambda package, count: None))
                _add(package, toolkit, Path(scratch), root)
        check_links(root)
        (root / _RECEIPT).write_text(json.dumps({"release": release, "components": components}, indent=2))
        (build / "link").symlink_to(root.relative_to(home))
        os.replace(build / "link", link)
    return result


def _add(package: Package, toolkit: Toolkit, scratch: Path, root: Path) -> None:
    try:
        folder = unpack(scratch / "archive", scratch / "files")
        for fixup in package.fixups:
            fixup(folder, toolkit.configuration)
        # Every archive has its own LICENSE at the top, and some a README.
        (notices := scratch / "notices" / "share" / "doc" / package.name).mkdir(parents=True)
        for file in [file for file in folder.iterdir() if file.is_file() and not file.is_symlink()]:
            if file.name.upper().startswith(("LICENSE", "EULA", "README", "NOTICE", "THIRD")):
                file.rename(notices / file.name)
        merge(folder, root)
        merge(scratch / "notices", root)
    except ToolchainError as error:
        raise ToolchainError(f"cannot install {package.name}: {error.message}", fix=error.fix) from None


def remove(release: VersionLike) -> Path:
    """Deletes an installed toolkit, and returns where it was."""
    name = dotted(parse_version(release))
    with _changing(f"cannot remove CUDA {name}"):
        present = {installation.release: installation.folder for installation in installed()}
        if name not in present:
            raise ToolchainError(
                f"CUDA {name} is not installed in {toolkit_home()} (there: {', '.join(present) or 'none'})"
            )
        present[name].unlink()
    return present[name]


@contextmanager
def _changing(action: str) -> Iterator[Path]:
    """One process at a time. Builds that no link points at go before and after: a killed process leaves one."""
    home = toolkit_home()
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            _sweep(home)
            try:
                yield home
            finally:
                _sweep(home)
                forget_choices()
    except OSError as error:
        fix = "TILEWRIGHT_TOOLKIT_DIR chooses another folder"
        raise ToolchainError(f"{action} in {home}: {error}", fix=fix) from None


def _sweep(home: Path) -> None:
    live = {folder.resolve().parent for folder in toolkit_folders()}
    for build in home.glob(f"{_BUILD}*"):
        if build.resolve() not in live:
            shutil.rmtree(build, ignore_errors=True)
