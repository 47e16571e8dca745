"""Batches that arrive packed: a mask that keeps each document to itself becomes offsets."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels.ops.attention._meaning import UNLIMITED, Call
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import dim_order
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    dtype,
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
from torch_kernels.rewrite.padding import _tensors
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.patterns._indices import ORDERS, affine
from torch_kernels.rewrite.patterns._masks import other_terms

_BATCH, _QUERIES, _KEYS = -4, -2, -1


class Documents(NamedTuple):
    """`numbers` is `(batch, length)`, and rises along a row from each document to the next."""

    numbers: Node
    call: Call


def documents_of(builder: Builder, node: Node) -> Documents | None:
    """The call has the bounds of the node's mask, but no mask."""
    if not calls(node, ours.attention):
        return None
    graph = builder.graph
    call: Any = Call(*operands(node))
    batch, _, length, _ = shape(call.q)
    if call.attn_mask is None or call.key_lengths is not None or call.offsets is not None:
        return None
    if not builder.is_early(call.attn_mask) or not equal(shape(call.k)[2], length):
        return None
    terms = other_terms(graph, call, length) or []
    found = [(term, x) for term in terms if (x := _same_number(graph, term))]
    if len(found) != 1 or not equal(shape(found[0][1]), (batch, length)):
        return None
    ((same, numbers),) = found
    call = call._replace(attn_mask=None)
    for term in terms:
        if term is not same and (call := _bounded(graph, call, term, _positions(numbers))) is None:
            return None
    return Documents(numbers, call)


def attend_apart(builder: Builder, node: Node, call: Call, starts: Node, offsets: Node) -> None:
    with builder.before(node, node):
        q, k, v = (builder.trace(_tensors.as_one_row, x) for x in operands(node)[:3])
        changes: Any = {"q": q, "k": k, "v": v, "offsets": offsets}
        out = builder.call(node.target, *call._replace(**changes))
        out = builder.trace(_tensors.as_batch, out, starts)
        node.replace_all_uses_with(builder.trace(_tensors.in_order, out, dim_order(value(node))))
    builder.graph.erase(node)


def _looked_up(graph: Graph, arg: Any) -> tuple[Node, int] | None:
    """`(x, dim)` for `x[batch, position]`, with the positions along that dimension of a mask."""
    if not calls(arg, aten.index, aten._unsafe_index) or rank(arg) != 4:
        return None
    x, indices = operands(arg)
    ramps = [
        affine(graph, each) if is_tensor(each) and dtype(each) != torch.bool else None
        for each in indices
    ]
    if rank(x) != 2 or len(ramps) != 2 or not all(each and equal(each.offset, 0) for each in ramps):
        return None
    rows, columns = (each.steps for each in ramps if each)
    if rows != ({} if equal(shape(x)[0], 1) else {_BATCH: 1}):
        return None
    return next(((x, dim) for dim in (_QUERIES, _KEYS) if columns == {dim: 1}), None)


def _same_number(graph: Graph, term: Node) -> Node | None:
    """For `x[batch, query] == x[batch, key]`, where x counts flags along its rows."""
    if not calls(term, aten.eq):
        return None
    left, right = (_looked_up(graph, each) for each in operands(term))
    if left is None or right is None or left[0] is not right[0] or left[1] == right[1]:
        return None
    x = left[0]
    if not calls(x, aten.cumsum) or operands(x)[1] not in (1, -1):
        return None
    return x if dtype(source(x)) == torch.bool and dtype(x) in (torch.int32, torch.int64) else None


def _positions(numbers: Node) -> Node | None:
    """The tensor that rises by 1 within each document, if that is how they were found."""
    flags = source(numbers)
    if not calls(flags, aten.ne) or flags.args[1] != 1 or not calls(source(flags), aten.diff):
        return None
    positions: Node
    positions, order, dim, _, appended = operands(source(flags))
    is_plain = order == 1 and dim in (1, -1) and appended is None
    is_plain &= dtype(positions) in (torch.int32, torch.int64)
    return positions if is_plain and equal(shape(positions), shape(numbers)) else None


def _bounded(graph: Graph, call: Call, term: Node, positions: Node | None) -> Call | None:
    """With the bound that the term sets on the distance of two `positions`, if it is one."""
    if op_of(term) not in ORDERS:
        return None
    # The term is `steps[_QUERIES] * query + steps[_KEYS] * key + reach >= 0`.
    sign, margin = ORDERS[op_of(term)]
    steps, reach = {}, -margin
    for operand, factor in zip(operands(term), (sign, -sign), strict=True):
        side = operand
        if calls(side, aten.add, aten.sub) and type(side.args[1]) is int and operands(side)[2] == 1:
            reach += factor * side.args[1] * (1 if calls(side, aten.add) else -1)
            side = source(side)
        if (found := _looked_up(graph, side)) is None or found[0] is not positions:
            return None
        steps[found[1]] = factor
    if len(steps) != 2 or reach < 0:
        return None
    if steps[_QUERIES] == 1 and reach == 0:
        return call._replace(is_causal=True)
    name = "window_right" if steps[_QUERIES] == 1 else "window_left"
    earlier = getattr(call, name)
    changes: Any = {name: reach if earlier == UNLIMITED else min(earlier, reach)}
    return call._replace(**changes)
