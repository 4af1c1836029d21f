"""`jit` and the kernel object: the face over the compiler and the runtime."""
