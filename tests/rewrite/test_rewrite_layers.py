"""The patterns of linear layers, activations and the loss, and their near misses."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.rewriting import Case, check_compiled, check_exported, check_on_kernels, summary

X, W, B = (3, 10, 16), (16, 16), (16,)
UP, DOWN = (32, 16), (16, 32)
TARGET = torch.arange(30).view(3, 10) % 32
TOKENS = TARGET[..., None].clone()
TARGET[1, 6:] = -100


def new_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def conv1d(x, weight, bias):
    flat = torch.addmm(bias, x.view(-1, x.size(-1)), weight)
    return flat.view(*x.size()[:-1], weight.shape[1])


def packed_gate(x, both, down, first_bias=None, second_bias=None):
    up, gate = F.linear(x, both, first_bias).chunk(2, dim=-1)
    return F.linear(up * F.silu(gate), down, second_bias)


def in_place_layer(x, weight, bias):
    out = F.silu(F.linear(x, weight, bias), inplace=True)
    out += x
    return out


def keeps_preactivation(x, weight):
    preactivation = F.linear(x, weight)
    return F.relu(preactivation), preactivation


def keeps_hidden(x, up, down):
    hidden = F.gelu(F.linear(x, up))
    return F.linear(hidden, down), hidden


def shifted_loss(x, weight, target):
    logits = F.linear(x, weight)[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, 32), target[:, 1:].reshape(-1), label_smoothing=0.1)


def loss_and_logits(x, weight, target):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten()), logits


def logit_less_logsumexp(x, weight, tokens):
    logits = F.linear(x, weight)
    return logits.gather(-1, tokens).squeeze(-1) - logits.logsumexp(-1)


def log_probabilities_and_entropy(x, weight, tokens):
    logs = F.linear(x, weight).log_softmax(-1)
    return logs.gather(-1, tokens), (logs * logs.exp()).sum(-1)


def after_layer(activation, replaced):
    return Case(lambda x, w: activation(F.linear(x, w)), (X, W), [replaced])


CASES = {
    "linear": Case(F.linear, (X, W, B), ["linear: bias"]),
    "vector input": Case(F.linear, (B, W), ["linear"]),
    "matmul": Case(lambda x, w, b: x @ w.T + b, (X, W, B), ["linear: bias"]),
    "stored transposed": Case(lambda x, w: x @ w, (X, DOWN), ["linear"]),
    "flattened rows": Case(
        lambda x, w, b: x + conv1d(x, w, b), (X, W, B), ["linear: bias + residual"]
    ),
    "in place": Case(in_place_layer, (X, W, B), ["linear: bias + silu + residual"]),
    "broadcast residual": Case(
        lambda x, w, r: r + F.linear(x, w), (X, W, (10, 16)), ["linear: residual"]
    ),
    "erf": after_layer(lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "linear: gelu"),
    "tanh": after_layer(new_gelu, "linear: gelu_tanh"),
    "factored tanh": after_layer(
        lambda x: x * 0.5 * (1 + torch.tanh(0.7978845608028654 * x * (1 + 0.044715 * x * x))),
        "linear: gelu_tanh",
    ),
    "sigmoid": after_layer(lambda x: x.sigmoid() * x, "linear: silu"),
    "quick gelu": after_layer(lambda x: x * torch.sigmoid(1.702 * x), "linear: quick_gelu"),
    "squared relu": after_layer(lambda x: torch.square(F.relu(x)), "linear: squared_relu"),
    "gate with bias": Case(
        lambda x, g, b, u, d: F.linear(F.silu(F.linear(x, g, b)) * F.linear(x, u), d),
        (X, W, B, W, W),
        ["gated_mlp: bias + silu"],
    ),
    "packed gate with biases": Case(
        packed_gate, (X, (64, 16), DOWN, (64,), B), ["gated_mlp: bias + silu"]
    ),
    "capped loss": Case(
        lambda x, w, t: F.cross_entropy(
            (torch.tanh(F.linear(x, w) / 2) * 2).flatten(0, 1), t.flatten()
        ),
        (X, UP, TARGET),
        ["linear_cross_entropy: softcap"],
    ),
    "log-probabilities": Case(
        lambda x, w, t: (F.linear(x, w)[:, :-1] / 0.7).log_softmax(-1).gather(-1, t[:, 1:]),
        (X, UP, TOKENS),
        ["linear_cross_entropy: scale"],
    ),
    "logit less logsumexp": Case(logit_less_logsumexp, (X, UP, TOKENS), ["linear_cross_entropy"]),
    "lone gelu": Case(new_gelu, (X,), ["gelu"]),
    "mlp": Case(
        lambda x, w1, b1, w2: x + F.linear(F.dropout(F.gelu(F.linear(x, w1, b1)), 0.5, False), w2),
        (X, UP, (32,), DOWN),
        ["mlp: gelu + residual"],
    ),
    "gated": Case(
        lambda x, g, u, d: F.linear(F.linear(x, u) * new_gelu(F.linear(x, g)), d) + x,
        (X, UP, UP, DOWN),
        ["gated_mlp: gelu_tanh + residual"],
    ),
    "packed gate": Case(packed_gate, (X, (64, 16), DOWN), ["gated_mlp: silu"]),
    "shared input": Case(
        lambda x, a, b, c, bias: (F.linear(x, a).sin(), F.linear(x, b, bias), x @ c),
        (X, UP, W, DOWN, B),
        ["multi_linear: 3 layers"],
    ),
    "five layers": Case(
        lambda x, *weights: [F.linear(x, w) for w in weights],
        (X, *[W] * 5),
        ["multi_linear: 4 layers", "linear"],
    ),
    "lora": Case(
        lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b) * 0.25,
        (X, UP, (4, 16), (32, 4)),
        ["multi_linear: 2 layers", "gemm: scale + residual"],
    ),
    "shifted loss": Case(shifted_loss, (X, UP, TARGET), ["linear_cross_entropy"]),
    "classes second": Case(
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b).transpose(1, 2), t, reduction="sum"),
        (X, UP, (32,), TARGET),
        ["linear_cross_entropy"],
    ),
    "log softmax": Case(
        lambda x, w, t: F.nll_loss(F.linear(x, w).flatten(0, 1).log_softmax(-1), t.flatten()),
        (X, UP, TARGET),
        ["linear_cross_entropy"],
    ),
}

NEAR_MISSES = {
    "another cubic": after_layer(lambda x: new_gelu(x, 0.0447), "linear"),
    "another slope": after_layer(lambda x: x * torch.sigmoid(1.7 * x), "linear"),
    "cubed relu": after_layer(lambda x: F.relu(x) ** 3, "linear: relu"),
    "lone activations": Case(
        lambda x: (x * torch.sigmoid(1.702 * x), F.relu(x).square()), (X,), []
    ),
    "two tokens a row": Case(
        lambda x, w, t: F.linear(x, w).log_softmax(-1).gather(-1, t),
        (X, UP, TOKENS.repeat(1, 1, 2)),
        ["linear"],
    ),
    "softmax over the rows": Case(
        lambda x, w, t: F.linear(x, w).log_softmax(1).gather(-1, t), (X, UP, TOKENS), ["linear"]
    ),
    "negated logits": Case(
        lambda x, w, t: F.cross_entropy(-2 * F.linear(x, w), t),
        (W, UP, torch.arange(16)),
        ["linear"],
    ),
    "with the entropy": Case(
        log_probabilities_and_entropy, (X, UP, TOKENS), ["linear"], "used elsewhere"
    ),
    "clamped silu": after_layer(lambda x: x * torch.sigmoid(x).clamp(max=0.9), "linear"),
    "outer product": Case(torch.matmul, ((1, 8, 1), (3, 1, 10)), []),
    "scaled addmm": Case(lambda x, w, b: torch.addmm(b, x, w, alpha=2), (W, W, B), []),
    "scaled residual": Case(lambda x, w: torch.add(F.linear(x, w), x, alpha=2), (X, W), ["linear"]),
    "larger residual": Case(lambda x, w, r: F.linear(x, w) + r, (W, W, (2, 16, 16)), ["linear"]),
    "added to itself": after_layer(lambda x: x + x, "linear"),
    "kept preactivation": Case(keeps_preactivation, (X, W), ["linear"]),
    "kept hidden layer": Case(keeps_hidden, (X, UP, DOWN), ["linear: gelu", "linear"]),
    "weight from a sibling": Case(
        lambda x, w: F.linear(x, F.linear(x, w)), (W, W), ["linear", "linear"]
    ),
    "gelu after a product": Case(lambda x: F.gelu(2 * x), (X,), [], "Inductor fuses"),
    "quantised": Case(
        lambda x, w, scale: F.linear(x, w.to(x.dtype) * scale),
        (X, torch.ones(W, dtype=torch.int8), B),
        [],
        "quantised",
    ),
    "kept logits": Case(loss_and_logits, (X, UP, TARGET), ["linear"], "fused_loss"),
    "class weights": Case(
        lambda x, w, t, c: F.cross_entropy(F.linear(x, w).flatten(0, 1), t.flatten(), c),
        (X, UP, TARGET, torch.rand(32)),
        ["linear"],
        "class weights",
    ),
    "classes first": Case(
        lambda x, w, t: F.cross_entropy(F.linear(x, w), t),
        (X, W, torch.ones(3, 16).long()),
        ["linear"],
    ),
    "sliced classes": Case(
        lambda x, w, t: F.cross_entropy(F.linear(x, w)[:, 1:], t),
        (W, UP, torch.arange(16)),
        ["linear"],
    ),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_and_counts(name):
    check_compiled((CASES | NEAR_MISSES)[name])


@pytest.mark.parametrize("name", CASES)
def test_exported_graphs_get_the_same_ops(name):
    assert summary(check_exported(CASES[name])) == sorted(CASES[name].replaced)


@pytest.mark.parametrize("name", ["flattened rows", "tanh", "gated", "shifted loss"])
def test_dynamic_shapes(name):
    check_compiled(CASES[name], dynamic=True)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name])
