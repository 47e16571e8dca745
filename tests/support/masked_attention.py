"""Calls of `attention` with every way to hide a key, for the C API and the bridges."""

import math

import torch

from tests.op_table import Maker
from tests.op_table.attention import pytorch_masked_attention
from tests.support.accuracy import assert_accurate, to_float64

CALL_COUNT = 5


def arguments(q, k, v, attn_mask=None, *, window=(None, None), **options):
    """All of the row's, from those of `torch_kernels.attention`."""
    left, right = (-1 if side is None else side for side in window)
    named = {"attn_mask": attn_mask, "window_left": left, "window_right": right, **options}
    parameters = torch.ops.Kernels.attention.default._schema.arguments[3:]
    return [q, k, v, *(named.get(each.name, each.default_value) for each in parameters)]


def pytorch(q, k, v, *args, **options):
    return pytorch_masked_attention(*arguments(q, k.nan_to_num(), v.nan_to_num(), *args, **options))


def as_cache(tensor, lengths, unused=math.nan):
    """With what `torch.empty` may leave from each length on."""
    positions = torch.arange(tensor.shape[2], device=tensor.device)[:, None]
    return tensor.masked_fill(positions >= lengths[:, None, None, None], unused)


def run(attention, q, k, v, padding, bias, lengths, k_cache, v_cache):
    options = {"enable_gqa": True}
    cached, bounds = (q, k_cache, v_cache), {"lower_right": True, **options}
    return [
        attention(q, k, v, padding, **options),
        attention(q, k, v, bias, is_causal=True, scale=0.3, **options),
        attention(*cached, is_causal=True, key_lengths=lengths, **bounds),
        attention(q, k, v, window=(2, 1), **options),
        attention(*cached, bias, key_lengths=lengths.int(), window=(3, None), **bounds),
    ]


def inputs(batch, queries, keys, dtype, device="cpu", seed=0):
    """For a batch of up to 4. Some rows have no key, and some lengths are out of range."""
    t = Maker(device, dtype, seed)
    padding, bias = t(batch, 1, 1, keys) > -0.5, t(4, queries, keys)
    padding[1:2] = False
    bias[bias < -1] = -math.inf
    bias[:, 2:3] = -math.inf
    lengths = torch.tensor([keys // 2 + seed, keys + 5, -1, keys - 1], device=device)
    lengths = lengths[:batch].clone()
    q, k, v = t(batch, 4, queries, 16), t(batch, 2, keys, 16), t(batch, 2, keys, 8)
    return q, k, v, padding, bias, lengths, as_cache(k, lengths), as_cache(v, lengths)


def dynamic_shapes():
    batch, queries, keys = torch.export.dims("batch", "queries", "keys")
    per_key = {0: batch, 2: keys}
    masks = {0: batch, 3: keys}, {1: queries, 2: keys}
    return (({0: batch, 2: queries}, per_key, per_key, *masks, {0: batch}, per_key, per_key),)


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
