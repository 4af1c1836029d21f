"""Device linking: CUDA texts become relocatable units, and the units of one architecture become one cubin."""

from __future__ import annotations

import codecs
import functools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tilewright.cuda import elf, jitlink
from tilewright.cuda.architecture import Architecture
from tilewright.cuda.binary import Binary, Compiler, Resources
from tilewright.cuda.jitlink import Input, LinkError
from tilewright.cuda.nvrtc import Nvrtc

_GLOBAL_BINDING = 1
_IN_DEVICE_MEMORY = 0x20 | 0x80  # global or constant
_RELOCATABLE = re.compile(r"--?(dc|device-c|(rdc|relocatable-device-code)([= ](true|false))?)")
_TAKES_A_PATH = ("-include", "--pre-include", "-I", "--include-path", "-D", "--define-macro", "-o")


class Flags(NamedTuple):
    """Options spelt as for nvcc, with those that concern linking set apart."""

    compile: tuple[str, ...]
    files: tuple[str, ...]
    lto: bool

    @staticmethod
    def of(words: Sequence[str]) -> Flags:
        rest, files, lto = [], [], False
        for before, word in zip(("", *words), words):
            if re.fullmatch(r"--?(dlto|lto|dlink-time-opt)", word):
                lto = True
            elif word.endswith(".cu") and not word.startswith("-") and before not in _TAKES_A_PATH:
                files.append(word)
            elif not (_RELOCATABLE.fullmatch(word) or _RELOCATABLE.fullmatch(f"{before}={word}")):
                rest.append(word)
        return Flags(tuple(rest), tuple(files), lto)


class SourceFile(NamedTuple):
    """A user's .cu file."""

    name: str
    text: str
    flags: tuple[str, ...]

    @staticmethod
    def read(path: str | os.PathLike[str], flags: Sequence[str]) -> SourceFile:
        file = Path(os.path.abspath(os.path.expanduser(path)))
        try:
            data = file.read_bytes()
        except OSError as error:
            raise LinkError(f"cannot read {file}, which is to be linked: {error.strerror}") from None
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16", "replace") if is_wide else os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
        return SourceFile(file.name, text, ("-I", str(file.parent), *flags))


class Unit(NamedTuple):
    """One text as relocatable code. The cubin is there even beside LTO-IR, because only its symbols can be read."""

    name: str
    cubin: bytes
    lto_ir: bytes = b""
    log: str = ""


class _NvrtcForLto(Nvrtc):
    """Gives LTO-IR in the cubin's place."""

    def _fetch(self, program: object, what: str) -> bytes:
        return super()._fetch(program, "LTOIR" if what == "CUBIN" else what)  # type: ignore[arg-type]


_for_lto = functools.cache(_NvrtcForLto)


def _undefined(names: Iterable[str], where: str) -> LinkError:
    listed = ", ".join(f"'{jitlink.readable(name)}'" for name in names)
    return LinkError(
        f"{where} uses the device variable {listed}, which nothing defines", fix="link the .cu file that does"
    )


def compile_whole(compiler: Compiler, source: SourceFile, arch: Architecture) -> Binary:
    """With nothing to link, the compiler would turn an `extern` variable into zeros, and only warn."""
    binary = compiler.compile(source.text, arch, source.flags, name=source.name)
    if declared := re.findall(r"extern declaration of the entity (\S+) is treated as a static", binary.log):
        names = (found["name"] for found in elf.variables(binary.cubin) if jitlink.readable(found["name"]) in declared)
        if used := [name for name in names if len(re.findall(rf"\b{name}\b", binary.ptx)) > 1]:
            raise _undefined(used, source.name)
    return binary


def compile_unit(compiler: Compiler, source: SourceFile, arch: Architecture, lto: bool) -> Unit:
    if lto and (compiler.kind != "nvrtc" or compiler.version < (12, 0)):
        raise LinkError(f"link-time optimisation needs NVRTC 12.0 or later, not {compiler}")
    flags = [*source.flags, "-rdc=true"]
    binary = compiler.compile(source.text, arch, flags, name=source.name)
    if not lto:
        return Unit(source.name, binary.cubin, log=binary.log)
    lto_ir = _for_lto(compiler.path).compile(source.text, arch, [*flags, "-dlto"], name=source.name).cubin
    return Unit(source.name, binary.cubin, lto_ir, binary.log)


@dataclass(frozen=True)
class Linked(Binary):
    @cached_property
    def resources(self) -> dict[str, Resources]:
        """A kernel takes as many registers as the greediest function that it calls, which only the cubin shows."""
        counts, reported = elf.registers(self.cubin), Binary(self.cubin, self.log).resources
        return {name: replace(used, registers=counts.get(name, used.registers)) for name, used in reported.items()}


def distinct(units: Iterable[Unit]) -> list[Unit]:
    """A file that several kernels or objects bring along is linked once."""
    return list({unit.cubin: unit for unit in units}.values())


def _check_symbols(units: Sequence[Unit]) -> None:
    """nvJitLink goes on with either of two definitions, and under LTO makes up a variable that has none."""
    homes: dict[str, Unit] = {}
    faults = []
    for unit in units:
        for symbol in elf.symbols(unit.cubin):
            is_strong = symbol.section and symbol.info >> 4 == _GLOBAL_BINDING
            if is_strong and (first := homes.setdefault(symbol.name, unit)) is not unit:
                faults.append(f"'{jitlink.readable(symbol.name)}' is defined in both {first.name} and {unit.name}")
    if faults:
        fix = "keep one definition and declare it `extern` elsewhere, or make each `static` or `inline`"
        raise LinkError("cannot link device code with duplicate symbols", "\n".join(faults), fix)
    defined = {
        symbol.name for unit in units for symbol in elf.symbols(unit.cubin) if symbol.section and symbol.info >> 4
    }
    for unit in units:
        wanted = (
            symbol.name for symbol in elf.symbols(unit.cubin) if symbol.other & _IN_DEVICE_MEMORY and not symbol.section
        )
        if missing := [name for name in wanted if name not in defined]:
            raise _undefined(missing, unit.name)


def link(compiler: Compiler, units: Iterable[Unit], arch: Architecture, *, ptx: bool = False) -> Linked:
    """Units that have LTO-IR are optimised together. PTX can be had only if all do."""
    _check_symbols(units := distinct(units))
    if ptx and (plain := [unit.name for unit in units if not unit.lto_ir]):
        raise LinkError(f"PTX for {arch} needs link-time optimisation, but {plain[0]} was compiled without")
    inputs = [
        Input(jitlink.LTO_IR, unit.name, unit.lto_ir) if unit.lto_ir else Input(jitlink.CUBIN, unit.name, unit.cubin)
        for unit in units
    ]
    linker = jitlink.find_linker(compiler)
    cubin, log = linker.link(inputs, arch)
    text = linker.link(inputs, arch, ptx=True)[0].decode(errors="replace") if ptx else ""
    return Linked(cubin, "\n".join((*(unit.log for unit in units if not unit.lto_ir), log)), text)
