"""Patterns for the lookups before a model's first layer."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    both_orders,
    calls,
    dtype,
    equal,
    is_tensor,
    operands,
    rank,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.patterns._indices import affine


def shared_embeddings(graph: Graph, node: Node) -> None:
    """`x + types[ids.expand(batch, -1)] + positions`, whose last two terms no sentence changes."""
    for inner, positions in both_orders(node, aten.add):
        for x, types in both_orders(inner, aten.add):
            if not (calls(types, aten.embedding) and calls(positions, aten.embedding)):
                continue
            table, ids = operands(types)[:2]
            if not (calls(ids, aten.expand) and is_tensor(x) and equal(shape(x), shape(node))):
                continue
            if dtype(x) == dtype(types) == dtype(positions):
                once = graph.call(aten.embedding.default, table, source(ids), *types.args[2:])
                shared = graph.call(aten.add.Tensor, once, positions)
                graph.replace({node: graph.call(aten.add.Tensor, x, shared)}, [inner, types])
                return


def outer_index(graph: Graph, node: Node) -> None:
    """`x[rows[:, None], columns]` of ranges, with which transformers reads its padding mask.

    Mostly it only adds dimensions. It would become a GatherND, which reads freed host memory when
    ONNX Runtime 1.30 replays a CUDA graph.
    """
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


def unchecked_ranges(graph: Graph, node: Node) -> None:
    """`x[ranges]` on the CPU, with its bounds checked by a guard and not for each element.

    Inductor's C++ for that check reads the range before it declares it, if the kernel uses the
    range again. transformers' causal mask does so, beside the lookup of its padding.
    """
    if node.target is not aten.index.Tensor or not graph.target.has_inductor:
        return
    x, indices = operands(node)
    if not value(x).is_cpu or hasattr(value(x), "placements"):
        return
    pairs = zip(indices, shape(x), strict=False)
    if all(index is None or _stays_below(graph, index, size) for index, size in pairs):
        node.target = aten._unsafe_index.Tensor


def _stays_below(graph: Graph, index: Node, size: Any) -> bool:
    ramp = affine(graph, index) if dtype(index) != torch.bool else None
    if ramp is None or not ramp.is_never_negative(shape(index)):
        return False
    rises = (step * (shape(index)[dim] - 1) for dim, step in ramp.steps.items() if step > 0)
    return guard_or_false(ramp.offset + sum(rises) < size)
