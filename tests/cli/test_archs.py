import json
import subprocess
import sys
from pathlib import Path

import tilewright


def test_the_module_runs_as_the_command():
    source = Path(tilewright.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-m", "tilewright", "--version"], cwd=source, text=True)
    assert output == f"tilewright {tilewright.__version__}\n"


def test_a_release(command):
    report = json.loads(command("archs", "--cuda", "12.8", "--json")[1])
    assert " ".join(report["default"]) == "7.5 8.0 8.6 8.9 9.0 10.0 12.0"
    assert [entry["capability"] for entry in report["capabilities"]] == report["supported"]


def test_a_list_is_spelt_for_each_tool(command):
    status, output, _ = command("archs", "sm_90a,", "8.0")
    assert (status, "80-real;90a-real" in output, "8.0;9.0a" in output, "Turing" in output) == (0, True, True, False)
    assert "Turing" in command("archs")[1]


def test_all_faults_are_printed_as_typed(command):
    status, output, errors = command("archs", "12.0 :smile:", "--cuda", "11.8")
    assert (status, output, "':smile:'" in errors, "too new" in errors) == (1, "", True, True)


def test_nvccs_flags_need_no_quotes(command):
    output = command("archs", "-gencode", "arch=compute_80,code=sm_80", "-arch=sm_90", "--json")[1]
    assert json.loads(output)["targets"] == ["sm_80", "sm_90"]
    assert "Usage" in command("archs", "-h")[1]
