"""Tilewright compiles tile kernels written in Python to NVIDIA GPUs."""

from tilewright._version import __version__
from tilewright.diagnostics import TilewrightError

__all__ = ["TilewrightError", "__version__"]
