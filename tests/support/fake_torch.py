"""CPU tensors that claim to be on a GPU of the stand-in driver, so that the PyTorch fast path runs without one."""

import threading

import pytest

from tilewright.cuda import driver
from tilewright.runtime import arrays, binding, formulas, plan, shortcut
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.storage import storage_dtypes, storage_layout

DEVICES = 2


class FakeCuda:
    def __init__(self, gpu, monkeypatch):
        self.torch = torch = pytest.importorskip("torch")
        self.gpu, self.current_device, self._streams = gpu, 0, threading.local()

        class Tensor(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            is_cuda, is_cpu = True, False

            def get_device(self):
                return self.ordinal

        def staying(method):
            return lambda tensor, *args, **named: self.place(method(tensor, *args, **named), tensor.ordinal)

        for name in ("new_empty", "unsqueeze", "transpose", "__getitem__"):
            setattr(Tensor, name, staying(getattr(torch.Tensor, name)))

        def empty_strided(shape, strides, *, dtype, device):
            return self.place(on_cpu(shape, strides, dtype=dtype), torch.device(device).index)

        def empty_here(shape, strides, dtype):
            return self.place(torch._C._dynamo.guards._empty_strided_cpu(shape, strides, dtype), self.current_device)

        # PyTorch's own code cannot see a faked device, but it can see the class.
        self._kinds = [type("Tensor", (Tensor,), {"ordinal": ordinal}) for ordinal in range(DEVICES)]
        on_cpu = torch.empty_strided
        monkeypatch.setattr(torch, "empty_strided", empty_strided)
        monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", empty_here)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: self.current_device, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self._stream, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", self._is_capturing, raising=False)

    def _is_capturing(self):
        return driver.Device(self.current_device).is_capturing(self._stream(self.current_device))

    def _stream(self, ordinal):
        return getattr(self._streams, "current", 0)

    def use_stream(self, stream):
        self._streams.current = stream

    def place(self, tensor, device=0):
        placed = tensor.as_subclass(self._kinds[device])
        self.gpu.adopt(tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes(), device)
        return placed

    def zeros(self, *shape, dtype="float32", device=0):
        return self.place(self.torch.zeros(shape, dtype=getattr(self.torch, dtype)), device)


@pytest.fixture
def cuda(fake_driver, monkeypatch):
    """Two Hopper cards, and PyTorch made to believe in them."""
    return FakeCuda(fake_driver(devices=["sm_90"] * DEVICES), monkeypatch)


@pytest.fixture
def all_on_gpu(fake_driver, monkeypatch):
    """One Hopper card, on which every tensor claims to be, views and PyTorch's own results too. Gives its driver."""
    torch, gpu = pytest.importorskip("torch"), fake_driver()
    guards, on_cpu = torch._C._dynamo.guards, torch.empty_strided
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: True))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False))
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(torch, "empty_strided", lambda *layout, device=None, **others: on_cpu(*layout, **others))
    monkeypatch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: gpu.stream, raising=False)
    monkeypatch.delattr(torch._C, "_cuda_isCurrentStreamCapturing", raising=False)
    gpu.stream = 0
    return gpu


class InterpretingLauncher:
    """Takes what a launcher does, bare addresses and sizes, and runs the program as written on that memory."""

    def __init__(self, dispatcher, device, guards):
        self.dispatcher, self.device, self.guards, self.signature = dispatcher, device, guards, dispatcher.signature
        self.plan = {"scratch_bytes": []}
        self.symbols = [
            f"{key[0].replace('s', 'n')}{n}" for key in ("params", "sizes") for n in range(len(self.signature[key]))
        ]

    def issue(self, stream, *values):
        self.run(stream, dict(zip(self.symbols, values, strict=True)))

    def run(self, stream, values):
        args = [values[f"p{position}"] for position in range(len(self.signature["params"]))]
        for position, tensor in plan.tensors(self.signature).items():
            shape, strides = ([formulas.evaluate(entry, values) for entry in part] for part in storage_layout(tensor))
            assert position not in self.guards.aligned or args[position] % plan.ALIGNMENT_BYTES == 0
            layout = (storage_dtypes(tensor["dtype"])[0], tuple(shape), tuple(strides), tensor["written"])
            args[position] = arrays.at_address(args[position], *layout).owner if tensor["touched"] else None
        self.dispatcher._on_host(binding.check(self.signature, args))()


@pytest.fixture
def interpreting_gpu(all_on_gpu, monkeypatch):
    """As `all_on_gpu`, but nothing is compiled, and launches give right values."""
    monkeypatch.setattr(Dispatcher, "launcher", lambda *arguments: InterpretingLauncher(*arguments))
    monkeypatch.setattr(shortcut, "checked_entry", lambda launcher, call, framework, otherwise: otherwise)
