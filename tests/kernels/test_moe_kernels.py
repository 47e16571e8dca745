"""The kernels of `moe`: the routing, the gathering product and the steps of the backward pass."""

import itertools

import pytest
import torch

import torch_kernels
from tests.op_table import ACTIVATIONS, HALF_DTYPES
from tests.op_table.base import QUICK_GELU, GpuMaker
from tests.op_table.moe import (
    HALVES,
    INTERLEAVED,
    NO_GATE,
    pytorch_moe,
    pytorch_moe_forward,
    routed,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import assert_trains_alike, values_and_gradients
from tests.support.gemm_configs import configs
from tests.support.memory import peak_bytes
from torch_kernels._tuning import forced

pytestmark = pytest.mark.hopper

MOE = torch.ops.Kernels.moe


def mixture(
    tokens, choices, count, width, hidden, pairing=HALVES, *, transposed=False, dtype=torch.bfloat16
):
    """The op's tensors. A quarter of the choices are of no expert."""
    t, columns = GpuMaker("cuda", dtype), hidden * (1 if pairing == NO_GATE else 2)
    matrices = [t.weight(count, columns, width), t.weight(count, width, hidden)]
    matrices = [x.mT.contiguous().mT if transposed else x for x in matrices]
    routing = routed(t, tokens, choices, count, unused=count)
    return t(tokens, width), *routing, *matrices, t(count, columns), t(count, width)


# Tokens, choices, experts, width and hidden width.
SIZES = [(1, 2, 9, 72, 8), (333, 3, 5, 200, 136), (150, 1, 1, 67, 93), (9000, 2, 3, 520, 328)]


@configs("cooperative_128x256_4", "pingpong_64x128_8")
@pytest.mark.parametrize("pairing", [NO_GATE, HALVES, INTERLEAVED])
def test_every_configuration(config, pairing):
    for index, (sizes, transposed) in enumerate(itertools.product(SIZES, (False, True))):
        tensors = mixture(*sizes, pairing, transposed=transposed, dtype=HALF_DTYPES[index // 2 % 2])
        clamp = (2.0, 1.0) if pairing != NO_GATE and index % 3 == 0 else ()
        args = *tensors, index % len(ACTIVATIONS), pairing, *clamp
        with forced("gemm", config):
            outputs = c_api.run("_moe_forward", *args)
            assert torch.equal(c_api.run("moe", *args), outputs[0])
        exact = pytorch_moe_forward(*map(to_float64, args))
        assert_accurate(outputs, pytorch_moe_forward(*args), exact)


@pytest.mark.parametrize(
    ("tokens", "choices", "count"), [(1025, 1, 31), (5000, 7, 1024), (70000, 8, 64)]
)
def test_the_routing_is_a_stable_sort(tokens, choices, count):
    x, experts, *rest = mixture(tokens, choices, count, 8, 8)
    experts[::5, 0] = -(2**40)
    _, _, (sources, places), ends = c_api.run("_moe_forward", x, experts, *rest)
    bins = experts.flatten().where(experts.flatten() >= 0, count)
    order = bins.argsort(stable=True)
    assert torch.equal(sources.flatten().long(), order // choices)
    assert torch.equal(places.flatten().long(), order.argsort())
    assert torch.equal(ends.long(), bins.bincount().cumsum(0)[:count])


@pytest.mark.parametrize(
    "gate", [(), (QUICK_GELU, INTERLEAVED, 7.0, 1.0)], ids=["swiglu", "gpt_oss"]
)
def test_training_is_right_and_repeats_its_bits(gate):
    args = *mixture(3000, 4, 8, 264, 200, transposed=bool(gate)), *gate
    assert_trains_alike(MOE, pytorch_moe, *args)
    first, grads = values_and_gradients(MOE, args)
    torch.testing.assert_close(values_and_gradients(MOE, args, grads)[0], first, rtol=0, atol=0)


def test_only_the_chosen_experts_and_each_token_alone_reach_a_result():
    x, experts, weights, *parameters = mixture(4, 2, 16, 72, 72)
    expected = MOE(x, experts, weights, *parameters)
    is_unused = torch.isin(torch.arange(16, device="cuda"), experts, invert=True)
    for each in parameters:
        each[is_unused] = torch.nan
    x[0] = torch.nan
    assert torch.equal(MOE(x, experts, weights, *parameters)[1:], expected[1:])


def test_a_graph_of_both_passes_replays_with_new_choices():
    x, experts, weights, *parameters = mixture(300, 2, 8, 72, 72)

    def step(function):
        leaf = x.detach().requires_grad_()
        out = function(leaf, experts, weights, *parameters)
        return out, *torch.autograd.grad(out, leaf, x)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(torch_kernels.moe)
    experts.random_(0, 3)
    graph.replay()
    torch.testing.assert_close(captured, step(torch_kernels.moe), rtol=0, atol=0)
    assert_matches(MOE, pytorch_moe, x, experts, weights, *parameters)


def test_inference_holds_no_gathered_tokens():
    tokens, choices, width, hidden = 4096, 8, 1024, 128
    args = mixture(tokens, choices, 16, width, hidden)
    rows_and_result = 2 * tokens * (choices * (width + hidden) + width)
    assert peak_bytes(lambda: MOE(*args), "cuda") < 1.05 * rows_and_result
