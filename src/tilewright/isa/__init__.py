"""Machine instructions, as statements of the IR: for each, its effects, its CUDA text and its simulated meaning."""
