"""A small Llama and a small BERT over bytes, written once for our layers and for PyTorch's."""

from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import torch_kernels
from tests.op_table.rope import pytorch_rope
from torch_kernels.nn._rope import RotaryEmbedding
from torch_kernels.ops.rope import rope

WIDTH, HIDDEN, HEAD, LENGTH, DEPTH = 128, 384, 32, 64, 2
MASK, VOCABULARY, IGNORED = 256, 257, -100
EPS = 1e-5


def _after_adding(norm):
    def add_and_norm(x, residual, *args):
        total = x + residual
        return norm(total, *args), total

    return add_and_norm


OURS = SimpleNamespace(
    rms_norm=torch_kernels.rms_norm,
    add_rms_norm=torch_kernels.add_rms_norm,
    layer_norm=torch_kernels.layer_norm,
    add_layer_norm=torch_kernels.add_layer_norm,
    linear=torch_kernels.linear,
    multi_linear=torch_kernels.multi_linear,
    rope=rope,
    mlp=torch_kernels.mlp,
    gated_mlp=torch_kernels.gated_mlp,
    loss=lambda *args: torch_kernels.linear_cross_entropy(*args, out_dtype=torch.float32),
)

PYTORCH = SimpleNamespace(
    rms_norm=F.rms_norm,
    add_rms_norm=_after_adding(F.rms_norm),
    layer_norm=F.layer_norm,
    add_layer_norm=_after_adding(F.layer_norm),
    linear=F.linear,
    multi_linear=lambda x, weights, biases=(None,) * 3: [
        F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)
    ],
    rope=pytorch_rope,
    mlp=lambda x, w1, b1, w2, b2: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
    gated_mlp=lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down),
    loss=lambda x, weight, target, bias=None: F.cross_entropy(
        F.linear(x, weight, bias).float().flatten(0, 1), target.flatten()
    ),
)


def _weights(**shapes):
    """Matrices are random, norms' weights 1 and biases 0. bfloat16 holds them all exactly."""

    def initial(name, shape):
        if isinstance(shape, tuple):
            return (0.02 * torch.randn(shape)).bfloat16().float()
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)

    return torch.nn.ParameterDict({name: initial(name, shape) for name, shape in shapes.items()})


def _heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


def _attend(q, k, v, *, causal):
    # Spelled out, because the backward of a fused attention does not repeat its bits.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * HEAD**-0.5
    if causal:
        scores = scores + scores.new_full((LENGTH, LENGTH), -torch.inf).triu(1)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class Llama(torch.nn.Module):
    def __init__(self):
        super().__init__()
        table, square, narrow = (VOCABULARY, WIDTH), (WIDTH, WIDTH), (WIDTH // 2, WIDTH)
        self.ends = _weights(embedding=table, norm=WIDTH, head=table)
        attention = {"q": square, "k": narrow, "v": narrow, "out": square}
        mlp = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        self.blocks = torch.nn.ModuleList(
            _weights(**attention, **mlp, norm1=WIDTH, norm2=WIDTH) for _ in range(DEPTH)
        )

    @staticmethod
    def task(text):
        """Predict each next byte."""
        return text[..., :-1], text[..., 1:]

    def forward(self, layers, tokens, target):
        tables = RotaryEmbedding(HEAD).tables(torch.arange(LENGTH, device=tokens.device))
        stream = F.embedding(tokens, self.ends.embedding)
        x = layers.rms_norm(stream, (WIDTH,), self.ends.norm, EPS)
        for block in self.blocks:
            q, k, v = map(_heads, layers.multi_linear(x, (block.q, block.k, block.v)))
            x = layers.linear(_attend(*layers.rope(q, k, *tables), v, causal=True), block.out)
            x, stream = layers.add_rms_norm(x, stream, (WIDTH,), block.norm1, EPS)
            x = layers.gated_mlp(x, block.gate, block.up, block.down)
            x, stream = layers.add_rms_norm(x, stream, (WIDTH,), block.norm2, EPS)
        return layers.loss(x, self.ends.head, target)


class Bert(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ends = _weights(
            embedding=(VOCABULARY, WIDTH),
            positions=(LENGTH, WIDTH),
            norm=WIDTH,
            norm_bias=WIDTH,
            head_bias=VOCABULARY,
        )
        shapes = dict.fromkeys(("q", "k", "v", "out"), (WIDTH, WIDTH))
        shapes |= {"up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN), "norm1": WIDTH, "norm2": WIDTH}
        shapes |= {f"{name}_bias": HIDDEN if name == "up" else WIDTH for name in shapes}
        self.blocks = torch.nn.ModuleList(_weights(**shapes) for _ in range(DEPTH))

    @staticmethod
    def task(text):
        """Predict 15% of the bytes, of which a tenth are shown and the others masked."""
        text = text[..., :-1]
        draw = torch.rand(text.shape)
        return text.masked_fill(draw < 0.135, MASK), text.masked_fill(draw >= 0.15, IGNORED)

    def forward(self, layers, tokens, target):
        ends = self.ends
        x = F.embedding(tokens, ends.embedding) + ends.positions
        x = layers.layer_norm(x, (WIDTH,), ends.norm, ends.norm_bias, EPS)
        for block in self.blocks:
            biases = block.q_bias, block.k_bias, block.v_bias
            q, k, v = map(_heads, layers.multi_linear(x, (block.q, block.k, block.v), biases))
            update = layers.linear(_attend(q, k, v, causal=False), block.out, block.out_bias)
            x, _ = layers.add_layer_norm(update, x, (WIDTH,), block.norm1, block.norm1_bias, EPS)
            update = layers.mlp(x, block.up, block.up_bias, block.down, block.down_bias)
            x, _ = layers.add_layer_norm(update, x, (WIDTH,), block.norm2, block.norm2_bias, EPS)
        return layers.loss(x, ends.embedding, target, ends.head_bias)


def make_batches(model, steps, batch):
    """Tokens and targets for each step, cut at random from Python's reference manual."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    starts = torch.randint(len(text) - LENGTH, (steps, batch, 1))
    return model.task(text[starts + torch.arange(LENGTH + 1)])
