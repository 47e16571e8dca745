"""Gives Inductor the references of our ops where no kernel serves them, so that it can fuse."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from torch_kernels.ops._registration import ROWS
from torch_kernels.rewrite._graph import Graph
from torch_kernels.rewrite._layout import same_kind, same_strides
from torch_kernels.rewrite._nodes import op_of, operands, ours, value
from torch_kernels.rewrite._target import Kernels

# Not the loss: its own fallback works in chunks, where the reference would hold all the logits.
_FAMILIES = {
    Kernels.MEMORY_BOUND: "gelu layer_norm rms_norm add_layer_norm add_rms_norm rope batch_norm",
    Kernels.TENSOR_CORE: "gemm linear mlp gated_mlp attention conv2d multi_linear "
    "multi_linear_2 multi_linear_3 multi_linear_4",
}
_KERNELS = {getattr(ours, name): key for key, names in _FAMILIES.items() for name in names.split()}


def reference(graph: Graph, node: Node) -> None:
    """For the calls that the model makes itself."""
    if op_of(node) not in _KERNELS or node in graph.added or not hasattr(node.target, "_schema"):
        return
    args, results = operands(node), tree_leaves(value(node))
    if hasattr(results[0], "placements"):
        return  # On DTensors a reference would gather, where the op runs on the shards.
    dtype = min((value(args[0]).dtype, results[0].dtype), key=lambda each: each.itemsize)
    if graph.target.why_unserved(_KERNELS[op_of(node)], dtype, results[0].device) is None:
        return
    function: Any = _linears if op_of(node) is ours.multi_linear else ROWS[node.target].fallback
    # Autocast may treat the reference's steps otherwise than the op.
    pairs = zip(tree_leaves(graph.evaluate(function, args)), results, strict=True)
    if all(same_kind(*pair) and same_strides(*pair) for pair in pairs):
        node.target, node.args, node.kwargs = function, args, {}


def _linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None
) -> list[Tensor]:
    layers = zip(weights, biases or [None] * len(weights), strict=True)
    return [F.linear(x, weight, bias) for weight, bias in layers]
