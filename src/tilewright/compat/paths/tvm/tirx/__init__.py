from typing import Any

from tilewright import language
from tilewright.compat.rewriting import Call, Evaluate, PrimFunc, StringImm
from tilewright.language import And, Cast, Not, Or, PrimExpr, Select, if_then_else, reinterpret

__all__ = [
    "And",
    "Call",
    "Cast",
    "Evaluate",
    "FloatImm",
    "IntImm",
    "Max",
    "Min",
    "Not",
    "Or",
    "PrimExpr",
    "PrimFunc",
    "Select",
    "StringImm",
    "const",
    "if_then_else",
    "reinterpret",
]

Min, Max = language.min, language.max
IntImm = FloatImm = Cast


def const(value: float, dtype: Any = None) -> Any:
    return Cast(type(value) if dtype is None else dtype, value)
