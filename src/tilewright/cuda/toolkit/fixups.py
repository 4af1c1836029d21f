"""What is done to one component's files after they are unpacked, and before they join the toolkit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tilewright.cuda.configuration import Configuration
from tilewright.cuda.database import database
from tilewright.diagnostics import ToolchainError

Fixup = Callable[[Path, Configuration], None]


def _link(path: Path, target: str) -> None:
    if not path.exists() and not path.is_symlink():
        path.symlink_to(target)


def link_nvrtc(folder: Path, configuration: Configuration) -> None:
    """Gives NVRTC and its builtins the names by which they are loaded, which a repacked archive may have lost."""
    release = configuration.release
    for name in (database().series[release.version[0]].nvrtc_library, f"libnvrtc-builtins.so.{release}"):
        if not (files := sorted(folder.glob(f"lib*/{name}*"))):
            raise ToolchainError(f"the archive has no lib/{name}, so it is not NVRTC {release}")
        _link(files[0].with_name(name), files[0].name)


def link_lib64(folder: Path, configuration: Configuration) -> None:
    """nvcc.profile looks for libraries in lib64, and the archives put them in lib."""
    if not (folder / "lib64").exists():
        (folder / "lib").mkdir(exist_ok=True)
        _link(folder / "lib64", "lib")


def link_driver_stub(folder: Path, configuration: Configuration) -> None:
    """A linker that follows a library's dependencies asks for the stub by its soname."""
    for stub in folder.glob("lib*/stubs/libcuda.so"):
        _link(stub.with_name("libcuda.so.1"), stub.name)


_fixups: dict[str, list[Fixup]] = {
    "cuda_nvrtc": [link_nvrtc],
    "cuda_nvcc": [link_lib64],
    "cuda_cudart": [link_driver_stub],
}


def add_fixup(component: str, fixup: Fixup) -> None:
    """Runs `fixup(folder, configuration)` on this component, after the others, in each toolkit resolved later."""
    _fixups.setdefault(component, []).append(fixup)


def short_name(component: str) -> str:
    """What people call a component: nvcc for cuda_nvcc, cublas for libcublas."""
    return component.strip().lower().replace("-", "_").removeprefix("cuda_").removeprefix("lib")


def fixups_of(component: str, extra: Mapping[str, Fixup | Sequence[Fixup]]) -> tuple[Fixup, ...]:
    return tuple(
        fixup
        for name, given in (*_fixups.items(), *extra.items())
        if short_name(name) == short_name(component)
        for fixup in ([given] if callable(given) else given)
    )
