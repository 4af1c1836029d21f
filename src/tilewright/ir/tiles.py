"""Tile operations: collective statements over regions. Unless said otherwise, each is complete by the next one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Literal

from tilewright.diagnostics import Position
from tilewright.ir.arithmetic import FALSE, TRUE, all_of, cast, index, less
from tilewright.ir.buffers import Buffer, Region, Scope, constants, is_static
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Address, Const, Expr, Load, Var
from tilewright.ir.statements import Block, If, Stmt, Store
from tilewright.layout import Layout


class Parallel(Stmt):
    """Runs `body` once for each tuple of `vars` below `extents`, in any order. The extents load nothing.

    Iterations that store to one fragment element run one after another on one thread, so `r[i] += a[i, j]` is a sum.
    `body` holds nothing collective. Outside a kernel, the loop is to become a launch.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Block
    layout: Layout | None = None
    """Which thread runs which iteration."""

    blocks = ("body",)
    binds = ("vars",)
    collective = True


class Copy(Stmt):
    """Copies and converts between regions of equal `shape`, which are not local and cannot shift onto each other.

    Global edges read as zeros.
    The program itself awaits the other modes. "async" joins the open `cp.async` group. A "tma" load registers its
    bytes on `barrier` and does not arrive; a "tma" store is committed as a bulk group by one thread.
    """

    source: Region
    target: Region
    mode: Literal["sync", "async", "tma"] = "sync"
    barrier: Address | None = None
    allow_tma: bool = True
    scratch: Buffer | None = None
    """Shared panels through which each warp hands its part of a fragment to TMA."""
    adds: bool = False
    """Whether it adds each element to its target, atomically. Only TMA stores do."""
    in_order: bool = False
    """Whether such a store must wait until the warp's earlier ones have been written."""
    batch: int | None = None
    """If its panels hold all of it, and leave together: how many such stores to other panels come just before it."""
    layout: Layout | None = None
    """Which thread starts to move which element, in an "async" copy."""
    multicast: int = 0
    """A bit for each rank in the cluster that makes this load. They all get the tile that the lowest one names."""

    reads = ("source",)
    writes = ("target", "scratch")
    collective = True

    def as_loop(self) -> Parallel:
        source, target = self.source, self.target
        bounds = loop_extents((target, source), self.layout)

        def move(*offsets: Expr) -> Block:
            place, value = (Load(region.buffer, region.indices(offsets)) for region in (target, source))
            store = Store(place, cast(value, place.dtype), at=self.at)
            inside = all_of(less(i, own) for i, own, bound in zip(offsets, target.shape, bounds) if bound is not own)
            return (store,) if inside is TRUE else (If(inside, (store,), at=self.at),)

        return replace(parallel(bounds, move, self.at), layout=self.layout)


class Gemm(Stmt):
    """`c = (0 if clear else c) + op(a) @ op(b)` on each region's last two dimensions; the others have extent 1.

    `a` and `b` are shared or fragments, and `c` is a fragment. float32 operands are cut to TF32. An `asynchronous`
    MMA is committed as a group, and complete only after a `WgmmaWait` that covers it.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool = False
    transpose_b: bool = False
    clear: Expr = FALSE
    policy: Literal["square", "rows", "columns"] = "square"
    asynchronous: bool = False
    unit: Literal["mma", "wgmma"] | None = None
    """The tensor-core instruction, once it is chosen."""
    metadata: Region | None = None
    """With it, `a` is the kept half of a matrix that is sparse along K, and this says where its elements belong."""
    transpose_metadata: bool = False

    writes = ("c",)
    collective = True

    def read_operands(self) -> Iterator[Region]:
        return iter(self.inputs if self.clear is TRUE else (*self.inputs, self.c))

    @property
    def inputs(self) -> tuple[Region, ...]:
        return (self.a, self.b, self.metadata) if self.metadata else (self.a, self.b)

    @property
    def spread(self) -> int:
        """How many elements of `b` along K go with one of `a`."""
        return 2 if self.metadata else 1

    @property
    def mnk(self) -> tuple[int, int, int]:
        """K counts the elements of `a`."""
        m, n, k = constants((*self.c.extents[-2:], self.a.extents[-2 if self.transpose_a else -1]))
        return m, n, k


def entry(region: Region, row: Expr, column: Expr, transposed: bool = False) -> Load:
    """An element of a matrix operand, as the MMA sees it."""
    rank = len(region.origin)
    return Load(region.buffer, region.indices((column, row) if transposed else (row, column), (rank - 2, rank - 1)))


Reduction = Literal["add", "max", "min", "max_nan", "min_nan", "and", "or", "xor"]


class Reduce(Stmt):
    """Reduces `source` along its buffer's dimension `axis`, in the dtype of `target`.

    The source's other dimensions of extent above 1 pair with `target.axes`. With `magnitudes`, it is absolute values
    that are reduced. Unless `clear`, the result is then combined once with what `target` held.
    """

    source: Region
    target: Region
    axis: int
    operator: Reduction
    clear: bool = True
    magnitudes: bool = False
    scratch: Buffer | None = None
    """Shared memory through which warps exchange their parts."""
    partial: bool = False
    """Whether each holder of `target` keeps its own part, for a later `Combine`."""

    writes = ("target", "scratch")
    collective = True

    def read_operands(self) -> Iterator[Region]:
        return iter((self.source,) if self.clear else (self.source, self.target))


def exchanges(stmt: Stmt) -> bool:
    """Whether it is a reduction across warps, which has a barrier in its middle."""
    return isinstance(stmt, Reduce) and stmt.scratch is not None


class Scan(Stmt):
    """An inclusive scan along `source`'s buffer dimension `axis`, in the dtype of `target`, which has its `shape`.

    That dimension is one of the source's `axes`.
    """

    source: Region
    target: Region
    axis: int
    operator: Reduction
    reverse: bool = False
    scratch: Buffer | None = None
    """Shared memory through which warps exchange their totals."""

    reads = ("source",)
    writes = ("target", "scratch")
    collective = True


class Combine(Stmt):
    """Merges the partial results that a reducer's holders keep, and leaves the answer with each of them.

    Logically a reducer always holds the merged value, so before layouts exist this does nothing.
    """

    buffer: Buffer
    scratch: Buffer | None = None
    operator: Reduction | None = None
    """For a fragment that is not a reducer, but holds partial results for a while."""
    undo: bool = False
    """Whether it instead makes partial results of a merged one, which then stays with its first holder alone."""

    reads = ("buffer",)
    writes = ("buffer", "scratch")
    collective = True


class ClusterSum(Stmt):
    """Adds to each of these fragments in a cluster's first block what the other blocks hold there, rank by rank.

    They pass it through their `scratch`, which they must then leave alone.
    """

    fragments: tuple[Buffer, ...]
    scratch: Buffer

    collective = True

    def read_operands(self) -> Iterator[Buffer]:
        return iter(self.fragments)

    def written_operands(self) -> Iterator[Buffer]:
        return iter((*self.fragments, self.scratch))


def identity(operator: str, dtype: DType) -> Const:
    """The value that `operator` leaves its other operand unchanged by."""
    if operator in ("max", "max_nan"):
        return Const(-math.inf if dtype.has_infinity else dtype.smallest, dtype)
    if operator in ("min", "min_nan"):
        return Const(math.inf if dtype.has_infinity else dtype.largest, dtype)
    return Const(-1 if operator == "and" else 0, dtype)


def loop_extents(regions: Sequence[Region], layout: Layout | None = None) -> tuple[Expr, ...]:
    """For a loop over regions of one shape. Part of a tile is a guard in a loop of fixed size, which has fast paths."""
    if layout is not None:
        return tuple(map(index, layout.shape))
    fixed = (r for r in regions if r.buffer.scope is not Scope.GLOBAL and is_static(r.buffer.shape))
    tiles = [[r.buffer.shape[axis].high for axis in r.axes] for r in fixed]
    sides = map(min, zip(*tiles)) if tiles else repeat(0)
    return tuple(Const(n.high) if 0 < n.high <= side else n for n, side in zip(regions[0].shape, sides))


def parallel(extents: Sequence[Expr | int], body: Callable[..., Sequence[Stmt]], at: Position | None) -> Parallel:
    """A parallel loop whose statements are `body(*indices)`."""
    indices = tuple(Var.below("ijklmn"[axis % 6], extent) for axis, extent in enumerate(extents))
    return Parallel(indices, tuple(map(index, extents)), tuple(body(*indices)), at=at)


def assign(target: Region, value: Callable[..., Expr], at: Position | None) -> Parallel:
    """The parallel loop that sets each element of `target` to `value(*offsets)`, converted."""

    def store(*offsets: Expr) -> list[Stmt]:
        element = Load(target.buffer, target.indices(offsets))
        return [Store(element, cast(value(*offsets), element.dtype), at=at)]

    return parallel(target.shape, store, at)


def elementwise(source: Region, target: Region, at: Position | None) -> Parallel:
    """A copy, as a parallel loop."""
    return assign(target, lambda *offsets: Load(source.buffer, source.indices(offsets)), at)
