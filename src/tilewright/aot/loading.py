"""Reads and verifies a bundle's folder, and puts its code on GPUs."""

from __future__ import annotations

import functools
import os
import threading
from pathlib import Path
from typing import NoReturn, cast

from tilewright.aot import manifest
from tilewright.aot.contents import NO_VARIANT, BundleError, Choice, Contents, Kernel, describe, guards_of
from tilewright.cuda import driver, fatbin
from tilewright.diagnostics import suggest
from tilewright.runtime import binding, plan
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.plan import Guards, Plan, Signature

_SHARED_BYTES_PER_BLOCK = 97
_opened: dict[str, Code] = {}


def read(folder: Path) -> Code:
    """As with a shared library, reading the same bundle twice gives the same code and the same variables."""
    if not os.path.exists(folder / manifest.FILE):
        fix = "pass the folder that `tilewright.export` or `tilewright build` wrote"
        raise BundleError(f"there is no bundle in {folder}: it has no {manifest.FILE}", fix=fix)
    record, fatbins = manifest.read(folder), {}
    for module, checksum in record["fatbin_checksums"].items():
        fatbins[module] = manifest.read_file(file := folder / manifest.fatbin_path(module))
        if manifest.checksum(fatbins[module]) != checksum:
            raise BundleError(f"{file} is damaged: its checksum does not match", fix=manifest.REBUILD)
    identity = f"{record['checksum']} {folder.resolve()}"
    return _opened.setdefault(identity, Code(identity, folder, cast(Contents, record), fatbins))


class Code:
    """Each fatbin is loaded once on a device, so that its kernels share its variables."""

    def __init__(self, identity: str, folder: Path, contents: Contents, fatbins: dict[str, bytes]) -> None:
        self.identity, self.folder, self.contents, self._fatbins = identity, folder, contents, fatbins
        self._loaded: dict[tuple[driver.Device, str], driver.Module] = {}
        self._lock = threading.Lock()

    def dispatcher(self, name: str) -> Dispatcher:
        kernel = self.contents["kernels"][name]
        signature = kernel["signature"]
        return Dispatcher(signature, functools.partial(self._variant, kernel), functools.partial(_on_host, signature))

    def variable(self, name: str, device: driver.Device) -> tuple[int, int]:
        """Its address and its size."""
        modules = self.contents["modules"]
        homes = {key: module for module, held in modules.items() for key in held["variables"]}
        if name not in homes:
            raise BundleError(f"the bundle in {self.folder} has no device variable {name!r}", fix=suggest(name, homes))
        return self._module(device, homes[name]).variable(modules[homes[name]]["variables"][name]["name"])

    def _choice(self, device: driver.Device) -> Choice:
        number, choices = 10 * device.capability[0] + device.capability[1], self.contents["choices"]
        for choice in choices:
            if choice["lowest"] <= number <= choice["highest"]:
                return choice
        raise BundleError(
            f"the bundle in {self.folder} was built for {describe(choices)}, but {device.name} is sm_{number}",
            fix=f"export it with sm_{number} among its architectures, or with PTX for an older one (sm_80+PTX)",
        )

    def _module(self, device: driver.Device, name: str) -> driver.Module:
        with self._lock:
            if (device, name) not in self._loaded:
                image = fatbin.payloads(self._fatbins[name])[self.contents["choices"].index(self._choice(device))]
                self._loaded[device, name] = device.load(image)
            return self._loaded[device, name]

    def _variant(self, kernel: Kernel, device: driver.Device, met: Guards) -> tuple[Plan, driver.Module]:
        variants = kernel["variants"][self._choice(device)["arch"]]
        if not (found := next((v["plan"] for v in variants if plan.implies(met, guards_of(v))), None)):
            raise binding.refuse(kernel["signature"], NO_VARIANT)
        needed = max((step["shared_bytes"] for step in plan.launches(found["steps"])), default=0)
        if needed > (limit := device.attribute(_SHARED_BYTES_PER_BLOCK)):
            raise BundleError(
                f"{kernel['signature']['name']} needs {needed} bytes of shared memory, and {device.name} has {limit}",
                fix="export it for sm_{}{} too, with tiles that fit".format(*device.capability),
            )
        return found, self._module(device, kernel["module"])


def _on_host(signature: Signature, call: binding.Call) -> NoReturn:
    fix = "move them to a GPU; a bundle holds no program for the interpreter"
    raise binding.refuse(signature, "an exported kernel needs device arrays, but these are on the cpu", fix)
