"""The products over quantised weights, at the sizes where their plans change."""

import pytest
import torch

from tests.op_table import GELU, HALF_DTYPES, SILU, GpuMaker, dtypes
from tests.op_table.decoding import (
    LAYER,
    RMS,
    linear_args,
    pytorch_decode_linear,
    with_stored_weights,
)
from tests.op_table.quantized import FORMS, pytorch_dequantize, pytorch_quantized_linear, stored
from tests.support.c_api import assert_right, run

pytestmark = pytest.mark.gpu


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 3, 8, 9, 17, 64, 130, 300])
def test_products(rows, form, dtype):
    t = GpuMaker("cuda", dtype)
    for depth, columns, group_size in (32, 1, 128), (4128, 1001, 64), (14336, 520, 128):
        weight = stored(t, form, columns, depth, group_size)
        args = t(rows, depth), *weight, t(columns), t(rows, columns), None, GELU
        assert_right("quantized_linear", pytorch_quantized_linear, args)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8_blocks"])
@pytest.mark.parametrize("rows", [1, 4, 20])
@pytest.mark.parametrize(
    ("depth", "widths", "options"),
    [
        (2080, [2048, 515, 512], {"norm": LAYER, "bias": True}),
        (4096, [9001, 9001], {"norm": RMS, "gated": True, "activation": SILU, "bias": True}),
        (576, [40011], {"norm": RMS, "residual": True}),
    ],
)
def test_the_products_of_a_step(depth, widths, options, rows, form):
    t = GpuMaker("cuda", torch.bfloat16)
    args = linear_args(t, t(rows, depth), widths, **options)
    args = with_stored_weights(t, args, form, 32 if form == "int4" else 128)
    assert_right("decode_linear", pytorch_decode_linear, args)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8_blocks"])
@pytest.mark.parametrize(("experts", "tokens"), [(1, 5), (70, 8), (8, 100), (5, 700), (2, 900)])
def test_experts(experts, tokens, form):
    t = GpuMaker("cuda", torch.bfloat16)
    offsets = torch.randint(tokens, (experts,), device="cuda").sort().values
    weight = stored(t, form, 200, 1056, experts=[experts])
    args = t(tokens, 1056), *weight, t(experts, 200), None, offsets, SILU
    assert_right("quantized_linear", pytorch_quantized_linear, args)


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("stored_dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_every_code_unpacks_exactly(stored_dtype, dtype):
    codes = torch.arange(256, device="cuda")
    weight = ((codes[:, None] + codes) % 256).byte().view(stored_dtype)
    args = weight, torch.full((1, 1), 0.75, dtype=dtype, device="cuda")
    expected = pytorch_dequantize(*args)
    torch.testing.assert_close(run("dequantize", *args), expected, rtol=0, atol=0, equal_nan=True)
