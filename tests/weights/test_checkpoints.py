"""Checkpoints that other libraries wrote, and ours in theirs.

The fixtures are one random Llama after AutoAWQ 0.2.9, GPTQModel 7.6 and LLM Compressor 0.15. Their
`projections` are each weight, as its library dequantises it, times `cos(arange(in_features))`.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import torch_kernels
from tests.support.decoders import make_decoder
from tests.support.quantized_models import FORMATS, quantized_decoder, quantized_keys
from torch_kernels import load_quantized

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"
TOKENS = torch.arange(2, 14).view(2, 6)


def assert_same_model(ours, stock, tolerance=1e-4):
    given = {"decoder_input_ids": TOKENS} if stock.config.is_encoder_decoder else {}
    with torch.no_grad():
        found, expected = (model(TOKENS, **given).logits for model in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def stock_load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", ["awq", "gptq_act_order", "gptq_8_bits"])
def test_weights_are_what_their_library_makes_of_them(name):
    model = load_quantized(FIXTURES / name, dtype=torch.float16)
    projections = load_file(FIXTURES / name / "projections.safetensors")
    assert quantized_keys(model) == {f"{path}.weight" for path in projections}
    assert (model.dtype, model.training) == (torch.float16, False)
    for path, expected in projections.items():
        layer = model.get_submodule(path)
        probe = torch.arange(layer.in_features).double().cos()
        torch.testing.assert_close(layer.weight.dequantize().double() @ probe, expected)
        torch.testing.assert_close(layer(probe.half()).double(), expected, rtol=0, atol=1e-2)
    size = (FIXTURES / name / "model.safetensors").stat().st_size
    assert sum(each.untyped_storage().nbytes() for each in model.parameters()) < 1.1 * size


def test_a_checkpoint_of_llm_compressor():
    folder = FIXTURES / "compressed_int4"
    model = load_quantized(folder, dtype=torch.float32)
    assert len(quantized_keys(model)) == 7
    assert_same_model(model, stock_load(folder))


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "group", "group_size": 64},
        {"num_bits": 8, "type": "float", "strategy": "tensor"},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    ],
    ids=lambda weights: f"{weights['num_bits']}-{weights['strategy']}",
)
def test_the_schemes_of_compressed_tensors(weights, tmp_path):
    stock = make_decoder("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(stock, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in stock.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.uniform_(0.02, 0.04)
        if name.endswith("weight_zero_point"):
            is_used = not weights.get("symmetric", True)
            parameter.data.copy_(torch.randint(-3, 4, parameter.shape) * is_used)
    compressor = ModelCompressor.from_pretrained_model(stock)
    compressor.compress_model(stock)
    stock.save_pretrained(tmp_path / "theirs")
    compressor.update_config(tmp_path / "theirs")

    model = load_quantized(tmp_path / "theirs")
    assert len(quantized_keys(model)) == 7
    assert_same_model(model, stock_load(tmp_path / "theirs"))
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(model, stock_load(tmp_path / "ours"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fine_grained_fp8(family, tmp_path):
    sizes = {"moe_intermediate_size": 256, "num_experts": 2, "num_experts_per_tok": 2}
    stock = make_decoder(family, hidden_size=256, intermediate_size=384, **sizes)
    scheme = transformers.FineGrainedFP8Config()
    stock.config.quantization_config = scheme
    stock.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    layers = {name: tensor for name, tensor in tensors.items() if name.endswith("proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=scheme)).convert(layers)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    model = load_quantized(tmp_path)
    assert len(quantized_keys(model)) == (14 if family == "llama" else 12)
    assert_same_model(model, stock_load(tmp_path), 1e-3)


@pytest.mark.parametrize(
    ("family", "form", "options"),
    [
        *(("qwen2", form, {}) for form in FORMATS),
        ("mixtral", "int4", {}),
        ("qwen3_moe", "fp8", {"skip": "layers.0.mlp"}),
        ("llama", "int4", {"head": True, "embeddings": True}),
        ("llama", "int8", {"head": True, "changes": {"tie_word_embeddings": True}}),
        ("llama", "int4", {"changes": {"tie_word_embeddings": True}}),
    ],
)
def test_stock_transformers_loads_what_we_save(family, form, options, tmp_path):
    model, plain = quantized_decoder(family, form, **options)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_same_model(stock_load(tmp_path), plain)
    again = load_quantized(tmp_path)
    assert_same_model(again, plain)
    if "model.embed_tokens.weight" not in quantized_keys(model):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    is_tied = again.lm_head.weight is again.model.embed_tokens.weight
    assert is_tied == model.config.tie_word_embeddings


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_other_layouts_come_back(family, tmp_path):
    model, plain = quantized_decoder(family, "int4")
    model.generation_config.max_new_tokens = 3
    torch_kernels.optimize(model).save_pretrained(tmp_path)
    again = load_quantized(tmp_path)
    assert_same_model(again, plain)
    assert again.generation_config.max_new_tokens == 3


def test_activation_order_is_not_saved_without_it(tmp_path):
    with pytest.raises(ValueError, match="activation order"):
        load_quantized(FIXTURES / "gptq_act_order").save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_name_on_the_hub(monkeypatch):
    asked = []
    download = lambda name, **options: asked.append((name, options["revision"])) or FIXTURES / "awq"  # noqa: E731
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load_quantized("owner/model", revision="v2").name_or_path == "owner/model"
    assert asked == [("owner/model", "v2")]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"version": "GEMV"}, "version is 'gemv'"),
        ("awq", {"group_size": 16}, "2 x 128 scales for 128 inputs"),
        ("gptq_8_bits", {"bits": 3}, "bits is 3"),
        ("gptq_8_bits", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("compressed_int4", {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4"),
        ("compressed_int4", {"transform_config": {"config_groups": {}}}, "transform_config is"),
    ],
)
def test_an_unsupported_scheme_is_named(name, changes, message, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load_quantized(folder)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("awq", "model.layers.0.mlp.up_proj.qzeros"),
        ("awq", "model.norm.weight"),
        ("gptq_act_order", "model.layers.0.mlp.up_proj.scales"),
        ("gptq_act_order", "model.layers.0.mlp.up_proj.g_idx"),
        ("compressed_int4", "model.layers.0.mlp.up_proj.weight_packed"),
        ("compressed_int4", "model.layers.0.mlp.up_proj.weight_zero_point"),
    ],
)
def test_a_missing_tensor_is_named(name, key, tmp_path):
    shutil.copy(FIXTURES / name / "config.json", tmp_path)
    tensors = load_file(FIXTURES / name / "model.safetensors")
    del tensors[key]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{key} is missing"):
        load_quantized(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    shutil.copy(FIXTURES / "awq" / "config.json", tmp_path)
    whole = (FIXTURES / "awq" / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        load_quantized(tmp_path)


def test_codes_are_never_taken_for_values(tmp_path):
    stock = make_decoder(
        "qwen3_moe", moe_intermediate_size=32, num_experts=2, num_experts_per_tok=1
    )
    stock.config.quantization_config = transformers.FineGrainedFP8Config()
    tensors, key = stock.state_dict(), "model.layers.0.mlp.experts.down_proj"
    tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(2, 1, 1)}
    stock.save_pretrained(tmp_path, state_dict=tensors, save_original_format=False)
    with pytest.raises(ValueError, match=f"{key} is in FP8"):
        load_quantized(tmp_path)
