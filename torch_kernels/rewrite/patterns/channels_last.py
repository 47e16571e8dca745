"""Keeps a chain of convolutions channels-last, as the kernel reads and writes it.

A convolution that becomes channels-last is followed by a copy to its former strides. Each op that
takes any layout then moves in front of that copy, which so ends up after the chain, or unused.
"""

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels.rewrite.graph._effects import is_pure, is_random
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    dtype,
    equal,
    is_cast,
    is_tensor,
    needs_gradient,
    ours,
    rank,
    shape,
    source,
)
from torch_kernels.rewrite.patterns._formats import (
    before_restoring,
    is_channels_last,
    replace_images,
)
from torch_kernels.rewrite.patterns.convolution import FEW_CHANNELS, convolution_of, why_left

# Beside the ops that are tagged as pointwise. None of them returns a view.
_ANY_LAYOUT = (
    aten.adaptive_avg_pool2d,
    aten.avg_pool2d,
    aten.batch_norm,
    aten.cat,
    aten.conv2d,
    aten.hardswish,
    aten.leaky_relu,
    aten.max_pool2d,
    aten.mean,
    aten.pad,
    aten.prelu,
    aten.upsample_bilinear2d,
    aten.upsample_nearest2d,
    ours.batch_norm,
    ours.conv2d,
)


def chain(graph: Graph, node: Node) -> None:
    # The exporters' runtimes have no strides, so the bridges transpose instead.
    if not graph.target.has_inductor:
        return
    conv = convolution_of(node) if calls(node, ours.conv2d) else None
    if conv is None or why_left(graph, node, conv):
        _follow(graph, node)
        return
    x, weight, residual = before_restoring(conv.x), conv.weight, conv.residual
    if shape(weight)[1] > FEW_CHANNELS:
        x = _converted(graph, x)
    if not (is_channels_last(x) and equal(shape(weight)[2:], (1, 1))):
        weight = _converted(graph, weight)
    if residual is not None and equal(shape(residual), shape(node)):
        residual = _converted(graph, before_restoring(residual))
    converted = conv._replace(x=x, weight=weight, residual=residual)
    if converted != conv:
        replace_images(graph, node, graph.call(ours.conv2d.default, *converted))


def _converted(graph: Graph, node: Node) -> Node:
    """Inductor makes this copy inside the kernel that computes the tensor, if there is one."""
    if is_channels_last(node):
        return node
    call = graph.call if graph.is_written(node) else graph.call_shared
    converted = call(aten.clone.default, node, memory_format=torch.channels_last)
    converted.meta["is_folded"] = node.meta.get("is_folded", False)
    return converted


def _follow(graph: Graph, node: Node) -> None:
    if all(before_restoring(each) is each for each in node.all_input_nodes):
        return
    if not _takes_any_layout(node) or needs_gradient(node) or graph.is_written(node):
        return
    args, kwargs = map_arg((node.args, node.kwargs), before_restoring)
    replace_images(graph, node, graph.call(node.target, *args, **kwargs))


def _takes_any_layout(node: Node) -> bool:
    if (
        not is_tensor(node)
        or not is_pure(node)
        or is_random(node)
        or "memory_format" in node.kwargs
    ):
        return False
    if is_cast(node):
        return dtype(node) != dtype(source(node))
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_pointwise and rank(node) == 4) or calls(node, *_ANY_LAYOUT)
