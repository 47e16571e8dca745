"""`torch_kernels.explain`, and its command."""
