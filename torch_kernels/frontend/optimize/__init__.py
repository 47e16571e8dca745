"""`torch_kernels.optimize`."""
