"""Ready kernels, written in the language with no private hooks."""
