"""The families, each at its real width with few layers, and at a tiny size."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Settings = dict[str, Any]
# From whether the model is tiny, the keyword arguments of a call.
Inputs = Callable[[bool], dict[str, Tensor]]


class Family(NamedTuple):
    """`name` is that of the model's class, or of timm's model. `tiny` amends `settings`."""

    library: str
    name: str
    settings: Settings
    tiny: Settings
    inputs: Inputs
    trains: bool = False
    has_inductor_peer: bool = True

    @property
    def fuses_loss(self) -> bool:
        return self.name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))

    def build(self, *, tiny: bool) -> nn.Module:
        """With random weights in bfloat16, on the default device."""
        library = importlib.import_module(self.library)
        settings = self.settings | (self.tiny if tiny else {})
        torch.manual_seed(0)
        if self.library == "transformers":
            model_class = getattr(library, self.name)
            model = model_class._from_config(
                model_class.config_class(**settings), dtype=torch.bfloat16
            )
        elif self.library == "timm":
            model = library.create_model(self.name, **settings).bfloat16()
        else:
            model = nn.Module.bfloat16(getattr(library, self.name)(**settings))
        return (model.get_encoder() if self.name == "WhisperModel" else model).train(self.trains)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _text(batch: int, length: int, *, labels: bool = True) -> Inputs:
    def make(tiny: bool) -> dict[str, Tensor]:
        tokens = torch.randint(3, *((256, (2, 80)) if tiny else (30000, (batch, length))))
        return {"input_ids": tokens} | ({"labels": tokens.clone()} if labels else {})

    return make


def _images(batch: int, side: int, tiny_side: int, name: str = "pixel_values") -> Inputs:
    return lambda tiny: {
        name: _random(*((2, 3, tiny_side, tiny_side) if tiny else (batch, 3, side, side)))
    }


def _sizes(hidden: int, mlp: int, heads: int, layers: int = 2, **more: Any) -> Settings:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
    } | more


def _decoder(
    name: str,
    settings: Settings,
    tiny: Settings | None = None,
    batch: tuple[int, int] = (2, 2048),
    **more: Any,
) -> Family:
    common = {
        "vocab_size": 32000,
        "use_cache": False,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    shrunk = _sizes(128, 256, 2, vocab_size=256, num_key_value_heads=2) | (tiny or {})
    return Family("transformers", name, common | settings, shrunk, _text(*batch), True, **more)


def _encoder(
    name: str, settings: Settings, inputs: Inputs, tiny: Settings, trains: bool = False
) -> Family:
    return Family("transformers", name, settings, _sizes(128, 256, 2) | tiny, inputs, trains)


def _timm(
    name: str, settings: Settings, tiny: Settings, inputs: Inputs, trains: bool = False
) -> Family:
    return Family("timm", name, settings, tiny | {"num_classes": 16}, inputs, trains)


def _whisper_inputs(tiny: bool) -> dict[str, Tensor]:
    return {"input_features": _random(*((2, 80, 200) if tiny else (16, 80, 3000)))}


def _dit_inputs(tiny: bool) -> dict[str, Tensor]:
    batch, side = (2, 16) if tiny else (64, 32)
    classes = torch.arange(batch)
    return {
        "hidden_states": _random(batch, 4, side, side),
        "timestep": classes,
        "class_labels": classes,
    }


def _sd3_inputs(tiny: bool) -> dict[str, Tensor]:
    side, words, width = (16, 8, 64) if tiny else (128, 333, 4096)
    return {
        "hidden_states": _random(2, 16, side, side),
        "encoder_hidden_states": _random(2, words, width),
        "pooled_projections": _random(2, width // 2),
        "timestep": torch.tensor([10.0, 500.0]),
    }


def _flux_inputs(tiny: bool) -> dict[str, Tensor]:
    patches, words, width = (64, 8, 64) if tiny else (4096, 512, 4096)
    return {
        "hidden_states": _random(1, patches, 64),
        "encoder_hidden_states": _random(1, words, width),
        "pooled_projections": _random(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randint(64, (patches, 3)).float(),
        "txt_ids": torch.zeros(words, 3),
    }


def _sdxl_inputs(tiny: bool) -> dict[str, Tensor]:
    batch, channels, side, width = (2, 128, 8, 64) if tiny else (8, 1280, 32, 2048)
    return {
        "hidden_states": _random(batch, channels, side, side),
        "encoder_hidden_states": _random(batch, 77, width),
    }


_FEW_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

FAMILIES = {
    "llama": _decoder("LlamaForCausalLM", _sizes(2048, 8192, 32, num_key_value_heads=8)),
    "qwen3": _decoder("Qwen3ForCausalLM", _sizes(2048, 6144, 16, num_key_value_heads=8)),
    "gemma2": _decoder("Gemma2ForCausalLM", {"num_hidden_layers": 2, "vocab_size": 64000}),
    "gemma3": _decoder(
        "Gemma3ForCausalLM",
        _sizes(1152, 6912, 4, 6, num_key_value_heads=1, sliding_window=512),
        {"sliding_window": 32},
        (2, 4096),
    ),
    "phi3": _decoder("Phi3ForCausalLM", {"num_hidden_layers": 2}, {"hidden_size": 192}),
    "phi2": _decoder(
        "PhiForCausalLM", _sizes(2560, 10240, 32, partial_rotary_factor=0.4), {"hidden_size": 160}
    ),
    "gpt2": _decoder(
        "GPT2LMHeadModel", {"num_hidden_layers": 4, "vocab_size": 50257}, batch=(8, 1024)
    ),
    "cohere": _decoder("Cohere2ForCausalLM", _sizes(4096, 14336, 32, num_key_value_heads=8)),
    "nemotron": _decoder("NemotronForCausalLM", _sizes(3072, 9216, 24, num_key_value_heads=8)),
    "gpt_oss": _decoder(
        "GptOssForCausalLM",
        {"num_hidden_layers": 2, "num_local_experts": 8, "intermediate_size": 1440},
        _FEW_EXPERTS | {"sliding_window": 32},
        (2, 1024),
    ),
    "qwen3_moe": _decoder(
        "Qwen3MoeForCausalLM",
        {"num_hidden_layers": 1, "num_experts": 64, "head_dim": 128},
        {"num_experts": 16, "moe_intermediate_size": 64},
        (4, 2048),
    ),
    "deepseek_v2": _decoder(
        "DeepseekV2ForCausalLM",
        _sizes(
            2048,
            10944,
            16,
            first_k_dense_replace=1,
            q_lora_rank=None,
            n_routed_experts=32,
            num_experts_per_tok=6,
            moe_intermediate_size=1408,
        ),
        {"n_routed_experts": 8, "moe_intermediate_size": 64, "kv_lora_rank": 64},
    ),
    "qwen3_5": _decoder(
        "Qwen3_5ForCausalLM",
        _sizes(1024, 3584, 8, 4, num_key_value_heads=2, linear_num_value_heads=16),
        {"num_hidden_layers": 4, "linear_num_value_heads": 2, "linear_num_key_heads": 2},
        (4, 1024),
        has_inductor_peer=False,
    ),
    "t5": Family(
        "transformers",
        "T5ForConditionalGeneration",
        {
            "d_model": 768,
            "d_ff": 2048,
            "num_heads": 12,
            "num_layers": 2,
            "feed_forward_proj": "gated-gelu",
            "use_cache": False,
            "decoder_start_token_id": 0,
        },
        {"d_model": 128, "d_ff": 256, "num_heads": 2, "num_layers": 1, "vocab_size": 256},
        _text(16, 512),
        trains=True,
    ),
    "bert": _encoder(
        "BertModel",
        {"num_hidden_layers": 4},
        _text(32, 512, labels=False),
        {"vocab_size": 256},
        True,
    ),
    "modernbert": _encoder(
        "ModernBertModel",
        {"num_hidden_layers": 3},
        _text(8, 2048, labels=False),
        {},
    ),
    "siglip": _encoder(
        "SiglipVisionModel",
        _sizes(1152, 4304, 16, 6, patch_size=14, image_size=384),
        _images(32, 384, 116),
        {"hidden_size": 144, "image_size": 116},
    ),
    "clip": _encoder(
        "CLIPVisionModel",
        _sizes(1024, 4096, 16, 6, patch_size=14),
        _images(64, 224, 112),
        {"image_size": 112},
    ),
    "dinov2": _encoder(
        "Dinov2Model",
        {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 4},
        _images(64, 224, 112),
        {},
    ),
    "whisper": Family(
        "transformers",
        "WhisperModel",
        {
            "d_model": 1280,
            "encoder_ffn_dim": 5120,
            "encoder_attention_heads": 20,
            "encoder_layers": 6,
            "decoder_layers": 0,
        },
        {
            "d_model": 256,
            "encoder_ffn_dim": 512,
            "encoder_attention_heads": 4,
            "encoder_layers": 2,
            "max_source_positions": 100,
        },
        _whisper_inputs,
    ),
    "vit": _timm(
        "vit_base_patch16_224",
        {"depth": 4},
        {"embed_dim": 128, "num_heads": 2, "depth": 2, "img_size": 64},
        _images(128, 224, 64, "x"),
        True,
    ),
    "eva02": _timm(
        "eva02_base_patch14_224",
        {"depth": 4},
        {"embed_dim": 192, "num_heads": 3, "depth": 2, "img_size": 56},
        _images(64, 224, 56, "x"),
    ),
    "swin": _timm(
        "swin_base_patch4_window7_224",
        {"depths": (2, 2, 2, 2)},
        {"embed_dim": 32, "depths": (2, 2), "num_heads": (1, 2), "img_size": 56},
        _images(64, 224, 56, "x"),
        True,
    ),
    "convnext": _timm(
        "convnext_base",
        {"depths": (1, 1, 3, 1)},
        {"dims": (64, 128, 128, 128), "depths": (1, 1, 1, 1)},
        _images(128, 224, 64, "x"),
    ),
    "dit": Family(
        "diffusers",
        "DiTTransformer2DModel",
        {"num_layers": 4},
        {"num_attention_heads": 2, "num_layers": 2, "sample_size": 16},
        _dit_inputs,
        True,
    ),
    "sd3": Family(
        "diffusers",
        "SD3Transformer2DModel",
        {
            "num_layers": 3,
            "num_attention_heads": 24,
            "caption_projection_dim": 1536,
            "pos_embed_max_size": 64,
        },
        {
            "num_layers": 2,
            "num_attention_heads": 2,
            "caption_projection_dim": 128,
            "joint_attention_dim": 64,
            "pooled_projection_dim": 32,
        },
        _sd3_inputs,
    ),
    "flux": Family(
        "diffusers",
        "FluxTransformer2DModel",
        {"num_layers": 1, "num_single_layers": 2},
        {"num_attention_heads": 1, "num_single_layers": 1, "joint_attention_dim": 64},
        _flux_inputs,
    ),
    "sdxl": Family(
        "diffusers",
        "Transformer2DModel",
        {
            "num_attention_heads": 20,
            "attention_head_dim": 64,
            "in_channels": 1280,
            "num_layers": 3,
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
        },
        {"num_attention_heads": 2, "in_channels": 128, "num_layers": 1, "cross_attention_dim": 64},
        _sdxl_inputs,
    ),
}
