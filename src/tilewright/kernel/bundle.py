"""`tilewright.load`: a bundle's kernels, called from Python with no compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tilewright.aot import loading, manifest
from tilewright.aot.contents import describe
from tilewright.cuda import driver
from tilewright.kernel import torch_op
from tilewright.runtime import targets


def load(folder: str | os.PathLike[str]) -> Bundle:
    """Reads and verifies what `tilewright.export` or `tilewright build` wrote. It does not touch a GPU yet."""
    folder = Path(os.path.expanduser(folder))
    return Bundle(loading.read(folder.parent if folder.name == manifest.FILE else folder))


class LoadedKernel:
    """Called like the kernel that was exported, on device arrays."""

    def __init__(self, code: loading.Code, name: str) -> None:
        self._dispatcher = code.dispatcher(name)
        self._signature, self._identity = self._dispatcher.signature, code.identity
        self._is_traced, self._token = torch_op.tracing_test(), torch_op.enrol(self)

    def __call__(self, *args: Any) -> Any:
        """Checks the arguments and runs. Returns None, the one output, or a list of the outputs."""
        if self._is_traced():
            return torch_op.call(self._token, args)
        return self._dispatcher.entry(args)

    def bind(self, *args: Any) -> Callable[[], Any]:
        """Checks the arguments and allocates the outputs once. Each call of the result runs, and returns those."""
        return self._dispatcher.bind(args)

    def __copy__(self) -> LoadedKernel:
        return self

    def __deepcopy__(self, memo: object) -> LoadedKernel:
        return self

    def __repr__(self) -> str:
        return f"<loaded kernel {self._signature['name']}({', '.join(p['name'] for p in self._signature['params'])})>"


class DeviceBytes:
    """A device variable. It has the CUDA array interface, so `torch.as_tensor` gives a view of it."""

    def __init__(self, address: int, size_bytes: int) -> None:
        layout = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False)}
        self.__cuda_array_interface__ = {"version": 3, **layout}


class Bundle:
    """Its kernels are `bundle.name` and `bundle["name"]`, and iterating gives their names."""

    def __init__(self, code: loading.Code) -> None:
        self._code = code
        self._kernels = {name: LoadedKernel(code, name) for name in code.contents["kernels"]}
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

    def __deepcopy__(self, memo: object) -> Bundle:
        return self

    def __repr__(self) -> str:
        return f"<bundle of {', '.join(self) or 'no kernels'} for {describe(self._code.contents['choices'])}>"

    def variable(self, name: str, device: int | None = None) -> DeviceBytes:
        """A device variable's bytes on a GPU, by default the current one."""
        return DeviceBytes(
            *self._code.variable(name, targets.current_device() if device is None else driver.Device(device))
        )
