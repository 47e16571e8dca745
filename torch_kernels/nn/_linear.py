from collections.abc import Mapping

import torch
from torch import Tensor

from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `torch_kernels.linear`, with an optional fused activation."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        activation_code("Linear", activation)  # Report a bad name here, not at the first call.
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    @classmethod
    def from_torch(
        cls, module: torch.nn.Linear, *, activation: Activation | None = None
    ) -> "Linear":
        """A layer that shares the parameters of `module`, so optimizers and tied weights hold."""
        layer = cls(module.in_features, module.out_features, device="meta", activation=activation)
        layer.weight, layer.bias = module.weight, module.bias
        return layer.train(module.training)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(input @ weight.T + bias) + residual`."""
        return linear(input, self.weight, self.bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + fused


def require_plain_linear(owner: str, layers: Mapping[str, torch.nn.Module]) -> None:
    """Refuses a layer that computes more than its weight and bias say, as an adapter does."""
    for name, layer in layers.items():
        is_ours = type(layer).forward is Linear.forward and layer.activation is None
        if not (is_ours or type(layer).forward is torch.nn.Linear.forward):
            raise TypeError(
                f"{owner}: {name} is a {type(layer).__name__} that computes more than a linear "
                "layer, but only its weight and bias would be used"
            )
