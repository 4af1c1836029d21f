"""Writes the loads, products and stores by which each warp of a block works on its own part of a result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.ir.arithmetic import ZERO, index
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Address, Expr, Load
from tilewright.ir.statements import Store
from tilewright.ir.tiles import entry
from tilewright.language.buffers.layouts import Fragment
from tilewright.language.buffers.tensors import Array, Tile, describe, region_of
from tilewright.language.builder import Builder, error
from tilewright.language.control.launches import get_thread_binding
from tilewright.language.control.loops import Kind, counted
from tilewright.language.hardware.lane_maps import mma_store_index_map
from tilewright.language.hardware.mma import abbreviated, by_warps, emit_mma, operand_types, registers_at, store_sums
from tilewright.language.keywords import to_flag
from tilewright.language.values.scalars import Integer, to_index
from tilewright.layout.shared import CHUNK_BYTES
from tilewright.nvidia.base import WARP
from tilewright.nvidia.moves import LoadMatrix, VectorMove
from tilewright.nvidia.tensor_core import K_BYTES

Place = Callable[[Any, Any], tuple[Any, Any]]
"""Gives the row and the column of a lane's element with some number."""
Locate = Callable[[Expr, Expr, Expr], Load]
"""Gives the element of a warp's block that lies at a row and a depth."""


class TensorCoreIntrinEmitter:
    """`block_row_warps` x `block_col_warps` warps each work on `warp_row_tiles` x `warp_col_tiles` of a result.

    A step along K is `micro_size_k` deep. For each, a thread holds `warp_rows * local_size_a` elements of A and
    `warp_cols * local_size_b` of B. Of the result it holds `warp_rows * warp_cols * local_size_out`.
    """

    WARP_SIZE, M_DIM = WARP, 16
    _spread = 1
    """How many elements of B along K go with one of A."""
    _warps_together = 1
    """So many warps take turns of 16 rows."""

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Integer | None = None,
    ) -> None:
        self._types = operand_types(a_dtype, b_dtype, accum_dtype)
        if warp_row_tiles <= 0 or warp_col_tiles <= 0 or warp_row_tiles % 16 or warp_col_tiles % 8:
            raise error(f"a warp's part must be a multiple of 16 x 8, not {warp_row_tiles} x {warp_col_tiles}")
        if block_row_warps % self._warps_together:
            raise error(f"wgmma takes four warps along M, so block_row_warps cannot be {block_row_warps}")
        if num_elems_per_byte != 1:
            raise error("the emitter does not load packed elements", "unpack them into a shared tile first")
        self.a_dtype, self.b_dtype, self.accum_dtype = a_dtype, b_dtype, accum_dtype
        self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv = map(abbreviated, self._types)
        self.a_transposed, self.b_transposed = (to_flag(x, "a transposition") for x in (a_transposed, b_transposed))
        self.block_row_warps, self.block_col_warps = block_row_warps, block_col_warps
        self.warp_row_tiles, self.warp_col_tiles = warp_row_tiles, warp_col_tiles
        self.chunk, self.reduce_k, self.num_elems_per_byte = chunk, reduce_k, num_elems_per_byte
        self.is_m_first, self.thread_var = bool(is_m_first) and self._warps_together == 1, thread_var
        self.threads = WARP * block_row_warps * block_col_warps * reduce_k
        self.micro_size_x = self.M_DIM
        self.micro_size_y = self.n_dim = 8 if warp_col_tiles % 16 else 16
        self._a_depth = K_BYTES // self._types[0].bytes
        self.micro_size_k = self.k_dim = self._a_depth * self._spread
        self.warp_rows = self.mma_num_inst_m = warp_row_tiles // self.M_DIM
        self.warp_cols = self.mma_num_inst_n = warp_col_tiles // self.n_dim
        self.local_size_a, self.local_size_b = self.M_DIM * self._a_depth // WARP, self.n_dim * self.k_dim // WARP
        self.local_size_out = self.M_DIM * self.n_dim // WARP
        self.mma_prefix = f"m16n8k{self.k_dim}"

    def get_thread_binding(self) -> Integer:
        """The index by which a thread finds its lane and its warp."""
        return get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's column and row."""
        lane, warp, rows, columns = thread_id % WARP, thread_id // WARP, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return lane, warp % columns, warp // columns % rows
        return lane, warp // rows % columns, warp % rows

    def _own(self) -> tuple[Expr, Expr, Expr]:
        return self.extract_thread_binding(to_index(self.get_thread_binding()))

    def _place_in_a(self, lane: Any, i: Any) -> tuple[Any, Any]:
        unit = 4 // self._types[0].bytes
        return lane // 4 + i // unit % 2 * 8, i // (2 * unit) * 4 * unit + lane % 4 * unit + i % unit

    def _place_in_b(self, lane: Any, i: Any) -> tuple[Any, Any]:
        """With K as the columns."""
        unit, registers = 4 // self._types[1].bytes, 2 * self._spread
        return lane // 4 + i // (registers * unit) * 8, i // unit % registers * 4 * unit + lane % 4 * unit + i % unit

    def _row_block(self, warp_m: Any, i: Any) -> Any:
        """Which 16 rows of the result are the warp's block `i`."""
        together = self._warps_together
        return (warp_m // together * self.warp_rows + i) * together + warp_m % together

    def _row_holder(self, row: Any) -> tuple[Any, Any]:
        """The inverse of `_row_block`, for a row in the block."""
        block, together = row // self.M_DIM, self._warps_together
        return block // (together * self.warp_rows) * together + block % together, block // together % self.warp_rows

    def _depth(self, ki: Integer, rk: Integer) -> Expr:
        return to_index(rk) * self.chunk + to_index(ki) * self.k_dim

    def ldmatrix_a(self, A_local_buf: Array, A_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Loads the warp's rows of A for step `ki` of chunk `rk`."""
        source, warp_m, start = matrix(A_shared_buf), self._own()[2], self._depth(ki, rk) // self._spread

        def element(block: Expr, row: Expr, k: Expr) -> Load:
            return entry(source, self._row_block(warp_m, block) * self.M_DIM + row, start + k, self.a_transposed)

        self._load(A_local_buf, source, self.warp_rows, self.local_size_a, self._place_in_a, element, self.a_transposed)

    def ldmatrix_b(self, B_local_buf: Array, B_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Loads the warp's columns of B for step `ki` of chunk `rk`."""
        source, first, start = matrix(B_shared_buf), self._own()[1] * self.warp_col_tiles, self._depth(ki, rk)
        side, flip = min(self.n_dim, 16 // self._spread), not self.b_transposed

        def element(block: Expr, column: Expr, k: Expr) -> Load:
            return entry(source, first + block * side + column, start + k, flip)

        count, size = self.warp_col_tiles // side, side * self.k_dim // WARP
        self._load(B_local_buf, source, count, size, self._place_in_b, element, flip)

    def _load(
        self, held: Array, source: Region, count: int, size: int, place: Place, element: Locate, flip: bool = False
    ) -> None:
        """Loads `count` blocks, of which each lane takes `size` elements."""
        builder, lane, dtype = by_warps("an emitter's load"), self._own()[0], source.buffer.dtype
        if dtype.bits != self._types[0].bits or source.buffer.scope is Scope.FRAGMENT:
            raise error(f"the emitter loads {self._types[0]} from memory, and cannot load {describe(source)}")
        unit = 4 // dtype.bytes
        in_chunks = source.buffer.scope is Scope.SHARED and all(
            offset.divisor * dtype.bytes % CHUNK_BYTES == 0 for offset in (source.origin[-1], source.buffer.shape[-1])
        )
        with counted(builder, "block", index(count), "unrolled") as block:
            target = registers_at(held, block * size, size * dtype.bytes, dtype)
            if in_chunks and (dtype.bits == 16 or not flip):
                row, k = place(ZERO, lane // 8 % (size // unit) * unit)
                start = element(block, row, k + lane % 8) if flip else element(block, row + lane % 8, k)
                builder.emit(LoadMatrix(target, Address(start.buffer, start.args), size // unit, flip, at=builder.at))
            else:
                gather(builder, target, size, lambda i: element(block, *place(lane, i)))

    @contextmanager
    def _each_block(self, builder: Builder) -> Iterator[tuple[Expr, Expr]]:
        with (
            counted(builder, "m", index(self.warp_rows), "unrolled") as i,
            counted(builder, "n", index(self.warp_cols), "unrolled") as j,
        ):
            yield i, j

    def mma(self, A_local_buf: Array, B_local_buf: Array, C_local_buf: Array, k_inner: Integer = 0) -> None:
        """Adds one step's product to the warp's result. `k_inner` picks the step in an operand that is a fragment."""
        with self._each_block(by_warps("an emitter's product")) as (i, j):
            self._multiply(A_local_buf, B_local_buf, C_local_buf, i, j, to_index(k_inner))

    def mma_atom(
        self,
        A_local_buf: Array,
        B_local_buf: Array,
        C_local_buf: Array,
        inst_m_idx: Integer,
        inst_n_idx: Integer,
        k_inner: Integer = 0,
    ) -> None:
        """`mma` for one of the warp's `mma_num_inst_m` x `mma_num_inst_n` blocks."""
        i, j, step = map(to_index, (inst_m_idx, inst_n_idx, k_inner))
        self._multiply(A_local_buf, B_local_buf, C_local_buf, i, j, step)

    def _multiply(
        self, a: Array, b: Array, c: Array, i: Expr, j: Expr, step: Expr, metadata: Address | None = None
    ) -> None:
        builder = by_warps("an emitter's product")
        a_step, b_step = (step * (region_of(x, "an operand").buffer.scope is Scope.FRAGMENT) for x in (a, b))
        for half in range(self.n_dim // 8):
            operands = (
                (a, (a_step * self.warp_rows + i) * self.local_size_a),
                (b, (b_step * self.warp_cols + j) * self.local_size_b + half * self.local_size_b // 2),
                (c, (i * self.warp_cols + j) * self.local_size_out + half * 4),
            )
            emit_mma(builder, self._types, operands, metadata=metadata)

    def stmatrix(
        self, C_local_buf: Array, C_buf: Tile, pid_m: Integer | None = None, pid_n: Integer | None = None
    ) -> None:
        """Stores the warp's result in a matrix, or in a four-dimensional array of its blocks.

        With `pid_m` and `pid_n`, that is a whole tensor, and they say which tile of it this is.
        """
        builder, target = by_warps("an emitter's store"), region_of(C_buf, "where the result goes")
        if (pid_m is None) != (pid_n is None) or len(target.origin) < 2:
            raise error("the emitter stores into a matrix, with both of pid_m and pid_n or neither")
        lane, warp_n, warp_m = self._own()
        warp_m += to_index(0 if pid_m is None else pid_m) * self.block_row_warps
        warp_n += to_index(0 if pid_n is None else pid_n) * self.block_col_warps
        with self._each_block(builder) as (i, j):
            block_m, block_n = self._row_block(warp_m, i), warp_n * self.warp_cols + j

            def place(number: Expr) -> Load:
                row, column = mma_store_index_map(lane, number)
                if getattr(C_buf, "ndim", 2) == 4:
                    return Load(target.buffer, target.indices((block_m, block_n, row, column), C_buf._axes))
                return entry(target, block_m * self.M_DIM + row, block_n * self.n_dim + column)

            size = self.local_size_out
            store_sums(builder, C_local_buf, (i * self.warp_cols + j) * size, size, self._types[2], place)

    def _thread(self, lane: Any, warp_m: Any, warp_n: Any) -> Any:
        warp = warp_m * self.block_col_warps + warp_n if self.is_m_first else warp_n * self.block_row_warps + warp_m
        return warp * WARP + lane

    def _fragment(self, shape: Any, holder: Callable[..., tuple[Any, Any]], copies: int = 1) -> Fragment:
        """It counts the block's threads, if `thread_var` starts at a fixed one."""
        gap = ZERO if self.thread_var is None else to_index(get_thread_binding()) - to_index(self.thread_var)

        def in_block(row: Any, column: Any, copy: Any) -> tuple[Any, Any]:
            thread, register = holder(row, column, copy)
            return thread + (gap.low if gap.low == gap.high else 0), register

        return Fragment(shape, in_block, replicate=copies)

    def make_mma_store_layout(self, local_buf: Array) -> Fragment:
        """The layout with which a fragment serves as the result of `mma`."""

        def holder(row: Any, column: Any, copy: Any) -> tuple[Any, Any]:
            warp_m, i = self._row_holder(row)
            thread = self._thread(row % 8 * 4 + column % 8 // 2, warp_m, column // self.warp_col_tiles)
            block = i * (self.warp_col_tiles // 8) + column % self.warp_col_tiles // 8
            return thread, block * 4 + row // 8 % 2 * 2 + column % 2

        return self._fragment(local_buf.shape, holder)

    def make_mma_load_layout(self, local_buf: Array, matrix: str = "A") -> Fragment:
        """The layout with which a fragment serves as operand "A" or "B" of `mma`, for each of its steps along K."""
        if matrix not in ("A", "B"):
            raise error(f'matrix must be "A" or "B", not {matrix!r}')
        is_a, unit = matrix == "A", 4 // self._types[0].bytes

        def in_a(row: Any, k: Any, copy: Any) -> tuple[Any, Any]:
            warp_m, i = self._row_holder(row)
            register = (k // self._a_depth * self.warp_rows + i) * 4 + k // (4 * unit) % 2 * 2 + row // 8 % 2
            return self._thread(row % 8 * 4 + k // unit % 4, warp_m, copy), register * unit + k % unit

        def in_b(column: Any, k: Any, copy: Any) -> tuple[Any, Any]:
            span, each = self.warp_col_tiles, 2 * self._spread
            register = (k // self.k_dim * (span // 8) + column % span // 8) * each + k // (4 * unit) % each
            return self._thread(column % 8 * 4 + k // unit % 4, copy, column // span), register * unit + k % unit

        def holder(first: Any, second: Any, copy: Any) -> tuple[Any, Any]:
            flip = self.a_transposed if is_a else not self.b_transposed
            return (in_a if is_a else in_b)(second if flip else first, first if flip else second, copy)

        return self._fragment(local_buf.shape, holder, self.block_col_warps if is_a else self.block_row_warps)


def matrix(tile: Tile) -> Region:
    if len((region := region_of(tile, "an operand of the emitter")).origin) < 2:
        raise error(f"an operand of the emitter must be a matrix, not {describe(region)}")
    return region


def gather(
    builder: Builder, target: Address, count: int, value: Callable[[Expr], Expr], kind: Kind = "unrolled"
) -> None:
    """Fills registers with values, which have their dtype."""
    gathered = Buffer.of("gathered", [count], target.buffer.dtype, Scope.LOCAL, builder.at)
    with counted(builder, "element", index(count), kind) as i:
        builder.emit(Store(gathered.load(i), value(i), at=builder.at))
    builder.emit(VectorMove(target, gathered.address(0), gathered.size_bytes, at=builder.at))
