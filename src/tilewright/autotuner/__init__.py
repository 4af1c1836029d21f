"""Finds the fastest of a kernel's configurations, and remembers it for each GPU model."""

from tilewright.autotuner.search import AutotuneResult
from tilewright.autotuner.tuner import AutoTuner, autotune, set_autotune_inputs

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "set_autotune_inputs"]
