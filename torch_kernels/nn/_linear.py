from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import is_fwd_grad_enabled
from torch_kernels.nn._plain import has_hooks, is_packed, require_plain
from torch_kernels.ops._core._autograd import is_transformed
from torch_kernels.ops.activation import Activation, activate, activation_code
from torch_kernels.ops.fp8.linear import Precision, check_precision, fp8_linear
from torch_kernels.ops.gemm.linear import linear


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
        options: dict[str, Any] = {"activation": activation, "precision": precision}
        require_plain("Linear", {"module": module}, torch.nn.Linear, Linear, **options)
        sizes = module.in_features, module.out_features
        layer = cls(*sizes, device="meta", **options)
        layer.weight, layer.bias = module.weight, module.bias
        return layer.train(module.training)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """`activation(input @ weight.T + bias) + residual`."""
        weight, bias = self.weight, self.bias
        if is_packed(weight):
            return epilogue(F.linear(input, weight, bias), self.activation, residual)
        if self.precision == "fp8" and not is_for_gradients(input, weight, bias, residual):
            code = activation_code("Linear", self.activation)
            return fp8_linear(input, weight, bias, residual, code)
        return linear(input, weight, bias, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        precision = f", precision={self.precision!r}" if self.precision else ""
        return super().extra_repr() + fused + precision


def is_for_gradients(*tensors: Tensor | None) -> bool:
    # `is_differentiating`, in a form that Dynamo can trace.
    is_trained = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if (is_trained and torch.is_grad_enabled()) or is_transformed():
        return True
    # An autograd Function's forward turns this mode off. A reentrant checkpoint makes its first
    # pass there, which must agree with the second.
    return not torch.compiler.is_compiling() and not (
        is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def epilogue(product: Tensor, activation: Activation | None, residual: Tensor | None) -> Tensor:
    """What our ops fuse, for a product that they cannot compute."""
    out = activate(product, activation_code("Linear", activation))
    return out if residual is None else out + residual


def parameters_of(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias of a module's child. None if it has to be called.

    Adapters, hooks and quantisation may come at any time, so this runs in every call. It reads
    `_parameters` first, which takes a fraction of the time of `Module.__getattr__`.
    """
    forward, found = type(layer).forward, layer._parameters
    is_ours = forward is Linear.forward and not (layer.activation or layer.precision)
    if not (is_ours or forward is torch.nn.Linear.forward) or "forward" in layer.__dict__:
        return None
    if has_hooks(layer):
        return None
    if "weight" in found and "bias" in found:
        weight, bias = found["weight"], found["bias"]
    else:
        weight, bias = layer.weight, layer.bias
    return None if is_packed(weight) else (weight, bias)
