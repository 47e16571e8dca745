"""The kernels of a decoding step, at the sizes where their plans change."""

import pytest
import torch

from tests.op_table import GELU_TANH, HALF_DTYPES, SILU, GpuMaker, Maker, dtypes
from tests.op_table.decoding import (
    LAYER,
    RMS,
    attention_args,
    linear_args,
    pytorch_decode_attention,
    pytorch_decode_linear,
    pytorch_sample,
    sample_args,
)
from tests.support import c_api
from tests.support.c_api import assert_right

ours = torch.ops.Kernels


@pytest.mark.gpu
@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 8, 9, 16, 17, 33, 64])
@pytest.mark.parametrize(
    ("depth", "widths", "options"),
    [
        (8, [1], {}),
        (2048, [2048, 512, 512], {"norm": RMS, "bias": True}),
        (1096, [9001, 9001], {"norm": RMS, "gated": True, "activation": SILU, "bias": True}),
        (14336, [1000], {"residual": True}),
        (768, [20011], {"norm": LAYER, "residual": True, "activation": GELU_TANH}),
        (40000, [5, 3], {"norm": LAYER}),
    ],
)
def test_products(depth, widths, options, rows, dtype):
    t = GpuMaker("cuda", dtype)
    args = linear_args(t, t(rows, depth), widths, **options)
    assert_right("decode_linear", pytorch_decode_linear, args)


@pytest.mark.gpu
@pytest.mark.parametrize(("norm", "shift", "scale"), [(RMS, 0, 1e4), (LAYER, 1e3, 4)])
def test_norms_of_large_values(norm, shift, scale):
    t = GpuMaker("cuda", torch.float16)
    args = linear_args(t, t(2, 512, scale=scale) + shift, [64], norm=norm)
    assert_right("decode_linear", pytorch_decode_linear, args)


@pytest.mark.gpu
def test_a_chain_of_overlapping_products():
    t = GpuMaker("cuda", torch.bfloat16)
    x, *args, _ = linear_args(t, t(1, 2048), [2048], norm=RMS)
    results = []
    for is_constant in (False, True, True):
        y = x
        for _ in range(200):
            y = ours.decode_linear(y, *args, is_constant)
        results.append(y)
    assert all(torch.equal(results[0], each) for each in results[1:])


@pytest.mark.gpu
@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (8, 2), (16, 2), (11, 1)])
@pytest.mark.parametrize("size", [8, 64, 80, 128, 256])
@pytest.mark.parametrize(
    ("capacity", "ends", "starts"),
    [
        (4, [3, 4, 5, 11], [0, 0, 0, 9]),
        (512, [1, 17, 257, 512, 700], [0, 16, 3, 0, 100]),
        (2000, [1990], [3]),
        (5000, [1, 300, 4999, 7001], [0, 0, 77, 0]),
    ],
)
def test_attention(capacity, ends, starts, size, heads, key_heads, dtype):
    options = {"rotated": size, "norm": heads != 8, "bias": heads == 3}
    args = attention_args(
        GpuMaker("cuda", dtype), heads, key_heads, size, capacity, ends, starts, **options
    )
    assert_right("decode_attention", pytorch_decode_attention, args)


@pytest.mark.parametrize("capacity", [40, 700])
def test_unused_rows_never_reach_the_result(capacity, device):
    t = Maker(device, torch.bfloat16)
    q, keys, values, *others = attention_args(t, 4, 2, 64, capacity, [20, 33], [3, 0])
    *caches, expected = ours.decode_attention(q, keys, values, *others)
    for cache in (keys, values):
        cache[0, :, :3] = cache[0, :, 19:] = cache[1, :, 32:] = torch.nan
    assert torch.equal(ours.decode_attention_(q, keys, values, *others), expected)
    assert torch.equal(keys[0, :, 3:20], caches[0][0, :, 3:20])
    assert torch.equal(values[1, :, :33], caches[1][1, :, :33])


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("vocabulary", [1, 1000, 50257, 128256])
@pytest.mark.parametrize(
    "filters",
    [
        (1.0, 0, 1.0, 0.0),
        (0.6, 50, 0.9, 0.0),
        (1.0, 1, 1.0, 0.0),
        (2.0, 1024, 0.5, 0.0),
        (1.0, 3000, 1.0, 0.1),
        (0.8, 0, 0.7, 0.0),
        (1.0, 0, 0.0, 0.0),
        (1e-4, 0, 1.0, 1.0),
    ],
)
def test_sampling(filters, vocabulary, dtype):
    t = GpuMaker("cuda", dtype)
    logits, uniform, *others = sample_args(t, t(64, vocabulary, scale=3), *filters)
    tokens, _ = c_api.run("sample", logits, uniform, *others)
    # Sums are rounded, so a draw next to a token's edge may fall on either side of it.
    low, high = (pytorch_sample(logits, uniform + step, *others)[0] for step in (-2e-5, 2e-5))
    assert ((low <= tokens) & (tokens <= high)).all()
    assert (low == high).sum() > 16


@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("vocabulary", [9, 32000])
def test_logits_that_are_not_finite(vocabulary, dtype, device):
    logits = Maker(device, dtype)(5, vocabulary)
    logits[0], logits[1, [3, 7]], logits[2, [2, 8]] = -torch.inf, torch.nan, torch.inf
    logits[3, :-1], logits[4] = -torch.inf, 1
    assert ours.sample(logits)[0].tolist() == [0, 3, 2, vocabulary - 1, 0]
    for uniform, last in ((0.0, 0), (1 - 2**-24, vocabulary - 1)):
        tokens, _ = ours.sample(logits, torch.full((5,), uniform, device=device), top_k=4)
        assert tokens.tolist() == [-1, -1, -1, vocabulary - 1, last]
