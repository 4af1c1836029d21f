"""Architecture lists: reading them as people type them, writing them for build tools, and what runs where."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.cuda import driver, queries
from tilewright.cuda.architecture import Architecture, architecture
from tilewright.cuda.records import Capability, ConfigurationError, Version, VersionLike, dotted
from tilewright.diagnostics import ToolchainError, suggest


@dataclass(frozen=True, slots=True)
class Target:
    """An architecture, and whether to build a cubin for it, PTX, or both."""

    arch: Architecture
    cubin: bool = True
    ptx: bool = False

    def __str__(self) -> str:
        if not self.cubin:
            return self.arch.name.replace("sm_", "compute_")
        return f"{self.arch}+PTX" if self.ptx else self.arch.name


TargetsLike = str | float | Architecture | Target | Iterable[str | float | Version | Architecture | Target]
_KEYWORDS = ("native", "all", "all-major", "default")


def parse_architectures(text: TargetsLike, release: VersionLike | None = None) -> list[Target]:
    """Reads a list in PyTorch's, CMake's or nvcc's spelling. The result is sorted and has no repeats.

    `release` decides what names such as "all" stand for, and every target must then be one that it builds.
    """
    targets, faults = read_targets(text, None if release is None else queries.release(release).version)
    if faults:
        raise ConfigurationError("cannot use this architecture list", faults)
    return targets


def read_targets(text: TargetsLike, release: Version | None) -> tuple[list[Target], list[str]]:
    """The targets that could be read, and a fault for each that could not or that the release cannot build."""
    merged: dict[tuple[Version, str], Target] = {}
    faults = []
    for word in _words(text):
        try:
            for target in [word] if isinstance(word, Target) else _read_word(word, release):
                earlier = merged.get(key := (target.arch.capability, target.arch.suffix), target)
                merged[key] = Target(target.arch, target.cubin or earlier.cubin, target.ptx or earlier.ptx)
        except ToolchainError as error:
            faults.append(error.message + (f" ({error.fix})" if error.fix else ""))
    if not merged and not faults:
        faults.append("it names no architecture")
    targets = [merged[key] for key in sorted(merged)]
    if release:
        faults += filter(None, (_out_of_range(target.arch, release) for target in targets))
    return targets, list(dict.fromkeys(faults))


def _out_of_range(arch: Architecture, release: Version) -> str | None:
    entry = queries.capability(arch)
    if release < (first := entry.first_release(arch.suffix)):
        return f"{arch} is too new for CUDA {dotted(release)}: it needs {dotted(first)} or later"
    if entry.last and release > entry.last:
        return f"{arch} is too old for CUDA {dotted(release)}: the last release that builds it is {dotted(entry.last)}"
    return None


def _words(items: Any) -> Iterator[str | Target]:
    for item in items if queries.is_list(items) else [items]:
        if isinstance(item, Target | Architecture):
            yield item if isinstance(item, Target) else Target(item)
            continue
        text = re.sub(
            "[\u2010-\u2015]",
            "-",
            unicodedata.normalize("NFKC", dotted(item) if isinstance(item, tuple) else str(item)).lower(),
        )
        text = re.sub(r"\s*(\+|-(?=\s*(?:real|virtual|major)))\s*", r"\1", text)
        text = re.sub(r"\b(sm|compute)\s+(?=\d)", r"\1_", text)
        text = re.sub(r"\b(ada[ _-]*)?lovelace\b", "ada", text)
        # In nvcc's "-gencode arch=compute_80,code=sm_80" only the code says what is built.
        text = re.sub(r"--?(gencode|generate-code)\b=?|\barch=\w+\s*,\s*code=|--?(gpu-)?arch(itecture)?\b=?", " ", text)
        yield from filter(None, re.split("[\\s;,\\\\'\"\\[\\]()\u2018-\u201d\ufeff]+", text))


def _read_word(word: str, release: Version | None) -> list[Target]:
    name, modifier = re.findall(r"^(.*?)(\+ptx|-real|-virtual|)$", word)[0]
    if re.search(r"\d", name):
        # CMake's bare number means a cubin and PTX; PyTorch's dotted one and nvcc's sm_ mean a cubin.
        virtual, bare = name.startswith("compute"), bool(re.fullmatch(r"\d+[a-z]?", name))
        targets = [Target(architecture(name), cubin=not virtual, ptx=virtual or bare)]
    else:
        targets = _read_name(name, release)
    if modifier == "+ptx":
        return [*targets[:-1], replace(targets[-1], ptx=True)]
    if modifier:
        return [Target(target.arch, cubin=modifier == "-real", ptx=modifier == "-virtual") for target in targets]
    return targets


def _read_name(name: str, release: Version | None) -> list[Target]:
    version = release or queries.releases()[-1].version
    if name == "native":
        try:
            gpus = [driver.Device(ordinal).architecture for ordinal in range(driver.device_count())]
        except ToolchainError as error:
            raise ConfigurationError(f"'native' means the visible GPUs, but {error.message}") from None
        return [Target(architecture(arch.limited_to(version).name)) for arch in gpus]
    desktop = [entry for entry in queries.capabilities() if entry.is_supported(version) and not entry.jetson]
    groups: dict[str, list[Capability]] = {
        "all": desktop,
        "all-major": [entry for entry in desktop if entry.version[1] == 0 or entry is desktop[0]],
        "default": [entry for entry in desktop if entry.is_default(version)],
    }
    for entry in queries.capabilities():
        groups.setdefault(entry.name.lower() + ("+tegra" if entry.jetson else ""), []).append(entry)
    if not groups.get(name):
        fix = suggest(name, [*_KEYWORDS, *groups]) or "`tilewright archs` lists the known ones"
        raise ConfigurationError(f"unknown architecture {name!r}", fix=fix)
    members = [entry for entry in groups[name] if entry.is_supported(version)] or groups[name]
    return [Target(architecture(str(entry)), ptx=entry is members[-1] and not entry.jetson) for entry in members]


def _number(target: Target) -> str:
    return target.arch.name.removeprefix("sm_")


def nvcc_flags(targets: TargetsLike) -> list[str]:
    return [
        f"-gencode=arch=compute_{_number(target)},code={code}_{_number(target)}"
        for target in parse_architectures(targets)
        for code in ["sm"] * target.cubin + ["compute"] * target.ptx
    ]


def cmake_architectures(targets: TargetsLike) -> str:
    """A value for CMAKE_CUDA_ARCHITECTURES."""
    return ";".join(
        _number(target) + ("-real" if not target.ptx else "" if target.cubin else "-virtual")
        for target in parse_architectures(targets)
    )


def torch_arch_list(targets: TargetsLike) -> str:
    """A value for TORCH_CUDA_ARCH_LIST. It cannot ask for PTX alone, so such a target gets a cubin too."""
    return ";".join(
        dotted(target.arch.capability) + target.arch.suffix + "+PTX" * target.ptx
        for target in parse_architectures(targets)
    )


def _same_family(built: Capability, gpu: Capability) -> bool:
    same_kind = bool(built.jetson) == bool(gpu.jetson)
    return same_kind and built.version[0] == gpu.version[0] and built.version <= gpu.version


def _cubin_runs(target: Target, gpu: Capability) -> bool:
    built = queries.capability(target.arch)
    return target.cubin and (built.version == gpu.version if target.arch.suffix == "a" else _same_family(built, gpu))


def _ptx_runs(target: Target, gpu: Capability) -> bool:
    if target.arch.suffix:
        return target.ptx and _cubin_runs(Target(target.arch), gpu)
    return target.ptx and target.arch.capability <= gpu.version


def best_target(targets: TargetsLike, gpu: queries.CapabilityLike) -> Target | None:
    """What a GPU should load: the newest and most specific cubin that runs on it, else such PTX, else None."""
    entry, candidates = queries.capability(gpu), parse_architectures(targets)
    usable = [Target(target.arch) for target in candidates if _cubin_runs(target, entry)]
    usable = usable or [Target(target.arch, cubin=False, ptx=True) for target in candidates if _ptx_runs(target, entry)]
    return max(usable, key=lambda t: (t.arch.capability, t.arch.suffix == "a", t.arch.suffix == "f"), default=None)


def runs_on(targets: TargetsLike, gpu: queries.CapabilityLike) -> bool:
    """Whether a binary built for these targets runs on a GPU."""
    return best_target(targets, gpu) is not None
