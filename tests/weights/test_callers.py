"""Quantised models under the libraries that train and serve them."""

import peft
import pytest
import torch
import transformers

import torch_kernels
from tests.support.decoders import paths, prompts
from tests.support.optimize_models import (
    VOCABULARY,
    stock_and_optimized,
    tiny,
    trl_trainer,
    word_tokenizer,
)
from tests.support.quantized_models import quantized_decoder

_SMALL = {"num_hidden_layers": 1, "vocab_size": VOCABULARY}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_lora_trains_over_frozen_weights(family, device):
    gradients = []
    for base in quantized_decoder(family, "int4", device):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        given = prompts(base, (7, 7))
        model(**given, labels=given["input_ids"]).loss.backward()
        gradients.append([each.grad for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_merging_an_adapter_is_refused():
    model, _ = quantized_decoder("llama", "int8")
    with pytest.raises(TypeError, match="Merge adapters into the original model"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).merge_and_unload()


def test_trainer_on_an_optimised_model(tmp_path):
    model, _ = quantized_decoder("llama", "int4", changes={"num_hidden_layers": 1})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    _, model, backend = stock_and_optimized(model, fused_loss=True)
    options = {"max_steps": 4, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 4}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    data = [{"input_ids": [*range(2, 10)], "labels": [*range(2, 10)]}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    with torch.profiler.profile() as profile:
        trainer.train()
    assert "Kernels::quantized_linear" in {event.name for event in profile.events()}
    assert len(backend.graphs) == 1
    assert trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"]
    assert (tmp_path / "checkpoint-4" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_trl_trains_the_same_adapters(tmp_path):
    model, plain = quantized_decoder("llama", "int4", changes=_SMALL)
    adapters = []
    for each in plain, stock_and_optimized(model, fused_loss=True)[1]:
        trainer = trl_trainer("SFT", each, tmp_path, with_adapters=True, use_cpu=True, bf16=False)
        with torch.profiler.profile() as profile:
            trainer.train()
        adapters.append(peft.get_peft_model_state_dict(trainer.model))
    assert "Kernels::quantized_linear" in {event.name for event in profile.events()}
    torch.testing.assert_close(*adapters, rtol=1e-3, atol=1e-4)


def test_a_pipeline_generates_the_same_text():
    model, plain = quantized_decoder("llama", "int8", changes=_SMALL)
    ours, stock = (
        transformers.pipeline("text-generation", each, tokenizer=word_tokenizer(), device="cpu")
        for each in (model, plain)
    )
    torch_kernels.optimize(ours)
    options = {"max_new_tokens": 5, "do_sample": False}
    assert ours("w05 w06", **options) == stock("w05 w06", **options)
    assert paths(model) == {"our loop": 1}


@pytest.mark.slow
def test_sentence_transformers_gives_nearly_the_same_embeddings(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tiny("bert").bert.float().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["w05 w06", "w08"]
    expected = model.encode(texts)
    torch_kernels.quantize_weights(model, "int8", progress=False)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model.encode(texts), expected, rtol=0, atol=1e-2)
    assert "Kernels::quantized_linear" in {event.name for event in profile.events()}
