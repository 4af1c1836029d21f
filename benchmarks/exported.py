"""Times exported kernels, called through their C functions in both modes, beside the JIT; and weighs a library.

    python -m benchmarks.exported

A ratio is the JIT's time over the C function's, so 1 means that nothing was lost. Each bundle is built for sm_80 and
sm_90a. All sides are checked first, and take turns.
"""

import argparse
import ctypes
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

import tilewright
from benchmarks import timing
from benchmarks.programs import program
from benchmarks.suites import attention, gemm, grid
from tilewright.cuda import discovery
from tilewright.ops.programs.attention import attention as flash_attention
from tilewright.ops.programs.attention_problem import AttentionProblem

ARCHS = "sm_80;sm_90a"
MODES = ("driver", "runtime")


def work():
    """The kernels by name, and for each case: its kernel's name, its tensors in order, and its dynamic sizes."""
    product, solver = program("tilewright", "ops.gemm.gemm"), grid.Solver(1024)
    kernels = {
        "gemm": product(None, 4096, None, stages=3),
        "attention": flash_attention(AttentionProblem(4, 16, 16, 4096, 4096, 128)),
        "solver": solver.build("tilewright"),
    }
    cases = [
        (gemm.Gemm(4096, 4096, k), "gemm", lambda t: (t.a, t.b, *t.outputs, None, None), (4096, k)) for k in (4096, 333)
    ]
    full = attention.Attention(4, 16, 4096, 128, False)
    cases.append((full, "attention", lambda t: (t.q, t.k, t.v, t.outputs[0], None, None, None), ()))
    return kernels, [*cases, (solver, "solver", lambda t: (t.b, *t.outputs, t.spare), ())]


def open_library(folder, mode):
    if mode == "runtime":  # the copy that PyTorch has loaded
        ctypes.CDLL(next(iter(discovery.mapped_files("libcudart"))), os.RTLD_GLOBAL)
    library = ctypes.CDLL(str(Path(folder, mode, "lib/libkernels.so")))
    library.kernels_last_error.restype = ctypes.c_char_p
    return library


def c_call(library, name, tensors, sizes):
    pointers = [ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors]
    call = partial(getattr(library, f"kernels_{name}"), None, *pointers, *map(ctypes.c_int64, sizes))

    def checked():
        if call():
            raise RuntimeError(library.kernels_last_error().decode())

    return checked


def race(case, calls, t, want, rounds, burst):
    seconds = {side: [] for side in calls}
    for call in calls.values():
        case.check(call, t, want)
    for turn in range(rounds):
        for side in list(calls)[:: 1 if turn % 2 else -1]:
            seconds[side].append(timing.on_device(calls[side], t.outputs[0].device, burst))
    return {side: statistics.median(samples) for side, samples in seconds.items()}


def weigh(folder, executor):
    kernel = program("tilewright", "ops.gemm.gemm")(4096, 4096, 4096, stages=3)
    bundle = tilewright.export(kernel, Path(folder, "one"), ARCHS, executor=executor)
    for file in sorted(bundle.glob("lib/lib*")):
        print(f"{file.name} of one 4096x4096x4096 GEMM for {ARCHS}: {file.stat().st_size} bytes", flush=True)


def export_both(kernels, folder, executor):
    for mode in MODES:
        tilewright.export(kernels, Path(folder, mode), ARCHS, mode=mode, executor=executor)


def compare(folder, executor, rounds, burst):
    kernels, cases = work()
    with ThreadPoolExecutor(2) as background:  # while this thread compiles for the JIT
        pending = [
            background.submit(export_both, kernels, folder, executor),
            background.submit(weigh, folder, executor),
        ]
        tensors = [case.tensors("cuda") for case, *_ in cases]
        wanted = [case.reference(t) for (case, *_), t in zip(cases, tensors)]
        jitted = [kernels[name].bind(*arguments(t)) for (_, name, arguments, _), t in zip(cases, tensors)]
    for future in pending:
        future.result()
    libraries = {mode: open_library(folder, mode) for mode in MODES}
    for (case, name, arguments, sizes), t, want, jit in zip(cases, tensors, wanted, jitted):
        calls = {"jit": jit} | {mode: c_call(libraries[mode], name, arguments(t), sizes) for mode in MODES}
        seconds = race(case, calls, t, want, rounds, burst)
        ratios = ", ".join(f"{mode} {seconds['jit'] / seconds[mode]:.3f}" for mode in MODES)
        print(f"{case.title}: JIT {seconds['jit'] * 1e6:.1f} us a call; {ratios}", flush=True)
    print(torch.cuda.get_device_name())


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.exported", description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="turns that each side takes")
    parser.add_argument("--burst", type=float, default=5, help="milliseconds of launches in a turn")
    parser.add_argument("--size-only", action="store_true", help="only weigh the library, which needs no GPU")
    options = parser.parse_args()
    if not options.size_only and not torch.cuda.device_count():  # unlike is_available, this does not start CUDA
        parser.error("PyTorch sees no GPU; --size-only needs none")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(8, get_context("fork")) as executor:
        executor.submit(int).result()  # forks the workers now, before CUDA and any thread start
        if options.size_only:
            weigh(folder, executor)
        else:
            compare(folder, executor, options.rounds, options.burst / 1e3)


if __name__ == "__main__":
    main()
