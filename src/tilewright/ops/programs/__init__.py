"""The tile programs behind `tilewright.ops`, one module each.

They use nothing but the public language. Each factory takes the problem's sizes, then its tile sizes, and gives a
kernel that writes into tensors that the caller allocates. Where a size may be None, the kernel reads it at each call.
"""
