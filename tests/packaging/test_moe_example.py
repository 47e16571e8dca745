"""examples/moe.py, against a loop over the experts."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import Maker
from tests.support.differentiation import values_and_gradients

moe = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "moe.py")))


def looped(layer, x):
    scores, choices = layer.router(x).topk(layer.top_k)
    out = torch.zeros_like(x)
    for expert in range(layer.up.num_groups):
        hidden = F.gelu(F.linear(x, layer.up.weight[expert], layer.up.bias[expert]))
        share = (scores.softmax(-1) * (choices == expert)).sum(-1, keepdim=True)
        out = out + share * F.linear(hidden, layer.down.weight[expert], layer.down.bias[expert])
    return out


def output_and_gradients(function, layer, x):
    out = function(x)
    return out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("shape", [(3, 11, 8), (1, 8), (0, 8)])
def test_the_layer_is_the_loop(shape):
    layer = moe.MixtureOfExperts(8, 12, experts=6, top_k=2).double()
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected = output_and_gradients(lambda x: looped(layer, x), layer, x)
    torch.testing.assert_close(output_and_gradients(layer, layer, x), expected)


def test_one_graph_serves_any_routing_and_any_number_of_tokens():
    torch.compiler.reset()
    layer = moe.MixtureOfExperts(8, 12, experts=6, top_k=2).double()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (37, "fail_on_recompile")):
        x = torch.randn(tokens, 8, dtype=torch.float64, requires_grad=True)
        with torch.compiler.set_stance(stance):
            actual = output_and_gradients(compiled, layer, x)
        torch.testing.assert_close(actual, output_and_gradients(layer, layer, x))


def test_it_learns():
    losses = moe.fit("cpu", 100)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.gpu
def test_the_host_never_waits():
    layer = moe.MixtureOfExperts(32, 64, experts=6, top_k=2).to("cuda", torch.bfloat16)
    x = Maker("cuda", torch.bfloat16)(50, 32)
    expected, grads = values_and_gradients(layer, [x])
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual, _ = values_and_gradients(layer, [x], grads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)
