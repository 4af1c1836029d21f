"""A CUDA release, a host and a list of architectures, checked against each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tilewright.cuda import queries
from tilewright.cuda.database import database
from tilewright.cuda.records import Capability, ConfigurationError, Release, VersionLike
from tilewright.cuda.targets import Target, TargetsLike, read_targets

Result = TypeVar("Result")


@dataclass(frozen=True)
class Configuration:
    """A combination that can be built. `system` is NVIDIA's name for the host."""

    release: Release
    targets: tuple[Target, ...]
    host: str
    system: str


def configure(
    release: VersionLike, architectures: TargetsLike = "default", *, host: str | None = None
) -> Configuration:
    """Checks a combination, and raises one ConfigurationError with all its faults."""
    faults: list[str] = []

    def attempt(step: Callable[[], Result]) -> Result | None:
        try:
            return step()
        except ConfigurationError as error:
            faults.extend(error.faults)
            return None

    entry, machine = attempt(lambda: queries.release(release)), attempt(lambda: queries.host_system(host))
    targets, list_faults = read_targets(architectures, entry.version if entry else None)
    gpus = list(dict.fromkeys(queries.capability(target.arch) for target in targets))
    faults += [*list_faults, *_jetson_faults(gpus, machine)]
    system = attempt(lambda: queries.redistributable_system(release, machine, gpus)) if entry and machine else None
    if faults or not (entry and machine and system):
        raise ConfigurationError("this CUDA configuration cannot work", faults)
    return Configuration(entry, tuple(targets), machine, system)


def _jetson_faults(gpus: list[Capability], host: str | None) -> Iterator[str]:
    for gpu in gpus:
        if not gpu.jetson:
            continue
        system = database().systems[gpu.jetson]
        if host and host not in system.hosts:
            yield f"{gpu} is a Jetson, which needs the host {' or '.join(system.hosts)}, not {host}"
        if system.jetson_only and (others := [str(other) for other in gpus if other.jetson != gpu.jetson]):
            yield f"{gpu} is a Jetson with libraries of its own, and cannot be mixed with {', '.join(others)}"
