"""A short run of the fuzzer, and that it notices, names and shrinks a fault. `python -m tests.fuzz` runs it long."""

import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings

from tests.fuzz import workers
from tests.fuzz.campaign import Campaign
from tests.fuzz.compare import ARCHITECTURES, FEATURES, Disagreement, Trial
from tests.fuzz.programs import from_seed, programs
from tests.fuzz.script import Param, Script
from tilewright.cuda import driver
from tilewright.ir.tiles import Reduce
from tilewright.ir.traverse import transform
from tilewright.nvidia import codegen
from tilewright.passes import pipeline
from tilewright.passes.sync.pack_shared import SharedMemoryExceeded

ROOT = Path(__file__).parents[2]


@settings(max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs())
def test_lowered_forms_agree_with_the_program_as_written(script):
    trial = Trial(script)
    try:
        for arch in ARCHITECTURES:
            trial.simulate(arch)
    except SharedMemoryExceeded:
        assume(False)


def test_seeded_programs_agree_and_reach_the_fast_paths():
    outcomes = [Campaign(compiled=seed < 3, kind="tiles")(seed) for seed in range(24)]
    assert {seed: outcome.failures for seed, outcome in enumerate(outcomes) if outcome.failures} == {}
    for feature in FEATURES[:3]:
        assert sum(feature in outcome.reached for outcome in outcomes) >= len(outcomes) / 5, feature


@pytest.mark.parametrize("seed", range(12))
def test_pipelines_that_gather_and_convert_agree(seed):
    assert not Campaign(kind="pipelines")(seed).failures


def test_pipelines_reach_split_k():
    seeds = [seed for seed in range(12, 40) if from_seed(seed, kind="pipelines").parts][:6]
    outcomes = [Campaign(kind="pipelines")(seed) for seed in seeds]
    assert not any(outcome.failures for outcome in outcomes)
    assert any("split K" in outcome.reached for outcome in outcomes)


@pytest.mark.parametrize("seed", range(24))
def test_scalar_cuda_is_well_defined_and_agrees_on_the_host(seed):
    assert not Campaign(compiled=seed < 2, host=True, kind="scalars")(seed).failures


@pytest.mark.parametrize(
    ("printed", "faulty", "message"),
    [("(unsigned)", "(int)", "signed integer overflow"), (" * ", " + ", r"y\[\d+\] is .*, not")],
)
def test_the_host_build_notices_a_faulty_printer(monkeypatch, printed, faulty, message):
    params = [Param(name, 'T.Tensor((32,), "int32")', 'edges(1, (32,), "int32")') for name in "xy"]
    body = ("with T.Kernel(1, threads=32):", "    for i in T.Parallel(32):", "        y[i] = x[i] * x[i]")
    trial, generate = Trial(Script(tuple(params), body, is_scalar=True)), codegen.generate
    trial.run_on_host()
    monkeypatch.setattr(codegen, "generate", lambda *args: generate(*args).replace(printed, faulty))
    with pytest.raises(Disagreement, match=message):
        trial.run_on_host()


def test_programs_for_tilelang_run_here_too():
    for seed in range(9):
        Trial(from_seed(seed, portable=True)).simulate("sm_80")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_the_gpu_agrees_with_the_program_as_written(seed):
    assert not Campaign(simulated=False, gpu=True, multiprocessors=driver.Device(0).sm_count)(seed).failures


def forget_old_values(kernel, context):
    return replace(kernel, body=transform(kernel.body, lambda s: replace(s, clear=True) if type(s) is Reduce else None))


def test_a_faulty_pass_is_named_by_a_small_script(monkeypatch, tmp_path):
    first, *later = pipeline.STAGES
    monkeypatch.setattr(pipeline, "STAGES", (first._replace(passes=(forget_old_values, *first.passes)), *later))
    scripts = {seed: from_seed(seed) for seed in range(300)}
    exposed = (seed for seed, script in scripts.items() if re.search(r"reduce_sum.*clear=False", repr(script)))
    seed = min(exposed, key=lambda seed: len(scripts[seed].body))
    text = Campaign().smallest(seed)
    assert re.match(
        rf"# seed {seed}, sm_80: y\d+\[.*\] is .*, not .*\n# first wrong after tile.forget_old_values", text
    )
    assert "clear=False" in text and text.count("\n") < repr(scripts[seed]).count("\n") + 2
    (file := tmp_path / "reproducer.py").write_text(text)
    subprocess.run([sys.executable, file], check=True, env={"PYTHONPATH": str(ROOT / "src")})  # without that pass


def test_a_job_that_hangs_is_named_and_its_process_replaced():
    results = dict(workers.results(time.sleep, [600, 0], 1, 1, spoils=lambda result: False))
    assert "ran over 1 s" in str(results[600]) and results[0] is None
