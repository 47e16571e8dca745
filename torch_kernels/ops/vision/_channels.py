"""Layouts of `(batch, channels, ...)` tensors."""

import torch
from torch import Tensor


def has_inner_channels(x: Tensor) -> bool:
    """Whether a batch norm's outputs are channels-last for the input `x`."""
    return any(size > 1 for size in x.shape[2:]) and x.stride(1) == 1 and x.shape[1] > 1


def laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor`, or a copy, with the strides that a kernel's output has."""
    # Not through `memory_format`, which vmap refuses and which knows only ranks 4 and 5.
    ordered = tensor.movedim(1, -1) if channels_last else tensor
    # A stride along a size of 1 addresses nothing, but decides the format of the next convolution.
    is_ambiguous = tensor.dim() == 4 and any(
        isinstance(size, int) and size == 1 for size in tensor.shape[1:]
    )
    if ordered.is_contiguous() and not is_ambiguous:
        return tensor
    ordered = ordered.clone(memory_format=torch.contiguous_format)
    return ordered.movedim(-1, 1) if channels_last else ordered


def per_channel(vector: Tensor, rank: int) -> Tensor:
    """A view of `vector` that broadcasts along the channels of a tensor of rank `rank`."""
    return vector[(slice(None), *[None] * (rank - 2))]
