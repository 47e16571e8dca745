"""Attention."""

import contextlib
import contextvars

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from op_table.base import Op

_MATH_ONLY = contextvars.ContextVar("math_only", default=False)


def pytorch_attention(q, k, v, scale=None, causal=False):
    # The fused kernels have neither second derivatives nor tangents.
    is_plain = q.dtype == torch.float64 or forward_ad._current_level >= 0 or _MATH_ONLY.get()
    if is_plain or torch._C._are_functorch_transforms_active() or 0 in k.shape:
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
            q, k, v, is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1]
        )


@contextlib.contextmanager
def twice_differentiable():
    """Makes the counterparts use only kernels that have second derivatives."""
    token = _MATH_ONLY.set(True)
    try:
        yield
    finally:
        _MATH_ONLY.reset(token)


def _qkv(t, batch, heads, key_heads, queries, keys, width, value_width=None):
    k_shape = batch, key_heads, keys
    return t(batch, heads, queries, width), t(*k_shape, width), t(*k_shape, value_width or width)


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
    "width_80": lambda t: (*_qkv(t, 1, 2, 2, 70, 70, 80), None, True),
    "width_256": lambda t: (*_qkv(t, 1, 1, 1, 140, 140, 256), None, True),
    "unaligned_width": lambda t: _qkv(t, 1, 2, 2, 20, 70, 13),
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


OPS = (
    Op(
        "flash_attention",
        pytorch_attention,
        "flash_attention",
        ATTENTION_SAMPLES,
        ("grouped",),
        ("negative_scale",),
        "triton",
    ),
)
