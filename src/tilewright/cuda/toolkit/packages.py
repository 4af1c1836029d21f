"""The database, a redistrib manifest and a configuration give the set of packages that make a toolkit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.cuda.configuration import Configuration
from tilewright.cuda.database import database, read_json, unknown
from tilewright.cuda.records import ConfigurationError, parse_version
from tilewright.cuda.toolkit.fixups import Fixup, fixups_of, short_name

Manifest = Mapping[str, Any]
ManifestLike = Manifest | str | os.PathLike[str]


@dataclass(frozen=True)
class Package:
    """One component's archive for one system."""

    name: str
    version: str
    license: str
    product: str
    system: str
    relative_path: str
    sha256: str
    size_bytes: int | None
    fixups: tuple[Fixup, ...]


@dataclass(frozen=True)
class Toolkit:
    """Packages by component name, for one configuration."""

    configuration: Configuration
    packages: Mapping[str, Package]


def resolve(
    configuration: Configuration,
    manifests: ManifestLike | Sequence[ManifestLike],
    components: str | Iterable[str] = "cuda_nvrtc",
    *,
    fixups: Mapping[str, Fixup | Sequence[Fixup]] | None = None,
) -> Toolkit:
    """Picks the archives of `components` and of what they need; "all" is every one that the system has.

    Several manifests combine products, such as CUDA and cuDNN. All faults are reported together.
    """
    faults: list[str] = []
    entries: dict[str, tuple[str, Manifest]] = {}
    for given in [manifests] if isinstance(manifests, Mapping | str | os.PathLike) else manifests:
        manifest = given if isinstance(given, Mapping) else read_json(Path(given))
        if not isinstance(manifest, Mapping) or not any(isinstance(entry, Mapping) for entry in manifest.values()):
            raise ConfigurationError("this is not a redistrib manifest: it lists no components")
        product = str(manifest.get("release_product") or "cuda").strip().lower()
        label = manifest.get("release_label")
        if product == "cuda" and label and parse_version(label) != configuration.release.version:
            faults.append(f"the manifest describes CUDA {label}, not {configuration.release}")
        entries |= {name: (product, entry) for name, entry in manifest.items() if isinstance(entry, Mapping)}

    archives = {name: _archive(entry, configuration) for name, (_, entry) in entries.items()}
    by_short_name = {short_name(name): name for name in entries}
    wanted = []
    for word in re.findall(r"[^\s,;]+", components if isinstance(components, str) else " ".join(components)):
        if word.lower() == "all":
            wanted += [name for name in entries if archives[name]]
        elif word in entries or short_name(word) in by_short_name:
            wanted.append(word if word in entries else by_short_name[short_name(word)])
        else:
            faults.append(unknown("component", short_name(word), by_short_name))

    packages: dict[str, Package] = {}
    for name in wanted:  # grows as needs are found
        if needy := database().components.get(name):
            wanted += [need for need in needy.needs if need in entries and need not in wanted]
        if not (found := archives[name]):
            faults.append(f"{name} has no archive for {configuration.system} and CUDA {configuration.release}")
            continue
        (product, entry), (system, archive) = entries[name], found
        path, digest, size = (str(archive.get(field, "")).strip() for field in ("relative_path", "sha256", "size"))
        if not re.fullmatch(r"\w[\w.+-]*", name):
            faults.append(f"{name!r} is not a component's name")
        if not path or path.startswith("/") or ".." in path.split("/") or re.search(r"[:\0]", path):
            faults.append(f"{name}: relative_path {path!r} is not a path inside the mirror")
        if not re.fullmatch(r"[0-9a-fA-F]{64}", digest):
            faults.append(f"{name}: sha256 {digest!r} is not 64 hexadecimal digits, so the archive cannot be verified")
        about = (str(entry.get("version", "")), str(entry.get("license", "")), product, system)
        size_bytes = int(size) if size.isdecimal() else None
        packages[name] = Package(name, *about, path, digest.lower(), size_bytes, fixups_of(name, fixups or {}))
    if faults or not packages:
        raise ConfigurationError("cannot resolve the toolkit", list(dict.fromkeys(faults)) or ["no component is named"])
    return Toolkit(configuration, dict(sorted(packages.items())))


def _archive(entry: Manifest, configuration: Configuration) -> tuple[str, Manifest] | None:
    systems = database().systems.items()
    portable = [name for name, system in systems if system.portable and configuration.host in system.hosts]
    for system in (configuration.system, *portable):
        archive = entry.get(system)
        if isinstance(archive, Mapping) and any(re.fullmatch(r"cuda\d+", key) for key in archive):
            archive = archive.get(f"cuda{configuration.release.version[0]}")
        if isinstance(archive, Mapping):
            return system, archive
    return None
