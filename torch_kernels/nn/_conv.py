from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.nn._linear import epilogue
from torch_kernels.nn._plain import is_packed, require_plain
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.vision.conv import conv2d


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `torch_kernels.conv2d`, with an optional fused activation.

    With `residual_first`, the residual that `forward` takes is added before the activation.
    """

    def __init__(
        self,
        *args: Any,
        activation: Activation | None = None,
        residual_first: bool = False,
        **kwargs: Any,
    ) -> None:
        activation_code("Conv2d", activation)  # Report a bad name here, not at the first call.
        super().__init__(*args, **kwargs)
        self.activation, self.residual_first = activation, residual_first

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Conv2d,
        *,
        activation: Activation | None = None,
        residual_first: bool = False,
    ) -> "Conv2d":
        """A layer that shares the parameters of `module`, so optimizers and tied weights hold."""
        require_plain("Conv2d", {"module": module}, torch.nn.Conv2d, Conv2d, activation=activation)
        layer = cls(
            *(module.in_channels, module.out_channels, module.kernel_size),
            *(module.stride, module.padding, module.dilation, module.groups),
            padding_mode=module.padding_mode,
            device="meta",
            activation=activation,
            residual_first=residual_first,
        )
        layer.weight, layer.bias = module.weight, module.bias
        return layer.train(module.training)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(convolution + bias) + residual`, unless `residual_first` is set."""
        weight, padding = self.weight, self.padding
        if is_packed(weight):
            out = self._conv_forward(input, weight, self.bias)
            if residual is not None and self.residual_first:
                out, residual = out + residual, None
            return epilogue(out, self.activation, residual)
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0, 0)
        return conv2d(
            *(input, weight, self.bias, self.stride, padding, self.dilation, self.groups),
            activation=self.activation,
            residual=residual,
            residual_first=self.residual_first,
        )

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        stock: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return stock + fused + ", residual_first=True" * self.residual_first
