"""Gives each way of loading a shared tile one form.

    for j, i in Parallel(n, m):             copy(A[y, x], a)
        value = A[y + i, x + j]       ->    for i, j in Parallel(m, n): b[i, j] = B[Rows[i], j]
        a[i, j] = value
        b[i, j] = B[rows[i], j]

Names, branches, nests of loops and runs of partial copies are read as one formula for each tile. A tile that only
stages data for such a formula, or for the control flow, is read through. Legal when what the formula reads does not
change in between: staged data must come from tensors that the kernel does not write.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.dependence import anchor_in
from tilewright.analysis.liveness import overwrites
from tilewright.analysis.signals import has_opaque
from tilewright.analysis.slicing import project
from tilewright.analysis.tile_loads import as_copy, is_tile_load, masked
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir.arithmetic import TRUE, nodes, rewriter, select
from tilewright.ir.buffers import Buffer, Scope
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, For, If, Let, Stmt, Store
from tilewright.ir.tiles import Copy, Gemm, Parallel
from tilewright.ir.traverse import (
    buffer_of,
    buffers_in,
    effects,
    find,
    map_blocks,
    map_operands,
    own_effects,
    read_by,
    renew,
    transform,
    walk,
)
from tilewright.passes.context import Context, Tactic
from tilewright.passes.normalize.fills import Fill, fills_of, joined
from tilewright.passes.rewriting import rewrite_blocks

Staged = dict[Buffer, Fill]


def normalize_loads(kernel: Kernel, context: Context) -> Kernel:
    if not context.options.implicit_barriers:  # the program may rely on which thread loads what
        return kernel
    normalizer = _Normalizer(kernel, context)
    body = normalizer.block(kernel.body, {})
    while idle := normalizer.idle_stagings(effects(*body).reads):
        body = transform(body, lambda stmt: () if stmt in idle else None)
        normalizer.stagings = {stmt: tile for stmt, tile in normalizer.stagings.items() if stmt not in idle}
    return replace(kernel, body=rewrite_blocks(body, _without_replaced_loads))


def _without_replaced_loads(block: Block) -> Iterator[Stmt]:
    """A tile that is loaded again before anything has looked at it."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Copy) and stmt.mode == "sync" and is_tile_load(stmt):
            tile = stmt.target.buffer.root
            later = (s for s in block[position + 1 :] if tile in effects(s).buffers or anchor_in((s,)))
            if (user := next(later, None)) and overwrites(user, tile):
                continue
        yield stmt


@dataclass
class _Part:
    """Statements of a block, and the fill of a shared tile that they amount to."""

    statements: Block
    staged: Staged
    """What has been staged by the time that they run."""
    fill: Fill | None = None


class _Normalizer:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self._context, self._uniformity, self._written = context, Uniformity(kernel), effects(kernel).writes
        own = [own_effects(stmt) for stmt in walk(kernel.body)]
        self._writers = Counter(buffer for touched in own for buffer in touched.writes)
        self._readers = Counter(buffer for touched in own for buffer in touched.reads)
        self._viewed = {buffer.base for buffer in buffers_in(kernel.body)}
        streams = any(isinstance(s, Gemm) or (isinstance(s, For) and s.stages) for s in walk(kernel.body))
        self._finds_loads = streams and context.allows(Tactic.FOUND_LOADS)
        # Where a producer can convert a tile on its way in, it needs no shared memory to be fetched ahead.
        may_convert = context.has("wgmma") and context.has("tma") and context.options.warp_specialization
        may_convert = may_convert and context.allows(Tactic.COPYING_PRODUCER) and not has_opaque(kernel.body)
        self._operands = {gemm.b.buffer for gemm in find(kernel.body, Gemm) if may_convert}
        self.stagings: dict[Stmt, Buffer] = {}

    def block(self, block: Block, staged: Staged) -> Block:
        parts: list[_Part] = []
        for stmt in (part for whole in block for part in self._apart(whole)):
            fills = self._fills(stmt)
            staged = {tile: fill for tile, fill in staged.items() if tile not in effects(stmt).writes}
            if not stmt.collective or isinstance(stmt, Copy):
                stmt = self._reading_through(stmt, staged)
            if fills and len(fills) == 1 and (source := self._staging(fills[0], staged)):
                staged = staged | {source.buffer: source}
                self.stagings[stmt] = source.buffer
            if not (fills and self._finds_loads and all(map(self._may_run_ahead, fills))):
                parts.append(_Part((stmt,), staged))
            elif len(fills) > 1 and any(self._load(fill, staged) for fill in fills):
                for fill in fills:
                    _append(parts, _Part((fill.loop(stmt.at),), staged, fill))
            else:
                _append(parts, _Part((stmt,), staged, fills[0] if len(fills) == 1 else None))
        return tuple(stmt for part in parts for stmt in self._finished(part))

    def idle_stagings(self, read: frozenset[Buffer]) -> set[Stmt]:
        return {stmt for stmt, tile in self.stagings.items() if tile not in read}

    def _fills(self, stmt: Stmt) -> list[Fill] | None:
        """None if it matters which thread stores what."""
        fills = fills_of(stmt)
        varies = any(self._uniformity.varies(fill.target, fill.value, fill.guard) for fill in fills or ())
        return None if varies else fills

    def _may_run_ahead(self, fill: Fill) -> bool:
        """One formula for a load that cannot would only be slower than the program's own branches."""
        tensors = (buffer for buffer in fill.value.roots if buffer.scope is Scope.GLOBAL)
        return fill.buffer.scope is Scope.SHARED and self._written.isdisjoint(tensors)

    def _finished(self, part: _Part) -> Iterator[Stmt]:
        first, staged = part.statements[0], part.staged
        is_plain = len(part.statements) == 1 and isinstance(first, Copy) and is_tile_load(first)
        if not is_plain and part.fill and (load := self._load(part.fill, staged)):
            self._context.used.add(Tactic.FOUND_LOADS)
            loop = load.loop(first.at)
            yield (new := as_copy(loop) or loop)
            if first in self.stagings:
                self.stagings[new] = self.stagings[first]
            return
        for stmt in part.statements:
            yield stmt if stmt.collective else map_blocks(stmt, lambda inner: self.block(inner, staged))

    def _apart(self, loop: Stmt) -> Block:
        """A loop's loads of shared tiles leave it, if the rest of it at most reads back what its iteration loaded."""
        if not (self._finds_loads and isinstance(loop, Parallel)) or loop.layout is not None:
            return (loop,)
        leaves = [stmt for stmt in walk(loop.body) if not stmt.blocks and not isinstance(stmt, Let)]
        loads = [s for s in leaves if isinstance(s, Store) and s.target.buffer.scope is Scope.SHARED]
        if not loads or len(loads) == len(leaves) or not all(isinstance(stmt, Store) for stmt in leaves):
            return (loop,)
        roots = loads, [stmt for stmt in leaves if stmt not in loads]
        first, rest = (renew((replace(loop, body=project(loop.body, own)),))[0] for own in roots)
        is_apart = effects(first).buffers.isdisjoint(effects(rest).writes) and _only_reads_back(loop, loads)
        return (first, rest) if is_apart and any(map(_streams, fills_of(first) or ())) else (loop,)

    def _staging(self, fill: Fill, staged: Staged) -> Fill | None:
        """What the tile holds from now on, in terms of tensors that do not change."""
        tile = fill.buffer
        may_change = self._writers[tile] > 1 and tile.scope is not Scope.FRAGMENT  # by another role, at any time
        if fill.guard is not TRUE or fill.region != tile.whole or may_change or tile in self._viewed:
            return None
        value = self._through_passing(fill, staged)
        is_fixed = all(buffer.scope is Scope.GLOBAL and buffer not in self._written for buffer in value.roots)
        return replace(fill, value=value) if is_fixed and value.buffers else None

    def _through_passing(self, fill: Fill, staged: Staged) -> Expr:
        passing = (tile for tile in fill.value.buffers if tile in staged and self._is_passing(tile, fill))
        return _resolved(fill.value, {tile: staged[tile] for tile in passing})

    def _is_passing(self, tile: Buffer, reader: Fill) -> bool:
        """Whether the tile only carries each element to its place in the other."""
        reads = [node for node in nodes(reader.value) if isinstance(node, Load) and node.buffer is tile]
        in_place = all([index for index in read.args if index.variables] == list(reader.vars) for read in reads)
        is_free = tile.scope is Scope.FRAGMENT or reader.buffer in self._operands
        return is_free and self._readers[tile] == 1 and in_place

    def _load(self, fill: Fill, staged: Staged) -> Fill | None:
        """The fill in its normal form, if it loads a tile from a tensor."""
        fill = replace(fill, value=self._through_passing(fill, staged))
        if fill.guard is not TRUE or not _streams(fill):
            return None
        sources = (staged[tile] for tile in fill.value.buffers if tile in staged)
        direct = _resolved(fill.value, {s.buffer: s for s in sources if len(s.vars) < len(fill.vars)})
        is_direct = all(buffer.scope in (Scope.GLOBAL, Scope.LOCAL) for buffer in direct.buffers)
        condition, value = masked(direct if is_direct else fill.value)
        return replace(fill, value=select(condition, value, Const(0, value.dtype)))

    def _reading_through(self, stmt: Stmt, staged: Staged) -> Stmt:
        """Flags and indices come straight from their tensor, where a producer can read them too."""
        tables = {tile: staged[tile] for tile in own_effects(stmt).reads if tile in staged and not tile.dtype.is_float}
        if not isinstance(stmt, If | Let | For | Copy) or not tables:
            return stmt
        return map_operands(stmt, lambda expr: _resolved(expr, tables))


def _only_reads_back(loop: Parallel, loads: list[Store]) -> bool:
    tiles, loaded = {load.target.buffer.root for load in loads}, set[object]()
    for stmt in walk(loop.body):
        if any(buffer_of(read).root in tiles and read not in loaded for read in read_by(stmt)):
            return False
        if isinstance(stmt, Store) and stmt in loop.body and len(tiles) == len(loads):
            loaded.add(stmt.target)
    return True


def _append(parts: list[_Part], new: _Part) -> None:
    """Joins it to an earlier fill of its tile, if that can move down to here."""
    passed: list[Stmt] = []
    for position in reversed(range(len(parts)) if new.fill else ()):
        part = parts[position]
        if new.fill and part.fill and part.fill.buffer is new.fill.buffer:
            if not effects(*part.statements).conflicts_with(effects(*passed)) and (both := joined(part.fill, new.fill)):
                new = _Part((*parts.pop(position).statements, *new.statements), new.staged, both)
            break
        if not part.fill and not isinstance(part.statements[0], Let):
            break
        passed += part.statements
    parts.append(new)


def _streams(fill: Fill) -> bool:
    """Whether each element has a source of its own in a tensor."""
    sources = (node for node in nodes(fill.value) if isinstance(node, Load) and node.buffer.scope is Scope.GLOBAL)
    return bool(fill.vars) and any(source.variables.issuperset(fill.vars) for source in sources)


def _resolved(expr: Expr, staged: Staged) -> Expr:
    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and (source := staged.get(node.buffer)):
            return source.at_offsets([node.args[axis] for axis in node.buffer.whole.axes]).value
        return node

    return rewriter(rule, lambda node: not node.buffers.isdisjoint(staged))(expr)
