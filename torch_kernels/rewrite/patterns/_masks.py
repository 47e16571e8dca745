"""Turns an attention mask into the op's own bounds, and a mask that is as small as can be."""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels.ops.attention._meaning import UNLIMITED, Call
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    dtype,
    equal,
    is_tensor,
    number,
    operands,
    rank,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.patterns._indices import Affine, bound, is_all_true

# Only a score that is about to overflow could make up for this. float32's and bfloat16's lowest
# values lie below it. Scores can well outweigh -1e4, float16's lowest value or -1e9.
HIDDEN_SCORE = -1e38

_QUERIES, _KEYS = -2, -1
_ANDS = (aten.__and__, aten.bitwise_and, aten.logical_and)


class Masking(NamedTuple):
    """Arguments of our op `attention`."""

    mask: Node | None = None
    is_causal: bool = False
    window_left: int = UNLIMITED
    lower_right: bool = False

    @property
    def leaves_each_query_a_key(self) -> bool:
        return self.mask is None and self.window_left == UNLIMITED and not self.lower_right


def simplified(
    graph: Graph, mask: Node | None, queries: Any, keys: Any, *, has_sinks: bool = False
) -> Masking:
    """A sink takes all the weight of a row whose keys are faint, as if it had none."""
    if mask is None:
        return Masking()
    if dtype(mask) == torch.bool:
        return _from_boolean(graph, mask, queries, keys)

    owner, made = _origin(graph, mask)
    if calls(made, aten.where) and len(made.args) == 3 and not owner.is_written(made):
        visible, shown, hidden = operands(made)
        score = number(hidden)
        if number(shown) == 0 and score is not None:
            if has_sinks and score <= HIDDEN_SCORE and owner is graph:
                return _from_boolean(graph, visible, queries, keys)
            terms = _terms(owner, visible)
            found, rest = _bounds(terms, queries, keys)
            is_exact = score <= HIDDEN_SCORE or not found.is_causal
            if not rest and found.leaves_each_query_a_key and is_exact:
                return found
            if found == Masking() and _are_of_keys(rest):
                return Masking(_last_row(graph, mask))
    return Masking(_readable(graph, mask))


def other_terms(graph: Graph, call: Call, length: Any) -> list[Node] | None:
    """The terms of a square call's boolean mask that its own bounds do not imply."""
    mask: Any = call.attn_mask
    if dtype(mask) != torch.bool:
        return None
    terms = _terms(graph, mask)
    found, rest = _bounds(terms, length, length)
    is_implied = found.is_causal <= call.is_causal and found.window_left in (
        UNLIMITED,
        call.window_left,
    )
    return [term for _, term in (rest if is_implied else terms)]


def key_mask_terms(graph: Graph, call: Call, length: Any) -> list[Node] | None:
    """`other_terms`, if each has one value for each key of each sequence, or of all."""
    terms = other_terms(graph, call, length)
    are_of_keys = terms and all(_is_of_keys(x) and equal(shape(x)[-1:], [length]) for x in terms)
    return terms if are_of_keys else None


def terms_of_keys(graph: Graph, mask: Node) -> list[Node]:
    """Terms that are the same for all heads and queries, and true wherever the mask is."""
    found = []
    for _, term in _terms(graph, mask):
        is_row = calls(term, aten.slice) and operands(term)[1] in (_QUERIES, rank(term) - 2)
        inner = terms_of_keys(graph, source(term)) if is_row and rank(term) > 1 else []
        found += inner or [term] * _is_of_keys(term)
    return found


def _is_of_keys(term: Node) -> bool:
    return all(equal(size, 1) for size in shape(term)[-3:-1])


def _from_boolean(graph: Graph, mask: Node, queries: Any, keys: Any) -> Masking:
    found, rest = _bounds(_terms(graph, mask), queries, keys)
    if all(owner is graph and not graph.is_written(term) for owner, term in rest):
        both = functools.partial(graph.call_shared, aten.logical_and.default)
        joined = functools.reduce(both, [term for _, term in rest]) if rest else None
        return found._replace(mask=joined and _readable(graph, joined))
    # The terms lie outside this subgraph, but the last query's row may show just them.
    sees_all = not found.is_causal or found.lower_right or equal(queries, keys)
    if sees_all and found.window_left == UNLIMITED and _are_of_keys(rest):
        return found._replace(mask=_last_row(graph, mask))
    return found._replace(mask=_readable(graph, mask))


def _origin(graph: Graph, node: Node) -> tuple[Graph, Node]:
    if node in graph.passed and graph.outer is not None and not graph.is_written(node):
        return _origin(graph.outer, graph.passed[node])
    return graph, node


def _terms(graph: Graph, node: Node) -> list[tuple[Graph, Node]]:
    """Boolean tensors whose conjunction is the node, each with the graph that holds it."""
    owner, made = _origin(graph, node)
    if is_all_true(owner, made):
        return []
    is_and = calls(made, *_ANDS)
    if is_and or calls(made, aten.expand, aten.to, aten.contiguous):
        parts = operands(made)[: 1 + is_and]
        is_boolean = all(is_tensor(part) and dtype(part) == torch.bool for part in parts)
        is_local = is_boolean and value(source(made)).device == value(made).device
        if is_local and not any(map(owner.is_written, (made, *parts))):
            return [term for part in parts for term in _terms(owner, part)]
    return [(owner, made)]


def _bounds(
    terms: list[tuple[Graph, Node]], queries: Any, keys: Any
) -> tuple[Masking, list[tuple[Graph, Node]]]:
    """The causal bound and the window that some of the terms are, and the other terms."""
    found, rest = Masking(), list(terms)
    bounds = {term: each for term in terms if (each := _diagonal(*term, queries, keys))}
    for term, each in bounds.items():
        if each.steps[_KEYS] == -1 and not found.is_causal:
            is_upper_left = equal(each.offset, 0)
            is_lower_right = equal(each.offset, keys - queries)
            if is_upper_left or (is_lower_right and statically_known_true(keys >= queries)):
                found = Masking(is_causal=True, lower_right=not is_upper_left)
                rest.remove(term)
    for term, each in bounds.items():
        reach = each.offset + (keys - queries if found.lower_right else 0)
        is_window = each.steps[_KEYS] == 1 and isinstance(reach, int) and reach >= 0
        if is_window and found.window_left == UNLIMITED:
            found = found._replace(window_left=reach)
            rest.remove(term)
    return found, rest


def _diagonal(graph: Graph, term: Node, queries: Any, keys: Any) -> Affine | None:
    """A bound on the distance from a query to its keys."""
    found = bound(graph, term) if equal(shape(term)[-2:], (queries, keys)) else None
    is_diagonal = found is not None and found.steps in (
        {_QUERIES: 1, _KEYS: -1},
        {_QUERIES: -1, _KEYS: 1},
    )
    return found if is_diagonal else None


def _are_of_keys(terms: list[tuple[Graph, Node]]) -> bool:
    return all(rank(term) < 2 or equal(shape(term)[_QUERIES], 1) for _, term in terms)


def _last_row(graph: Graph, mask: Node) -> Node:
    if rank(mask) >= 2 and not equal(shape(mask)[_QUERIES], 1):
        mask = graph.call(aten.slice.Tensor, mask, _QUERIES, -1)
    return _readable(graph, mask)


def _readable(graph: Graph, mask: Node) -> Node:
    """The kernels need the keys of a row next to each other."""
    if rank(mask) == 0 or equal(shape(mask)[-1], 1) or value(mask).stride(-1) in (0, 1):
        return mask
    share = graph.call if graph.is_written(mask) else graph.call_shared
    return share(aten.contiguous.default, mask)
