"""Programs: the host plan, and the kernels that it launches."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from tilewright._records import Record, Value
from tilewright.diagnostics import Position, Remark
from tilewright.ir.buffers import Buffer
from tilewright.ir.expr import Expr, Var
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Block, Stmt
from tilewright.layout import Layout, SharedLayout

SM_COUNT = Var("sm_count", low=1, high=1024)
"""The device's number of multiprocessors, which a lowered plan may use like a dynamic size."""

BLOCKS_PER_SM = Var("blocks_per_sm", low=1, high=32)
"""Stands in a persistent grid until shared memory is packed, which decides it."""

LARGEST_SIZE, LARGEST_LONG_SIZE = 2**31 - 1, 2**48
"""The bound on an int32 dynamic extent or stride; launchers check each size against its variable's range."""


class Options(Value):
    """What a user may ask of the compiler."""

    fast_math: bool = False
    implicit_barriers: bool = True
    warp_specialization: bool = True
    tma: bool = True
    wgmma: bool = True
    async_copy: bool = True
    vectorize: bool = True
    split_k: bool = True
    race_check: bool = True
    bounds_warning: bool = True
    compiler: Literal["nvrtc", "nvcc"] = "nvrtc"
    allow_unsupported_host_compiler: bool = False
    compile_flags: tuple[str, ...] = ()


class TensorMap(Value):
    """A TMA descriptor that the host encodes for a launch. Dimensions go innermost first, and count elements."""

    tensor: Buffer
    """A parameter or scratch buffer, or a view of one. The map starts at its first element."""
    extents: tuple[Expr, ...]
    strides_bytes: tuple[Expr, ...]
    """Of every dimension but the innermost."""
    box: tuple[int, ...]
    swizzle_bytes: int
    """32, 64 or 128; 0 for none."""

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.tensor.dtype.bytes


class Promises:
    """Where lowering will not order a kernel's threads, for the interpreter to look for races as it runs as written.

    Elsewhere, two statements are ordered on shared memory, and on a tensor if either is collective.
    """

    def __init__(self, unordered: frozenset[Stmt], by_hand: frozenset[Stmt], once: frozenset[Stmt]) -> None:
        self.unordered = unordered
        """The loops and branches in which no barrier will stand."""
        self.by_hand = by_hand
        """The roles that wait for each other, with no barrier between them."""
        self.once = once
        """The stores that all threads would make alike, and that are collective instead."""

    def __str__(self) -> str:
        return f"{len(self.unordered)} unordered, {len(self.by_hand)} by hand, {len(self.once)} once"


class Kernel(Stmt):
    """A launch. `block_indices` run below the `grid`'s extents, and `thread` below `threads`; blocks are always flat.

    The grid depends only on host values. If any extent is zero or less, nothing is launched.
    """

    name: str
    grid: tuple[Expr, ...]
    block_indices: tuple[Var, ...]
    threads: int
    thread: Var
    body: Block
    layouts: Mapping[Buffer, Layout | SharedLayout] = field(default_factory=dict)
    prelude: str = ""
    """The user's CUDA text, which goes before the kernel."""
    band: tuple[Literal["row", "column"], int] | None = None
    """The user's hint to visit blocks in bands of this many."""
    cluster: tuple[int, ...] = ()
    """If given, the extents of the clusters in which blocks are launched. They divide the grid's."""
    symbol: str = ""
    """The user's name for the CUDA function, if any."""
    pool: Buffer | None = None
    """The shared bytes that hold the tiles of run-time size. It takes all that the other buffers leave."""
    pool_bytes: Expr | None = None
    """How much of it a launch needs. Once lowered, this counts from the start of shared memory."""
    promises: Promises | None = None
    """Only while it is as written."""

    # Set by lowering.
    schedule: Schedule | None = None
    """The interpreter runs a kernel without one as written, and takes one that has it for fully lowered."""
    shared_bytes: int = 0
    """Dynamic shared memory. Each shared buffer of a lowered kernel is a view of one array of this size."""
    blocks_per_sm: int = 0
    """How many blocks must fit on a multiprocessor, for the compiler's register budget; 0 leaves it open."""
    entry_registers: int = 0
    """If not 0, the registers each thread must start with, because the roles then trade them."""
    cooperative: bool = False
    read_early: tuple[Buffer, ...] | None = None
    """If given, it may start while earlier kernels run, and these are the tensors that it may read before it waits."""
    is_early_in_graphs: bool = True
    """False where the compiler chose that: beside ordinary launches in a CUDA graph, an early start costs time."""
    placement: Mapping[Buffer, range] = field(default_factory=dict)
    """The bytes that each shared buffer takes, from when they are packed until they become views."""

    blocks = ("body",)
    binds = ("block_indices", "thread")


class Facts(Value):
    """What a lowered variant of a program assumes about the arguments, beyond their declarations."""

    aligned: frozenset[Buffer] = frozenset()
    """Tensor parameters that start on a 16-byte boundary. Any other is aligned to its element; scratch always is."""
    divisors: frozenset[tuple[Var, int]] = frozenset()
    """Dynamic sizes that are positive multiples of a number."""


Mark = Literal["pointer", "mapped", "aliased", "written"]
"""Of a tensor parameter: a bare address may stand for it; it may lie in pinned host memory; the kernels reach it
through an address space, so that it may overlap others that they reach so; they write it in that way."""


class Program(Record):
    """`body` runs on the host. It holds `Kernel`s, with `For`, `If` and `Let` on scalars around them.

    Lowering keeps `params`, `scratch` and the dynamic sizes themselves, so one binding of arguments serves each stage.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    """Global tensors and scalars. Other variables in the tensors' shapes and strides are the dynamic sizes."""
    body: Block
    outputs: tuple[int, ...] = ()
    """Positions of the tensors that each call allocates and returns, in the order returned."""
    scratch: tuple[Buffer, ...] = ()
    """Uninitialised global buffers that live for one call."""
    counters: tuple[Buffer, ...] = ()
    """Small global buffers of a lowered plan. They must be zero before a call, and the call leaves them zero. Calls
    that may overlap in time need their own."""
    options: Options = Options()
    remarks: tuple[Remark, ...] = ()
    at: Position | None = None
    marks: tuple[tuple[Buffer, Mark], ...] = ()

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The dynamic sizes, in order of first appearance."""
        entries = (entry for tensor in self.tensors for entry in (*tensor.shape, *(tensor.declared_strides or ())))
        found = (var for entry in entries for var in sorted(entry.variables, key=lambda var: var.order))
        return tuple(var for var in dict.fromkeys(found) if var not in self.params)

    def __repr__(self) -> str:
        from tilewright.ir.printer import Printer

        return Printer().program(self)
