"""The benchmarks' machinery and references, on the CPU with tiny sizes. Nothing here asserts a speed."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import chart, programs
from benchmarks.__main__ import main, run
from benchmarks.case import Candidate
from benchmarks.session import Entry, Row, Settings
from benchmarks.suites import SUITES, attention, gemm, grid, hardware, memory, older, ops, serving, startup

TINY = [
    gemm.Gemm(40, 72, 48),
    attention.Attention(1, 2, 70, 64, True, kv_heads=1, window=30, softcap=5.0),
    attention.Attention(2, 1, 40, 64, True, layout="bshd", lengths=(40, 9)),
    attention.Backward(1, 1, 70, 64, True),
    older.OlderAttention(1, 1, 70, 64, True, with_tma=True),
    memory.Rows("layer_norm", 3, 1024),
    memory.Elementwise(5, 33, "float32"),
    memory.ScatterAdd((3, 9), (3, 50)),
    hardware.ClusterGemm(256, 128, 128),
    hardware.SparseGemm(128, 128, 128),
    hardware.DeclaredGemm(128, 128, 128),
    hardware.EmittedGemm(128, 128, 128),
    grid.Barrier(3, 2),
    grid.Solver(9, rounds=2, blocks=2),
    startup.BoundAdd(n=100),
    startup.EagerAdd(n=100),
    ops.Matmul(9, 16, 32, "float32"),
    ops.Matmul(9, 16, 32, "float32", fast=True),
    ops.Linear(9, 16, 32),
    ops.Gradients(1, 1, 20, 64),
    ops.Decode(1, 4, 2, 70),
    ops.RowGradients("rms_norm", 5, 64),
    serving.BlockScaled(5, 136, 256),
    serving.Quantize(5, 256),
    serving.Int4(2, 16, 256),
    serving.Experts(9, 2, 3, 16, 128),
    serving.Experts(9, 2, 3, 128, 128, fp8=True),
    serving.ExpertGradients(9, 2, 3, 16, 128),
    serving.Paged(2, 64, tokens=2, heads=4, kv_heads=2, dim=32),
    serving.Latent(1, 64, heads=2),
    serving.Loss(3, 100),
    serving.LossGradient(3, 100),
]


@pytest.mark.parametrize("case", TINY, ids=lambda case: type(case).__name__)
def test_sides_agree_with_the_reference(case):
    sides = {found.side: found for found in case.candidates() if found.library in ("tilewright", "vendor")}
    t = case.tensors("cpu")
    want = case.reference(t)
    for candidate in sides.values():
        case.check(candidate.prepare(t), t, candidate.reference(t) if candidate.reference else want)


def run_with_broken_candidates(path):
    case = memory.Elementwise(4, 8, "float32")

    def slow(t):
        return lambda: (time.sleep(0.05), t.outputs[0].copy_(t.x * 2 + 1))[1]

    broken = {
        "raises": lambda t: 1 / 0,
        "dies": lambda t: partial(os._exit, 1),
        "hangs": lambda t: partial(time.sleep, 100),
        "writes nothing": lambda t: lambda: None,
    }
    candidates = [Candidate("vendor", "slow", slow), *(Candidate("vendor", *item) for item in broken.items())]
    candidates += [Candidate("vendor", "fast", lambda t: lambda: t.x * 2 + 1), Candidate("tilewright", "slow", slow)]
    cold = startup.NewProcess("add", startup.Add(n=100), "cold", first=True)
    rows = [Row("tiny", case, list(map(Entry, candidates))), Row("tiny", cold, [Entry(cold.candidates()[0])])]
    assert run(rows, Settings("cpu", jobs=2, rounds=3, limit=4), verbosity=1, json=path)


def test_a_broken_candidate_costs_only_itself(tmp_path):
    # In a new process, since a fork of this one could inherit threads and a started CUDA.
    script = "import sys, tests.test_benchmarks as tests; tests.run_with_broken_candidates(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "out.json"], check=True, cwd=Path(__file__).parents[1])
    raced, cold = json.loads((tmp_path / "out.json").read_text())["results"]
    failures = {found["shape"]: found["failure"] for found in raced["candidates"] if found["failure"]}
    reasons = {"raises": "ZeroDivisionError", "dies": "died", "hangs": "no answer", "writes nothing": "error is nan"}
    assert failures.keys() == reasons.keys() and all(reasons[name] in failures[name] for name in reasons)
    assert raced["sides"]["vendor"]["shape"] == "fast" and raced["ratios"]["vendor"] < 1
    assert list(cold["sides"]) == ["tilewright"]


def test_the_peer_reads_the_same_text_and_imports_nothing_of_ours():
    for path in programs.FOLDERS["ops"].glob("*.py"):
        lines = zip(path.read_text().splitlines(), programs.swap_imports(path.read_text()).splitlines(), strict=True)
        for before, after in lines:
            assert before == after or before.startswith("import tilewright")
            assert not after.startswith(("import tilewright", "from tilewright"))


def test_titles_tell_cases_apart():
    for suite in SUITES.values():
        titles = [case.title for case in suite()]
        assert len(set(titles)) == len(titles) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gem"], "no suite 'gem'"), (["--sides", "cublas"], "no side 'cublas'"), (["-k", "fp4"], "no case matches")],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_chart_shows_each_side_against_the_vendor():
    sides = {"tilewright": {"seconds": 1.0}, "triton": {"seconds": 2.0}, "vendor": {"seconds": 1.1}}
    rows = [{"suite": "gemm", "case": "<1024>", "sides": sides}, {"suite": "launch", "case": "other", "sides": sides}]
    labels = [
        node.text for node in ElementTree.fromstring(chart.draw({"machine": {"device": "H200"}, "results": rows}))
    ]
    assert labels[labels.index("GEMM <1024>") :] == ["GEMM <1024>", None, "1.10", None, "0.55", None, "vendor"]
