"""The Hopper attention kernels, one feature at a time.

A strip has 64 queries and a block 128 keys. A forward job takes one to three strips, and a call
of at most one strip runs the decoding kernel if it has many keys.
"""

import pytest
import torch

from tests.support.attention_checks import (
    assert_hidden_parts_are_zero,
    assert_right,
    run_forward,
    run_training,
)
from torch_kernels._tuning import forced


@pytest.fixture(params=["forward", "backward"])
def check(request):
    """Judges the public row, or the two that train. `run_on` must give the same results."""

    def run(problem, *, run_on=None, has_fused_peer=True, **options):
        actual = run_on or problem
        if request.param == "forward":
            grad, results = None, (run_forward(actual, **options),)
        else:
            grad = problem.incoming_gradient()
            results = run_training(actual, grad, **options)
        assert_right(results, problem, grad, has_fused_peer=has_fused_peer)
        assert_hidden_parts_are_zero(results, problem)

    return run


@pytest.fixture(params=[(64, 1), (64, 3), (72, 3), (128, 2), (256, 2)], ids="d{0[0]}x{0[1]}".format)
def tile_head_size(request):
    """The head size, with each forward kernel that serves it forced."""
    head_size, consumers = request.param
    with forced("attention", consumers=consumers):
        yield head_size


@pytest.fixture
def _deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)
