"""A model by its name on the Hub or its folder, and made-up inputs for it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_kernels_common.command import Refused

_LENGTH, _IMAGE_SIZE = 128, 224


def load(model_id: str, dtype: torch.dtype | None) -> Any:
    """Without a dtype, in half precision: bfloat16 if that is the checkpoint's."""
    try:
        import transformers
    except ImportError as error:
        raise Refused(
            f"it needs transformers, which cannot be imported ({error}). "
            "Install it with `pip install transformers`."
        ) from error
    is_path = model_id.startswith(("/", ".")) or Path(model_id).exists()
    if is_path and not (Path(model_id) / "config.json").is_file():
        raise Refused(f"cannot load {model_id!r}: it is not a folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(model_id, trust_remote_code=False)
        dtype = dtype or (torch.bfloat16 if config.dtype == torch.bfloat16 else torch.float16)
        # The class that the weights were saved from has their head too.
        saved = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)
        loader: Any = saved if is_model else transformers.AutoModel
        # A config may name an attention kernel on the Hub, which is remote code too.
        return loader.from_pretrained(
            model_id, dtype=dtype, trust_remote_code=False, attn_implementation=None
        )
    except Exception as error:  # The Hub's client and each file format have errors of their own.
        needs_code = "trust_remote_code" in str(error)
        cause = "it needs code of its own, which this command never runs" if needs_code else error
        raise Refused(f"cannot load {model_id!r}: {cause}") from error


def make_inputs(model: Any, batch: int, length: int | None) -> dict[str, Tensor]:
    config, name = model.config, model.main_input_name
    if name not in ("input_ids", "pixel_values"):
        raise Refused(
            f"{type(model).__name__} takes {name}, and this command makes only text and images. "
            "Call torch_kernels.explain(model, **inputs) with inputs of your own."
        )
    generator, inputs = torch.Generator().manual_seed(0), {}
    is_dual_encoder = hasattr(model, "get_text_features") and hasattr(model, "get_image_features")
    if name == "input_ids" or is_dual_encoder:
        inputs["input_ids"] = _tokens(config.get_text_config(), batch, length, generator)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if name == "pixel_values" or is_dual_encoder:
        inputs["pixel_values"] = _images(config, batch, generator).to(model.dtype)
    if getattr(config, "is_encoder_decoder", False):
        decoder = config.get_text_config(decoder=True)
        inputs["decoder_input_ids"] = _tokens(decoder, batch, length, generator)
    return inputs


def _tokens(config: Any, batch: int, length: int | None, generator: torch.Generator) -> Tensor:
    limit = getattr(config, "max_position_embeddings", None) or 0
    if length is None:
        length = min(limit, _LENGTH) if limit > 0 else _LENGTH
    elif 0 < limit < length:
        raise Refused(f"--length is {length}, but the model takes at most {limit} tokens")
    return torch.randint(config.vocab_size, (batch, length), generator=generator)


def _images(config: Any, batch: int, generator: torch.Generator) -> Tensor:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    shape = getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    # A model from timm describes its input in its own way.
    shape = (getattr(config, "pretrained_cfg", None) or {}).get("input_size", shape)
    return torch.randn(batch, *shape, generator=generator)
