"""Builds a CUDA toolkit from NVIDIA's redistributable archives, with no root. docs/cuda.md is the reference."""

from tilewright.cuda.toolkit.fixups import Fixup, add_fixup
from tilewright.cuda.toolkit.installation import Installation, install, installed, remove
from tilewright.cuda.toolkit.mirror import fetch_manifest
from tilewright.cuda.toolkit.packages import Package, Toolkit, resolve

__all__ = [
    "Fixup",
    "Installation",
    "Package",
    "Toolkit",
    "add_fixup",
    "fetch_manifest",
    "install",
    "installed",
    "remove",
    "resolve",
]
