"""What a kernel does before its body: it readies mbarriers and tensor maps, learns its warp, and awaits its turn."""

from __future__ import annotations

from dataclasses import replace

from tilewright.diagnostics import ProgramError
from tilewright.ir.arithmetic import cast, equal, product
from tilewright.ir.buffers import Scope
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import Const, Var
from tilewright.ir.program import Kernel, TensorMap
from tilewright.ir.statements import For, If, Let, Role, Stmt
from tilewright.ir.traverse import (
    arguments,
    branch,
    buffers_in,
    contains,
    effects,
    find,
    substitute_in,
    transform,
)
from tilewright.nvidia.base import WARP, registers_each
from tilewright.nvidia.mbarrier import MbarrierInit, MbarrierInitFence
from tilewright.nvidia.moves import AsyncCopy, VectorMove
from tilewright.nvidia.sync import Barrier, LaunchWait
from tilewright.nvidia.tensor_core import Mma, Wgmma
from tilewright.nvidia.tma import PrefetchMap
from tilewright.nvidia.warp import Exchange, Shuffle
from tilewright.passes.context import Context, Tactic
from tilewright.passes.rewriting import is_among
from tilewright.passes.schedule.register_budget import (
    BASE_REGISTERS,
    TYPICAL_SM_COUNT,
    blocks_by_memory,
)


def add_prologue(kernel: Kernel, context: Context) -> Kernel:
    at, body = kernel.at, kernel.body
    barriers = [buffer for buffer in buffers_in(body) if buffer.arrive_counts]
    if barriers and "mbarrier" not in context.arch.features:
        raise ProgramError(f"{context.arch} has no mbarriers", barriers[0].at, fix="compile for sm_80 or later")
    setup: list[Stmt] = [
        PrefetchMap(argument, at=at) for argument in arguments(kernel) if isinstance(argument, TensorMap)
    ]
    for buffer in barriers:
        counts = enumerate(buffer.arrive_counts)
        setup += (MbarrierInit(buffer.address(*buffer.indices(Const(n))), count, at=at) for n, count in counts)
    setup += [MbarrierInitFence(at=at)] * (bool(barriers) and "tma" in context.arch.features)
    if kernel.read_early is not None and not contains(body, LaunchWait):
        body = (LaunchWait(at=at), *body)
    body = (*branch(equal(kernel.thread, 0), setup), *[Barrier(at=at)] * bool(barriers), *body)
    body = transform(
        body, lambda s: replace(s, test=is_among(kernel.thread, s.threads)) if isinstance(s, Role) else None
    )
    if (contains(body, Wgmma) or contains(find(body, Role), Exchange)) and kernel.threads % WARP == 0:
        # Unless ptxas can tell that the warp's number is uniform, it keeps descriptors out of uniform registers, and
        # tests before each of a role's shuffles that the warp has not split.
        shuffled, warp = Var("warp_number", INT32), Var.below("warp", kernel.threads // WARP)
        body = (
            Shuffle(shuffled, "index", cast(kernel.thread // WARP, INT32), Const(0, INT32), at=at),
            Let(warp, cast(shuffled, INDEX), at=at),
            *substitute_in(body, {kernel.thread: warp * WARP + kernel.thread % WARP}),
        )
    return replace(kernel, body=body)


def free_registers(kernel: Kernel, context: Context) -> Kernel:
    """ptxas saves registers for blocks that may share a multiprocessor, unless it is told that there are few."""
    blocks = -(-product(kernel.grid).high // TYPICAL_SM_COUNT)
    is_alone = 2 * kernel.shared_bytes > context.arch.shared_bytes_per_sm
    is_small = 0 < blocks * kernel.threads <= 512 and kernel.read_early is None  # or it shares with other kernels
    # A cooperative grid must fit at once, and cards without `wgmma` may have far fewer multiprocessors.
    few = blocks == 1 and "wgmma" in context.arch.features if kernel.cooperative else is_alone or is_small
    if kernel.blocks_per_sm:
        return kernel
    if not (few or kernel.cooperative) and _stages_in_rounds(kernel):
        return replace(kernel, blocks_per_sm=1)
    # Where the arrays fit with ease, loads in flight must not take the registers of a block that would then run later.
    arrays = sum(b.size_bytes for b in buffers_in(kernel.body) if b.scope is Scope.LOCAL and not b.base) // 4
    if not few:
        return _in_one_wave(kernel, blocks, arrays, context)
    all_fit = not is_alone and 2 * arrays + BASE_REGISTERS <= registers_each(blocks * kernel.threads)
    return replace(kernel, blocks_per_sm=blocks if all_fit else 1)


def _stages_in_rounds(kernel: Kernel) -> bool:
    """Whether an unrolled loop with no branch fills shared memory by way of registers.

    To save those, ptxas would store each round before it loads the next, and so wait for memory in every one.
    """
    if contains(kernel.body, AsyncCopy, Wgmma, Mma):
        return False
    return any(
        any(move.source and move.source.buffer.scope is Scope.GLOBAL for move in find(loop.body, VectorMove))
        and any(buffer.scope is Scope.SHARED for buffer in effects(loop).writes)
        for loop in find(kernel.body, For)
        if loop.kind == "unrolled" and loop.extent.high > 1 and not contains(loop.body, If, Barrier)
    )


def _in_one_wave(kernel: Kernel, blocks: int, arrays: int, context: Context) -> Kernel:
    """Asks for all the blocks at once, where a few more registers would leave some for a second wave.

    Only if it loads by `cp.async`: other loads need those registers to be in flight together.
    """
    if not contains(kernel.body, AsyncCopy) or contains(kernel.body, Wgmma, Mma):
        return kernel
    threads, room = blocks * kernel.threads, min(blocks_by_memory(kernel.shared_bytes, context), 16)
    is_near = 512 < threads <= 1024 and blocks <= room and registers_each(threads) // 2 < arrays <= 128
    if not (is_near and context.has("wgmma") and context.allows(Tactic.OCCUPANCY)):
        return kernel
    context.used.add(Tactic.OCCUPANCY)
    return replace(kernel, blocks_per_sm=blocks)
