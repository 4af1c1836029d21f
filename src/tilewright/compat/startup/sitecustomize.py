"""Python runs this first in every process that `tilewright run` starts, because this folder leads its PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

# A child may be another Python, which has no Tilewright.
if importlib.util.find_spec("tilewright"):
    import tilewright.compat

    tilewright.compat.install()

# This file hides any other of its name, so it runs that one too.
_elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != os.path.dirname(os.path.realpath(__file__))]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
