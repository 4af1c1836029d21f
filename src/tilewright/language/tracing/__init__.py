"""Runs a kernel's Python source once, turning what depends on run-time values into statements of the IR."""
