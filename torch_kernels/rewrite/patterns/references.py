"""Gives Inductor the references of our ops where no kernel serves them, so that it can fuse."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.rewrite.graph._graph import IN_FP8, Graph
from torch_kernels.rewrite.graph._layout import same_kind, same_strides
from torch_kernels.rewrite.graph._nodes import operands, ours, value


def reference(graph: Graph, node: Node) -> None:
    """For the calls that the model makes itself."""
    # It only calls one of the rows that it is named for.
    is_list = node.target is ours.multi_linear.default
    row = ROWS.get(ours.multi_linear_2.default if is_list else node.target)
    if not isinstance(row, NativeRow) or row.is_opaque or node in graph.added:
        return
    if node.meta.get(IN_FP8):
        return
    args, results = operands(node), tree_leaves(value(node))
    if hasattr(results[0], "placements"):
        return  # On DTensors a reference would gather, where the op runs on the shards.
    dtype = min((value(args[0]).dtype, results[0].dtype), key=lambda each: each.itemsize)
    if graph.target.why_unserved(row.name, dtype, results[0].device) is None:
        return
    function: Any = _linears if is_list else row.fallback
    # Autocast may treat the reference's steps otherwise than the op.
    pairs = zip(tree_leaves(graph.evaluate(function, args)), results, strict=True)
    if all(same_kind(*pair) and same_strides(*pair) for pair in pairs):
        node.target, node.args, node.kwargs = function, args, {}


def _linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None
) -> list[Tensor]:
    layers = zip(weights, biases or [None] * len(weights), strict=True)
    return [F.linear(x, weight, bias) for weight, bias in layers]
