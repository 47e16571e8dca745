"""`moe`: its function, its errors and what it saves."""

import pytest
import torch

import torch_kernels
from tests.op_table import Maker
from tests.op_table.moe import SAMPLES, pytorch_moe
from tests.support.differentiation import RecordOps, with_grad
from tests.support.memory import saved_bytes


def swiglu(device="cpu"):
    return SAMPLES["swiglu"](Maker(device, torch.float64))


def test_the_function_names_the_gate():
    args = SAMPLES["gpt_oss"](Maker("cpu", torch.float64))
    gate = {"activation": "quick_gelu", "gate": "interleaved", "limit": 1.5, "up_offset": 1.0}
    torch.testing.assert_close(torch_kernels.moe(*args[:7], **gate), pytorch_moe(*args))


def test_of_the_rows_only_the_first_layers_result_is_saved():
    rows, routing = 70 * 2, 4 * (2 * 70 * 2 + 4)
    assert saved_bytes(torch_kernels.moe, *with_grad(swiglu())) == 8 * rows * 80 + routing


def test_frozen_experts_get_no_products():
    x, *rest = swiglu()
    out = torch_kernels.moe(x.requires_grad_(), *rest)
    with RecordOps() as recorded:
        out.sum().backward()
    assert not any("weight_backward" in name for name in recorded.computing())
    assert any("moe_sum" in name for name in recorded.computing())


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (
            0,
            lambda x: x[None],
            r"x has shape \[1, 70, 24\], but needs the shape \(tokens, features\)",
        ),
        (1, lambda x: x[1:], r"experts has shape \[69, 2\], but needs \[70, 2\]"),
        (1, lambda x: x.float(), "experts has dtype float32"),
        (2, lambda x: x[:, :1], r"weights has shape \[70, 1\], but needs \[70, 2\]"),
        (3, lambda x: x[:, :40], r"w_in has shape \[4, 40, 24\], but needs \[4, 80, 24\]"),
        (4, lambda x: x.float(), "w_out has dtype float32"),
    ],
)
def test_a_bad_tensor_is_named(position, change, message, device):
    args = list(swiglu(device))
    args[position] = change(args[position])
    with pytest.raises(RuntimeError, match=message):
        torch_kernels.moe(*args)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate": "even"}, "gate is 'even'"),
        ({"limit": 0.0}, "limit is 0, but needs to be positive"),
        ({"gate": None, "up_offset": 1.0}, "needs a gate"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        torch_kernels.moe(*swiglu(), **options)
