"""The emitter for operands that were laid out beforehand, block by block."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilewright.ir.arithmetic import index
from tilewright.ir.expr import Expr, Load
from tilewright.language.buffers.tensors import Array, Tile, describe, region_of
from tilewright.language.builder import error
from tilewright.language.control.loops import counted
from tilewright.language.hardware.emitters.warps import TensorCoreIntrinEmitter, gather
from tilewright.language.hardware.mma import by_warps, registers_at
from tilewright.language.values.scalars import Integer
from tilewright.nvidia.base import WARP


class TransformKind(IntEnum):
    """How far an operand has been rearranged. From 1 on it is an array of blocks, with K last in both."""

    NonTransform = 0
    InterWarpTransform = 1
    """Each block is a plain matrix."""
    IntraWarpTransform = 2
    """Each block has the rows that the lanes give to `ldmatrix`, one after another."""
    LDMatrixTransform = 3
    """Each block has the elements that the lanes hold, one lane after another."""


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """`T.TensorCoreIntrinEmitter` for tiles of blocks. With kind 3, B may pack several into each element."""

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
        transform_kind_a: int = 0,
        transform_kind_b: int = 0,
    ) -> None:
        parts = block_row_warps, block_col_warps, warp_row_tiles, warp_col_tiles, chunk, reduce_k
        if not {transform_kind_a, transform_kind_b} <= set(TransformKind):
            raise error(f"a transform's kind is from 0 to 3, not {transform_kind_a} and {transform_kind_b}")
        self.transform_kind_a, self.transform_kind_b = TransformKind(transform_kind_a), TransformKind(transform_kind_b)
        packing = 1 if self.transform_kind_b is TransformKind.LDMatrixTransform else num_elems_per_byte
        super().__init__(a_dtype, b_dtype, accum_dtype, a_transposed, b_transposed, *parts, packing, is_m_first)
        self.num_elems_per_byte = num_elems_per_byte
        if (transform_kind_a and self.a_transposed) or (transform_kind_b and not self.b_transposed):
            raise error("a transformed operand has K last", "pass a_transposed=False and b_transposed=True")

    def ldmatrix_a(self, A_local_buf: Array, A_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Loads the warp's rows of A for step `ki` of chunk `rk`."""
        if self.transform_kind_a:
            self._load_blocks(A_local_buf, A_shared_buf, ki, rk, is_a=True)
        else:
            super().ldmatrix_a(A_local_buf, A_shared_buf, ki, rk)

    def ldmatrix_b(self, B_local_buf: Array, B_shared_buf: Tile, ki: Integer, rk: Integer = 0) -> None:
        """Loads the warp's columns of B for step `ki` of chunk `rk`."""
        if self.transform_kind_b:
            self._load_blocks(B_local_buf, B_shared_buf, ki, rk, is_a=False)
        else:
            super().ldmatrix_b(B_local_buf, B_shared_buf, ki, rk)

    def _load_blocks(self, held: Array, tile: Tile, ki: Integer, rk: Integer, is_a: bool) -> None:
        builder, source, (lane, warp_n, warp_m) = by_warps("an emitter's load"), region_of(tile, "a tile"), self._own()
        if is_a:
            kind, warp, count, side, depth = self.transform_kind_a, warp_m, self.warp_rows, self.M_DIM, self.k_dim
        else:
            kind, warp, count, side = self.transform_kind_b, warp_n, self.warp_cols, self.n_dim
            depth = self.k_dim // self.num_elems_per_byte
        if tile.ndim != 4 or tile.shape[2:] != [side, depth]:
            raise error(f"{describe(source)} is not a four-dimensional array of {side} x {depth} blocks")
        size, half, step = side * depth // WARP, depth // 2, self._depth(ki, rk) // self.k_dim

        def nth(block: Expr, number: Expr) -> Load:
            indices = warp * count + block, step, number // depth, number % depth
            return Load(source.buffer, source.indices(indices, tile._axes))

        def element(block: Expr, row: Expr, k: Expr) -> Load:
            if kind is TransformKind.InterWarpTransform:
                return nth(block, row * depth + k)
            giver = k // half * 16 + row if is_a else row // 8 * 16 + k // half * 8 + row % 8
            return nth(block, giver * half + k % half)

        if kind is not TransformKind.LDMatrixTransform:
            self._load(held, source, count, size, self._place_in_a if is_a else self._place_in_b, element)
            return
        with counted(builder, "block", index(count), "unrolled") as block:
            dtype = source.buffer.dtype
            target = registers_at(held, block * size, size * dtype.bytes, dtype)
            gather(builder, target, size, lambda i: nth(block, lane * size + i), "vectorized")
