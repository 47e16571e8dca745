"""The ways to run a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import torch_kernels
from benchmarks.models.rows import EAGER, INDUCTOR, OURS_WITH_LOGITS, TUNED, Row


def _unmasked_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        return sdpa_attention_forward(
            module, query, key, value, None, scaling=options.get("scaling")
        )


def use_unmasked_attention(model: Any) -> None:
    # transformers builds no mask for an attention function that has no mask function of its name.
    AttentionInterface.register("unmasked", _unmasked_attention)
    model.set_attn_implementation("unmasked")
    if model.config._attn_implementation != "unmasked":
        raise RuntimeError(f"{type(model).__name__} kept its own attention")


def _tune(model: Any, row: Row) -> None:
    use_unmasked_attention(model)
    if row.is_causal:
        # GPT-2 otherwise logs a warning between its head and its loss, which breaks the graph.
        model.loss_type = "ForCausalLM"


def apply(variant: str, model: torch.nn.Module, row: Row) -> Callable[..., Any]:
    """Returns what to call in place of `model`, which may be changed."""
    options: dict[str, Any] = {"mode": "reduce-overhead"} if row.cuda_graphs else {}
    if variant == EAGER:
        return model
    if variant == INDUCTOR:
        return torch.compile(model, **options)
    if variant == TUNED:
        _tune(model, row)
        return torch.compile(model, fullgraph=True, **options)
    if row.is_causal and variant != OURS_WITH_LOGITS:
        options["fused_loss"] = True
    return torch_kernels.optimize(model, **options)
