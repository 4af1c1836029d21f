"""Kernels that only the benchmarks use. Tile programs that users can call live in tilewright.ops."""
