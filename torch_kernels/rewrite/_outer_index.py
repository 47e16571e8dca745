"""Replaces `x[rows[:, None], columns]`, with which transformers reads its padding mask.

It would become a GatherND, which reads freed host memory when ONNX Runtime 1.30 replays a CUDA
graph. Mostly it only adds dimensions.
"""

import torch
from torch.fx import Node

from torch_kernels.rewrite._graph import Graph
from torch_kernels.rewrite._nodes import aten, calls, dtype, equal, operands, rank, shape, value
from torch_kernels.rewrite.patterns._indices import affine


def outer_index(graph: Graph, node: Node) -> None:
    """For one range per dimension of `x`, each along a later dimension of the result."""
    if not calls(node, aten.index) or graph.is_written(node):
        return
    x, indices = operands(node)
    if len(indices) != rank(x) or rank(x) < 2 or graph.is_written(x):
        return
    spans: list[int] = []  # The result's dimension for each of x's, counted from the end.
    for dim, index in enumerate(indices):
        ramp = affine(graph, index) if index is not None and dtype(index) != torch.bool else None
        if ramp is None or not equal(ramp.offset, 0) or list(ramp.steps.values()) not in ([], [1]):
            return
        span = next(iter(ramp.steps), spans[-1] + 1 if spans else -rank(node))
        length = shape(index)[span] if ramp.steps else 1
        if span >= 0 or (spans and span <= spans[-1]) or not equal(shape(node)[span], length):
            return
        if not equal(value(index).numel(), length):
            return
        spans.append(span)
        if not equal(shape(x)[dim], length):
            x = graph.call(
                aten.index_select.default, x, dim, graph.call(aten.reshape.default, index, [-1])
            )
    for dim in range(rank(node)):
        if dim - rank(node) not in spans:
            x = graph.call(aten.unsqueeze.default, x, dim)
    graph.replace({node: x})
