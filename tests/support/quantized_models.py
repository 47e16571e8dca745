"""Quantised decoders, and plain ones with the same values."""

import copy

import torch

import torch_kernels
from tests.support.decoders import make_decoder
from torch_kernels.frontend.weights._slots import slots_of
from torch_kernels.nn import QuantizedWeight

FORMATS = "int4", "int8", "fp8"
_SIZES = {
    "gpt2": {},
    "t5": {"d_ff": 64},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
}


def quantized_decoder(family, form, device="cpu", dtype=torch.float32, changes=None, **options):
    """Also returns the stock model with the dequantised weights."""
    sizes = _SIZES.get(family, {"hidden_size": 64, "intermediate_size": 96}) | (changes or {})
    plain = make_decoder(family, device, dtype, **sizes)
    model = torch_kernels.quantize_weights(copy.deepcopy(plain), form, progress=False, **options)
    with torch.no_grad():
        for slot, own in zip(slots_of(plain), slots_of(model), strict=True):
            if isinstance(own.weight, QuantizedWeight):
                slot.matrices.copy_(own.weight.dequantize())
    return model, plain


def quantized_keys(model):
    return {slot.key for slot in slots_of(model) if isinstance(slot.weight, QuantizedWeight)}
