"""Drop-in replacements for `torch.nn` modules, with the same state-dict keys."""

from torch_kernels.nn._activation import GELU
from torch_kernels.nn._linear import Linear

__all__ = ["GELU", "Linear"]
