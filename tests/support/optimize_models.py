"""One-layer transformers models, and a backend that shows what reached it."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.accuracy import assert_accurate
from torch_kernels.frontend.explain._state import entries_of, with_entries
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

transformers = pytest.importorskip("transformers")

VOCABULARY = 53
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = {"intermediate_size": 32, "num_key_value_heads": 2}
_ENCODER = {
    "intermediate_size": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "bert": ("BertForMaskedLM", _ENCODER),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 8, "patch_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_kv": 8, "d_ff": 32, "num_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "phi": ("PhiForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "final_logit_softcapping": 0.05}),
    "cohere": ("CohereForCausalLM", _DECODER),
    "granite": ("GraniteForCausalLM", _DECODER | {"logits_scaling": 0.25}),
    "bamba": (
        "BambaForCausalLM",
        _DECODER | {"z_loss_coefficient": 0.5, "attn_layer_indices": [0], "mamba_n_heads": 2},
    ),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        _DECODER
        | {
            "num_hidden_layers": 4,
            "head_dim": 32,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "use_cache": False,
        },
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        _DECODER | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        _DECODER
        | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        _DECODER | {"output_router_logits": True, "experts_implementation": "eager"},
    ),
}


def mlp(width=32):
    return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16)).double()


def rows(length=5):
    return torch.randn(2, length, 16, dtype=torch.float64)


def tiny(name, **settings):
    """In float64, where the rewritten model must agree with the stock one."""
    class_name, defaults = _MODELS[name]
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**SIZES | defaults | settings)).double()


def with_lora(model, targets=("q_proj", "v_proj")):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=8, target_modules=list(targets), init_lora_weights=False
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return peft.get_peft_model(model, config)


def batch(name="llama", length=7):
    """Two labelled samples, of which the first is padded."""
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8).double(), "labels": torch.tensor([0, 1])}
    ids = torch.randint(3, VOCABULARY, (2, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def word_tokenizer():
    """Its words are w00, w01 and so on."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel(
        {f"w{index:02}": index for index in range(VOCABULARY)}, "w03"
    )
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w00", eos_token="w02", mask_token="w09"
    )


def trl_trainer(method, model, folder, with_adapters=False, length=6, **settings):
    """TRL's SFT or DPO trainer, for two steps on random words."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    torch.manual_seed(1)
    columns = ("text",) if method == "SFT" else ("prompt", "chosen", "rejected")
    words = torch.randint(10, VOCABULARY, (len(columns), 32, length)).tolist()
    texts = [["".join(f" w{word}" for word in row) for row in column] for column in words]
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
    config = getattr(trl, f"{method}Config")(
        folder, optim="sgd", save_strategy="no", disable_tqdm=True, **steps | settings
    )
    config._n_gpu = min(config.n_gpu, 1)  # or it would use nn.DataParallel where there are more
    extras = {}
    if with_adapters:
        extras["peft_config"] = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")
    elif method == "DPO":
        extras["ref_model"] = type(model)(model.config).to(model.dtype)
    return getattr(trl, f"{method}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_dict(dict(zip(columns, texts, strict=True))),
        processing_class=word_tokenizer(),
        **extras,
    )


class CountingBackend(Backend):
    def __init__(self, compiler="eager", target=Target.ANY_DTYPE):
        super().__init__(target, compiler)
        self.fused_losses, self.modes = [], []

    def __call__(self, module, example_inputs, **settings):
        losses = sum("linear_cross_entropy" in str(node.target) for node in module.graph.nodes)
        compiled = super().__call__(module, example_inputs, **settings)
        self.fused_losses.append(losses)
        self.modes.append(settings.get("mode"))
        return compiled

    @property
    def mlps(self):
        """For each graph, how many MLPs were replaced: one for each layer that it holds."""
        return [
            sum(found.pattern.endswith("mlp") and found.reason is None for found in graph)
            for graph in self.graphs
        ]


def stock_and_optimized(model, compiler="eager", **options):
    stock, backend = copy.deepcopy(model), CountingBackend(compiler)
    return stock, optimize_with(model, backend, **options), backend


@contextlib.contextmanager
def optimized_with(model, backend, **options):
    """Optimises it until the block ends, as `explain` does."""
    with with_entries(entries_of(model)):
        yield optimize_with(model, backend, False, **options)


def loss_and_gradients(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), [p.grad for p in model.parameters() if p.requires_grad]


def assert_trains_alike(model, stock, inputs):
    assert_close(loss_and_gradients(model, inputs), loss_and_gradients(stock, inputs))


def assert_trains_accurately(model, stock, exact, inputs):
    """For products in bfloat16, at whose precision the loss is judged. `exact` is in float64."""

    def results(each, loss_dtype):
        loss, gradients = loss_and_gradients(each, inputs)
        return loss.to(loss_dtype), torch.cat([gradient.flatten() for gradient in gradients])

    ours, pytorch = (results(each, torch.bfloat16) for each in (model, stock))
    assert_accurate(ours, pytorch, results(exact, torch.float64))
