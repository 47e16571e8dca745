from collections.abc import Mapping

import torch
from torch import Tensor

from torch_kernels.ops._autograd import is_transformed
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.fp8_linear import Precision, check_precision, fp8_linear
from torch_kernels.ops.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `torch_kernels.linear`, with an optional fused activation.

    With `precision="fp8"`, calls that need no gradient multiply in FP8.
    """

    precision: Precision | None = None  # For layers that were pickled without one.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        precision: Precision | None = None,
    ) -> None:
        activation_code("Linear", activation)  # Report a bad name here, not at the first call.
        check_precision("Linear", precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.precision = activation, precision

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Linear,
        *,
        activation: Activation | None = None,
        precision: Precision | None = None,
    ) -> "Linear":
        """A layer that shares the parameters of `module`, so optimizers and tied weights hold."""
        sizes = module.in_features, module.out_features
        layer = cls(*sizes, device="meta", activation=activation, precision=precision)
        layer.weight, layer.bias = module.weight, module.bias
        return layer.train(module.training)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(input @ weight.T + bias) + residual`."""
        weight, bias = self.weight, self.bias
        if self.precision == "fp8" and not _needs_gradients(input, weight, bias, residual):
            code = activation_code("Linear", self.activation)
            return fp8_linear(input, weight, bias, residual, code)
        return linear(input, weight, bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        precision = f", precision={self.precision!r}" if self.precision else ""
        return super().extra_repr() + fused + precision


def _needs_gradients(*tensors: Tensor | None) -> bool:
    # `is_differentiating`, in a form that Dynamo can trace.
    is_trained = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return (is_trained and torch.is_grad_enabled()) or is_transformed()


def require_plain_linear(owner: str, layers: Mapping[str, torch.nn.Module]) -> None:
    """Refuses a layer that computes more than its weight and bias say, as an adapter does."""
    for name, layer in layers.items():
        is_ours = type(layer).forward is Linear.forward and not (
            layer.activation or layer.precision
        )
        if not (is_ours or type(layer).forward is torch.nn.Linear.forward):
            raise TypeError(
                f"{owner}: {name} is a {type(layer).__name__} that computes more than a linear "
                "layer, but only its weight and bias would be used"
            )
