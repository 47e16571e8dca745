"""`scaled_gemm`, `quantize` and `Linear(precision="fp8")`, beyond the op table."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import Case, Maker, dtypes, fp8
from tests.op_table.fp8 import pytorch_quantize, pytorch_scaled_gemm
from tests.support.accuracy import assert_matches
from tests.support.differentiation import RecordOps, assert_trains_alike
from torch_kernels import nn, quantize, scaled_gemm


@pytest.mark.parametrize("per_row", [False, True])
@dtypes(torch.bfloat16, torch.float64)
def test_quantising_loses_at_most_half_a_place(per_row, dtype):
    x = Maker("cpu", dtype)(8, 64) * torch.logspace(-1, 1, 8, dtype=dtype)[:, None]
    q, scale = quantize(x, per_row=per_row)
    assert scale.shape == ((8, 1) if per_row else ())
    assert (q.float().abs().amax(1 if per_row else (0, 1)) == 448).all()
    assert ((q.double() * scale - x).abs() <= x.abs() / 16 + scale * 2**-10).all()


def test_special_rows_leave_the_others_alone(device):
    x = torch.tensor([[0, 0], [1e-44, 0], [3e38, -3e38], [torch.nan, 1], [torch.inf, 1], [448, 1]])
    q, scale = quantize(x.to(device))
    nan, peak = torch.nan, x[2, 0] * (1 / 448)
    expected_q = torch.tensor([[0, 0], [0, 0], [448, -448], [nan, nan], [nan, 0], [448, 1]])
    torch.testing.assert_close(q.float().cpu(), expected_q, rtol=0, atol=0, equal_nan=True)
    expected = torch.tensor([1, 2**-126, peak, nan, torch.inf, 1])[:, None]
    torch.testing.assert_close(scale.cpu(), expected, atol=0, rtol=2**-23, equal_nan=True)


def dequantised(x):
    q, scale = quantize(x)
    return (q.float() * scale).sum()


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda x: dequantised(x.requires_grad_()),
        torch.func.grad(dequantised),
        torch.func.grad(lambda x: torch.vmap(dequantised)(x).sum()),
        lambda x: torch.func.jvp(dequantised, (x,), (x,)),
    ],
)
def test_quantize_refuses_to_be_differentiated(differentiate):
    with pytest.raises(RuntimeError, match="quantize: x is being differentiated"):
        differentiate(torch.ones(2, 4))


def test_scales_and_bias_get_gradients_and_operands_refuse_them():
    a, b, *rest, dtype = Case(fp8.OPS[0], "rows_and_columns").args("cpu", torch.float32)

    def pytorch(scale_a, scale_b, bias):
        operands = (a.double(), b.double()) if bias.dtype == torch.float64 else (a, b)
        return pytorch_scaled_gemm(*operands, scale_a, scale_b, bias, dtype)

    for mode in (torch.enable_grad, RecordOps):
        with mode():
            assert_trains_alike(lambda *args: scaled_gemm(a, b, *args, dtype), pytorch, *rest)
            with pytest.raises(RuntimeError, match="scaled_gemm: b requires a gradient"):
                scaled_gemm(a, b.detach().requires_grad_(), *rest)


def test_autocast_leaves_the_product_in_float32():
    args = Case(fp8.OPS[0], "odd").args("cpu", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_gemm(*args)
    assert torch.equal(out, pytorch_scaled_gemm(*args))


def rounded_layer(layer, x, dtype=None):
    """What the layer computes before its activation, from its present weight."""
    (a, scale_a), (b, scale_b) = pytorch_quantize(x), pytorch_quantize(layer.weight)
    return pytorch_scaled_gemm(a, b.T, scale_a, scale_b.T, layer.bias, dtype or x.dtype)


@torch.no_grad()
@pytest.mark.parametrize("shape", [(32,), (2, 9, 32), (0, 32)])
def test_the_layer_rounds_its_input_and_its_weight(shape, device):
    layer = nn.Linear(32, 24, True, device, torch.bfloat16, activation="gelu", precision="fp8")
    make = Maker(device, torch.bfloat16)
    x, residual = make(*shape), make(24)
    (a, scale_a), (b, scale_b) = quantize(x), quantize(layer.weight)

    def pytorch(a, b, scale_a, scale_b, bias, residual):
        return F.gelu(pytorch_scaled_gemm(a, b.T, scale_a, scale_b[:, 0], bias)) + residual

    args = a, b, scale_a, scale_b, layer.bias, residual
    assert_matches(lambda *_: layer(x, residual), pytorch, *args)


@torch.no_grad()
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(3),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: layer.load_state_dict(torch.nn.Linear(16, 8).state_dict(), assign=True),
        lambda layer: layer.bfloat16().float(),
    ],
)
def test_the_layer_follows_its_weight(change):
    layer, x = nn.Linear(16, 8, precision="fp8"), torch.randn(5, 16)
    before = layer(x)
    change(layer)
    assert torch.equal(layer(x), rounded_layer(layer, x))
    assert not torch.equal(layer(x), before)


def test_the_layer_trains_and_is_stored_as_a_plain_one():
    plain, x = torch.nn.Linear(16, 8), torch.randn(5, 16)
    layer = copy.deepcopy(nn.Linear.from_torch(plain, precision="fp8"))
    with torch.inference_mode():
        assert torch.equal(layer(x), rounded_layer(layer, x))
    assert torch.equal(layer(x), plain(x))
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert repr(layer).endswith("precision='fp8')")
    layer.requires_grad_(False)
    assert torch.equal(layer(x), rounded_layer(layer, x))
    assert torch.equal(layer(x.requires_grad_()), plain(x))


@torch.no_grad()
def test_the_layer_under_autocast_and_compile():
    torch.compiler.reset()
    layer = nn.Linear(16, 8, precision="fp8")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, stance in ((3, "default"), (7, "fail_on_recompile")):
        x = torch.randn(rows, 16)
        layer.weight.normal_()
        expected = rounded_layer(layer, x, torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16), torch.compiler.set_stance(stance):
            torch.testing.assert_close((layer(x), compiled(x)), (expected,) * 2, rtol=0, atol=0)


def test_a_bad_precision_or_input_is_explained():
    with pytest.raises(ValueError, match="Linear: precision is 'int8', but must be 'fp8' or None"):
        nn.Linear(4, 4, precision="int8")
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"scaled_gemm: b has shape \[4, 4\]"):
        nn.Linear(4, 4, precision="fp8")(torch.ones(2, 5))
