"""Rings: how tiles travel from the statements that load them to those that use them.

In program order these statements mean nothing beyond `Produce`'s body. They mark what a schedule must keep apart when
it gives each buffer several versions and moves the loads ahead, to an earlier iteration or to another role.
"""

from __future__ import annotations

from tilewright._records import Record
from tilewright.ir.buffers import Buffer
from tilewright.ir.statements import Block, Stmt


class Ring(Record):
    buffers: tuple[Buffer, ...]
    stages: int
    across_roles: bool = False
    """Whether a producer role will fill it, and not the consumers themselves some iterations early."""


class Produce(Stmt):
    """Acquires the ring's next stage, fills all its buffers by `body`, and commits it."""

    ring: Ring
    body: Block
    prefetches: bool = False
    """Whether what its threads convert is fetched into registers one iteration early."""

    blocks = ("body",)
    collective = True


class Await(Stmt):
    """Waits until the ring's next stage is full. The ring's buffers then mean that stage."""

    ring: Ring
    early: bool = False
    """Whether its loop does the waiting in the iteration before, under the last MMA."""

    collective = True


class Release(Stmt):
    """Gives back the stage that was last awaited, or the one before that if `delayed`."""

    ring: Ring
    delayed: bool = False

    collective = True
