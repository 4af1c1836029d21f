from typing import Any

from tilewright import language
from tilewright.language import Cast, PrimExpr, Select, reinterpret

__all__ = ["Cast", "Max", "Min", "PrimExpr", "Select", "const", "reinterpret"]

Min, Max = language.min, language.max


def const(value: float, dtype: Any = None) -> Any:
    return Cast(type(value) if dtype is None else dtype, value)
