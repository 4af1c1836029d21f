"""Prints a lowered program as header-free CUDA C++."""

from tilewright.codegen.unit import generate as generate
