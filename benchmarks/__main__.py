"""Times Tilewright beside TileLang, Triton and the vendor's libraries, in one run, after checking each result.

TileLang runs the same program text. It and Triton are used if they can be imported. Each side stands with the best of
its tile shapes. A ratio is the other side's time over Tilewright's, so above 1 Tilewright is faster.
"""

import argparse
import importlib.util
import re
import shlex
import sys
import time
from itertools import chain
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.case import LIBRARIES
from benchmarks.session import Entry, Row, Session, Settings
from benchmarks.suites import DEFAULT, SUITES


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"all, or of: {', '.join(SUITES)}. Default: {' '.join(DEFAULT)}")
    add("--sides", nargs="+", metavar="SIDE", help=f"of: {', '.join(LIBRARIES)}. Default: those installed")
    add("--json", metavar="FILE", type=Path, help="rewritten after each case")
    add("-k", metavar="PATTERN", type=re.compile, default="", help="only the cases whose title matches")
    add("-v", action="count", default=0, help="print every tile shape's figure; twice, tracebacks too")
    add("--compile-only", nargs="?", const="sm_90a", metavar="ARCH", help="build the tile kernels, with no GPU")
    add("--jobs", type=int, default=Settings.jobs, help="processes that compile")
    add("--rounds", type=int, default=Settings.rounds, help="turns that each side's best shape takes")
    add("--burst", type=float, default=Settings.burst * 1e3, help="milliseconds of launches in a turn")
    add("--limit", type=float, default=Settings.limit, help="seconds that a kernel may take to compile")
    options = parser.parse_intermixed_args(arguments)

    installed = [name for name in LIBRARIES if name == "vendor" or importlib.util.find_spec(name)]
    options.sides = [side for word in options.sides or installed for side in word.split(",")]
    options.suites = list(SUITES) if "all" in options.suites else options.suites or DEFAULT
    for what, chosen, known in (("suite", options.suites, SUITES), ("side", options.sides, installed)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"there is no {what} {unknown[0]!r} here; choose from {', '.join(known)}")
    if min(options.jobs, options.rounds, options.burst, options.limit) <= 0:
        parser.error("--jobs, --rounds, --burst and --limit must be above zero")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"the folder of {options.json} does not exist")
    options.rows = [row for suite in options.suites for row in plan(suite, options.sides, options.k) if row.entries]
    if not options.rows:
        parser.error("no case matches")
    if not options.compile_only and not torch.cuda.device_count():  # unlike is_available, this does not start CUDA
        parser.error("PyTorch sees no GPU; --compile-only needs none")
    return options


def plan(suite, libraries, pattern):
    for case in SUITES[suite]():
        if pattern.search(case.title):
            yield Row(suite, case, [Entry(found) for found in case.candidates() if found.library in libraries])


def run(rows, settings, arch=None, verbosity=0, json=None, command=""):
    """Whether every candidate of Tilewright's worked."""
    session, began, finished = Session(rows, settings), time.monotonic(), []
    count = session.compile(arch)
    print(f"compiled {count} kernels in {time.monotonic() - began:.0f} s", flush=True)
    for row in rows if arch else chain(session.race(), session.start_processes()):
        finished.append(row)
        print(report.text(row, verbosity), flush=True)
        if json:
            report.write_json(json, command, session.machine, finished)
    print(report.summary(rows))
    print(
        *(f"{name} {value}," for name, value in session.machine.items() if value), f"{time.monotonic() - began:.0f} s"
    )
    ours = [entry for row in rows for entry in row.entries if entry.candidate.library == "tilewright"]
    return not any(part.failure for part in rows + ours)


def main(arguments):
    options = parse(arguments)
    settings = Settings(jobs=options.jobs, rounds=options.rounds, burst=options.burst / 1e3, limit=options.limit)
    command = f"python -m benchmarks {shlex.join(arguments)}"
    return 0 if run(options.rows, settings, options.compile_only, options.v, options.json, command) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
