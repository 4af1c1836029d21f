"""What CUDA releases and NVIDIA GPUs can do, and which toolchain fits them. docs/cuda.md is the reference.

The names are those of public.py. They load at first use, so that importing one module here does not import them all.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.cuda.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from tilewright.cuda import driver` asks here first, and must not start the import of public.py.
        if not importlib.util.find_spec(f"{__name__}.{name}") and (name == "__all__" or not name.startswith("_")):
            public = importlib.import_module(f"{__name__}.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
