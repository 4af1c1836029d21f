from typing import TypeVar

from tilewright import PassConfigKey

__all__ = ["PassConfigKey", "simplify_prim_func"]

_Function = TypeVar("_Function")


def simplify_prim_func(function: _Function) -> _Function:
    """Programs are simplified as they are traced, so nothing is left to do."""
    return function
