"""Unpacks and merges archives so that no file and no link leads outside its folder."""

from __future__ import annotations

import filecmp
import lzma
import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from tilewright.diagnostics import ToolchainError


def _inside(folder: Path, name: str) -> Path:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ToolchainError(f"the archive's path {name!r} escapes its folder")
    return folder / name


def unpack(archive: Path, folder: Path) -> Path:
    """Returns the folder that holds bin, lib and include: NVIDIA wraps them in one named after the archive."""
    folder.mkdir()
    links: dict[Path, str] = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                path = _inside(folder, member.name)
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if member.issym():
                    links[path] = member.linkname
                elif member.islnk():
                    os.link(_inside(folder, member.linkname), path)
                elif member.isfile() and (content := members.extractfile(member)):
                    with path.open("wb") as output:
                        shutil.copyfileobj(content, output, 1 << 20)
                    path.chmod(0o755 if member.mode & 0o100 else 0o644)
                elif not member.isdir():
                    raise ToolchainError(f"the archive's {member.name!r} is not a file, a folder or a link")
    except (tarfile.TarError, lzma.LZMAError, zlib.error, EOFError) as error:
        raise ToolchainError(f"it is not a readable tar archive: {error}") from None
    # Links come last, and every parent is a real folder by now, so nothing is ever written through one.
    for path, target in links.items():
        if os.path.lexists(path):
            raise ToolchainError(
                f"the archive's {str(path.relative_to(folder))!r} is both a link and a path with files"
            )
        path.symlink_to(target)
    tops = list(folder.iterdir())
    if len(tops) == 1 and _is_folder(tops[0]) and tops[0].name not in ("bin", "include", "lib", "lib64", "nvvm"):
        folder = tops[0]
    check_links(folder)
    return folder


def check_links(folder: Path) -> None:
    """Each link must stay inside, wherever the folder is moved."""
    root = os.path.realpath(folder)
    for parent, folders, files in os.walk(root):
        for path in filter(os.path.islink, (os.path.join(parent, name) for name in folders + files)):
            name, target = os.path.relpath(path, root), os.readlink(path)
            as_written = PurePosixPath(os.path.normpath(os.path.join(os.path.dirname(name), target)))
            if as_written.parts[:1] in (("/",), ("..",)) or not Path(os.path.realpath(path)).is_relative_to(root):
                raise ToolchainError(f"the archive's link {name!r} to {target!r} escapes its folder")


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() and second.is_symlink() and os.readlink(first) == os.readlink(second)
    return filecmp.cmp(first, second, shallow=False)


def merge(source: Path, destination: Path, inner: Path = Path()) -> None:
    """Moves one component's files in among the others'."""
    for path in sorted((source / inner).iterdir()):
        name = inner / path.name
        if not os.path.lexists(destination / name):
            path.rename(destination / name)
        elif _is_folder(path) and _is_folder(destination / name):
            merge(source, destination, name)
        elif not _same(path, destination / name):
            raise ToolchainError(f"its {name} differs from another component's")
