"""Calls of the fused layers that a careless translation into another runtime gets wrong."""

import torch

import torch_kernels
from tests.op_table import Maker
from tests.op_table.layers import NO_REDUCTION, pytorch_loss
from tests.op_table.norms import pytorch_add_layer_norm, pytorch_layer_norm, pytorch_rms_norm
from tests.support.accuracy import assert_accurate, to_float64

_WIDTH, _CLASSES = 384, 5


def inputs():
    t = Maker("cpu", torch.float32)
    shifted, large = 1e4 + t(2, 3, _WIDTH), (300 + t(3, _WIDTH)).half()
    target = torch.tensor([-1, 2, _CLASSES, -100, 2**40, 0])
    head = t(len(target), 8), t.weight(_CLASSES, 8), target
    return shifted, t.like(shifted), t(_WIDTH), t(_WIDTH), large, *head


def run(shifted, residual, weight, bias, large, x, head, target):
    return [
        # A variance that is a difference of squares cancels.
        torch_kernels.layer_norm(shifted, _WIDTH, weight, bias),
        torch_kernels.add_layer_norm(shifted, residual, _WIDTH, weight, bias)[0],
        # The squares overflow float16.
        torch_kernels.rms_norm(large, _WIDTH, eps=1e-6),
        torch_kernels.layer_norm(large, _WIDTH),
        # PyTorch's ops of these names have other arguments.
        torch_kernels.rms_norm(large, _WIDTH, weight, 0.5, weight_offset=1.0),
        *torch.ops.Kernels.multi_linear(x, [head, head[:2]]),
        torch_kernels.linear_cross_entropy(x, head, target, reduction="none"),
    ]


def _in_pytorch(shifted, residual, weight, bias, large, x, head, target):
    return [
        pytorch_layer_norm(shifted, weight, bias),
        pytorch_add_layer_norm(shifted, residual, weight, bias)[0],
        pytorch_rms_norm(large, None, 1, 1e-6),
        pytorch_layer_norm(large),
        pytorch_rms_norm(large, weight, 1, 0.5, 1.0),
        x @ head.T,
        x @ head[:2].T,
        # Of these targets, those at even positions are out of range.
        pytorch_loss(x[1::2], head, target[1::2], None, -100, NO_REDUCTION),
    ]


def assert_right(outputs):
    *others, losses = outputs
    exact = _in_pytorch(*map(to_float64, inputs()))
    assert_accurate([*others, losses[1::2]], _in_pytorch(*inputs()), exact)
