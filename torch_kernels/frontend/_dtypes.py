"""A model in another dtype, as loading it in that dtype would give."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def new_dtypes(model: nn.Module, dtype: torch.dtype) -> dict[int, torch.dtype]:
    """By the id of each tensor that takes it."""
    kept = {"inv_freq", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())}
    if dtype == torch.float16:  # They would overflow.
        kept.update(getattr(model, "_keep_in_fp32_modules", None) or ())

    def keeps_precision(name: str) -> bool:
        return name.endswith("inv_freq") or not kept.isdisjoint(name.split("."))

    is_stock = hasattr(model, "_keep_in_fp32_modules")
    return {
        id(tensor): dtype
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_floating_point() and tensor.element_size() > 1
        if not (is_stock and keeps_precision(name) and tensor.dtype == torch.float32)
    }


def converted(
    model: nn.Module, dtypes: Mapping[int, torch.dtype], device: str | None = None
) -> nn.Module:
    """A copy, which shares the parameters that stay as they are."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device=device, dtype=dtypes.get(id(tensor)))

    # Given to deepcopy as already copied, so the weights never exist twice in their old dtype.
    copies: dict[int, Any] = {id(buffer): convert(buffer).clone() for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = nn.Parameter(convert(weight), weight.requires_grad)
    return copy.deepcopy(model, copies)
