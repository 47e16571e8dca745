"""Linear attention stays out of the graph, and in training replays as CUDA graphs."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.optimize_models import assert_trains_alike, batch, stock_and_optimized, tiny
from torch_kernels.frontend.optimize._replay import Replay


@pytest.mark.slow
def test_the_rest_of_the_model_is_rewritten_for_any_number_of_chunks(device):
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    rule = modeling.torch_chunk_gated_delta_rule
    stock, model, backend = stock_and_optimized(tiny("qwen3_5").to(device), dynamic=True)
    counts = []
    for length in (70, 70, 70, 200):
        inputs = {name: x.to(device) for name, x in batch(length=length).items()}
        assert_trains_alike(model, stock, inputs)
        counts.append(len(backend.graphs))
    assert counts[0] == counts[-1]
    assert sum(backend.mlps) > 0
    assert modeling.torch_chunk_gated_delta_rule is rule


class Scan:
    def __init__(self, step=lambda state, x: state):
        self.step, self.calls = step, 0

    def __call__(self, x, matrix, *, gain=1.0):
        self.calls += 1
        state = torch.zeros_like(x[0])
        for index in range(len(x)):
            state = self.step(torch.tanh(state @ matrix / 4 + gain * x[index]), x)
        return state, None


def train(function, rows=5, layers=2, order=1, autocasts=False, **options):
    """Two unfinished steps, of several layers each."""
    generator = torch.Generator("cuda").manual_seed(torch.initial_seed())
    leaves = [
        torch.randn(shape, device="cuda", generator=generator).requires_grad_()
        for shape in ((rows, 4, 8), (8, 8))
    ]
    with torch.autocast("cuda", torch.bfloat16, autocasts):
        results = [function(leaves[0] / (1 + i), leaves[1], **options) for i in range(2 * layers)]
    assert all(last is None for _, last in results)
    loss = sum(x.sin().mean() for x, _ in results)
    grads = torch.autograd.grad(loss, leaves, create_graph=order > 1)
    if order > 1:
        grads = torch.autograd.grad(grads[0].square().sum(), leaves)
    return [x for x, _ in results], grads


@pytest.mark.gpu
@pytest.mark.parametrize("autocasts", [False, True])
def test_sizes_that_repeat_are_replayed(autocasts):
    scan = Scan()
    replay = Replay(scan)
    changes = [{}, {}, {}, {"rows": 6}, {"gain": 2.0}, {}, {"order": 2}]
    for seed, options in enumerate(changes):
        torch.manual_seed(seed)
        before, is_replayed = scan.calls, seed in (2, 5)
        ours, stock = (train(each, autocasts=autocasts, **options) for each in (replay, Scan()))
        assert_close(ours[0], stock[0])
        # Each call's share of a gradient is summed by itself.
        for found, expected in zip(ours[1], stock[1], strict=True):
            assert (found - expected).norm() <= (0.02 if autocasts else 1e-5) * expected.norm(), (
                options
            )
        assert (scan.calls == before) == is_replayed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [
        lambda state, x: state * float(x.max()),
        lambda state, x: state * x.flatten().tolist()[0],
        lambda state, x: state + 0 * torch.rand_like(state),
        lambda state, x: state + x.detach().mul_(1)[0],
    ],
    ids=["item", "list", "random", "writes"],
)
def test_what_a_replay_would_not_repeat_stays_eager(step):
    scan = Scan(step)
    replay = Replay(scan)
    for seed in range(3):
        torch.manual_seed(seed)
        before = scan.calls
        assert_close(train(replay), train(Scan(step)))
    assert scan.calls == before + 4
