"""Runs the IR on NumPy arrays at any stage, from the program as written to machine instructions, and checks it."""

from tilewright.interpreter.host import run

__all__ = ["run"]
