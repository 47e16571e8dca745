"""`place_tokens` and `cached_attention`: one graph for a decoder's prompt and its steps."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._in_place import register_in_place
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.attention._meaning import Call, attend
from torch_kernels.ops.attention._multi_head import merge_heads
from torch_kernels.ops.cache.attend import prepared_heads


def place_tokens(
    input_ids: Tensor, attention_mask: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where a batch's new tokens go, in a cache that has a row for each real token.

    Args:
        input_ids: (batch, count), int64.
        attention_mask: (batch, length), int64, and 0 for padding. Its last columns are those of
            `input_ids`. If it is as long as the cache, columns of zeros may follow them.
        cache: (batch, heads, capacity, head size). Only its shape counts.

    Returns:
        tokens: `input_ids` with the real ones last, after zeros.
        positions: Of those, which are also their rows in the cache.
        spans: (batch, 2), the first of those rows and the one after the last. A sequence without a
            real token gets one row too, which its next token overwrites.
        places: For each of `input_ids`, its index in the flattened `tokens`.
    """
    out: tuple[Tensor, Tensor, Tensor, Tensor] = _place.op(input_ids, attention_mask, cache)
    return out


def cached_attention(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    spans: Tensor,
    mask: Tensor | None = None,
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
    window: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches with the new keys and values, and each token's causal attention over them.

    The arguments that are not listed are those of `decode_attention_`, with a row for each token.

    Args:
        qkv: (batch, count, (heads + 2 * key heads) * head size), the projections side by side.
        key_cache: (batch, key heads, capacity, head size).
        value_cache: The same.
        spans: As `place_tokens` gives them. The last tokens of a sequence are written to those
            rows, and the last of all attends up to the last row. Later rows are never read.
        mask: (batch, length). The caches grow to its length, by rows of zeros.
        window: Unless 0, the most keys that a token sees.
    """
    tensors = cos, sin, q_norm_weight, k_norm_weight, bias
    options = scale, softcap, eps, weight_offset, window
    out: tuple[Tensor, Tensor, Tensor] = _row.op(
        qkv, key_cache, value_cache, spans, mask, *tensors, *options
    )
    return out


def _place_reference(input_ids: Tensor, mask: Tensor, cache: Tensor) -> tuple[Tensor, ...]:
    (batch, count), length = input_ids.shape, mask.shape[1]
    columns, steps = (torch.arange(size, device=mask.device) for size in (length, count))
    real = (mask != 0).long()

    def number(size: int) -> Tensor:
        return mask.new_full((1,), size)

    last = ((columns + 1) * (real.sum(0) > 0)).amax(0, keepdim=True).maximum(number(count))
    end = last.where(number(length) == number(cache.shape[2]), number(length))
    new = real.index_select(1, end - number(count) + steps)
    added, before = new.sum(1, keepdim=True), new.cumsum(1) - new
    first, stored = real.sum(1, keepdim=True) - added, added.clamp(min=1)
    places = torch.where(new > 0, number(count) - added + before, steps - before)
    return (
        input_ids.contiguous().scatter(1, places, input_ids * new),
        first + (steps - number(count) + stored).clamp(min=0),
        torch.cat([first, first + stored], 1),
        places + torch.arange(batch, device=mask.device).unsqueeze(1) * number(count),
    )


def _capacity(cache: Tensor, mask: Tensor | None) -> Any:
    return cache.shape[2] if mask is None else torch.sym_max(cache.shape[2], mask.shape[1])


def _with_rows(cache: Tensor, new: Tensor, spans: Tensor, capacity: int) -> Tensor:
    batch, heads, past, size = cache.shape
    sources = torch.cat([new.new_zeros((batch, heads, 1, size)), new, cache], 2)
    rows, count = torch.arange(capacity, device=cache.device), spans.new_full((1,), new.shape[2])
    first, end = spans[:, :1, None], spans[:, 1:, None]
    token = rows - end + count
    kept = (1 + count + rows) * (rows < spans.new_full((1,), past))
    index = torch.where((rows >= first) & (rows < end) & (token >= 0), 1 + token, kept)
    sheets = torch.arange(batch * heads, device=cache.device).view(batch, heads, 1)
    index = index + sheets * spans.new_full((1,), sources.shape[2])
    return sources.flatten(0, 2)[index]


def _reference(
    qkv: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    spans: Tensor,
    mask: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    window: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    _, key_heads, _, size = key_cache.shape
    heads = qkv.reshape(*qkv.shape[:2], qkv.shape[2] // size, size).transpose(1, 2)
    q, k, v = (
        heads[:, : -2 * key_heads],
        heads[:, -2 * key_heads : -key_heads],
        heads[:, -key_heads:],
    )
    q, k = (
        prepared_heads(x, weight, cos, sin, eps, weight_offset)
        for x, weight in ((q, q_norm_weight), (k, k_norm_weight))
    )
    capacity = _capacity(key_cache, mask)
    keys, values = (_with_rows(*x, spans, capacity) for x in ((key_cache, k), (value_cache, v)))
    seen: dict[str, Any] = {"key_lengths": spans[:, 1], "window_left": window - 1}
    call = Call(
        q, keys, values, bias, 0.0, True, scale, True, lower_right=True, softcap=softcap, **seen
    )
    return keys, values, merge_heads(attend(call))


def _write(qkv: Tensor, key_cache: Tensor, value_cache: Tensor, *args: Any) -> Tensor:
    keys, values, out = _reference(qkv, key_cache, value_cache, *args)
    key_cache.copy_(keys)
    value_cache.copy_(values)
    return out


def _fake(
    qkv: Tensor, cache: Tensor, values: Tensor, spans: Tensor, mask: Any = None, *args: Any
) -> tuple[Tensor, ...]:
    batch, key_heads, _, size = cache.shape
    grown = batch, key_heads, _capacity(cache, mask), size
    columns = qkv.shape[2] - 2 * key_heads * size
    return tuple(map(qkv.new_empty, (grown, grown, (*qkv.shape[:2], columns))))


def _place_fake(input_ids: Tensor, *args: Tensor) -> tuple[Tensor, ...]:
    shape = input_ids.shape
    return tuple(map(input_ids.new_empty, (shape, shape, (shape[0], 2), shape)))


_place = NativeRow("place_tokens", _place_reference)
register(_place, vmap=functools.partial(map_reference, _place), fake=_place_fake)
_row = NativeRow("cached_attention", _reference, is_opaque=True)
register(
    _row, vmap=functools.partial(map_reference, _row), autocast=lambda cast, *args: args, fake=_fake
)
in_place_row = register_in_place(_row, _write)
