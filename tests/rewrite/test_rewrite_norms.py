"""The patterns of the norms and of rotary embedding, and their near misses."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    check_on_kernels,
    compiled,
    make_inputs,
    summary,
)

X, P = (3, 10, 16), (16,)
Q, K = (2, 4, 10, 16), (2, 2, 10, 16)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def llama_norm(x, weight, dim=-1):
    rows = wide(x)
    rows = rows * torch.rsqrt(rows.pow(2).mean(dim, keepdim=True) + 1e-6)
    return weight * rows.to(x.dtype)


def gemma_norm(x, weight):
    rows = wide(x) / (wide(x).square().mean(-1, keepdim=True) + 1e-6).sqrt()
    return (rows * (1.0 + wide(weight))).type_as(x)


def tutorial_norm(x, weight, bias, unbiased=False):
    variance = x.var(-1, keepdim=True, unbiased=unbiased)
    return weight * (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 1e-3) + bias


def centered_twice(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return weight * ((x - mean) * (variance + 1e-3) ** -0.5) + bias


def with_var_mean(x):
    variance, mean = torch.var_mean(x, (1, 2), correction=0, keepdim=True)
    return (x - mean) * (variance + 1e-3).rsqrt()


def pre_norm(x, residual, weight):
    total = x + residual
    return total.sin(), llama_norm(total, weight)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def by_pairs(x, cos, sin):
    a, b = x[..., 0::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def partly(x, cos, sin):
    return torch.cat([x[..., :8] * cos + rotate_half(x[..., :8]) * sin, x[..., 8:]], -1)


def turning(rotate):
    return lambda x, cos, sin: x * cos + rotate(x) * sin


def rope_case(turn, table=(10, 16), replaced=("rope",), k=K):
    def both(q, k, cos, sin):
        return turn(q, cos, sin), turn(k, cos, sin)

    return Case(both, (Q, k, torch.randn(table), torch.randn(table)), list(replaced))


CASES = {
    "layer_norm": Case(lambda x, w, b: F.layer_norm(x, P, w, b, 0.1), (X, P, P), ["layer_norm"]),
    "rms_norm": Case(lambda x: F.rms_norm(x, (10, 16)), (X,), ["rms_norm"]),
    "widened": Case(lambda x, w: (F.layer_norm(wide(x), P) * w).to(x), (X, P), ["layer_norm"]),
    "llama": Case(llama_norm, (X, P), ["rms_norm"]),
    "one plus weight": Case(gemma_norm, (X, P), ["rms_norm"]),
    "weight first": Case(tutorial_norm, (X, P, P), ["layer_norm"]),
    "centered twice": Case(centered_twice, (X, P, P), ["layer_norm"]),
    "var_mean": Case(with_var_mean, (X,), ["layer_norm"]),
    "pre-norm": Case(pre_norm, (X, X, P), ["add_rms_norm"]),
    "broadcast sum": Case(lambda r, x: F.layer_norm(r + x, P), (P, X), ["add_layer_norm"]),
    "rotate half": rope_case(turning(rotate_half)),
    "rotate pairs": rope_case(turning(rotate_pairs), (2, 1, 10, 16)),
    "half tables": rope_case(by_halves, (10, 8)),
    "half tables in pairs": rope_case(by_pairs, (10, 8)),
    "partly rotated": rope_case(partly, (10, 8)),
    "a table per head": rope_case(turning(rotate_half), (4, 10, 16), k=Q),
}

NEAR_MISSES = {
    "unbiased": Case(lambda *args: tutorial_norm(*args, unbiased=True), (X, P, P), []),
    "another dimension": Case(lambda x, w: llama_norm(x, w, 1), (X, P), []),
    "eps outside": Case(lambda x: x / (x.pow(2).mean(-1, True).sqrt() + 0.1), (X,), []),
    "no root": Case(lambda x: x / (x.pow(2).mean(-1, True) + 0.1), (X,), []),
    "another numerator": Case(lambda x, y: y * (x.pow(2).mean(-1, True) + 1).rsqrt(), (X, X), []),
    "not centered": Case(lambda x: x * (x.var(-1, False, True) + 0.1).rsqrt(), (X,), []),
    "weight per row": Case(llama_norm, (X, (10, 1)), [], "Inductor fuses"),
    "after dropout": Case(
        lambda x, r: F.layer_norm(F.dropout(x, 0.5) + r, P), (X, X), [], "Inductor fuses"
    ),
    "the other way": rope_case(
        turning(lambda x: torch.cat((x[..., 8:], -x[..., :8]), -1)), replaced=()
    ),
    "unswapped": rope_case(
        turning(lambda x: torch.cat((-x[..., :8], x[..., 8:]), -1)), replaced=()
    ),
    "uneven": rope_case(turning(lambda x: torch.cat((-x[..., 6:], x[..., :6]), -1)), replaced=()),
    "different tables": Case(
        lambda q, k, a, b: (turning(rotate_half)(q, a, b), turning(rotate_half)(k, b, a)),
        (Q, K, (10, 16), (10, 16)),
        [],
        "share their tables",
    ),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_and_counts(name):
    check_compiled((CASES | NEAR_MISSES)[name])


@pytest.mark.parametrize("name", CASES)
def test_exported_graphs_get_the_same_ops(name):
    # With no backward pass to read that sum, Inductor's kernel does not store it.
    replaced = [] if name == "broadcast sum" else CASES[name].replaced
    assert summary(check_exported(CASES[name])) == replaced


@pytest.mark.parametrize("name", ["pre-norm", "weight first", "partly rotated"])
def test_dynamic_shapes(name):
    check_compiled(CASES[name], dynamic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name])


@pytest.mark.parametrize(
    ("trains", "keeps_sum", "count"), [(False, False, 2), (False, True, 1), (True, False, 0)]
)
def test_in_inference_a_norm_joins_the_layer_before_it(trains, keeps_sum, count):
    def block(x, w, w1, w2, scale):
        total = F.linear(x, w) + x
        y = F.layer_norm(total, (16,), scale, scale)
        out = F.rms_norm(F.linear(F.gelu(F.linear(y, w1)), w2) + y, (16,), scale)
        return (out, total) if keeps_sum else out

    def keep(module, _):
        targets.extend(node.target for node in module.graph.nodes)
        return module

    inputs, targets = make_inputs([(2, 5, 16), (16, 16), (8, 16), (16, 8), (16,)]), []
    inputs = [x.detach().requires_grad_(trains) for x in inputs]
    torch.testing.assert_close(compiled(block, compiler=keep)[0](*inputs), block(*inputs))
    assert targets.count(torch.ops.Kernels.linear_norm.default) == count
