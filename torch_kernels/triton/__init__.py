"""Kernels written in Triton. Without Triton, or a GPU for it, the ops run their references."""

from torch_kernels.triton._attention_ops import flash_attention
from torch_kernels.triton._gemm_ops import matmul, matmul_autotuned

__all__ = ["flash_attention", "matmul", "matmul_autotuned"]
