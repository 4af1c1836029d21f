"""Plain questions about capabilities, releases and systems, answered from the database."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from tilewright.cuda.architecture import Architecture, architecture
from tilewright.cuda.database import database, unknown
from tilewright.cuda.records import Capability, ConfigurationError, Release, Version, VersionLike, dotted, parse_version

CapabilityLike = str | int | float | Version | Architecture | Capability


def is_list(value: object) -> bool:
    """Whether it holds several architectures. (8, 6), as PyTorch gives a GPU's capability, is one."""
    is_pair = isinstance(value, tuple) and list(map(type, value)) == [int, int] and value[1] < 10
    return isinstance(value, Iterable) and not isinstance(value, str) and not is_pair


def capabilities() -> list[Capability]:
    return list(database().capabilities.values())


def capability(name: CapabilityLike) -> Capability:
    return name if isinstance(name, Capability) else database().capabilities[architecture(name).capability]


def releases() -> list[Release]:
    return list(database().releases.values())


def release(version: VersionLike) -> Release:
    known, wanted = database().releases, parse_version(version)
    if wanted not in known:
        raise ConfigurationError(f"unknown CUDA release {dotted(wanted)} (known: {', '.join(map(dotted, known))})")
    return known[wanted]


def supported_capabilities(version: VersionLike) -> list[str]:
    """What a release can build for, oldest first, as "7.5"."""
    wanted = release(version).version
    return [str(entry) for entry in capabilities() if entry.is_supported(wanted)]


def default_capabilities(version: VersionLike) -> list[str]:
    """What is worth building for with a release: no Jetson, and nothing long obsolete."""
    wanted = release(version).version
    return [str(entry) for entry in capabilities() if entry.is_default(wanted)]


def driver_floor(version: VersionLike) -> str:
    """The oldest Linux driver that loads this release's cubins."""
    return database().series[release(version).version[0]].driver_floor


def supports_host_compiler(version: VersionLike, family: str, compiler_version: int | VersionLike) -> bool:
    """Whether the release's nvcc accepts this "gcc" or "clang". Only the major version counts."""
    entry = release(version)
    ranges = {"gcc": entry.gcc, "g++": entry.gcc, "clang": entry.clang, "clang++": entry.clang}
    if family.strip().lower() not in ranges:
        raise ConfigurationError(unknown("host compiler", family, ranges))
    oldest, newest = ranges[family.strip().lower()]
    return oldest <= parse_version(compiler_version)[0] <= newest


def host_system(name: str | None = None) -> str:
    """A host as "x86_64-linux": this machine, or `name` in any usual spelling, such as "arm64" or "linux/amd64"."""
    text = (name or f"{os.uname().machine}-{sys.platform}").strip().lower()
    for alias, usual in (("amd64|x86-64|x64", "x86_64"), ("arm64|sbsa", "aarch64"), ("powerpc64le", "ppc64le")):
        text = re.sub(alias, usual, text)
    words = set(re.split(r"[-/ ]+", text)) - {"gnu", "unknown", "pc"}
    hosts = dict.fromkeys(host for system in database().systems.values() for host in system.hosts)
    for host in hosts:
        if set(host.split("-")) in (words, words | {"linux"}):
            return host
    raise ConfigurationError(unknown("host", text, hosts))


def hosts_of(system: str) -> list[str]:
    """The hosts on which a redistributable system's archives work."""
    systems = database().systems
    if system not in systems:
        raise ConfigurationError(unknown("redistributable system", system, systems))
    return list(systems[system].hosts)


def redistributable_system(version: VersionLike, host: str | None = None, gpus: Iterable[CapabilityLike] = ()) -> str:
    """NVIDIA's name for a host. On Arm it depends on whether the GPUs are Jetsons with archives of their own."""
    wanted, host = release(version).version, host_system(host)
    listed: Any = gpus if is_list(gpus) else [gpus]
    jetsons = {capability(gpu).jetson for gpu in listed}
    fitting = {
        name: system
        for name, system in database().systems.items()
        if host in system.hosts and not system.portable and wanted <= (system.last or wanted)
        if not system.jetson_only or name in jetsons
    }
    if not fitting:
        raise ConfigurationError(f"CUDA {dotted(wanted)} has no redistributables for {host}")
    return max(fitting, key=lambda name: fitting[name].jetson_only)


def archive_url(relative_path: str = "", product: str = "cuda") -> str:
    """Where NVIDIA serves a file that a product's manifest names."""
    products = database().products
    if product not in products:
        raise ConfigurationError(unknown("product", product, products))
    return f"{products[product].url.rstrip('/')}/{relative_path}"
