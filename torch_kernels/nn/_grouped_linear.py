from collections.abc import Iterable

import torch
from torch import Tensor

from torch_kernels.nn._linear import Linear
from torch_kernels.nn._plain import is_packed, require_plain
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.moe.grouped_gemm import grouped_gemm


class GroupedLinear(torch.nn.Module):
    """A linear layer for each group of rows, on `torch_kernels.grouped_gemm`.

    `weight[g]` and `bias[g]` have the shapes and the initial distribution of a `torch.nn.Linear`'s.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
    ) -> None:
        activation_code("GroupedLinear", activation)  # Report a bad name here, not at a call.
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        self.activation = activation
        weight = torch.empty(num_groups, out_features, in_features, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias: torch.nn.Parameter | None
        self.register_parameter(
            "bias", torch.nn.Parameter(weight.new_empty(weight.shape[:2])) if bias else None
        )
        self.reset_parameters()

    @classmethod
    def from_torch(
        cls, modules: Iterable[torch.nn.Linear], *, activation: Activation | None = None
    ) -> "GroupedLinear":
        """A layer with stacked copies of the parameters of `modules`, which are all alike."""
        modules = list(modules)
        named = {f"layer {i}": module for i, module in enumerate(modules)}
        require_plain("GroupedLinear", named, torch.nn.Linear, Linear, activation=activation)
        if any(is_packed(module.weight) for module in modules):
            raise TypeError(
                "GroupedLinear: a layer has a quantised weight, which cannot be stacked"
            )
        kinds = {(m.weight.shape, m.weight.dtype, m.bias is None) for m in modules}
        if len(kinds) != 1:
            raise ValueError(
                "GroupedLinear: from_torch needs one or more layers of the same sizes and dtype, "
                "all with a bias or all without"
            )
        first = modules[0]
        sizes = len(modules), first.in_features, first.out_features
        layer = cls(*sizes, bias=False, device="meta", activation=activation)
        for name in ("weight", "bias") if first.bias is not None else ("weight",):
            parts = [getattr(module, name) for module in modules]
            is_trained = any(part.requires_grad for part in parts)
            setattr(layer, name, torch.nn.Parameter(torch.stack(parts).detach(), is_trained))
        return layer.train(first.training)

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5 if self.in_features else 0.0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offsets: Tensor) -> Tensor:
        """Applies layer g to the rows of `input` from `offsets[g - 1]` up to `offsets[g]`."""
        return grouped_gemm(input, self.weight.mT, offsets, self.bias, self.activation)

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        return (
            f"num_groups={self.num_groups}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}{fused}"
        )
