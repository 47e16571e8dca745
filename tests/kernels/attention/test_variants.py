"""Dropout, soft-capping, sinks and the gradient of a bias."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.attention import pytorch_masked_attention
from tests.support import c_api
from tests.support.attention_checks import (
    KERNEL,
    Problem,
    assert_right,
    run_training,
)
from tests.support.attention_problems import (
    BF16,
    DEVICE,
    FP32,
    as_mask,
    between,
    cases,
    coin,
    integers,
    main_head_sizes,
    make,
)
from tests.support.differentiation import assert_trains_alike

pytestmark = pytest.mark.hopper


def _seed(value=0x123456789ABCDEF):
    return torch.tensor(value, device=DEVICE)


VARIANTS = {
    "softcap": lambda: {"softcap": 1.5},
    "high_softcap": lambda: {"softcap": 50.0, "scale": 1.0},
    "sinks": lambda: {"sinks": Maker(DEVICE, FP32)(4, scale=4)},
    "dropout": lambda: {"dropout": 0.3, "seed": _seed()},
    "all": lambda: {
        "softcap": 3.0,
        "sinks": integers(-90, 0, 3, 9).float(),
        "dropout": 0.1,
        "seed": _seed(-5),
    },
}


class TestVariants:
    @cases("variant", VARIANTS)
    @cases("head_size", [40, 96, 256])
    @dtypes(*HALF_DTYPES)
    def test_dense(self, variant, head_size, dtype, check):
        problem = make(200, 270, head_size, heads=4, key_heads=2, dtype=dtype)
        check(problem.but(causal=True, lower_right=True, **variant()))

    @cases("variant", VARIANTS)
    @main_head_sizes
    def test_decoding_under_a_mask(self, variant, head_size, check):
        problem = make(3, 900, head_size, heads=4, key_heads=1)
        check(problem.but(mask=as_mask(between([0, 9], [0, 700], 900), BF16, noise=1), **variant()))

    @main_head_sizes
    def test_packed(self, head_size, check):
        problem = make(400, 400, head_size, batch=1, heads=4)
        check(problem.but(offsets=integers(3, 70, 70, 333, 398), **VARIANTS["all"]()))

    @cases("probability", [1e-6, 32641 / 65536, 0.5, 0.9])
    def test_any_rate_drops_the_weights_that_the_reference_does(self, probability, check):
        check(make(512, 512).but(dropout=probability, seed=_seed()))

    def test_dropping_everything(self):
        problem = make(70, 70).but(dropout=1.0, seed=_seed())
        assert not any(x.any() for x in run_training(problem, problem.incoming_gradient()))

    @cases("shape", [(2, 2, 150, 200), (2, 150, 200), (2, 1, 1, 200), (150, 1)])
    @cases("kind", [BF16, FP32])
    @main_head_sizes
    def test_the_gradient_of_a_bias(self, shape, kind, head_size):
        problem = make(150, 200, head_size).but(
            mask=as_mask(coin(*shape, chance=0.9), kind, noise=1), window=(99, 120)
        )
        grad = problem.incoming_gradient()
        assert_right(run_training(problem, grad, [True] * 4), problem, grad, has_fused_peer=False)

    @cases("is_ordered", [False, True])
    def test_autograd_trains_a_bias_and_sinks(self, is_ordered, request):
        if is_ordered:
            request.getfixturevalue("_deterministic")
        t, inputs = Maker(DEVICE, BF16, seed=4), make(70, 90)[:3]

        def through(op):
            return lambda q, k, v, bias, sinks: op(
                q, k, v, *Problem(q, k, v, bias, sinks=sinks).options
            )

        functions = map(through, (torch.ops.Kernels.attention, pytorch_masked_attention))
        assert_trains_alike(*functions, *inputs, t(2, 70, 90), t(2))

    @cases("caller", ["eager", "checkpoint", "compile"])
    def test_dropout_follows_the_generator(self, caller):
        def attend(*inputs):
            return torch_kernels.attention(*inputs, dropout_p=0.5)

        function = {
            "eager": attend,
            "checkpoint": lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False),
            "compile": torch.compile(attend, fullgraph=True),
        }[caller]
        # With these values the output is the weights, and so is v's gradient for that incoming one.
        (q, k, _), eye = (
            make(64, 64)[:3],
            torch.eye(64, device=DEVICE, dtype=BF16).repeat(2, 2, 1, 1),
        )

        def step():
            out = function(q, k, v := eye.clone().requires_grad_())
            assert c_api.last_kernel().startswith(KERNEL)
            assert torch.equal(torch.autograd.grad(out, v, eye)[0].mT == 0, out == 0)
            return out == 0

        torch.manual_seed(1)
        first, second = step(), step()
        torch.manual_seed(1)
        assert torch.equal(step(), first)
        assert abs((first == second).float().mean() - 0.5) < 0.02

    def test_each_replay_of_a_graph_drops_other_weights(self):
        inputs, graph = make(64, 64)[:3], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = torch_kernels.attention(*inputs, dropout_p=0.5)
        assert c_api.last_kernel().startswith(KERNEL)
        graph.replay()
        first = out.clone()
        graph.replay()
        assert not torch.equal(out, first)
