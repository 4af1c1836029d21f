"""Adds up the parts that a cluster's blocks hold, and keeps them from reaching into one that is not running."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from math import gcd

from tilewright.analysis.clusters import cooperates, rank_of, reaches_other_blocks
from tilewright.analysis.uniformity import Uniformity
from tilewright.diagnostics import Position
from tilewright.ir.arithmetic import FALSE, TRUE, equal, less
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Role, Stmt, Store
from tilewright.ir.tiles import ClusterSum
from tilewright.ir.traverse import branch, contains, effects, find, map_blocks, transform, walk
from tilewright.nvidia.cluster import ClusterArrive, ClusterWait, RemoteArrive, RemoteLoad, RemoteMove, RemoteSend
from tilewright.nvidia.mbarrier import MbarrierWait
from tilewright.nvidia.moves import VectorMove
from tilewright.nvidia.sync import ThreadExit
from tilewright.passes.context import VECTOR_BYTES, Context
from tilewright.passes.rewriting import is_among, local, repeat, temporary, thread_in_group

RUNS_IN_FLIGHT = 8


def sum_in_cluster(stmt: ClusterSum, holders: Mapping[Buffer, range], kernel: Kernel) -> Block:
    """`holders` has each fragment's registers and threads. A thread reads only what its namesakes have stored."""
    rank, at, start = rank_of(kernel.block_indices, kernel.cluster), stmt.at, 0
    stores, loads = list[Stmt](), list[Stmt]()
    for held, group in holders.items():
        shape = (held.static_shape[0] // (width := gcd(held.static_shape[0], 4)), len(group), width)
        slots = stmt.scratch.view(f"{held.name}_slots", shape, held.dtype, start)
        start += -(-slots.size_bytes // VECTOR_BYTES) * VECTOR_BYTES
        store, load = _through_slots(held, slots, thread_in_group(kernel, group) - group.start, kernel.cluster[0], at)
        stores += branch(is_among(kernel.thread, group), store)
        loads += branch(is_among(kernel.thread, group), load)
    stored, read = ((ClusterArrive(at=at), ClusterWait(at=at)) for _ in range(2))
    return *branch(less(0, rank), stores), *stored, *branch(equal(rank, 0), loads), *read


def _through_slots(held: Buffer, slots: Buffer, thread: Expr, blocks: int, at: Position | None) -> tuple[Block, Block]:
    runs, _, width = slots.static_shape
    size, batch = width * held.dtype.bytes, gcd(runs, RUNS_IN_FLIGHT)
    part = temporary(f"{held.name}_part", batch * width, held.dtype)

    def store(run: Expr) -> Block:
        return (VectorMove(slots.address(run, thread, 0), held.address(run * width), size, at=at),)

    def add(other: Expr, first: Expr) -> Block:
        def load(n: Expr) -> Block:
            return (RemoteLoad(part.address(n * width), slots.address(first + n, thread, 0), size, other, at=at),)

        def extend(n: Expr) -> Block:
            return (Store(total := held.load(first * width + n), total + part.load(n), at=at),)

        return *repeat("run", batch, load), *repeat("word", batch * width, extend)

    def add_all(other: Expr) -> Block:
        return repeat("batch", runs // batch, lambda number: add(other + 1, number * batch))

    return repeat("run", runs, store), repeat("other", blocks - 1, add_all, "rolled")


def join_cluster(kernel: Kernel, context: Context) -> Kernel:
    """The prologue then goes before the first barrier. Its fence publishes the mbarriers, so that one is relaxed."""
    if not reaches_other_blocks(kernel.body):
        return kernel
    touched, at = effects(kernel), kernel.at
    through_tensors = any(buffer.scope is Scope.GLOBAL for buffer in touched.reads & touched.writes)
    needs_no_fence = context.has("async_store") and _only_sends(kernel.body)
    passes_data = through_tensors or (contains(kernel.body, RemoteMove) and not needs_no_fence)
    signalled = {arrival.barrier.buffer for arrival in find(kernel.body, RemoteArrive) if passes_data}

    def scoped(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, RemoteArrive):
            return replace(stmt, publishes=passes_data)
        return replace(stmt, in_cluster=stmt.barrier.buffer in signalled) if isinstance(stmt, MbarrierWait) else None

    body, ending = _with_ending(transform(kernel.body, scoped), at)
    uniformity = Uniformity(replace(kernel, body=body))
    if kernel.schedule and kernel.schedule.producer:  # its two roles are then the whole kernel
        body = tuple(map_blocks(role, lambda own: _ending_together(own, ending, uniformity)) for role in body)
    else:
        body = _ending_together(body, ending, uniformity)
    if not reaches_other_blocks(transform(body, lambda s: () if isinstance(s, RemoteLoad) else None)):
        return replace(kernel, body=body)  # a load has already waited for what it reads
    return replace(kernel, body=(ClusterArrive(relaxed=True, at=at), ClusterWait(at=at), *body))


def _only_sends(body: Block) -> bool:
    """Whether one mbarrier orders all that the blocks pass each other, and each piece brings its own arrival."""
    sends, remote = find(body, RemoteSend), [stmt for stmt in walk(body) if isinstance(stmt, RemoteMove | RemoteArrive)]
    has_one_barrier = [buffer.static_shape for buffer in {send.barrier.buffer for send in sends}] == [(1,)]
    return has_one_barrier and sends == remote and all(arrival.relaxed for arrival in find(body, ClusterArrive))


def strengthen_arrivals(kernel: Kernel, context: Context) -> Kernel:
    """A relaxed arrival came with TMA's instructions, a release after clusters did. A plain one promises more."""
    if "tma" in context.arch.features or not kernel.cluster:
        return kernel
    body = transform(kernel.body, lambda s: replace(s, relaxed=False) if isinstance(s, ClusterArrive) else None)
    return replace(kernel, body=body)


def _with_ending(body: Block, at: Position | None) -> tuple[Block, Block]:
    """Also gives the closing barrier. A thread that has arrived without waiting must wait before it arrives again."""
    ending = (ClusterArrive(at=at), ClusterWait(at=at))
    blocks = (body, *(getattr(stmt, name) for stmt in walk(body) for name in stmt.blocks))
    awaited = {stmt for block in blocks for stmt, following in pairwise(block) if isinstance(following, ClusterWait)}
    if all(arrival in awaited for arrival in find(body, ClusterArrive)):
        return body, ending
    pending = local("has_arrived", (), BOOL).load()

    def noted(stmt: Stmt) -> Block | None:
        if isinstance(stmt, ClusterArrive | ClusterWait):
            return stmt, Store(pending, TRUE if isinstance(stmt, ClusterArrive) else FALSE, at=stmt.at)
        return None

    return transform(body, noted), (*branch(pending, (ClusterWait(at=at),)), *ending)


def _ending_together(body: Block, ending: Block, uniformity: Uniformity) -> Block:
    """Each thread passes the cluster's barrier after its last dealings with another block.

    One more at the very end would keep the block waiting until all its stores had landed.
    """

    def before_exits(block: Block) -> Iterator[Stmt]:
        """Only where all the block returns: its own barriers would wait for threads that were held here."""
        for stmt in block:
            yield from map(replace, ending) if isinstance(stmt, ThreadExit) else ()
            yield stmt if isinstance(stmt, Role) or uniformity.diverges(stmt) else map_blocks(stmt, before_exits)

    dealings = [stmt for stmt in body if cooperates((stmt,))]
    if [type(stmt) for stmt in dealings[-2:]] == [ClusterArrive, ClusterWait]:
        end = body.index(dealings[-1])
        return *before_exits(body[:end]), *body[end:]
    return *before_exits(body), *map(replace, ending)
