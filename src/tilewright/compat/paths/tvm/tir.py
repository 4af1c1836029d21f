"""The older name of `tirx`."""

from .tirx import Cast, Max, Min, PrimExpr, Select, const, reinterpret

__all__ = ["Cast", "Max", "Min", "PrimExpr", "Select", "const", "reinterpret"]
