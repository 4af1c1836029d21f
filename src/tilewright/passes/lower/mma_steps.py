"""The tensor-core instructions that make up an MMA, as `place/mma.py` chose it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilewright.ir.arithmetic import ZERO, apply, less, negate
from tilewright.ir.buffers import Buffer, Region, Scope
from tilewright.ir.expr import Address, Expr
from tilewright.ir.statements import Block, Stmt
from tilewright.ir.tiles import Gemm, entry
from tilewright.layout import Layout, SharedLayout
from tilewright.nvidia.base import WARP, WARPGROUP
from tilewright.nvidia.sparsity import pieces_per_step
from tilewright.nvidia.tensor_core import K_BYTES, Mma, PinRegisters, Wgmma, WgmmaCommit, WgmmaFence, descriptor_bits
from tilewright.passes.place.mma import Tiling
from tilewright.passes.rewriting import repeat


class MmaSteps:
    def __init__(self, layouts: Mapping[Buffer, Layout | SharedLayout], registers: Mapping[Buffer, Buffer]) -> None:
        self._layouts, self._registers = layouts, registers

    def tiling(self, gemm: Gemm) -> Tiling:
        return Tiling.known(self._layouts[gemm.c.buffer])

    def _held(self, region: Region, row: Expr, column: Expr) -> Address:
        """Where thread 0 holds that element of a fragment: every thread's part of the block starts there."""
        layout = self._layouts[region.buffer]
        assert isinstance(layout, Layout)
        return self._registers[region.buffer].address(layout.register(entry(region, row, column).args))

    def _codes(self, gemm: Gemm, row: Expr, step: Expr) -> Address | None:
        return self._held(gemm.metadata, row, step * pieces_per_step(gemm.a.buffer.dtype)) if gemm.metadata else None

    def mma(self, gemm: Gemm) -> Block:
        tiling, k_bytes = self.tiling(gemm), gemm.mnk[2] * gemm.a.buffer.dtype.bytes

        def slab(number: Expr) -> Block:
            row = number * (16 * tiling.warps_m)

            def block(n: Expr) -> Block:
                c, a, b = self._held(gemm.c, row, n * 8), self._held(gemm.a, row, ZERO), self._held(gemm.b, n * 8, ZERO)
                return (Mma(c, a, b, k_bytes, self._codes(gemm, row, ZERO), at=gemm.at),)

            return repeat("n", tiling.span // 8, block)

        return repeat("m", tiling.slabs, slab)

    def wgmma(self, gemm: Gemm, thread: Expr) -> Iterator[Stmt]:
        tiling, step, at = self.tiling(gemm), K_BYTES // gemm.a.buffer.dtype.bytes, gemm.at
        own = thread - tiling.group.start
        first_row = own // WARPGROUP % (tiling.warps_m // 4) * 64
        first_column = own // (WARP * tiling.warps_m) * tiling.span
        in_registers, width = gemm.a.buffer.scope is Scope.FRAGMENT, tiling.wgmma_n
        a_bits = 0 if in_registers else self._bits(gemm.a, gemm.transpose_a)
        b_bits = self._bits(gemm.b, not gemm.transpose_b)

        def one(k: Expr, slab: Expr, part: Expr) -> Block:
            row, column = slab * (16 * tiling.warps_m), part * width
            if in_registers:
                a = self._held(gemm.a, row, k * step)
            else:
                a = Address(gemm.a.buffer, entry(gemm.a, first_row + row, k * step, gemm.transpose_a).args)
            b = Address(
                gemm.b.buffer, entry(gemm.b, k * step * gemm.spread, first_column + column, gemm.transpose_b).args
            )
            accumulate, c = apply("or", less(0, k), negate(gemm.clear)), self._held(gemm.c, row, column)
            codes = self._codes(gemm, row, k)
            flips = gemm.transpose_a, not gemm.transpose_b
            return (Wgmma(c, a, b, width, accumulate, a_bits, b_bits, *flips, metadata=codes, at=at),)

        def k_step(k: Expr) -> Block:
            return repeat("m", tiling.slabs, lambda m: repeat("n", tiling.span // width, lambda n: one(k, m, n)))

        yield from self.pins((*gemm.inputs, gemm.c), gemm)
        yield WgmmaFence(at=at)
        yield from repeat("k_step", gemm.mnk[2] // step, k_step)
        yield WgmmaCommit(at=at)

    def pins(self, regions: tuple[Region, ...], origin: Stmt) -> Block:
        held = (region.buffer for region in regions if region.buffer.scope is not Scope.SHARED)
        return tuple(PinRegisters(self._registers.get(buffer, buffer), at=origin.at) for buffer in held)

    def _bits(self, region: Region, k_is_rows: bool) -> int:
        layout = self._layouts[region.buffer.root]
        assert isinstance(layout, SharedLayout)
        return descriptor_bits(layout.swizzle_bytes, layout.panel_bytes if k_is_rows else 0, 8 * layout.swizzle_bytes)
