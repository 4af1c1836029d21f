"""Keeps the blocks of a cluster from reaching into one that has not started, or that has ended."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.clusters import cooperates, reaches_other_blocks
from tilewright.diagnostics import Position
from tilewright.ir.buffers import Scope
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.traverse import contains, effects, find, map_blocks, transform
from tilewright.nvidia.cluster import ClusterArrive, ClusterWait, RemoteArrive, RemoteMove
from tilewright.nvidia.mbarrier import MbarrierWait
from tilewright.passes.context import Context


def join_cluster(kernel: Kernel, context: Context) -> Kernel:
    """The prologue then goes before the first barrier. Its fence publishes the mbarriers, so that one is relaxed."""
    if not reaches_other_blocks(kernel.body):
        return kernel
    touched, at = effects(kernel), kernel.at
    passes_data = contains(kernel.body, RemoteMove) or any(
        buffer.scope is Scope.GLOBAL for buffer in touched.reads & touched.writes
    )

    signalled = {arrival.barrier.buffer for arrival in find(kernel.body, RemoteArrive) if passes_data}

    def scoped(stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, RemoteArrive):
            return replace(stmt, publishes=passes_data)
        return replace(stmt, in_cluster=stmt.barrier.buffer in signalled) if isinstance(stmt, MbarrierWait) else None

    body = transform(kernel.body, scoped)
    if kernel.schedule and kernel.schedule.producer:  # its two roles are then the whole kernel
        body = tuple(map_blocks(role, lambda own: _ending_together(own, at)) for role in body)
    else:
        body = _ending_together(body, at)
    return replace(kernel, body=(ClusterArrive(relaxed=True, at=at), ClusterWait(at=at), *body))


def strengthen_arrivals(kernel: Kernel, context: Context) -> Kernel:
    """A relaxed arrival came with TMA's instructions, a release after clusters did. A plain one promises more."""
    if "tma" in context.arch.features or not kernel.cluster:
        return kernel
    body = transform(kernel.body, lambda s: replace(s, relaxed=False) if isinstance(s, ClusterArrive) else None)
    return replace(kernel, body=body)


def _ending_together(body: Block, at: Position | None) -> Block:
    """Each thread passes the cluster's barrier after its last dealings with another block.

    One more at the very end would keep the block waiting until all its stores had landed.
    """
    if [type(stmt) for stmt in body if cooperates((stmt,))][-2:] == [ClusterArrive, ClusterWait]:
        return body
    return (*body, ClusterArrive(at=at), ClusterWait(at=at))
