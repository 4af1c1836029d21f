"""How the blocks of a cluster work together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.ir.arithmetic import ZERO, all_of, equal, negate
from tilewright.ir.buffers import Buffer
from tilewright.ir.expr import Expr
from tilewright.ir.statements import Stmt
from tilewright.ir.tiles import Copy
from tilewright.ir.traverse import effects, walk
from tilewright.nvidia.cluster import ClusterInstruction, RemoteArrive, RemoteLoad, RemoteMove
from tilewright.nvidia.tma import TensorLoad


def rank_of(block_indices: Sequence[Expr], cluster: Sequence[int]) -> Expr:
    """A block's number in its cluster, with x running fastest."""
    rank = ZERO + 0
    for block, side in reversed(list(zip(block_indices, cluster))):
        rank = rank * side + block % side
    return rank


def ranks_in(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


def is_in_mask(rank: Expr, mask: int) -> Expr:
    return all_of(negate(equal(rank, other)) for other in range(rank.high + 1) if not mask >> other & 1)


def is_multicast(stmt: Stmt) -> bool:
    return bool((isinstance(stmt, TensorLoad) or (isinstance(stmt, Copy) and stmt.mode == "tma")) and stmt.multicast)


def reaches_other_blocks(block: Iterable[Stmt]) -> bool:
    """Whether it touches their shared memory."""
    return any(isinstance(stmt, RemoteArrive | RemoteLoad | RemoteMove) or is_multicast(stmt) for stmt in walk(block))


def cooperates(block: Iterable[Stmt]) -> bool:
    return any(isinstance(stmt, ClusterInstruction) or is_multicast(stmt) for stmt in walk(block))


def written_from_afar(block: Iterable[Stmt]) -> frozenset[Buffer]:
    """The tiles that another block may change at any point of this one's program."""
    return effects(*(stmt for stmt in walk(block) if isinstance(stmt, RemoteMove) or is_multicast(stmt))).writes
