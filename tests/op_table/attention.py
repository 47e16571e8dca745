"""Attention."""

import contextlib
import contextvars
import math

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.op_table.base import Op

_MATH_ONLY = contextvars.ContextVar("math_only", default=False)


def hidden_by_position(q, k, causal, lengths, left, right, lower_right):
    """Which keys the bounds hide, as a boolean (batch or 1, 1, queries, keys)."""
    queries, keys = q.shape[2], k.shape[2]
    ends = torch.full((1,), keys, device=q.device) if lengths is None else lengths.clamp(0, keys)
    ends = ends.view(-1, 1, 1, 1)
    columns = torch.arange(keys, device=q.device)
    ahead = columns - torch.arange(queries, device=q.device).view(-1, 1)
    if lower_right:
        ahead = ahead - (ends - queries)
    hidden = (columns >= ends).expand(-1, 1, queries, keys)
    if causal:
        hidden = hidden | (ahead > 0)
    if left >= 0:
        hidden = hidden | (ahead < -left)
    if right >= 0:
        hidden = hidden | (ahead > right)
    return hidden


def hidden_when_packed(q, k, causal, band, offsets, key_offsets):
    def spans(given, rows):
        ends = given.clamp(0, rows).cummax(0).values.tolist()
        return map(slice, ends, ends[1:])

    hidden = torch.ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    of_keys = spans(offsets if key_offsets is None else key_offsets, k.shape[2])
    for rows, keys in zip(spans(offsets, q.shape[2]), of_keys, strict=True):
        hidden[:, :, rows, keys] = hidden_by_position(
            q[:, :, rows], k[:, :, keys], causal, None, *band
        )
    return hidden


def whole_bias(
    q, k, mask, causal, lengths, left, right, lower_right, offsets=None, key_offsets=None
):
    """All that a call adds to its scaled scores."""
    if offsets is None:
        hidden = hidden_by_position(q, k, causal, lengths, left, right, lower_right)
    else:
        hidden = hidden_when_packed(q, k, causal, (left, right, lower_right), offsets, key_offsets)
    if mask is not None and mask.dtype == torch.bool:
        hidden, mask = hidden | ~mask, None
    return torch.where(hidden, -math.inf, q.new_zeros(()) if mask is None else mask)


def per_query_head(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _sdpa(q, k, v, bias, scale, causal):
    # The fused kernels have neither second derivatives nor tangents.
    is_plain = q.dtype == torch.float64 or forward_ad._current_level >= 0 or _MATH_ONLY.get()
    is_plain = is_plain or torch._C._are_functorch_transforms_active() or 0 in k.shape
    if is_plain or (bias is not None and q.is_cuda and bias.dtype != q.dtype):
        backends = [SDPBackend.MATH]
    else:
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    # On the CPU, a scale that is not positive turns the causal mask into NaNs.
    if scale is not None and scale <= 0:
        q, scale = q * scale, 1.0
    # The fused kernels fault on rows that are not aligned.
    q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    with sdpa_kernel(backends):
        return F.scaled_dot_product_attention(
            q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )


def pytorch_attention(q, k, v, scale=None, causal=False):
    return _sdpa(q, k, v, None, scale, causal)


def _spelled_out(q, k, v, bias, scale, softcap, sinks):
    """As transformers has it for Gemma 2 and gpt-oss."""
    scores = q @ per_query_head(k, q).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    is_empty = bias.isneginf().all(-1, keepdim=True)
    scores = scores + bias.masked_fill(is_empty, 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].to(q.dtype)
    return (weights @ per_query_head(v, q)).masked_fill(is_empty, 0)


def pytorch_masked_attention(
    q,
    k,
    v,
    mask=None,
    dropout_p=0.0,
    causal=False,
    scale=None,
    enable_gqa=False,
    lengths=None,
    left=-1,
    right=-1,
    lower_right=False,
    offsets=None,
    key_offsets=None,
    softcap=0.0,
    sinks=None,
    seed=None,
):
    assert dropout_p == 0
    if softcap or sinks is not None:
        band = left, right, lower_right, offsets, key_offsets
        return _spelled_out(
            q, k, v, whole_bias(q, k, mask, causal, lengths, *band), scale, softcap, sinks
        )
    if (
        mask is None
        and lengths is None
        and offsets is None
        and left == right == -1
        and not lower_right
    ):
        return pytorch_attention(q, k, v, scale, causal)
    bias = whole_bias(q, k, mask, causal, lengths, left, right, lower_right, offsets, key_offsets)
    if q.is_cuda:  # No fused kernel there takes both groups and a mask.
        k, v = per_query_head(k, q), per_query_head(v, q)
    is_empty = bias.isneginf().all(-1, keepdim=True)
    out = _sdpa(q, k, v, bias.masked_fill(is_empty, 0).contiguous(), scale, False)
    return out.masked_fill(is_empty, 0)


def pytorch_multi_head_attention(
    q, k, v, heads, key_heads, mask=None, causal=False, scale=None, *bounds
):
    q, k, v = (
        x.unflatten(2, (count, x.shape[2] // count)).transpose(1, 2)
        for x, count in ((q, heads), (k, key_heads), (v, key_heads))
    )
    out = pytorch_masked_attention(q, k, v, mask, 0.0, causal, scale, True, *bounds)
    return out.transpose(1, 2).flatten(2)


def _widened(*tensors):
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _products(q, k, causal, lengths):
    wide_q, wide_k = _widened(q, per_query_head(k, q))
    hidden = hidden_by_position(q, k, causal, lengths, -1, -1, False)
    return (wide_q @ wide_k.mT).masked_fill(hidden, -math.inf)


def pytorch_attention_forward(q, k, v, mask, dropout_p, causal, scale, enable_gqa, lengths=None):
    """For one block of keys, where the kernel's reference is the largest product; and no mask."""
    products = _products(q, k, causal, lengths)
    reference = products.amax(-1, keepdim=True)
    log_sum = ((products - reference) * scale).logsumexp(-1, keepdim=True) / math.log(2)
    weights = (products * scale).softmax(-1).to(q.dtype).to(products.dtype)
    out = weights @ per_query_head(v, q).to(products.dtype)
    return out.to(q.dtype), torch.cat([reference, log_sum], -1)


def gradients_from_weights(grad, out, weights, q, k, v, scale, gains=1, slopes=1):
    """As a flash kernel has them: the operands of every product are rounded to q's dtype.

    `gains` are dropout's, and `slopes` a cap's. The last gradient is that of the scores.
    """

    def rounded(x):
        return x.to(q.dtype).to(x.dtype)

    def per_key_head(x):
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    grad, out, wide_q, wide_k, wide_v = _widened(
        grad, out, q, per_query_head(k, q), per_query_head(v, q)
    )
    grad_scores = weights * (grad @ wide_v.mT * gains - (grad * out).sum(-1, keepdim=True))
    grad_products = rounded(grad_scores * slopes)
    return (
        (grad_products @ wide_k * scale).to(q.dtype),
        per_key_head(grad_products.mT @ wide_q * scale).to(q.dtype),
        per_key_head(rounded(weights * gains).mT @ grad).to(q.dtype),
        grad_scores,
    )


def pytorch_attention_backward(grad, out, statistics, *args):
    """For calls that want every gradient, and have no mask, lengths or window."""
    q, k, v, _, _, causal, scale = args[2:9]
    reference, log_sum = statistics.split(1, -1)
    exponents = (_products(q, k, causal, None) - reference) * scale - log_sum * math.log(2)
    *found, _ = gradients_from_weights(grad, out, exponents.exp(), q, k, v, scale)
    return *found, statistics.new_empty(0)


@contextlib.contextmanager
def twice_differentiable():
    """Makes the counterparts use only kernels that have second derivatives."""
    token = _MATH_ONLY.set(True)
    try:
        yield
    finally:
        _MATH_ONLY.reset(token)


def _qkv(t, batch, heads, key_heads, queries, keys, head_size, value_head_size=None):
    k_shape = batch, key_heads, keys
    return (
        t(batch, heads, queries, head_size),
        t(*k_shape, head_size),
        t(*k_shape, value_head_size or head_size),
    )


ATTENTION_SAMPLES = {
    "plain": lambda t: _qkv(t, 1, 2, 2, 128, 256, 64),
    "causal": lambda t: (*_qkv(t, 1, 3, 3, 300, 300, 64), None, True),
    "odd": lambda t: (*_qkv(t, 2, 1, 1, 67, 131, 128), 0.2),
    "grouped": lambda t: (*_qkv(t, 2, 4, 2, 19, 19, 16), 0.3, True),
    "one_key_head": lambda t: _qkv(t, 1, 3, 1, 70, 150, 32),
    "causal_few_queries": lambda t: (*_qkv(t, 1, 2, 2, 3, 7, 16), None, True),
    "causal_many_keys": lambda t: (*_qkv(t, 1, 1, 1, 70, 200, 128), None, True),
    "causal_few_keys": lambda t: (*_qkv(t, 1, 1, 1, 200, 70, 128), None, True),
    "one_query": lambda t: _qkv(t, 2, 4, 2, 1, 140, 64),
    "head_size_80": lambda t: (*_qkv(t, 1, 2, 2, 70, 70, 80), None, True),
    "head_size_256": lambda t: (*_qkv(t, 1, 1, 1, 140, 140, 256), None, True),
    "unaligned_head_size": lambda t: _qkv(t, 1, 2, 2, 20, 70, 13),
    "narrow_values": lambda t: (*_qkv(t, 1, 2, 2, 70, 70, 192, 128), None, True),
    "packed": lambda t: (*t(2, 35, 3, 2, 32).permute(2, 0, 3, 1, 4), None, True),
    "offset": lambda t: (t(1, 2, 9, 17)[..., 1:], t(1, 2, 12, 16)[:, :, 1:], t(1, 2, 11, 16)),
    "no_unit_stride": lambda t: (t(1, 2, 16, 9).mT, t(1, 2, 11, 32)[..., ::2], t(1, 2, 11, 16)),
    "stride_0": lambda t: (t(2, 2, 9, 16), *(t(1, 1, 11, 16).expand(2, 2, -1, -1) for _ in "kv")),
    "negative_scale": lambda t: (*_qkv(t, 1, 2, 2, 9, 11, 16), -0.5, True),
    "empty_batch": lambda t: _qkv(t, 0, 2, 2, 9, 11, 16),
    "empty_queries": lambda t: _qkv(t, 1, 2, 2, 0, 11, 16),
    "empty_keys": lambda t: _qkv(t, 1, 2, 2, 9, 0, 16),
}

# Without Hopper's kernels `flash_attention` is `flash_attention_triton`, and with them either.
_AUTO_SAMPLES = {
    name: ATTENTION_SAMPLES[name]
    for name in ("odd", "grouped", "unaligned_head_size", "negative_scale", "empty_keys")
}


def _options(mask=None, causal=False, scale=None, lengths=None, window=(-1, -1), lower_right=False):
    return mask, 0.0, causal, scale, True, lengths, *window, lower_right


def _lengths(t, *values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=t.device)


def _flags(t, *shape):
    return t(*shape, dtype=torch.float32) > -0.5


def _bias(t, *shape, dtype=None):
    """With minus infinity here and there, and in all of row 1."""
    bias = t(*shape, dtype=dtype).masked_fill(~_flags(t, *shape), -math.inf)
    bias[..., 1, :] = -math.inf
    return bias


MASKED_SAMPLES = {
    "plain": lambda t: _qkv(t, 1, 2, 2, 70, 135, 64),
    "padded": lambda t: (
        *_qkv(t, 2, 4, 2, 19, 19, 16),
        *_options(_flags(t, 2, 1, 1, 19), causal=True, scale=0.3),
    ),
    "bias": lambda t: (*_qkv(t, 2, 2, 2, 9, 11, 16), _bias(t, 2, 9, 11)),
    "wide_bias": lambda t: (*_qkv(t, 1, 2, 1, 9, 11, 16), _bias(t, 9, 11, dtype=t.wide)),
    "lengths": lambda t: (
        *_qkv(t, 3, 2, 2, 9, 11, 16, 24),
        *_options(causal=True, lengths=_lengths(t, 0, 5, 99, dtype=torch.int64), lower_right=True),
    ),
    "packed_window": lambda t: (
        *t(1, 67, 3, 2, 16).permute(2, 0, 3, 1, 4),
        *_options(window=(5, 2)),
    ),
    "sequences": lambda t: (
        *_qkv(t, 1, 4, 2, 19, 19, 16),
        *_options(_flags(t, 19), causal=True),
        _lengths(t, 1, 5, 5, 17),
    ),
    "sequences_of_other_keys": lambda t: (
        *_qkv(t, 1, 2, 2, 9, 14, 16),
        *_options(window=(3, 0), lower_right=True),
        *(_lengths(t, 0, 2, 1, 7, 99), _lengths(t, 0, 6, 8, 11, 14, dtype=torch.int64)),
    ),
    "capped": lambda t: (
        *_qkv(t, 2, 2, 1, 9, 11, 16),
        *_options(_flags(t, 9, 11)),
        None,
        None,
        1.5,
    ),
    "sinks": lambda t: (
        *_qkv(t, 2, 4, 2, 9, 11, 24),
        *_options(causal=True, lengths=_lengths(t, 0, 7), window=(4, -1)),
        *(None, None, 0.0, t(8)[::2]),
    ),
    "capped_with_wide_sinks": lambda t: (
        *_qkv(t, 1, 2, 2, 5, 7, 13),
        *(*_options(), None, None, 2.0, t(2, dtype=t.wide)),
    ),
    "wide_heads": lambda t: (*_qkv(t, 1, 2, 1, 9, 11, 192, 128), *_options(causal=True)),
    "offset": lambda t: (*ATTENTION_SAMPLES["offset"](t), _flags(t, 9, 12)[:, 1:]),
    "unaligned_head_size": lambda t: (
        *_qkv(t, 1, 2, 2, 3, 7, 13),
        *_options(causal=True, lower_right=True),
    ),
    "empty_keys": lambda t: (*_qkv(t, 1, 2, 2, 9, 0, 16), _flags(t, 9, 0)),
}


MULTI_HEAD_SAMPLES = {
    "plain": lambda t: (t(2, 70, 128), t(2, 135, 128), t(2, 135, 128), 2, 2),
    "padded": lambda t: (
        *(t(2, 19, 64), t(2, 19, 32), t(2, 19, 32), 4, 2),
        *(_flags(t, 2, 1, 1, 19), True, 0.3),
    ),
    "packed_bounds": lambda t: (
        *(*t(3, 9, 96).chunk(3, 2), 2, 2),
        *(_bias(t, 2, 9, 9), False, None, _lengths(t, 0, 5, 99), 3, 1, True),
    ),
    "sequences": lambda t: (
        *(*t(1, 19, 96).chunk(3, 2), 2, 2),
        *(None, False, None, None, -1, -1, False, _lengths(t, 0, 5, 19)),
    ),
    "no_unit_stride": lambda t: (t(1, 32, 9).mT, t(1, 11, 32)[..., ::2], t(1, 11, 24), 2, 1),
    "unaligned_head_size": lambda t: (t(2, 3, 26), t(2, 7, 26), t(2, 7, 26), 2, 2),
    "empty_keys": lambda t: (t(1, 9, 32), t(1, 0, 32), t(1, 0, 32), 2, 2),
}


def _forward_sample(t):
    """Whole numbers, whose products are exact, so that all agree on the largest."""
    q, k, v = _qkv(t, 2, 2, 1, 9, 11, 16)
    return (4 * q).round(), (4 * k).round(), v, None, 0.0, True, 1 / 64, True, _lengths(t, 11, 6)


def _backward_sample(t):
    q, k, v = _qkv(t, 2, 2, 1, 9, 11, 16)
    results = pytorch_attention_forward(q, k, v, None, 0.0, True, 0.25, True)
    return t.like(q), *results, 0b111, False, q, k, v, None, 0.0, True, 0.25, True


OPS = (
    Op(
        "attention",
        pytorch_masked_attention,
        "attention_sm90",
        MASKED_SAMPLES,
        ("padded",),
        ("unaligned_head_size", "capped_with_wide_sinks"),
    ),
    Op(
        "multi_head_attention",
        pytorch_multi_head_attention,
        "attention_sm90",
        MULTI_HEAD_SAMPLES,
        ("padded",),
        ("unaligned_head_size",),
    ),
    # The costly tests reach these two through `attention`.
    Op(
        "_attention_forward",
        pytorch_attention_forward,
        "attention_sm90",
        {"lengths": _forward_sample},
        (),
    ),
    Op(
        "_attention_backward",
        pytorch_attention_backward,
        "attention_sm90",
        {"causal": _backward_sample},
        (),
    ),
    Op(
        "flash_attention",
        pytorch_attention,
        ("attention_sm90", "flash_attention"),
        _AUTO_SAMPLES,
        ("grouped",),
        ("negative_scale",),
        "triton",
    ),
    Op(
        "flash_attention_triton",
        pytorch_attention,
        "flash_attention",
        ATTENTION_SAMPLES,
        ("grouped",),
        ("negative_scale",),
        "triton",
    ),
)
