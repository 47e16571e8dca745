from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_kernels.nn._linear import Linear, parameters_of
from torch_kernels.nn._plain import require_class
from torch_kernels.ops.gemm.multi_linear import multi_linear

_Value = TypeVar("_Value")


class MultiLinear(torch.nn.Module):
    """Linear layers that share an input, on `torch_kernels.multi_linear`.

    The children are named by the keys of `out_features`, or `0`, `1`, ... if it has none.
    """

    def __init__(
        self,
        in_features: int,
        out_features: Mapping[str, int] | Iterable[int],
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in _named(out_features).items():
            self.add_module(name, torch.nn.Linear(in_features, size, bias, device, dtype))

    @classmethod
    def from_torch(
        cls, layers: Mapping[str, torch.nn.Linear] | Iterable[torch.nn.Linear]
    ) -> "MultiLinear":
        """A module made of these very layers, so optimizers and tied weights hold."""
        named = _named(layers)
        require_class("MultiLinear", named, torch.nn.Linear, Linear)
        module = cls(0, ()).train(all(layer.training for layer in named.values()))
        for name, layer in named.items():
            module.add_module(name, layer)
        return module

    def forward(self, input: Tensor) -> list[Tensor]:
        """Each layer's output, in order."""
        # `children()` would list a layer that is used twice only once.
        layers: list[Any] = list(self._modules.values())
        found = [each for each in map(parameters_of, layers) if each is not None]
        if len(found) < len(layers):
            return [layer(input) for layer in layers]
        return multi_linear(input, [weight for weight, _ in found], [bias for _, bias in found])


def _named(values: Mapping[str, _Value] | Iterable[_Value]) -> dict[str, _Value]:
    if isinstance(values, Mapping):
        return dict(values)
    return {str(index): value for index, value in enumerate(values)}
