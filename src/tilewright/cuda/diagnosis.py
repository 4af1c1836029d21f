"""Examines this machine's driver, GPUs and compilers, and tries them."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass, field

from tilewright.cuda import driver, libcuda
from tilewright.cuda.architecture import Architecture, architecture
from tilewright.cuda.binary import Compiler
from tilewright.cuda.compiler import Kind, find_compiler, install_advice, survey
from tilewright.cuda.records import dotted
from tilewright.diagnostics import TilewrightError, ToolchainError

_PROBE = 'extern "C" __global__ void probe(int* out, int step) { out[threadIdx.x] = threadIdx.x * step + 1; }'
_THREADS, _STEP = 64, 3


@dataclass
class Problem:
    """An "error" stops kernels from compiling or running on a GPU that is there; a "note" only limits them."""

    severity: str
    problem: str
    fix: str | None


@dataclass
class Gpu:
    ordinal: int
    name: str
    capability: str
    sm_count: int
    memory_bytes: int


@dataclass
class Candidate:
    """`verdict` is "chosen", "usable", "passed over" or "nothing here"."""

    kind: str
    place: str
    looked_in: str
    path: str | None
    version: str | None
    verdict: str
    reason: str


@dataclass
class Trial:
    """One architecture: the compilers judged for it, and whether a kernel compiled and gave the right values."""

    architecture: str
    gpu: int | None
    compilers: list[Candidate] = field(default_factory=list)
    compiled: bool = False
    launched: bool = False


@dataclass
class Diagnosis:
    driver_library: str
    driver_cuda: str | None = None
    gpus: list[Gpu] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    def add(self, severity: str, error: TilewrightError) -> None:
        if (problem := Problem(severity, error.message, error.fix)) not in self.problems:
            self.problems.append(problem)


def diagnose(without_gpu: str = "sm_90a") -> Diagnosis:
    """Tries every GPU. With none, it still compiles, for the architecture `without_gpu`."""
    report, count = Diagnosis(libcuda.library_path()), 0
    try:
        report.driver_cuda = dotted(driver.version())
        count = driver.device_count()
    except ToolchainError as error:
        no_gpu = isinstance(error, libcuda.NoDriver) or getattr(error, "code", None) == driver.NO_DEVICE
        report.add("note" if no_gpu else "error", error)
    for ordinal in range(count):
        try:
            device = driver.Device(ordinal)
            report.gpus.append(
                Gpu(ordinal, device.name, dotted(device.capability), device.sm_count, device.memory_bytes)
            )
            _try(report, device.architecture, device)
        except ToolchainError as error:
            report.add("error", error)
    if not count:
        _try(report, architecture(without_gpu), None)
    return report


def _try(report: Diagnosis, arch: Architecture, device: driver.Device | None) -> None:
    trial, compiler = Trial(arch.name, device.ordinal if device else None), None
    report.trials.append(trial)
    try:
        compiler = find_compiler(arch)
        limited = arch.limited_to(compiler.version)
        if lost := sorted(arch.features - limited.features):
            fix = install_advice(arch, every_feature=True) + "; TILEWRIGHT_NVRTC puts it first if another copy wins"
            message = f"{compiler} cannot build {', '.join(lost)} for {arch}, so kernels do without them"
            report.add("note", ToolchainError(message, fix=fix))
        cubin = compiler.compile(_PROBE, limited, name="probe.cu").cubin
        trial.compiled = True
        if device:
            _launch(device, cubin)
            trial.launched = True
    except ToolchainError as error:
        report.add("error", error)
    trial.compilers = _candidates(arch, "nvrtc", compiler) + _candidates(arch, "nvcc", None)


def _candidates(arch: Architecture, kind: Kind, chosen: Compiler | None) -> list[Candidate]:
    candidates = []
    for finding in survey(arch, kind):
        if not finding.path:
            verdict, reason = "nothing here", ""
        elif finding.problem:
            verdict, reason = "passed over", finding.problem
        elif chosen and finding.path == chosen.path:
            verdict, reason = "chosen", "the first in the loading order that fits the driver and the GPU"
        else:
            verdict, reason = "usable", "later in the loading order" if kind == "nvrtc" else "used only when asked for"
        version = dotted(finding.compiler.version) if finding.compiler else None
        place = finding.place
        candidates.append(Candidate(kind, place.name, place.where, finding.path, version, verdict, reason))
    return candidates


def _launch(device: driver.Device, cubin: bytes) -> None:
    expected = struct.pack(f"{_THREADS}i", *(thread * _STEP + 1 for thread in range(_THREADS)))
    module, address = device.load(cubin), device.allocate(len(expected))
    device.memset(address, 0, len(expected))
    module.function("probe").launch(
        driver.launch_config([1], [_THREADS]), ctypes.c_uint64(address), ctypes.c_int(_STEP)
    )
    result = device.read(address, len(expected))
    device.free(address)
    module.unload()
    if result != expected:
        fix = "look for hardware errors with `nvidia-smi -q`, and try another compiler through TILEWRIGHT_NVRTC"
        raise ToolchainError(f"a test kernel ran on GPU {device.ordinal} and gave wrong values", fix=fix)
