"""Attention and the norms, in forms that are accurate and that fuse well."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's own form rounds q and k to scale them, and always looks for rows with no key."""
    wide = torch.promote_types(q.dtype, torch.float32)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif attn_mask.dtype == torch.bool:
        weights = aten._safe_softmax(scores.where(attn_mask, -math.inf), -1)
    else:
        weights = aten._safe_softmax(scores + attn_mask, -1)
    weights = torch.dropout(weights, dropout_p, True) if dropout_p else weights
    return (weights @ v.to(wide)).to(q.dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As arithmetic that fuses into a convolution, with a scale that is folded to a constant."""
    wide = torch.promote_types(x.dtype, torch.float32)

    def per_channel(vector: Tensor) -> Tensor:
        return vector.to(wide).view(-1, *[1] * (x.dim() - 2))

    scale = (per_channel(variance) + eps).rsqrt()
    scale = scale if weight is None else scale * per_channel(weight)
    out = (x.to(wide) - per_channel(mean)) * scale
    out = out if bias is None else out + per_channel(bias)
    return out.to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """In two passes, because a difference of squares cancels."""
    dims = list(range(x.dim() - len(shape), x.dim()))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # Summing offsets from each row's first element keeps a large mean from costing accuracy.
    first = wide
    for dim in dims:
        first = aten.slice(first, dim, 0, 1)
    offset = (wide - first).sum(dims, keepdim=True) / math.prod(shape)
    centred = wide - first - offset
    scale = ((centred * centred).sum(dims, keepdim=True) / math.prod(shape) + eps).rsqrt()
    out = centred * scale
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.to(x.dtype), first + offset, scale


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """PyTorch's own form depends on the device that the model is traced on."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide * wide).sum(list(range(x.dim() - len(shape), x.dim())), keepdim=True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    out = wide * (squares / math.prod(shape) + eps).rsqrt()
    return (out if weight is None else out * weight).to(x.dtype)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, channels, area, groups, eps = options
    size, per_channel = channels // groups * area, (channels, *[1] * (x.dim() - 2))
    wide = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(batch, groups, size)
    out, mean, scale = _layer_norm(wide, [size], None, None, eps)
    out = out.view(x.shape)
    out = out if weight is None else out * weight.view(per_channel)
    out = out if bias is None else out + bias.view(per_channel)
    return out.to(x.dtype), mean.squeeze(2).to(x.dtype), scale.squeeze(2).to(x.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
    aten.scaled_dot_product_attention.default: _attention,
}
