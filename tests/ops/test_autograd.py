"""Gradients of first and second order, and what the backward formulas compute and save."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.op_table import (
    GELU,
    HALF_DTYPES,
    NONE,
    RELU,
    Maker,
    dtypes,
    every_gradient_case,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
    twice_differentiable,
    typical_gradient_cases,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.differentiation import (
    RecordOps,
    as_tuple,
    assert_trains_alike,
    backward_ops,
    floating,
    is_floating,
    our_backward,
    tensors,
    values_and_gradients,
    with_grad,
)

K = torch.ops.Kernels


@every_gradient_case
@dtypes(*HALF_DTYPES)
def test_our_gradients(case, dtype, device):
    with our_backward(device):
        assert_trains_alike(case.ours, case.pytorch, *case.args(device, dtype))


@every_gradient_case
def test_gradients_of_the_fallback(case):
    args = case.args("cpu", torch.float64)
    expected, grads = values_and_gradients(case.pytorch, args)
    torch.testing.assert_close(values_and_gradients(case.ours, args, grads)[0], expected)


@typical_gradient_cases
def test_float32_gradients(case, device):
    assert_trains_alike(case.ours, case.pytorch, *case.args(device, torch.float32))


def penalty_gradients(function, args):
    """The gradients of a loss made of gradients. Squaring involves the incoming gradient too."""
    args = with_grad(args)
    loss = sum(out.double().square().sum() for out in as_tuple(function(*args)))
    first = torch.autograd.grad(loss, floating(args), create_graph=True)
    penalty = sum(grad.double().square().sum() for grad in first)
    return torch.autograd.grad(penalty, floating(args), materialize_grads=True)


@every_gradient_case
def test_second_order(case):
    args = case.args("cpu", torch.float64)
    with RecordOps():
        ours = penalty_gradients(case.ours, args)
    torch.testing.assert_close(ours, penalty_gradients(case.pytorch, args))


@typical_gradient_cases
def test_second_order_in_half_precision(case, device, on_hopper):
    args = case.args(device, torch.bfloat16)
    if case.op.name in ("attention", "multi_head_attention") and device == "cuda" and not on_hopper:
        # There the call is SDPA's, whose fused kernels say that they have no second derivative.
        with pytest.raises(RuntimeError, match=r"derivative for .*scaled_dot_product"):
            penalty_gradients(case.ours, args)
        return
    with our_backward(device):
        ours = penalty_gradients(case.ours, args)
    exact = penalty_gradients(case.pytorch, map(to_float64, args))
    with twice_differentiable():
        assert_accurate(ours, penalty_gradients(case.pytorch, args), exact)


@typical_gradient_cases
def test_against_finite_differences(case):
    args = with_grad(case.args("cpu", torch.float64))
    with RecordOps():
        assert torch.autograd.gradcheck(case.ours, args, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(case.ours, args, fast_mode=True)


def test_second_order_when_one_argument_derives_from_another():
    def tied(linear):
        return lambda x: linear(x, x, x[0], 2 * x, GELU)

    args = (Maker("cpu", torch.float64)(6, 6),)
    with RecordOps():
        ours = penalty_gradients(tied(K.linear), args)
    torch.testing.assert_close(ours, penalty_gradients(tied(pytorch_linear), args))


@typical_gradient_cases
def test_each_argument_alone_may_need_a_gradient(case):
    args = case.args("cpu", torch.float64)

    def gradient(function, index):
        leaf = args[index].detach().requires_grad_()
        outputs = as_tuple(function(*args[:index], leaf, *args[index + 1 :]))
        return torch.autograd.grad(sum(out.square().sum() for out in outputs), leaf)

    for index in (i for i, arg in enumerate(args) if is_floating(arg)):
        with RecordOps():
            ours = gradient(case.ours, index)
        torch.testing.assert_close(ours, gradient(case.pytorch, index))


def block(gemm, linear, gelu, x, weight, bias):
    """All public ops, with a skip connection that shares each one's incoming gradient."""
    x = linear(x, weight, bias, x, GELU) + x
    x = gemm(x, weight, bias) + x
    return gelu(x) + x


def our_block(*args):
    return block(K.gemm, K.linear, K.gelu, *args)


def pytorch_block(*args):
    return block(pytorch_gemm, pytorch_linear, pytorch_gelu, *args)


def block_args(device):
    make = Maker(device, torch.bfloat16)
    return make(72, 40), make.weight(40, 40), make(40)


def test_shared_incoming_gradient(device):
    with our_backward(device):
        assert_trains_alike(our_block, pytorch_block, *block_args(device))


@typical_gradient_cases
@pytest.mark.parametrize("incoming", ["stride_0", "transposed"])
def test_strided_incoming_gradient(case, incoming, device):
    def consumed(function):
        def run(*args):
            # The backward of a sum expands, and that of a transpose transposes.
            return [
                out.sum() if incoming == "stride_0" or out.dim() < 2 else out.mT
                for out in as_tuple(function(*args))
            ]

        def gradients(*args):
            make = Maker(device, torch.bfloat16)
            grads = [make(*out.shape).to(out.dtype) for out in run(*args)]
            return values_and_gradients(run, args, grads)[0][len(grads) :]

        return gradients

    args = case.args(device, torch.bfloat16)
    with our_backward(device):
        ours = consumed(case.ours)(*args)
    pytorch = consumed(case.pytorch)
    assert_accurate(ours, pytorch(*args), pytorch(*map(to_float64, args)))


def test_backward_twice_gives_the_same_bits_and_overwrites_nothing(device):
    args = with_grad(block_args(device))
    with our_backward(device):
        out = our_block(*args)
        grad = torch.randn_like(out)
        untouched = grad.clone()
        first = torch.autograd.grad(out, args, grad, retain_graph=True)
        second = torch.autograd.grad(out, args, grad)
    assert all(map(torch.equal, first, second))
    assert torch.equal(grad, untouched)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(use_reentrant, device):
    plain, checkpointed = with_grad(block_args(device)), with_grad(block_args(device))
    with our_backward(device):
        our_block(*plain).sum().backward()
        checkpoint(our_block, *checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain, checkpointed, strict=True))


@typical_gradient_cases
def test_the_output_may_be_modified_in_place(case, device):
    if "attention" in case.op.name:
        pytest.skip("its backward reads the output, as SDPA's does")

    def doubled(function):
        def run(*args):
            first, *others = as_tuple(function(*args))
            return first.mul_(2), *others

        return run

    with our_backward(device):
        assert_trains_alike(
            doubled(case.ours), doubled(case.pytorch), *case.args(device, torch.bfloat16)
        )


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_is_two_products_and_no_copy(transposed):
    make = Maker("cpu", torch.float32)
    weight = make(8, 16).T if transposed else make(16, 8)
    for op, args in ((K.linear, (make(2, 3, 8), weight)), (K.gemm, (make(2, 3, 16), weight))):
        assert backward_ops(op, *with_grad(args)) == ["Kernels::gemm"] * 2


@pytest.mark.parametrize("transposed", [False, True])
def test_the_bias_gradient_costs_no_pass_of_its_own(transposed):
    make = Maker("cpu", torch.float32)
    args = make(2, 3, 8), make(8, 16).T if transposed else make(16, 8), make(16)
    expected = ["Kernels::gemm", "Kernels::_linear_weight_backward"]
    assert backward_ops(K.linear, *with_grad(args)) == expected


def test_a_frozen_weight_gets_no_gradient_and_x_is_not_saved_for_it():
    make = Maker("cpu", torch.float32)
    x, weight, bias = make(6, 8).requires_grad_(), make(16, 8), make(16)
    assert backward_ops(K.linear, x, weight, bias) == ["Kernels::gemm"]
    x.grad = None
    fused = backward_ops(K.linear, x, weight, bias, None, GELU)
    assert fused == ["Kernels::_activation_backward", "Kernels::gemm"]
    with RecordOps():
        out = K.linear(x, weight, bias)
    assert [tuple(t.shape) for t in tensors(out.grad_fn.saved_tensors)] == [(16, 8)]


@pytest.mark.parametrize(
    ("activation", "trained", "expected"),
    [
        (GELU, "weight", "_linear_forward"),
        (GELU, "residual", "linear"),
        (GELU, "nothing", "linear"),
        (RELU, "weight", "linear"),
        (NONE, "weight", "linear"),
    ],
)
def test_the_preactivation_is_written_only_when_backward_reads_it(activation, trained, expected):
    make = Maker("cpu", torch.float32)
    weight = make(16, 8).requires_grad_(trained == "weight")
    residual = make(6, 16).requires_grad_() if trained == "residual" else None
    x = make(6, 8)
    with RecordOps() as record:
        K.linear(x, weight, None, residual, activation)
    assert record.computing() == [f"Kernels::{expected}"]


def test_a_call_that_no_kernel_serves_is_left_to_pytorchs_autograd(device):
    x, weight, bias = with_grad(tensor.float() for tensor in block_args(device))
    assert K.linear(x, weight, bias).grad_fn.name() == "AddmmBackward0"


@pytest.mark.hopper
def test_backward_runs_our_kernels():
    x, weight, bias = with_grad(block_args("cuda"))
    for out, kernel in (
        (K.gemm(x, weight), "gemm_sm90"),
        (K.linear(x, weight, bias, None, GELU), "gemm_sm90"),
        (K.gelu(x), "activation"),
    ):
        assert c_api.kernel_launched_by(out.sum().backward).startswith(kernel)
