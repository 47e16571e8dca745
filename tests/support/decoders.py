"""Small decoders of transformers with random weights, and prompts for them."""

import copy

import torch
import transformers

import torch_kernels

VOCABULARY, WINDOW = 96, 4
WITH_LOGITS = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_GEMMA = _LLAMA | {
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_SIZES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": _GEMMA,
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "t5": {
        "d_model": 32,
        "d_ff": 48,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "whisper": {
        "d_model": 32,
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    | {
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    },
}
FAMILIES = tuple(_SIZES)


def make_decoder(family, device="cpu", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **tokens | _SIZES.get(family, _LLAMA) | changes
    )
    kind = {
        "t5": transformers.AutoModelForSeq2SeqLM,
        "whisper": transformers.AutoModelForSpeechSeq2Seq,
    }.get(family, transformers.AutoModelForCausalLM)
    model = kind.from_config(config).eval()
    # The default leaves the norms at 1, the biases at 0, and attention nearly uniform.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2 if weight.dim() == 1 else 0.1)
    return model.to(device, dtype)


def optimized(stock):
    return torch_kernels.optimize(copy.deepcopy(stock))


def prompts(model, lengths=(6,), seed=0):
    """A batch, padded on the left, or on the right for an encoder."""
    generator = torch.Generator().manual_seed(seed)
    if model.config.model_type == "whisper":
        features = torch.randn(len(lengths), 8, 20, generator=generator)
        return {"input_features": features.to(model.device, model.dtype)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask if model.config.is_encoder_decoder else mask.flip(1)).long()
    tokens = torch.randint(2, VOCABULARY, mask.shape, generator=generator) * mask
    return {"input_ids": tokens.to(model.device), "attention_mask": mask.to(model.device)}


def paths(model):
    return torch_kernels.explain(model).generations


def cache_name(output):
    return "cache" if "cache" in output else "past_key_values"


def assert_same_logits(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)


class Forced:
    """A logits processor that makes `generate` follow a given text."""

    def __init__(self, sequences):
        self.sequences = sequences

    def __call__(self, so_far, scores):
        wanted = self.sequences[:, so_far.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)
