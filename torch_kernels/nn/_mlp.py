import torch
from torch import Tensor

from torch_kernels.nn._linear import require_plain_linear
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.gated_mlp import gated_mlp
from torch_kernels.ops.mlp import mlp


class MLP(torch.nn.Module):
    """`fc2(activation(fc1(input))) + residual` on `torch_kernels.mlp`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = "gelu",
    ) -> None:
        activation_code("MLP", activation)  # Report a bad name here, not at the first call.
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.fc1 = torch.nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = torch.nn.Linear(hidden_features, out_features, bias, device, dtype)
        self.activation = activation

    @classmethod
    def from_torch(
        cls, fc1: torch.nn.Linear, fc2: torch.nn.Linear, *, activation: Activation | None = "gelu"
    ) -> "MLP":
        """A module made of these very layers, so optimizers and tied weights hold."""
        require_plain_linear("MLP", {"fc1": fc1, "fc2": fc2})
        module = cls(1, 1, device="meta", activation=activation).train(fc1.training)
        module.fc1, module.fc2 = fc1, fc2
        return module

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        return mlp(input, fc1.weight, fc1.bias, fc2.weight, fc2.bias, self.activation, residual)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(input)) * up_proj(input)) + residual`, with Llama's keys."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = "silu",
    ) -> None:
        activation_code("GatedMLP", activation)  # Report a bad name here, not at the first call.
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.gate_proj = torch.nn.Linear(in_features, hidden_features, False, device, dtype)
        self.up_proj = torch.nn.Linear(in_features, hidden_features, False, device, dtype)
        self.down_proj = torch.nn.Linear(hidden_features, out_features, False, device, dtype)
        self.activation = activation

    @classmethod
    def from_torch(
        cls,
        gate_proj: torch.nn.Linear,
        up_proj: torch.nn.Linear,
        down_proj: torch.nn.Linear,
        *,
        activation: Activation | None = "silu",
    ) -> "GatedMLP":
        """A module made of these very layers, so optimizers and tied weights hold."""
        layers = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        require_plain_linear("GatedMLP", layers)
        module = cls(1, 1, device="meta", activation=activation).train(gate_proj.training)
        for name, layer in layers.items():
            if layer.bias is not None:
                raise ValueError(f"GatedMLP: {name} has a bias, but needs to have none")
            module.add_module(name, layer)
        return module

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        weights = self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight
        return gated_mlp(input, *weights, self.activation, residual)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
