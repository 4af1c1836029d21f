"""Small functions that programs expect at the top level."""

from __future__ import annotations

import logging
from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    return (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is not below `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()


def set_log_level(level: str | int) -> None:
    """Sets the level of the `tilewright` logger, to which the autotuner reports each candidate."""
    logger = logging.getLogger("tilewright")
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
