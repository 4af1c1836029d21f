"""Draws each compiler's speed beside the vendor's library, from the JSON of a run, as one SVG."""

import argparse
import json
from pathlib import Path
from xml.sax.saxutils import escape

SUITES = {"gemm": "GEMM", "fp8": "GEMM", "attention": "attention"}
SIDES = {"tilewright": ("Tilewright", "#d9480f"), "tilelang": ("TileLang", "#748ffc"), "triton": ("Triton", "#adb5bd")}
LEFT, TOP, UNIT, BAR, GAP = 290, 58, 380, 11, 10


def text(x, y, words, anchor="start", size=12):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def draw(run):
    rows = [row for row in run["results"] if row["suite"] in SUITES and "vendor" in row["sides"]]
    if not rows:
        raise SystemExit(f"the run has no case of {', '.join(SUITES)} with the vendor's side")
    parts, y = (
        [text(12, 22, f"Speed as a multiple of cuBLAS and cuDNN, on an {run['machine']['device']}", size=14)],
        TOP,
    )
    for place, (name, colour) in enumerate(SIDES.values()):
        parts += [bar(LEFT + 100 * place, 34, 14, colour), text(LEFT + 100 * place + 19, 43, name)]
    for row in rows:
        parts.append(text(LEFT - 8, y + 2 * BAR - 2, f"{SUITES[row['suite']]} {row['case']}", "end"))
        for side, (_, colour) in SIDES.items():
            if side in row["sides"]:
                speed = row["sides"]["vendor"]["seconds"] / row["sides"][side]["seconds"]
                parts += [bar(LEFT, y, speed * UNIT, colour), text(LEFT + 4, y + BAR - 2, f"{speed:.2f}", size=10)]
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{y}" stroke="#212529" stroke-dasharray="3 3"/>')
    parts.append(text(LEFT + UNIT, y + 14, "vendor", "middle"))
    size = f'width="{LEFT + 1.3 * UNIT:.0f}" height="{y + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif"><rect {size} fill="white"/>'
    return "\n".join((head, *parts, "</svg>\n"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="written by `python -m benchmarks --json`")
    parser.add_argument("svg", type=Path)
    options = parser.parse_args()
    options.svg.write_text(draw(json.loads(options.json.read_text(encoding="utf-8-sig"))), encoding="utf-8")
