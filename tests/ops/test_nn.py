"""The public functions and modules."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import torch_kernels
from tests.op_table import ACTIVATIONS, Maker, pytorch_gemm
from tests.support.accuracy import assert_matches
from tests.support.differentiation import assert_trains_alike
from torch_kernels import nn

NAMES = dict(
    zip(
        (None, "gelu", "gelu_tanh", "relu", "silu", "quick_gelu", "squared_relu"),
        ACTIVATIONS.values(),
        strict=True,
    )
)


def test_gemm_takes_keywords():
    make = Maker("cpu", torch.bfloat16)
    assert_matches(
        lambda a, b, c: torch_kernels.gemm(a, b, c=c, beta=3, alpha=2, out_dtype=torch.float32),
        lambda a, b, c: pytorch_gemm(a, b, c, 2, 3, torch.float32),
        *(make(8, 8) for _ in range(3)),
    )


@pytest.mark.parametrize("activation", NAMES)
def test_linear_module(activation, device):
    layer = nn.Linear(24, 40, device=device, dtype=torch.float16, activation=activation)

    def ours(x, weight, bias, residual):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x, residual))

    def pytorch(x, weight, bias, residual):
        return NAMES[activation](F.linear(x, weight, bias)) + residual

    make = Maker(device, torch.float16)
    assert_trains_alike(ours, pytorch, make(2, 9, 24), layer.weight, layer.bias, make(2, 9, 40))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_module(approximate, device):
    x = Maker(device, torch.float32)(64, 64)
    assert_trains_alike(nn.GELU(approximate), torch.nn.GELU(approximate), x)


@pytest.mark.parametrize("bias", [False, True])
def test_initial_weights_and_state_dict_are_pytorchs(bias):
    torch.manual_seed(1)
    ours = nn.Linear(8, 4, bias, activation="relu")
    torch.manual_seed(1)
    pytorch = torch.nn.Linear(8, 4, bias)
    torch.testing.assert_close(ours.state_dict(), pytorch.state_dict(), rtol=0, atol=0)
    pytorch.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("bias", [False, True])
def test_from_torch_shares_the_parameters(bias):
    original = torch.nn.Linear(8, 4, bias).eval()
    layer = nn.Linear.from_torch(original, activation="silu")
    assert layer.weight is original.weight
    assert layer.bias is original.bias
    assert not layer.training
    assert repr(layer) == f"Linear(in_features=8, out_features=4, bias={bias}, activation='silu')"


def test_modules_can_be_copied_and_pickled():
    model = torch.nn.Sequential(nn.Linear(8, 8, activation="relu"), nn.GELU("tanh"))
    x = torch.randn(4, 8)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x), model(x))
