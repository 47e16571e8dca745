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
from tests.support.gpus import why_no_hopper
from torch_kernels import _native

pytestmark = pytest.mark.gpu


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 3, 8, 9, 17, 64, 130, 300])
def test_products(rows, form, dtype):
    t = GpuMaker("cuda", dtype)
    # Hopper's own kernel takes int4 only in multiples of 16 columns.
    sizes = (32, 1, 128), (4128, 1001, 64), (14336, 520, 128), (1056, 1040, 64), (4256, 272, 128)
    for depth, columns, group_size in sizes:
        weight = stored(t, form, columns, depth, group_size)
        args = t(rows, depth), *weight, t(columns), t(rows, columns), None, GELU
        assert_right("quantized_linear", pytorch_quantized_linear, args)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8_blocks"])
@pytest.mark.parametrize("rows", [1, 4, 20, 50])
@pytest.mark.parametrize(
    ("depth", "widths", "options"),
    [
        (2080, [2048, 515, 512], {"norm": LAYER, "bias": True}),
        (4096, [9001, 9001], {"norm": RMS, "gated": True, "activation": SILU, "bias": True}),
        (2080, [2048, 528, 16], {"norm": RMS, "bias": True}),
        (8448, [9008, 9008], {"norm": RMS, "gated": True, "activation": SILU, "bias": True}),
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
    for columns in 200, 336:
        weight = stored(t, form, columns, 1056, experts=[experts])
        args = t(tokens, 1056), *weight, t(experts, columns), None, offsets, SILU
        assert_right("quantized_linear", pytorch_quantized_linear, args)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8_blocks"])
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_hoppers_kernel_serves_a_large_layer(rows, form):
    t = GpuMaker("cuda", torch.bfloat16)
    args = t(rows, 14336), *stored(t, form, 4096, 14336), t(4096), t(rows, 4096)
    assert_right("quantized_linear", pytorch_quantized_linear, args)
    is_served = not why_no_hopper() and (rows > 1 or form == "int4")
    assert (_native.last_kernel() == "gemv with wgmma") == is_served


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("rows", [1, 9])
def test_every_code_multiplies_exactly(rows, dtype):
    x = torch.ones(rows, 32, dtype=dtype, device="cuda").tril()
    codes = torch.zeros(256, 32, dtype=torch.uint8, device="cuda")
    codes[:, 0] = torch.arange(256)
    for weight in codes.view(torch.int8), codes.view(torch.float8_e4m3fn):
        found = run("quantized_linear", x, weight, torch.ones(1, 1, device="cuda"))
        expected = weight[:, 0].to(dtype).expand(rows, -1)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("stored_dtype", [torch.uint8, torch.int8, torch.float8_e4m3fn])
def test_every_code_unpacks_exactly(stored_dtype, dtype):
    codes = torch.arange(256, device="cuda")
    weight = ((codes[:, None] + codes) % 256).byte().view(stored_dtype)
    args = weight, torch.full((1, 1), 0.75, dtype=dtype, device="cuda")
    expected = pytorch_dequantize(*args)
    torch.testing.assert_close(run("dequantize", *args), expected, rtol=0, atol=0, equal_nan=True)
