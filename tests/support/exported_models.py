"""Tiny stock models from transformers, and what the bridges make of them."""

import copy
from typing import NamedTuple

import pytest
import torch

from tests.support.accuracy import assert_accurate, to_float64

LAYERS, WORDS = 2, 101
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_hidden_layers": LAYERS,
}
_DECODER = {"vocab_size": WORDS, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_ATTENTION = ("multi_linear_3", "multi_head_attention", "linear")
_LAYER = (*_ATTENTION, "layer_norm", "mlp", "layer_norm")
_LLAMA_LAYER = (_ATTENTION[0], "rope", *_ATTENTION[1:], "rms_norm", "gated_mlp", "rms_norm")


class Stock(NamedTuple):
    class_name: str
    config: dict
    rows: tuple[str, ...]  # Those of the op table that its export calls, in order.

    def make(self, device="cpu", dtype=torch.float16):
        model_type = getattr(pytest.importorskip("transformers"), self.class_name)
        model = model_type(model_type.config_class(**self.config))
        for parameter in model.parameters():
            # As initialised, biases are all 0 and attention is nearly uniform.
            parameter.data += 0.05 * torch.randn_like(parameter)
        return ByPosition(model).to(device, dtype).eval()


_FUSED_ROWS = ("add_layer_norm", *_LAYER * LAYERS, "linear")
MODELS = {
    "bert": Stock("BertModel", _SIZES | {"vocab_size": WORDS}, _FUSED_ROWS),
    "gpt2": Stock(
        "GPT2LMHeadModel", {"n_embd": 128, "n_head": 4, "n_layer": LAYERS, **_DECODER}, _FUSED_ROWS
    ),
    "vit": Stock("ViTModel", _SIZES | {"image_size": 32, "patch_size": 8}, _FUSED_ROWS),
    "llama": Stock(
        "LlamaForCausalLM",
        _SIZES | _DECODER | {"num_key_value_heads": 2},
        ("rms_norm", *_LLAMA_LAYER * LAYERS, "linear"),
    ),
}


class ByPosition(torch.nn.Module):
    """Takes tokens and their mask, or images. A decoder's second parameter is not its mask."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.takes_images = model.main_input_name == "pixel_values"

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask)).to_tuple()

    def inputs(self, batch, length):
        """The last sentence is padded on the right, and the second on the left."""
        if self.takes_images:
            return (torch.randn(batch, 3, 32, 32).to(self.model.device, self.model.dtype),)
        ids = torch.randint(WORDS, (batch, length), device=self.model.device)
        mask = torch.ones_like(ids)
        mask[-1, length - length // 3 :] = 0
        mask[1:2, : length // 4] = 0
        return ids, mask

    def dynamic_shapes(self, batch, length):
        return ({0: batch},) if self.takes_images else ({0: batch, 1: length},) * 2

    @torch.no_grad()
    def assert_accurate(self, outputs, inputs):
        """At real tokens: what padding gets on the left of a decoder depends on SDPA's kernel."""

        def of_tokens(results):
            first, *others = (result.to(self.model.device) for result in results)
            return [first if self.takes_images else first[inputs[1].bool()], *others]

        exact = copy.deepcopy(self).double()(*map(to_float64, inputs))
        assert_accurate(of_tokens(outputs), of_tokens(self(*inputs)), of_tokens(exact))
