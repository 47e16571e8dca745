"""What torch_kernels and its bridges share. It is private, and imports no torch."""
