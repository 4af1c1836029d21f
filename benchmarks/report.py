"""Results as text and as JSON. A ratio is the other side's time over Tilewright's, so above 1 Tilewright is faster."""

import json
import math
import statistics
from pathlib import Path


def best(row):
    return {entry.candidate.side: entry for entry in row.entries if entry.seconds}


def ratios(row):
    sides = best(row)
    ours = sides.pop("tilewright", None)
    return {side: entry.seconds / ours.seconds for side, entry in sides.items()} if ours else {}


def number(value):
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def text(row, verbosity):
    case, against = row.case, ratios(row)
    cells = [
        f"{side} {number(case.figure(entry.seconds))}" + (f" ({against[side]:.3f}x)" if side in against else "")
        for side, entry in best(row).items()
    ]
    lines = [f"{row.suite}: {case.title} [{case.unit}]  {'  '.join(cells)}"]
    failures = [(None, row.failure)] + [(entry.candidate, entry.failure) for entry in row.entries]
    for entry in row.entries if verbosity else ():
        if not entry.failure and (entry.trial_seconds or entry.compile_seconds):
            figure = number(case.figure(entry.trial_seconds)) if entry.trial_seconds else "built"
            took = f"  (compiled in {entry.compile_seconds:.1f} s)" if entry.compile_seconds else ""
            lines.append(
                f"  {'*' if entry.seconds else ' '}{figure:>6} {entry.candidate.side} {entry.candidate.label}{took}"
            )
    for candidate, failure in failures:
        if failure:
            lines.append(
                f"   FAILED {f'{candidate.side} {candidate.label}' if candidate else 'case'}: {failure.reason}"
            )
            lines += [failure.detail] * (verbosity > 1)
    return "\n".join(lines)


def summary(rows):
    """For each suite of several cases, the geometric mean and the least of the ratios to each side."""
    gathered = {}
    for row in rows:
        for side, ratio in ratios(row).items():
            gathered.setdefault((row.suite, side), []).append(ratio)
    return "\n".join(
        f"{suite} against {side}: geometric mean {statistics.geometric_mean(found):.3f}x, "
        f"least {min(found):.3f}x, over {len(found)} cases"
        for (suite, side), found in gathered.items()
        if len(found) > 1
    )


def write_json(path, command, machine, rows):
    def record(row):
        sides = {
            side: {"figure": row.case.figure(entry.seconds), "seconds": entry.seconds, "shape": entry.candidate.label}
            for side, entry in best(row).items()
        }
        candidates = [
            {
                "side": entry.candidate.side,
                "shape": entry.candidate.label,
                "seconds": entry.trial_seconds,
                "compile_seconds": entry.compile_seconds,
                "failure": entry.failure and (entry.failure.detail or entry.failure.reason),
            }
            for entry in row.entries
        ]
        about = {"suite": row.suite, "case": row.case.title, "unit": row.case.unit}
        failure = row.failure and (row.failure.detail or row.failure.reason)
        return about | {"sides": sides, "ratios": ratios(row), "failure": failure, "candidates": candidates}

    partial = Path(f"{path}.partial")  # a run that is cut short leaves the last whole file
    partial.write_text(
        json.dumps({"command": command, "machine": machine, "results": list(map(record, rows))}, indent=1)
    )
    partial.replace(path)
