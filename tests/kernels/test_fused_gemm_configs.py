"""Every configuration of the fused products, forced, on every layout."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import ACTIVATIONS, HALF_DTYPES, dtypes
from tests.op_table.layers import pytorch_gated_mlp_forward
from tests.op_table.linear_norm import pytorch_linear_norm
from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.gemm_configs import (
    CONFIGS,
    LAYOUTS,
    check,
    configs,
    operand,
    random,
)
from torch_kernels import _tuning

pytestmark = pytest.mark.hopper


JOINED_TILES = (
    "cooperative_128x256_4",
    "pingpong_128x192_5",
    "pingpong_128x128_6",
    "pingpong_64x128_8",
)
GATE_TILES = ("pingpong_192x128_5", "pingpong_128x128_6", "pingpong_64x128_8")
GRADIENT_TILES = ("pingpong_128x192_4", "pingpong_64x128_6")
PLAIN_TILES = sorted({config.split()[0] for config in CONFIGS if "skinny" not in config})
# Rows, hidden or output size, and depth: edge tiles; unaligned; several rounds.
SHAPES = [(296, 456, 392), (203, 67, 131), (4200, 1544, 136)]


def multi_linear(x, *rest):
    weights, biases = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def summed_products(*pairs):
    return sum(grad @ weight for grad, weight in zip(pairs[::2], pairs[1::2], strict=True))


def hidden_backward(grad, saved, weight, activation, needs_hidden):
    def activate(saved):
        act = ACTIVATIONS[activation]
        return act(saved[0]) * saved[1] if saved.dim() == 3 else act(saved)

    hidden, pull_back = torch.func.vjp(activate, saved)
    return pull_back(grad @ weight)[0], hidden if needs_hidden else hidden.new_empty(0)


def weight_backward(grad, x, _transposed):
    return grad.T @ x, grad.sum(0)


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize(
    "config", [c for c in CONFIGS if c.split()[0] in JOINED_TILES or c.startswith("skinny")]
)
def test_shared_input(config, dtype):
    for (m, _, k), (x_transposed, transposed) in itertools.product(SHAPES, LAYOUTS):
        sizes = (456, 67, 8, 1160)
        weights = [operand(n, k, transposed, dtype) for n in sizes]
        biases = [None if n == 8 else random(n, dtype=dtype) for n in sizes]
        x = operand(m, k, x_transposed, dtype)
        check(config, "multi_linear_4", multi_linear, x, *weights, *biases)
    mixed = operand(72, k, True, dtype), operand(0, k, False, dtype), operand(200, k, False, dtype)
    check(config, "multi_linear_3", multi_linear, x, *mixed, None, None, None)


@dtypes(*HALF_DTYPES)
@configs(*JOINED_TILES)
def test_shared_output(config, dtype):
    for (m, n, _), (grad_transposed, transposed) in itertools.product(SHAPES, LAYOUTS):
        pairs = [
            (operand(m, k, grad_transposed ^ (k == 67), dtype), operand(k, n, transposed, dtype))
            for k in (200, 0, 67 if transposed else 64, 520)
        ]
        check(config, "_multi_linear_backward", summed_products, *itertools.chain(*pairs))


@dtypes(*HALF_DTYPES)
@configs(*GATE_TILES)
def test_gate(config, dtype):
    cases = itertools.product(SHAPES, [*LAYOUTS, (False, None)])
    for index, ((m, n, k), (x_transposed, transposed)) in enumerate(cases):
        gate, up = operand(n, k, transposed, dtype), operand(n, k, transposed is not False, dtype)
        x, down = operand(m, k, x_transposed, dtype), operand(40, n, False, dtype)
        biases = [random(n, dtype=dtype) if index >> i & 1 else None for i in range(2)]
        args = x, gate, up, down, None, index % len(ACTIVATIONS), *biases
        # The last kernel is the second product's, so `check` cannot see the tile.
        with _tuning.forced("gemm", config):
            outputs = c_api.run("_gated_mlp_forward", *args)
            assert torch.equal(c_api.run("gated_mlp", *args), outputs[0])
        assert_accurate(
            outputs,
            pytorch_gated_mlp_forward(*args),
            pytorch_gated_mlp_forward(*map(to_float64, args)),
        )


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("planes", [(), (2,)], ids=["plain", "gated"])
@configs(*GRADIENT_TILES)
def test_gradient(config, planes, dtype):
    name = "_gated_mlp_backward" if planes else "_mlp_backward"
    for index, ((m, n, k), layout) in enumerate(itertools.product(SHAPES, LAYOUTS)):
        grad, weight = operand(m, k, layout[0], dtype), operand(k, n, layout[1], dtype)
        saved = random(*planes, m, n, dtype=dtype)
        args = grad, saved, weight, index % len(ACTIVATIONS), index % 4 != 3
        check(config, name, hidden_backward, *args)


@configs(*PLAIN_TILES)
def test_bias_gradient(config):
    shapes = [(712, 456, 296), (520, 331, 40), (520, 40, 331), (0, 72, 72), (136, 2600, 1800)]
    for (m, n, k), (grad_transposed, transposed) in itertools.product(shapes, LAYOUTS):
        dtype = HALF_DTYPES[transposed]
        grad, x = operand(m, n, grad_transposed, dtype), operand(m, k, False, dtype)
        check(config, "_linear_weight_backward", weight_backward, grad, x, transposed)


@configs("pingpong_128x192_5")
def test_bias_gradients_repeat_their_bits_in_a_graph(config):
    grad, x = operand(2048, 264, False), operand(2048, 392, False)
    graph = torch.cuda.CUDAGraph()
    with _tuning.forced("gemm", config):
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            _, replayed = torch.ops.Kernels._linear_weight_backward(grad, x, False)
            graph.capture_end()
        for _ in range(3):
            grad.normal_()
            graph.replay()
            assert torch.equal(
                replayed, torch.ops.Kernels._linear_weight_backward(grad, x, False)[1]
            )


@dtypes(*HALF_DTYPES)
@configs("pingpong_128x192_4", "pingpong_128x128_6")
def test_norm(config, dtype):
    for m, n, k, mean in (4500, 768, 136, 0), (17003, 384, 72, 30):
        x, weight = operand(m, k, False, dtype), operand(n, k, mean > 0, dtype)
        residual, (bias, scale, shift) = random(m, n, dtype=dtype) + mean, random(3, n, dtype=dtype)
        for rest in (bias, residual, scale, shift, 1e-5, True), (*[None] * 4, 0.5, False):
            check(config, "linear_norm", pytorch_linear_norm, x, weight, *rest)


def test_a_norms_graph_reads_no_sums_of_its_last_replay():
    args = operand(9000, 64, False), operand(1024, 64, False), *[None] * 4, 1e-5, True
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = torch.ops.Kernels.linear_norm(*args)
    for factor in 1, 4, 0.125:
        args[0].copy_(args[0].flip(0) * factor)
        graph.replay()
        assert out.equal(torch.ops.Kernels.linear_norm(*args))
