"""What a cache holds beyond `key_lengths` never reaches a result."""

import math

import pytest
import torch

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support.attention_checks import Problem, run_training
from tests.support.differentiation import values_and_gradients
from tests.support.masked_attention import as_cache
from torch_kernels._tuning import forced

every_filling = pytest.mark.parametrize("unused", [math.nan, math.inf])


def problem_of(device, dtype, queries, head_size):
    """Its lengths end at the start, inside and at the end of the first and of later blocks."""
    lengths = torch.tensor([0, 1, 63, 127, 128, 129, 200, 512, 599, 600], device=device)
    t = Maker(device, dtype)
    k, v = (t(len(lengths), 2, 600, head_size) for _ in "kv")
    return Problem(t(len(lengths), 4, queries, head_size), k, v, lengths=lengths)


def filled(problem, unused):
    k, v = (as_cache(x, problem.lengths, unused) for x in problem[1:3])
    return problem.but(k=k, v=v)


def assert_same(ours, expected):
    assert all(each.isfinite().all() for each in expected)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@every_filling
@pytest.mark.parametrize("how", ["trained", "inferred", "dropout", "second_order"])
@dtypes(torch.bfloat16, torch.float32)
def test_on_every_route(unused, how, dtype, device):
    def results(problem):
        def attend(q, k, v):
            torch.manual_seed(0)
            options = {"dropout_p": 0.5 * (how == "dropout"), "key_lengths": problem.lengths}
            return torch_kernels.attention(q, k, v, enable_gqa=True, **options)

        if how == "inferred":
            return [attend(*problem[:3])]
        if how == "second_order":
            return torch.func.grad(lambda *x: attend(*x).float().square().sum(), (0, 1, 2))(
                *problem[:3]
            )
        out, _, *others = values_and_gradients(attend, problem[:3])[0]
        return out, *others

    problem = problem_of(device, dtype, 5, 16)
    assert_same(results(filled(problem, unused)), results(problem))


@pytest.mark.hopper
@every_filling
@pytest.mark.parametrize("head_size", [40, 64, 128])
@pytest.mark.parametrize("feature", ["plain", "causal", "mask"])
@pytest.mark.parametrize(
    ("queries", "choice"), [(1, {"splits": 3}), (200, {"consumers": 1}), (200, {"consumers": 3})]
)
@dtypes(*HALF_DTYPES)
def test_in_both_passes_of_every_kernel(unused, head_size, feature, queries, choice, dtype):
    problem = problem_of("cuda", dtype, queries, head_size)
    if feature == "causal":
        problem = problem.but(causal=True, lower_right=True)
    elif feature == "mask":
        problem = problem.but(mask=Maker("cuda", dtype)(queries, 600))
    grad = problem.incoming_gradient()
    with forced("attention", **choice):
        ours = run_training(filled(problem, unused), grad, deterministic=True)
        assert_same(ours, run_training(problem, grad, deterministic=True))
