"""Whether a layer computes just what its parameters say, so that an op can take its place."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# The methods through which a subclass can change what a layer computes.
_COMPUTING = ("__call__", "_call_impl", "forward", "_conv_forward")
# The options of our own layers that do.
_FUSED = ("activation", "precision", "weight_offset")


def is_packed(weight: Tensor) -> bool:
    """Whether it is a subclass that wraps another format, as torchao's do. They know `F.linear`."""
    kind = type(weight)
    if kind is torch.nn.Parameter:
        return False
    return hasattr(kind, "__tensor_flatten__") and not hasattr(kind, "placements")


def has_hooks(layer: torch.nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def require_class(
    owner: str,
    layers: Mapping[str, Any],
    stock: type[torch.nn.Module],
    ours: type[torch.nn.Module],
    **options: Any,
) -> None:
    """Raises unless the class of each layer computes as `stock`, or as `ours` with `options`."""
    for name, layer in layers.items():
        is_ours = _computes_as(layer, ours) and all(
            getattr(layer, each, None) in (None, 0, options.get(each)) for each in _FUSED
        )
        if not is_ours and not _computes_as(layer, stock):
            raise TypeError(
                f"{owner}: {name} is a {type(layer).__name__} that computes more than PyTorch's "
                f"{stock.__name__.lstrip('_')}, or something else. Only its parameters would be "
                "used."
            )


def require_plain(
    owner: str,
    layers: Mapping[str, Any],
    stock: type[torch.nn.Module],
    ours: type[torch.nn.Module],
    **options: Any,
) -> None:
    """As `require_class`, for layers of which nothing but the tensors is kept."""
    require_class(owner, layers, stock, ours, **options)
    for name, layer in layers.items():
        tensors = (each for each in ("weight", "bias") if hasattr(layer, each))
        extras = {
            "hooks": has_hooks(layer),
            "a forward of its own": not vars(layer).keys().isdisjoint(_COMPUTING),
            "a computed weight or bias": any(each not in layer._parameters for each in tensors),
        }
        if found := [extra for extra, is_there in extras.items() if is_there]:
            raise TypeError(f"{owner}: {name} has {' and '.join(found)}, which would be lost")


def _computes_as(layer: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    return all(getattr(type(layer), name, None) is getattr(kind, name, None) for name in _COMPUTING)
