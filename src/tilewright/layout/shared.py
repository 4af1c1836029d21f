"""The swizzled layout of shared tiles, which TMA, `wgmma` and conflict-free `ldmatrix` all agree on."""

from __future__ import annotations

from typing import Any

from tilewright._records import Value

CHUNK_BYTES = 16
"""Swizzling moves whole chunks."""
LINE_BYTES = 128
"""Once across all the banks."""


class SharedLayout(Value):
    """Sees a buffer's row-major bytes as a stack of tiles, each of `rows` rows of `row_bytes`.

    A tile is stored as column panels `swizzle_bytes` wide, one after another. Within each eight rows of a panel, a
    chunk's number is XORed with the number of the 128-byte line it is in. Buffers without a layout are row-major.
    """

    rows: int
    row_bytes: int
    swizzle_bytes: int
    lines_per_key: int = 0
    """If set, a swizzle that only threads can follow. The key changes once in this many lines, and has its three bits
    reversed, so that two lines differ in their halves and four in their quarters."""

    @staticmethod
    def for_threads(row_bytes: int, size_bytes: int) -> list[SharedLayout]:
        """Those for lanes that are 1, 2, 4... rows apart."""
        if size_bytes % LINE_BYTES or row_bytes % CHUNK_BYTES:
            return []
        lines, distances = size_bytes // LINE_BYTES, (row_bytes << n for n in range(5))
        steps = (distance // LINE_BYTES for distance in distances if distance % LINE_BYTES == 0)
        return [SharedLayout(lines, LINE_BYTES, LINE_BYTES, step) for step in steps if step < lines]

    @staticmethod
    def widest(rows: int, row_bytes: int) -> SharedLayout | None:
        """The layout with the widest panels that divide a row, if the tile can be swizzled at all."""
        width = next((width for width in (128, 64, 32) if row_bytes % width == 0), None)
        return SharedLayout(rows, row_bytes, width) if width and rows % 8 == 0 else None

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.swizzle_bytes

    @property
    def engine_swizzle(self) -> int:
        """As descriptors name it. Panels of one chunk have none."""
        return self.swizzle_bytes * (self.swizzle_bytes > CHUNK_BYTES)

    @property
    def alignment_bytes(self) -> int:
        return LINE_BYTES if self.lines_per_key else 8 * self.swizzle_bytes

    def offset(self, row_major: Any, unit_bytes: int) -> Any:
        """Where an offset lands, both counted in units of at most a chunk. TMA's swizzles leave every eighth row."""
        per_row, per_panel_row = self.row_bytes // unit_bytes, self.swizzle_bytes // unit_bytes
        per_chunk = CHUNK_BYTES // unit_bytes
        line, column = row_major // per_row, row_major % per_row
        if step := self.lines_per_key:
            key = sum(line // (step << bit) % 2 * (4 >> bit) for bit in range(3))
            return line * per_row + ((column // per_chunk) ^ key) * per_chunk + column % per_chunk
        tile, row, within = line // self.rows, line % self.rows, column % per_panel_row
        key = line // (128 // self.swizzle_bytes) % (self.swizzle_bytes // CHUNK_BYTES)
        within = ((within // per_chunk) ^ key) * per_chunk + within % per_chunk
        return tile * (self.rows * per_row) + (column // per_panel_row * self.rows + row) * per_panel_row + within
