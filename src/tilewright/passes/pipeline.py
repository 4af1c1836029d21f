"""The stages and their passes, in order."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright._collector import collector_paused
from tilewright.cuda.architecture import Architecture
from tilewright.ir.checker import check
from tilewright.ir.printer import Names
from tilewright.ir.program import Facts, Kernel, Program
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Parallel
from tilewright.ir.traverse import map_blocks, transform
from tilewright.passes.context import Context, Tactic
from tilewright.passes.lower import verify as thread
from tilewright.passes.lower.addresses import lower_addresses
from tilewright.passes.lower.clusters import join_cluster, strengthen_arrivals
from tilewright.passes.lower.distribute import distribute
from tilewright.passes.lower.early_start import start_early
from tilewright.passes.lower.fast_math import approximate_math
from tilewright.passes.lower.group_barriers import name_group_barriers
from tilewright.passes.lower.host_values import hoist_host_values
from tilewright.passes.lower.lane_tests import lift_lane_tests
from tilewright.passes.lower.loads_first import load_ragged_rounds_first
from tilewright.passes.lower.lookups import name_lookups
from tilewright.passes.lower.loop_copies import copy_loops_for_warpgroups
from tilewright.passes.lower.mma_chains import chain_mmas
from tilewright.passes.lower.packing import pack_lanes
from tilewright.passes.lower.pointers import branch_on_alignment
from tilewright.passes.lower.prologue import add_prologue, free_registers
from tilewright.passes.lower.read_ahead import read_ahead
from tilewright.passes.lower.register_choices import choose_registers
from tilewright.passes.lower.serial_runs import vectorize_serial_loops
from tilewright.passes.lower.sub_byte import unpack_sub_bytes
from tilewright.passes.lower.unrolling import batch_loads, limit_unrolling
from tilewright.passes.lower.vectorize import vectorize
from tilewright.passes.lower.verify import check_instructions
from tilewright.passes.normalize import verify as tile
from tilewright.passes.normalize.branches import join_branches
from tilewright.passes.normalize.counters import unify_counters
from tilewright.passes.normalize.exits import remove_exits, tighten_loops
from tilewright.passes.normalize.expand_tiles import expand_tiles
from tilewright.passes.normalize.exponentials import fold_exponentials
from tilewright.passes.normalize.fragment_homes import (
    check_reducer_groups,
    separate_groups,
    share_reinterpreted_fragments,
)
from tilewright.passes.normalize.grids import fit_clusters, unflatten_grid
from tilewright.passes.normalize.handshakes import stage_handshakes
from tilewright.passes.normalize.launch_waits import place_launch_wait
from tilewright.passes.normalize.loads import normalize_loads
from tilewright.passes.normalize.loop_axes import follow_tile_axes
from tilewright.passes.normalize.loop_forms import tidy_loops
from tilewright.passes.normalize.masks import skip_masks
from tilewright.passes.normalize.operands import keep_operands_in_registers
from tilewright.passes.normalize.own_waits import take_over_mma_waits
from tilewright.passes.normalize.row_passes import multiply_in_passes
from tilewright.passes.normalize.scales import sink_scales
from tilewright.passes.normalize.spare_barriers import drop_spare_barriers
from tilewright.passes.normalize.thread_count import check_holdings, fit_thread_count
from tilewright.passes.normalize.thread_loads import collect_thread_loads
from tilewright.passes.place import verify as placed
from tilewright.passes.place.alignment import remark_on_alignment
from tilewright.passes.place.bare_fragments import place_bare_fragments
from tilewright.passes.place.clears import fold_clears
from tilewright.passes.place.coalescing import spread_free_loops
from tilewright.passes.place.hand_copies import fit_hand_copies
from tilewright.passes.place.infer_layouts import infer_layouts
from tilewright.passes.place.mma import choose_mmas
from tilewright.passes.place.partial_sums import defer_sums
from tilewright.passes.place.reducers import settle_reducers
from tilewright.passes.place.shared_layouts import choose_shared_layouts
from tilewright.passes.place.sparse_operands import widen_metadata_loads
from tilewright.passes.place.split_k import split_k
from tilewright.passes.place.tile_stores import store_through_tma
from tilewright.passes.place.updates import reduce_in_open_loops
from tilewright.passes.place.wide_stores import widen_stores
from tilewright.passes.prepare.grid_barriers import split_at_grid_barriers
from tilewright.passes.prepare.launches import bind_loops, check_limits, serialize_inner_loops, verify_host_code
from tilewright.passes.prepare.math_calls import resolve_math_calls
from tilewright.passes.prepare.mistakes import warn_of_mistakes
from tilewright.passes.prepare.multicasts import share_multicast_origins
from tilewright.passes.prepare.own_barriers import join_roles_at_barriers, order_tile_stores
from tilewright.passes.prepare.promises import note_promises
from tilewright.passes.prepare.roles import find_roles
from tilewright.passes.prepare.telling_loops import deal_telling_loops
from tilewright.passes.schedule import verify as planned
from tilewright.passes.schedule.policy import plan_schedule
from tilewright.passes.stages import Stage
from tilewright.passes.sync import verify as synchronised
from tilewright.passes.sync.barriers import place_barriers
from tilewright.passes.sync.copies import expand_remaining_copies
from tilewright.passes.sync.early_loads import start_loads_early
from tilewright.passes.sync.expand import expand_schedule
from tilewright.passes.sync.mma_waits import place_mma_waits
from tilewright.passes.sync.pack_shared import SharedMemoryExceeded, open_pool, pack_shared, require_room
from tilewright.passes.sync.proxy_fences import place_proxy_fences
from tilewright.passes.sync.register_trades import check_register_trades
from tilewright.passes.sync.roles import split_roles
from tilewright.passes.sync.warm_cache import warm_cache

Observer = Callable[[str, Program], None]

_NORMALIZE = (
    place_launch_wait,
    fit_clusters,
    stage_handshakes,
    take_over_mma_waits,
    remove_exits,
    unify_counters,
    collect_thread_loads,
    drop_spare_barriers,
    unflatten_grid,
    fit_thread_count,
    check_holdings,
    share_reinterpreted_fragments,
    separate_groups,
    follow_tile_axes,
    normalize_loads,
    expand_tiles,
    sink_scales,
    fold_exponentials,
    keep_operands_in_registers,
    multiply_in_passes,
    skip_masks,
    reduce_in_open_loops,
    tidy_loops,
    join_branches,
    tighten_loops,
)
_PLACE = (
    widen_metadata_loads,
    choose_mmas,
    tidy_loops,  # again, for the loops that feed the MMAs
    settle_reducers,
    fold_clears,
    place_bare_fragments,
    infer_layouts,
    check_holdings,  # again, now that it is known which fragments have several holders
    choose_shared_layouts,
    fit_hand_copies,
    defer_sums,
    store_through_tma,
    remark_on_alignment,
    widen_stores,
    split_k,
)
_SYNC = (
    expand_schedule,
    start_loads_early,
    place_mma_waits,
    # Barriers go on tile regions, once it is known which thread touches what and which buffers share bytes.
    expand_remaining_copies,
    spread_free_loops,
    pack_shared,
    place_barriers,
    place_proxy_fences,
    warm_cache,
    check_register_trades,
    split_roles,
    open_pool,
)
_LOWER = (
    distribute,
    name_group_barriers,
    copy_loops_for_warpgroups,
    approximate_math,
    join_cluster,
    strengthen_arrivals,
    add_prologue,
    name_lookups,
    lower_addresses,
    chain_mmas,
    branch_on_alignment,
    vectorize_serial_loops,
    vectorize,
    unpack_sub_bytes,
    lift_lane_tests,
    pack_lanes,
    choose_registers,
    read_ahead,
    load_ragged_rounds_first,
    batch_loads,
    limit_unrolling,
    free_registers,
    start_early,
    check_instructions,
)
STAGES = (
    Stage("tile", _NORMALIZE, tile.faults),
    Stage("placed", _PLACE, placed.faults),
    Stage("planned", (plan_schedule,), planned.faults),
    Stage("synchronised", _SYNC, synchronised.faults),
    Stage("thread", _LOWER, thread.faults),
)

_FREES_SHARED_MEMORY = (
    Tactic.SPLIT_K,
    Tactic.STAGED_HANDSHAKES,
    Tactic.PERSISTENCE,
    Tactic.TMA_STORE,
    Tactic.COPYING_PRODUCER,
    Tactic.SPECIALIZATION,
    Tactic.FOUND_LOADS,
    Tactic.WHOLE_MIRRORS,
)
_FREES_REGISTERS = (
    Tactic.PREFETCH,
    Tactic.TIGHT_FIT,
    Tactic.OCCUPANCY,
    Tactic.COPYING_PRODUCER,
    Tactic.OVERLAP,
    Tactic.REGISTER_OPERANDS,
    Tactic.FOLDED_CLEAR,
    Tactic.PERSISTENCE,
    Tactic.SPECIALIZATION,
)


def _for_each_kernel(program: Program, change: Callable[[Kernel], Kernel | Block]) -> Program:
    def on_host(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            new = change(stmt) if isinstance(stmt, Kernel) else map_blocks(stmt, on_host)
            yield from (new,) if isinstance(new, Stmt) else new

    body = tuple(on_host(program.body))
    return program if body == program.body else replace(program, body=body)


def prepared(program: Program) -> Program:
    """The passes and checks that need no architecture. The result is what runs as written."""

    def unnest(stmt: Stmt) -> Stmt | None:
        return replace(stmt, body=serialize_inner_loops(stmt.body)) if isinstance(stmt, Parallel) else None

    program = verify_host_code(bind_loops(replace(program, body=transform(program.body, unnest))))
    options = program.options
    program = _for_each_kernel(program, lambda k: share_multicast_origins(resolve_math_calls(k, options)))
    program = _for_each_kernel(program, lambda k: join_roles_at_barriers(find_roles(check_limits(k)), options))
    program = _for_each_kernel(program, lambda k: order_tile_stores(k, options))
    program = _for_each_kernel(
        program, lambda k: split_at_grid_barriers(warn_of_mistakes(check_reducer_groups(k), options))
    )
    check(program)
    return _for_each_kernel(program, lambda k: note_promises(deal_telling_loops(k)))


def lowerings(program: Program, arch: Architecture, facts: Facts, observe: Observer | None = None) -> Iterator[Program]:
    """Fully lowered programs, from the most ambitious on: each does without one more of the tactics it used."""
    forgone: frozenset[Tactic] = frozenset()
    remedies: tuple[Tactic, ...]
    any_fitted = False
    while True:
        context = Context(program, arch, facts, forgone)
        try:
            yield _lower(program, context, observe)
            any_fitted, remedies = True, (*_FREES_REGISTERS, Tactic.REGISTER_TRADES)
        except SharedMemoryExceeded:
            remedies = _FREES_SHARED_MEMORY
            if not any_fitted and context.used.isdisjoint(remedies):
                raise
        if (tactic := next((tactic for tactic in remedies if tactic in context.used), None)) is None:
            return
        # A load that leaves its ring frees whole tiles, which may be room enough for all that was given up before.
        forgone = frozenset({tactic}) if tactic is Tactic.FOUND_LOADS else forgone | {tactic}


@collector_paused()
def _lower(program: Program, context: Context, observe: Observer | None) -> Program:
    for tactic in sorted(context.forgone, key=lambda tactic: tactic.description):
        message = f"does without {tactic.description}, to fit registers or shared memory"
        context.remark(tactic.remark_name, message, program.at, fix="use smaller tiles or fewer stages")
    program = _for_each_kernel(program, lambda kernel: replace(kernel, promises=None))
    for stage in STAGES:
        for step in stage.passes:
            program = _for_each_kernel(program, lambda kernel, step=step: step(kernel, context))  # type: ignore[misc]
            if observe is not None:
                check(program)
                observe(f"{stage.name}.{step.__name__}", program)
        program = _for_each_kernel(program, stage.verify)
    names = Names()
    symbol = re.sub(r"\W", "_", program.name, flags=re.ASCII)
    program = _for_each_kernel(program, lambda k: replace(k, name=names.of(k, k.symbol or f"{symbol}_kernel")))
    program = _for_each_kernel(program, hoist_host_values)
    program = _for_each_kernel(program, require_room)
    check(program)
    return replace(program, counters=tuple(context.counters), remarks=(*program.remarks, *context.remarks))
