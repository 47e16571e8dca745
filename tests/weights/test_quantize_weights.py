"""`quantize_weights`, and what users then do with the model."""

import copy
import io
import weakref

import pytest
import torch
import transformers
from torch import nn

import torch_kernels
from tests.support.decoders import make_decoder
from tests.support.gpus import why_no_hopper
from tests.support.quantized_models import FORMATS, quantized_keys
from torch_kernels.nn import QuantizedLinear
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target


def quantize(model, form="int4", **options):
    return torch_kernels.quantize_weights(model, form, progress=False, **options)


def layer_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    layer.weight.data.copy_(weight)
    return layer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("form", "share"), [("int4", 1 / 15), ("int8", 1 / 127), ("fp8", 1 / 15)])
def test_degenerate_groups_stay_within_a_step(form, share, dtype):
    weight = torch.randn(5, 128)
    weight[0], weight[1], weight[2], weight[3, 5], weight[4] = 0, 0.37, -3e4, 6e3, 1e-4
    weight = weight.to(dtype)
    found = quantize(layer_with(weight), form).weight.dequantize().float()
    assert ((found - weight).abs() <= share * weight.abs().amax(1, keepdim=True)).all()


def test_the_search_beats_the_extremes():
    weight = torch.randn(64, 256)
    groups = weight.view(-1, 128)
    step = (groups.amax(1, True) - groups.amin(1, True)) / 15
    plain = (groups / step).round() * step - groups
    found = quantize(layer_with(weight)).weight.dequantize().view(-1, 128) - groups
    assert found.square().mean() < plain.square().mean()
    assert (found * groups).square().mean() < 0.95 * (plain * groups).square().mean()


def test_which_weights_are_quantised():
    model = make_decoder("qwen2", intermediate_size=64, tie_word_embeddings=True)
    old = weakref.ref(model.model.layers[1].mlp.down_proj.weight)
    quantize(model, skip=["layers.0", "self_attn.[qk]_proj"])
    names = "self_attn.v_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
    assert quantized_keys(model) == {f"model.layers.1.{name}.weight" for name in names}
    assert old() is None
    assert model.lm_head.weight is model.model.embed_tokens.weight
    quantize(model, "fp8", head=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (len(quantized_keys(model)), model.dtype) == (16, torch.float32)


def test_a_classifier_keeps_its_head():
    config = transformers.BertConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = quantize(transformers.BertForSequenceClassification(config))
    assert type(model.classifier) is nn.Linear
    assert len(quantized_keys(model)) == 7


def test_ragged_layers_get_smaller_groups_or_are_reported():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(576, 50), nn.Linear(50, 32), Doubling(32, 8))
    with pytest.warns(UserWarning, match=r"(?s)1.weight: it has shape \(32, 50\).*a Doubling"):
        quantize(model)
    assert [type(layer) for layer in model] == [QuantizedLinear, nn.Linear, Doubling]
    assert model[0].weight.group_size == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"form": "int3"}, "format is 'int3'"),
        ({"group_size": 48}, "group_size is 48"),
        ({"skip": "mpl"}, "'mpl', which matches no module"),
        ({"skip": "*"}, "no weight left"),
        ({}, "1.weight has a NaN"),
    ],
)
def test_bad_input_changes_nothing(options, message):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=message):
        quantize(model, **options)
    assert not quantized_keys(model)


def test_it_shows_progress(capsys):
    torch_kernels.quantize_weights(nn.Linear(32, 8), "int8")
    assert "Quantising to int8: 100%" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_model_on_the_cpu_can_borrow_a_gpu():
    weight = torch.randn(300, 256)
    found = quantize(layer_with(weight), device="cuda").weight.dequantize()
    assert (found - weight).square().mean() < 0.012


@pytest.mark.parametrize("form", FORMATS)
def test_casts_copies_and_state(form):
    model = nn.Sequential(torch_kernels.nn.Linear(32, 32, activation="gelu"), nn.Linear(32, 8))
    other, x = quantize(copy.deepcopy(model), form), torch.randn(3, 32)
    model[1].reset_parameters()
    expected = quantize(model, form)(x)
    other.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert all(torch.equal(each(x), expected) for each in (other, pickled, copy.deepcopy(model)))
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), expected.bfloat16(), rtol=0, atol=0.02)
    torch.testing.assert_close(model.half()(x.half()), expected.half(), rtol=0, atol=0.01)
    assert model[0].weight.values.element_size() == 1


def test_code_that_reads_the_weights_itself():
    plain = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    model, x = quantize(copy.deepcopy(plain), "int8"), torch.randn(2, 5, 32)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plain(x), rtol=0, atol=0.03)
    with pytest.raises(TypeError, match="cannot be changed"):
        torch.relu_(model.linear1.weight)


@pytest.mark.parametrize(
    ("form", "rows", "ops"),
    [
        ("fp8", 64, {"quantized_linear"}),
        ("fp8", 65, {"quantize", "scaled_gemm"}),
        ("int4", 256, {"quantized_linear"}),
        ("int4", 257, {"dequantize", "quantize", "scaled_gemm"}),
    ],
)
def test_fp8_precision_multiplies_the_stored_weights(form, rows, ops, device):
    if device == "cuda" and why_no_hopper():
        pytest.skip(why_no_hopper())
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU()).to(device, torch.bfloat16)
    x = torch.randn(rows, 64, device=device, dtype=torch.bfloat16)
    backend = Backend(Target.DEVICE, "eager", precision="fp8")
    torch.compiler.reset()
    with torch.no_grad():
        expected = quantize(model, form)(x)
        found = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.1 if form == "fp8" else 0.15)
    assert {each.pattern for each in backend.graphs[0] if each.reason is None} == ops


def test_fp8_precision_converts_a_weight_only_for_many_rows_of_a_dynamic_batch():
    model, backend = quantize(nn.Linear(64, 48)), Backend(Target.DEVICE, "eager", precision="fp8")
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for rows in 2, 300, 3, 400:
            x = torch.randn(rows, 64)
            torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0.15 * (rows > 256))
    assert len(backend.graphs) == 2


@pytest.mark.parametrize("rows", [256, 257])
def test_a_layer_keeps_its_own_precision(rows):
    layer = quantize(torch_kernels.nn.Linear(64, 48, activation="relu", precision="fp8"))
    plain = torch_kernels.nn.Linear(
        64, 48, activation="relu", precision="fp8" if rows > 256 else None
    )
    plain.load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias})
    x = torch.randn(rows, 64)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), plain(x))
        torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    layer.requires_grad_(False).weight.scale.requires_grad_()
    assert layer(x).requires_grad
