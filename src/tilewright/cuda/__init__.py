"""What CUDA releases and NVIDIA GPUs can do, and which toolchain fits them."""
