from tilewright.compat.finder import unsupported

from . import driver

__all__ = ["CDNA", "CUDA", "driver"]

CUDA, CDNA = (unsupported(f"the schedule recommender's {name}") for name in ("CUDA", "CDNA"))
