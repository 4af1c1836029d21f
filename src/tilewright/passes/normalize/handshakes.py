"""Gives a pipelined loop its stages where the program's own roles hand each tile over through a pair of mbarriers.

    loader: wait(free, (k + 1) % 2); load(a); arrive(full)      ->      a[k % stages], and a pair for each stage
    users:  wait(full, k % 2); use(a); arrive(free)

Legal when the loader does nothing else, the tiles and barriers have no other use, and the users do not count on being
kept in step by them. Then nobody can tell how far it has run ahead.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright._records import Value
from tilewright.analysis.liveness import may_jump
from tilewright.analysis.signals import signals
from tilewright.analysis.thread_groups import groups_using, overlap
from tilewright.analysis.tile_loads import is_tile_load
from tilewright.ir.arithmetic import index
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address, Expr
from tilewright.ir.program import Kernel
from tilewright.ir.stacks import in_stage
from tilewright.ir.statements import Block, For, Let, Role, Stmt
from tilewright.ir.tiles import Copy
from tilewright.ir.traverse import buffers_in, effects, find, map_elements, transform, walk
from tilewright.nvidia.mbarrier import MbarrierArrive, MbarrierWait
from tilewright.nvidia.sync import Barrier
from tilewright.passes.context import Context, Tactic
from tilewright.passes.normalize.fragment_homes import changes_hands
from tilewright.passes.sync.pack_shared import WIDEST_SWIZZLE_PERIOD


class _Handshake(Value):
    free: Buffer
    full: Buffer
    tiles: tuple[Buffer, ...]


def stage_handshakes(kernel: Kernel, context: Context) -> Kernel:
    for place, loop in enumerate(kernel.body) if context.allows(Tactic.STAGED_HANDSHAKES) else ():
        if isinstance(loop, For) and loop.stages > 1 and (handshakes := _handshakes(kernel, place, loop, context)):
            context.used.add(Tactic.STAGED_HANDSHAKES)
            names = ", ".join(tile.name for handshake in handshakes for tile in handshake.tiles)
            context.remark("pipelining", f"{names} and their barriers get {loop.stages} stages", loop.at)
            kernel = replace(kernel, body=(*kernel.body[:place], _staged(loop, handshakes), *kernel.body[place + 1 :]))
    return kernel


def _handshakes(kernel: Kernel, place: int, loop: For, context: Context) -> list[_Handshake]:
    before, after = kernel.body[:place], kernel.body[place + 1 :]
    if not all(isinstance(stmt, Role | Let) for stmt in (*loop.body, *after)) or may_jump(loop.body):
        return []
    roles: dict[range, Block] = defaultdict(tuple)
    for role in (stmt for stmt in loop.body if isinstance(stmt, Role)):
        roles[role.threads] += role.body
    loader = next((threads for threads, body in roles.items() if _loading(body, loop)), None)
    if loader is None:
        return []
    work = roles.pop(loader)
    handshakes = _loading(work, loop)
    own = [buffer for handshake in handshakes for buffer in (handshake.free, handshake.full, *handshake.tiles)]
    names = [stmt for stmt in loop.body if isinstance(stmt, Let)]
    viewed = {view.base for view in buffers_in(kernel.body)}
    taken = {*buffers_in((*before, *names, *after)), *viewed, *kernel.layouts}
    read = effects(*names, *(stmt for stmt in work if isinstance(stmt, Let | Copy))).reads
    is_alone = not any(overlap(loader, other) for other in (*roles, *(role.threads for role in find(after, Role))))
    is_steady = all(buffer.scope is Scope.GLOBAL and buffer not in effects(kernel).writes for buffer in read)
    if not (is_alone and is_steady and len(set(own)) == len(own) and taken.isdisjoint(own)):
        return []
    if not _may_drift_apart(roles, set(own), kernel, context):
        return []
    return handshakes if all(_is_kept(handshake, loader, roles, loop) for handshake in handshakes) else []


def _may_drift_apart(users: dict[range, Block], own: set[Buffer], kernel: Kernel, context: Context) -> bool:
    """With one stage, no thread starts on a tile until all have given back the last. That orders their other work."""
    private = {buffer for buffer, groups in groups_using(kernel).items() if not changes_hands(kernel, buffer, groups)}
    for threads, body in users.items():
        written = {buffer for buffer in effects(*body).writes - own - private if buffer.scope is not Scope.LOCAL}
        others = effects(*(stmt for group, work in users.items() if group != threads for stmt in work)).buffers
        gets_barriers = context.options.implicit_barriers and all(b.scope is not Scope.GLOBAL for b in written)
        if written & others or (written and not gets_barriers):
            return False
        if any(signals(s) and not isinstance(s, Barrier) and own.isdisjoint(effects(s).writes) for s in walk(body)):
            return False
    return True


def _loading(body: Block, loop: For) -> list[_Handshake]:
    """Those that a role loads for, if that is all it does."""
    found, free, loads = list[_Handshake](), None, list[Copy]()
    for stmt in body:
        match stmt:
            case Let():
                pass
            case MbarrierWait() if free is None and _waits_for(stmt, loop.var + 1):
                free = stmt.barrier.buffer
            case Copy(mode="sync" | "tma", multicast=0) if free and is_tile_load(stmt) and stmt.target.is_whole:
                loads.append(stmt)
            case MbarrierArrive() if free and loads and all(load.barrier in (None, stmt.barrier) for load in loads):
                found.append(_Handshake(free, stmt.barrier.buffer, tuple(load.target.buffer for load in loads)))
                free, loads = None, []
            case _:
                return []
    return [] if free else found


def _waits_for(wait: MbarrierWait, phase: Expr) -> bool:
    return wait.parity is phase % 2


def _is_kept(handshake: _Handshake, loader: range, users: dict[range, Block], loop: For) -> bool:
    """Whether each barrier turns once an iteration, and the tiles are used only between the two."""
    own, releasing = {handshake.free, handshake.full, *handshake.tiles}, 0
    for threads, body in users.items():
        match [stmt for stmt in body if not own.isdisjoint(buffers_in((stmt,)))]:
            case []:
                pass
            case [MbarrierWait() as wait, *uses, MbarrierArrive() as release] if (
                (wait.barrier.buffer, release.barrier.buffer) == (handshake.full, handshake.free)
                and _waits_for(wait, loop.var)
                and own.isdisjoint(effects(*uses).writes)
                and own.intersection(buffers_in(uses)) <= set(handshake.tiles)
            ):
                releasing += len(threads)
            case _:
                return False
    is_aligned = all(not tile.base and tile.size_bytes % WIDEST_SWIZZLE_PERIOD == 0 for tile in handshake.tiles)
    return is_aligned and (handshake.full.arrive_counts, handshake.free.arrive_counts) == ((len(loader),), (releasing,))


def _staged(loop: For, handshakes: list[_Handshake]) -> For:
    stage, turn, count = loop.var % loop.stages, loop.var // loop.stages, index(loop.stages)
    phases = {barrier: phase for h in handshakes for barrier, phase in ((h.full, turn), (h.free, turn + 1))}
    barriers = {b: replace(b, shape=(count,), arrive_counts=b.arrive_counts * loop.stages) for b in phases}
    tiles = {tile: replace(tile, shape=(count, *tile.shape)) for h in handshakes for tile in h.tiles}

    def rephased(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, MbarrierWait) and stmt.barrier.buffer in phases:
            return replace(stmt, parity=phases[stmt.barrier.buffer] % 2)
        return None

    body = map_elements(transform(loop.body, rephased), barriers, lambda e: Address(barriers[e.buffer], (stage,)))
    return replace(loop, body=in_stage(body, tiles, stage))
