"""Kernels written as Python loops. `_kernel` has the public classes, and names the stages."""
