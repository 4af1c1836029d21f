"""Which element a lane loads, holds or stores, for programs that work those indices out themselves."""

from __future__ import annotations

from typing import Any

from tilewright.language import dtypes
from tilewright.language.builder import error
from tilewright.language.keywords import to_flag
from tilewright.language.values.scalars import Integer
from tilewright.layout.shared import CHUNK_BYTES


def mma_store_index_map(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """The row and the column, in a result of 16 x 16, of a lane's accumulator element."""
    lane, i = thread_id, local_id
    return lane // 4 + i // 2 % 2 * 8, i // 4 * 8 + lane % 4 * 2 + i % 2


def get_mma_micro_size(dtype: Any) -> tuple[int, int, int]:
    """The rows, columns and depth of the blocks in which programs for this dtype are usually written."""
    return 16, 16, 32 if dtypes.dtype(dtype).bits == 8 else 16


def get_swizzle_layout(
    row_idx: Integer, col_idx: Integer, row_size: int, dtype: Any, swizzle_bytes: int | None = None
) -> tuple[Integer, Integer, Integer]:
    """The panel, row and column at which a swizzled tile keeps an element, for a `T.Layout`."""
    bits = dtypes.dtype(dtype).bits
    width = swizzle_bytes or min(row_size * bits // 8, 128)
    if width not in (32, 64, 128) or row_size * bits % (8 * width):
        raise error(f"a swizzle of 32, 64 or 128 bytes must divide a row, but {row_size} of {dtype} have none")
    row: Any = row_idx
    column: Any = col_idx
    per_panel, per_chunk = 8 * width // bits, 8 * CHUNK_BYTES // bits
    chunk = (column % per_panel // per_chunk) ^ (row // (128 // width) % (width // CHUNK_BYTES))
    return column // per_panel, row, chunk * per_chunk + column % per_chunk


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: Any, dtype: Any = "float16", transposed: bool = False
) -> tuple[Any, Any]:
    """The row and the column, in a block of operand "A" or "B", that lane `row_idx` gives to `T.ptx_ldmatrix`.

    `col_idx` counts on from there, in bytes for elements of 4 bits. `stride` is not used.
    """
    lane, bits, flip = row_idx, dtypes.dtype(dtype).bits, to_flag(transposed, "transposed")
    if matrix not in ("A", "B") or bits not in (4, 8, 16):
        raise error(f'ldmatrix loads an operand "A" or "B" of 4, 8 or 16 bits, not {matrix!r} of {dtype}')
    if bits < 16 and flip != (matrix == "B"):
        raise error(f"ldmatrix cannot transpose {dtype}", "store both operands with K last")
    row, chunk = (lane // 16 * 8 + lane % 8, lane // 8 % 2) if flip else (lane % 16, lane // 16)
    return row, chunk * (8 * CHUNK_BYTES // bits) + (col_idx % 8 if bits == 16 else col_idx * (8 // bits))
