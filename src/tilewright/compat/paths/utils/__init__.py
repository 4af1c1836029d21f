from . import device, tensor

__all__ = ["device", "tensor"]
