"""transformers' experts, over quantised weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_kernels.nn._quantized import QuantizedWeight
from torch_kernels.ops.moe.grouped_gemm import grouped_gemm


def weight_names(module: Any) -> list[str]:
    """None unless the module has the attributes of `use_experts_implementation`."""
    if not {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
        return []
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return names if all(hasattr(module, name) for name in names) else []


def obstacle(module: Any) -> str | None:
    extras = {
        "stored transposed": module.is_transposed,
        "followed by a norm": getattr(module, "has_post_expert_norm", False),
        "spread over several processes": getattr(module, "_is_expert_parallel", False),
    }
    return next((f"its experts are {extra}" for extra, is_so in extras.items() if is_so), None)


def convert(module: Any) -> None:
    if not isinstance(module, QuantizedExperts):
        module.apply_gate = type(module)._apply_gate
        module.__class__ = QuantizedExperts


class QuantizedExperts(nn.Module):
    """It has the attributes of the module that it was."""

    apply_gate: Callable[[nn.Module, Tensor], Tensor]
    act_fn: Callable[[Tensor], Tensor]
    down_proj: QuantizedWeight

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, order = top_k_index.flatten().sort()
        experts = torch.arange(self.down_proj.shape[0], device=chosen.device)
        offsets = (chosen[:, None] <= experts).sum(0)
        rows = hidden_states.index_select(0, order // top_k_index.shape[-1])
        if self.has_gate:
            rows = self.apply_gate(self, self._product("gate_up_proj", rows, offsets))
        else:
            rows = self.act_fn(self._product("up_proj", rows, offsets))
        rows = self._product("down_proj", rows, offsets)
        places = order.scatter(0, order, torch.arange(order.shape[0], device=order.device))
        rows = rows.index_select(0, places)
        weighted = rows.view(*top_k_weights.shape, rows.shape[-1]) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _product(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        if isinstance(weight := getattr(self, name), QuantizedWeight):
            return weight.linear(rows, bias=bias, offsets=offsets)
        return grouped_gemm(rows, weight.mT, offsets, bias)
