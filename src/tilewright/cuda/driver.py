"""The CUDA driver: devices, modules, launches, memory, events and tensor maps.

Device addresses and streams are plain integers; stream 0 is the default stream.
"""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cached_property
from typing import Any

from tilewright._records import Value
from tilewright.cuda import libcuda
from tilewright.cuda.architecture import Architecture, fullest
from tilewright.cuda.libcuda import DriverError as DriverError
from tilewright.cuda.libcuda import library
from tilewright.diagnostics import ToolchainError

NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE = 100, 201, 400


def call(name: str, *arguments: object) -> None:
    """Calls the driver, by the name that cuda.h gives, and raises DriverError if it fails.

    The calls in libcuda._SIGNATURES take plain integers; for any other, wrap 64-bit values in ctypes types.
    """
    library().call(name, *arguments)


def function(name: str) -> Any:
    """The raw ctypes function, with no argtypes, for hot paths. Give its result to `check` when it is not 0."""
    return library().start().resolve(name)


def check(status: int, action: str) -> None:
    library().check(status, action)


def installed() -> bool:
    """Whether the driver's library loads. This does not start CUDA."""
    try:
        return bool(library())
    except ToolchainError:
        return False


def available() -> bool:
    """Whether there is a GPU to run on. This starts CUDA."""
    try:
        return device_count() > 0
    except ToolchainError:
        return False


def is_initialised() -> bool:
    """Whether something in this process has started CUDA and it has a GPU. This loads and starts nothing."""
    count = c_int()
    try:
        return libcuda.is_loaded() and library().typed("cuDeviceGetCount")(byref(count)) == 0 and count.value > 0
    except ToolchainError:
        return False


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver was made for. This does not start CUDA."""
    return library().version


def device_count() -> int:
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return count.value


def current_device() -> Device:
    """The device of this thread's context, or device 0 when it has none."""
    ordinal = c_int()
    status = library().start().typed("cuCtxGetDevice")(byref(ordinal))
    if status != INVALID_CONTEXT:
        check(status, "cuCtxGetDevice")
    return Device(ordinal.value)


class Device:
    """One GPU and its primary context, which PyTorch and CuPy use too. There is one object for each GPU."""

    ordinal: int
    _library: libcuda.Library
    _handle: int

    def __new__(cls, ordinal: int = 0) -> Device:
        owner, ordinal = library(), operator.index(ordinal)
        with libcuda.lock:
            if ordinal not in owner.devices:
                if not 0 <= ordinal < (count := device_count()):
                    raise ToolchainError(f"there is no GPU {ordinal}: this process sees {count}")
                self, handle = super().__new__(cls), c_int()
                owner.call("cuDeviceGet", byref(handle), ordinal)
                self.ordinal, self._library, self._handle = ordinal, owner, handle.value
                owner.devices[ordinal] = self
            return owner.devices[ordinal]

    def __repr__(self) -> str:
        return f"Device({self.ordinal})"

    def attribute(self, number: int) -> int:
        value = c_int()
        self._library.call("cuDeviceGetAttribute", byref(value), number, self._handle)
        return value.value

    @cached_property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self._library.call("cuDeviceGetName", text, len(text), self._handle)
        return text.value.decode(errors="replace")

    @cached_property
    def capability(self) -> tuple[int, int]:
        return self.attribute(75), self.attribute(76)

    @cached_property
    def architecture(self) -> Architecture:
        return fullest(self.capability)

    @cached_property
    def sm_count(self) -> int:
        return self.attribute(16)

    @cached_property
    def l2_bytes(self) -> int:
        return self.attribute(38)

    @cached_property
    def supports_cooperative_launch(self) -> bool:
        return bool(self.attribute(95))

    @cached_property
    def memory_bytes(self) -> int:
        size = c_size_t()
        self._library.call("cuDeviceTotalMem", byref(size), self._handle)
        return size.value

    @cached_property
    def context(self) -> int:
        """The primary context, retained for the life of the process."""
        handle = c_void_p()
        self._library.call("cuDevicePrimaryCtxRetain", byref(handle), self._handle)
        return handle.value or 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current. Another that was current comes back after; a thread that had none keeps this."""
        before = c_void_p()
        self._library.call("cuCtxGetCurrent", byref(before))
        if before.value is None:
            self._library.call("cuCtxSetCurrent", self.context)
        if before.value in (None, self.context):
            yield
            return
        self._library.call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            self._library.call("cuCtxPopCurrent", byref(before))

    def call(self, name: str, *arguments: object) -> None:
        """A driver call with this device's context current."""
        with self.current():
            self._library.call(name, *arguments)

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for one stream, or for all."""
        if stream is None:
            self.call("cuCtxSynchronize")
        else:
            self.call("cuStreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        """Whether work on this stream is being recorded into a graph, and not run."""
        status = c_int()
        self.call("cuStreamIsCapturing", stream, byref(status))
        return status.value != 0

    def load(self, image: bytes) -> Module:
        """Loads a cubin, a fatbin or PTX."""
        handle = c_void_p()
        self.call("cuModuleLoadData", byref(handle), bytes(image))
        return Module(self, handle.value or 0)

    def allocate(self, size_bytes: int, stream: int | None = None) -> int:
        """Uninitialised memory; ordered on `stream` if one is given, which a graph can capture. No bytes give 0."""
        address = c_uint64()
        if size_bytes and stream is None:
            self.call("cuMemAlloc", byref(address), size_bytes)
        elif size_bytes:
            self.call("cuMemAllocAsync", byref(address), size_bytes, stream)
        return address.value

    def free(self, address: int, stream: int | None = None) -> None:
        if address and stream is None:
            self.call("cuMemFree", address)
        elif address:
            self.call("cuMemFreeAsync", address, stream)

    def memset(self, address: int, byte: int, size_bytes: int, stream: int = 0) -> None:
        if size_bytes:
            self.call("cuMemsetD8Async", address, byte, size_bytes, stream)

    def copy(self, destination: int, source: int, size_bytes: int, stream: int = 0) -> None:
        if size_bytes:
            self.call("cuMemcpyDtoDAsync", destination, source, size_bytes, stream)

    def write(self, address: int, data: bytes) -> None:
        """Copies from the host, on the default stream, and waits until the bytes have arrived."""
        if data := bytes(data):
            self.call("cuMemcpyHtoD", address, data, len(data))
            self.synchronize(0)

    def read(self, address: int, size_bytes: int) -> bytes:
        """Copies to the host, after the work on the default stream."""
        buffer = ctypes.create_string_buffer(size_bytes)
        if size_bytes:
            self.call("cuMemcpyDtoH", buffer, address, size_bytes)
        return buffer.raw


class Module(Value):
    """Loaded code. It stays until `unload`, because a captured graph may outlive every Python reference to it."""

    device: Device
    handle: int

    def function(self, name: str) -> Function:
        handle = c_void_p()
        self.device.call("cuModuleGetFunction", byref(handle), self.handle, name.encode())
        return Function(self.device, handle.value or 0, name)

    def variable(self, name: str) -> tuple[int, int]:
        """The address and size of a __device__ variable."""
        address, size = c_uint64(), c_size_t()
        self.device.call("cuModuleGetGlobal", byref(address), byref(size), self.handle, name.encode())
        return address.value, size.value

    def unload(self) -> None:
        self.device.call("cuModuleUnload", self.handle)


class FunctionAttribute(IntEnum):
    MAX_THREADS_PER_BLOCK = 0
    STATIC_SHARED_BYTES = 1
    LOCAL_BYTES = 3
    REGISTERS = 4
    MAX_DYNAMIC_SHARED_BYTES = 8
    SHARED_CARVEOUT_PERCENT = 9
    NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14


class LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute."""

    COOPERATIVE, CLUSTER_SIZE, PROGRAMMATIC_SERIALIZATION = 2, 4, 6
    _fields_ = (("id", c_uint), ("_padding", c_uint), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(
    grid: Sequence[int],
    block: Sequence[int],
    shared_bytes: int = 0,
    stream: int = 0,
    *,
    cooperative: bool = False,
    cluster: Sequence[int] | None = None,
    programmatic: bool = False,
) -> LaunchConfig:
    """A configuration for cuLaunchKernelEx, which keeps its attributes alive. `programmatic` is the last of them."""

    def three(extents: Sequence[int]) -> tuple[int, ...]:
        if len(extents) > 3 or not all(0 <= extent < 2**32 for extent in extents):
            raise ToolchainError(f"a launch takes up to three extents of 32 bits, not {tuple(extents)}")
        return (*extents, 1, 1, 1)[:3]

    wanted = {
        LaunchAttribute.COOPERATIVE: (1,) if cooperative else (),
        LaunchAttribute.CLUSTER_SIZE: three(cluster) if cluster else (),
        LaunchAttribute.PROGRAMMATIC_SERIALIZATION: (1,) if programmatic else (),
    }
    attributes = [LaunchAttribute(number, 0, value) for number, value in wanted.items() if value]
    array = (LaunchAttribute * len(attributes))(*attributes) if attributes else None
    return LaunchConfig(three(grid), three(block), shared_bytes, stream, array, len(attributes))


class Function(Value):
    """A kernel in a loaded module."""

    device: Device
    handle: int
    name: str

    def attribute(self, which: FunctionAttribute) -> int:
        value = c_int()
        self.device.call("cuFuncGetAttribute", byref(value), which, self.handle)
        return value.value

    def set_attribute(self, which: FunctionAttribute, value: int) -> None:
        self.device.call("cuFuncSetAttribute", self.handle, which, value)

    def allow_shared_bytes(self, shared_bytes: int) -> None:
        """Lets launches ask for this much dynamic shared memory."""
        if shared_bytes > self.attribute(FunctionAttribute.MAX_DYNAMIC_SHARED_BYTES):
            self.set_attribute(FunctionAttribute.MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def blocks_per_sm(self, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks one SM holds at once."""
        count = c_int()
        self.allow_shared_bytes(shared_bytes)
        self.device.call(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", byref(count), self.handle, threads, shared_bytes
        )
        return count.value

    def resident_clusters(self, config: LaunchConfig) -> int:
        """How many clusters of this configuration the whole GPU holds at once."""
        count = c_int()
        self.allow_shared_bytes(config.shared_bytes)
        self.device.call("cuOccupancyMaxActiveClusters", byref(count), self.handle, byref(config))
        return count.value

    def launch(self, config: LaunchConfig, *arguments: Any) -> None:
        """The plain, slow way to launch. Each argument is a ctypes value, or the bytes of a structure."""
        values = [ctypes.create_string_buffer(bytes(argument)) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(addressof, values))
        self.allow_shared_bytes(config.shared_bytes)
        self.device.call("cuLaunchKernelEx", byref(config), self.handle, pointers if values else None, None)


class Event:
    """A point in a stream, to wait for or to time from."""

    def __init__(self, device: Device, *, timing: bool = True) -> None:
        handle = c_void_p()
        device.call("cuEventCreate", byref(handle), 0 if timing else 2)
        self.device, self.handle = device, handle.value or 0
        weakref.finalize(self, device._library.typed("cuEventDestroy"), self.handle).atexit = False

    def record(self, stream: int = 0) -> None:
        self.device.call("cuEventRecord", self.handle, stream)

    def synchronize(self) -> None:
        self.device.call("cuEventSynchronize", self.handle)

    def hold(self, stream: int) -> None:
        """Makes later work on `stream` wait for this event."""
        self.device.call("cuStreamWaitEvent", stream, self.handle, 0)

    def milliseconds_since(self, start: Event) -> float:
        """Waits for this event first."""
        elapsed = c_float()
        self.synchronize()
        self.device.call("cuEventElapsedTime", byref(elapsed), start.handle, self.handle)
        return elapsed.value


class PointerAttributes(Value):
    """`memory` is "device", "managed" or "host" (pinned)."""

    ordinal: int
    memory: str


def pointer_attributes(address: int) -> PointerAttributes | None:
    """Where an address lives, or None if CUDA does not know it."""
    values = {2: c_uint(), 8: c_uint(), 9: c_int()}  # memory type, is managed, device ordinal
    numbers = (c_int * 3)(*values)
    call("cuPointerGetAttributes", 3, numbers, (c_void_p * 3)(*map(addressof, values.values())), c_uint64(address))
    if not values[2].value:
        return None
    memory = "managed" if values[8].value else "host" if values[2].value == 1 else "device"
    return PointerAttributes(values[9].value, memory)


# The driver's number and the bytes of each element type. Any other type moves as the unsigned integer of its size.
TENSOR_MAP_TYPES = {
    **{"uint8": (0, 1), "uint16": (1, 2), "uint32": (2, 4), "int32": (3, 4), "uint64": (4, 8), "int64": (5, 8)},
    **{"float16": (6, 2), "float32": (7, 4), "float64": (8, 8), "bfloat16": (9, 2), "tfloat32": (11, 4)},
    **{"int8": (0, 1), "bool": (0, 1), "float8_e4m3fn": (0, 1), "float8_e5m2": (0, 1), "int16": (1, 2)},
    "float8_e8m0fnu": (0, 1),
}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}


def tensor_map_encoder(
    dtype: str,
    dims: Sequence[int],
    stride_bytes: Sequence[int],
    box: Sequence[int],
    *,
    swizzle_bytes: int = 0,
    l2_promotion_bytes: int = 128,
    fill_nan: bool = False,
) -> Callable[[int], bytes]:
    """Gives the 128 bytes of a tiled CUtensorMap for an address.

    Extents go innermost first, and the innermost stride is left out.
    """
    rank = len(dims)

    def request() -> str:
        shape = f"dims {tuple(dims)}, strides {tuple(stride_bytes)} bytes, box {tuple(box)}"
        return f"a {dtype} tensor map with {shape} and swizzle {swizzle_bytes}"

    known = dtype in TENSOR_MAP_TYPES and swizzle_bytes in _SWIZZLES and l2_promotion_bytes in _PROMOTIONS
    if not known or len(box) != rank or len(stride_bytes) != rank - 1:
        raise ToolchainError(f"cannot describe {request()}")
    type_number, element_bytes = TENSOR_MAP_TYPES[dtype]
    shape = (
        *((c_uint64 * rank)(*dims), (c_uint64 * rank)(*stride_bytes)),
        *((c_uint * rank)(*box), (c_uint * rank)(*[1] * rank), 0),
        *(_SWIZZLES[swizzle_bytes], _PROMOTIONS[l2_promotion_bytes], int(fill_nan)),
    )
    owner = library().start()
    encode_tiled, room = owner.typed("cuTensorMapEncodeTiled"), ctypes.c_ubyte * 256
    # Drivers up to CUDA 13.1 set a bit that is only safe for tensors of 128 KiB or more.
    span_bytes = dims[0] * element_bytes + sum((dim - 1) * stride for dim, stride in zip(dims[1:], stride_bytes))
    needs_mending = owner.version <= (13, 1) and span_bytes < 128 * 1024

    def encode(address: int) -> bytes:
        storage = room()
        aligned = -(-addressof(storage) // 128) * 128
        status = encode_tiled(aligned, type_number, rank, address, *shape)
        if status == INVALID_CONTEXT and (where := pointer_attributes(address)):  # a thread that has not used CUDA yet
            with Device(where.ordinal).current():
                status = encode_tiled(aligned, type_number, rank, address, *shape)
        if status:
            owner.check(status, f"cuTensorMapEncodeTiled of {request()}, at {address:#x},")
        if needs_mending:
            c_uint64.from_address(aligned + 8).value &= ~(1 << 21)
        return ctypes.string_at(aligned, 128)

    return encode
