"""The mean square and the variance of rows, however they are spelled."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    before_casts,
    calls,
    is_tensor,
    number,
    operands,
    rank,
    source,
)


class Statistic(NamedTuple):
    """Over the last `dims` dimensions of `x`: its variance if centered, else its mean square."""

    x: Node
    dims: int
    is_centered: bool

    def is_numerator(self, node: Node) -> bool:
        """Whether the node is what a norm divides by this statistic's root."""
        x = _uncentered(node, self.dims) if self.is_centered else node
        return x is not None and before_casts(x) is before_casts(self.x)


def statistic_of(node: Node) -> Statistic | None:
    node = before_casts(node)
    if calls(node, operator.getitem) and calls(source(node), aten.var_mean) and node.args[1] == 0:
        node = source(node)
    dims = _reduced_dims(node) if calls(node, aten.mean, aten.var, aten.var_mean) else None
    if dims is None:
        return None
    if not calls(node, aten.mean):
        given = arguments(node)
        is_biased = given.get("unbiased") is False or given.get("correction") == 0
        return Statistic(source(node), dims, True) if is_biased else None
    root = square_root(before_casts(source(node)))
    if root is None:
        return None
    x = _uncentered(root, dims)
    return Statistic(x or root, dims, x is not None)


def _reduced_dims(reduction: Node) -> int | None:
    """How many of the last dimensions it reduces, and keeps."""
    given, count = arguments(reduction), rank(source(reduction))
    if not given.get("keepdim") or not given.get("dim") or count == 0:
        return None
    dims = sorted(dim % count for dim in given["dim"])
    return len(dims) if dims == list(range(count - len(dims), count)) else None


def square_root(node: Node) -> Any:
    if calls(node, aten.square):
        return source(node)
    if calls(node, aten.pow) and is_tensor(node.args[0]) and number(node.args[1]) == 2:
        return source(node)
    return source(node) if calls(node, aten.mul) and node.args[0] is node.args[1] else None


def _uncentered(node: Node, dims: int) -> Node | None:
    """`x`, if the node is `x - mean(x)`."""
    node = before_casts(node)
    if not calls(node, aten.sub) or not all(map(is_tensor, operands(node)[:2])):
        return None
    x, mean, alpha = operands(node)
    mean = before_casts(mean)
    if calls(mean, operator.getitem) and calls(source(mean), aten.var_mean) and mean.args[1] == 1:
        mean = source(mean)
    if alpha != 1 or not calls(mean, aten.mean, aten.var_mean) or _reduced_dims(mean) != dims:
        return None
    found: Node = x
    return found if before_casts(source(mean)) is before_casts(x) else None
