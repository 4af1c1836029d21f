"""2:4 sparse left operands, which keep half of their elements along K.

Each four bits of metadata, lowest first, give the places of two elements in a group of four, two bits for each. For
32-bit elements they give the places of the two halves of one element, in a group of two.
"""

from __future__ import annotations

from typing import Any

from tilewright.ir import dtypes
from tilewright.ir.arithmetic import apply, cast
from tilewright.ir.buffers import Region
from tilewright.ir.dtypes import UINT16, UINT32, DType
from tilewright.ir.expr import Const, Expr
from tilewright.ir.tiles import entry
from tilewright.nvidia.base import WARP
from tilewright.nvidia.machine import np

OPERAND_TYPES = (
    *(dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16),
    *(dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2, dtypes.INT8, dtypes.UINT8),
)


def group_size(dtype: DType) -> int:
    """How many elements of the dense matrix four bits of metadata describe."""
    return 2 if dtype.bits == 32 else 4


def pieces_per_step(dtype: DType) -> int:
    """How many pieces of 16 bits describe a row for one instruction."""
    return 4 if dtype.bits == 8 else 2


def bits_of(metadata: Region, transposed: bool, row: Expr, number: Expr, width: int) -> Expr:
    """That field of a row's metadata, of no more bits than an element of it has."""
    per_element = metadata.buffer.dtype.bits // width
    held = cast(entry(metadata, row, number // per_element, transposed), UINT32)
    return apply("and", apply("shr", held, cast(number % per_element * width, UINT32)), Const(2**width - 1, UINT32))


def piece(metadata: Region, transposed: bool, row: Expr, number: Expr) -> Expr:
    if metadata.buffer.dtype.bits == 16:
        return cast(entry(metadata, row, number, transposed), UINT16)
    if metadata.buffer.dtype.bits > 16:
        return cast(bits_of(metadata, transposed, row, number, 16), UINT16)
    low, high = (bits_of(metadata, transposed, row, number * 2 + half, 8) for half in range(2))
    return cast(low + high * Const(256, UINT32), UINT16)


def nibbles_of(metadata: Any) -> Any:
    """The four-bit codes in an array of integers, along its last axis."""
    octets = np.ascontiguousarray(metadata).view(np.uint8)
    return np.stack((octets & 15, octets >> 4), axis=-1).reshape(*octets.shape[:-1], -1)


def expanded(kept: Any, nibbles: Any, dtype: DType) -> Any:
    """The dense matrix. `dtype` is what the kept values stand for."""
    group = group_size(dtype)
    places = np.stack((nibbles & 3, nibbles >> 2), axis=-1) if group == 4 else nibbles[..., None] >> 1 & 1
    values = kept.reshape(*kept.shape[:-1], -1, group // 2, 1)
    dense = np.where(places[..., None] == np.arange(group), values, 0).sum(axis=-2, dtype=kept.dtype)
    return dense.reshape(*dense.shape[:-2], -1)


def from_registers(held: Any, dtype: DType, selector: int = 0) -> Any:
    """The codes of each warp's 16 rows for one instruction, from its lanes' four bytes.

    Four neighbouring lanes serve rows `r` and `r + 8`. For 8-bit operands, odd lanes have the lower row, and the second
    pair the second half of K. Otherwise the `selector` picks a pair, whose second lane has the second half of K, and
    the high half of a register has the lower row.
    """
    warps = (*held.shape[:-2], held.shape[-2] // WARP)
    codes = nibbles_of(held)
    if dtype.bits == 8:
        codes = codes.reshape(*warps, 8, 2, 2, 8)
    else:
        codes = codes.reshape(*warps, 8, 2, 2, 2, 4)[..., selector, :, :, :]
    return np.moveaxis(codes, -2, -4).reshape(*warps, 16, -1)
