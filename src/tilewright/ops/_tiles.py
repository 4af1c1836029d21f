"""Default tile shapes, and which sizes a kernel is compiled for."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any, NamedTuple

from tilewright.cuda import driver
from tilewright.cuda.architecture import architecture
from tilewright.cuda.compiler import find_compiler
from tilewright.diagnostics import ToolchainError
from tilewright.ops._arrays import Array, gpu_of
from tilewright.ops.programs.fp8_decode import SLAB
from tilewright.ops.programs.grid import LARGEST_SIDE
from tilewright.ops.programs.staged_rows import tiles_over
from tilewright.runtime import targets
from tilewright.runtime.shortcut import setting

Shape = dict[str, Any]
EXACT_SIZES = 4
LONGEST_HELD_ROW = 32768
LONGEST_QUICK_ROW = 16384
"""A longer row leaves the registers no room for a second block, so it is quicker in shared memory."""


class Card(NamedTuple):
    hopper: bool
    shared_bytes: int
    sm_count: int


def card_of(array: Array) -> Card:
    return _card(gpu_of(array), setting(b"TILEWRIGHT_ARCH"), setting(b"TILEWRIGHT_SIMULATE"))


@lru_cache
def _card(gpu: int | None, _forced: bytes | None, simulated: bytes | None) -> Card:
    if gpu is None:
        arch, sm_count = architecture(os.fsdecode(simulated or b"").strip() or targets.DEFAULT), 4
    else:
        arch, sm_count = targets.for_device(driver.Device(gpu), None).features, driver.Device(gpu).sm_count
    return Card("wgmma" in arch.features, arch.shared_bytes_per_block, sm_count)


_seen: dict[object, set[tuple[object, ...]]] = {}


def exact_or_dynamic(family: object, *sizes: object) -> tuple[Any, ...]:
    """The first few sets of sizes that a family of kernels meets get a kernel each; the rest share one, as Nones."""
    seen = _seen.setdefault(family, set())
    if len(seen) < EXACT_SIZES:
        seen.add(sizes)
    return sizes if sizes in seen else (None,) * len(sizes)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


class _Tile(NamedTuple):
    rows: int
    cols: int
    k_bytes: int
    threads: int
    speed: float
    """Of a full wave, beside that of the first tile in its list."""


_SCALAR_TILES = [_Tile(128, 128, 128, 256, 1.0), _Tile(64, 64, 128, 128, 0.95), _Tile(32, 32, 256, 128, 0.45)]
_SMALL_HOPPER_TILES = [_Tile(64, 128, 256, 128, 0.65), _Tile(64, 64, 256, 128, 0.45)]
# Sides of 192 are for sizes that leave a last wave half empty. Two accumulators leave no room for 128x256.
_HOPPER_TILES = {
    "direct": [
        *(_Tile(128, 256, 128, 256, 1.0), _Tile(128, 128, 128, 256, 0.9), *_SMALL_HOPPER_TILES),
        *(_Tile(128, 192, 128, 256, 0.96), _Tile(192, 96, 128, 384, 0.85)),
    ],
    "promoted": [
        *(_Tile(128, 192, 128, 256, 1.0), _Tile(128, 128, 128, 256, 0.94)),
        *(_Tile(64, 128, 128, 128, 0.6), _Tile(64, 64, 128, 128, 0.4)),
    ],
    "pieces": [_Tile(128, 128, 256, 256, 1.0), _Tile(64, 128, 256, 256, 0.85), _Tile(64, 64, 256, 128, 0.68)],
    "scalars": _SCALAR_TILES,
}
_OTHER_TILES = {
    "direct": [_Tile(128, 128, 64, 128, 1.0), _Tile(64, 128, 64, 128, 0.8), _Tile(64, 64, 128, 128, 0.6)],
    "promoted": [_Tile(128, 128, 128, 256, 1.0), _Tile(64, 128, 128, 128, 0.8), _Tile(64, 64, 128, 128, 0.6)],
    "scalars": _SCALAR_TILES,
}


def _method(card: Card, m: int, n: int, element_bytes: int, fast: bool) -> str:
    if fast or element_bytes == 2:
        return "direct"
    if element_bytes == 1:
        return "promoted"
    # Cutting into pieces moves each operand three more times, which only a result of many rows and columns repays.
    return "pieces" if card.hopper and m * n >= 150 * (m + n) else "scalars"


def repays_transposing(card: Card, m: int, n: int, element_bytes: int, fast: bool) -> bool:
    """`wgmma` takes TF32 and fp8 operands only with K last, and is twice as fast as what takes the others."""
    return card.hopper and min(m, n) >= 2048 and (element_bytes == 1 or (element_bytes == 4 and fast))


@lru_cache(1024)
def matmul(card: Card, m: int, n: int, element_bytes: int, out_bytes: int, fast: bool) -> Shape:
    def cost(tile: _Tile) -> float:
        count = -(-m // tile.rows) * -(-n // tile.cols)
        return -(-count // card.sm_count) * tile.rows * tile.cols / tile.speed

    method = _method(card, m, n, element_bytes, fast)
    choices = (_HOPPER_TILES if card.hopper else _OTHER_TILES)[method]
    rows, cols, k_bytes, threads, _ = min((t for t in choices if t.rows * t.cols * out_bytes <= 1 << 16), key=cost)
    rows = min(rows, max(power_of_two(m), 16))
    # On Hopper a ring is deep if a producer fills it, or if so few rows leave memory as the bound.
    # Otherwise half the shared memory leaves room for a second block on each SM.
    deep = card.hopper and (method != "scalars" or rows == 16)
    k_bytes = 256 if deep and method == "scalars" else k_bytes
    room = card.shared_bytes - (32 << 10) if deep else card.shared_bytes // 2
    stage_bytes = (rows + cols) * (k_bytes * 3 // 2 if method == "pieces" else k_bytes)
    stages = max(2, min(room // stage_bytes, 6 if deep else 4))
    shape = {"block_m": rows, "block_n": cols, "block_k": k_bytes // element_bytes, "stages": stages}
    flat_grid = -(-m // rows) > LARGEST_SIDE
    return shape | {"threads": threads, "method": method, "flat_grid": flat_grid}


def few_row_tiles(card: Card, m: int, n: int, shape: Shape) -> int | None:
    """The height of a grid that leaves half the card idle. Each is a kernel, so only the first few count."""
    height, width = -(-m // shape["block_m"]), -(-n // shape["block_n"])
    return height if card.hopper and height <= EXACT_SIZES and 2 * height * width <= card.sm_count else None


def _attention_shape(block_m: int, block_n: int, stages: int, threads: int) -> Shape:
    return {"block_m": block_m, "block_n": block_n, "stages": stages, "threads": threads}


def attention(card: Card, seq_q: int, dim: int) -> Shape:
    if not card.hopper and card.shared_bytes >= 99 << 10 and dim <= 128 and seq_q >= 1024:
        return _attention_shape(128, 128 if dim <= 64 else 64, 2, 128)
    if not card.hopper:
        return _attention_shape(*((128, 64, 2) if dim <= 64 else (64, 32, 2 if dim <= 128 else 1)), 128)
    block_m = 64 if seq_q <= 64 or dim > 192 else 192 if dim <= 64 and seq_q >= 2048 else 128
    return _attention_shape(block_m, 128 if dim <= 128 else 64, 2, 2 * block_m)


def attention_backward(card: Card, dim: int, masked: bool) -> Shape:
    if card.shared_bytes <= 1 << 16 and dim > 64:
        return _attention_shape(*((32, 64) if dim <= 128 else (16, 32)), 1, 128)
    if dim > 128:
        return _attention_shape(32, 32, 1, 256)
    if card.hopper:
        return _attention_shape(128 if dim <= 64 and not masked else 64, 128, 2, 256)
    return _attention_shape(64 if dim <= 64 else 32, 64, 2, 128)


@lru_cache(1024)
def attention_decode(
    card: Card, sequences: int, rows: int, capacity: int, dim: int, value_dim: int, uneven: bool, converts: bool
) -> Shape:
    """`sequences` counts each key head of each batch entry, and `rows` the queries that share one."""
    if dim > 256:
        block_m, block_n = (64, 64) if card.hopper else (16, 32 if card.shared_bytes > 96 << 10 else 16)
        stages, threads = 2, (256 if card.hopper else 128) if value_dim > 256 else 2 * block_m
    elif card.hopper:
        block_m, block_n = 128 if rows > 64 and dim <= 128 else 64, 64 if dim <= 128 else 32
        stages, threads = 2, 2 * block_m
    else:
        block_m, block_n = min(max(power_of_two(rows), 16), 64 if dim <= 128 else 32), 32 if dim <= 128 else 16
        stages, threads = 2, 2 * block_m
    tiles = sequences * -(-rows // block_m)
    splits = _splits(card, tiles, rows, capacity, uneven * (8 if converts else 4))
    # Where two blocks on each SM take two or three long tiles each, a long one that starts last leaves the rest idle.
    has_tail = card.hopper and dim <= 128 and splits == 1 and capacity >= 2048 and 2 < tiles / card.sm_count <= 6
    return {"splits": splits, **_attention_shape(block_m, block_n, stages, threads), "by_length": uneven and has_tail}


@lru_cache(1024)
def fp8_decode(card: Card, sequences: int, rows: int, capacity: int, dim: int, uneven: bool) -> Shape | None:
    """None where `attention_decode` is for the cache."""
    if not card.hopper or dim % SLAB or rows > 32:
        return None
    block_m, block_n = max(power_of_two(rows), 8), 128 if dim <= 128 else 64
    splits = _splits(card, sequences, rows, capacity, uneven * 4)
    return {"splits": splits, **_attention_shape(block_m, block_n, 3, 128)}


def _splits(card: Card, tiles: int, rows: int, capacity: int, tiles_per_sm: int) -> int:
    """Enough to fill the card. More even out the work, as long as their results are small beside the keys they read."""
    filling = min(power_of_two(-(-card.sm_count // tiles)), power_of_two(capacity // 512))
    evening = power_of_two(min(tiles_per_sm * card.sm_count // tiles, capacity // max(32 * rows, 512)))
    return min(max(filling, evening), 64)


def staged_rows(card: Card, cols: int, element_bytes: int) -> Shape | None:
    """None if a row does not fit in shared memory."""
    threads = min(max(power_of_two(cols // 64), 64), 512)
    held_bytes = tiles_over(cols, 8 * threads) * 8 * threads * element_bytes
    return {"threads": threads} if held_bytes + 1024 <= card.shared_bytes else None


def odd_rows(cols: int, element_bytes: int) -> Shape | None:
    """For rows of 16-bit elements that start off 16 bytes, and are each enough for a block but fit its registers."""
    suits = element_bytes == 2 and cols % 8 != 0 and 768 < cols <= LONGEST_QUICK_ROW
    return {"threads": max(power_of_two(cols // 48), 32)} if suits else None


def clustered_rows(card: Card, cols: int, element_bytes: int) -> Shape | None:
    """For a row that one block cannot hold. None without clusters, or if the largest cannot hold it either."""
    blocks, threads = 8, 256
    held_bytes = tiles_over(cols, blocks * 8 * threads) * 8 * threads * element_bytes
    fits = card.hopper and held_bytes + 1024 <= card.shared_bytes
    return {"blocks": blocks, "threads": threads} if fits and _builds_remote_arrivals() else None


def _builds_remote_arrivals() -> bool:
    try:
        return "tma" in architecture("sm_90").limited_to(find_compiler("sm_90").version).features
    except ToolchainError:
        return True  # the interpreter needs no compiler


def streamed_rows(cols: int, element_bytes: int) -> Shape:
    """A thread loads up to 64 bytes at a time, in runs of eight elements."""
    threads = min(max(power_of_two(cols // 64), 32), 256)
    return {"depth": min(8 // element_bytes, tiles_over(cols, 8 * threads)), "threads": threads}


def held_rows(cols: int, element_bytes: int) -> Shape:
    """Long rows give each thread 128 bytes, so that several blocks fit on a multiprocessor and take turns to load."""
    return rows(cols, 128 // element_bytes if cols > 4096 else 32)


def rows(cols: int, per_thread: int = 32) -> Shape:
    """Short rows share a block, so that each thread has about `per_thread` elements."""
    threads = min(max(power_of_two(cols // per_thread), 128), 1024)
    return {"block_rows": min(max(threads * per_thread // power_of_two(cols), 1), 128), "threads": threads}
