"""From an image to a stream of tokens."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels.rewrite.graph._effects import is_pure, is_random
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import dim_order, same_strides
from torch_kernels.rewrite.graph._nodes import (
    aten,
    before_widening,
    calls,
    dtype,
    equal,
    is_cast,
    is_tensor,
    needs_gradient,
    operands,
    rank,
    shape,
    value,
)
from torch_kernels.rewrite.patterns.linear import check_unquantised
from torch_kernels.rewrite.patterns.norm import norm_at

# In half precision, a row of 16 bytes. The product would copy any other.
_ALIGNED_FEATURES = 8


def embedding(graph: Graph, node: Node) -> None:
    """A convolution whose stride is its size becomes a linear layer on the patches."""
    if not calls(node, aten.conv1d, aten.conv2d, aten.conv3d) or not graph.target.has_inductor:
        return
    x, weight, bias, stride, padding, dilation, groups = operands(node)
    window = shape(weight)[2:]
    is_unpadded = padding == "valid" or (not isinstance(padding, str) and not any(padding))
    if not is_unpadded or groups != 1 or set(dilation) != {1} or rank(x) != rank(weight):
        return
    if not equal(window, (stride * len(window))[: len(window)]) or set(stride) == {1}:
        return
    # cuDNN may round float32 to TF32, where a product may not.
    if dtype(node) == torch.float32:
        return
    graph.require("linear", node)
    check_unquantised(weight)
    dims = len(window)
    positions, taps = list(range(2, 2 + dims)), list(range(2 + dims, 2 + 2 * dims))
    is_channels_last = equal(value(x).stride(1), 1)
    for dim, size in zip(positions, stride * dims, strict=False):
        x = graph.call(aten.unfold.default, x, dim, size, size)
    # A patch's values keep their order in memory.
    x = graph.call(
        aten.permute.default, x, [0, *positions, *([*taps, 1] if is_channels_last else [1, *taps])]
    )
    weight = graph.call(aten.movedim.int, weight, 1, -1) if is_channels_last else weight
    pair = [graph.call(aten.flatten.using_ints, each, -1 - dims) for each in (x, weight)]
    if isinstance(features := shape(pair[1])[1], int) and features % _ALIGNED_FEATURES:
        pair = [
            graph.call(aten.pad.default, each, [0, -features % _ALIGNED_FEATURES]) for each in pair
        ]
    rows = graph.call(aten.linear.default, *pair, bias)
    graph.replace({node: graph.call(aten.movedim.int, rows, -1, 1)})


def dense_stream(graph: Graph, node: Node) -> None:
    """A residual stream that arrives transposed would stay so, and each norm read it strided."""
    if not graph.target.has_inductor or not (norm := norm_at(node)):
        return
    x = before_widening(norm.x)
    if equal(value(x).stride(-1), 1) or not any(calls(user, aten.add) for user in x.users):
        return
    values = _values_if_dense(graph, x)
    if any(map(graph.is_written, values)):
        return
    # What may depend on strides gets those that it had.
    exits = {old: [user for user in old.users if not _follows(graph, user)] for old in values}
    followers = set(x.users) - set(exits[x])
    dense = graph.insert(min(followers, default=node), node, aten.contiguous.default, x)
    x.replace_all_uses_with(dense, followers.__contains__)
    for old in list(values)[1:]:
        before, old.meta["needs_gradient"] = value(old), needs_gradient(old)
        old.meta["val"] = values[old]
        if exits[old]:
            order, place = dim_order(before), old.next
            back = [order.index(dim) for dim in sorted(order)]
            copy = graph.insert(place, old, aten.permute.default, old, order)
            copy = graph.insert(place, old, aten.contiguous.default, copy)
            copy = graph.insert(place, old, aten.permute.default, copy, back)
            old.replace_all_uses_with(copy, exits[old].__contains__)


def _values_if_dense(graph: Graph, x: Node) -> dict[Node, Any]:
    """Those of `x`, and of the later nodes whose strides would change with its own."""
    values, node = {x: graph.evaluate(aten.contiguous.default, (x,))}, x
    while (node := node.next).op != "output":
        if not values.keys().isdisjoint(node.all_input_nodes) and _follows(graph, node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: values.get(arg, arg))
            result = graph.evaluate(node.target, args, kwargs)
            if not same_strides(result, value(node)):
                values[node] = result
    return values


def _follows(graph: Graph, node: Node) -> bool:
    """Whether a node takes any strides. Which values dropout drops depends on them."""
    if (
        not is_tensor(node)
        or not is_pure(node)
        or is_random(node)
        or graph.modes[node] != graph.mode
    ):
        return False
    is_view = getattr(node.target, "is_view", True) or "as_strided" in str(node.target)
    return is_cast(node) or not is_view
