"""The addresses and sizes that a kernel has been called with. A program meets the same ones again and again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.runtime.generated import indent, tuple_text
from tilewright.runtime.launcher import LAUNCH, Launcher
from tilewright.runtime.lookalikes import Lookalikes

KEPT = 4096


class Placements:
    """Remembers which placements have passed their checks, and the packed launches of those that recur.

    Its text belongs in a function that has its `namespace`, and whose calls pass tensors at the positions `given`.
    """

    def __init__(self, launcher: Launcher, torch: Any, given: Sequence[int]) -> None:
        self._launcher, self._torch, self._count = launcher, torch, 0
        self._tensors, self._addresses = [f"a{at}" for at in given], tuple_text(f"p{at}" for at in given)
        self._sizes = [symbol for symbol in launcher.symbols if symbol[0] == "n"]
        self.passed: dict[Hashable, dict[Hashable, Any]] = {}
        """For each placement: the launches by stream and by what the call allocated, empty until they have recurred."""
        self._sized: dict[Hashable, tuple[Any, ...]] = {}
        """For the addresses of a placement that has recurred: a guard of the tensors' looks, its launches and sizes."""
        self.namespace = {"placements": self, "launches_at": self.passed.get, "sized_at": self._sized.get}
        has_scalars = any(param["kind"] == "scalar" for param in launcher.signature["params"])
        has_control = any(step["kind"] in ("repeat", "branch") for step in launcher.plan["steps"])
        self._packs = not (has_scalars or launcher.counters or has_control)
        self.recalls_sizes = self._packs and bool(self._sizes)

    @staticmethod
    def test(symbols: list[str], tests: list[str]) -> str:
        """An expression for `tests`, which speak only of `symbols`."""
        known = f"(launches := launches_at(placement := {tuple_text(symbols)})) is not None"
        return f"({known} or {' and '.join(tests)} and (launches := placements.add(placement)) is not None)"

    def recalling(self, measuring: list[str], tests: list[str]) -> list[str]:
        """Statements that set `fits`. Tensors that look just like those that passed here before need no measuring."""
        return [
            f"if (known := sized_at({self._addresses})) and {Lookalikes.test(self._tensors, 'known[0]')}:",
            f"    fits, launches, {', '.join(self._sizes)} = known",
            "else:",
            *indent((*measuring, f"fits = {' and '.join(tests)}")),
        ]

    def launch_lines(self) -> list[str]:
        """The launcher's `lines`, after `test` has held. Packed launches are never written, so threads share them."""
        launcher, signature = self._launcher, self._launcher.signature
        if not self._packs:
            return launcher.lines
        made = [f"p{position}" for position in signature["outputs"]]
        made += [f"w{number}" for number in range(len(launcher.plan["scratch_bytes"]))]
        note = f"placements.note(launches, key, stream, {tuple_text(launcher.symbols)})"
        if self.recalls_sizes:
            sized = f"{self._addresses}, {tuple_text(self._tensors)}, launches, {', '.join(self._sizes)}"
            note = f"if {note}: placements.note_sizes({sized})"
        found = f"(packed := launches.get(key := {tuple_text(['stream', *made]) if made else 'stream'}))"
        return [
            f"if {found}{' and not in_graph' * launcher.minds_graphs}:",
            "    for arguments in packed:",
            f"        {LAUNCH}",
            "else:",
            *indent((*launcher.lines, note)),
        ]

    def add(self, placement: Hashable) -> dict[Hashable, Any]:
        self._make_room()
        return self.passed.setdefault(placement, {})

    def note(self, launches: dict[Hashable, Any], key: Hashable, stream: int, values: tuple[int, ...]) -> bool:
        """Packing costs several launches, so it waits for the second call. Gives whether a launch is now packed."""
        if key in launches:
            launches[key] = self._launcher.record(stream, dict(zip(self._launcher.symbols, values)))
        else:
            self._make_room()
            launches[key] = ()
        return bool(launches[key])

    def note_sizes(self, addresses: Hashable, tensors: Sequence[Any], launches: object, *sizes: int) -> None:
        self._sized[addresses] = (Lookalikes(self._torch, tensors, range(len(tensors))), launches, *sizes)

    def _make_room(self) -> None:
        self._count += 1
        if self._count > KEPT:
            self._count = 0
            self.passed.clear()
            self._sized.clear()
