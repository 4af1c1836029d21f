"""Sweeps for a GPU of the stand-in driver: where candidates are compiled, screened and remembered."""

import os
import re
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import tilewright
from tests.support.small_kernels import scale_program
from tilewright import TilewrightError, passes
from tilewright.autotuner import set_autotune_inputs
from tilewright.diagnostics import TilewrightWarning
from tilewright.profiler import Profiler

CONFIGS = [{"tile": tile} for tile in (32, 64, 256, 128, 96, 160)]


@pytest.fixture(autouse=True)
def timed(tmp_path, monkeypatch):
    """Each kernel takes as many milliseconds as it has blocks. Lists the kernels timed."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    kernels = []

    def do_bench(profiler, function, *args, input_tensors, **options):
        kernels.append(profiler.func)
        profiler.func(*input_tensors)
        return float(profiler.func.prim_func.body[-1].grid[0].high)

    monkeypatch.setattr(Profiler, "do_bench", do_bench)
    return kernels


def tune(gpu, configs=CONFIGS, device=0, **options):
    with set_autotune_inputs(gpu.array(np.zeros(256, np.float32), device)):
        return tilewright.autotune(configs, **options)(tilewright.jit(scale_program, out_idx=[1]))(256).config


def test_a_child_runs_each_candidate_first_and_each_gpu_model_is_tuned_once(fake_driver, timed):
    gpu = fake_driver(devices=["sm_90", "sm_90", "sm_80"])
    assert tune(gpu, CONFIGS[:2]) == {"tile": 64}
    assert [launch.grid[0] for launch in gpu.launches] == [8, 8, 4, 4]
    counts = [tune(gpu, CONFIGS[:2], device, isolate=False) and len(timed) for device in (1, 2, 2)]
    assert counts == [2, 4, 4]


def test_a_candidate_that_faults_in_the_child_never_runs_here(fake_driver, timed):
    with pytest.raises(TilewrightError, match=r"(?s)every configuration.*the launch of scale failed.*700"):
        tune(fake_driver(failing={"cuLaunchKernelEx": 700}), CONFIGS[:1])
    assert not timed


def test_a_sweep_on_a_dask_cluster_outlives_a_worker(fake_driver, tmp_path, monkeypatch, recwarn):
    distributed = pytest.importorskip("distributed")
    grave = tmp_path / "died"

    def doom_the_first_to_compile():
        def lowerings(*args, real=passes.lowerings, **options):
            with suppress(FileExistsError):
                grave.mkdir()
                os._exit(1)
            return real(*args, **options)

        passes.lowerings = lowerings

    # Like other machines, the workers have a cache of their own and no GPU.
    elsewhere = {"TILEWRIGHT_CACHE_DIR": str(tmp_path / "theirs"), "TILEWRIGHT_DRIVER": ""}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(env=elsewhere, **options) as cluster, distributed.Client(cluster) as client:
        client.run(doom_the_first_to_compile)
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr("tilewright.passes.lowerings", lambda *_: 1 / 0)
        gpu = fake_driver()
        assert tune(gpu, executor=client.get_executor(), isolate=False) == {"tile": 256}
    assert grave.exists() and len(gpu.launches) == len(CONFIGS)
    assert not [caught for caught in recwarn if caught.category is TilewrightWarning]


class Unhelpful(Executor):
    def __init__(self, answer):
        self.answer, self.futures = answer, []

    def submit(self, function, *args):
        self.futures.append(future := Future())
        self.answer(future)
        return future


def shut_down(_):
    (pool := ThreadPoolExecutor()).shutdown()
    pool.submit(print)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda future: None, "finished nothing in 2 s"),
        (lambda future: future.set_exception(OSError("no route")), r"failed with OSError \(no route\)"),
        (lambda future: future.set_result(("another key", ({}, b"wrong"))), "another compiler"),
        (Future.cancel, "failed with CancelledError"),
        (shut_down, "refused work"),
    ],
)
def test_what_an_executor_fails_to_build_is_built_here(fake_driver, answer, message):
    executor = Unhelpful(answer)
    with pytest.warns(TilewrightWarning, match=message):
        assert tune(fake_driver(), CONFIGS[:2], executor=executor, timeout=2, isolate=False) == {"tile": 64}
    assert answer is shut_down or all(future.done() for future in executor.futures)


@pytest.mark.filterwarnings("error")
def test_a_program_that_cannot_be_built_is_not_the_executors_fault(fake_driver):
    configs = [{"tile": 32}, {"tile": 64, "pass_configs": {"tl.device_compile_flags": ["-Dfloat=@"]}}]
    with ThreadPoolExecutor(1) as pool:
        assert tune(fake_driver(), configs, executor=pool, isolate=False) == {"tile": 32}


def test_candidates_compile_at_once_behind_a_progress_bar(fake_driver, monkeypatch, capsys):
    together, real = threading.Barrier(2, timeout=30), passes.lowerings
    monkeypatch.setattr(passes, "lowerings", lambda *args: real(*args) if together.wait() >= 0 else None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    assert tune(fake_driver(), CONFIGS[:2], isolate=False) == {"tile": 64}
    assert re.search(r"(?s)compiling scale_program.*2/2.*timing scale_program", capsys.readouterr().err)
