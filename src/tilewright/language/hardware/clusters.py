"""Barriers and copies between the blocks of a cluster, and a block's place in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.analysis.clusters import rank_of
from tilewright.ir.arithmetic import ONE, ZERO
from tilewright.ir.buffers import Region, Scope
from tilewright.ir.expr import Address, Expr
from tilewright.ir.tiles import Copy
from tilewright.language.buffers.memory import alloc_barrier
from tilewright.language.buffers.tensors import Array, Element, Tile, describe
from tilewright.language.builder import Builder, OpenKernel, collective, current, error
from tilewright.language.control.loops import shared_out
from tilewright.language.keywords import annotated, check_hints
from tilewright.language.threads.synchronisation import mbarrier_of, to_mask, to_rank
from tilewright.language.tiles.copies import copy
from tilewright.language.tiles.pairing import paired
from tilewright.language.values.scalars import Integer, Scalar, from_extent, from_index
from tilewright.layout.shared import CHUNK_BYTES
from tilewright.nvidia.cluster import ClusterArrive, ClusterWait, RemoteArrive, RemoteMove, RemoteSend
from tilewright.nvidia.sync import Barrier


def _kernel() -> OpenKernel:
    return current("a cluster").in_kernel("a cluster")


def block_rank_in_cluster() -> Scalar:
    """The block's number in its cluster, with x running fastest."""
    return from_index(rank_of(_kernel().block_indices, _kernel().cluster))


def get_cluster_dims() -> list[int]:
    """How many blocks a cluster has along x, y and z."""
    return [*_kernel().cluster, 1, 1, 1][:3]


def get_cluster_size() -> int:
    """How many blocks a cluster has."""
    return math.prod(_kernel().cluster)


def get_cluster_extents() -> list[Integer]:
    """How many clusters the grid has along x, y and z."""
    return [from_extent(extent // side) for extent, side in zip((*_kernel().grid, ONE, ONE), get_cluster_dims())]


def get_cluster_extent(dim: int = 0) -> Integer:
    """How many clusters the grid has along `dim`."""
    return get_cluster_extents()[_dimension(dim)]


def get_cluster_ids() -> list[Scalar]:
    """The indices of the block's cluster, one for each dimension of the grid."""
    return [from_index(block // side) for block, side in zip(_kernel().block_indices, get_cluster_dims())]


def get_cluster_id(dim: int = 0) -> Scalar:
    """The index of the block's cluster along `dim`."""
    return [*get_cluster_ids(), from_index(ZERO), from_index(ZERO)][_dimension(dim)]


def _dimension(dim: int) -> int:
    if dim not in (0, 1, 2):
        raise error(f"a cluster's dimension must be 0, 1 or 2, not {dim}")
    return dim


def cluster_arrive() -> None:
    """The calling thread arrives at the cluster's barrier, and publishes its writes."""
    (builder := collective("T.cluster_arrive")).emit(ClusterArrive(at=builder.at))


def cluster_arrive_relaxed() -> None:
    """`T.cluster_arrive`, without ordering any access to memory."""
    (builder := collective("T.cluster_arrive_relaxed")).emit(ClusterArrive(relaxed=True, at=builder.at))


def cluster_wait() -> None:
    """Waits until every thread of the cluster has arrived or exited."""
    (builder := collective("T.cluster_wait")).emit(ClusterWait(at=builder.at))


def cluster_sync() -> None:
    """`T.cluster_arrive`, then `T.cluster_wait`."""
    builder = collective("T.cluster_sync")
    builder.emit(ClusterArrive(at=builder.at))
    builder.emit(ClusterWait(at=builder.at))


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Array:
    """`T.alloc_barrier`: each block has its own, and other blocks may arrive on it from the kernel's start."""
    _kernel().has_cluster_barriers = True
    return alloc_barrier(arrive_count)


def copy_cluster(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    dst_block: Integer | None = None,
    cluster_mask: int | None = None,
    remote_barrier: Tile | Element | None = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """With `dst_block`, copies a shared tile into that block, and then arrives once on its `remote_barrier`.

    With `cluster_mask`, loads a tile: each block in the mask gets the one that the lowest of them names.
    """
    builder = collective("T.copy_cluster")
    check_hints(coalesced_width=coalesced_width, eviction_policy=eviction_policy)
    given = {"dst_block": dst_block, "cluster_mask": cluster_mask, "loop_layout": loop_layout}
    dst_block, cluster_mask, loop_layout = annotated(annotations, **given)
    if dst_block is not None and cluster_mask is not None:
        raise error("T.copy_cluster takes dst_block or cluster_mask, but not both")
    if dst_block is None and remote_barrier is not None:
        raise error("remote_barrier needs a dst_block", "to multicast onto a barrier, use T.tma_copy")
    if dst_block is None and not cluster_mask:
        return copy(src, dst, loop_layout=loop_layout)
    if loop_layout is not None:
        raise error("a copy between blocks cannot have a loop_layout", "leave it out")
    source, target = paired(src, dst, "T.copy_cluster")
    origin = Scope.GLOBAL if dst_block is None else Scope.SHARED
    if (source.buffer.scope, target.buffer.scope) != (origin, Scope.SHARED):
        message = f"with {'cluster_mask' if dst_block is None else 'dst_block'}, T.copy_cluster copies from"
        raise error(f"{message} {origin.value} to shared memory, not from {describe(source)} to {describe(target)}")
    if dst_block is None:
        return builder.emit(Copy(source, target, multicast=to_mask(cluster_mask), at=builder.at))
    rank = builder.settle(to_rank(dst_block), "rank")
    return _send(builder, source, target, rank, remote_barrier)


def _send(builder: Builder, source: Region, target: Region, rank: Expr, remote_barrier: Tile | Element | None) -> None:
    """The threads move the tile, in the widest pieces that its alignment allows."""
    dtype, shape = source.buffer.dtype, source.shape or (ONE,)
    if dtype is not target.buffer.dtype:
        raise error(
            f"a copy between blocks cannot convert {describe(source)} to {describe(target)}", "use T.copy first"
        )
    bounds = (x for r in (source, target) for x in (r.origin[-1], r.extents[-1], *r.buffer.strides[:-1]))
    offsets = (8 * region.buffer.offset_bytes for region in (source, target))
    bits = math.gcd(8 * CHUNK_BYTES, *offsets, *(bound.divisor * dtype.bits for bound in bounds))
    if bits < 8:
        raise error(f"a copy between blocks moves whole bytes, which {describe(source)} may not be")
    width = bits // dtype.bits
    pieces, at = (*shape[:-1], shape[-1] // width), builder.at
    if remote_barrier is not None and pieces == (ONE,) and bits >= 32:
        builder.emit(Barrier(at=at))
        with shared_out(builder, (ONE,)):
            barrier = mbarrier_of(remote_barrier)
            there, here = (Address(r.buffer, r.origin) for r in (target, source))
            builder.emit(RemoteSend(barrier=barrier, rank=rank, target=there, source=here, size_bytes=bits // 8, at=at))
        return
    with shared_out(builder, pieces) as (*rows, piece):
        there, here = (Address(r.buffer, r.indices((*rows, piece * width)[: len(r.axes)])) for r in (target, source))
        builder.emit(RemoteMove(there, here, bits // 8, rank, at=at))
    if remote_barrier is not None:
        builder.emit(Barrier(at=at))
        with shared_out(builder, (ONE,)):
            builder.emit(RemoteArrive(mbarrier_of(remote_barrier), rank, at=at))
