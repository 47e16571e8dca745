"""`decode_attention_`: one new token of each sequence, from its projections to its attention."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._in_place import register_in_place
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.cache.write import rows_from
from torch_kernels.ops.gemv.decode import normalised, widened


def decode_attention_(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    ends: Tensor,
    starts: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> Tensor:
    """Writes `k` and `v` at position `ends - 1`, and attends to the positions from `starts` to it.

    Position p lies in row `p % capacity` of the caches, so only the last `capacity` are seen.
    Whatever other rows hold never reaches the result. A query that sees no key gives zeros.

    Args:
        q: (batch, heads, 1, head size).
        key_cache: (batch, key heads, capacity, head size).
        value_cache: The same.
        ends: int32 or int64, on the same device. One for each sequence, or one for all.
        starts: Likewise, and 0 by default.
        k: (batch, key heads, 1, head size). Without it the caches are only read.
        v: The same.
        cos: (batch or 1, 1, rotated), for q and k, as in `rope` without `interleaved`.
        sin: The same.
        q_norm_weight: (head size,), for an RMSNorm of each head before the rotation.
        k_norm_weight: The same.
        bias: Added to the scores. It broadcasts to (batch, heads, 1, capacity).
        scale: `head size ** -0.5` by default.
        softcap: Unless 0, a scaled score s becomes `softcap * tanh(s / softcap)`.
        eps: Of both norms.
        weight_offset: Added to both norms' weights.
    """
    tensors = ends, starts, k, v, cos, sin, q_norm_weight, k_norm_weight, bias
    out: Tensor = _in_place.op(
        q, key_cache, value_cache, *tensors, scale, softcap, eps, weight_offset
    )
    return out


def _attend(
    write: Any,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    starts: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        return prepared_heads(x, weight, cos, sin, eps, weight_offset)

    last = ends.long() - 1
    if k is not None and v is not None:
        rows = rows_from(last, keys, k)
        keys, values = write(keys, 2, rows, prepared(k, k_norm_weight)), write(values, 2, rows, v)
    batch, key_heads, capacity, size = keys.shape
    slots, last = torch.arange(capacity, device=q.device), last.reshape(-1, 1, 1, 1)
    positions = last - (last - slots) % slots.new_full((), capacity)
    first = 0 if starts is None else starts.long().clamp(min=0).reshape(-1, 1, 1, 1)
    is_seen = positions >= first

    by_key_head = batch, key_heads, q.shape[1] // key_heads
    queries = widened(prepared(q, q_norm_weight)).reshape(*by_key_head, size)
    scores = queries @ torch.where(is_seen.mT, widened(keys), 0).mT
    scores = scores * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.expand(*q.shape[:3], capacity).reshape(*by_key_head, capacity)
    scores = torch.where(is_seen, scores, -torch.inf)
    # A test of their maximum misses such rows in ONNX Runtime's CUDA provider.
    has_keys = (scores != -torch.inf).any(-1, keepdim=True)
    weights = torch.where(has_keys, torch.where(has_keys, scores, 0).softmax(-1), 0)
    out = weights @ torch.where(is_seen.mT, widened(values), 0)
    return keys, values, out.reshape(q.shape).to(q.dtype)


def prepared_heads(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    weight_offset: float,
) -> Tensor:
    """(batch, heads, tokens, head size), normalised if there is a weight, and then rotated."""
    wide = widened(x) if weight is None else normalised(x, weight, eps, weight_offset)
    if cos is not None and sin is not None:
        half, rotated = cos.shape[-1] // 2, cos.shape[-1]
        turned = torch.cat((-wide[..., half:rotated], wide[..., :half]), -1)
        first = wide[..., :rotated] * _per_head(cos) + turned * _per_head(sin)
        wide = first if rotated == x.shape[-1] else torch.cat((first, wide[..., rotated:]), -1)
    return wide.to(x.dtype)


def _per_head(table: Tensor) -> Tensor:
    return table.unsqueeze(1) if table.dim() == 3 else table


def _reference(q: Tensor, key_cache: Tensor, value_cache: Tensor, *args: Any) -> Any:
    keys, values = (
        x.clone(memory_format=torch.contiguous_format) for x in (key_cache, value_cache)
    )
    return _attend(torch.scatter, q, keys, values, *args)


def _write(*args: Any) -> Tensor:
    return _attend(Tensor.scatter_, *args)[2]


def _fake(q: Tensor, key_cache: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (key_cache, key_cache, q))


_row = NativeRow("decode_attention", _reference, is_opaque=True)
register(
    _row, vmap=functools.partial(map_reference, _row), autocast=lambda cast, *args: args, fake=_fake
)
_in_place = register_in_place(_row, _write)
