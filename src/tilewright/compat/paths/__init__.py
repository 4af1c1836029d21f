"""TileLang's smaller module paths. This folder is on the package's `__path__`, so `math.py` is `tilewright.math`."""
