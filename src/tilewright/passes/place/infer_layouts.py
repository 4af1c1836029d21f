"""Chooses which thread holds each fragment element, and runs each iteration of the loops that touch fragments.

Layouts spread from the anchors, in both directions, through loops and reductions. When nothing more follows, the
largest open loop takes the layout that costs least, and that spreads in turn. A clash is a cost, not an error: where a
loop's thread does not hold what it reaches, the kernel is reworded if that is cheaper, or else the elements cross over.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import replace
from functools import cache, cached_property, reduce
from math import prod

from tilewright.analysis.accesses import axes_by_contiguity, contiguous_accesses, elements, only_contributes, told_apart
from tilewright.analysis.costs import Costs, busy_share, repetitions
from tilewright.analysis.holding import Access
from tilewright.analysis.liveness import Fate, fate, is_live_after
from tilewright.analysis.thread_groups import encloses, groups_using, statements
from tilewright.analysis.uniformity import Uniformity
from tilewright.diagnostics import ProgramError
from tilewright.ir.buffers import Buffer, Scope, constants, is_static
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt, Store
from tilewright.ir.tiles import Combine, Copy, Gemm, Parallel, Reduce, Scan
from tilewright.ir.traverse import buffer_of, buffers_in, effects, find, kernels, own_effects, read_by, walk
from tilewright.layout import Layout
from tilewright.nvidia.atomics import Atomic
from tilewright.nvidia.base import WARP, Instruction
from tilewright.passes.context import VECTOR_BYTES, Context, Tactic
from tilewright.passes.normalize.fragment_homes import replica_group
from tilewright.passes.place.clashes import recomputed, renamed, widened, with_parallel_rows
from tilewright.passes.place.coalescing import (
    aligned_width,
    cheapest,
    led_by_memory,
    rivals,
    tiled_layout,
    vector_width,
    without_replicas,
)
from tilewright.passes.place.crossings import Mirrors, mirror_cost, shuffle_count, shuffled
from tilewright.passes.place.exchanges import exchange_cost, reduced_layout, with_scan_scratch, with_scratch
from tilewright.passes.place.updates import as_reductions, flattened
from tilewright.passes.rewriting import rewrite

MOST_REWORDED = 8
"""Fragments for which each wording is tried, since every trial is a whole inference."""


def infer_layouts(kernel: Kernel, context: Context) -> Kernel:
    inference = _cheapest(_solved(kernel, context), context)
    kernel, fragments = inference.kernel, inference.fragments
    loops = {loop: inference.settle(loop) for loop in find(kernel.body, Parallel)}
    clashes = {loop: mirrored for loop, (_, mirrored) in loops.items() if mirrored}
    mirrors, whole = Mirrors(kernel, clashes, fragments), bool(clashes) and context.allows(Tactic.WHOLE_MIRRORS)
    if whole:
        kernel = replace(kernel, body=mirrors.whole(kernel.body, lambda loop: loops[loop][0], {}))
        context.used.add(Tactic.WHOLE_MIRRORS)

    def rule(stmt: Stmt, group: range) -> Block | None:
        if isinstance(stmt, Reduce | Combine):
            return (with_scratch(stmt, fragments),)
        if isinstance(stmt, Scan):
            return (with_scan_scratch(stmt, fragments),)
        if isinstance(stmt, Copy) and stmt.layout is not None:
            return (replace(stmt, layout=_within(group, stmt.layout, stmt)),)
        if isinstance(stmt, Parallel):
            return (stmt,) if whole else mirrors.in_pieces(*loops[stmt])
        return None

    return replace(rewrite(kernel, rule), layouts={**kernel.layouts, **fragments})


def _solved(kernel: Kernel, context: Context) -> _Inference:
    inference = _Inference(kernel, context)
    inference.solve()
    # A reducer's partial results cannot pass through shared memory, so one in conflict is held whole by everyone.
    if torn := inference.torn_reducers():
        whole = {b: Layout.replicated(b.static_shape, replica_group(kernel, b)) for b in torn}
        return _solved(replace(kernel, layouts={**kernel.layouts, **whole}), context)
    return inference


def _cheapest(best: _Inference, context: Context) -> _Inference:
    """Tries other wordings of what ties a loop to few threads, and then of each clash."""

    def better(kernel: Kernel) -> _Inference:
        if kernel is best.kernel:
            return best
        try:
            return min(best, _solved(kernel, context), key=lambda inference: inference.cost)
        except ProgramError:  # which is about a wording that the user never wrote
            return best

    best = better(with_parallel_rows(best.kernel))
    for updated in best.many_to_one():
        best = better(reduce(as_reductions, updated, best.kernel))
    annotated = {buffer for kernel in kernels(context.program) for buffer in kernel.layouts}
    # A program that places its own barriers has none for a second reading of its tiles.
    for reword in (renamed, widened, flattened, *[recomputed] * context.options.implicit_barriers):
        for fragment in list(best.clashes)[:MOST_REWORDED]:
            if fragment in best.clashes and not (reword is renamed and fragment in annotated):
                best = better(reword(best.kernel, fragment, best.clashes[fragment]))
    return best


def _within(group: range, layout: Layout, stmt: Stmt) -> Layout:
    """A given layout counts the block's threads if it can, and else those of the group."""
    if layout.thread_count > len(group):
        raise ProgramError(
            f"the layout uses {layout.thread_count} threads, but only {len(group)} run this statement",
            stmt.at,
            fix="give a layout for that many threads",
        )
    return layout if encloses(group, layout.group) else replace(layout, first_thread=group.start)


def _accesses(loop: Parallel) -> list[Access]:
    """Stores first: they are the ones that suffer most from a conflict."""
    stored = {store.target for store in find(loop.body, Store)}
    reads = effects(loop).reads
    found = (
        Access(loop, e, e in stored, e in stored and e.buffer in reads) for e in elements(loop.body, Scope.FRAGMENT)
    )
    return sorted(found, key=lambda access: not access.is_store)


def _shares_rows(loops: list[Parallel], along: int, axis: int) -> bool:
    """Whether iterations that differ in `axis` use the same row of something. Spread, each would hold a copy of it."""
    return any(
        loop.vars[along] in element.variables and loop.vars[axis] not in element.variables
        for loop in loops
        for element in elements(loop.body, Scope.FRAGMENT, Scope.SHARED, Scope.GLOBAL)
    )


def _walked_axes(accesses: list[Access]) -> dict[Parallel | Buffer, set[int]]:
    """The axes that a serial loop walks, and those of loops and fragments that correspond to them."""
    walked: dict[Parallel | Buffer, set[int]] = defaultdict(set)
    places: dict[tuple[Parallel, Buffer, int], Expr] = {}
    for access in accesses:
        walked[access.buffer] |= access.walked_axes
        for axis, index in enumerate(access.element.args) if access.paired_axes else ():
            if isinstance(index, Const) and places.setdefault((access.loop, access.buffer, axis), index) is not index:
                walked[access.buffer].add(axis)  # such a loop, written out
        # Iterations that walk the same few elements may as well share a thread.
        steps = prod(access.buffer.static_shape[axis] for axis in access.walked_axes)
        loop = access.loop
        unused = (axis for axis, var in enumerate(loop.vars) if var not in access.element.variables)
        walked[loop] |= {axis for axis in unused if 1 < loop.extents[axis].high <= steps}
    links = [(walked[a.loop], own, walked[a.buffer], axis) for a in accesses for own, axis in a.paired_axes]
    while uneven := [link for link in links if (link[1] in link[0]) != (link[3] in link[2])]:
        for of_loop, own, of_fragment, axis in uneven:
            of_loop.add(own)
            of_fragment.add(axis)
    return walked


class _Inference:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.kernel, self._context = kernel, context
        self.fragments = {b: layout for b, layout in kernel.layouts.items() if isinstance(layout, Layout)}
        self.homes = {buffer: groups[0] for buffer, groups in groups_using(kernel).items()}
        self._all = [buffer for buffer in buffers_in(kernel.body) if buffer.scope is Scope.FRAGMENT]
        self._groups = {stmt: group for stmt, group in statements(kernel) if isinstance(stmt, Parallel)}
        self._accesses = {
            loop: found for loop in self._groups if is_static(loop.extents) and (found := _accesses(loop))
        }
        self._reductions = find(kernel.body, Reduce)
        self._results = {reduction.target.buffer for reduction in self._reductions}
        self._loops: dict[Parallel, Layout] = {}
        self._users: dict[Buffer, list[Access]] = defaultdict(list)
        for accesses in self._accesses.values():
            for access in accesses:
                self._users[access.buffer].append(access)
        self._is_held = cache(Access.is_held)
        self._news = deque(self.fragments)
        sums = (gemm.c.buffer for gemm in find(kernel.body, Gemm))
        self._mma_groups = {self.fragments[b].group for b in sums if self.fragments[b].group != self.homes[b]}
        self._walked = _walked_axes([access for accesses in self._accesses.values() for access in accesses])

    def solve(self) -> None:
        for loop in self._accesses:
            if loop.layout is not None:
                self._decide(loop, _within(self._groups[loop], loop.layout, loop))
        self._spread()
        for loop in sorted(self._accesses, key=self._urgency):
            if loop not in self._loops:
                # A reduction's result follows from its source, so that must be decided first.
                for reduction in self._reductions:
                    if reduction.target.buffer in effects(loop).reads:
                        self._default(reduction.source.buffer)
            if loop not in self._loops:
                self._decide(loop, self._free_layout(loop))
                self._spread()
        for buffer in sorted(self._all, key=lambda buffer: buffer in self._results):
            self._default(buffer)

    def _urgency(self, loop: Parallel) -> tuple[int, ...]:
        accesses = self._accesses[loop]
        reach = max(prod(access.buffer.static_shape) for access in accesses)
        constrained = bool(self._whole_axes(loop)) or any(access.is_partial for access in accesses)
        touches_memory = bool(elements(loop.body, Scope.GLOBAL))
        return -reach, not constrained, -prod(constants(loop.extents)), not touches_memory

    def _default(self, buffer: Buffer) -> None:
        if buffer not in self.fragments:
            shape = buffer.static_shape
            order = list(reversed(range(len(shape))))
            self._learn(buffer, tiled_layout(shape, self.homes[buffer], order, VECTOR_BYTES // buffer.dtype.bytes))
            self._spread()

    def _learn(self, buffer: Buffer, layout: Layout) -> None:
        self.fragments[buffer] = layout
        self._news.append(buffer)

    def _spread(self) -> None:
        while self._news:
            # What an MMA leaves to some of the threads spreads first, so that its arithmetic stays with them.
            buffer = min(self._news, key=self._is_spread_later)
            self._news.remove(buffer)
            for reduction in self._reductions:
                if reduction.source.buffer is buffer:
                    self._learn(reduction.target.buffer, reduced_layout(reduction, self.fragments[buffer]))
            for loop in (access.loop for access in self._users[buffer]):
                if loop not in self._loops and (layout := self._implied_layout(loop)) is not None:
                    self._decide(loop, layout)

    def _is_spread_later(self, buffer: Buffer) -> bool:
        return self.fragments[buffer].group not in self._mma_groups

    def _whole_axes(self, loop: Parallel) -> set[int]:
        """Axes that must stay on one thread, because iterations along them store to the same element."""
        return {axis for a in self._accesses[loop] if a.is_store and not a.is_partial for axis in a.repeated_axes}

    def _implied_layout(self, loop: Parallel) -> Layout | None:
        known = [access for access in self._accesses[loop] if access.buffer in self.fragments]
        stores_unknown = any(a.is_store and a.buffer not in self.fragments for a in self._accesses[loop])
        candidates = []
        for access in known:
            layout = self.fragments[access.buffer]
            # Everyone holds a fully replicated fragment, so reading one says nothing about where to run.
            says_more = layout.replicas < layout.thread_count or not stores_unknown or not layout.registers
            # A sum in a serial loop can stay partial only if what it is added to lies as it does.
            if access.is_store or says_more or (access.buffer in self._results and self._repeats[loop] > 1):
                candidates.append(access.loop_layout(layout))
        usable = [c for c in dict.fromkeys(candidates) if c is not None and self._is_legal(loop, c)]
        return min(usable, key=lambda layout: self._cost(loop, layout)) if len(usable) > 1 else next(iter(usable), None)

    def _is_legal(self, loop: Parallel, layout: Layout) -> bool:
        return encloses(self._groups[loop], layout.group) and not any(map(layout.spreads, self._whole_axes(loop)))

    def _conflicts(self, loop: Parallel, layout: Layout) -> list[Buffer]:
        known = (access for access in self._accesses[loop] if access.buffer in self.fragments)
        return list(dict.fromkeys(a.buffer for a in known if not self._is_held(a, layout, self.fragments[a.buffer])))

    def _cost(self, loop: Parallel, layout: Layout) -> int:
        return sum(buffer.size_bytes for buffer in self._conflicts(loop, layout))

    def _free_layout(self, loop: Parallel) -> Layout:
        accesses = self._accesses[loop]
        group = min((self.homes[a.buffer] for a in accesses), key=len)
        group = group if encloses(self._groups[loop], group) else self._groups[loop]
        order = axes_by_contiguity(loop)
        # The loops that share these fragments will inherit the layout, so their memory counts too.
        users = {user.loop: None for access in accesses for user in self._users[access.buffer]}
        alike = [user for user in users if user.extents == loop.extents and order]
        memory = [element for user in alike for element in contiguous_accesses(user, order[0])]
        width = min(vector_width(memory), aligned_width(alike, order[0], self._context)) if order else 1
        if order and not memory and self._walked[loop]:
            width = self._width_for_walkers(loop, order[0])
        # An axis that is reduced stays next to the first, if one warp then has both and can shuffle.
        reduced = (stmt.axis for stmt in self._reductions if order and stmt.source.buffer.shape == loop.extents)
        near = {axis for axis in reduced if (loop.extents[order[0]] * loop.extents[axis]).high <= WARP * width}
        order[1:] = sorted(order[1:], key=lambda axis: axis not in near and _shares_rows(alike, order[0], axis))
        coalesced = tiled_layout(constants(loop.extents), group, order, width, self._whole_axes(loop))
        if walked := self._walked[loop]:  # a thread that holds all of such an axis needs no shared memory to walk it
            whole = tiled_layout(constants(loop.extents), group, order, width, self._whole_axes(loop) | walked)
            coalesced = whole if whole.register_count <= max(2 * coalesced.register_count, 8) else coalesced
        elif order and not self._whole_axes(loop):
            coalesced = self._for_memory(loop, coalesced, order)
        candidates = [coalesced]
        for access in accesses:
            if (known := self.fragments.get(access.buffer)) and (layout := access.extended_layout(known, width)):
                in_runs = layout.threads and layout.threads[0].axis == order[0] and layout.threads[0].extent >= 4
                if self._is_legal(loop, layout) and (in_runs or not memory or access.is_store):
                    candidates += [layout] * (layout.register_count <= 2 * coalesced.register_count or access.is_store)
        return min(candidates, key=lambda layout: self._cost(loop, layout)) if len(candidates) > 1 else coalesced

    def _width_for_walkers(self, loop: Parallel, axis: int) -> int:
        """The run that suits the loops which take this one's fragments a row at a time."""
        along = ((a.buffer, at) for a in self._accesses[loop] for own, at in a.paired_axes if own == axis)
        users = [(u.loop, own) for b, at in along for u in self._users[b] for own, its in u.paired_axes if its == at]
        runs = ((contiguous_accesses(user, own), aligned_width([user], own, self._context)) for user, own in users)
        return max((min(vector_width(memory), aligned) for memory, aligned in runs), default=1)

    def _followers(self, loop: Parallel) -> dict[Parallel | Buffer, list[int]]:
        """The open loops and fragments that would take this loop's layout as it is, each with where its axes go."""
        found: dict[Parallel | Buffer, list[int]] = {loop: list(range(len(loop.vars)))}
        pending = [loop]
        while pending:
            current = pending.pop()
            for access in (a for a in self._accesses[current] if a.buffer not in found and a.permutation):
                assert access.permutation
                found[access.buffer] = axes = [access.permutation[axis] for axis in found[current]]
                for user in self._users[access.buffer] if access.buffer not in self.fragments else ():
                    if user.loop not in found and user.loop not in self._loops and user.permutation:
                        found[user.loop] = [user.permutation.index(axis) for axis in axes]
                        pending.append(user.loop)
        return found

    def _for_memory(self, loop: Parallel, tiled: Layout, order: list[int]) -> Layout:
        followers = self._followers(loop)
        loops = {user: axes for user, axes in followers.items() if isinstance(user, Parallel)}

        def cost(layout: Layout) -> float:
            total = sum(
                self._loop_cost(user, layout.with_axes(constants(user.extents), axes)) * self._repeats[user]
                for user, axes in loops.items()
            )
            for stmt in (r for r in self._reductions if r.source.buffer in followers):
                source = layout.with_axes(stmt.source.buffer.static_shape, followers[stmt.source.buffer])
                layouts = {stmt.source.buffer: source, stmt.target.buffer: reduced_layout(stmt, source)}
                total += exchange_cost(stmt, layouts) * self._repeats[stmt]
            return total

        others = (rival for rival in rivals(tiled, order, loops, self._context) if rival.replicas <= tiled.replicas)
        return cheapest(tiled, others, cost)

    def _decide(self, loop: Parallel, layout: Layout) -> None:
        self._loops[loop] = layout
        for access in self._accesses[loop]:
            buffer = access.buffer
            is_open = buffer not in self.fragments and buffer not in self._results
            at_home = self.homes[buffer] in (layout.group, self._groups[loop])
            if is_open and at_home and (implied := access.fragment_layout(layout)):
                self._learn(buffer, implied)

    def torn_reducers(self) -> list[Buffer]:
        updates = (access for accesses in self._accesses.values() for access in accesses if access.is_partial)
        torn = [a.buffer for a in updates if not a.is_held(self._loops[a.loop], self.fragments[a.buffer])]
        # A loop of unknown extents may send any iteration to any thread.
        dealt = buffers_in(loop for loop in self._groups if not is_static(loop.extents))
        return torn + [b for b in dealt if b.reduction and self.fragments[b].replicas < self.fragments[b].thread_count]

    def many_to_one(self) -> list[tuple[Buffer, ...]]:
        """For each loop whose iterations take turns at elements, the fragments that those belong to."""
        updates = ([a for a in accesses if a.accumulates and not a.is_partial] for accesses in self._accesses.values())
        found = (tuple(dict.fromkeys(a.buffer for a in accesses if a.repeated_axes)) for accesses in updates)
        return [fragments for fragments in dict.fromkeys(found) if fragments]

    @cached_property
    def clashes(self) -> dict[Buffer, list[Parallel]]:
        """Once it is solved: the loops whose threads do not hold what they use of each fragment."""
        found = defaultdict(list)
        for loop, layout in self._loops.items():
            for buffer in self._conflicts(loop, layout):
                found[buffer].append(loop)
        return dict(found)

    @cached_property
    def cost(self) -> float:
        """Once it is solved: for one warp, of all the work on fragments but their MMAs."""

        def of(stmt: Stmt) -> float:
            if isinstance(stmt, Reduce | Combine):
                return exchange_cost(stmt, self.fragments)
            if not isinstance(stmt, Parallel) or (layout := self._loops.get(stmt)) is None:
                return 0
            shuffles, mirrored = self._crossings(stmt, layout)
            copies = sum(mirror_cost(self.fragments[b], b) * (1 + (b in effects(stmt).writes)) for b in mirrored)
            return self._loop_cost(stmt, layout) * busy_share(stmt, layout) + sum(shuffles.values()) + copies

        return sum(of(stmt) * times for stmt, times in self._repeats.items())

    @cached_property
    def _repeats(self) -> dict[Stmt, int]:
        return repetitions(self.kernel.body)

    def _loop_cost(self, loop: Parallel, layout: Layout) -> float:
        return Costs(self.kernel.layouts, settled=False).of(loop, led_by_memory(loop, layout))

    @cached_property
    def _uniformity(self) -> Uniformity:
        return Uniformity(self.kernel)

    def _crossings(self, loop: Parallel, layout: Layout) -> tuple[dict[Access, int], list[Buffer]]:
        """The reads that shuffles serve best, with how many each takes, and the fragments that need a mirror."""
        conflicts, written = self._conflicts(loop, layout), effects(loop).writes
        # Lanes shuffle together, so replicas must all run the loop.
        kept_by_all = all(b.scope is Scope.FRAGMENT and not b.reduction and b not in conflicts for b in written)
        shuffles: dict[Access, int] = {}
        for buffer in conflicts if layout.replicas == 1 or (written and kept_by_all) else ():
            held = self.fragments[buffer]
            wanting = [a for a in self._accesses[loop] if a.buffer is buffer and not a.is_held(layout, held)]
            most = mirror_cost(held, buffer) / len(wanting)
            counts = {a: shuffle_count(a, layout, held, most) for a in wanting if buffer not in written}
            outer = {var for access in wanting for var in access.element.variables} - set(loop.vars)
            if counts and all(counts.values()) and not (outer and self._uniformity.varies(*outer)):
                shuffles |= counts
        return shuffles, [b for b in conflicts if not any(access.buffer is b for access in shuffles)]

    def settle(self, loop: Parallel) -> tuple[Parallel, list[Buffer]]:
        """The loop with its layout and its shuffles, and the fragments that it must reach through shared memory."""
        layout, shuffles = self._loops.get(loop), dict[Access, int]()
        if layout is not None:
            shuffles, mirrored = self._crossings(loop, layout)
            if loop.layout is not None:
                self._check_updates(loop, mirrored)
            if layout.replicas > 1 and _replicas_would_race(loop, mirrored, self.kernel.body):
                layout = without_replicas(layout)
                shuffles, mirrored = self._crossings(loop, layout)
        else:  # no fragment, or extents unknown: iterations will be dealt out as they come
            fragments = (buffer for buffer in buffers_in(loop.body) if buffer.scope is Scope.FRAGMENT)
            mirrored = [buffer for buffer in fragments if not only_contributes(loop, buffer)]
            layout = loop.layout and _within(self._groups[loop], loop.layout, loop) if not mirrored else None
        for buffer in mirrored:
            if not encloses(self._groups[loop], self.fragments[buffer].group):
                raise ProgramError(
                    f"the layout of {buffer.name} gives some of it to threads that do not run this loop",
                    loop.at,
                    fix="pass the values through shared memory",
                )
            message = f"{buffer.name} passes through shared memory: this loop's threads do not hold what they use of it"
            fix = "index a fragment in one way in all its loops, or make it a shared buffer"
            self._context.remark("fragment_in_registers", message, loop.at, fix=fix)
        if loop in self._loops and layout and not loop.layout and not self._whole_axes(loop):
            layout = led_by_memory(loop, layout)
        settled = replace(loop, layout=layout)
        for access in shuffles:
            message = f"{access.buffer.name} reaches the other lanes of its warp by shuffles"
            self._context.remark("fragment_in_registers", message, loop.at)
            settled = shuffled(settled, access.element, self.fragments[access.buffer], self.kernel.thread)
        return settled, mirrored

    def _check_updates(self, loop: Parallel, conflicts: list[Buffer]) -> None:
        """A given layout may divide among threads the iterations that must take turns at an element."""
        for access in self._accesses[loop]:
            if access.accumulates and not access.is_partial and access.buffer in conflicts:
                apart = told_apart(access.element, loop)
                if any(self._loops[loop].spreads(axis) for axis, var in enumerate(loop.vars) if var not in apart):
                    raise ProgramError(
                        f"this loop's layout may have several threads update one element of {access.buffer.name}",
                        loop.at,
                        fix="leave the layout out, or make the fragment with T.alloc_reducer",
                    )


def _replicas_would_race(loop: Parallel, mirrored: list[Buffer], body: Block) -> bool:
    """Only one replica changes memory. The others, who keep their fragments in step, must not depend on that."""
    written = effects(loop).writes
    if not any(buffer.scope is Scope.FRAGMENT and buffer not in mirrored for buffer in written):
        return False
    for buffer in (b for b in written if b.scope is Scope.LOCAL and fate(loop.body, b) is Fate.READ):
        first = next(found for found in map(own_effects, walk(loop.body)) if buffer in found.buffers)
        if buffer in first.reads or is_live_after(body, loop, buffer):
            return True  # each replica would take the iteration into a state of its own
    memory = {buffer for buffer in written if buffer.scope in (Scope.GLOBAL, Scope.SHARED) or buffer in mirrored}
    for stmt in walk(loop.body):
        changes_memory = isinstance(stmt, Store | Atomic) and stmt.target.buffer.root in memory
        if isinstance(stmt, Atomic) and stmt.result is not None:
            return True
        if isinstance(stmt, Instruction) and not changes_memory and effects(stmt).writes & memory:
            return True  # it may change a fragment as well, so it cannot be left to one replica
        if not changes_memory and any(isinstance(e, Load) and buffer_of(e).root in memory for e in read_by(stmt)):
            return True
    return False
