"""The driver library: opened at first use, with each symbol resolved when it is first called."""

from __future__ import annotations

import ctypes
import os
import threading
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any

from tilewright.cuda.database import database
from tilewright.cuda.records import Version, dotted
from tilewright.diagnostics import ToolchainError

# One letter for each argument: pointer, handle or device address; int; unsigned; size; byte.
_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "z": c_size_t, "b": c_ubyte}
_SIGNATURES = {
    "cuInit": "u",
    "cuDeviceGetName": "pii",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuCtxSetCurrent": "p",
    "cuCtxPushCurrent": "p",
    "cuModuleLoadData": "pp",
    "cuModuleUnload": "p",
    "cuModuleGetFunction": "ppp",
    "cuModuleGetGlobal": "pppp",
    "cuFuncGetAttribute": "pip",
    "cuFuncSetAttribute": "pii",
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": "ppiz",
    "cuOccupancyMaxActiveClusters": "ppp",
    "cuLaunchKernel": "puuuuuuuppp",
    "cuLaunchKernelEx": "pppp",
    "cuMemAlloc": "pz",
    "cuMemAllocAsync": "pzp",
    "cuMemFree": "p",
    "cuMemFreeAsync": "pp",
    "cuMemsetD8": "pbz",
    "cuMemsetD8Async": "pbzp",
    "cuMemsetD32": "puz",
    "cuMemsetD32Async": "puzp",
    "cuMemcpyHtoD": "ppz",
    "cuMemcpyDtoH": "ppz",
    "cuMemcpyDtoDAsync": "ppzp",
    "cuPointerGetAttribute": "pip",
    "cuStreamCreate": "pu",
    "cuStreamDestroy": "p",
    "cuStreamSynchronize": "p",
    "cuStreamIsCapturing": "pp",
    "cuStreamWaitEvent": "ppu",
    "cuEventCreate": "pu",
    "cuEventRecord": "pp",
    "cuEventSynchronize": "p",
    "cuEventElapsedTime": "ppp",
    "cuEventDestroy": "p",
    "cuTensorMapEncodeTiled": "piupppppiiii",
}
# cuda.h renames these by macro: the bare export is an older call with 32-bit sizes or other behaviour.
_SECOND_VERSION = {
    *("cuMemAlloc", "cuMemFree", "cuMemGetInfo", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoDAsync", "cuMemsetD8"),
    *("cuMemsetD32", "cuModuleGetGlobal", "cuDeviceTotalMem", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuDevicePrimaryCtxRelease", "cuStreamDestroy", "cuEventDestroy", "cuStreamBeginCapture"),
}
_OTHER_TARGET = "the binary was built for another GPU or a newer driver; `tilewright doctor` checks the compiler"
_KERNEL_FAULT = "an earlier kernel faulted, and this process cannot use the GPU again; compute-sanitizer finds where"
_FIXES = {
    2: "free some GPU memory, or use smaller tensors",
    3: "a child forked after CUDA started cannot use it; start workers with the 'spawn' method",
    34: "this is the toolkit's link-time stub; take its 'stubs' folder off LD_LIBRARY_PATH",
    100: "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs `--gpus all`",
    200: _OTHER_TARGET,
    209: _OTHER_TARGET,
    222: _OTHER_TARGET,
    700: _KERNEL_FAULT,
    716: _KERNEL_FAULT,
    719: _KERNEL_FAULT,
    720: "a grid that synchronises must be resident all at once; launch fewer blocks",
    803: "the driver's library and kernel module differ in version; reboot, or reinstall the driver",
}


class DriverError(ToolchainError):
    """A driver call failed. `code` is its CUresult."""

    code = 0


class NoDriver(ToolchainError):
    """This machine has no NVIDIA driver."""


class Library:
    """One driver library, and what has been made through it."""

    def __init__(self, path: str) -> None:
        self.path, self.started = path, False
        self.devices: dict[int, Any] = {}
        self._typed: dict[str, Any] = {}
        try:
            self._handle = ctypes.CDLL(path)
        except OSError as error:
            if path != _DEFAULT:
                fix = "correct or unset TILEWRIGHT_DRIVER"
                raise ToolchainError(f"cannot load the driver that TILEWRIGHT_DRIVER names: {error}", fix=fix) from None
            raise NoDriver(
                f"no NVIDIA driver: looked for {path} on the loader path ({error})",
                fix="install the NVIDIA driver (a container needs `--gpus all`), or pass host arrays, which need none",
            ) from None
        number = c_int()
        if not hasattr(self._handle, "cuDriverGetVersion"):
            raise ToolchainError(f"{path} is not an NVIDIA driver: it has no symbol cuDriverGetVersion")
        self.check(self._handle.cuDriverGetVersion(byref(number)), "cuDriverGetVersion")
        self.version: Version = (number.value // 1000, number.value % 1000 // 10)

    def resolve(self, name: str) -> Any:
        """A new ctypes function, which shares no argtypes with any other."""
        try:
            return self._handle[f"{name}_v2" if name in _SECOND_VERSION else name]
        except AttributeError:
            floor = list(database().series.values())[-1].driver_floor
            raise ToolchainError(
                f"the driver ({self.path}, CUDA {dotted(self.version)}) has no symbol {name}",
                fix=f"upgrade the NVIDIA driver, for instance to {floor} or later; `tilewright doctor` checks the rest",
            ) from None

    def typed(self, name: str) -> Any:
        if name not in self._typed:
            resolved = self.resolve(name)
            if letters := _SIGNATURES.get(name.removesuffix("_v2")):
                resolved.argtypes = [_TYPES[letter] for letter in letters]
            self._typed[name] = resolved
        return self._typed[name]

    def start(self) -> Library:
        if not self.started:
            self.check(self.typed("cuInit")(0), "cuInit")
            self.started = True
        return self

    def call(self, name: str, *arguments: object) -> None:
        if status := self.start().typed(name)(*arguments):
            self.check(status, name)

    def check(self, status: int, action: str) -> None:
        if status:
            name, about = self._text("cuGetErrorName", status), self._text("cuGetErrorString", status)
            message = f"{action} failed with {name or 'CUDA error'} ({status}){about and ': '}{about}"
            error = DriverError(message, fix=_FIXES.get(status))
            error.code = status
            raise error

    def _text(self, getter: str, status: int) -> str:
        text = c_char_p()
        if hasattr(self._handle, getter):
            getattr(self._handle, getter)(status, byref(text))
        return (text.value or b"").decode(errors="replace")


_DEFAULT = "libcuda.so.1"
_opened: dict[str, Library] = {}
lock = threading.RLock()


def library_path() -> str:
    return os.path.expanduser(os.environ.get("TILEWRIGHT_DRIVER", "").strip()) or _DEFAULT


def library() -> Library:
    """Opens the driver without starting CUDA."""
    path = library_path()
    if path not in _opened:
        with lock:
            if path not in _opened:
                _opened[path] = Library(path)
    return _opened[path]


def is_loaded() -> bool:
    """Whether anything in this process has opened the driver."""
    try:
        return library_path() in _opened or bool(ctypes.CDLL(library_path(), mode=os.RTLD_NOLOAD))
    except OSError:
        return False
