"""Builds the native parts of torch_kernels with ninja. It is not installed."""
