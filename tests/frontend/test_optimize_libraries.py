"""The entries by which trainers, pipelines and model libraries really call a model."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tests.support.optimize_models import (
    VOCABULARY,
    CountingBackend,
    batch,
    stock_and_optimized,
    tiny,
    transformers,
    trl_trainer,
    word_tokenizer,
)
from torch_kernels import explain
from torch_kernels.frontend.optimize._optimize import optimize_with

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*torch_kernels.optimize")]

_TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("method", "is_optimised_first", "with_lora"),
    [("SFT", True, False), ("SFT", False, True), ("DPO", True, False)],
)
def test_trl_takes_the_same_steps_on_our_ops(method, is_optimised_first, with_lora, tmp_path):
    stock, backend = tiny("llama", num_hidden_layers=2).float(), CountingBackend("aot_eager")
    model = copy.deepcopy(stock)
    if is_optimised_first:
        optimize_with(model, backend, fused_loss=True)
    for each in stock, model:
        trainer = trl_trainer(method, each, tmp_path, with_lora, use_cpu=True, bf16=False)
        if each is model and not is_optimised_first:
            optimize_with(trainer.model, backend, fused_loss=True)
        with torch.profiler.profile() as profile:
            trainer.train()
    assert_close(model.state_dict(), stock.state_dict())
    assert any("Kernels::" in each.key and "attention" in each.key for each in profile.events())
    history = explain(model)
    assert history.calls["LlamaDecoderLayer"].compiled >= 4
    assert history.eager_calls == 0
    assert sum(backend.mlps) == 1


def test_the_features_of_clip():
    tower = _TOWER | {"num_hidden_layers": 2}
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": VOCABULARY},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
    )
    stock, model, _ = stock_and_optimized(transformers.CLIPModel(config).double().eval())
    ids = batch()["input_ids"]
    with torch.no_grad():
        assert_close(model.get_text_features(ids), stock.get_text_features(ids))
    assert explain(model).replaced["attention"] == 1


def test_the_hidden_states_of_a_backbone_with_a_cache():
    stock, model, _ = stock_and_optimized(tiny("llama", num_hidden_layers=2).eval())
    ids = batch()["input_ids"]
    with torch.no_grad():
        ours, theirs = (each.model(ids, output_hidden_states=True) for each in (model, stock))
    assert_close(ours.hidden_states, theirs.hidden_states)
    assert_close(ours.past_key_values.layers[1].keys, theirs.past_key_values.layers[1].keys)
    assert explain(model).calls["LlamaDecoderLayer"] == (2, 0)


def test_the_features_of_timm():
    timm = pytest.importorskip("timm")
    vit = timm.models.VisionTransformer(8, 4, embed_dim=16, depth=2, num_heads=2)
    stock, model, backend = stock_and_optimized(vit.double().eval())
    images = batch("vit")["pixel_values"]
    with torch.no_grad():
        assert_close(model.forward_features(images), stock.forward_features(images))
    assert sum(backend.mlps) == 1


def test_a_pipeline_of_diffusers_and_its_decoder():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    pipeline = diffusers.LDMPipeline(
        diffusers.VQModel(**sizes),
        diffusers.UNet2DModel(8, **sizes, **blocks),
        diffusers.DDIMScheduler(),
    )
    pipeline.set_progress_bar_config(disable=True)

    def images():
        return pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")

    expected = images().images
    assert optimize_with(pipeline, CountingBackend()) is pipeline
    assert_close(images().images, expected)
    history = explain(pipeline)
    assert history.calls["UNet2DModel"] == (2, 0)
    decoder = [each for each in history.compilations if each.module == "ResnetBlock2D"]
    assert any(f.pattern == "conv2d" and not f.reason for each in decoder for f in each.findings)


def test_a_pipeline_of_transformers():
    pipeline = transformers.pipeline(
        "fill-mask", tiny("bert"), tokenizer=word_tokenizer(), device="cpu"
    )
    expected, backend = pipeline("w05 w09 w07"), CountingBackend()
    assert optimize_with(pipeline, backend) is pipeline
    assert_close(*([each["score"] for each in out] for out in (pipeline("w05 w09 w07"), expected)))
    assert backend.mlps == [1]


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny("bert").bert.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    stock, model, backend = stock_and_optimized(
        library.SentenceTransformer(str(tmp_path), device="cpu")
    )
    texts = ["w05 w06 w07", "w08 w09"]
    assert_close(model.encode(texts), stock.encode(texts))
    assert sum(backend.mlps) == 1
