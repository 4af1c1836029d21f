"""nvJitLink through ctypes, and the choice of a copy that fits a compiler."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.cuda import discovery
from tilewright.cuda.architecture import Architecture
from tilewright.cuda.binary import CompileError, Compiler
from tilewright.cuda.records import dotted
from tilewright.diagnostics import ToolchainError

CUBIN, LTO_IR = 1, 3


class LinkError(CompileError):
    """Device code could not be linked."""


class Input(NamedTuple):
    kind: int
    name: str
    data: bytes


class JitLink:
    """One nvJitLink library. Releases before 12.3 do not report their version, and count as 12.0."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise ToolchainError(f"cannot be loaded: {str(error).removeprefix(path + ': ')}") from None
        major, minor = c_uint(12), c_uint(0)
        if hasattr(self._library, "nvJitLinkVersion"):
            self._library.nvJitLinkVersion(byref(major), byref(minor))
        self.version = (major.value, minor.value)
        self.identity = f"nvjitlink-{dotted(self.version)}-{os.path.isfile(path) and os.path.getsize(path)}"
        self._symbol("Create")

    def _symbol(self, name: str) -> Any:
        for spelling in (f"nvJitLink{name}", f"__nvJitLink{name}_12_0"):
            if hasattr(self._library, spelling):
                return self._library[spelling]
        raise ToolchainError(f"has no symbol nvJitLink{name}")

    def _fetch(self, handle: c_void_p, what: str) -> bytes:
        size = c_size_t()
        if self._symbol(f"Get{what}Size")(handle, byref(size)) or not size.value:
            return b""
        buffer = ctypes.create_string_buffer(size.value + 1)  # a log's size may leave out its final zero
        return b"" if self._symbol(f"Get{what}")(handle, buffer) else buffer.raw[:-1]

    def _create(self, words: Sequence[str]) -> tuple[int, c_void_p]:
        handle, array = c_void_p(), (c_char_p * len(words))(*map(os.fsencode, words))
        return self._symbol("Create")(byref(handle), len(words), array), handle

    @functools.cached_property
    def _without_cache(self) -> list[str]:
        """With its cache on, it may start the driver, as NVRTC does. Old releases have no cache, and no such option."""
        status, handle = self._create(["-arch=sm_80", "-no-cache"])
        if not status:
            self._symbol("Destroy")(byref(handle))
        return [] if status else ["-no-cache"]

    def link(self, inputs: Sequence[Input], arch: Architecture, *, ptx: bool = False) -> tuple[bytes, str]:
        """The cubin or the PTX, and the log."""
        words = [f"-arch={arch}", *["-ptx"] * ptx]
        words += ["-lto", "-Xptxas=-v", "-verbose"] * any(part.kind == LTO_IR for part in inputs)
        status, handle = self._create([*words, *self._without_cache])
        if status:  # and the handle is left alone, since 12.4 crashes in destroying it
            raise LinkError(f"nvJitLink {dotted(self.version)} refused {' '.join(words)} with error {status}")
        try:
            for kind, name, data in inputs:
                status = status or self._symbol("AddData")(handle, kind, data, c_size_t(len(data)), os.fsencode(name))
            status = status or self._symbol("Complete")(handle)
            errors, notes = (
                self._fetch(handle, what).rstrip(b"\0").decode(errors="replace") for what in ("ErrorLog", "InfoLog")
            )
            failed = status or re.search(r"^(error|fatal)\s*:", errors, re.MULTILINE)  # some errors set no status
            if failed or not (linked := self._fetch(handle, "LinkedPtx" if ptx else "LinkedCubin")):
                names = ", ".join(part.name for part in inputs)
                raise LinkError(f"cannot link {names} for {arch}", readable(errors) or f"nvJitLink error {status}")
            return linked.rstrip(b"\0") if ptx else linked, errors + notes
        finally:
            self._symbol("Destroy")(byref(handle))


def readable(text: str) -> str:
    """With C++ symbols spelt as in the source, if this machine has a C++ library to ask."""

    def demangled(found: re.Match[str]) -> str:
        try:
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        except (OSError, AttributeError):
            return found[0]
        demangle.restype = c_void_p
        if not (address := demangle(found[0].encode(), None, None, None)):
            return found[0]
        name = ctypes.string_at(address).decode()
        ctypes.CDLL(None).free(c_void_p(address))
        return name

    return re.sub(r"\b_Z\w+", demangled, text)


_open = functools.cache(JitLink)


def _candidates(compiler: Compiler) -> Iterator[str]:
    name = f"libnvJitLink.so.{max(compiler.version[0], 12)}"
    home = Path(compiler.path).resolve().parent
    folders = [home, home.parent / "lib64", home.parent / "lib"]
    folders += [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    folders += [Path(file).parent for place in discovery.nvrtc_places() for file in place.files if os.sep in file]
    yield from dict.fromkeys(str(folder.absolute() / name) for folder in folders if (folder / name).is_file())
    yield name


def find_linker(compiler: Compiler) -> JitLink:
    """The first copy that is of the compiler's major release and no older, since it must read that one's output."""
    named = os.path.expanduser(os.environ.get("TILEWRIGHT_NVJITLINK", "").strip())
    major, passed_over = max(compiler.version[0], 12), []
    for path in [named] if named else _candidates(compiler):
        try:
            linker = _open(path)
        except ToolchainError as error:
            passed_over.append(f"\n  - {path}: {error.message}")
            continue
        if linker.version >= compiler.version or (linker.version == (12, 0) and compiler.version < (12, 3)):
            return linker
        passed_over.append(f"\n  - {path}: release {dotted(linker.version)} is too old")
    package = "nvidia-nvjitlink" + "-cu12" * (major == 12)
    fix = f'pip install "{package}>={dotted(max(compiler.version, (12, 0)))},<{major + 1}"'
    raise ToolchainError(
        f"linking device code needs an nvJitLink that fits {compiler}; tried:{''.join(passed_over)}",
        fix="correct or unset TILEWRIGHT_NVJITLINK" if named else fix,
    )
