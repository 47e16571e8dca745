"""A step of decoding, which writes to its caches."""

import torch
import torch.nn.functional as F

import torch_kernels
from tests.op_table import Maker
from tests.support.accuracy import assert_matches


class Step(torch.nn.Module):
    """With `returns_caches`, as ONNX needs it."""

    def __init__(self, returns_caches=False):
        super().__init__()
        self.returns_caches = returns_caches
        self.eval()

    def forward(self, q, k, v, keys, values, filled):
        torch_kernels.write_cache_(keys, k, filled)
        torch_kernels.write_cache_(values, v, filled)
        out = torch_kernels.attention(q, keys, values, key_lengths=filled + 1)
        return (out, keys, values) if self.returns_caches else out


def step_inputs(device, dtype=torch.float16, length=6):
    make = Maker(device, dtype)
    token, caches = [make(2, 3, 1, 64) for _ in "qkv"], [make(2, 3, length, 64) for _ in "kv"]
    return *token, *caches, torch.zeros(2, dtype=torch.int64, device=device)


def assert_decodes(step, device, dtype=torch.float16, length=6):
    """Token by token, `step` must give causal attention, and leave the keys and values behind."""
    *_, keys, values, filled = step_inputs(device, dtype, length)
    q, k, v = Maker(device, dtype, seed=1)(3, 2, 3, length, 64)

    def decode(*tensors):
        tokens = zip(*(x.split(1, 2) for x in tensors), strict=True)
        steps = (
            step(*(x.contiguous() for x in token), keys, values, filled + index)
            for index, token in enumerate(tokens)
        )
        return torch.cat(list(steps), 2)

    assert_matches(decode, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v)
    assert torch.equal(keys, k)
    assert torch.equal(values, v)
