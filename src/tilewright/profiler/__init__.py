"""Times kernels, and checks them on random inputs."""

from tilewright.profiler.compare import torch_assert_close
from tilewright.profiler.profile import Profiler
from tilewright.profiler.supply import TensorSupplyType, get_tensor_supply
from tilewright.profiler.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "torch_assert_close"]
