"""A linear head followed by cross entropy."""

from typing import Any

import torch
from torch.fx import Node

from torch_kernels.ops.loss._cross_entropy import NO_REDUCTION
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    aten,
    before_casts,
    calls,
    dtype,
    equal,
    is_cast,
    is_last_dim,
    needs_gradient,
    number,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite.patterns.linear import layer_of


def linear_cross_entropy(graph: Graph, node: Node) -> None:
    found = _cross_entropy(node)
    if found is None:
        return
    scores, target, class_weights, reduction, ignore_index, smoothing = found
    if rank(scores) == 3 and _swaps_last_dims(scores):
        scores = source(scores)
    elif rank(scores) != 2:
        return
    steps, logits = [], scores
    while _keeps_rows(logits):
        steps.append(logits)
        logits = source(logits)
    head = layer_of(logits)
    if not head or not head.is_plain:
        return

    graph.require("linear_cross_entropy", logits)
    if class_weights is not None or dtype(target) not in (torch.int64, torch.uint8):
        raise Declined("the op takes neither class weights nor probabilities as targets")
    if dtype(node) not in (dtype(logits), torch.promote_types(dtype(logits), torch.float32)):
        raise Declined("the op gives its loss in float32, or in the dtype of the logits")
    if not all(map(sole_user, (logits, *steps))):
        raise Declined("the logits are used elsewhere too; see optimize(fused_loss=True)")
    if reduction == NO_REDUCTION and needs_gradient(node):
        raise Declined("without a reduction, the op would compute the logits twice")

    x = head.x
    for step in reversed(steps):
        if calls(step, aten.slice):
            x = graph.call(aten.slice.Tensor, x, *operands(step)[1:])
        elif calls(step, *RESHAPES):
            x = _with_rows_of(graph, x, step)
    options = ignore_index, reduction, number(smoothing), dtype(node)
    args = x, head.weight, target, head.bias, *options
    graph.replace({node: graph.call(ours.linear_cross_entropy.default, *args)}, absorbed=[logits])


def _cross_entropy(node: Node) -> tuple[Any, ...] | None:
    """The arguments of `cross_entropy_loss`, also from its two halves."""
    if calls(node, aten.cross_entropy_loss):
        return operands(node)
    if calls(node, aten.nll_loss, aten.nll_loss_nd) and rank(source(node)) == 2:
        softmax = before_casts(source(node))
        if calls(softmax, aten.log_softmax) and is_last_dim(operands(softmax)[1], softmax):
            return source(softmax), *operands(node)[1:], 0.0
    return None


def _swaps_last_dims(node: Node) -> bool:
    if calls(node, aten.permute):
        return [dim % 3 for dim in operands(node)[1]] == [0, 2, 1]
    return calls(node, aten.transpose) and {dim % 3 for dim in operands(node)[1:]} == {1, 2}


def _keeps_rows(node: Node) -> bool:
    """Whether a step only selects or regroups rows, so that the head's input can take it."""
    if is_cast(node) or calls(node, aten.contiguous):
        return True
    if calls(node, aten.slice):
        return not is_last_dim(operands(node)[1], node)
    is_flattened = calls(node, *RESHAPES) and rank(node) == 2 and rank(source(node)) > 0
    return is_flattened and equal(shape(node)[-1], shape(source(node))[-1])


def _with_rows_of(graph: Graph, x: Node, flattened: Node) -> Node:
    return graph.call(aten.flatten.using_ints, x, 0, -2) if rank(x) > rank(flattened) else x
