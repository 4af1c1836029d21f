"""Takes the waits for a producer's rings out from between the MMAs, by having fewer and making them sooner.

A tile joins the ring of another that is in use for all the MMAs that it feeds. Every tile is awaited no later and given
back no earlier than before, which is legal as long as the loop's statements keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.analysis.dependence import anchor_in
from tilewright.analysis.liveness import may_jump
from tilewright.analysis.streams import Stream
from tilewright.ir.buffers import Scope
from tilewright.ir.rings import Await, Produce
from tilewright.ir.statements import Block, For
from tilewright.ir.tiles import Gemm, Parallel
from tilewright.ir.traverse import contains, effects, find
from tilewright.nvidia.tensor_core import Wgmma


def joined(block: Block, streams: Sequence[Stream]) -> list[Stream]:
    """The block's streams, each with the first and the last use of all that it shares a ring with."""
    products = [place for place, stmt in enumerate(block) if contains((stmt,), Gemm, Wgmma)]
    tiles = {stream.tile for stream in streams}
    if not all({gemm.a.buffer, gemm.b.buffer} <= tiles for gemm in find(block, Gemm)[1:]):
        return list(streams)  # a chain of MMAs is long, and gains more by giving each tile back as soon as it can
    groups: list[tuple[set[int], list[Stream]]] = []

    def span(group: Sequence[Stream]) -> tuple[int, int]:
        return min(block.index(s.first_use) for s in group), max(block.index(s.last_use) for s in group)

    def fed_by(stream: Stream) -> set[int]:
        """The MMAs that run while it is in use, or else the next one."""
        first, last = span([stream])
        later = [place for place in products if place >= first]
        return {place for place in later if place <= last} or set(later[:1])

    def can_share(group: list[Stream]) -> bool:
        (first, last), loads = span(group), [block.index(stream.load) for stream in group]
        others = (stmt for stmt in block[min(loads) : last + 1] if stmt not in {s.load for s in group})
        own = {stream.tile for stream in group}
        is_apart = len(own) == len(group) and own.isdisjoint(effects(*others).writes)
        untouched = all(s.tile not in effects(*block[block.index(s.last_use) + 1 : last + 1]).buffers for s in group)
        return max(loads) < first and is_apart and untouched and not may_jump(block[min(loads) : last + 1])

    for stream in sorted(streams, key=lambda stream: -len(fed_by(stream))):
        fed = fed_by(stream)
        if home := next((own for mmas, own in groups if fed and fed <= mmas and can_share([*own, stream])), None):
            home.append(stream)
        else:
            groups.append((fed, [stream]))
    spans = ((group, *span(group)) for _, group in groups)
    return [replace(s, first_use=block[first], last_use=block[last]) for group, first, last in spans for s in group]


def with_early_wait(loop: For) -> For:
    """Takes the wait for a loop's one ring out from between its arithmetic and its next MMA.

    A stage is then awaited before the last is given back, so the producer needs a third to go on with.
    """
    waits, gemms = find(loop.body, Await), find(loop.body, Gemm)
    if len(waits) != 1 or waits[0].ring.stages < 3 or not gemms or may_jump(loop.body) or anchor_in(loop.body):
        return loop
    work = [stmt for stmt in loop.body if not isinstance(stmt, Produce)]
    is_straight = all(stmt in work for stmt in (*waits, *gemms)) and not effects(loop).writes & loop.extent.roots
    if not is_straight or not contains(work, Parallel) or any(g.unit != "wgmma" or g.asynchronous for g in gemms):
        return loop
    if any(buffer.scope is Scope.GLOBAL for buffer in effects(*work).reads):  # ptxas would start those loads after it
        return loop
    if work.index(waits[0]) > work.index(gemms[-1]):  # the ring would move on before this iteration had its stage
        return loop
    return replace(loop, body=tuple(replace(s, early=True) if isinstance(s, Await) else s for s in loop.body))
