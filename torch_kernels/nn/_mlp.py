import torch
from torch import Tensor

from torch_kernels.nn._linear import Linear, epilogue, parameters_of
from torch_kernels.nn._plain import require_class
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.gemm.gated_mlp import gated_mlp
from torch_kernels.ops.gemm.mlp import mlp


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
        require_class("MLP", {"fc1": fc1, "fc2": fc2}, torch.nn.Linear, Linear)
        module = cls(1, 1, device="meta", activation=activation).train(fc1.training)
        module.fc1, module.fc2 = fc1, fc2
        return module

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        first, second = parameters_of(fc1), parameters_of(fc2)
        if first is None or second is None:
            return epilogue(fc2(epilogue(fc1(input), self.activation, None)), None, residual)
        return mlp(input, *first, *second, self.activation, residual)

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
        bias: bool = False,
    ) -> None:
        activation_code("GatedMLP", activation)  # Report a bad name here, not at the first call.
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.gate_proj = torch.nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = torch.nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = torch.nn.Linear(hidden_features, out_features, bias, device, dtype)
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
        require_class("GatedMLP", layers, torch.nn.Linear, Linear)
        module = cls(1, 1, device="meta", activation=activation).train(gate_proj.training)
        for name, layer in layers.items():
            module.add_module(name, layer)
        return module

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        first, second, third = parameters_of(gate), parameters_of(up), parameters_of(down)
        if first is None or second is None or third is None:
            hidden = epilogue(gate(input), self.activation, None) * up(input)
            return epilogue(down(hidden), None, residual)
        biases = {"b_gate": first[1], "b_up": second[1], "b_down": third[1]}
        return gated_mlp(input, first[0], second[0], third[0], self.activation, residual, **biases)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
