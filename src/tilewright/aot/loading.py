"""`tilewright.load`: a bundle's kernels, called from Python with no compiler."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, cast

from tilewright.aot import manifest
from tilewright.aot.contents import BundleError, Choice, Contents, Kernel, describe, guards_of
from tilewright.cuda import driver, fatbin
from tilewright.diagnostics import suggest
from tilewright.runtime import binding, plan, targets
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.plan import Guards, Plan

_SHARED_BYTES_PER_BLOCK = 97


def load(folder: str | os.PathLike[str]) -> Bundle:
    """Reads and verifies what `tilewright.export` or `tilewright build` wrote. It does not touch a GPU yet."""
    folder = Path(os.path.expanduser(folder))
    folder = folder.parent if folder.name == manifest.FILE else folder
    if not os.path.exists(folder / manifest.FILE):
        fix = "pass the folder that `tilewright.export` or `tilewright build` wrote"
        raise BundleError(f"there is no bundle in {folder}: it has no {manifest.FILE}", fix=fix)
    record, fatbins = manifest.read(folder), {}
    for module, checksum in record["fatbin_checksums"].items():
        fatbins[module] = manifest.read_file(file := folder / manifest.fatbin_path(module))
        if manifest.checksum(fatbins[module]) != checksum:
            raise BundleError(f"{file} is damaged: its checksum does not match", fix=manifest.REBUILD)
    return Bundle(_Code(folder, cast(Contents, record), fatbins))


class _Code:
    """Each fatbin is loaded once on a device, so that its kernels share its variables."""

    def __init__(self, folder: Path, contents: Contents, fatbins: dict[str, bytes]) -> None:
        self.folder, self.contents, self._fatbins = folder, contents, fatbins
        self._loaded: dict[tuple[driver.Device, str], driver.Module] = {}
        self._lock = threading.Lock()

    def choice(self, device: driver.Device) -> Choice:
        number, choices = 10 * device.capability[0] + device.capability[1], self.contents["choices"]
        for choice in choices:
            if choice["lowest"] <= number <= choice["highest"]:
                return choice
        raise BundleError(
            f"the bundle in {self.folder} was built for {describe(choices)}, but {device.name} is sm_{number}",
            fix=f"export it with sm_{number} among its architectures, or with PTX for an older one (sm_80+PTX)",
        )

    def module(self, device: driver.Device, name: str) -> driver.Module:
        with self._lock:
            if (device, name) not in self._loaded:
                image = fatbin.payloads(self._fatbins[name])[self.contents["choices"].index(self.choice(device))]
                self._loaded[device, name] = device.load(image)
            return self._loaded[device, name]


class LoadedKernel:
    """Called like the kernel that was exported, on device arrays."""

    def __init__(self, code: _Code, kernel: Kernel) -> None:
        self._code, self._kernel, self._signature = code, kernel, kernel["signature"]
        self._dispatcher = Dispatcher(self._signature, self._variant, self._on_host)

    def __call__(self, *args: Any) -> Any:
        """Checks the arguments and runs. Returns None, the one output, or a list of the outputs."""
        return self._dispatcher.entry(args)

    def bind(self, *args: Any) -> Callable[[], Any]:
        """Checks the arguments and allocates the outputs once. Each call of the result runs, and returns those."""
        return self._dispatcher.bind(args)

    def __repr__(self) -> str:
        return f"<loaded kernel {self._signature['name']}({', '.join(p['name'] for p in self._signature['params'])})>"

    def _variant(self, device: driver.Device, met: Guards) -> tuple[Plan, driver.Module]:
        variants = self._kernel["variants"][self._code.choice(device)["arch"]]
        if not (found := next((v["plan"] for v in variants if plan.implies(met, guards_of(v))), None)):
            raise binding.refuse(self._signature, "it needs tensors and rows on 16-byte boundaries, and sizes above 0")
        needed = max((step["shared_bytes"] for step in plan.launches(found["steps"])), default=0)
        if needed > (limit := device.attribute(_SHARED_BYTES_PER_BLOCK)):
            raise BundleError(
                f"{self._signature['name']} needs {needed} bytes of shared memory, and {device.name} has {limit}",
                fix="export it for sm_{}{} too, with tiles that fit".format(*device.capability),
            )
        return found, self._code.module(device, self._kernel["module"])

    def _on_host(self, call: binding.Call) -> NoReturn:
        fix = "move them to a GPU; a bundle holds no program for the interpreter"
        raise binding.refuse(self._signature, "an exported kernel needs device arrays, but these are on the cpu", fix)


class DeviceBytes:
    """A device variable. It has the CUDA array interface, so `torch.as_tensor` gives a view of it."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (size_bytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


class Bundle:
    """Its kernels are `bundle.name` and `bundle["name"]`, and iterating gives their names."""

    def __init__(self, code: _Code) -> None:
        self._code = code
        self._kernels = {name: LoadedKernel(code, kernel) for name, kernel in code.contents["kernels"].items()}
        vars(self).update(self._kernels)

    def __getitem__(self, name: str) -> LoadedKernel:
        if name not in self._kernels:
            raise KeyError(self._missing(name))
        return self._kernels[name]

    def __getattr__(self, name: str) -> LoadedKernel:
        raise AttributeError(name if name.startswith("_") else self._missing(name))

    def _missing(self, name: str) -> str:
        return f"the bundle in {self._code.folder} has no kernel {name!r}; it has {', '.join(self) or 'none'}"

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __repr__(self) -> str:
        return f"<bundle of {', '.join(self) or 'no kernels'} for {describe(self._code.contents['choices'])}>"

    def variable(self, name: str, device: int | None = None) -> DeviceBytes:
        """A device variable's bytes on a GPU, by default the current one."""
        modules = self._code.contents["modules"]
        homes = {key: module for module, held in modules.items() for key in held["variables"]}
        if name not in homes:
            message = f"the bundle in {self._code.folder} has no device variable {name!r}"
            raise BundleError(message, fix=suggest(name, homes))
        gpu = targets.current_device() if device is None else driver.Device(device)
        symbol = modules[homes[name]]["variables"][name]["name"]
        return DeviceBytes(*self._code.module(gpu, homes[name]).variable(symbol))
