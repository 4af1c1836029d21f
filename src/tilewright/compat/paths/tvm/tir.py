"""The older name of `tirx`."""

from . import tirx
from .tirx import *  # noqa: F403
from .tirx import __all__ as __all__

__path__ = tirx.__path__
