"""Default tile shapes of the quantised and the grouped products."""

from __future__ import annotations

from functools import lru_cache

from tilewright.ops._tiles import Card, Shape, power_of_two
from tilewright.ops.programs.grid import LARGEST_SIDE

STEP = 128
"""Along K, for both kinds of quantised product."""
MOST_SPLITS, LEAST_STEPS_A_SPLIT = 8, 4
BYTES_A_CLOCK, MERGE_CLOCKS = 20, 2500
"""What memory gives each multiprocessor, and what a launch that adds up splits costs beside its bytes."""

# Each tile's rows and columns, and an estimate of its clocks for a step. Narrow ones let few rows fill the card.
_FP8_TILES = {(64, 128): 480, (64, 64): 330}
_HOPPER_FP8_TILES = {(256, 128): 1130, (128, 192): 860, (128, 128): 620, (128, 64): 450, (128, 32): 380}
_HOPPER_FP8_TILES |= _FP8_TILES | {(64, 32): 260, (64, 16): 230}


def _stages(card: Card, stage_bytes: int, other_bytes: int, most: int) -> int:
    """Before Hopper, half the shared memory leaves room for a second block."""
    room = card.shared_bytes - other_bytes - 2048 if card.hopper else card.shared_bytes // 2
    return max(2, min(room // stage_bytes, most))


def _shape(m: int, n: int, k: int, rows: int, cols: int, blocks_wanted: int) -> Shape:
    """Where tiles are too few, several blocks share each one's K."""
    count = -(-m // rows) * -(-n // cols)
    splits = power_of_two(min(blocks_wanted // count, k // STEP // LEAST_STEPS_A_SPLIT, MOST_SPLITS) + 1) // 2
    return {"block_m": rows, "block_n": cols, "splits": max(splits, 1), "flat_grid": -(-m // rows) > LARGEST_SIDE}


@lru_cache(1024)
def fp8_matmul(card: Card, m: int, n: int, k: int, out_bytes: int) -> Shape:
    clocks = _HOPPER_FP8_TILES if card.hopper else _FP8_TILES

    def cost(tile: tuple[int, int]) -> tuple[int, int]:
        splits = _shape(m, n, k, *tile, card.sm_count)["splits"]
        waves = -(-splits * -(-m // tile[0]) * -(-n // tile[1]) // card.sm_count)
        working = waves * clocks[tile] * -(-k // STEP // splits)
        rate = BYTES_A_CLOCK * card.sm_count
        return max(working, n * k // rate) + (MERGE_CLOCKS + 8 * splits * m * n // rate) * (splits > 1), working

    rows, cols = min((tile for tile in clocks if tile[0] * tile[1] * out_bytes <= 1 << 16), key=cost)
    stages = _stages(card, (rows + cols) * STEP + 1024, rows * cols * out_bytes, 12 if cols < 64 else 6)
    return _shape(m, n, k, rows, cols, card.sm_count) | {"stages": stages, "threads": 2 * min(rows, 128)}


@lru_cache(1024)
def int4_matmul(card: Card, m: int, n: int, k: int, out_bytes: int) -> Shape:
    is_roomy = card.shared_bytes > 64 << 10
    rows = min(max(power_of_two(m), 8), 128 if card.hopper else 64 if is_roomy else 32)
    is_large = card.hopper and rows == 128 and out_bytes <= 2 and m * n >= 4 * card.sm_count * 128 * 256
    cols = 128 if is_roomy else 64
    if is_large:  # a taller tile converts each weight less often, but may have more idle rows
        rows, cols = (256, 128) if -m % 256 < 128 else (128, 256)
    stages = _stages(card, rows * STEP * 2 + cols * (STEP // 2 + 16), rows * cols * out_bytes, 4)
    # With few rows memory is the bound, and a second block converts while the first one waits.
    blocks = card.sm_count * (2 if rows <= 32 else 1)
    return _shape(m, n, k, rows, cols, blocks) | {
        "stages": stages,
        "threads": 256 if card.hopper and rows > 32 else 128,
    }


def _half_precision(card: Card, rows: int, n: int) -> Shape:
    cols, depth = (256 if rows == 128 and n > 128 else 128, 64) if card.hopper else (128, 32)
    stages = _stages(card, (rows + cols) * depth * 2, rows * 256, 4)
    threads = 2 * rows if card.hopper else 128
    return {"block_m": rows, "block_n": cols, "block_k": depth, "stages": stages, "threads": threads}


def grouped_matmul(card: Card, rows: int, groups: int, n: int, element_bytes: int) -> Shape:
    """Each group starts a tile, so small groups get short ones."""
    block_m = 128 if rows > 64 * groups and (card.hopper or element_bytes == 2) else 64
    flat_grid = {"flat_grid": rows // block_m + groups > LARGEST_SIDE}
    if element_bytes == 2:
        return _half_precision(card, block_m, n) | flat_grid | {"halves": card.hopper and block_m == 128}
    block_n = 192 if block_m == 128 and (n % 192 == 0 or n > 1536) else 128
    stages = _stages(card, (block_m + block_n) * STEP + 1024, block_m * 256, 4)
    return {"block_m": block_m, "block_n": block_n, "stages": stages, "threads": 2 * block_m} | flat_grid


def grouped_outer(card: Card, n: int) -> Shape:
    return _half_precision(card, 128, n)
