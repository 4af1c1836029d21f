"""Runs seeded programs as written and lowered for sm_80 and sm_90a, and groups the disagreements by cause."""

import argparse
import collections
import itertools
import os
import sys
import tempfile
import time

from tests.fuzz import workers
from tests.fuzz.campaign import Campaign, Outcome
from tests.fuzz.compare import FEATURES
from tilewright.cuda import driver

LEAST_SHARE, LEAST_SAMPLE = 0.2, 200
"""A run of this many programs fails if fewer than this share reach `wgmma`, TMA or rings."""


def seeds(text):
    first, colon, stop = text.partition(":")
    return range(int(first), int(stop) if colon else int(first) + 1)


def options():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:200", metavar="A:B", help="from A up to B, or one seed")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes")
    parser.add_argument("--compile", action="store_true", help="also build each cubin")
    parser.add_argument("--gpu", action="store_true", help="run on the GPU, in place of simulating")
    parser.add_argument("--multiprocessors", type=int, metavar="N", help="size grids for this many (default: as run)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--timeout", type=float, default=90, help="seconds after which one step has hung")
    parser.add_argument("--show", action="store_true", help="print each program as a script, and run nothing")
    parser.add_argument("--shrink", action="store_true", help="print each failing program as a minimal script")
    return parser.parse_args()


def survey(campaign, chosen):
    started, causes, reached, outcomes = time.monotonic(), collections.defaultdict(dict), collections.Counter(), []
    jobs = itertools.takewhile(lambda _: time.monotonic() - started < chosen.seconds, chosen.seeds)
    results = workers.results(campaign, jobs, chosen.jobs, chosen.timeout, _spoils)
    for seed, result in results:
        outcomes.append(result if isinstance(result, Outcome) else Outcome(failures=[("", str(result), str(result))]))
        reached.update(outcomes[-1].reached)
        for way, cause, message in outcomes[-1].failures:
            causes[way.partition(" ")[0] if cause == "wrong values" else "", cause].setdefault(seed, message)
    for (way, cause), messages in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"== {len(messages)} x {cause} {way}\nseeds: {' '.join(map(str, sorted(messages)[:20]))}")
        print(messages[min(messages)][:700], end="\n\n")
    count, failed = len(outcomes), sum(bool(outcome.failures) for outcome in outcomes)
    too_large, each = sum(o.too_large for o in outcomes), sum(o.cpu_seconds for o in outcomes) / max(count, 1)
    print(f"{count} programs, {failed} with a disagreement, {too_large} refused for want of shared memory")
    print(f"{time.monotonic() - started:.0f} s in all, {each:.2f} CPU s each")
    print("reached:", ", ".join(f"{name} {reached[name] / max(count, 1):.0%}" for name in FEATURES))
    too_tame = count >= LEAST_SAMPLE and any(reached[name] < LEAST_SHARE * count for name in FEATURES[:3])
    return int(bool(failed or too_tame))


def _spoils(outcome):
    return any(way.startswith("gpu") and cause != "wrong values" for way, cause, _ in outcome.failures)


def main():
    chosen = options()
    count = chosen.multiprocessors or (driver.Device(0).sm_count if chosen.gpu else Campaign.multiprocessors)
    campaign = Campaign(not chosen.gpu, chosen.compile, chosen.gpu, count)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(prefix="tilewright-fuzz-") as cache:
        os.environ["TILEWRIGHT_CACHE_DIR"] = cache
        if not (chosen.show or chosen.shrink):
            return survey(campaign, chosen)
        for seed in chosen.seeds:
            print(campaign.script(seed) if chosen.show else campaign.smallest(seed) or f"# seed {seed} passes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
