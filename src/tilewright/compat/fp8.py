"""`tilelang.language.fp8`: which 8-bit floats the platform has. On CUDA the answer is always the same."""

from __future__ import annotations

from typing import Any

from tilewright.diagnostics import ProgramError

_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def _name(fp8_format: str) -> str:
    if fp8_format not in _NAMES:
        raise ProgramError(f"the 8-bit float formats are {' and '.join(_NAMES)}, not {fp8_format!r}")
    return _NAMES[fp8_format]


def determine_fp8_type(fp8_format: str = "e4m3") -> Any:
    from tilewright import language

    return getattr(language, _name(fp8_format))


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> Any:
    import torch

    return getattr(torch, _name(fp8_format))
