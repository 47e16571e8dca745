from typing import overload

import torch
from torch import Tensor

from torch_kernels.nn._plain import require_plain
from torch_kernels.ops.norm.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `torch_kernels.layer_norm`, with an optional fused residual add.

    It scales by `weight + weight_offset`, which starts at one.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        self.weight_offset = weight_offset  # The base class calls reset_parameters.
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)

    @classmethod
    def from_torch(cls, module: torch.nn.LayerNorm) -> "LayerNorm":
        """A layer that shares the parameters of `module`, so optimizers and tied weights hold."""
        offset = module.weight_offset if isinstance(module, LayerNorm) else 0.0
        stock = torch.nn.LayerNorm
        require_plain("LayerNorm", {"module": module}, stock, LayerNorm, weight_offset=offset)
        options = list(module.normalized_shape), module.eps, module.elementwise_affine
        layer = cls(*options, device="meta", weight_offset=offset)
        layer.weight, layer.bias = module.weight, module.bias
        return layer.train(module.training)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    @overload
    def forward(self, input: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(
        self, input: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The norm of `input`; or with a residual, the norm of their sum and that sum."""
        args = self.normalized_shape, self.weight, self.bias, self.eps
        if residual is None:
            return layer_norm(input, *args, weight_offset=self.weight_offset)
        return add_layer_norm(input, residual, *args, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return super().extra_repr() + _describe_offset(self.weight_offset)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `torch_kernels.rms_norm`, with an optional fused residual add.

    It scales by `weight + weight_offset`, which starts at one.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        self.weight_offset = weight_offset  # The base class calls reset_parameters.
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    @classmethod
    def from_torch(cls, module: torch.nn.RMSNorm) -> "RMSNorm":
        """A layer that shares the weight of `module`, so optimizers and tied weights hold."""
        offset = module.weight_offset if isinstance(module, RMSNorm) else 0.0
        stock = torch.nn.RMSNorm
        require_plain("RMSNorm", {"module": module}, stock, RMSNorm, weight_offset=offset)
        options = list(module.normalized_shape), module.eps, module.elementwise_affine
        layer = cls(*options, device="meta", weight_offset=offset)
        layer.weight = module.weight
        return layer.train(module.training)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    @overload
    def forward(self, x: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """The norm of `x`; or with a residual, the norm of their sum and that sum."""
        args = self.normalized_shape, self.weight, self.eps
        if residual is None:
            return rms_norm(x, *args, weight_offset=self.weight_offset)
        return add_rms_norm(x, residual, *args, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return super().extra_repr() + _describe_offset(self.weight_offset)


def _describe_offset(weight_offset: float) -> str:
    return f", weight_offset={weight_offset}" if weight_offset else ""
