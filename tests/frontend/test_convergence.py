"""Models learn the same with our layers as with PyTorch's.

The weights are held in the dtype of the run. Rounding them sets bfloat16 apart from float32, and
two right implementations share that, so they lie well inside that distance of each other. The
learning rate is low enough that rounding errors do not grow chaotically.
"""

import copy

import pytest
import torch

from tests.support import c_api
from tests.support.differentiation import our_backward
from tests.support.small_models import OURS, PYTORCH, Bert, Llama, make_batches

LEARNING_RATE = 5e-4
OPS = {
    Llama: ("rms_norm", "add_rms_norm", "multi_linear", "rope", "gated_mlp", "loss"),
    Bert: ("layer_norm", "add_layer_norm", "multi_linear", "mlp", "loss"),
}

models = pytest.mark.parametrize("model_class", [Llama, Bert])


def train(model, layers, batches, device, dtype):
    """The loss of each step, on a copy of the model."""
    model = copy.deepcopy(model).to(device, dtype)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    losses = []
    for tokens, target in zip(*(x.to(device) for x in batches), strict=True):
        loss = model(layers, tokens, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def distance(curve, other):
    """The root mean square of the difference, step by step."""
    return (curve - other).square().mean().sqrt().item()


def assert_learns_alike(model_class, device, *, steps, batch, least_fall):
    model = model_class()
    batches = make_batches(model, steps, batch)
    with our_backward(device):
        ours = train(model, OURS, batches, device, torch.bfloat16)
    pytorch = train(model, PYTORCH, batches, device, torch.bfloat16)
    exact = train(model, PYTORCH, batches, device, torch.float32)

    first, last = ours[0].item(), ours[-(steps // 10) :].mean().item()
    gap, allowed = distance(ours, pytorch), distance(pytorch, exact)
    print(
        f"\n{model_class.__name__}: the loss falls from {first:.3f} to {last:.3f}. From PyTorch's "
        f"bfloat16 curve, ours is {gap:.2e} and its float32 curve {allowed:.2e}"
    )
    assert last < first - least_fall
    assert gap <= allowed


@pytest.mark.hopper
@models
def test_200_steps(model_class):
    assert_learns_alike(model_class, "cuda", steps=200, batch=32, least_fall=2.0)


@models
def test_the_first_steps_on_the_cpu(model_class):
    # The text differs between versions of Python, and so does the fall in ten small steps.
    assert_learns_alike(model_class, "cpu", steps=10, batch=2, least_fall=0.2)


class WatchedLayers:
    """Our layers, noting the last of our kernels that each one launches."""

    def __init__(self):
        self.kernels = {}

    def __getattr__(self, name):
        def layer(*args):
            outputs = []
            self.kernels[name] = c_api.kernel_launched_by(
                lambda: outputs.append(getattr(OURS, name)(*args))
            )
            return outputs[0]

        return layer


@pytest.mark.hopper
@models
def test_every_layer_of_those_models_runs_our_kernels(model_class):
    model, layers = model_class(), WatchedLayers()
    train(model, layers, make_batches(model, 1, 32), "cuda", torch.bfloat16)
    assert {name for name, kernel in layers.kernels.items() if kernel} == {
        "linear",
        *OPS[model_class],
    }
