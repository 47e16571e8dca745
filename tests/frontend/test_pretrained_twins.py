"""The pretrained models' architectures, with two blocks and seeded random weights."""

import copy

import pytest
import timm
import torch
import transformers

from tests.support import pattern_counts
from tests.support.pattern_counts import CHECKPOINTED, INFERENCE, TRAINING
from tests.support.whole_models import (
    NO_DROPOUT,
    SIDES,
    Comparison,
    assert_all_accurate,
    check_decoding,
    gradients_by_kind,
    on_references,
    with_own_labels,
)
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend

pytestmark = pytest.mark.slow

# Each with where the pretrained model's configuration is not the class's default.
ARCHITECTURES = {
    "bert": (transformers.BertForMaskedLM, {}),
    "gpt2": (transformers.GPT2LMHeadModel, {}),
    "vit": (transformers.ViTForImageClassification, {"num_labels": 1000}),
    "t5": (
        transformers.T5ForConditionalGeneration,
        {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "llama": (
        transformers.LlamaForCausalLM,
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "vocab_size": 49152,
            "tie_word_embeddings": True,
        },
    ),
}
TINY = {"hidden_size": 48, "num_attention_heads": 6, "intermediate_size": 96, "vocab_size": 101}
TINY |= {"image_size": 32, "bos_token_id": 1, "eos_token_id": 2}


def with_random_vectors(model):
    """As initialised, a bias or a norm's weight could be dropped unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def build(name, device, dtype, **changes):
    model_class, settings = ARCHITECTURES[name]
    settings = settings | NO_DROPOUT.get(name, {}) | {"num_hidden_layers": 2} | changes
    with torch.device(device):
        return with_random_vectors(model_class(model_class.config_class(**settings))).to(dtype)


def padded_tokens(model, side, length):
    lengths = torch.tensor([[length], [length // 4], [length - 3]])
    live = torch.arange(length) < lengths
    live = live.flip(1) if side == "left" else live
    tokens = torch.randint(3, model.config.vocab_size, live.shape) * live
    return {"input_ids": tokens.to(model.device), "attention_mask": live.to(model.device).long()}


def compare(model, length):
    if model.config.model_type != "vit":
        return Comparison(model, [with_own_labels(padded_tokens(model, s, length)) for s in SIDES])
    size = model.config.image_size
    with torch.device(model.device):
        images = torch.randn(8, 3, size, size, dtype=model.dtype)
        batch = {"pixel_values": images, "labels": torch.randint(model.config.num_labels, (8,))}
    return Comparison(model, [batch])


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, TRAINING) for name in ARCHITECTURES), ("llama", CHECKPOINTED)]
)
def test_spelled_out_attention(name, mode):
    # These two take their norms in float32 whatever their dtype.
    dtype = torch.float32 if name in ("t5", "llama") else torch.float64
    model = build(name, "cpu", dtype, attn_implementation="eager", **TINY)
    backend = on_references("aot_eager" if mode == CHECKPOINTED else "eager")
    compare(model, length=17).check(mode, backend)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "mode"),
    [*((name, TRAINING) for name in ARCHITECTURES), ("bert", INFERENCE), ("llama", CHECKPOINTED)],
)
def test_the_kernels_under_inductor(name, mode):
    compare(build(name, "cuda", torch.bfloat16), length=150).check(mode, Backend())


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama"])
def test_decoding_on_the_kernels(name):
    model = build(name, "cuda", torch.bfloat16)
    check_decoding(model, padded_tokens(model, "left", 150), Backend())


def test_decoding_on_the_references():
    model = build("llama", "cpu", torch.float32, attn_implementation="eager", **TINY)
    check_decoding(model, padded_tokens(model, "left", 17), on_references())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_a_timm_vit(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float64
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=160)
    model = with_random_vectors(model).to(device, dtype)
    images = torch.randn(8, 3, 160, 160).to(device, dtype)
    gradient = torch.randn(8, model.num_classes).to(device, dtype)

    def results(model, dtype):
        logits = model(images.to(dtype))
        logits.backward(gradient.to(dtype))
        return {"the logits": logits.detach()} | gradients_by_kind(model)

    stock = results(model, dtype)
    exact = results(copy.deepcopy(model).double(), torch.float64)
    backend = Backend() if device == "cuda" else on_references("aot_eager")
    assert_all_accurate(results(optimize_with(model, backend), dtype), stock, exact)
    assert pattern_counts.replaced(backend) == [pattern_counts.timm_vit(2, TRAINING)]
