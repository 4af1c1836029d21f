"""Chooses how each MMA runs, which anchors the layouts of its fragments and of its shared tiles.

Afterwards every `Gemm` names its `unit`, and its operands are in the form that the instruction takes. An operand that
is not gets a copy that is; layout inference makes most such copies free. Any shape runs on `mma.sync`, padded, and
types that no tensor core takes become plain loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import gcd, prod

from tilewright._records import Value
from tilewright.ir import dtypes
from tilewright.ir.arithmetic import ZERO, apply, cast, less, select
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Const, Expr, Load
from tilewright.ir.program import Kernel
from tilewright.ir.statements import Block, Stmt, Store
from tilewright.ir.tiles import Gemm, Reduce, assign, elementwise, entry, parallel
from tilewright.ir.traverse import branch, find
from tilewright.layout import Digit, Layout, SharedLayout
from tilewright.nvidia import sparsity
from tilewright.nvidia.base import WARP, WARPGROUP
from tilewright.nvidia.tensor_core import K_BYTES, WgmmaWait, multiplies, wgmma_feature
from tilewright.passes.context import Context, Obstacle
from tilewright.passes.place import sparse_operands
from tilewright.passes.place.shared_layouts import addressed_by_hand
from tilewright.passes.rewriting import repeat, rewrite

WIDEST_WGMMA = 256
FULL_RATE_COLUMNS = 64
"""A narrower `wgmma` with both operands in shared memory is bound by reading them."""
_SHARED_OPERAND = "pass a whole shared tile with rows of a multiple of 32 bytes, whose address no external call takes"


class Tiling(Value):
    """How a group's warps share an `m` x `n` result. Along m they take turns of 16 rows; along n, each has one span."""

    m: int
    n: int
    warps_m: int
    warps_n: int
    group: range

    @staticmethod
    def of(layout: Layout) -> Tiling | None:
        """The inverse of `accumulator`."""
        warps, warps_m = (
            layout.thread_count // WARP,
            prod(d.extent for d in layout.threads if d.stride and not d.axis) // 8,
        )
        if len(layout.shape) != 2 or not warps_m or warps % warps_m or warps < warps_m:
            return None
        tiling = Tiling(layout.shape[0], layout.shape[1], warps_m, warps // warps_m, layout.group)
        return tiling if tiling.accumulator() == layout else None

    @staticmethod
    def known(layout: Layout | SharedLayout | None) -> Tiling:
        """Of a layout that is an accumulator's."""
        tiling = Tiling.of(layout) if isinstance(layout, Layout) else None
        assert tiling is not None, layout
        return tiling

    @property
    def slabs(self) -> int:
        """A warp's blocks of 16 rows."""
        return -(-self.m // (16 * self.warps_m))

    @property
    def span(self) -> int:
        """A warp's columns."""
        return -(-self.n // (8 * self.warps_n)) * 8

    @property
    def wgmma_n(self) -> int:
        return max(n for n in range(8, WIDEST_WGMMA + 1, 8) if self.span % n == 0)

    def _rows(self, columns: int, unit: int, across_warps: Digit, span: int) -> Layout:
        threads = (Digit(4, 1, unit), Digit(8, 0, 1), Digit(self.warps_m, 0, 16), across_warps)
        blocks = Digit(span // (4 * unit), 1, 4 * unit), Digit(self.slabs, 0, 16 * self.warps_m)
        return Layout((self.m, columns), threads, (Digit(unit, 1, 1), Digit(2, 0, 8), *blocks), self.group.start)

    def accumulator(self) -> Layout:
        return self._rows(self.n, 2, Digit(self.warps_n, 1, self.span), self.span)

    def left(self, k: int, dtype: DType) -> Layout:
        return self._rows(k, 4 // dtype.bytes, Digit(self.warps_n), k)

    def metadata(self, steps: int, dtype: DType) -> Layout:
        """Of a sparse left operand's codes, in pieces of 16 bits. `nvidia.sparsity` says which lane has which."""
        if dtype.bits == 8:
            quad, pair = (Digit(2, 0, 8), Digit(2, 1, 2)), Digit(2, 1, 1)
        else:
            quad, pair = (Digit(2, 1, 1), Digit(2)), Digit(2, 0, 8)
        pieces = sparsity.pieces_per_step(dtype)
        threads = (*quad, Digit(8, 0, 1), Digit(self.warps_m, 0, 16), Digit(self.warps_n))
        registers = (pair, Digit(steps, 1, pieces), Digit(self.slabs, 0, 16 * self.warps_m))
        return Layout((self.m, steps * pieces), threads, registers, self.group.start)

    def right(self, k: int, dtype: DType) -> Layout:
        """Of an `n` x `k` fragment."""
        unit = 4 // dtype.bytes
        threads = (Digit(4, 1, unit), Digit(8, 0, 1), Digit(self.warps_m), Digit(self.warps_n, 0, self.span))
        registers = (Digit(unit, 1, 1), Digit(k // (4 * unit), 1, 4 * unit), Digit(self.span // 8, 0, 8))
        return Layout((self.n, k), threads, registers, self.group.start)


def choose_mmas(kernel: Kernel, context: Context) -> Kernel:
    chooser = _Chooser(kernel, context)

    def rule(gemm: Stmt, group: range) -> Block | None:
        if not isinstance(gemm, Gemm):
            return None
        steps = tuple(chooser.lower(gemm, group))
        flies = any(step.asynchronous and step.unit == "wgmma" for step in find(steps, Gemm))
        if gemm.asynchronous and not flies and context.has("wgmma") and not (group.start | group.stop) % WARPGROUP:
            return WgmmaWait(0, at=gemm.at), *steps  # the program's waits count it, and so leave an older one running
        return steps

    kernel = rewrite(kernel, rule)
    return replace(kernel, layouts=chooser.layouts)


class _Chooser:
    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context, self.layouts = context, dict(kernel.layouts)
        self._tilings: dict[Buffer, Tiling] = {}
        self._narrowed: dict[Buffer, range] = {}
        """The results that only a part of a thread group holds, each with that group."""
        self._reduced = {stmt.source.buffer for stmt in find(kernel.body, Reduce) if stmt.axis == 1}
        self._fixed = addressed_by_hand(kernel)
        # Where a result may become a left operand, warps should keep whole rows.
        self._chains = any(gemm.a.buffer.scope is Scope.FRAGMENT for gemm in find(kernel.body, Gemm))

    def lower(self, gemm: Gemm, group: range) -> Block:
        inputs = self._input_type(gemm)
        if gemm.metadata and (obstacle := self._sparse_obstacle(gemm, group)):
            self.context.missed("tensor_cores", "multiplies the zeros of its sparse operand too", obstacle, gemm.at)
            filling, dense = sparse_operands.made_dense(gemm)
            return (*filling, *self.lower(replace(dense, asynchronous=False), group))
        if inputs is None or len(group) < WARP or group.start % WARP:
            self.context.missed("tensor_cores", "runs without tensor cores", self._core_obstacle(gemm), gemm.at)
            return _by_loops(gemm)
        group = group[: len(group) // WARP * WARP]
        m, n, _ = gemm.mnk
        earlier = self._tilings.get(gemm.c.buffer) if gemm.c.is_whole else None
        earlier = earlier if earlier and group in (earlier.group, self._narrowed.get(gemm.c.buffer)) else None
        tiling = earlier or _wgmma_tiling(m, n, group)
        obstacle = self._wgmma_obstacle(gemm, tiling)
        if tiling is None or (obstacle and not earlier):
            tiling = _mma_tiling(m, n, group, "rows" if self._chains else gemm.policy)
        elif not earlier and self._wants_whole_rows(gemm, tiling):
            self._narrowed[gemm.c.buffer] = group
            tiling = replace(tiling, warps_n=1, group=group[: tiling.warps_m * WARP])
        if obstacle is None:
            threads = "" if tiling.group == group else f", in {len(tiling.group)} threads that keep its rows whole"
            self.context.remark("wgmma", f"runs on wgmma{threads}", gemm.at)
        elif "wgmma" in self.context.arch.features:
            self.context.missed("wgmma", "runs on mma.sync, not wgmma", obstacle, gemm.at)
        else:
            self.context.remark("tensor_cores", "runs on mma.sync", gemm.at)

        before: list[Stmt] = []
        after: list[Stmt] = []
        sums = gemm.c.buffer.dtype if multiplies(*inputs, gemm.c.buffer.dtype) else _natural_sum(inputs[0])
        if sums is not gemm.c.buffer.dtype or not self._anchor(gemm.c, tiling.accumulator()):
            fix = f"accumulate into the whole of a {sums} fragment, whose layout is left to the compiler"
            self._remark_on_copy(gemm, gemm.c, fix)
            held = self._fragment(f"{gemm.c.buffer.name}_sum", tiling.accumulator(), sums, gemm).whole
            before += branch(apply("not", gemm.clear), (elementwise(gemm.c, held, gemm.at),))
            after.append(elementwise(held, gemm.c, gemm.at))
            gemm = replace(gemm, c=held, asynchronous=False)
        self._tilings[gemm.c.buffer] = tiling
        middle = self._on_mma(gemm, tiling, inputs) if obstacle else self._on_wgmma(gemm, tiling)
        return (*before, *middle, *after)

    def _wants_whole_rows(self, gemm: Gemm, tiling: Tiling) -> bool:
        """Narrow parts each read all of the left operand, and their warpgroups would have to meet to reduce a row."""
        is_narrow = tiling.warps_n > 1 and tiling.slabs * tiling.n <= FULL_RATE_COLUMNS
        is_free = gemm.c.is_whole and gemm.c.buffer not in self.layouts and not gemm.asynchronous
        return is_narrow and is_free and gemm.a.buffer.scope is Scope.SHARED and gemm.c.buffer in self._reduced

    def _core_obstacle(self, gemm: Gemm) -> Obstacle:
        if self._input_type(gemm):
            return Obstacle("its threads are not whole warps", "run it on a multiple of 32 threads")
        reason = f"those of {self.context.arch} do not multiply {gemm.a.buffer.dtype} by {gemm.b.buffer.dtype}"
        if self.context.has("mma") or self.context.has("mma_f16_k8"):
            return Obstacle(reason, "use float16 operands")
        return Obstacle(reason, "none: mma.sync needs sm_75 or later")

    def _sparse_obstacle(self, gemm: Gemm, group: range) -> Obstacle | None:
        dtype = gemm.a.buffer.dtype
        if not self.context.has("mma") or self._input_type(gemm) != (dtype, gemm.b.buffer.dtype):
            return Obstacle(f"{self.context.arch} has no sparse MMA for {dtype}", "none: it needs a newer GPU")
        if len(group) < WARP or group.start % WARP:
            return self._core_obstacle(gemm)
        if gemm.mnk[2] * dtype.bytes % K_BYTES:
            return Obstacle(f"K is not a multiple of {2 * K_BYTES // dtype.bytes}", "round the tile's K up to that")
        return None

    def _metadata_in_registers(self, gemm: Gemm, tiling: Tiling) -> tuple[Block, Region | None]:
        if gemm.metadata is None:
            return (), None
        dtype, steps = gemm.a.buffer.dtype, gemm.mnk[2] * gemm.a.buffer.dtype.bytes // K_BYTES
        layout = tiling.metadata(steps, dtype)
        held = self._fragment(f"{gemm.metadata.buffer.name}_held", layout, dtypes.UINT16, gemm)

        def load(row: Expr, number: Expr) -> Block:
            assert gemm.metadata is not None
            value = sparsity.piece(gemm.metadata, gemm.transpose_metadata, row, number)
            return (Store(held.load(row, number), value, at=gemm.at),)

        return (replace(parallel(layout.shape, load, gemm.at), layout=layout),), held.whole

    def _remark_on_copy(self, gemm: Gemm, operand: Region, fix: str) -> None:
        message = f"works on a copy of {operand.buffer.name}, which is not held as the tensor cores need it"
        self.context.remark("operand_in_place", message, gemm.at, fix=fix)

    def _input_type(self, gemm: Gemm) -> tuple[DType, DType] | None:
        """The types in which the operands reach a tensor core: their own, or float16 where that holds them exactly."""
        a, b, has = gemm.a.buffer.dtype, gemm.b.buffer.dtype, self.context.has
        if a.is_float and a.bits <= 8 and not (has("mma_fp8") and a.bits == 8):
            a = b = dtypes.FLOAT16
        if a in (dtypes.INT4, dtypes.UINT4) and b.bits == 4:
            a = b = dtypes.INT8
        usable = has("mma") or (has("mma_f16_k8") and a is dtypes.FLOAT16)
        return (a, b) if usable and multiplies(a, b, _natural_sum(a)) else None

    def _anchor(self, region: Region, layout: Layout) -> bool:
        buffer = region.buffer
        plain = region.is_whole and buffer.scope is Scope.FRAGMENT and buffer.base is None and not buffer.reduction
        return plain and buffer.static_shape == layout.shape and self.layouts.setdefault(buffer, layout) == layout

    def _fragment(self, name: str, layout: Layout, dtype: DType, gemm: Gemm) -> Buffer:
        buffer = Buffer.of(name, layout.shape, dtype, Scope.FRAGMENT, gemm.at)
        self.layouts[buffer] = layout
        return buffer

    def _load(self, gemm: Gemm, side: str, layout: Layout, dtype: DType, start: Expr = ZERO) -> tuple[Stmt, Region]:
        """A new fragment with K as its columns, filled from `start` on, and with zeros past the operand's end."""
        region, transposed = (gemm.a, gemm.transpose_a) if side == "a" else (gemm.b, not gemm.transpose_b)
        held = self._fragment(f"{region.buffer.name}_{side}", layout, dtype, gemm)
        depth = gemm.mnk[2] * (1 if side == "a" else gemm.spread)

        def load(row: Expr, k: Expr) -> Block:
            value = cast(entry(region, row, start + k, transposed), dtype)
            return (Store(held.load(row, k), select(less(start + k, depth), value, Const(0, dtype)), at=gemm.at),)

        return replace(parallel(layout.shape, load, gemm.at), layout=layout), held.whole

    def _left_in_registers(self, gemm: Gemm, tiling: Tiling, dtype: DType, step: int) -> tuple[Block, Region]:
        layout = tiling.left(-(-gemm.mnk[2] // step) * step, dtype)
        as_it_is = not gemm.transpose_a and gemm.a.buffer.dtype is dtype and gemm.a.buffer.root is not gemm.c.buffer
        if as_it_is and self._anchor(gemm.a, layout):
            return (), gemm.a
        load, held = self._load(gemm, "a", layout, dtype)
        return (load,), held

    def _on_mma(self, gemm: Gemm, tiling: Tiling, inputs: tuple[DType, DType]) -> Iterable[Stmt]:
        step = (K_BYTES if self.context.has("mma") else K_BYTES // 2) // inputs[0].bytes
        if gemm.b.buffer.scope is Scope.FRAGMENT:
            self._remark_on_copy(gemm, gemm.b, _SHARED_OPERAND)
            staging, held = _in_shared(gemm.b, gemm)
            yield from staging
            gemm = replace(gemm, b=held)
        left = None
        if gemm.a.buffer.scope is Scope.FRAGMENT:
            staging, left = self._left_in_registers(gemm, tiling, inputs[0], step)
            yield from staging
        staging, metadata = self._metadata_in_registers(gemm, tiling)
        yield from staging
        pieces, depth = sparsity.pieces_per_step(inputs[0]), step * gemm.spread
        yield from branch(gemm.clear, (assign(gemm.c, lambda *_: Const(0, gemm.c.buffer.dtype), gemm.at),))

        def one_step(k: Expr) -> Iterable[Stmt]:
            if left is None:
                load, a = self._load(gemm, "a", tiling.left(step, inputs[0]), inputs[0], k * step)
                yield load
            else:
                a = Region(left.buffer, (ZERO, k * step), (left.extents[0], Const(step)))
            load, b = self._load(gemm, "b", tiling.right(depth, inputs[1]), inputs[1], k * depth)
            yield load
            codes = metadata and Region(metadata.buffer, (ZERO, k * pieces), (metadata.extents[0], Const(pieces)))
            yield Gemm(a, b, gemm.c, transpose_b=True, unit="mma", metadata=codes, at=gemm.at)

        yield from repeat("k_step", -(-gemm.mnk[2] // step), one_step)

    def _wgmma_obstacle(self, gemm: Gemm, tiling: Tiling | None) -> Obstacle | None:
        (m, n, k), dtype = gemm.mnk, gemm.b.buffer.dtype
        if not self.context.has("wgmma"):
            return Obstacle("it is turned off", "remove TL_DISABLE_WGMMA from the pass configs")
        if dtype.bits < 8:
            return Obstacle(f"it has no form for {dtype}", "widen the operands to 8 bits as they are loaded")
        if not self.context.has(wgmma_feature(gemm.a.buffer.dtype, dtype)):
            reason = f"this CUDA compiler has no form of it for {gemm.a.buffer.dtype} with {dtype}"
            return Obstacle(reason, "give both operands one dtype, or install a newer compiler")
        if tiling is None or tiling != _wgmma_tiling(m, n, tiling.group):
            reason = f"whole warpgroups cannot share a {m}x{n} result in parts of 64 rows by a multiple of 8 columns"
            return Obstacle(reason, "use a multiple of 128 threads, and give each 128 such a part")
        if k * dtype.bytes % K_BYTES:
            fix = "round the tile's K up to that multiple; past the tensor's edge it is filled with zeros"
            return Obstacle(f"K is {k}, not a multiple of {K_BYTES // dtype.bytes}", fix)
        if not gemm.transpose_b and dtype.bits != 16:
            fix = "store the right operand as N x K, and pass transpose_B=True"
            return Obstacle(f"a {dtype} right operand must be stored with K last", fix)
        if (not gemm.transpose_b or dtype.is_integer) and tiling.wgmma_n % 16:
            return Obstacle(
                f"each warpgroup's {tiling.span} columns are not a multiple of 16", "widen the tile to that"
            )
        return None

    def _on_wgmma(self, gemm: Gemm, tiling: Tiling) -> Iterable[Stmt]:
        dtype = gemm.a.buffer.dtype
        b_run = 0 if gemm.transpose_b else tiling.wgmma_n
        b_step = K_BYTES * (gemm.spread if gemm.transpose_b else 1)
        if not self._swizzle(gemm.b, b_run, b_step):
            self._remark_on_copy(gemm, gemm.b, _SHARED_OPERAND)
            staging, held = _in_shared(gemm.b, gemm)
            self._swizzle(held, b_run, b_step)
            yield from staging
            gemm = replace(gemm, b=held)
        if (gemm.transpose_a and dtype.bits != 16) or not self._swizzle(gemm.a, 64 * gemm.transpose_a):
            staging, held = self._left_in_registers(gemm, tiling, dtype, K_BYTES // dtype.bytes)
            yield from staging
            gemm = replace(gemm, a=held, transpose_a=False)
        staging, metadata = self._metadata_in_registers(gemm, tiling)
        # The program's own waits know nothing of those registers, which an earlier iteration may still be reading.
        yield from (WgmmaWait(0, at=gemm.at), *staging) if staging and gemm.asynchronous else staging
        yield replace(gemm, unit="wgmma", metadata=metadata, transpose_metadata=False)

    def _swizzle(self, region: Region, run: int, step_bytes: int = K_BYTES) -> bool:
        """Lays a shared operand out for descriptors, if it can. If K is the rows, `run` columns make whole panels.

        One instruction reads `step_bytes` of a row, which must lie within a panel.
        """
        buffer, root = region.buffer, region.buffer.root
        if (
            buffer.scope is not Scope.SHARED
            or (root in self._fixed and root not in self.layouts)
            or buffer.offset_bytes
        ):
            return False
        (rows, columns), size = buffer.static_shape[-2:], buffer.dtype.bytes
        start_bytes = self.context.informed(region.origin[-1]).divisor * size
        widest = SharedLayout.widest(rows, gcd(columns * size, run * size, start_bytes if run else 0))
        if widest is None or start_bytes % step_bytes or not self.context.divides(8, region.origin[-2]):
            return False
        layout = replace(widest, row_bytes=columns * size)
        earlier = self.layouts.get(root, layout)
        assert isinstance(earlier, SharedLayout)
        if (earlier.rows, earlier.row_bytes) != (rows, layout.row_bytes) or root.size_bytes % (rows * layout.row_bytes):
            return False
        if min(earlier.swizzle_bytes, layout.swizzle_bytes) < step_bytes:
            return False
        if root in self._fixed:
            return earlier.swizzle_bytes <= layout.swizzle_bytes
        if step_bytes > K_BYTES:  # no later MMA may narrow it
            self._fixed.add(root)
        self.layouts[root] = min(earlier, layout, key=lambda choice: choice.swizzle_bytes)
        return True


def _natural_sum(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype.is_float else dtypes.INT32


def _wgmma_tiling(m: int, n: int, group: range) -> Tiling | None:
    """Warpgroups split the rows as far as they can: each then reads its own part of the left operand only."""
    groups = len(group) // WARPGROUP
    if len(group) % WARPGROUP or group.start % WARPGROUP or m % 64:
        return None
    along_m = gcd(groups, m // 64)
    return None if n % (8 * groups // along_m) else Tiling(m, n, 4 * along_m, groups // along_m, group)


def _mma_tiling(m: int, n: int, group: range, policy: str) -> Tiling:
    warps = len(group) // WARP

    def cost(tiling: Tiling) -> tuple[int, int]:
        preference = {"rows": tiling.warps_n, "columns": tiling.warps_m}.get(policy, 16 * tiling.slabs + tiling.span)
        return tiling.slabs * tiling.span, preference

    return min((Tiling(m, n, w, warps // w, group) for w in range(warps, 0, -1) if warps % w == 0), key=cost)


def _by_loops(gemm: Gemm) -> Block:
    """One step of K at a time, so that each operand is loaded once for all of a thread's results."""
    (m, n, depth), result, at = gemm.mnk, gemm.c.buffer.dtype, gemm.at
    dtype = result if result.bits >= 32 else _natural_sum(result)
    total = Buffer.of(f"{gemm.c.buffer.name}_sum", (m, n), dtype, Scope.FRAGMENT, at)
    staged = {side: _in_shared(side, gemm) for side in (gemm.a, gemm.b) if side.buffer.scope is Scope.FRAGMENT}
    a, b = (staged[side][1] if side in staged else side for side in (gemm.a, gemm.b))

    def each(target: Callable[[Expr, Expr], Load], value: Callable[[Expr, Expr], Expr]) -> Stmt:
        return parallel((m, n), lambda i, j: (Store(target(i, j), value(i, j), at=at),), at)

    def step(k: Expr) -> Block:
        def add(i: Expr, j: Expr) -> Expr:
            left, right = entry(a, i, k, gemm.transpose_a), entry(b, k, j, gemm.transpose_b)
            return total.load(i, j) + cast(left, dtype) * cast(right, dtype)

        return (each(total.load, add),)

    return (
        *(stmt for staging, _ in staged.values() for stmt in staging),
        each(total.load, lambda i, j: select(gemm.clear, Const(0, dtype), cast(entry(gemm.c, i, j), dtype))),
        *repeat("k", depth, step, "rolled"),
        each(partial(entry, gemm.c), lambda i, j: cast(total.load(i, j), result)),
    )


def _in_shared(region: Region, gemm: Gemm) -> tuple[Block, Region]:
    held = Buffer(f"{region.buffer.name}_tile", region.extents[-2:], region.buffer.dtype, Scope.SHARED, at=gemm.at)
    return (elementwise(region, held.whole, gemm.at),), held.whole
