"""The few names of TVM that tile programs use, as aliases of the language's own."""

from tilewright.language import DataType

from . import ir, tir, tirx

__all__ = ["DataType", "ir", "tir", "tirx"]
