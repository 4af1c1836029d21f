"""Gives spare shared memory to a producer's rings, as long as no fewer blocks then fit on a multiprocessor.

What a persistent block loads once a tile gets a second slot, so that it can come during the tile before. A pipelined
loop gets more stages than it asked for, while too few bytes are in flight to cover the latency of memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilewright.ir.program import Kernel
from tilewright.ir.rings import Await, Produce, Release, Ring
from tilewright.ir.statements import Block, For, If, Stmt
from tilewright.ir.traverse import children, find, transform
from tilewright.passes.context import Context
from tilewright.passes.pack_shared import pack_shared
from tilewright.passes.register_budget import resident_blocks, shared_bytes_for
from tilewright.passes.slots import has_producer

ENOUGH_IN_FLIGHT_BYTES = 128 * 1024
MOST_STAGES = 8
SLACK_BYTES = 1024
"""For barriers and for alignment."""


def deepen_rings(kernel: Kernel, context: Context) -> Kernel:
    if not has_producer(kernel):
        return kernel
    used = pack_shared(kernel, context).shared_bytes
    blocks = resident_blocks(kernel, used + SLACK_BYTES, context)
    room = shared_bytes_for(blocks, context) - used - SLACK_BYTES
    depths: dict[Ring, int] = {}
    loops = sorted(find(kernel.body, For), key=lambda loop: not loop.stages)
    for loop in loops:
        if not (rings := _rings_of(loop.body)):
            continue
        size = sum(-(-buffer.size_bytes // 1024) * 1024 for ring in rings for buffer in ring.buffers)
        depth = rings[0].depth
        if loop.stages:
            wanted = min(max(ENOUGH_IN_FLIGHT_BYTES // (size * blocks), 2), MOST_STAGES, loop.extent.high)
        else:
            wanted = 2 if loop.kind == "tiles" and loop.extent.high > 1 else 1
        if (extra := min(wanted - depth, room // size)) > 0:
            room -= extra * size
            depths |= dict.fromkeys(rings, depth + extra)
            names = ", ".join(buffer.name for ring in rings for buffer in ring.buffers)
            context.remark("pipeline", f"spare shared memory raises the stages of {names} to {depth + extra}", loop.at)
    return _with_depths(kernel, depths) if depths else kernel


def _rings_of(block: Block) -> list[Ring]:
    """Those filled on each trip of the loop whose body this is, and not by an inner loop."""
    own = [stmt.ring for stmt in block if isinstance(stmt, Produce)]
    return own + [ring for stmt in block if isinstance(stmt, If) for ring in _rings_of(children(stmt))]


def _with_depths(kernel: Kernel, depths: Mapping[Ring, int]) -> Kernel:
    deeper = {ring: replace(ring, depth=depth) for ring, depth in depths.items()}

    def rule(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, Produce | Await | Release) and stmt.ring in deeper:
            return replace(stmt, ring=deeper[stmt.ring])
        return None

    return replace(kernel, body=transform(kernel.body, rule))
