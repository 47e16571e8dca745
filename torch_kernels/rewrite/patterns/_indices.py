"""Reads integer and boolean tensors that are built from `arange` as formulas of their indices.

Models build their masks that way while they are traced, even when nothing is padded. Sizes and
offsets may be symbolic, so what is proved here holds for every length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    aten,
    calls,
    dtype,
    equal,
    is_tensor,
    op_of,
    operands,
    rank,
    shape,
    size_of,
    source,
)

_ONES = (aten.ones, aten.new_ones, aten.ones_like)
_ZEROS = (aten.zeros, aten.new_zeros, aten.zeros_like)
_COPIES = (aten.to, aten._to_copy, aten.contiguous, aten.clone, aten.expand)
_WIDE_INTEGERS = (torch.int32, torch.int64)
# `a op b` is `sign * (a - b) - margin >= 0`.
ORDERS = {aten.ge: (1, 0), aten.gt: (1, 1), aten.le: (-1, 0), aten.lt: (-1, 1)}


class Affine(NamedTuple):
    """`offset + sum(step * index)`, by dimensions counted from the end as -1, -2 and so on."""

    offset: Any
    steps: dict[int, int]

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        dims = self.steps.keys() | other.steps.keys()
        steps = {dim: self.steps.get(dim, 0) + factor * other.steps.get(dim, 0) for dim in dims}
        return Affine(self.offset + factor * other.offset, {d: s for d, s in steps.items() if s})

    def is_never_negative(self, sizes: Sequence[Any]) -> bool:
        drops = (step * (sizes[dim] - 1) for dim, step in self.steps.items() if step < 0)
        return statically_known_true(self.offset + sum(drops) >= 0)


def _constant(offset: Any) -> Affine:
    return Affine(offset, {})


def _negated(bound: Affine) -> Affine:
    """What is at least 0 exactly where `bound` is not."""
    return _constant(-1).plus(bound, -1)


def affine(graph: Graph, arg: Any) -> Affine | None:
    """An integer tensor's values, or a boolean one's if they are all the same."""
    if not is_tensor(arg):
        return _constant(size_of(arg)) if isinstance(size_of(arg), (int, torch.SymInt)) else None
    if arg in graph.passed and graph.outer is not None and not graph.is_written(arg):
        return affine(graph.outer, graph.passed[arg])
    if graph.is_written(arg) or dtype(arg) not in (torch.bool, *_WIDE_INTEGERS):
        return None
    found = _all_equal(graph, arg) if dtype(arg) == torch.bool else _integers(graph, arg)
    if found is None:
        return None
    return found._replace(
        steps={d: s for d, s in found.steps.items() if not equal(shape(arg)[d], 1)}
    )


def bound(graph: Graph, node: Node) -> Affine | None:
    """What is at least 0 exactly where a tensor is true."""
    if graph.is_written(node):
        return None
    if op_of(node) in ORDERS:
        left, right = (affine(graph, each) for each in operands(node))
        if left is None or right is None:
            return None
        sign, margin = ORDERS[op_of(node)]
        return _constant(-margin).plus(left.plus(right, -1), sign)
    if calls(node, aten.tril, aten.triu) and _is_ones(graph, source(node)):
        sign = 1 if calls(node, aten.tril) else -1
        return Affine(sign * size_of(operands(node)[1]), {-2: sign, -1: -sign})
    is_zero_test = calls(node, aten.eq) and node.args[1] == 0
    if is_zero_test or calls(node, aten.logical_not, aten.bitwise_not):
        inner = bound(graph, source(node)) if dtype(node) == torch.bool else None
        return inner and _negated(inner)
    if calls(node, *_COPIES) and equal(shape(node), shape(source(node))):
        return bound(graph, source(node))
    if calls(node, aten.unsqueeze, *RESHAPES) and (inner := bound(graph, source(node))):
        return _reshaped(inner, shape(source(node)), shape(node))
    return None


def is_all_true(graph: Graph, node: Node) -> bool:
    found = affine(graph, node)
    return found is not None and equal(found.offset, 1)


def _is_ones(graph: Graph, node: Node) -> bool:
    return calls(node, *_ONES) and not graph.is_written(node)


def _all_equal(graph: Graph, node: Node) -> Affine | None:
    if calls(node, *_ONES, *_ZEROS):
        return _constant(int(calls(node, *_ONES)))
    if calls(node, aten.eq, aten.ne):
        left, right = (affine(graph, each) for each in operands(node))
        if left and right and not (gap := left.plus(right, -1)).steps and equal(gap.offset, 0):
            return _constant(int(calls(node, aten.eq)))
    if calls(node, aten.index, aten.unsqueeze, aten.slice, *RESHAPES, *_COPIES):
        inner = affine(graph, source(node))
        if inner and not inner.steps and isinstance(inner.offset, int):
            return _constant(int(inner.offset != 0))
    found = bound(graph, node)
    return _constant(1) if found and found.is_never_negative(shape(node)) else None


def _integers(graph: Graph, node: Node) -> Affine | None:
    if calls(node, *_ONES, *_ZEROS):
        return _constant(int(calls(node, *_ONES)))
    if calls(node, aten.arange):
        start = size_of(node.args[0]) if len(node.args) > 1 else 0
        is_plain = isinstance(start, (int, torch.SymInt)) and node.args[2:] in ((), (1,))
        return Affine(start, {-1: 1}) if is_plain else None
    steps = (aten.add, aten.sub, aten.unsqueeze, aten.slice, aten.diff, aten.cumsum, aten.index)
    x = affine(graph, node.args[0]) if calls(node, *steps, *RESHAPES, *_COPIES) else None
    if x is None or calls(node, *_COPIES):
        return x

    if calls(node, aten.add, aten.sub):
        other, alpha = affine(graph, node.args[1]), operands(node)[2]
        sign = 1 if calls(node, aten.add) else -1
        return x.plus(other, sign) if other and alpha == 1 else None
    if calls(node, aten.unsqueeze, *RESHAPES):
        return _reshaped(x, shape(source(node)), shape(node))
    if calls(node, aten.slice):
        _, dim, start, _, step = operands(node)
        start, dim = 0 if start is None else size_of(start), _from_end(dim, node)
        if step != 1 or not statically_known_true(start >= 0):
            return None
        return x._replace(offset=x.offset + start * x.steps.get(dim, 0))
    if calls(node, aten.diff):
        return _differences(graph, node, x)
    is_zero_or_gathered = equal(x.offset, 0) or calls(node, aten.index)
    return x if not x.steps and is_zero_or_gathered else None


def _from_end(dim: int, node: Node) -> int:
    return dim % rank(node) - rank(node)


def _reshaped(x: Affine, before: Sequence[Any], after: Sequence[Any]) -> Affine | None:
    """For a reshape that only adds or drops dimensions of size 1."""
    old, new = (
        [dim for dim in range(-len(sizes), 0) if not equal(sizes[dim], 1)]
        for sizes in (before, after)
    )
    if not equal([before[dim] for dim in old], [after[dim] for dim in new]):
        return None
    return x._replace(steps={n: x.steps[o] for o, n in zip(old, new, strict=True) if o in x.steps})


def _differences(graph: Graph, node: Node, x: Affine) -> Affine | None:
    """`torch.diff` of a ramp that starts one step after what is prepended."""
    _, order, dim, prepended, appended = operands(node)
    dim = _from_end(dim, node)
    before = affine(graph, prepended) if prepended is not None else None
    if before is None or order != 1 or appended is not None or not equal(shape(prepended)[dim], 1):
        return None
    first = x.plus(before, -1)
    is_one_step = equal(shape(node)[dim], 1) or equal(first.offset, first.steps.get(dim, 0))
    return _constant(first.offset) if is_one_step and first.steps.keys() <= {dim} else None
