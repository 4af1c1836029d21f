"""Shared-memory layouts that programs ask for by name. They bind only a tile that has a matrix descriptor."""

from __future__ import annotations

from math import gcd
from typing import Any

from tilewright._records import Value


class SharedHint(Value):
    """A value for `T.annotate_layout`."""

    widest_bytes: int = 128
    """The widest swizzle that it asks for. 0 is row-major."""


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> SharedHint:
    """Asks that a shared tile be stored so that its accesses have no bank conflicts."""
    return SharedHint()


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> SharedHint:
    """Asks that a shared tile be stored as `wgmma` reads it, `continuity` columns at a time."""
    return SharedHint(gcd(128, int(continuity) * buffer.dtype.bits // 8) if continuity else 128)


def make_full_bank_swizzled_layout(buffer: Any, *shape: int) -> SharedHint:
    """Asks for a swizzle of 128 bytes."""
    return SharedHint(128)


def make_half_bank_swizzled_layout(buffer: Any, *shape: int) -> SharedHint:
    """Asks for a swizzle of 64 bytes."""
    return SharedHint(64)


def make_quarter_bank_swizzled_layout(buffer: Any, *shape: int) -> SharedHint:
    """Asks for a swizzle of 32 bytes."""
    return SharedHint(32)


def make_linear_layout(buffer: Any, *shape: int) -> SharedHint:
    """Asks that a shared tile be stored row-major."""
    return SharedHint(0)
