"""The emitters whose warpgroups multiply by `wgmma`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.ir.arithmetic import apply, index, less, negate
from tilewright.ir.buffers import Scope
from tilewright.ir.expr import Expr
from tilewright.language.buffers.layouts import Fragment, stored_as
from tilewright.language.buffers.memory import alloc_local
from tilewright.language.buffers.tensors import Array, Tile, describe, region_of
from tilewright.language.builder import error
from tilewright.language.control.loops import counted
from tilewright.language.hardware.emitters.sparse import SparseTensorCoreIntrinEmitter
from tilewright.language.hardware.emitters.warps import TensorCoreIntrinEmitter, matrix
from tilewright.language.hardware.matrix_descriptors import (
    MatrixDescriptor,
    WGMMADescriptorParams,
    alloc_wgmma_desc,
    initialize_wgmma_descriptor,
    parameters_of,
    settle,
)
from tilewright.language.hardware.mma import by_warps
from tilewright.language.hardware.wgmma import Source, emit_wgmma
from tilewright.language.threads import synchronisation
from tilewright.language.values.scalars import Integer, Operand, to_condition, to_index, to_int
from tilewright.layout.hints import SharedHint
from tilewright.nvidia.tensor_core import wgmma_widths

Described = tuple[MatrixDescriptor, WGMMADescriptorParams]


class _ForWarpgroups(TensorCoreIntrinEmitter):
    _warps_together = 4
    wgmma_inst_m = 64
    a_shared_layout: Any = None
    b_shared_layout: Any = None

    def _assign_a_shared_layout(self, layout: Any) -> Any:
        self.a_shared_layout = layout
        return self

    def _assign_b_shared_layout(self, layout: Any) -> Any:
        self.b_shared_layout = layout
        return self

    @property
    def wgmma_inst_n(self) -> int:
        return max(n for n in wgmma_widths(self._types[0]) if self.warp_col_tiles % n == 0)

    @property
    def wgmma_prefix(self) -> str:
        return f"m64n{self.wgmma_inst_n}k{self.k_dim}"

    @property
    def wgmma_num_inst_m(self) -> int:
        return self.warp_rows

    @property
    def wgmma_num_inst_n(self) -> int:
        return self.warp_col_tiles // self.wgmma_inst_n

    @property
    def wgmma_num_k_atoms(self) -> int:
        return self.chunk // self.k_dim

    @property
    def wgmma_a_regs(self) -> int:
        return 4 * self.warp_rows * self.wgmma_num_k_atoms

    @property
    def wgmma_accum_regs(self) -> int:
        return self.warp_rows * self.warp_col_tiles * self._types[2].bytes // 8

    def make_mma_load_layout(self, local_buf: Array, matrix: str = "A") -> Fragment:
        """The layout with which a fragment serves as A."""
        if matrix != "A" or self.a_transposed:
            raise error("wgmma takes only A from registers, and only as M x K")
        return super().make_mma_load_layout(local_buf)

    def _parameters(self, tile: Tile, assigned: Any, transposed: bool, depth: int, run: int) -> WGMMADescriptorParams:
        """One instruction reads `run` along M or N."""
        region, builder = matrix(tile), by_warps("an emitter's descriptor")
        if region.buffer.scope is not Scope.SHARED or region.buffer.dtype.bits != self._types[0].bits:
            raise error(
                f"a descriptor of this emitter is for a shared tile of {self._types[0]}, not {describe(region)}"
            )
        layout = settle(builder, region.buffer, assigned or SharedHint())
        if assigned and layout != stored_as(region.buffer, assigned):
            raise error(f"`{region.buffer.name}` has another layout than the emitter was given for it")
        found = parameters_of(region, layout, transposed, depth)
        width = found.swizzle_atom_elems
        if transposed and run % width and width % run and run < region.extents[-1].high:
            fix = "give the tile make_wgmma_swizzled_layout(tile, continuity=emitter.wgmma_inst_n)"
            raise error(f"parts of {run} columns would straddle the panels of `{region.buffer.name}`", fix)
        return found

    def compute_wgmma_a_desc_params(self, A_region: Tile) -> WGMMADescriptorParams:
        """The fields of A's descriptor. From here on, the tile is stored as its layout says."""
        return self._parameters(A_region, self.a_shared_layout, self.a_transposed, self._a_depth, self.wgmma_inst_m)

    def compute_wgmma_b_desc_params(self, B_region: Tile) -> WGMMADescriptorParams:
        """The same for B."""
        return self._parameters(B_region, self.b_shared_layout, not self.b_transposed, self.k_dim, self.wgmma_inst_n)

    def _initialize(self, descriptor: MatrixDescriptor, tile: Tile, params: WGMMADescriptorParams) -> Described:
        code = params.swizzle_mode.wgmma_layout_type()
        initialize_wgmma_descriptor(descriptor, tile, code, params.leading_byte_offset, params.stride_byte_offset)
        return descriptor, params

    def _atom(
        self,
        a: Described | Tile,
        b: Described,
        c: Tile,
        place: tuple[Expr, Expr, Expr],
        clear: Operand,
        metadata: Source | None = None,
    ) -> None:
        (i, j, step), (_, warp_n, warp_m), n = place, self._own(), self.wgmma_inst_n
        if isinstance(a, tuple):
            first_row = self._row_block(warp_m // 4 * 4, i) * self.M_DIM
            left: Source = a[0], a[1]._chunks_to(first_row, step * self._a_depth)
        else:
            left = a, (step * self.warp_rows + i) * self.local_size_a
        right = b[0], b[1]._chunks_to(warp_n * self.warp_col_tiles + j * n, step * self.k_dim)
        sums = c, (i * self.warp_col_tiles + j * n) // 2
        flips = isinstance(a, tuple) and not a[1].is_k_major, not b[1].is_k_major
        accumulate = apply("or", less(0, step), negate(to_condition(clear)))
        emit_wgmma(self._types, n, (left, right, sums), accumulate, flips, metadata)

    @contextmanager
    def _each_step(self) -> Iterator[tuple[Expr, Expr]]:
        builder = by_warps("an emitter's product")
        with (
            counted(builder, "k_step", index(self.wgmma_num_k_atoms), "unrolled") as step,
            counted(builder, "m", index(self.warp_rows), "unrolled") as i,
        ):
            yield i, step

    def _product(self, a: Tile, b: Tile, c: Tile, clear: Operand, wg_wait: int, codes: Array | None = None) -> None:
        builder = by_warps("an emitter's product")
        left: Described | Tile = a
        if region_of(a, "operand A").buffer.scope is Scope.SHARED:
            left = self._initialize(alloc_wgmma_desc(), a, self.compute_wgmma_a_desc_params(a))
        right = self._initialize(alloc_wgmma_desc(), b, self.compute_wgmma_b_desc_params(b))
        synchronisation.warpgroup_arrive()
        with self._each_step() as (i, step), counted(builder, "n", index(self.wgmma_num_inst_n), "unrolled") as j:
            metadata = (codes, (step * self.warp_rows + i) * (4 // codes.dtype.bytes)) if codes else None
            self._atom(left, right, c, (i, j, step), clear, metadata)
        synchronisation.warpgroup_commit_batch()
        if to_int(wg_wait, "wg_wait") >= 0:
            synchronisation.warpgroup_wait(wg_wait)


class WGMMATensorCoreIntrinEmitter(_ForWarpgroups):
    """`T.TensorCoreIntrinEmitter` on `wgmma`. Four warps along M share 64 rows at a time, and `chunk` is all of K."""

    def wgmma(
        self, A_region: Tile, B_region: Tile, C_region: Tile, clear_accum: Operand = False, wg_wait: int = 0
    ) -> None:
        """The whole product, with its fence and its commit. It leaves `wg_wait` groups running, or for -1, all."""
        self._product(A_region, B_region, C_region, clear_accum, wg_wait)

    wgmma_rs = wgmma

    def init_wgmma_a_desc(self, desc_a: MatrixDescriptor, A_region: Tile, a_params: WGMMADescriptorParams) -> None:
        """Points a descriptor at the start of A."""
        self._initialize(desc_a, A_region, a_params)

    def init_wgmma_b_desc(self, desc_b: MatrixDescriptor, B_region: Tile, b_params: WGMMADescriptorParams) -> None:
        """Points a descriptor at the start of B."""
        self._initialize(desc_b, B_region, b_params)

    def wgmma_ss_atom(
        self,
        desc_a: MatrixDescriptor,
        desc_b: MatrixDescriptor,
        C_buf: Tile,
        inst_m_idx: Integer,
        inst_n_idx: Integer,
        ki: Integer,
        a_params: WGMMADescriptorParams,
        b_params: WGMMADescriptorParams,
        clear_accum: Operand = False,
    ) -> None:
        """Starts one instruction. `clear_accum` acts where `ki` is 0."""
        place = to_index(inst_m_idx), to_index(inst_n_idx), to_index(ki)
        self._atom((desc_a, a_params), (desc_b, b_params), C_buf, place, clear_accum)

    def wgmma_rs_atom(
        self,
        A_buf: Tile,
        desc_b: MatrixDescriptor,
        C_buf: Tile,
        inst_m_idx: Integer,
        inst_n_idx: Integer,
        ki: Integer,
        b_params: WGMMADescriptorParams,
        clear_accum: Operand = False,
    ) -> None:
        """`wgmma_ss_atom` with A in registers."""
        place = to_index(inst_m_idx), to_index(inst_n_idx), to_index(ki)
        self._atom(A_buf, (desc_b, b_params), C_buf, place, clear_accum)

    wgmma_fence_a = wgmma_fence_c = staticmethod(synchronisation.warpgroup_fence_operand)
    wgmma_arrive = staticmethod(synchronisation.warpgroup_arrive)
    wgmma_commit = staticmethod(synchronisation.warpgroup_commit_batch)

    def wgmma_wait(self, n: int = 0) -> None:
        """Waits until at most `n` groups are unfinished."""
        synchronisation.warpgroup_wait(n)


class WGSparseTensorCoreIntrinEmitter(_ForWarpgroups, SparseTensorCoreIntrinEmitter):
    """`T.WGMMATensorCoreIntrinEmitter` for the operands of `T.gemm_sp`. `warp_k` is all of K."""

    def ldmatrix_e(  # type: ignore[override]
        self, E_local_buf: Array, E_shared_buf: Tile, inst_i: Integer, warp_m: Integer, ki: Integer, ki_slot: Integer
    ) -> None:
        """Loads the metadata of block `inst_i` of warp `warp_m` for step `ki`, to where step `ki_slot` has its own."""
        i = to_index(inst_i)
        register, block = to_index(ki_slot) * self.warp_rows + i, self._row_block(to_index(warp_m), i)
        self._load_codes(E_local_buf, register, E_shared_buf, block, to_index(ki))

    def wgmma_ss(
        self,
        A_region: Tile,
        E_region: Tile,
        B_region: Tile,
        C_region: Tile,
        clear_accum: Operand = False,
        wg_wait: int = 0,
    ) -> None:
        """The whole product, with its fence and its commit. It leaves `wg_wait` groups running, or for -1, all."""
        codes = alloc_local(self.wgmma_num_k_atoms * self.warp_rows * self.local_size_e, self.e_dtype)
        if to_int(wg_wait, "wg_wait"):  # an earlier iteration may still be reading those registers
            synchronisation.warpgroup_wait(0)
        with self._each_step() as (i, step):
            self._load_codes(codes, step * self.warp_rows + i, E_region, self._row_block(self._own()[2], i), step)
        self._product(A_region, B_region, C_region, clear_accum, wg_wait, codes)

    wgmma_rs = wgmma_ss
