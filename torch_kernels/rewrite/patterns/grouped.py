"""Products of groups of rows with one matrix each, as in a mixture of experts."""

from typing import Any, NamedTuple

from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._sorted_region import is_stock_product
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    both_orders,
    calls,
    dtype,
    equal,
    is_tensor,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite.patterns.activation import activation_of

_MOST_GROUPS = 1024


class _Product(NamedTuple):
    """The arguments of our op `grouped_gemm`."""

    a: Node
    b: Node
    offsets: Node
    bias: Node | None = None
    activation: int = NONE


def product(graph: Graph, node: Node) -> None:
    """PyTorch leaves the rows past the last group unwritten, so our zeros are as good as any."""
    if not is_stock_product(node):
        return
    a, b, offsets, *bias_and_dtype = operands(node)
    if (rank(a), rank(b)) != (2, 3) or offsets is None or any(bias_and_dtype[:1]):
        return
    graph.require("grouped_gemm", node)
    if isinstance(groups := shape(b)[0], int) and groups > _MOST_GROUPS:
        raise Declined(f"the kernel takes at most {_MOST_GROUPS} groups")
    _fuse(graph, node, _Product(a, b, offsets))


def bias(graph: Graph, node: Node) -> None:
    """Not for the model's own call of our op, where the rows past the last group would get it."""
    for left, vector in both_orders(node, aten.add):
        found = _plain_product(left)
        if not found or left not in graph.added or found.bias is not None or not is_tensor(vector):
            continue
        if equal(shape(vector), shape(left)[-1:]) and dtype(vector) == dtype(left):
            _fuse(graph, node, found._replace(bias=vector))
            return


def activation(graph: Graph, node: Node) -> None:
    if (code := activation_of(node)) and (found := _plain_product(source(node))):
        graph.require("grouped_gemm", node)
        _fuse(graph, node, found._replace(activation=code))


def _plain_product(arg: Any) -> _Product | None:
    """For a call of our op that has one user and no activation."""
    found = _Product(*operands(arg)) if calls(arg, ours.grouped_gemm) and sole_user(arg) else None
    return found if found and found.activation == NONE else None


def _fuse(graph: Graph, node: Node, found: _Product) -> None:
    graph.replace({node: graph.call(ours.grouped_gemm.default, *found)})
