"""Along which dimensions an op treats each index on its own. Ops that are not here have none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels._torch_compat import OpOverload, tree_leaves
from torch_kernels.ops._core._sharding import RULES
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    calls,
    equal,
    is_tensor,
    op_of,
    operands,
    ours,
    rank,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.padding._layouts import Labels, NotPerToken

_REGROUPINGS = (*RESHAPES, aten.squeeze, aten.unsqueeze, aten.view_as, aten.reshape_as)
_POINTWISE = (
    *(aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.detach, aten.alias),
    *(aten.dropout, aten.gelu, aten.relu6, aten.hardtanh, aten.hardswish, aten.hardsigmoid),
    *(aten.where, aten.masked_fill, aten.zeros_like, aten.ones_like, aten.full_like),
    ours._activate,
)
# They work along the dimensions of their argument `dim`.
_ALONG_DIM = (
    *(aten.softmax, aten.log_softmax, aten.cumsum, aten.glu, aten.topk, aten.sort),
    *(aten.slice, aten.narrow, aten.select, aten.split, aten.split_with_sizes, aten.chunk),
    *(aten.unbind, aten.cat, aten.concat, aten.stack),
    *(aten.sum, aten.mean, aten.var, aten.std, aten.var_mean, aten.logsumexp),
    *(aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.linalg_vector_norm),
)


class Labelled(NamedTuple):
    """The arguments that are not among `inputs` are read whole."""

    inputs: list[tuple[Node, Labels]]
    outputs: list[Labels]


def is_regrouping(node: Node) -> bool:
    return calls(node, *_REGROUPINGS) and node.target is not aten.view.dtype


def results_of(node: Node) -> list[torch.Tensor]:
    return tree_leaves(value(node))


def labelled(node: Node) -> Labelled:
    op = op_of(node)
    if not isinstance(node.target, OpOverload) or not isinstance(op, type(aten.add)):
        raise NotPerToken
    if node.target.namespace == "Kernels" and op is not ours._activate:
        return _by_sharding_rule(node)
    if op in _POINTWISE or torch.Tag.pointwise in node.target.tags:
        return _pointwise(node)
    if op in _ALONG_DIM:
        return _along_dim(node)
    if op in _OTHERS:
        return _OTHERS[op](node)
    raise NotPerToken


def _aligned(labels: Labels, dims: int) -> Labels:
    return (*[None] * dims, *labels)[len(labels) :]


def _by_sharding_rule(node: Node) -> Labelled:
    """What ranks may split without summing afterwards is independent."""
    args = operands(node)
    if (name := op_of(node).__name__) not in RULES:
        raise NotPerToken
    rule = RULES[name](*map_arg(args, value))
    ways = [way if isinstance(way, tuple) else (way,) for way in rule.ways]
    names = {label: way for way in ways for label in way if label not in rule.summed}

    def renamed(labels: Any, dims: int) -> Labels:
        return _aligned([names.get(label) for label in labels or ()], dims)

    inputs = [
        (x, renamed(each, rank(x)))
        for x, each in zip(args, rule.inputs, strict=False)
        if is_tensor(x)
    ]
    if len(rule.outputs) < len(results := results_of(node)):
        raise NotPerToken
    outputs = zip(rule.outputs, results, strict=False)
    return Labelled(inputs, [renamed(labels, result.dim()) for labels, result in outputs])


def _pointwise(node: Node) -> Labelled:
    labels = range(results_of(node)[0].dim())
    tensors = filter(is_tensor, tree_leaves((node.args, node.kwargs)))
    inputs = [(x, _aligned(labels, rank(x))) for x in tensors]
    return Labelled(inputs, [labels] * len(results_of(node)))


def _along_dim(node: Node) -> Labelled:
    given, results = arguments(node).get("dim"), results_of(node)
    if given is None or given == []:
        raise NotPerToken
    # `cat` leaves out an empty vector, with which transformers starts a cache.
    inputs = [x for x in tree_leaves(node.args[0]) if not equal(shape(x), [0])]
    widest = max(results[0].dim(), *map(rank, inputs), 1)
    is_copy = calls(node, aten.cat) and len(inputs) == 1
    dims = {dim % widest for dim in tree_leaves(given) if not is_copy}
    whole = [None if dim in dims else dim for dim in range(widest)]
    rest = [label for label in whole if label is not None]
    return Labelled(
        [(x, whole if rank(x) == widest else rest) for x in inputs],
        [whole if result.dim() == widest else rest for result in results],
    )


def _permuted(node: Node) -> Labelled:
    order = list(range(rank(node)))
    if calls(node, aten.permute):
        order = [order[dim] for dim in operands(node)[1]]
    else:
        a, b = operands(node)[1:] or (-2, -1)
        order[a], order[b] = order[b], order[a]
    return Labelled([(source(node), range(rank(node)))], [order])


def _expanded(node: Node) -> Labelled:
    before = _aligned(shape(source(node)), rank(node))
    pairs = enumerate(zip(before, shape(node), strict=True))
    labels = [dim if old is not None and equal(old, new) else None for dim, (old, new) in pairs]
    return Labelled([(source(node), _aligned(labels, rank(source(node))))], [labels])


def _by_row(node: Node, x: Node, features: int = 1, *addends: Any) -> Labelled:
    rows = range(rank(x) - features)
    out = *rows, *[None] * (rank(node) - len(rows))
    others = [(each, _aligned(out, rank(each))) for each in addends if is_tensor(each)]
    return Labelled([(x, (*rows, *[None] * features)), *others], [out])


def _product(node: Node) -> Labelled:
    x, weight, *bias = operands(node)
    if rank(weight) > 2:
        raise NotPerToken
    return _by_row(node, x, 1, *bias)


def _embedding(node: Node) -> Labelled:
    if arguments(node)["scale_grad_by_freq"]:
        raise NotPerToken
    return _by_row(node, arguments(node)["indices"], 0)


_OTHERS: dict[Any, Callable[[Node], Labelled]] = {
    **dict.fromkeys((aten.permute, aten.transpose, aten.mT), _permuted),
    **dict.fromkeys((aten.linear, aten.matmul, aten.mm), _product),
    **dict.fromkeys(
        (aten.layer_norm, aten.rms_norm),
        lambda node: _by_row(node, source(node), len(operands(node)[1])),
    ),
    aten.addmm: lambda node: _by_row(node, operands(node)[1], 1, source(node)),
    aten.pad: lambda node: _by_row(node, source(node), len(operands(node)[1]) // 2),
    aten.expand: _expanded,
    aten.embedding: _embedding,
}
