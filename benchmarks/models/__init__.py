"""Whole transformers models: eager, under Inductor, and under `torch_kernels.optimize`."""
