"""Replacements for `torch.nn` modules and for common groups of them, with their state-dict keys."""

from torch_kernels.nn._activation import GELU
from torch_kernels.nn._linear import Linear
from torch_kernels.nn._loss import LinearCrossEntropy
from torch_kernels.nn._mlp import MLP, GatedMLP
from torch_kernels.nn._multi_linear import MultiLinear
from torch_kernels.nn._norm import LayerNorm, RMSNorm
from torch_kernels.nn._rope import RotaryEmbedding

__all__ = [
    "GELU",
    "MLP",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropy",
    "MultiLinear",
    "RMSNorm",
    "RotaryEmbedding",
]
