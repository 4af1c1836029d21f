"""The threads of a block as instructions see them: `nvidia.machine.Machine`, whose methods are described there."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tilewright.diagnostics import ExecutionError
from tilewright.interpreter import debugger, elements, fragments
from tilewright.interpreter.block import Block
from tilewright.interpreter.lanes import Lanes
from tilewright.interpreter.masks import Mask, both, compress, either, name_threads, settle, without
from tilewright.interpreter.memory import Access, Place
from tilewright.interpreter.moments import Moment
from tilewright.interpreter.survey import is_asynchronous
from tilewright.interpreter.synchronization import Groups, Mbarrier, NamedBarrier, divergent_barrier, once
from tilewright.ir.arithmetic import ZERO
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Address, Element, Expr, Load, Var
from tilewright.ir.tiles import Copy
from tilewright.layout import SharedLayout
from tilewright.nvidia import meaning
from tilewright.nvidia.base import WARP
from tilewright.nvidia.machine import CHUNK_BYTES, Queue, Wait, Work
from tilewright.nvidia.sync import NAMED_BARRIERS


class Threads(Lanes):
    """A segment of a block, or the lanes of one collective statement."""

    def __init__(self, block: Block, values: dict[Var, Any], threads: Any) -> None:
        super().__init__(block.run, values, threads)
        self.block, self.places = block, block.places
        self.home = block
        """Whose threads these are. On a visit, `block` is another one of its cluster."""
        self.group = range(block.kernel.threads)
        self.exited: Mask = False
        self.continued: Mask = False
        """The lanes that have left this iteration of the innermost loop, but not the loop."""
        self.iterations: list[int] = []
        """The number and the iteration of each enclosing loop."""
        self.number = 0
        """Of the statement that is running, in program order."""
        self.held_registers = block.kernel.entry_registers
        self.current: Moment | None = None
        self.dealt = 0
        """Within a parallel loop that has no layout yet and uses threads' own values: when it began."""
        self.taking_turns: Collection[Buffer] = ()
        """The fragments of which iterations of the enclosing parallel loop may share elements, one after another."""

    def fork(self, values: dict[Var, Any], threads: Any, mask: Mask = True) -> Threads:
        other = copy.copy(self)
        other.values, other.threads, other.actors, other.mask = values, threads, threads, mask
        other.exited = other.continued = False
        return other

    def position(self) -> tuple[int, ...]:
        """Orders the moments of a program."""
        return (*self.iterations, self.number)

    def moment(self) -> Moment:
        """Of the statement that is running, in a kernel as written."""
        if self.current is None:
            clocks, order, site = self.block.clocks, self.block.order, self.block.launch.survey.sites[self.number]
            assert clocks and order
            now = Moment(self.run.tick(), site, self.at, tuple(self.iterations), self.group, clocks.started())
            if isinstance(site.stmt, Copy) and site.stmt.barrier:
                now.agent = next(self.mbarriers(site.stmt.barrier))[0].agent
            else:
                now.in_flight = is_asynchronous(site.stmt)
            self.current = order.moments[now.number] = now
        return self.current

    def name(self) -> str:
        return name_threads(self.active_threads())

    def where(self) -> str:
        return str(self.block)

    def active_threads(self) -> Any:
        return self.threads if self.mask is True and self.threads.ndim == 1 else self.active(self.threads)[0]

    def live_in(self, group: range) -> Any:
        return self.block.alive[self.threads] & (self.threads >= group.start) & (self.threads < group.stop)

    def doubt(self, name: str, at_all: bool) -> None:
        if at_all:
            message = f"this reads {name}, which nothing has written yet, in {self.block}"
            self.run.warn("undefined", message, self.at, f"buffers start undefined: fill or clear {name} first")
        else:
            self.block.doubts.setdefault(self.at, name)

    def _find(self, buffer: Buffer) -> Place:
        if buffer.scope is not Scope.GLOBAL:
            return self.block.find(self, buffer)
        place = self.places[buffer] = super()._find(buffer)
        return place

    def require_warps(self, what: str, size: int = WARP) -> None:
        whole = self.threads.ndim == 1 and self.threads[0] % WARP == 0 and len(self.threads) % WARP == 0
        if whole and size == WARP and self.mask is not True:
            by_warp = (self.mask & (self.threads >= 0)).reshape(-1, WARP)
            whole = bool((by_warp == by_warp[:, :1]).all())
        elif whole and size > WARP:
            whole = self.mask is True and self.group.start % size == 0 and len(self.group) % size == 0
        if not whole:
            group = "warp" if size == WARP else "warpgroup"
            raise ExecutionError(f"{what} needs every thread of a {group}, but is run by {self.name()} of {self.block}")

    def each_thread(self) -> Iterator[Threads]:
        for thread in self.active_threads():
            yield self.fork(self.values, self.threads, settle(self.threads == thread))

    # Memory

    def locate(self, element: Element) -> tuple[Place, Any, Mask]:
        locators = self.block.launch.locators
        if element not in locators:
            locators[element] = elements.locator(element, [self.function(index) for index in element.args])
        return locators[element](self)

    def _bytes_at(self, address: Address, size: int, alignment: int, only: Any = True) -> tuple[Place, Any, Mask]:
        """The start of each lane's bytes in the storage, and the lanes whose access happens."""
        outer, self.mask = self.mask, both(self.mask, settle(only))
        place, offsets, mask = (
            self.locate(address) if self.mask is not False else (self.place(address.buffer), 0, False)
        )
        self.mask = outer
        if mask is False:
            return place, 0, False
        storage, bits = place.storage, place.dtype.bits
        starts = offsets * bits // 8 if place.packed else offsets * (bits // 8)
        if address.buffer.scope is Scope.GLOBAL:
            inside = elements.within(starts, len(storage.data) - size + 1)
        else:
            own = starts - self.threads * storage.pitch if storage.pitch else starts
            inside = elements.within(own, place.first * bits // 8 + address.buffer.size_bytes - size + 1)
        misplaced = settle((offsets * bits + storage.address % CHUNK_BYTES**3 * 8) & (alignment * 8 - 1))
        for faulty, fault in (
            (without(mask, inside), "run past the end of its memory"),
            (
                both(mask, misplaced if isinstance(misplaced, bool) else misplaced != 0),
                f"are not aligned to {alignment}",
            ),
        ):
            if faulty is not False:
                element = place.name_element(compress(faulty, offsets)[0][0])
                raise ExecutionError(f"the {size} bytes from {element} {fault}, in {self.block}")
        return place, starts, mask

    def read(self, address: Address, size: int, alignment: int, only: Any = True, by_warp: bool = False) -> Any:
        if address.buffer.scope is Scope.FRAGMENT:
            return fragments.read(self, address, size)
        place, starts, mask = self._bytes_at(address, size, alignment, only)
        if mask is False:
            return np.zeros((*self.threads.shape, size), np.uint8)
        storage = place.storage
        if storage.watch:
            chosen, threads = compress(mask, starts, self.threads)
            storage.watch.read(self, Access(place, chosen, size, threads, by_warp))
        if mask is not True or np.shape(starts)[-1:] != self.threads.shape:
            starts = np.where(mask & (self.threads >= 0), starts, 0)
        data = np.ascontiguousarray(storage.windows(size)[starts]).view(np.uint8).reshape(*starts.shape, size)
        return data if mask is True else data * mask[..., None]

    def _target(self, address: Address, data: Any, alignment: int, only: Any = True) -> tuple[Access, Any]:
        """The active lanes' access, and the bytes of each as one item."""
        size = data.shape[-1]
        place, starts, mask = self._bytes_at(address, size, alignment, only)
        items = np.ascontiguousarray(data).view(f"V{size}")[..., 0]
        starts, items, threads = compress(mask, starts, items, self.threads)
        elements.note_write(self, place)
        elements.check_owned(self, place, starts, size)
        return Access(place, starts, size, threads), items

    def write(self, address: Address, data: Any, alignment: int, only: Any = True, by_warp: bool = False) -> None:
        if address.buffer.scope is Scope.FRAGMENT:
            fragments.write(self, address, data)
            return
        access, items = self._target(address, data, alignment, only)
        storage = access.place.storage
        windows = storage.windows(access.size)
        compares = storage.watch and not storage.pitch
        changed = windows[access.starts] != items if compares else True
        windows[access.starts] = items
        if storage.watch:
            overwritten = windows[access.starts] != items if compares else False
            storage.watch.write(self, access._replace(by_warp=by_warp), changed, overwritten)

    def update(self, target: Load, operator: str, value: Any, order: str, wants_old: bool) -> Any:
        place, offsets, mask = self.locate(target)
        old = np.zeros(self.threads.shape, meaning.array_type(target.dtype))
        if mask is not False:
            offsets, values, threads = compress(mask, offsets, value, self.actors)
            found = self._update(place, offsets, threads, operator, values, order, wants_old)
            if wants_old:
                old[np.broadcast_to(mask, old.shape)] = found
        return old

    def _update(
        self, place: Place, offsets: Any, threads: Any, operator: str, values: Any, order: str, wants_old: bool
    ) -> Any:
        storage, access, before = place.storage, place.access(offsets, threads), place.gather(offsets)
        if not storage.defined and operator != "exchange":
            elements.check_defined(self, place, before)
        if order != "relaxed" and self.block.clocks:
            self.block.clocks.pass_through_atomic(self.active_threads())
        if storage.watch:
            kind = "atomic that returns a value" if wants_old else f"atomic {operator}"
            storage.watch.update(self, access, order, kind if self.block.launch.survey.orders_atomics else "atomic")
        if operator == "load":
            return before
        elements.check_owned(self, place, access.starts, access.size)
        elements.check_result(self, place, values)
        changed_at = self.run.changed_at
        elements.note_write(self, place)
        old = elements.update(place, offsets, operator, values, wants_old)
        if not elements.differs(place, offsets, before).any():
            # Polling with an atomic is no progress.
            self.run.changed_at = changed_at
        return old

    def store_half(self, byte: Load, shift: Any, bits: Any) -> None:
        place, offsets, mask = self.locate(byte)
        offsets, shift, bits, threads = compress(mask, offsets, shift, bits, self.threads)
        elements.note_write(self, place)
        elements.check_owned(self, place, offsets, 1)
        for half, by in enumerate((0, 4)):
            chosen = shift == by
            old, access = place.gather(offsets[chosen]), place.access(offsets[chosen], threads[chosen])
            place.scatter(access.starts, new := (old & 0xF0 >> by | bits[chosen] << by).astype(np.uint8))
            if place.storage.watch is self.block.races and self.block.races:
                self.block.races.write_half(self, access, half, new != old)

    def add_vector(self, target: Address, data: Any) -> None:
        access, items = self._target(target, data, data.shape[-1])
        place = access.place
        count = access.size // place.dtype.bytes
        offsets = np.add.outer(access.starts // place.dtype.bytes, np.arange(count)).ravel()
        values = np.ascontiguousarray(items).view(place.flat.dtype)
        self._update(place, offsets, access.threads.repeat(count), "add", values, "relaxed", False)

    def shared_address(self, address: Address, alignment: int) -> int:
        layout = self._swizzle(address.buffer)
        place, starts, _ = self._bytes_at(address, 1, CHUNK_BYTES if layout else alignment)
        start = self.agreed(starts, f"the address in {address.buffer.name}")
        return place.storage.address + (layout.offset(start, 1) if layout else start)

    def _swizzle(self, buffer: Buffer) -> SharedLayout | None:
        """As written, a tile is held row-major even where the program has fixed how it is stored."""
        return layout if isinstance(layout := self.block.kernel.layouts.get(buffer.root), SharedLayout) else None

    def chunks(self, buffer: Buffer, addresses: Any) -> tuple[Any, Any]:
        storage = self.place(buffer).storage
        memory, rows = storage.data.reshape(-1, CHUNK_BYTES), (addresses - storage.address) // CHUNK_BYTES
        if elements.within(rows, len(memory)) is not True:
            raise ExecutionError(f"this operand in {buffer.name} runs past the end of shared memory, in {self.block}")
        if layout := self._swizzle(buffer):
            rows = np.argsort(layout.offset(np.arange(len(memory)), CHUNK_BYTES))[rows]
        return memory, rows

    def _register_span(self, address: Address, size: int) -> tuple[Place, int, int]:
        place, starts, _ = self._bytes_at(address, size, 4)
        return place, self.agreed(starts % place.storage.pitch, f"the index into {address.buffer.name}"), size

    def registers(self, address: Address, size: int) -> Any:
        if address.buffer.scope is Scope.FRAGMENT:
            return fragments.Registers(self, address, size)
        place, start, _ = self._register_span(address, size)
        by_thread = place.storage.data.reshape(-1, place.storage.pitch)
        return by_thread[self.threads[0] : self.threads[-1] + 1, start : start + size]

    def tensor(self, buffer: Buffer, box: Sequence[slice], strides_bytes: Sequence[int]) -> Any:
        place = self.place(buffer)
        start = place.first * buffer.dtype.bytes
        if (place.storage.address + start) % CHUNK_BYTES:
            raise ExecutionError(f"a tensor map needs {buffer.name} to start on a multiple of 16 bytes")
        if all(extents := [side.stop - side.start for side in box]):
            start += sum(side.start * stride for side, stride in zip(box, strides_bytes))
        try:
            return np.ndarray(extents, place.flat.dtype, place.storage.data, start, strides_bytes)
        except (TypeError, ValueError):
            raise ExecutionError(f"the tensor map of {buffer.name} reaches outside the array's memory") from None

    def reach_by_tma(self, buffer: Buffer, part: Any, kind: str) -> None:
        if watch := self.block.launch.proxies.get(buffer.root):
            finish = watch.copy(self, self.place(buffer), part, kind)
            if kind != "load":
                self.block.queue("writes").add(self.active_threads(), finish, self.at)

    # Asynchronous work

    def start_copy(self, target: Address, data: Any) -> None:
        access, items = self._target(target, data, data.shape[-1])
        windows, races, late = access.place.storage.windows(access.size), self.block.races, self.run.late
        if races:
            races.start_copy(self, access)
        elif watch := access.place.storage.watch:
            watch.write(self, access, windows[access.starts] != items, False)
        started = self.current
        if not late:
            windows[access.starts] = items

        def finish(entries: Any) -> None:
            if started:
                started.in_flight = False
            if late:
                windows[access.starts[entries]] = items[entries]
            if races and (unclaimed := entries & operation.copied[1]).any():
                races.end_copy(self, access, unclaimed)

        operation = self.block.queue("copies").add(access.threads, finish, self.at)
        operation.copied = access, np.ones(len(items), bool)

    def arrive_after_copies(self, address: Address, is_extra: bool) -> None:
        for barrier, _, threads in self.mbarriers(address):
            barrier.await_more(len(threads) * is_extra)
            self._arrive_after_copies(barrier, threads)

    def _arrive_after_copies(self, barrier: Mbarrier, threads: Any) -> None:
        queue, races = self.block.queue("copies"), self.block.races
        queue.open = [operation for operation in queue.open if operation.unfinished.any()]
        named = np.zeros(self.block.kernel.threads, bool)
        named[threads] = True
        covered = [(operation, named[operation.threads] & operation.unfinished) for operation in queue.open]
        for operation, entries in covered:
            if races and operation.copied:
                access, unclaimed = operation.copied
                races.end_copy(self, access, entries & unclaimed, barrier.agent)
                unclaimed &= ~entries
        barrier.release(threads)

        def arrive() -> None:
            for operation, entries in covered:
                Groups.end(operation, entries)
            barrier.count_arrivals(len(threads))

        barrier.start(arrive, len(threads))

    def start_load(self, box: Buffer, rows: Any, barrier: Address, work: Work) -> None:
        ((counter, _, threads),) = self.mbarriers(barrier)
        elements.note_write(self, self.place(box))
        if self.block.races:
            self.block.races.start_load(self, self.place(box), rows, int(threads[0]), counter.agent)

        def load() -> None:
            work()
            counter.land(rows.size * CHUNK_BYTES)

        counter.start(load)

    def start_store(self, box: Buffer, rows: Any, work: Work) -> None:
        threads, place = self.active_threads(), self.place(box)
        clocks, races = self.block.clocks, self.block.races
        if not (clocks and races):
            self.start("stores", work)
            return
        agents = np.array([clocks.agent(int(threads[0]))])
        races.start_reading(self, "TMA store", place, rows, threads, agents)
        started = clocks.started()
        self.start("stores", work, lambda: clocks.learn(threads // WARP, agents, started))

    def start_mma(
        self, registers: Sequence[tuple[Address, int]], shared: Sequence[tuple[Buffer, Any]], work: Work
    ) -> None:
        clocks, races, watch, threads = self.block.clocks, self.block.races, self.block.registers, self.threads
        elements.note_write(self, self.place(registers[0][0].buffer))
        if not (clocks and races and watch):
            self.start("mmas", work)
            return
        issued = watch.start(self, [self._register_span(*operand) for operand in registers])
        warps = threads[::WARP] // WARP
        cores = clocks.first_tensor_core + warps
        for buffer, rows in shared:
            races.start_reading(self, "wgmma", self.place(buffer), rows, clocks.first_warp + warps, cores)
        started = clocks.started()

        def retire() -> None:
            watch.finish(threads, issued)
            clocks.learn(warps, cores, started)

        self.start("mmas", work, retire)

    def start(self, queue: Queue, work: Work, retire: Work | None = None) -> None:
        """Work that is done as a whole: now, or when the first of the active threads waits for it."""
        work = once(work)
        if not self.run.late:
            work()
        started = self.current

        def finish(entries: Any) -> None:
            work()
            if started:
                started.in_flight = False
            if retire:
                retire()

        self.block.queue(queue).add(self.active_threads(), finish, self.at)

    def commit(self, queue: Queue) -> None:
        self.block.queue(queue).commit(self.active_threads())

    def wait_for_groups(self, queue: Queue, pending: int) -> None:
        self.block.queue(queue).wait(self.active_threads(), pending)
        if queue == "mmas":
            self.warp_barrier(True)

    def fence_registers(self) -> None:
        if self.block.registers:
            self.block.registers.fence(self.active_threads())

    def fence_proxy(self, memory: Scope) -> None:
        if memory is Scope.GLOBAL:
            self.block.fenced_at[self.active_threads()] = self.run.tick()
        elif self.block.clocks:
            self.block.clocks.fence_proxy(self.active_threads())

    # Barriers

    def init_mbarrier(self, address: Address, count: int) -> None:
        place, starts, _ = self._bytes_at(address, 8, 8)
        for (start,), threads in self.cases(starts):
            name = place.name_element(start // place.dtype.bytes)
            barrier = self.block.mbarriers[place.storage, start] = Mbarrier(self.block, name, count)
            if self.block.clocks:
                barrier.initialised = int(threads[0]), self.block.clocks.now
            place.storage.data[start : start + 8] = _MBARRIER_BYTES

    def mbarriers(self, address: Address, value: Any = 0) -> Iterator[tuple[Mbarrier, int, Any]]:
        place, starts, _ = self._bytes_at(address, 8, 8)
        for (start, number), threads in self.cases(starts, value):
            barrier = self.block.mbarriers.get((place.storage, start)) or self._implicit_mbarrier(place, start)
            if self.run.lowered and place.storage.data[start : start + 8].tobytes() != _MBARRIER_BYTES.tobytes():
                raise ExecutionError(f"other data has been written over {barrier.name}, in {self.block}")
            if barrier.initialised and self.block.clocks and self.block is self.home:
                thread, time = barrier.initialised
                if (self.block.clocks.unordered(threads // WARP, thread, time) & (threads != thread)).any():
                    raise ExecutionError(f"no barrier orders this use of {barrier.name} after its initialisation")
            yield barrier, number, threads

    def _implicit_mbarrier(self, place: Place, start: int) -> Mbarrier:
        name, counts = place.name_element(start // place.dtype.bytes), place.buffer.root.arrive_counts
        if self.run.lowered or not counts:
            raise ExecutionError(f"{name} is used as an mbarrier before it is initialised, in {self.block}")
        barrier = self.block.mbarriers[place.storage, start] = Mbarrier(self.block, name, counts[start // 8])
        return barrier

    def barrier(self, number: Expr, threads: Expr | None, waits: bool = True) -> list[Wait]:
        block, found = self.block, []
        if threads is None and not self.run.lowered and len(self.group) < block.kernel.threads:
            return [self._group_barrier()]
        for (which, count), arriving in self.cases(self.value(number), self.value(threads) if threads else 0):
            if not 0 <= which < NAMED_BARRIERS:
                raise ExecutionError(f"barriers are numbered from 0 to {NAMED_BARRIERS - 1}, not {which}")
            # Only this segment's lanes are known to be elsewhere; other segments may be on their way.
            absent = block.alive.copy()
            absent[arriving] = False
            needed = self.threads if threads is None else self.threads[np.isin(self.threads // WARP, arriving // WARP)]
            if absent[needed].any():
                raise divergent_barrier(f"in {block}, it is skipped by {name_threads(needed[absent[needed]])}")
            if which not in block.barriers:
                block.barriers[which] = NamedBarrier(block, which)
            found.append(block.barriers[which].arrive(arriving, count if threads else None, waits, self.at))
        return found

    def _group_barrier(self) -> Wait:
        """As written, a role's barrier waits for that role's threads, as lowering will make it do."""
        if (skipping := without(settle(self.live_in(self.group)), self.mask)) is not False:
            names = name_threads(compress(skipping, self.threads)[0])
            raise divergent_barrier(f"in {self.block}, it is skipped by {names}")
        wait = self.block.meet(self, meeting := self.block.meeting(self.group), "a barrier")
        meeting.over = wait.ready()
        if meeting.over and self.block.clocks:
            self.block.clocks.meet(self.group)
        return wait

    def warp_barrier(self, lanes: Any) -> None:
        if self.block.clocks:
            self.block.clocks.meet_in_warps(compress(both(self.mask, settle(lanes)), self.threads)[0])

    def arrive_in_cluster(self, relaxed: bool) -> None:
        self.block.cluster.arrive(self, relaxed)

    def wait_in_cluster(self) -> Iterator[Wait]:
        return self.block.cluster.wait(self)

    def visits(self, ranks: Any, *places: Address) -> Iterator[tuple[Threads, list[Address]]]:
        return self.block.cluster.visits(self, ranks, places)

    def grid_barrier(self) -> Iterator[Wait]:
        if self.run.lowered and not self.block.kernel.cooperative:
            raise ExecutionError("a grid barrier needs a cooperative launch")
        passed = self.block.launch.grid_barriers
        yield from self.barrier(ZERO, None)
        yield self.block.launch.arrive(self.block, passed)

    def trade_registers(self, count: int, increase: bool) -> Iterator[Wait]:
        block, held = self.block, self.held_registers
        if not self.run.lowered:
            return
        if not held or (count < held if increase else count > held):
            verb = "raise" if increase else "lower"
            raise ExecutionError(f"setmaxnreg cannot {verb} {held or 'an unknown number of'} registers to {count}")
        wanted = (count - held) * len(self.threads)
        yield Wait(
            lambda: wanted <= block.spare_registers,
            lambda: f"for {wanted} more registers, but the block has {block.spare_registers} to spare",
        )
        block.spare_registers -= wanted
        self.held_registers = count

    def exit(self) -> None:
        self.block.leave(self.active_threads(), on_purpose=True)
        self.exited, self.mask = either(self.exited, self.mask), False

    def debug(self, block: Sequence[int]) -> None:
        debugger.stop(self, block)


_MBARRIER_BYTES = np.frombuffer(b"mbarrier", np.uint8)
"""Stands in shared memory for a barrier's state, so that overwriting it shows."""
