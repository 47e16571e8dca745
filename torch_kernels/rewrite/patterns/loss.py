"""A linear head followed by cross entropy, or by the log-probabilities of given tokens."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels.ops.loss._cross_entropy import NO_REDUCTION
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_casts,
    calls,
    dtype,
    equal,
    is_cast,
    is_last_dim,
    number,
    operands,
    ours,
    rank,
    scaled,
    shape,
    source,
)
from torch_kernels.rewrite.patterns.linear import layer_of

# No token has this index.
_NOTHING_IGNORED = -(2**31)


class _Head(NamedTuple):
    """A linear layer, and the steps from it to the softmax, the last of which is first."""

    logits: Node
    steps: list[Node]


def linear_cross_entropy(graph: Graph, node: Node) -> None:
    found = _cross_entropy(node)
    if found is None:
        return
    scores, target, class_weights, reduction, ignore_index, smoothing = found
    if rank(scores) == 3 and _swaps_last_dims(scores):
        scores = source(scores)
    elif rank(scores) != 2:
        return
    if head := _head_of(graph, scores):
        if class_weights is not None or dtype(target) not in (torch.int64, torch.uint8):
            raise Declined("the op takes neither class weights nor probabilities as targets")
        loss = _loss(graph, node, head, target, ignore_index, reduction, number(smoothing))
        graph.replace({node: loss}, absorbed=[head.logits])


def log_probabilities(graph: Graph, node: Node) -> None:
    """`log_softmax(scores).gather(tokens)`, or `scores.gather(tokens) - logsumexp(scores)`."""
    if calls(node, aten.gather) and calls(softmax := before_casts(source(node)), aten.log_softmax):
        scores, picks, dims = source(softmax), node, [operands(softmax)[1]]
    elif calls(node, aten.sub) and operands(node)[2] == 1:
        picks, total = (_before_squeezing(each) for each in operands(node)[:2])
        if not calls(picks, aten.gather) or not calls(total, aten.logsumexp):
            return
        if source(total) is not source(picks) or not equal(*map(shape, operands(node)[:2])):
            return
        scores, dims = source(picks), operands(total)[1]
    else:
        return
    tokens = arguments(picks)["index"]
    is_by_row = len(dims) == 1 and all(is_last_dim(x, scores) for x in (*dims, operands(picks)[1]))
    if not is_by_row or not equal(shape(tokens), (*shape(scores)[:-1], 1)):
        return
    if head := _head_of(graph, scores):
        target = graph.call(aten.squeeze.dim, tokens, -1)
        loss = _loss(graph, node, head, target, _NOTHING_IGNORED, NO_REDUCTION, 0.0)
        new = graph.call(aten.neg.default, loss)
        new = graph.call(aten.unsqueeze.default, new, -1) if rank(node) > rank(new) else new
        graph.replace({node: new}, absorbed=[head.logits])


def _before_squeezing(arg: Any) -> Any:
    """Before a last dimension of size 1 was dropped or added."""
    if not calls(arg, aten.squeeze, aten.unsqueeze, aten.select):
        return arg
    shorter, longer = sorted((shape(arg), shape(source(arg))), key=len)
    return source(arg) if equal(longer, (*shorter, 1)) else arg


def _head_of(graph: Graph, scores: Node) -> _Head | None:
    steps: list[Node] = []
    logits = scores
    while True:
        factor = scaled(logits)
        is_capped = any(calls(step, aten.tanh) for step in steps)
        if factor and 0 < factor[1] < math.inf and equal(shape(factor[0]), shape(logits)):
            steps.append(logits)
            logits = factor[0]
        elif _keeps_rows(logits) or (calls(logits, aten.tanh) and not is_capped):
            steps.append(logits)
            logits = source(logits)
        else:
            break
    if not (layer := layer_of(logits)) or not layer.is_plain:
        return None
    graph.require("linear_cross_entropy", logits)
    return _Head(logits, steps)


def _loss(graph: Graph, node: Node, head: _Head, target: Node, *options: Any) -> Node:
    """Our op, in the dtype of `node`, for which alone the logits must be formed."""
    narrow = dtype(head.logits)
    if dtype(node) not in (narrow, torch.promote_types(narrow, torch.float32)):
        raise Declined("the op gives its loss in float32, or in the dtype of the logits")
    if not _lead_only_to((head.logits, *head.steps), node):
        raise Declined("the logits are used elsewhere too; see optimize(fused_loss=True)")
    x, weight, bias = operands(head.logits)[:3]
    scale, softcap = 1.0, 0.0
    for step in reversed(head.steps):
        if calls(step, aten.slice):
            x = graph.call(aten.slice.Tensor, x, *operands(step)[1:])
        elif calls(step, *RESHAPES):
            x = _with_rows_of(graph, x, step)
        elif calls(step, aten.tanh):
            softcap = 1.0
        elif factor := scaled(step):
            scale, softcap = scale * factor[1], softcap * factor[1]
    options = *options, dtype(node), scale, softcap
    return graph.call(ours.linear_cross_entropy.default, x, weight, target, bias, *options)


def _lead_only_to(nodes: Iterable[Node], last: Node) -> bool:
    reached = set(nodes)
    node = min(reached)
    while node is not last:
        reached.update(node.users if node in reached else ())
        node = node.next
    return max(reached) is last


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
