"""Batch norms that no convolution has taken, with their activation."""

from typing import Any, NamedTuple

from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    is_fusable,
    number,
    operands,
    ours,
    rank,
    sole_user,
)
from torch_kernels.rewrite.patterns._formats import is_channels_last
from torch_kernels.rewrite.patterns.activation import activation_of


class BatchNorm(NamedTuple):
    """`momentum` is None if it is not a constant."""

    x: Node
    mean: Node | None
    variance: Node | None
    weight: Node | None
    bias: Node | None
    eps: float
    activation: int = NONE
    is_training: bool = False
    momentum: float | None = None


def batch_norm_of(arg: Any) -> BatchNorm | None:
    """For PyTorch's op, or ours with given statistics."""
    if calls(arg, ours.batch_norm):
        x, mean, variance, weight, bias, eps, code = operands(arg)
        is_training, momentum = False, None
    elif calls(arg, aten.batch_norm):
        x, weight, bias, mean, variance, is_training, momentum, eps = operands(arg)[:8]
        code, momentum = NONE, number(momentum) if is_training else None
    else:
        return None
    if (eps := number(eps)) is None:
        return None
    return BatchNorm(x, mean, variance, weight, bias, eps, code, is_training, momentum)


def batch_norm(graph: Graph, node: Node) -> None:
    norm = batch_norm_of(node) if calls(node, aten.batch_norm) else None
    if norm is None:
        return
    graph.require("batch_norm", node)
    result = sole_user(node)
    if result is None or (code := activation_of(result)) is None:
        raise Declined("no activation after it can be fused into it")
    if graph.target.has_inductor:
        _check_faster_than_inductor(graph, norm.x, result)
    elif norm.is_training or calls(norm.x, aten.conv1d, aten.conv2d, aten.conv3d):
        raise Declined("the runtime handles it, or folds it into its own convolution")
    if norm.is_training:
        out = _trained(graph, norm._replace(activation=code))
    else:
        out = graph.call(ours.batch_norm.default, *norm[:6], code)
    # Both, so that the statistics are updated once, and where they were.
    graph.replace({node: out, result: out})


def _trained(graph: Graph, norm: BatchNorm) -> Node:
    """Our op returns the running statistics, which PyTorch's writes in place."""
    if norm.momentum is None:
        raise Declined("its momentum is not a constant")
    if any(len(running.users) > 1 for running in (norm.mean, norm.variance) if running):
        # Autograd sees our write, unlike PyTorch's, and another call may have saved them.
        raise Declined("its running statistics are also used elsewhere")
    args = *norm[:5], norm.momentum, norm.eps, norm.activation
    out, _, *updated = graph.unpack(graph.call(ours._batch_norm_training.default, *args))
    for running, new in zip((norm.mean, norm.variance), updated, strict=True):
        if running is not None:
            graph.call(aten.copy_.default, running, graph.call(aten.detach.default, new))
    return out


def _check_faster_than_inductor(graph: Graph, x: Node, result: Node) -> None:
    is_biased = calls(x, aten.conv1d, aten.conv2d, aten.conv3d) and arguments(x)["bias"] is not None
    if is_biased or any(map(is_fusable, (x, *result.users))):
        raise Declined("Inductor fuses it with the elementwise work beside it")
    convolutions = graph.module.graph.find_nodes(op="call_function", target=aten.conv2d.default)
    if rank(x) == 4 and convolutions and not is_channels_last(x):
        # Inductor runs them channels-last, and would copy to our op's strides and back.
        raise Declined("the convolutions around it are not channels-last")
