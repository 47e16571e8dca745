"""Keeps a fused activation from being lost when a tool rebuilds our layer from its parameters."""

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from torch_kernels.nn._linear import Linear
from torch_kernels.ops.activation import Activation, activate, activation_code


class FusedActivation(torch.nn.Module):
    """A child that our batch norms never call. `convert_sync_batchnorm` keeps a norm's children."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return activate(input, activation_code("FusedActivation", self.activation))

    def extra_repr(self) -> str:
        return repr(self.activation)


def _apply_activation(norm: torch.nn.Module, inputs: object, output: Tensor) -> Tensor:
    activated: Tensor = norm.get_submodule("fused_activation")(output)
    return activated


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(child, FusedActivation) and isinstance(parent, torch.nn.SyncBatchNorm):
        if name not in parent._modules:
            parent.register_forward_hook(_apply_activation)
    elif _drops_activation(old := parent._modules.get(name), child):
        raise TypeError(
            f"{name} is a {old}, and the {type(child).__name__} that is to replace it would lose "
            "its activation. Make that a module of its own."
        )


def _drops_activation(old: torch.nn.Module | None, new: torch.nn.Module | None) -> bool:
    """As when torchao swaps in its subclass of `torch.nn.Linear`, for QAT or FP8 training."""
    if not isinstance(old, Linear) or not old.activation or not isinstance(new, torch.nn.Linear):
        return False
    is_foreign = type(new) is not torch.nn.Linear and not isinstance(new, Linear)
    return is_foreign and new._parameters.get("weight") is old.weight and old not in new.modules()


register_module_module_registration_hook(_on_new_child)
