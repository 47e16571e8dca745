"""The attention rows through the C API: checks, backends, and the backend through cuBLASLt."""

import math

import pytest
import torch

from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import c_api, masked_attention
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.masked_attention import arguments
from torch_kernels import dlpack
from torch_kernels._gpu import HOPPER
from torch_kernels.ops._core._support import Backend, for_call


def through_c_api(*args, **options):
    return c_api.run("attention", *arguments(*args, **options), output_offset=1)


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


def small_call(**changes):
    return arguments(
        **{"q": half(2, 4, 3, 8), "k": half(2, 4, 5, 8), "v": half(2, 4, 5, 8)} | changes
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": half(4, 3, 8)}, r"q has shape \[4, 3, 8\], but needs \(batch, heads"),
        ({"v": half(2, 4, 5, 8).float()}, "v has dtype float32, but needs float16"),
        ({"k": half(2, 4, 5, 16)}, "k has shape .* the batch and head size of q's"),
        ({"k": half(2, 3, 5, 8)}, "k has 3 heads, but needs a number that divides q's 4"),
        ({"k": half(2, 2, 5, 8)}, "k has 2 heads, but needs 1 or q's 4 without enable_gqa"),
        ({"v": half(2, 4, 6, 8)}, "v has shape .* the first three sizes of k's"),
        ({"attn_mask": half(3, 4)}, r"attn_mask has shape \[3, 4\], .* \[2, 4, 3, 5\]"),
        ({"attn_mask": half(5).bfloat16()}, "attn_mask has dtype bfloat16, but needs bool"),
        ({"key_lengths": half(2)}, "key_lengths has dtype float16, but needs int32 or int64"),
        ({"key_lengths": torch.arange(3)}, r"key_lengths has shape \[3\], but needs \[2\]"),
        ({"window_right": -2}, "window_right is -2, but needs to be at least 0, or -1"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5, but needs to be between 0 and 1"),
    ],
)
def test_a_bad_argument_is_explained(changes, message):
    with pytest.raises(RuntimeError, match=f"attention: {message}"):
        c_api.plan("attention", *small_call(**changes))


@pytest.mark.parametrize(
    ("changes", "backend"),
    [
        ({}, Backend.HOPPER),
        ({"scale": 2, "attn_mask": half(5).bool(), "v": half(2, 4, 5, 128)}, Backend.HOPPER),
        ({"scale": 0.0}, Backend.CUBLASLT),
        ({"scale": math.nan}, Backend.CUBLASLT),
        ({"attn_mask": half(3, 1)}, Backend.HOPPER),
        ({"v": half(2, 4, 5, 12)}, Backend.CUBLASLT),
        ({"v": half(2, 4, 5, 264)}, Backend.CUBLASLT),
        ({"dropout_p": 0.1}, Backend.NONE),
        ({"q": half(2, 4, 1, 8).expand(-1, -1, 2**29 + 1, -1)}, Backend.NONE),
    ],
)
def test_backends_on_hopper(changes, backend):
    assert for_call("attention", small_call(**changes), HOPPER).backend == backend
    private_backend = backend if backend == Backend.HOPPER else Backend.NONE
    assert for_call("_attention_forward", small_call(**changes), HOPPER).backend == private_backend


@pytest.mark.gpu
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (4, 1, 300), (3, 70, 33), (2, 3, 0)], ids=str)
def test_every_way_to_hide_a_key(dtype, sizes):
    inputs = masked_attention.inputs(*sizes, dtype, "cuda")
    masked_attention.assert_right(masked_attention.run(through_c_api, *inputs), inputs)


@pytest.mark.gpu
def test_float64():
    inputs = masked_attention.inputs(4, 9, 70, torch.float64, "cuda")
    ours = masked_attention.run(through_c_api, *inputs)
    expected = masked_attention.run(masked_attention.pytorch, *inputs)
    torch.testing.assert_close(ours, expected, rtol=1e-12, atol=1e-12)


def operands(t, batch, heads, key_heads, queries, keys, head_size):
    return t(batch, heads, queries, head_size), *(
        t(batch, key_heads, keys, head_size) for _ in "kv"
    )


def cached(t, lengths, *sizes):
    (q, *cache), lengths = operands(t, *sizes), torch.tensor(lengths, device=t.device)
    return (q, *(masked_attention.as_cache(x, lengths) for x in cache)), {"key_lengths": lengths}


VENDOR_CALLS = {
    "wide_heads": lambda t: (operands(t, 2, 4, 2, 70, 90, 264), {"is_causal": True}),
    "odd_heads": lambda t: (operands(t, 2, 3, 1, 20, 70, 13), {}),
    "negative_scale": lambda t: (operands(t, 1, 2, 2, 9, 11, 16), {"scale": -0.5}),
    "transposed_mask": lambda t: ((*operands(t, 2, 2, 2, 9, 11, 16), t(11, 9).T), {}),
    "mask_of_queries": lambda t: ((*operands(t, 2, 2, 2, 9, 11, 13), t(9, 1) > 0), {}),
    "long_rows": lambda t: (operands(t, 1, 2, 1, 3, 300_000, 264), {"scale": 0.01}),
    "chunks_of_queries": lambda t: (operands(t, 1, 2, 1, 6000, 6001, 264), {"is_causal": True}),
    "chunks_of_heads": lambda t: (
        (*operands(t, 2, 6, 3, 2500, 2600, 264), t(2, 6, 1, 2600) > 0),
        {"window": (300, 0), "lower_right": True},
    ),
    "chunks_of_a_cache": lambda t: cached(t, [90_000, 0, 77], 3, 6, 3, 2, 100_000, 264),
    "chunks_of_queries_on_a_cache": lambda t: cached(t, [5000, 300], 2, 2, 1, 6000, 6001, 264),
}


@pytest.mark.gpu
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("name", VENDOR_CALLS)
def test_what_the_hopper_kernels_decline_goes_through_cublaslt(name, dtype):
    tensors, options = VENDOR_CALLS[name](Maker("cuda", dtype))
    options["enable_gqa"] = True
    ours = through_c_api(*tensors, **options)
    assert c_api.last_kernel() == "cublaslt"
    exact = masked_attention.pytorch(*map(to_float64, tensors), **options)
    assert_accurate(ours, masked_attention.pytorch(*tensors, **options), exact)


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
def test_an_output_without_adjacent_columns(dtype):
    def into_transposed(q, k, v):
        out = q.new_full((2, 2, 16, 70), math.nan).mT
        c_api.run_into(out, "attention", q, k, v)
        return out

    tensors = operands(Maker("cuda", dtype), 2, 2, 2, 70, 90, 16)
    assert_matches(into_transposed, masked_attention.pytorch, *tensors)


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
def test_the_dlpack_module_takes_masks_and_lengths(dtype):
    def through_dlpack(*args, **options):
        return dlpack.attention(*arguments(*args, **options))

    inputs = masked_attention.inputs(4, 70, 150, dtype, "cuda")
    masked_attention.assert_right(masked_attention.run(through_dlpack, *inputs), inputs)
