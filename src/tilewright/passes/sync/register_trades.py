"""Keeps the program's own register trades only if they are sure to be honoured: an overdraft would hang the block.

A warpgroup that takes registers waits until others have given them up. So those must give whenever any takes, and must
wait for no taker on their way there. It runs once every barrier has its place.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.liveness import may_jump
from tilewright.analysis.thread_groups import statements
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Break, Continue, Loop, Role, Stmt
from tilewright.ir.tiles import Combine, Reduce, Scan
from tilewright.ir.traverse import contains, find, transform
from tilewright.nvidia.base import WARPGROUP, Instruction, registers_each
from tilewright.nvidia.escapes import Extern
from tilewright.nvidia.sync import Barrier, SetRegisters, ThreadExit
from tilewright.passes.context import Context, Obstacle, Tactic


def check_register_trades(kernel: Kernel, context: Context) -> Kernel:
    if not (trades := find(kernel.body, SetRegisters)):
        return kernel
    entry = registers_each(kernel.threads)
    if not context.allows(Tactic.REGISTER_TRADES) or kernel.threads <= 2 * WARPGROUP:
        obstacle = Obstacle("that is no gain here", "remove the trades")
    elif not _add_up(kernel, entry):
        fix = f"let each whole warpgroup trade once, to counts that average at most {entry}"
        obstacle = Obstacle("the counts do not add up", fix)
    elif not _Paths(kernel, len(trades)).are_sure(kernel.body, range(kernel.threads)):
        obstacle = Obstacle("one might wait for ever", "trade first thing in each role, under no condition of its own")
    else:
        context.used.add(Tactic.REGISTER_TRADES)
        return replace(kernel, blocks_per_sm=1, entry_registers=entry)
    context.missed("register_trades", "are not traded between warpgroups", obstacle, trades[0].at)
    return replace(kernel, body=transform(kernel.body, lambda stmt: () if isinstance(stmt, SetRegisters) else None))


def _warpgroups(group: range) -> set[int]:
    return set(range(group.start // WARPGROUP, -(-group.stop // WARPGROUP)))


def _add_up(kernel: Kernel, entry: int) -> bool:
    """Whether whole warpgroups trade, once each, and together end with no more than they began with."""
    if kernel.threads % WARPGROUP or kernel.threads <= 2 * WARPGROUP:
        return False
    held: dict[int, int] = {}
    for trade, group in statements(kernel):
        if isinstance(trade, SetRegisters):
            whole = group.start % WARPGROUP == group.stop % WARPGROUP == 0
            if not whole or held.keys() & _warpgroups(group) or (trade.count >= entry) != trade.increase:
                return False
            held |= dict.fromkeys(_warpgroups(group), trade.count)
    return sum(held.values()) <= entry * len(held)


class _Paths:
    """Follows the warpgroups through the kernel, in program order."""

    def __init__(self, kernel: Kernel, trades: int) -> None:
        self._threads, self._trades, self._uniformity = kernel.threads, trades, Uniformity(kernel)
        self._doubtful: set[int] = set()
        """Those that may be waiting for a taker, or may have gone another way."""
        self._broken: set[int] = set()
        """Those of which only some threads may get here."""

    def are_sure(self, block: Block, group: range, optional: bool = False) -> bool:
        """An `optional` block may be skipped while a trade outside it is made."""
        return all(self._is_sure(stmt, group, optional) for stmt in block)

    def _is_sure(self, stmt: Stmt, group: range, optional: bool) -> bool:
        groups = _warpgroups(group)
        if isinstance(stmt, SetRegisters):
            sure = stmt.increase or (not optional and groups.isdisjoint(self._doubtful))
            self._doubtful |= groups if stmt.increase else set()
            return sure and groups.isdisjoint(self._broken)
        if isinstance(stmt, Role):
            return self.are_sure(stmt.body, stmt.threads, optional)
        diverges = self._uniformity.diverges(stmt)
        if diverges and contains((stmt,), SetRegisters):
            return False
        if diverges and (contains((stmt,), ThreadExit) or may_jump((stmt,))):
            self._broken |= groups
        leaves = isinstance(stmt, ThreadExit | Break | Continue)
        if leaves and len(group) % WARPGROUP:
            self._broken |= groups
        waits = isinstance(stmt, Loop | Extern) or (isinstance(stmt, Instruction) and stmt.waits)
        meets = isinstance(stmt, Reduce | Scan | Combine) or (isinstance(stmt, Barrier) and stmt.threads is None)
        if meets or ((waits or leaves) and len(group) == self._threads):  # harmless while all are in step
            self._doubtful |= groups if groups & self._doubtful else set()
        elif waits or leaves:
            self._doubtful |= groups
        sides = (getattr(stmt, name) for name in stmt.blocks)
        return all(
            self.are_sure(side, group, optional or len(find(side, SetRegisters)) < self._trades) for side in sides
        )
