"""The program under construction: its open blocks, the user's current line, and which values are still good."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

from tilewright.diagnostics import Position, ProgramError
from tilewright.ir.arithmetic import negate
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Load, Var
from tilewright.ir.program import Mark, Options
from tilewright.ir.statements import Block, Break, Continue, Let, Stmt
from tilewright.ir.traverse import bound_by, buffer_of, transform
from tilewright.layout import SharedLayout

if TYPE_CHECKING:
    from tilewright.language.schedules.declarations import WSSchedule
    from tilewright.language.tracing.cells import Cell, Visit
    from tilewright.language.tracing.objects import Objects

BlockKind = Literal["host", "kernel", "role", "branch", "loop", "parallel"]

MOST_STATEMENTS = 30_000
DEEPEST_NESTING = 100
"""Later stages walk blocks recursively."""

dynamic_sizes: WeakSet[Var] = WeakSet()
"""The variables of `T.dynamic`, which no statement binds."""


class Label(Stmt):
    """Begins the statements to which a declared schedule gives this name, or without one, ends them."""

    name: str | None


def without_labels(body: Block) -> Block:
    return transform(body, lambda stmt: () if isinstance(stmt, Label) else None)


class OtherBlockSize(BaseException):
    """The program must be traced again, since what it has made of the thread index assumed another range."""


class OpenBlock:
    """Statements being gathered. `body` holds them once the block has closed."""

    def __init__(self, kind: BlockKind, parent: OpenBlock | None, opened: int, counters: tuple[Var, ...] = ()) -> None:
        self.kind, self.parent, self.opened, self.counters = kind, parent, opened, counters
        self.depth: int = parent.depth + 1 if parent else 0
        is_loop = kind in ("loop", "parallel")
        self.loops: tuple[OpenBlock, ...] = (self,) * is_loop + (parent.loops if parent else ())
        """The loops around its statements, innermost first."""
        self.loop = self.loops[0] if self.loops else None
        self.repeats = is_loop and (not counters or any(counter.high > 0 for counter in counters))
        self.always_runs = kind in ("host", "kernel")
        """Whether it runs at least once whenever its parent does."""
        self.is_controlled: bool = not self.always_runs or bool(parent and parent.is_controlled)
        """Whether it lies in a run-time loop or branch."""
        self.left_early = False
        """For a loop: whether it has a `break` or a `continue` so far."""
        self.in_parallel: bool = kind == "parallel" or bool(parent and parent.in_parallel)
        self.in_branch: bool = kind == "branch" or bool(parent and parent.in_branch)
        """Whether its statements may never run."""
        self.statements: list[Stmt] = []
        self.snapshots: dict[int, list[Stmt]] = {}
        """What goes before the statement at each position."""
        self.variables: list[Var] = []
        self.is_open = True
        self.guard: Expr | None = None
        """For a side of a branch: when it runs."""
        self.first_side: OpenBlock | None = None
        """For the second side of a branch: the first."""
        self.cells: dict[Cell, Visit] = {}
        """The Python state that it uses."""
        self.sides: dict[str, OpenBlock] | None = None
        """For a `T.If`: its `T.Then` and `T.Else`."""
        self.has_open_label = False
        """Whether the Python statement that is running has given its statements an id."""
        self.body: Block = ()

    def follow(self, first_side: OpenBlock) -> None:
        """Makes this block, which has just opened, the second side of a branch."""
        self.first_side = first_side
        self.guard = None if first_side.guard is None else negate(first_side.guard)
        for cell in first_side.cells:
            cell.rewind(first_side)

    def close(self) -> None:
        self.is_open = False
        for cell in self.cells:
            cell.leave(self)
        for position in sorted(self.snapshots, reverse=True):
            self.statements[position:position] = self.snapshots[position]
        self.body = tuple(self.statements)


Moment = tuple[OpenBlock, int, int]
"""When a value was computed: the block, how many statements it had, and the builder's clock."""


@dataclass
class OpenKernel:
    """What the statements of a `T.Kernel` block need to know about it, and what they say about it."""

    grid: tuple[Expr, ...]
    block_indices: tuple[Var, ...]
    thread: Var
    thread_extents: tuple[int, int, int]
    prelude: list[str]
    cluster: tuple[int, ...] = ()
    has_cluster_barriers: bool = False
    band: tuple[Literal["row", "column"], int] | None = None
    layouts: dict[Buffer, tuple[Any, Position | None]] = field(default_factory=dict)
    dropped_layouts: list[Position | None] = field(default_factory=list)
    """Where layouts were given that have no digits."""
    settled: dict[Buffer, SharedLayout | None] = field(default_factory=dict)
    """How the tiles that have matrix descriptors are stored. `None` is row-major."""
    safe_values: dict[Buffer, Expr] = field(default_factory=dict)
    reducer: Any = None
    """The latest `T.comm_reducer` given to `T.attr`."""
    random_state: Buffer | None = None
    schedule: WSSchedule | None = None
    has_labels: bool = False

    @property
    def threads(self) -> int:
        return self.thread.high + 1


class Builder:
    objects: Objects
    """The Python objects that the kernel uses."""

    def __init__(self, name: str, file: str) -> None:
        self.name, self.file = name, file
        self.node: ast.expr | ast.stmt | None = None
        """The piece of the user's source that is running."""
        self.hint: tuple[str, ...] = ()
        """The names that the value being computed is about to get."""
        self.block = self.host = OpenBlock("host", None, 0)
        self.kernel: OpenKernel | None = None
        self.kernel_count = 0
        self.block_sizes: dict[int, int] = {}
        """The threads that schedules give to kernels, by each kernel's number."""
        self.scratch: list[Buffer] = []
        self.options = Options()
        self.prelude: list[str] = []
        """CUDA text imported outside any kernel, which every later kernel gets."""
        self.host_assertions: list[Stmt] = []
        """Run-time assertions made outside any kernel, which the next kernel checks."""
        self.sizes_used: dict[Var, Position | None] = {}
        self.parameters: list[Buffer | Var] = []
        self.addresses: dict[Buffer, Var] = {}
        """The tensors that may overlap each other, with the pointer to each."""
        self.marks: list[tuple[Buffer, Mark]] = []
        self.clock = 0
        self.calls = 0
        """How many macro calls are open."""
        self.expanding = 0
        """How many loops are being expanded at compile time."""

        self.results: list[Buffer] = []
        """What `T.empty` has made."""

        # Eager functions only.
        self.is_eager = False
        self.constants: Mapping[str, int] | None = None
        """The values of `T.const` names; `None` while they are symbols."""
        self.symbols: dict[Var, str] = {}
        self.on_launch: Callable[[], None] = lambda: None

        self._live: set[Var] = set()
        self._written: dict[Buffer, int] = {}
        self._emitted = itertools.count()
        self._waited = 0
        self._position: tuple[object, Position | None] = (None, None)

    @property
    def at(self) -> Position | None:
        node = self.node
        if node is not None and node is not self._position[0]:
            start, end = node.col_offset, (node.end_col_offset or 0) if node.end_lineno == node.lineno else 0
            if not (text := linecache.getline(self.file, node.lineno)).isascii():  # the parser counts bytes
                start, end = (len(text.encode()[:offset].decode(errors="ignore")) for offset in (start, end))
            self._position = node, Position(self.file, node.lineno, start, end)
        return self._position[1]

    def take_name(self, default: str) -> str:
        return self.take_names(default)[0]

    def take_names(self, *defaults: str) -> tuple[str, ...]:
        """The user's names for the values being made, where there are just as many."""
        names, self.hint = self.hint, ()
        if len(names) != len(defaults):
            return defaults
        return tuple(name if name.strip("_") else default for name, default in zip(names, defaults))

    def emit(self, stmt: Stmt) -> None:
        if next(self._emitted) == MOST_STATEMENTS:
            message = f"the program has more than {MOST_STATEMENTS:,} statements, once Python's loops are expanded"
            raise error(message, "loop at run time, with `range` or T.serial, and not over a list")
        self.block.statements.append(stmt)
        self.clock += 1
        if isinstance(stmt, Break | Continue) and self.block.loop:
            self.block.loop.left_early = True
        for operand in stmt.written_operands():
            root = buffer_of(operand).root
            self._written.update(dict.fromkeys(self.addresses if root in self.addresses else (root,), self.clock))
        if stmt.binds and not stmt.blocks:
            self.define(*bound_by(stmt))
        elif not (stmt.blocks or stmt.writes) or getattr(stmt, "waits", False):
            self._waited = self.clock  # after a barrier or a wait, others' writes may show

    def begin_label(self, name: str) -> None:
        if not isinstance(name, str):
            raise error(f"an id must be a string, not {name!r:.60}")
        self.end_label()
        self.in_kernel("an id").has_labels = True
        self.emit(Label(name, at=self.at))

    def end_label(self) -> None:
        if self.block.has_open_label:
            self.block.has_open_label = False
            self.emit(Label(None))

    def define(self, *variables: Var) -> None:
        self.block.variables += variables
        self._live.update(variables)

    def let(self, name: str, value: Expr) -> Var:
        var = Var.like(name, value)
        self.emit(Let(var, value, at=self.at))
        return var

    def settle(self, value: Expr, name: str = "value") -> Expr:
        """The value as it is now, in a form that loads nothing."""
        return self.let(name, value) if value.buffers else value

    def variable(self, name: str, dtype: DType) -> Load:
        return Buffer(name, (), dtype, Scope.LOCAL, at=self.at).load()

    def open(self, kind: BlockKind, *variables: Var) -> OpenBlock:
        if self.block.depth >= DEEPEST_NESTING:
            raise error(f"blocks are nested more than {DEEPEST_NESTING} deep")
        self.clock += 1
        self.block = OpenBlock(kind, self.block, self.clock, variables)
        self.define(*variables)
        return self.block

    def close(self) -> Block:
        self.end_label()
        block = self.block
        block.close()
        self._live.difference_update(block.variables)
        self.block = block.parent or block
        return block.body

    @contextmanager
    def nested(self, kind: BlockKind, *variables: Var) -> Iterator[OpenBlock]:
        yield self.open(kind, *variables)
        self.close()

    def now(self) -> Moment:
        return self.block, len(self.block.statements), self.clock

    def as_of(self, value: Expr, moment: Moment | None) -> Expr:
        """`value` as it was at `moment`. If what it loads may have changed since, it gets a `Let` back there."""
        if not value.variables <= self._live:
            self._admit(value)
        if moment is None or not value.buffers or moment[2] == self.clock:
            return value
        block, position, clock = moment
        changed = self._waited > clock or any(self._written.get(b.root, 0) > clock for b in value.buffers)
        if not changed and block.loop is self.block.loop:
            return value
        if not block.is_open:
            raise _escaped("this value")
        var = Var.like("earlier", value)
        block.snapshots.setdefault(position, []).append(Let(var, value, at=self.at))
        block.variables.append(var)
        self._live.add(var)
        return var

    def _admit(self, value: Expr) -> None:
        for var in value.variables - self._live:
            if var not in dynamic_sizes:
                raise _escaped(f"`{var.name}`")
            self.sizes_used[var] = self.at
            self._live.add(var)

    def is_known_on_host(self, value: Expr) -> bool:
        return not value.buffers and all(var in dynamic_sizes or var in self.host.variables for var in value.variables)

    def in_kernel(self, what: str) -> OpenKernel:
        if self.kernel is None:
            raise error(f"{what} is only allowed inside a kernel", "move it into a `with T.Kernel(...)` block")
        return self.kernel


def _escaped(what: str) -> ProgramError:
    return error(
        f"{what} was computed inside a run-time loop, branch or kernel that has ended",
        "keep the value in a T.alloc_var that is made before that block",
    )


_active: ContextVar[Builder | None] = ContextVar("builder", default=None)
active = _active.get
"""The builder of the program being traced, or `None` in host code."""


@contextmanager
def building(builder: Builder | None) -> Iterator[None]:
    token = _active.set(builder)
    try:
        yield
    finally:
        _active.reset(token)


def current(what: str = "this operation") -> Builder:
    if (builder := active()) is None:
        raise error(f"{what} is only allowed while a program is traced", "use it in a @T.prim_func or @jit function")
    return builder


def inside_kernel(what: str) -> Builder:
    (builder := current(what)).in_kernel(what)
    return builder


def collective(what: str) -> Builder:
    """The builder, after checking that a block's threads can do `what` together here."""
    if (builder := inside_kernel(what)).block.in_parallel:
        raise error(f"{what} is done by all threads together, so it cannot be inside T.Parallel", "move it out")
    return builder


OWN_FILES = (os.path.dirname(__file__) + os.sep, contextmanager.__code__.co_filename)


def here() -> Position | None:
    """The user's line that is running."""
    if (builder := active()) and builder.node:
        return builder.at
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(OWN_FILES):
        frame = frame.f_back
    return frame and Position(frame.f_code.co_filename, frame.f_lineno)


def error(message: str, fix: str | None = None) -> ProgramError:
    return ProgramError(message, here(), fix)
