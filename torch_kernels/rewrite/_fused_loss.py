"""The name by which `torch.save` of version 0.1.0 stored a model's `fused_loss`."""

from torch_kernels.frontend.transformers._fused_loss import FusedLoss

__all__ = ["FusedLoss"]
