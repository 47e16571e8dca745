"""`attention`, which brings whatever SDPA accepts to the one form that the op takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from torch_kernels import _log
from torch_kernels.ops.attention import _multi_head  # noqa: F401 (it registers its op)
from torch_kernels.ops.attention._meaning import UNLIMITED, repeat_heads
from torch_kernels.ops.attention._rows import row

_op = row.op

Window = int | tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    key_lengths: Tensor | None = None,
    window: Window | None = None,
    lower_right: bool = False,
    offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without the work for masked keys.

    A query sees the keys that all of the arguments allow. One that sees none gives zeros.

    Args:
        q: `(batch, heads, queries, head_dim)`, or any other shape that SDPA takes.
        k: `(batch, key_heads, keys, head_dim)`.
        v: `(batch, key_heads, keys, value_dim)`.
        attn_mask: Broadcasts to `(batch, heads, queries, keys)`. Boolean, with True for the keys
            that are seen, or added to the scaled scores.
        dropout_p: The probability of dropping a weight.
        is_causal: A query sees no key past its position.
        scale: By default `head_dim ** -0.5`.
        enable_gqa: Allows any `key_heads` that divides `heads`.
        key_lengths: `(batch,)` integers. The keys from there on are padding.
        window: How far a query sees to the `(left, right)` of its position, with None for no
            limit. One number stands for both.
        lower_right: The last query has the position of the last key before the padding. Otherwise
            query i has position i.
        offsets: `(sequences + 1,)` integers: where each of the packed sequences starts, and where
            the last ends. The operands are then `(tokens, heads, head_dim)`, or have a batch of 1.
        key_offsets: The same for the keys and values, if theirs differ.
        softcap: The scaled scores become `softcap * tanh(scores / softcap)`, before the mask.
        sinks: `(heads,)`: a logit that joins each of a head's softmaxes, and has no value.
    """
    if q.is_nested or k.is_nested or v.is_nested:
        own = key_lengths, window, offsets, key_offsets, softcap, sinks
        if lower_right or any(x is not None for x in own):
            raise ValueError("attention: nested tensors take only the arguments that SDPA has")
        if _log.ENABLED and not torch.compiler.is_compiling():
            _log.log_call(_op, (), "PyTorch (the kernels take no nested tensors)")
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if attn_mask is not None and isinstance(attn_mask, CausalBias):
        if is_causal or lower_right:
            raise ValueError(
                "attention: attn_mask is a CausalBias, which needs is_causal and lower_right unset"
            )
        is_causal, lower_right = True, attn_mask.variant == CausalVariant.LOWER_RIGHT
        attn_mask = None
    options = dropout_p, is_causal, scale
    band = *_reaches(window), lower_right, offsets, key_offsets, softcap or 0.0, sinks
    if offsets is not None and q.dim() == k.dim() == v.dim() == 3:
        q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in (q, k, v))
        packed: Tensor = _op(q, k, v, attn_mask, *options, enable_gqa, key_lengths, *band)
        return packed.squeeze(0).transpose(0, 1)
    if offsets is None and not _has_the_ops_form(q.shape, k.shape, v.shape, enable_gqa):
        return _broadcast_and_attend(q, k, v, attn_mask, options, enable_gqa, key_lengths, band)
    out: Tensor = _op(q, k, v, attn_mask, *options, enable_gqa, key_lengths, *band)
    return out


def _reaches(window: Window | None) -> tuple[int, int]:
    if window is None:
        return UNLIMITED, UNLIMITED
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2 or not all(s is None or (isinstance(s, int) and s >= 0) for s in sides):
        raise ValueError(
            f"attention: window is {window!r}, but must be a number of keys that is at least 0, "
            "or a (left, right) pair of those with None for no limit"
        )
    left, right = sides
    return UNLIMITED if left is None else left, UNLIMITED if right is None else right


def _has_the_ops_form(q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool) -> bool:
    if len(q) != 4 or len(k) != 4 or len(v) != 4:
        return False
    return q[0] == k[0] and k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] != 1 or k[1] == 1)


def _broadcast_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: tuple[Any, ...],
    enable_gqa: bool,
    key_lengths: Tensor | None,
    band: tuple[Any, ...],
) -> Tensor:
    """Joins all the dimensions before the heads into one batch."""
    shapes = list(q.shape), list(k.shape), list(v.shape)
    for name, shape in zip("qkv", shapes, strict=True):
        if len(shape) < 2:
            raise RuntimeError(
                f"attention: {name} has shape {shape}, but needs (..., seq, head_dim)"
            )
    rank = max(q.dim(), k.dim(), v.dim())
    has_heads = rank > 3 or (rank == 3 and enable_gqa)

    def with_heads(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (rank - tensor.dim())]
        return tensor if has_heads else tensor.unsqueeze(-3)

    q, k, v = with_heads(q), with_heads(k), with_heads(v)
    broadcast_end = -3 if enable_gqa else -2
    leading = [_largest(sizes) for sizes in zip(q.shape, k.shape, v.shape, strict=True)][:-2]
    for name, tensor, shape in zip("qkv", (q, k, v), shapes, strict=True):
        if not _broadcasts(tensor.shape[:broadcast_end], leading[: q.dim() + broadcast_end]):
            raise RuntimeError(
                f"attention: {name} has shape {shape}, but needs a batch and heads that broadcast "
                f"with the others' in q {shapes[0]}, k {shapes[1]} and v {shapes[2]}"
            )
    batch, heads = leading[:-1], q.shape[-3] if enable_gqa else leading[-1]

    def joined(tensor: Tensor) -> Tensor:
        return tensor.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *tensor.shape[-3:])

    if mask is not None:
        if mask.dim() > rank or not _broadcasts(with_heads(mask).shape[:-3], batch):
            raise RuntimeError(
                f"attention: attn_mask has shape {list(mask.shape)}, but needs to broadcast to "
                f"the scores of q {shapes[0]} and k {shapes[1]}"
            )
        mask = with_heads(mask)
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(mask.shape[-3:]) if is_shared else joined(mask)
    if key_lengths is not None:
        if list(key_lengths.shape) != batch:
            raise RuntimeError(
                f"attention: key_lengths has shape {list(key_lengths.shape)}, but needs {batch}"
            )
        key_lengths = key_lengths.flatten()

    q, k, v = joined(q).expand(-1, heads, -1, -1), joined(k), joined(v)
    if k.shape[1] != v.shape[1]:
        k, v = _with_equal_heads(k, v, heads)
    out: Tensor = _op(q, k, v, mask, *options, enable_gqa, key_lengths, *band)
    return out.view(*batch, *out.shape[1 if has_heads else 2 :])


def _largest(sizes: Sequence[int]) -> int:
    """The size that the others must broadcast to."""
    return next((size for size in sizes if size != 1), 1)


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    return all(size == 1 or size == needed for size, needed in zip(shape, target, strict=True))


def _with_equal_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    for name, count in (("k", k.shape[1]), ("v", v.shape[1])):
        if count != heads and (count == 0 or heads % count != 0):
            raise RuntimeError(
                f"attention: {name} has {count} heads, but needs a number that divides q's {heads}"
            )
    few, many = min(k.shape[1], v.shape[1]), max(k.shape[1], v.shape[1])
    common = many if few > 0 and many % few == 0 else heads
    return repeat_heads(k, common), repeat_heads(v, common)
