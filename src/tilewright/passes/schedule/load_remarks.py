"""Says which of a kernel's tile loads run ahead of their uses, and why the others do not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilewright.analysis.liveness import may_jump, overwrites
from tilewright.analysis.signals import has_opaque, is_asynchronous
from tilewright.analysis.streams import Stream, can_lead
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.program import Kernel
from tilewright.ir.schedule import Entry
from tilewright.ir.statements import Block, For, If, Role, Stmt
from tilewright.ir.tiles import Gemm
from tilewright.ir.traverse import children, contains, effects, find, walk
from tilewright.passes.context import Context, Obstacle

_PRODUCERS = {"tma": "a producer warp and TMA", "cp.async": "a producer warpgroup and cp.async"}


def remark_on_loads(kernel: Kernel, found: list[Stream], entries: Sequence[Entry], context: Context) -> None:
    streams: dict[Stmt, Stream] = {stream.load: stream for stream in found}
    for entry in (entry for entry in entries if entry.stmt in streams):
        by = "running its load ahead"
        if entry.role == "producer":
            by = _PRODUCERS.get(entry.engine, "a producer warpgroup")
        stages = "1 stage" if entry.versions == 1 else f"{entry.versions} stages"
        context.remark("pipelining", f"{entry.name} has {stages}, filled by {by}", entry.stmt.at)
    if contains(kernel.body, Role) or any(map(is_asynchronous, walk(kernel.body))):  # the program has its own pipeline
        return
    ahead = {entry.stmt for entry in entries}
    for loop in find(kernel.body, For):
        is_outer = any(inner.stages for inner in find(loop.body, For))
        if loop.extent.high <= 1 or (loop.stages <= 1 and (is_outer or not contains(loop.body, Gemm))):
            continue
        for load, tile in _tile_loads(loop.body):
            if load not in ahead and (obstacle := _obstacle(load, tile, streams.get(load), loop, kernel)):
                context.missed("pipelining", f"{tile.name} is not loaded ahead of its use", obstacle, load.at)


def _tile_loads(block: Block) -> Iterator[tuple[Stmt, Buffer]]:
    """The statements that bring a tensor's data to shared memory, and the largest tile of each."""
    for stmt in block:
        if isinstance(stmt, If):
            yield from _tile_loads(children(stmt))
            continue
        touched = effects(stmt)
        sources = {buffer.scope for buffer in touched.reads if buffer.dtype.is_float or buffer.scope is Scope.GLOBAL}
        tiles = [buffer for buffer in touched.writes if buffer.scope is Scope.SHARED]
        is_load = tiles and sources - {Scope.LOCAL} == {Scope.GLOBAL}
        if is_load and not contains((stmt,), Gemm) and not any(inner.stages for inner in find((stmt,), For)):
            yield stmt, max(tiles, key=lambda tile: (tile.size_bytes, tile.serial))


def _obstacle(load: Stmt, tile: Buffer, stream: Stream | None, loop: For, kernel: Kernel) -> Obstacle | None:
    touched = effects(load)
    if loop.stages <= 1:
        return Obstacle("its loop is not pipelined", "use T.Pipelined with num_stages=2 or more")
    if changed := sorted(b.name for b in touched.reads & effects(kernel).writes if b.scope is Scope.GLOBAL):
        return Obstacle(f"the kernel also writes {changed[0]}", "load from one tensor, and store to another")
    if may_jump(loop.body):
        return Obstacle("the loop may be left early", "work out the number of iterations before the loop")
    if stream and can_lead(stream, kernel):  # it is small, and a producer has the others
        return None
    if stream:
        reason = "its address or its condition depends on what the loop computes"
        return Obstacle(reason, "work those out from indices and input tensors alone")
    if len(touched.writes) > 1 or has_opaque((load,)) or not load.collective:
        return Obstacle("this is more than a load of one tile", "fill it by a T.copy or a T.Parallel loop of its own")
    if not overwrites(load, tile):
        return Obstacle(
            "part of it may keep its old values", "fill all of it at once, with zeros where nothing is read"
        )
    return Obstacle(
        "it is used through a view of part of it, before this load or outside this block",
        "load it under no condition of its own, and use it by its own name later in the same iteration",
    )
