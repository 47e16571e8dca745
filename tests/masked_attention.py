"""Calls of `attention` with every way to hide a key, for the C API and the bridges."""

import math

import torch
import torch.nn.functional as F
from accuracy import assert_accurate, to_float64
from op_table import Maker
from torch.nn.attention import SDPBackend, sdpa_kernel

CALL_COUNT = 5


def pytorch(
    q,
    k,
    v,
    attn_mask=None,
    *,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    key_lengths=None,
    window=(None, None),
    lower_right=False,
):
    """SDPA, with all that hides keys as one additive mask."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    lengths = torch.full((batch,), keys) if key_lengths is None else key_lengths.clamp(0, keys)
    lengths = lengths.to(q.device).view(batch, 1, 1, 1)
    rows, columns = (torch.arange(size, device=q.device) for size in (queries, keys))
    ahead = columns - rows[:, None] - (lengths - queries if lower_right else 0)
    left, right = (math.inf if side is None else side for side in window)
    is_seen = (columns < lengths) & (ahead >= -left) & (ahead <= (0 if is_causal else right))
    bias = q.new_zeros(())
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        is_seen = is_seen & attn_mask
    elif attn_mask is not None:
        bias = attn_mask
    mask = torch.where(is_seen, bias, -math.inf)
    # The fused kernel takes neither grouped heads, a strided mask, nor a scale that is negative.
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if scale is not None and scale < 0:
        q, scale = -q, -scale
    is_fused = q.is_cuda and q.numel() and k.numel()
    with sdpa_kernel([SDPBackend.MATH, *([SDPBackend.EFFICIENT_ATTENTION] if is_fused else [])]):
        out = F.scaled_dot_product_attention(q, k, v, mask.contiguous(), scale=scale)
    return out.where((mask > -math.inf).any(-1, keepdim=True), 0)


def run(attention, q, k, v, padding, bias, lengths):
    options = {"enable_gqa": True}
    return [
        attention(q, k, v, padding, **options),
        attention(q, k, v, bias, is_causal=True, scale=0.3, **options),
        attention(q, k, v, is_causal=True, key_lengths=lengths, lower_right=True, **options),
        attention(q, k, v, window=(2, 1), **options),
        attention(
            q, k, v, bias, key_lengths=lengths.int(), window=(3, None), lower_right=True, **options
        ),
    ]


def inputs(batch, queries, keys, dtype, device="cpu", seed=0):
    """Some rows have no key, and some lengths are out of range."""
    t = Maker(device, dtype, seed)
    padding, bias = t(batch, 1, 1, keys) > -0.5, t(4, queries, keys)
    padding[1:2] = False
    bias[bias < -1] = -math.inf
    bias[:, 2:3] = -math.inf
    lengths = torch.tensor([keys // 2 + seed, keys + 5, -1, keys - 1] * batch, device=device)
    operands = t(batch, 4, queries, 16), t(batch, 2, keys, 16), t(batch, 2, keys, 8)
    return *operands, padding, bias, lengths[:batch].clone()


def dynamic_shapes():
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    per_key = {0: batch, 2: keys}
    masks = {0: batch, 3: keys}, {1: queries, 2: keys}
    return (({0: batch, 2: queries}, per_key, per_key, *masks, {0: batch}),)


def assert_right(outputs, tensors):
    outputs = [out.to(tensors[0].device) for out in outputs]
    assert_accurate(outputs, run(pytorch, *tensors), run(pytorch, *map(to_float64, tensors)))


def assert_our_kernels_ran(function, calls, *, is_fused):
    """`is_fused` asks for the Hopper kernels, rather than our softmax between two products."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    ours = [event.name for event in profile.events() if "tk::attention::" in event.name]
    assert len(ours) >= calls, ours
    assert sum("masked_softmax" in name for name in ours) == (0 if is_fused else calls), ours
