"""The patterns of grouped and FP8 products, their near misses, and `precision="fp8"`."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kernels
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.rewriting import (
    Case,
    Wrapper,
    assert_findings,
    compiled,
    make_inputs,
    outputs_and_gradients,
    summary,
)
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._backend import backend as registered_backend
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target

ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
A, EXPERTS, BIAS = (48, 32), (3, 16, 32), (16,)
OFFSETS = torch.tensor([16, 40, 48], dtype=torch.int32)


def experts(a, weights, offsets):
    return torch._grouped_mm(a, weights.mT, offs=offsets)


def keeps_preactivation(*args):
    out = experts(*args)
    return out.relu(), out


GROUPED = {
    "plain": Case(experts, (A, EXPERTS, OFFSETS), ["grouped_gemm"]),
    "epilogue": Case(
        lambda a, w, offsets, b: F.silu(F.grouped_mm(a, w.mT, offs=offsets) + b),
        (A, EXPERTS, OFFSETS, BIAS),
        ["grouped_gemm: bias + silu"],
    ),
}
GROUPED_NEAR_MISSES = {
    "bias per row": Case(
        lambda a, w, offsets, b: experts(a, w, offsets) + b,
        (A, EXPERTS, OFFSETS, (48, 16)),
        ["grouped_gemm"],
    ),
    "pre-activation kept": Case(keeps_preactivation, (A, EXPERTS, OFFSETS), ["grouped_gemm"]),
    "batched": Case(lambda a, w: torch._grouped_mm(a, w.mT), (EXPERTS, EXPERTS), []),
    "bias for rows past the end": Case(
        lambda a, w, offsets, b: torch_kernels.grouped_gemm(a, w.mT, offsets - 3) + b,
        (A, EXPERTS, OFFSETS, BIAS),
        [],
    ),
}


def exact_grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
    """PyTorch's takes no float64."""
    if offs is None:
        return a @ b
    pieces = a.tensor_split(offs[:-1].tolist())
    return torch.cat([rows @ matrix for rows, matrix in zip(pieces, b, strict=True)])


def check_grouped(case, device, monkeypatch):
    inputs = make_inputs(case.inputs, torch.bfloat16, device)
    function, backend = compiled(case.function, Target.HOPPER)
    ours, stock = (outputs_and_gradients(each, inputs) for each in (function, case.function))
    monkeypatch.setattr(torch, "_grouped_mm", exact_grouped_mm)
    wide = [to_float64(x).requires_grad_(x.requires_grad) for x in inputs]
    assert_accurate(ours, stock, outputs_and_gradients(case.function, wide))
    assert_findings(backend.graphs[0], case)


@ON_BOTH
@pytest.mark.parametrize("name", GROUPED)
def test_grouped_values_gradients_and_counts(name, device, monkeypatch):
    check_grouped(GROUPED[name], device, monkeypatch)


@pytest.mark.parametrize("name", GROUPED_NEAR_MISSES)
def test_grouped_near_misses(name, monkeypatch):
    check_grouped(GROUPED_NEAR_MISSES[name], "cpu", monkeypatch)


def fp8_operands(per_row, device="cpu"):
    a, scale_a = torch_kernels.quantize(torch.randn(48, 256, device=device), per_row=per_row)
    b, scale_b = torch_kernels.quantize(torch.randn(32, 256, device=device), per_row=per_row)
    return a, b.t(), scale_a, scale_b.t(), torch.randn(32, device=device).bfloat16()


def scaled_mm(a, b, scale_a, scale_b, bias, **options):
    options = {"out_dtype": torch.bfloat16} | options
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, **options)


@ON_BOTH
@pytest.mark.parametrize("per_row", [False, True])
def test_scaled_mm(per_row, device):
    inputs = a, b, scale_a, scale_b, bias = fp8_operands(per_row, device)
    function, backend = compiled(scaled_mm, Target.HOPPER)
    exact = (a.double() @ b.double()) * scale_a * scale_b + bias
    # On the CPU, PyTorch takes only a scale per tensor.
    stock = exact.bfloat16() if per_row and device == "cpu" else scaled_mm(*inputs)
    assert_accurate(function(*inputs), stock, exact)
    assert summary(backend.graphs[0]) == ["scaled_gemm: bias"]


@pytest.mark.parametrize(
    ("recipe", "replaced"), [("RowWise", ["scaled_gemm"]), ("BlockWise1x128", [])]
)
def test_scaled_mm_with_recipes(recipe, replaced):
    """Only traced, as PyTorch has no such kernel for the CPU."""
    recipe = getattr(F.ScalingType, recipe)
    a, b, *scales, _ = fp8_operands(per_row=True)
    if not replaced:
        scales = torch.ones(2, 48).t(), torch.ones(2, 32).t()
    function = Wrapper(lambda a, b, left, right: F.scaled_mm(a, b, left, recipe, right, recipe))
    program = torch.export.export(function, (a, b, *scales))
    assert summary(rewrite(program.graph_module, Target.HOPPER)) == replaced
    if replaced:
        assert program.module()(a, b, *scales).equal(torch_kernels.scaled_gemm(a, b, *scales))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *args: scaled_mm(*args, use_fast_accum=True), "fast accumulation"),
        (lambda *args: scaled_mm(*args[:4], None, out_dtype=None), "result is float16"),
        (lambda *args: scaled_mm(*args, scale_result=args[2]), "does not scale its result"),
        (lambda a, *rest: scaled_mm(a.to(torch.float8_e5m2), *rest), "float8_e4m3fn"),
    ],
)
def test_scaled_mm_near_misses(function, reason):
    ours, backend = compiled(function, Target.HOPPER)
    ours(*fp8_operands(per_row=False))
    assert_findings(backend.graphs[0], Case(function, (), [], reason))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(32, 48), nn.Linear(32, 48, bias=False)
        self.down = torch_kernels.nn.Linear(48, 32, activation="relu")

    def forward(self, x):
        return self.down(self.gate(x) * self.up(x), x)

    def in_fp8(self, x):
        gate, up = (rounded_layer(x, layer) for layer in (self.gate, self.up))
        return rounded_layer(gate * up, self.down).relu() + x


def rounded_layer(x, layer):
    rows, row_scales = torch_kernels.quantize(torch.atleast_2d(x))
    weight, scales = torch_kernels.quantize(layer.weight)
    out = torch_kernels.scaled_gemm(rows, weight.T, row_scales, scales.T, layer.bias, x.dtype)
    return out.view(*x.shape[:-1], -1)


IN_FP8 = [*["quantize"] * 5, "scaled_gemm", "scaled_gemm: bias", "scaled_gemm: bias"]


def in_fp8(model, target=Target.DEVICE):
    backend = Backend(target, "eager", "fp8")
    return optimize_with(model, backend), backend


@ON_BOTH
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5, 32), torch.bfloat16), ((32,), torch.float32)])
@torch.no_grad()
def test_fp8_rounds_as_the_ops_do_and_follows_the_weights(shape, dtype, device):
    model, backend = in_fp8(Layers().to(device, dtype))
    x = torch.randn(shape, device=device, dtype=dtype)
    for _ in range(2):
        assert model(x).equal(model.in_fp8(x))
        model.up.weight.data.normal_()
    assert list(map(summary, backend.graphs)) == [IN_FP8]


@torch.no_grad()
def test_fp8_has_the_dtype_that_autocast_gives():
    model, backend = in_fp8(nn.Sequential(nn.Linear(32, 16)))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randn(4, 32)).dtype == torch.bfloat16
    assert summary(backend.graphs[0]) == ["quantize", "quantize", "scaled_gemm: bias"]


@torch.no_grad()
def test_fp8_quantises_again_what_was_written():
    def function(x, weight):
        x = x.clone()
        first = F.linear(x, weight)
        x[:, 0] = 100
        return first, F.linear(x, weight)

    ours = torch.compile(function, backend=Backend(Target.DEVICE, "eager", "fp8"))
    first, second = ours(torch.zeros(4, 32), torch.ones(16, 32))
    torch.testing.assert_close((first, second), (torch.zeros(4, 16), torch.full((4, 16), 100.0)))


@torch.no_grad()
def test_fp8_leaves_a_head_but_not_a_hidden_layer_as_wide():
    layers = nn.Linear(8, 20_000), nn.ReLU(), nn.Linear(20_000, 8), nn.Linear(8, 20_000)
    model, backend = in_fp8(nn.Sequential(*layers), Target.ANY_DTYPE)
    x = torch.randn(4, 8)
    hidden = rounded_layer(rounded_layer(x, layers[0]).relu(), layers[2])
    torch.testing.assert_close(model(x), layers[3](hidden))
    replaced = [*["quantize"] * 4, *["scaled_gemm: bias"] * 2, "linear: bias"]
    assert_findings(backend.graphs[0], Case(model, (), replaced, "head"))


def test_fp8_leaves_a_small_layers_training_alone_and_says_so():
    stock, x = nn.Sequential(nn.Linear(32, 16)).double(), torch.randn(4, 32).double()
    expected = stock(x)
    model, backend = in_fp8(stock, Target.ANY_DTYPE)
    torch.testing.assert_close(model(x), expected)
    assert_findings(backend.graphs[0], Case(model, (), ["linear: bias"], "too small"))


@torch.no_grad()
def test_explain_uses_fp8_only_when_asked():
    model, x = Layers().bfloat16(), torch.randn(5, 32).bfloat16()
    assert "scaled_gemm" not in torch_kernels.explain(model, x).replaced
    report = torch_kernels.explain(model, x, precision="fp8")
    assert report.replaced == {"quantize": 5, "scaled_gemm": 3}
    assert report.difference.value == (model(x).double() - model.in_fp8(x).double()).abs().max()
    copy = pickle.loads(pickle.dumps(torch_kernels.optimize(model, precision="fp8")))
    assert torch_kernels.explain(copy, x).replaced == report.replaced


@torch.no_grad()
def test_explain_passes_on_a_precision_of_the_models_own():
    class Rounding(nn.Module):
        def forward(self, x, precision):
            return x.round(decimals=precision)

    assert torch_kernels.explain(Rounding(), torch.randn(3), precision=2).difference.value == 0


@pytest.mark.slow
@torch.no_grad()
def test_the_backends_option():
    model, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(4, 32)
    ours = torch.compile(model, backend=registered_backend, options={"precision": "fp8"})
    assert ours(x).equal(rounded_layer(x, model[0]))


def test_an_unknown_precision_is_refused():
    model, x = Layers(), torch.randn(4, 32)
    with pytest.raises(ValueError, match="optimize: precision is 'int8'"):
        torch_kernels.optimize(model, precision="int8")
    with pytest.raises(ValueError, match="explain: precision is 'int8'"):
        torch_kernels.explain(model, x, precision="int8")
    with pytest.raises(RuntimeError, match="backend: precision is 'int8'"):
        torch.compile(model, backend=registered_backend, options={"precision": "int8"})(x)
