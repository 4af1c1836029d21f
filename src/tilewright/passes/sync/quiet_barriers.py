"""Finds the barriers that publish nothing to TMA or `wgmma`, and so need no proxy fence."""

from __future__ import annotations

from tilewright.analysis.signals import is_opaque
from tilewright.ir.rings import Await, Produce, Release
from tilewright.ir.statements import Block, Break, Continue, For, If, Loop, Role, Stmt
from tilewright.ir.tiles import Copy, Gemm
from tilewright.ir.traverse import walk
from tilewright.nvidia.moves import AsyncCommit, AsyncCopy, AsyncWait
from tilewright.nvidia.sync import Barrier
from tilewright.nvidia.tensor_core import WgmmaWait
from tilewright.nvidia.warp import Exchange


def quiet_barriers(body: Block) -> set[Stmt]:
    """Those after which the same threads meet again, or the kernel ends, before any engine starts and any signal."""
    publishes: dict[Stmt, bool] = {}

    def visit(block: Block, is_wanted: bool) -> bool:
        """Whether an engine may see writes with no further barrier: from the block's start, given that of its end."""
        for stmt in reversed(block):
            if isinstance(stmt, Barrier) and stmt.threads is None:
                publishes[stmt], is_wanted = is_wanted or publishes.get(stmt, False), False
            elif isinstance(stmt, If):
                is_wanted = visit(stmt.then, is_wanted) | visit(stmt.otherwise, is_wanted)
            elif isinstance(stmt, For | Loop):
                if visit(stmt.body, is_wanted) and not is_wanted:  # the body's end leads to its start
                    visit(stmt.body, is_wanted := True)
            elif isinstance(stmt, Role):
                visit(stmt.body, is_wanted := True)
            else:
                is_wanted = is_wanted or any(map(_may_lead_to_engine, walk((stmt,))))
        return is_wanted

    visit(body, False)
    return {barrier for barrier, does in publishes.items() if not does}


def _may_lead_to_engine(stmt: Stmt) -> bool:
    if isinstance(stmt, Produce):
        return stmt.ring.across_roles
    if isinstance(stmt, Gemm):
        return stmt.unit == "wgmma"
    is_quiet = isinstance(stmt, AsyncCommit | AsyncWait | AsyncCopy | Exchange | WgmmaWait)
    return isinstance(stmt, Copy | Await | Release | Break | Continue) or (is_opaque(stmt) and not is_quiet)
