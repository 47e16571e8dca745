"""A small Llama and a small BERT that are built from our fused layers, for the bridges to run."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kernels
from tests.op_table import Maker
from tests.op_table.rope import pytorch_rope
from tests.support import masked_attention
from tests.support.accuracy import assert_accurate

WIDTH, HEAD_SIZE, HIDDEN, WORDS, MAX_TOKENS = 64, 16, 104, 101, 256


def _mixed(norm):
    """PyTorch's norms do not take float32 weights with half inputs on every device."""

    def run(x, shape, *weights, eps):
        return norm(x.to(weights[0].dtype), shape, *weights, eps=eps).to(x.dtype)

    return run


def _after_add(norm):
    return lambda x, residual, *args, eps: (norm(x + residual, *args, eps=eps), x + residual)


def _loss(x, weight, target, bias=None, **options):
    losses = F.cross_entropy(F.linear(x, weight, bias).flatten(0, 1), target.flatten(), **options)
    return losses.view(target.shape)


_UNFUSED = types.SimpleNamespace(
    linear=F.linear,
    multi_linear=lambda x, weights, biases=(None,) * 3: [*map(F.linear, [x] * 3, weights, biases)],
    mlp=lambda x, w1, b1, w2, b2, residual: (
        F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2) + residual
    ),
    gated_mlp=lambda x, gate, up, down, residual: (
        F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down) + residual
    ),
    layer_norm=_mixed(F.layer_norm),
    rms_norm=_mixed(F.rms_norm),
    add_layer_norm=_after_add(_mixed(F.layer_norm)),
    add_rms_norm=_after_add(_mixed(F.rms_norm)),
    rope=pytorch_rope,
    attention=masked_attention.pytorch,
    linear_cross_entropy=_loss,
)


def _heads(x):
    return x.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)


def _merged(heads):
    return heads.transpose(1, 2).flatten(2)


class _Block(nn.Module):
    """Maps tokens and targets to the last hidden state and each token's loss."""

    rows: tuple[str, ...]  # Those of the op table that its export calls, in order.
    kernels: tuple[str, ...]  # Parts of the names of our kernels that run in every dtype.
    example_sizes = 3, 24

    def __init__(self, **weights):
        super().__init__()
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight))
        self.eval()

    def forward(self, tokens, target):
        return self.run(torch_kernels, tokens, target)

    def inputs(self, batch, length, seed=0):
        generator = torch.Generator().manual_seed(seed)
        tokens, target = (torch.randint(WORDS, (batch, length), generator=generator) for _ in "ab")
        target[:, 1::5] = -100
        return tokens.to(self.words.device), target.to(self.words.device)

    @staticmethod
    def dynamic_shapes():
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=MAX_TOKENS - 1)}
        return sizes, sizes

    @torch.no_grad()
    def assert_accurate(self, outputs, inputs):
        outputs = [output.to(self.words.device) for output in outputs]
        exact = copy.deepcopy(self).double().run(_UNFUSED, *inputs)
        assert_accurate(outputs, self.run(_UNFUSED, *inputs), exact)

    def assert_our_kernels_ran(self, function, with_products):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            function()
            torch.cuda.synchronize()
        ours = [event.name for event in profile.events() if "tk::" in event.name]
        for part in self.kernels:
            assert any(part in name for name in ours), f"no {part} kernel is among {ours}"
        if with_products:
            # The projections, the attention's output, the two halves of the MLP, and the logits.
            assert sum("gemm_sm90" in name for name in ours) >= 5, ours
        masked_attention.assert_our_kernels_ran(function, 1, is_fused=with_products)


class Llama(_Block):
    """One key head, and float32 norm weights and rotary tables beside half activations."""

    rows = (
        "rms_norm",
        "multi_linear_3",
        "rope",
        "multi_head_attention",
        "linear",
        "add_rms_norm",
        "gated_mlp",
        "linear_cross_entropy",
    )
    kernels = "norm", "rope", "cross_entropy"

    def __init__(self, device, dtype):
        t = Maker(device, dtype)
        super().__init__(
            words=t(WORDS, WIDTH),
            first_scale=1 + t(WIDTH, dtype=t.wide, scale=0.1),
            query=t.weight(WIDTH, WIDTH),
            key=t.weight(HEAD_SIZE, WIDTH),
            value=t.weight(HEAD_SIZE, WIDTH),
            output=t.weight(WIDTH, WIDTH),
            second_scale=1 + t(WIDTH, dtype=t.wide, scale=0.1),
            gate=t.weight(HIDDEN, WIDTH),
            up=t.weight(HIDDEN, WIDTH),
            down=t.weight(WIDTH, HIDDEN),
            head=t.weight(WORDS, WIDTH),
        )
        frequencies = 1e4 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(MAX_TOKENS), frequencies).repeat(1, 2).to(device)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def run(self, ops, tokens, target):
        length = tokens.shape[1]
        x = F.embedding(tokens, self.words)
        normed = ops.rms_norm(x, (WIDTH,), self.first_scale, eps=1e-6)
        q, k, v = map(_heads, ops.multi_linear(normed, [self.query, self.key, self.value]))
        q, k = ops.rope(q, k, self.cos[:length], self.sin[:length])
        attended = ops.linear(
            _merged(ops.attention(q, k, v, is_causal=True, enable_gqa=True)), self.output
        )
        normed, x = ops.add_rms_norm(attended, x, (WIDTH,), self.second_scale, eps=1e-6)
        x = ops.gated_mlp(normed, self.gate, self.up, self.down, residual=x)
        return x, ops.linear_cross_entropy(x, self.head, target, reduction="none")


class Bert(_Block):
    """Biases, a mask, a sum that nothing reads, a transposed weight, and a tied head."""

    rows = (
        "multi_linear_3",
        "multi_head_attention",
        "linear",
        "add_layer_norm",
        "mlp",
        "layer_norm",
        "linear_cross_entropy",
    )
    kernels = "norm", "cross_entropy"

    def __init__(self, device, dtype):
        t = Maker(device, dtype)
        super().__init__(
            words=t(WORDS, WIDTH, scale=0.3),
            **{name: t.weight(WIDTH, WIDTH) for name in ("query", "key", "value", "output")},
            **{f"{name}_bias": t(WIDTH) for name in ("query", "value", "output", "down")},
            **{f"{name}_scale": 1 + t(WIDTH, scale=0.1) for name in ("first", "second")},
            **{f"{name}_shift": t(WIDTH, scale=0.1) for name in ("first", "second")},
            transposed_up=t(WIDTH, HIDDEN, scale=WIDTH**-0.5),
            up_bias=t(HIDDEN),
            down=t.weight(WIDTH, HIDDEN),
            word_bias=t(WORDS),
        )

    def run(self, ops, tokens, target):
        x = F.embedding(tokens, self.words)
        weights = [self.query, self.key, self.value]
        projected = ops.multi_linear(x, weights, [self.query_bias, None, self.value_bias])
        heads = ops.attention(*map(_heads, projected), (target >= 0)[:, None, None, :])
        attended = ops.linear(_merged(heads), self.output, self.output_bias)
        first = self.first_scale, self.first_shift
        x, _ = ops.add_layer_norm(attended, x, (WIDTH,), *first, eps=1e-12)
        x = ops.mlp(x, self.transposed_up.T, self.up_bias, self.down, self.down_bias, residual=x)
        x = ops.layer_norm(x, (WIDTH,), self.second_scale, self.second_shift, eps=1e-12)
        options = {"reduction": "none", "label_smoothing": 0.1}
        return x, ops.linear_cross_entropy(x, self.words, target, self.word_bias, **options)


every_block = pytest.mark.parametrize("block_type", [Llama, Bert], ids=["llama", "bert"])
