"""Optimised transformers models skip their padding, and keep the stock model's results."""

import contextlib
import copy

import pytest
import torch
from torch.testing import assert_close

import torch_kernels
from tests.support.accuracy import assert_accurate
from tests.support.decoders import WITH_LOGITS, assert_same_logits, make_decoder, prompts
from tests.support.downloads import require_download
from tests.support.optimize_models import (
    SIZES,
    VOCABULARY,
    CountingBackend,
    tiny,
    transformers,
    with_lora,
)
from tests.support.padded import MASKS, ProductRows, reasons
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._target import Target

pytestmark = pytest.mark.slow


def optimized(stock, compiler="eager", skip_padding=None, target=Target.ANY_DTYPE, **options):
    backend = CountingBackend(compiler, target)
    backend.skips_padding = skip_padding
    return optimize_with(copy.deepcopy(stock), backend, False, **options), backend


def inputs_for(mask, device="cpu"):
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def labelled(mask, device="cpu"):
    inputs = inputs_for(mask, device)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def loss_and_gradients(model, inputs, autocast=None):
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    loss.backward()
    return [loss.detach(), *(x.grad.clone() for x in model.parameters() if x.grad is not None)]


def assert_trains_alike(model, stock, inputs):
    # transformers computes its loss in float32.
    found = (loss_and_gradients(each, inputs) for each in (model, stock))
    assert_close(*found, rtol=1e-4, atol=1e-6)


def built(class_name, like="llama", **settings):
    model_class = getattr(transformers, class_name)
    config = tiny(like).config.to_diff_dict() | settings
    return model_class(model_class.config_class(**config)).double()


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


LANGUAGE_MODELS = {
    "qwen3": lambda: built("Qwen3ForCausalLM", num_key_value_heads=1),
    "gpt2": lambda: tiny("gpt2"),
    "a window, checkpointed": lambda: checkpointed(built("MistralForCausalLM", sliding_window=4)),
    "lora": lambda: with_lora(tiny("llama"), ("q_proj", "down_proj")),
}


@pytest.mark.parametrize("make", LANGUAGE_MODELS.values(), ids=LANGUAGE_MODELS)
def test_fine_tuning_computes_the_real_tokens(make):
    stock = make().train()
    model, backend = optimized(stock, fused_loss=True)
    for mask in MASKS.values():
        assert_trains_alike(model, stock, labelled(mask))
    assert reasons(backend) == [None]
    with ProductRows() as products:
        model(**labelled(MASKS["right"]))
    assert set(products.rows) == {64}  # 61 of 160 are real.


def test_the_end_of_the_last_layer_computes_only_what_is_scored():
    stock, inputs = (
        checkpointed(tiny("llama", num_hidden_layers=2)).train(),
        labelled(MASKS["holes"]),
    )
    model, _ = optimized(stock, fused_loss=True)
    for first in 40, 20:
        inputs["labels"] = labelled(MASKS["holes"])["labels"].index_fill(
            1, torch.arange(first), -100
        )
        inputs["labels"][0, 30] = 5
        assert_trains_alike(model, stock, inputs)
    with ProductRows(("gated_mlp",)) as products:
        model(**inputs)
    assert products.rows == [64, 32]


def test_experts_get_the_real_tokens(device):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 2, "use_cache": False}
    # Each token gets both experts, so that no rounding changes its choice.
    stock = built("MixtralForCausalLM", **sizes).to(device).bfloat16().train()
    exact = copy.deepcopy(stock).float()
    model, backend = optimized(stock, "inductor" if device == "cuda" else "eager", fused_loss=True)
    for mask in MASKS["right"], MASKS["left"]:
        inputs = labelled(mask, device)
        with (
            ProductRows(("grouped_gemm",))
            if device == "cpu"
            else contextlib.nullcontext() as products
        ):
            found = loss_and_gradients(model, inputs)
        for ours, theirs in zip(found, loss_and_gradients(exact, inputs), strict=True):
            assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert reasons(backend) == [None]
    assert products is None or set(products.rows) == {2 * 80}


@pytest.mark.parametrize(
    "family", ["qwen3", "mistral", "gpt2", "mixtral", "int8 mixtral", "gemma2"]
)
def test_the_prompt_of_generate(family, device, on_hopper, monkeypatch):
    if (family, device, on_hopper) == ("mixtral", "cuda", False):
        pytest.skip("without the grouped product, experts keep transformers' loop")
    monkeypatch.setattr("torch_kernels.decode._padding.least_tokens", lambda *_, **__: 0)
    is_exact = device == "cpu" or "mixtral" not in family
    stock = make_decoder(family.split()[-1], device, torch.float32 if is_exact else torch.bfloat16)
    if "int8" in family:
        torch_kernels.quantize_weights(stock, "int8", progress=False)
    given = prompts(stock, (9, 2, 1, 4)) | WITH_LOGITS | {"max_new_tokens": 3 if is_exact else 1}
    model = torch_kernels.optimize(copy.deepcopy(stock))
    model.generate(**given)
    with ProductRows(("grouped_gemm", "quantized_linear", "linear", "mlp")) as products:
        ours = model.generate(**given | {"max_new_tokens": 1})
    assert 16 in products.rows
    assert not {36, 2 * 36} & set(products.rows)
    if is_exact:
        assert_same_logits(model.generate(**given), stock.generate(**given))
    else:
        assert_close(ours.logits, stock.generate(**given).logits, rtol=0.1, atol=0.1)


def test_trl_fine_tunes_a_pretrained_model_on_its_real_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    require_download(name)
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model, backend = optimized(stock, target=Target.DEVICE)
    texts = ["Yes.", "The river had frozen. " * 8, "Where is the station?"]
    logs = []
    for each in stock, model:
        settings = {"optim": "sgd", "learning_rate": 0.01, "logging_steps": 1, "max_steps": 2}
        config = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, save_strategy="no", **settings)
        trainer = trl.SFTTrainer(
            each, config, train_dataset=datasets.Dataset.from_dict({"text": texts})
        )
        trainer.train()
        logs.append([[x["loss"], x["grad_norm"]] for x in trainer.state.log_history[:2]])
    assert_close(*logs, rtol=1e-4, atol=0)
    assert_close(model.state_dict(), stock.state_dict())
    assert set(reasons(backend)) == {None}
    assert backend.padding.padded > backend.padding.tokens / 4


def with_trls_head(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    return model


@pytest.mark.parametrize("make", LANGUAGE_MODELS.values(), ids=LANGUAGE_MODELS)
def test_layers_that_are_compiled_apart(make, monkeypatch):
    monkeypatch.setitem(SIZES, "num_hidden_layers", 2)
    stock = make().train()
    model, backend = optimized(stock)
    for each in stock, model:
        with_trls_head(each.get_base_model() if hasattr(each, "peft_config") else each)
    batches = [labelled(MASKS[name]) for name in ("right", "left", "holes", "an empty sequence")]
    batches.append(labelled(MASKS["right"]))
    batches[-1]["labels"][1, 20] = 5  # In the padding, and yet it counts.
    for inputs in batches:
        assert_trains_alike(model, stock, inputs | {"fused_lm_head": True})
    with ProductRows() as products:
        model(**labelled(MASKS["right"]), fused_lm_head=True)
    assert 64 in products.rows
    assert set(reasons(backend)) == {None}


class Smoothing(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, x):
        return x + x.roll(self.shift, 1) if self.shift else x


@pytest.mark.parametrize("reader", ["a hook", "one layer"])
def test_compiled_layers_keep_the_padding_that_something_reads(reader):
    stock = tiny("llama", num_hidden_layers=2).train()
    if reader == "a hook":
        stock.model.norm.register_forward_pre_hook(lambda _, args: Smoothing(2)(*args))
    for index, layer in enumerate(stock.model.layers if reader == "one layer" else ()):
        layer.input_layernorm = Smoothing(2 * index)
    model, backend = optimized(stock)
    for each in model, stock:
        with_trls_head(each)
    for _ in range(2):
        assert_trains_alike(model, stock, labelled(MASKS["left"]) | {"fused_lm_head": True})
    assert backend.padding.flops_saved == 0


def test_sdpa_gets_its_padding_back_and_inductor_compiles_that():
    stock = built("BertForSequenceClassification", "bert", hidden_size=512, intermediate_size=8192)
    stock = stock.float().eval()
    model, backend = optimized(stock, "inductor", target=Target.DEVICE)
    with torch.no_grad():
        for inputs in map(inputs_for, MASKS.values()):
            assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert reasons(backend) == [None]
    assert backend.padding.flops_saved > 0


def test_quantised_layers_are_packed():
    stock = built("LlamaForSequenceClassification", hidden_size=64, intermediate_size=64).bfloat16()
    torch_kernels.quantize_weights(stock.eval(), "int8", progress=False)
    (model, backend), inputs = optimized(stock), inputs_for(MASKS["right"])
    assert_close(model(**inputs).logits, stock(**inputs).logits, rtol=0.02, atol=0.005)
    assert reasons(backend) == [None]


def test_a_decoders_classifier_reads_its_last_token():
    stock = built("LlamaForSequenceClassification").eval()
    model, backend = optimized(stock)
    for inputs in map(inputs_for, MASKS.values()):
        assert_close(model(**inputs).logits, stock(**inputs).logits)
    assert reasons(backend) == [None]


def test_the_cache_of_a_skipped_prompt_continues():
    stock, inputs = tiny("llama").eval(), inputs_for(MASKS["left"])
    model, backend = optimized(stock)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    caches = [each(**inputs, logits_to_keep=1).past_key_values for each in (model, stock)]
    step = torch.full((len(mask), 1), 5)
    assert_close(*(stock(step, mask, past_key_values=cache).logits for cache in caches))
    assert reasons(backend) == [None]


@pytest.mark.parametrize("skip_padding", [None, False, True])
def test_padded_positions_are_zeros_only_when_asked(skip_padding):
    stock, inputs = built("BertModel", "bert").eval(), inputs_for(MASKS["left"])
    model, backend = optimized(stock, skip_padding=skip_padding)
    ours, theirs = model(**inputs), stock(**inputs)
    kept = inputs["attention_mask"].unsqueeze(-1) if skip_padding else 1
    assert_close(ours.last_hidden_state, theirs.last_hidden_state * kept)
    assert_close(ours.pooler_output, theirs.pooler_output)
    assert (backend.padding.tokens > 0) == bool(skip_padding)


def test_a_learnt_bias_in_the_mask():
    stock = transformers.T5EncoderModel(tiny("t5").config).double().eval()
    model, backend = optimized(stock, skip_padding=True)
    for inputs in map(inputs_for, (MASKS["left"], MASKS["holes"])):
        expected = stock(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(-1)
        # Its norms work in float32.
        assert_close(model(**inputs).last_hidden_state.float(), expected.float())
    assert backend.padding.flops_saved > 0


def test_pretrained_sentence_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    require_download(name)
    stock = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    model, backend = optimized(stock, skip_padding=True)
    texts = ["Yes.", "The river had frozen. " * 8, "Where is the station?"]
    assert_close(model.encode(texts), stock.encode(texts))
    assert backend.padding.flops_saved > 0


def test_what_crosses_a_graph_break_keeps_its_padding():
    class Broken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = built("BertModel", "bert").eval()

        def forward(self, **inputs):
            hidden = self.bert(**inputs).last_hidden_state
            torch._dynamo.graph_break()
            return hidden.mean(1)

    stock, inputs = Broken(), inputs_for(MASKS["right"])
    assert_close(optimized(stock, skip_padding=True)[0](**inputs), stock(**inputs))


@pytest.mark.parametrize("has_offsets", [False, True])
def test_a_flattened_batch_gets_offsets(has_offsets):
    stock = built("MistralForCausalLM", sliding_window=4, use_cache=False).train()
    model, backend = optimized(stock, fused_loss=True)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=has_offsets)
    for lengths in [20], [3, 1, 16], [2] * 10:
        samples = [{"input_ids": torch.randint(3, VOCABULARY, (n,)).tolist()} for n in lengths]
        assert_trains_alike(model, stock, collate(samples))
    assert [[x.pattern for x in graph].count("documents") for graph in backend.graphs] == [1]


def test_explain_says_what_the_option_would_save():
    model = built("BertModel", "bert").eval()
    report = torch_kernels.explain(model, **inputs_for(MASKS["right"]))
    assert report.padding[:2] == (160, 99 / 160)
    assert "Padding: 62% of 160 tokens. skip_padding=True would save" in str(report)


def test_skip_padding_is_a_bool():
    with pytest.raises(TypeError, match="skip_padding is 'yes'"):
        torch_kernels.optimize(tiny("llama"), skip_padding="yes")
    compiled = torch.compile(torch.relu, backend="torch_kernels", options={"skip_padding": True})
    with pytest.raises(RuntimeError, match="the backend takes only False"):
        compiled(torch.ones(1))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_on_the_gpu(mode):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
    exact = tiny("llama", **sizes, use_cache=False).cuda().train()
    stock = copy.deepcopy(exact).float()
    model, backend = optimized(stock, "inductor", fused_loss=True, mode=mode)
    for mask in [*MASKS.values()] * 3:
        inputs = labelled(mask.repeat_interleave(5, 1), "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        found = [loss_and_gradients(each, inputs, torch.bfloat16)[1:] for each in (model, stock)]
        assert_accurate(*found, loss_and_gradients(exact, inputs)[1:])
    assert reasons(backend) == [None]
