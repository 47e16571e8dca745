"""`grouped_gemm` and `GroupedLinear`, beyond the op table."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.op_table import Case, Maker, grouped
from tests.support.accuracy import assert_matches
from tests.support.differentiation import (
    assert_trains_alike,
    backward_ops,
    values_and_gradients,
    with_grad,
)
from torch_kernels import grouped_gemm, nn
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops.moe import _groups

ROW = ROWS[torch.ops.Kernels.grouped_gemm.default]
FORMS = pytest.mark.parametrize("function", [ROW.op, ROW.reference], ids=["op", "reference"])


@pytest.mark.parametrize("sample", grouped.SAMPLES)
def test_the_reference_is_the_loop(sample):
    args = Case(grouped.OPS[0], sample).args("cpu", torch.float64)
    expected, grads = values_and_gradients(grouped.pytorch_grouped_gemm, args)
    torch.testing.assert_close(values_and_gradients(ROW.reference, args, grads)[0], expected)


def test_tiles_hold_the_rows_of_any_offsets():
    for tokens in range(24):
        for groups in (1, 2, 5):
            a, b = torch.randn(tokens, 3).double(), torch.randn(groups, 3, 2).double()
            drawn = torch.randint(-2, tokens + 3, (groups,))
            for offsets in (drawn, drawn.sort().values):
                args = a, b, offsets, b[:, 0]
                torch.testing.assert_close(
                    (_groups.tiled_product(*args), _groups.tiled_outer_products(a, a, offsets)),
                    (_groups.looped_product(*args), _groups.looped_outer_products(a, a, offsets)),
                )


def test_the_reference_does_not_multiply_every_row_by_every_matrix():
    a, b = torch.randn(2048, 8), torch.randn(32, 8, 8)
    with FlopCounterMode(display=False) as counter:
        ROW.reference(a, b, torch.full((32,), 2048))
    assert 0 < counter.get_total_flops() < 2.2 * (2 * 2048 * 8 * 8)


@FORMS
def test_a_nan_stays_in_its_group(function, device):
    make, offsets = Maker(device, torch.bfloat16), torch.tensor([3, 3, 8, 11], device=device)
    a, b, bias, grad = make(14, 16), make(4, 16, 8), make(4, 8), make(14, 8)
    clean, _ = values_and_gradients(function, (a, b, offsets, bias), [grad])
    # A group with rows, an empty one, and the rows of none.
    for tensor, index in ((a, 3), (grad, 7), (b, 2), (b, 1), (bias, 1), (a, 11), (grad, 13)):
        tensor[index] = torch.nan
    poisoned, _ = values_and_gradients(function, (a, b, offsets, bias), [grad])
    rows, groups = [0, 1, 2, *range(8, 14)], [0, 1, 3]
    for ours, expected, kept in zip(poisoned, clean, (rows, rows, groups, groups), strict=True):
        assert torch.equal(ours[kept], expected[kept])
        assert ours.isnan().any()


@FORMS
def test_no_groups_give_zeros(function):
    args = torch.randn(5, 4), torch.randn(0, 4, 3), torch.zeros(0, dtype=torch.int32)
    (out, grad_a, grad_b), _ = values_and_gradients(function, args)
    assert torch.equal(out, torch.zeros(5, 3))
    assert torch.equal(grad_a, torch.zeros(5, 4))
    assert grad_b.shape == (0, 4, 3)


@pytest.mark.parametrize("transposed", [False, True])
def test_backward_computes_only_what_is_needed_and_copies_nothing(transposed):
    a, offsets = torch.randn(6, 4), torch.tensor([2, 6])
    b = torch.randn(2, 3, 4).mT if transposed else torch.randn(2, 4, 3)
    assert backward_ops(grouped_gemm, *with_grad([a]), b, offsets) == ["Kernels::grouped_gemm"]
    weight_only = backward_ops(grouped_gemm, a, *with_grad([b]), offsets)
    assert weight_only == ["Kernels::_grouped_gemm_weight_backward"]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    args = Case(grouped.OPS[0], "experts").args("cpu", torch.float32)
    plain, checkpointed = with_grad(args), with_grad(args)
    ROW.op(*plain).sum().backward()
    checkpoint(ROW.op, *checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(plain[i].grad, checkpointed[i].grad) for i in (0, 1, 3))


def test_lists_of_matrices(device):
    def ours(a0, a1, b0, b1, bias):
        return grouped_gemm([a0, a1], (b0, b1), bias=[None, bias], activation="silu")

    def pytorch(a0, a1, b0, b1, bias):
        return F.silu(a0 @ b0), F.silu(torch.addmm(bias, a1, b1))

    make = Maker(device, torch.bfloat16)
    assert_trains_alike(ours, pytorch, make(5, 8), make(9, 3), make(8, 16), make(3, 7), make(7))
    assert grouped_gemm([], []) == []


M, STACK, ENDS = torch.ones(4, 4), torch.ones(2, 4, 4), torch.tensor([1, 4])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((M, STACK), TypeError, "offsets is None"),
        ((M, STACK, [1, 4]), TypeError, r"offsets is \[1, 4\], but needs to be a tensor"),
        (([M], STACK), TypeError, "a and b need to be two tensors, or two lists"),
        (([M], [M], ENDS), TypeError, "offsets is given"),
        (([M], [M], None, M[0]), TypeError, "bias is a tensor"),
        (([M], [M, M]), RuntimeError, "b has 2 entries, but needs a's 1"),
        (([M, M], [M, M[1:]]), RuntimeError, r"a\[1\] and b\[1\] have shapes"),
        ((M, STACK, ENDS, M), RuntimeError, r"bias has shape \[4, 4\]"),
        ((M, STACK, ENDS, None, "tanh"), ValueError, "activation is 'tanh'"),
    ],
)
def test_a_bad_call_is_explained(args, error, message):
    with pytest.raises(error, match=f"grouped_gemm: {message}"):
        grouped_gemm(*args)


def test_too_few_offsets_are_an_error_under_a_transform():
    with pytest.raises(RuntimeError, match=r"grouped_gemm: .* offsets"):
        torch.func.grad(lambda a: grouped_gemm(a, STACK, ENDS[:1]).sum())(M)


@pytest.mark.parametrize("bias", [False, True])
def test_the_module_is_its_linear_layers(bias, device):
    layers = [torch.nn.Linear(16, 24, bias, device, torch.bfloat16) for _ in range(3)]
    ours = nn.GroupedLinear(3, 16, 24, bias, device, torch.bfloat16, activation="relu")
    assert 0.2 < ours.weight.abs().max() <= 0.25
    ours.load_state_dict(nn.GroupedLinear.from_torch(layers).state_dict())

    def pytorch(x):
        parts = zip(x.split([2, 0, 7]), layers, strict=True)
        return torch.cat([layer.to(x.dtype)(part) for part, layer in parts]).relu()

    offsets = torch.tensor([2, 2, 9], device=device)
    assert_matches(lambda x: ours(x, offsets), pytorch, Maker(device, torch.bfloat16)(9, 16))


def test_unlike_layers_cannot_be_stacked():
    with pytest.raises(ValueError, match="all with a bias or all without"):
        nn.GroupedLinear.from_torch([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, bias=False)])
