"""Barriers, and the asynchronous operations of hand-scheduled kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tilewright.ir.arithmetic import TRUE, ZERO, apply, equal, select
from tilewright.ir.buffers import Scope
from tilewright.ir.dtypes import UINT32
from tilewright.ir.expr import Address, Const, Expr, Load
from tilewright.ir.statements import Stmt, Store
from tilewright.language.buffers.memory import to_arrive_counts
from tilewright.language.buffers.tensors import Element, Tile, region_of
from tilewright.language.builder import collective, current, error, inside_kernel
from tilewright.language.control.branches import only_if
from tilewright.language.keywords import annotated, check_hints, to_flag
from tilewright.language.threads.external import address
from tilewright.language.tiles.copies import copy_asynchronously
from tilewright.language.values.scalars import Integer, Operand, convert, to_condition, to_index, to_int
from tilewright.nvidia import mbarrier as mbarriers
from tilewright.nvidia import moves, sync, tma
from tilewright.nvidia.base import WARP
from tilewright.nvidia.cluster import RemoteArrive
from tilewright.nvidia.sync import LaunchTrigger, LaunchWait
from tilewright.nvidia.tensor_core import PinRegisters, WgmmaCommit, WgmmaFence, WgmmaWait

_LAUNCH_CLUSTERS = "launch more with T.ClusterKernel(..., cluster_dims=...)"


def _emit(what: str, kind: Callable[..., Stmt], *operands: Any) -> None:
    builder = inside_kernel(f"T.{what}")
    builder.emit(kind(*operands, at=builder.at))


def _named_barrier(barrier_id: Integer | None, threads: Integer | None) -> tuple[Expr, Expr | None]:
    number = ZERO if barrier_id is None else to_index(barrier_id, "a barrier's number")
    count = None if threads is None else to_index(threads, "a barrier's thread count")
    if number.high < 0 or number.low >= sync.NAMED_BARRIERS:
        raise error(f"a barrier's number must be from 0 to {sync.NAMED_BARRIERS - 1}, not {barrier_id}")
    if isinstance(count, Const) and (count.value % WARP or count.value <= 0):
        raise error(f"a barrier counts whole warps, so {threads} threads cannot meet at one")
    return number, count


def sync_threads(barrier_id: Integer | None = None, arrive_count: Integer | None = None) -> None:
    """Waits for the block's threads; with arguments, for `arrive_count` threads at that named barrier."""
    _emit("sync_threads", sync.Barrier, *_named_barrier(barrier_id, arrive_count))


def named_barrier_arrive(barrier_id: Integer, thread_count: Integer) -> None:
    """Counts towards `T.sync_threads(barrier_id, thread_count)` without waiting."""
    _emit("named_barrier_arrive", sync.BarrierArrive, *_named_barrier(barrier_id, thread_count))


def sync_warp(mask: Integer | None = None) -> None:
    """Waits for the warp's lanes in `mask`, by default all."""
    _emit("sync_warp", sync.WarpBarrier, None if mask is None else convert(mask, UINT32))


def tvm_storage_sync(storage_scope: str) -> None:
    """`T.sync_threads` for "shared" or "shared.dyn", `T.sync_warp` for "warp", and `T.sync_grid` for "global"."""
    barriers: dict[str, Callable[[], None]]
    barriers = {"shared": sync_threads, "shared.dyn": sync_threads, "warp": sync_warp, "global": sync_grid}
    if storage_scope not in barriers:
        raise error(f"the scope must be one of {', '.join(barriers)}, not {storage_scope!r}")
    barriers[storage_scope]()


def sync_grid() -> None:
    """Waits for every block, and makes their writes visible. The whole grid must fit on the device at once."""
    builder = current("T.sync_grid")
    builder.emit(sync.GridBarrier(at=builder.at))


def pdl_sync() -> None:
    """Lets the kernel start while those before it on its stream still run, and waits here until they have ended.

    They must not write a tensor that is read before this line.
    """
    builder = current("T.pdl_sync")
    builder.emit(LaunchWait(at=builder.at))


def pdl_trigger() -> None:
    """Once every block has come here, the next kernel may start, if it is one that waits. It changes only speed."""
    builder = current("T.pdl_trigger")
    builder.emit(LaunchTrigger(at=builder.at))


def mbarrier_of(operand: Any) -> Address:
    region = region_of(operand, "an mbarrier")
    if not region.buffer.arrive_counts:
        raise error(f"`{region.buffer.name}` is not an mbarrier", "make one with T.alloc_barrier")
    if region.shape:
        raise error(f"`{region.buffer.name}` holds {region.shape[0]} barriers", "index it to choose one")
    return Address(region.buffer, region.origin)


def _cluster_size() -> int:
    return math.prod(current("a cluster").in_kernel("a cluster").cluster)


def to_rank(value: Integer) -> Expr:
    if (rank := to_index(value, "a block's rank")).high < 0 or rank.low >= _cluster_size():
        raise error(f"the cluster has {_cluster_size()} blocks, and none of rank {value}", _LAUNCH_CLUSTERS)
    return rank


def to_mask(value: Any) -> int:
    """0 unless it names several blocks."""
    if not 0 <= (mask := to_int(0 if value is None else value, "cluster_mask")) < 1 << _cluster_size():
        raise error(f"the cluster has {_cluster_size()} blocks, but cluster_mask is {mask:#b}", _LAUNCH_CLUSTERS)
    return mask if mask.bit_count() > 1 else 0


def mbarrier_arrive(mbarrier: Tile | Element, cta_id: Integer | None = None) -> None:
    """Each calling thread arrives once, on its own block's barrier or on that of the block with rank `cta_id`."""
    if cta_id is None:
        _emit("mbarrier_arrive", mbarriers.MbarrierArrive, mbarrier_of(mbarrier))
    else:
        _emit("mbarrier_arrive", RemoteArrive, mbarrier_of(mbarrier), to_rank(cta_id))


def mbarrier_wait_parity(mbarrier: Tile | Element, parity: Integer) -> None:
    """Waits until the phase of that parity is over. On a new barrier, 1 passes at once and 0 blocks."""
    _emit("mbarrier_wait_parity", mbarriers.MbarrierWait, mbarrier_of(mbarrier), to_index(parity, "a parity") % 2)


def mbarrier_expect_tx(mbarrier: Tile | Element, tx: Integer) -> None:
    """Each calling thread adds `tx` to the bytes that the current phase waits for."""
    _emit("mbarrier_expect_tx", mbarriers.MbarrierExpect, mbarrier_of(mbarrier), to_index(tx, "a byte count"))


def mbarrier_arrive_expect_tx(mbarrier: Tile | Element, tx: Integer) -> None:
    """`T.mbarrier_expect_tx`, then `T.mbarrier_arrive`."""
    _emit("mbarrier_expect_tx", mbarriers.MbarrierExpect, mbarrier_of(mbarrier), to_index(tx, "a byte count"), True)


def ptx_init_barrier_thread_count(barrier_id: Tile | Element, thread_count: int) -> None:
    """Makes an mbarrier new again, with another count. One thread calls it, and a barrier must follow."""
    (count,) = to_arrive_counts(to_int(thread_count, "a barrier's count"))
    _emit("ptx_init_barrier_thread_count", mbarriers.MbarrierInit, mbarrier_of(barrier_id), count, True)


def ptx_fence_barrier_init() -> None:
    """Makes the mbarriers that this thread has initialised visible to TMA and to the cluster."""
    _emit("ptx_fence_barrier_init", mbarriers.MbarrierInitFence)


def tma_copy(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    barrier: Tile | Element | None = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Starts a TMA copy. A load counts its bytes on `barrier` and does not arrive; a store is committed.

    Of the blocks in `cluster_mask`, the lowest loads its tile into them all, and each counts the bytes for itself.
    With `leader_scope_threads`, each run of that many threads makes a copy of its own.
    """
    check_hints(eviction_policy=eviction_policy)
    mask, scope = annotated(annotations, cluster_mask=cluster_mask, leader_scope_threads=leader_scope_threads)
    builder, counter = collective("T.tma_copy"), None if barrier is None else mbarrier_of(barrier)
    kernel = builder.in_kernel("T.tma_copy")
    size = kernel.threads if scope is None else to_int(scope, "leader_scope_threads")
    if size != kernel.threads and (size <= 0 or size % WARP or kernel.threads % size):
        raise error(f"leader_scope_threads must be whole warps that divide the block's {kernel.threads}, not {size}")
    for run in range(kernel.threads // size):
        with nullcontext() if size == kernel.threads else only_if(builder, equal(kernel.thread // size, run)):
            copy_asynchronously(src, dst, "tma", counter, "T.tma_copy", multicast=to_mask(mask))


def tma_store_arrive() -> None:
    """Closes this thread's group of TMA stores."""
    _emit("tma_store_arrive", tma.BulkCommit)


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` TMA stores have yet to read their tiles, or unless `read`, to finish."""
    _emit("tma_store_wait", tma.BulkWait, to_int(count, "the number of pending stores"), not to_flag(read, "read"))


def fence_proxy_async() -> None:
    """Orders this thread's writes to shared memory before later TMA and wgmma operations."""
    _emit("fence_proxy_async", tma.ProxyFence)


def async_copy(
    src: Tile | Element,
    dst: Tile | Element,
    *,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    annotations: Any = None,
) -> None:
    """Starts a copy from global to shared memory, and commits it as a group. `T.ptx_wait_group` waits."""
    check_hints(coalesced_width=coalesced_width)
    copy_asynchronously(src, dst, "async", None, "T.async_copy", *annotated(annotations, loop_layout=loop_layout))
    ptx_commit_group()


def ptx_cp_async(dst_ptr: Any, src_ptr: Any, num_elems: int, predicate: Operand | None = None) -> None:
    """One thread starts to copy 4, 8 or 16 bytes of elements from global to shared memory; zeros unless `predicate`."""
    target, source = address(dst_ptr), address(src_ptr)
    if (source.buffer.scope, target.buffer.scope) != (Scope.GLOBAL, Scope.SHARED):
        raise error("T.ptx_cp_async copies from global to shared memory")
    size = to_int(num_elems, "the number of elements") * target.buffer.dtype.bits / 8
    wanted = TRUE if predicate is None else to_condition(predicate)
    if num_elems == 1 and size < 4 and source.buffer.dtype is target.buffer.dtype:  # for a vectorised loop to widen
        value = select(wanted, Load(source.buffer, source.args), Const(0, source.buffer.dtype))
        return _emit("ptx_cp_async", Store, Load(target.buffer, target.args), value, True)
    if size not in (4, 8, 16):
        raise error(f"T.ptx_cp_async copies 4, 8 or 16 bytes, but {num_elems} of {target.buffer.dtype} are {size:g}")
    valid = apply("and", wanted, source.buffer.contains(source.args))
    _emit("ptx_cp_async", moves.AsyncCopy, target, source, int(size), valid)


def ptx_commit_group() -> None:
    """Closes this thread's group of asynchronous copies."""
    _emit("ptx_commit_group", moves.AsyncCommit)


def ptx_wait_group(num: int) -> None:
    """Waits until at most `num` of this thread's groups of asynchronous copies are unfinished."""
    _emit("ptx_wait_group", moves.AsyncWait, to_int(num, "the number of pending groups"))


def cp_async_barrier_noinc(barrier: Tile | Element) -> None:
    """Each calling thread arrives once, when the asynchronous copies it has started have landed."""
    _emit("cp_async_barrier_noinc", mbarriers.AsyncArrive, mbarrier_of(barrier))


def ptx_cp_async_barrier(barrier_id: Tile | Element) -> None:
    """The barrier's phase also waits for the asynchronous copies that this thread has started. It is no arrival."""
    _emit("ptx_cp_async_barrier", mbarriers.AsyncArrive, mbarrier_of(barrier_id), True)


def wait_wgmma(id: int) -> None:
    """Waits until at most `id` of the MMAs started by `T.wgmma_gemm` are unfinished."""
    _emit("wait_wgmma", WgmmaWait, to_int(id, "the number of pending MMAs"))


def warpgroup_arrive() -> None:
    """Orders the warp group's accesses to registers before the `wgmma` instructions that follow."""
    _emit("warpgroup_arrive", WgmmaFence)


def warpgroup_commit_batch() -> None:
    """Closes a group of `wgmma` instructions, which may be empty. `T.wgmma_gemm` closes its own."""
    _emit("warpgroup_commit_batch", WgmmaCommit)


def warpgroup_wait(num_mma: int) -> None:
    """Waits until at most `num_mma` groups of `wgmma` instructions are unfinished."""
    wait_wgmma(num_mma)


def warpgroup_fence_operand(buffer: Any, offset: Any = 0, num_regs: Any = None, dtype: Any = None) -> None:
    """Keeps accesses to an array that inline `wgmma` uses on their side of this line. `T.wgmma_gemm` needs none."""
    held = address(buffer).buffer.root
    if held.scope is Scope.LOCAL and held.size_bytes % 4 == 0:
        _emit("warpgroup_fence_operand", PinRegisters, held)


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """The calling warp group raises or lowers its registers per thread. It changes only speed."""
    count = to_int(reg_count, "a register count")
    if count % 8 or not 24 <= count <= 256:
        raise error(f"a register count must be a multiple of 8 from 24 to 256, not {count}")
    _emit("set_max_nreg", sync.SetRegisters, count, bool(is_inc))


def inc_max_nreg(reg_count: int) -> None:
    """The calling warp group raises its registers per thread to `reg_count`."""
    set_max_nreg(reg_count, 1)


def dec_max_nreg(reg_count: int) -> None:
    """The calling warp group lowers its registers per thread to `reg_count`."""
    set_max_nreg(reg_count, 0)


def register_hint(reg_count: int | None = None) -> None:
    """A hint that is accepted and not needed: the compiler budgets the registers of the roles that it makes."""


def placement_hint(*args: Any, **kwargs: Any) -> None:
    """A hint about caches or occupancy that is accepted, and changes nothing."""
