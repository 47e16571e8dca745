"""Replacements for `torch.nn` modules and for common groups of them, with their state-dict keys."""

from torch_kernels.nn._activation import GELU
from torch_kernels.nn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from torch_kernels.nn._conv import Conv2d
from torch_kernels.nn._grouped_linear import GroupedLinear
from torch_kernels.nn._linear import Linear
from torch_kernels.nn._loss import LinearCrossEntropy
from torch_kernels.nn._mlp import MLP, GatedMLP
from torch_kernels.nn._multi_linear import MultiLinear
from torch_kernels.nn._norm import LayerNorm, RMSNorm
from torch_kernels.nn._quantized import QuantizedEmbedding, QuantizedLinear, QuantizedWeight
from torch_kernels.nn._rope import RotaryEmbedding

__all__ = [
    "GELU",
    "MLP",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv2d",
    "GatedMLP",
    "GroupedLinear",
    "LayerNorm",
    "Linear",
    "LinearCrossEntropy",
    "MultiLinear",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedWeight",
    "RMSNorm",
    "RotaryEmbedding",
]
