"""Runs one program in every way, and says where the results first part."""

import functools
import os
import re
import traceback
import warnings
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import tilewright
from tests.fuzz import on_host, workers
from tests.fuzz.script import TWIN
from tests.support.modes import AS_WRITTEN, ON_GPU, run_on_device
from tilewright import passes
from tilewright.cuda.architecture import architecture
from tilewright.diagnostics import InternalError, TilewrightWarning
from tilewright.ir.statements import For
from tilewright.ir.traverse import contains, find, kernels
from tilewright.nvidia import codegen
from tilewright.nvidia.cluster import RemoteLoad
from tilewright.nvidia.moves import AsyncCopy
from tilewright.nvidia.tensor_core import Wgmma
from tilewright.nvidia.tma import TensorLoad, TensorStore
from tilewright.passes.place import split_k
from tilewright.passes.sync.pack_shared import SharedMemoryExceeded
from tilewright.runtime import binding, host, planning, targets

ARCHITECTURES = ("sm_80", "sm_90a")
TIMINGS = ("late", "early")
_SWIZZLING = (TensorLoad, TensorStore, Wgmma)
"""These cannot run until addresses are swizzled too."""
_ASYNCHRONOUS = (AsyncCopy, *_SWIZZLING)
FEATURES = ("wgmma", "TMA", "multi-stage rings", "persistent blocks", "split K")
PEER = "while TileLang"
"""Starts the name of a step whose failures are not Tilewright's."""


class Disagreement(Exception):
    """`way` is how the program was being run, and `cause` is the same for failures that are probably one fault."""

    def __init__(self, way, cause, detail):
        super().__init__(f"{way}: {detail}")
        self.way, self.cause = way, cause


@contextmanager
def _running(way):
    workers.report(way)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", TilewrightWarning)
            warnings.filterwarnings("ignore", ".*is out of bounds (every time|for dim.* of `(x|y|table))")  # reads 0
            yield
    except (Disagreement, SharedMemoryExceeded):
        raise
    except Exception as error:
        root = error.__cause__ if isinstance(error, InternalError) and error.__cause__ else error
        frame = traceback.extract_tb(root.__traceback__)[-1]
        message = re.sub(r"\[.*?\]|\(.*?\)|\S*\d\S*", "_", getattr(root, "message", str(root)).partition("\n")[0])
        place = "" if isinstance(root, tilewright.TilewrightError) else f" in {Path(frame.filename).stem}.{frame.name}"
        raise Disagreement(way, f"{type(root).__name__}{place}: {message[:110]}", error) from error


class PeerFailure(Exception):
    """TileLang gave no result, so there is nothing to compare."""


@contextmanager
def _as_peer(step):
    workers.report(f"{PEER} {step}")
    try:
        yield
    except Exception as error:
        reason = re.sub(r"\S*\d\S*", "_", (str(error).strip() or type(error).__name__).splitlines()[0])
        raise PeerFailure(f"{PEER} {step}: {reason[:150]}") from error


@dataclass
class Trial:
    """A script, loaded and run as written."""

    script: object
    reached: set = field(default_factory=set)

    def __post_init__(self):
        with _running("as written"):
            names = self.script.load()
            self.arguments = names["arguments"]
            self.kernel = tilewright.compile(names["program"], pass_configs=names["PASS_CONFIGS"])
            self.expected = self.arguments()
            AS_WRITTEN.run(self.kernel, *self.expected)
        self._compare_twins()
        self._signature = planning.signature_of(self.kernel.prim_func)
        self._guards = binding.check(self._signature, self.expected).guards

    def lowerings(self, arch, observe=None):
        """From the most ambitious on. A build falls back on the later ones when registers spill."""
        prepared = passes.prepared(self.kernel.prim_func)
        found = passes.lowerings(prepared, architecture(arch), planning.facts_of(prepared, self._guards), observe)
        while True:
            with self._splitting():
                lowered = next(found, None)
            if lowered is None:
                return
            yield lowered

    def _splitting(self):
        """Overrules the estimate, by which no loop that is quick to simulate would be shared out."""

        def best_parts(kernel, loop, results):
            return max(min(self.script.parts, loop.extent.high), 1)

        return mock.patch.object(split_k, "_best_parts", best_parts) if self.script.parts else nullcontext()

    def run(self, program, arch, timing, way):
        """Runs a lowered or partly lowered form of the program, and compares."""
        found = self.arguments()
        with _running(way), mock.patch.dict(os.environ, TILEWRIGHT_SIMULATE=arch, TILEWRIGHT_SIMULATE_TIMING=timing):
            host.bind(self._signature, binding.check(self._signature, found), lambda _: program)()
        self._compare(found, way)

    def simulate(self, arch, fallback=0):
        """Checks the first lowering, and if `fallback` is not 0 one of the plainer ones too."""
        with _running(arch):
            lowerings = self.lowerings(arch, (lambda *_: None) if fallback else None)  # which checks each pass's IR
            first = next(lowerings)
            codegen.generate(first, architecture(arch))
        self.reached |= _features(first)
        for timing in TIMINGS if contains(first.body, *_ASYNCHRONOUS) else TIMINGS[:1]:
            self.run(first, arch, timing, arch)
        with _running(way := f"{arch} fallback"):
            plainer = list(lowerings) if fallback else []
        if plainer:
            self.run(plainer[fallback % len(plainer)], arch, TIMINGS[0], way)

    def compile(self, arch):
        with _running(way := f"{arch} compiled"), self._splitting():
            remarks = self.kernel._builder.variant(targets.choose(arch, None), self._guards).remarks
        if flaws := [remark.message for remark in remarks if remark.name == "asynchronous_wgmma"]:
            raise Disagreement(way, "ptxas serialises wgmma", flaws[0])

    def run_on_gpu(self):
        with _running("starting PyTorch"):
            import torch

            torch.zeros(1, device="cuda")
        for mode in ON_GPU:
            found = self.arguments()
            with _running(f"{mode.name} compiled"), mode.active(), self._splitting():
                self.kernel._builder.variant(targets.for_device(targets.current_device(), None), self._guards)
            with _running(mode.name):
                mode.run(self.kernel, *found)
            self._compare(found, mode.name)
        with _running("sm_90a"):
            self.reached |= _features(next(self.lowerings("sm_90a")))

    def run_on_host(self):
        """The printed CUDA, which the interpreter never reads."""
        found = self.arguments()
        with _running("host"):
            lowered = next(self.lowerings("sm_80"))
            (kernel,) = kernels(lowered)
            text = codegen.generate(lowered, architecture("sm_80"))
            on_host.run(text, kernel.grid[0].value, kernel.threads, self._by_name(found))
        self._compare(found, "host")

    def run_under_tilelang(self):
        found = self.arguments()
        with _running("starting TileLang"):
            import tilelang
            import torch

            torch.zeros(1, device="cuda")
        with _as_peer("compiles"):
            names = self.script.load("tilelang")
            kernel = tilelang.compile(names["program"], pass_configs=names["PASS_CONFIGS"])
        with _as_peer("runs"):
            run_on_device("cuda", kernel, *found)
        self._compare(found, "tilelang")

    def blame(self, arch):
        """The first pass whose output runs differently, and how; or `None`. Races show only once every pass has run."""
        stages = []
        with suppress(Exception):  # a pass that fails outright is named by the failure itself
            next(self.lowerings(arch, lambda name, program: stages.append((name, program))))
        for name, program in stages:
            if any(kernel.layouts for kernel in kernels(program)) and contains(program.body, *_SWIZZLING):
                continue
            try:
                self.run(program, arch, TIMINGS[0], f"after {name}")
            except Disagreement as error:
                return error
        return None

    def _compare(self, found, way):
        for param, got, wanted in zip(self.kernel.params, found, self.expected):
            _require_equal(param.name, got, wanted, way)

    def _compare_twins(self):
        results = self._by_name(self.expected)
        for name in results:
            if name + TWIN in results:
                _require_equal(name + TWIN, results[name + TWIN], results[name], "as written")

    def _by_name(self, arguments):
        return {param.name: argument for param, argument in zip(self.kernel.params, arguments)}


def _require_equal(name, got, wanted, way):
    got, wanted = (x if x.dtype.kind in "iu" else x.astype("f8") for x in map(np.asarray, (got, wanted)))
    if len(wrong := np.argwhere((got != wanted) & ~(np.isnan(got) & np.isnan(wanted)))):
        first = tuple(map(int, wrong[0]))
        detail = f"{name}{list(first)} is {got[first]}, not {wanted[first]}; {len(wrong)} of {got.size} differ"
        raise Disagreement(way, "wrong values", detail)


def _features(lowered):
    found = (
        contains(lowered.body, Wgmma),
        contains(lowered.body, TensorLoad, TensorStore),
        any(load.versions > 1 for kernel in kernels(lowered) for load in kernel.schedule.loads),
        any(loop.kind == "tiles" for loop in find(lowered.body, For)),
        contains(lowered.body, RemoteLoad),
    )
    return {feature for feature, present in zip(FEATURES, found) if present}


def ways(trial, fallback=0, simulated=True, compiled=False, gpu=False, host=False, tilelang=False):
    """The checks to make, by the prefix of the `way` that each reports."""
    found = {}
    for arch in ARCHITECTURES:
        found |= {arch: functools.partial(trial.simulate, arch, fallback)} if simulated else {}
        found |= {f"{arch} compiled": functools.partial(trial.compile, arch)} if compiled else {}
    found |= {"host": trial.run_on_host} if host and trial.script.is_scalar else {}
    found |= {"tilelang": trial.run_under_tilelang} if tilelang else {}
    return found | ({"gpu": trial.run_on_gpu} if gpu else {})
