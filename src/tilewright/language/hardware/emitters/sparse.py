"""The emitter for a 2:4 sparse left operand."""

from __future__ import annotations

from typing import Any

from tilewright.ir.arithmetic import index
from tilewright.ir.buffers import Scope
from tilewright.ir.dtypes import UINT16
from tilewright.ir.expr import Expr
from tilewright.language import dtypes
from tilewright.language.buffers.tensors import Array, Tile, describe
from tilewright.language.builder import error
from tilewright.language.control.loops import counted
from tilewright.language.hardware.emitters.warps import TensorCoreIntrinEmitter, gather, matrix
from tilewright.language.hardware.mma import by_warps, registers_at
from tilewright.language.keywords import to_flag
from tilewright.language.values.scalars import Integer, to_index
from tilewright.nvidia.sparsity import group_size, piece, pieces_per_step


class SparseTensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """`T.TensorCoreIntrinEmitter` for the operands of `T.gemm_sp`. `warp_k` and `micro_size_k` count along B.

    For each step, a thread also holds `warp_rows * local_size_e` elements of metadata.
    """

    SPARSE_FACTOR = _spread = 2
    SPARSE_SELECTOR = 0

    def __init__(
        self,
        a_dtype: Any = "float16",
        e_dtype: Any = "uint8",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        e_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        warp_k: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool | None = False,
        thread_var: Integer | None = None,
    ) -> None:
        parts = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, warp_k, reduce_k, num_elems_per_byte
        super().__init__(a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed, *parts, is_m_first, thread_var)
        self._codes = codes = dtypes.to_ir(e_dtype)
        if not codes.is_integer or codes.bits not in (8, 16, 32):
            raise error(f"metadata is kept in integers of 8 to 32 bits, not in {codes}")
        self.e_dtype, self.e_transposed, self.warp_k = e_dtype, to_flag(e_transposed, "e_transposed"), warp_k
        self.e_factor, self.local_size_e = codes.bits // 4 * group_size(self._types[0]), 4 // codes.bytes

    def ldmatrix_e(self, E_local_buf: Array, E_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Loads the metadata of the warp's rows for step `ki` of chunk `rk`."""
        with counted(by_warps("an emitter's load"), "block", index(self.warp_rows), "unrolled") as i:
            block, step = self._row_block(self._own()[2], i), self._depth(ki, rk) // self.k_dim
            self._load_codes(E_local_buf, i, E_shared_buf, block, step)

    def _load_codes(self, held: Array, register: Expr, tile: Tile, block: Expr, step: Expr) -> None:
        """`nvidia.sparsity` says which lane needs which."""
        source, lane, inputs = matrix(tile), self._own()[0], self._types[0]
        if source.buffer.dtype.bits != self._codes.bits or source.buffer.scope is Scope.FRAGMENT:
            raise error(f"the emitter loads {self._codes} metadata from memory, and cannot load {describe(source)}")

        def half(n: Expr) -> Expr:
            lower, number = (lane % 2, lane // 2 % 2 * 2 + n) if inputs.bits == 8 else (n, lane % 2)
            row = block * self.M_DIM + lower * 8 + lane // 4
            return piece(source, self.e_transposed, row, step * pieces_per_step(inputs) + number)

        gather(by_warps("an emitter's load"), registers_at(held, register * self.local_size_e, 4, UINT16), 2, half)

    def mma_sp(
        self, A_local_buf: Array, E_local_buf: Array, B_local_buf: Array, C_local_buf: Array, k_inner: Integer = 0
    ) -> None:
        """Adds one step's product to the warp's result. `k_inner` picks the step in an operand that is a fragment."""
        with self._each_block(by_warps("an emitter's product")) as (i, j):
            metadata = registers_at(E_local_buf, i * self.local_size_e, 4)
            self._multiply(A_local_buf, B_local_buf, C_local_buf, i, j, to_index(k_inner), metadata)
