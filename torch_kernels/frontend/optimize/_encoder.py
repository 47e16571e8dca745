"""PyTorch's fast path for transformer layers: it is one opaque op, so it is off in our calls.

On it, `nn.TransformerEncoder` skips the padded positions and returns zeros there. So must we.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _FastPath:
    is_hidden = False  # Rather than turned off by the user.


def has_fast_path(model: nn.Module) -> bool:
    return any(isinstance(module, nn.MultiheadAttention) for module in model.modules())


def hide_fast_path(is_hidden: bool) -> None:
    _FastPath.is_hidden = is_hidden
    torch.backends.mha.set_fastpath_enabled(not is_hidden)


def with_padding_cleared(
    encoder: Any,
    output: Tensor,
    /,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    """The `output` of a call with those arguments, as the fast path would have given it."""
    if src_key_padding_mask is None or mask is not None or not _skips_padding(encoder, src):
        return output
    is_padding = src_key_padding_mask.bool()
    is_at_the_end = (is_padding[:, 1:] | ~is_padding[:, :-1]).all()
    cleared = output.new_zeros(1, 1, output.shape[-1])
    if encoder.norm is not None:
        cleared = encoder.norm(cleared)
    return torch.where((is_padding & is_at_the_end).unsqueeze(-1), cleared, output)


def _skips_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    if not _FastPath.is_hidden or not getattr(encoder, "use_nested_tensor", False):
        return False
    first = encoder.layers[0]
    if first.training or src.dim() != 3 or torch.is_autocast_enabled():
        return False
    tensors = src, *first.parameters()
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
