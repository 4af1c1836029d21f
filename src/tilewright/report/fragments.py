"""Which thread holds which element. The page's script draws each picture from the layout's digits."""

from __future__ import annotations

import json
from collections import defaultdict

from tilewright.ir.buffers import Scope
from tilewright.ir.program import Kernel
from tilewright.ir.traverse import effects
from tilewright.layout import Layout
from tilewright.report.inspection import Launch
from tilewright.report.markup import Markup, section, tag


def fragments(launch: Launch) -> Markup | None:
    if (kernel := launch.last(_holders)) is None:
        return None
    figures = []
    for layout, names in _holders(kernel).items():
        digits = {"shape": layout.shape or (1,), "threads": layout.threads, "registers": layout.registers}
        facts = (
            f"{' x '.join(map(str, layout.shape))}; {layout.register_count} in each of {layout.thread_count} threads"
        )
        figures.append(
            tag(
                "figure",
                tag(
                    "figcaption",
                    tag("b", ", ".join(names)),
                    tag("span", facts, f", {layout.replicas} copies" * (layout.replicas > 1)),
                ),
                tag("canvas", data_layout=json.dumps(digits | {"first": layout.first_thread})),
                tag("output"),
            )
        )
    note = "A hue is a warp, and a shade a lane. Point at an element to see its holders and all else that they hold."
    return section("Fragment layouts", note, tag("div", figures, class_="figures"))


def _holders(kernel: Kernel) -> dict[Layout, dict[str, None]]:
    names: dict[Layout, dict[str, None]] = defaultdict(dict)
    for buffer in sorted(effects(kernel).buffers, key=lambda buffer: buffer.serial):
        if buffer.scope is Scope.FRAGMENT and isinstance(layout := kernel.layouts.get(buffer), Layout):
            names[layout][buffer.name] = None
    return names
