"""The memory formats of images, which later ops pass on to their own results."""

import torch
from torch.fx import Node

from torch_kernels._torch_compat import suggest_memory_format
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import same_strides
from torch_kernels.rewrite.graph._nodes import aten, equal, rank, shape, value


def is_channels_last(node: Node) -> bool:
    return rank(node) == 4 and suggest_memory_format(value(node)) == torch.channels_last


def replace_images(graph: Graph, old: Node, new: Node) -> None:
    """As `graph.replace`. The node that its users get remembers `new`, for `before_restoring`."""
    fitted = new
    # With one channel or one pixel, only strides that address nothing tell the formats apart.
    is_ambiguous = rank(old) == 4 and (equal(shape(old)[1], 1) or equal(shape(old)[2:], (1, 1)))
    if is_ambiguous and same_strides(value(old), value(new)):
        memory_format = suggest_memory_format(value(old))
        if suggest_memory_format(value(new)) != memory_format:
            fitted = graph.call(aten.clone.default, new, memory_format=memory_format)
    fitted = graph.replace({old: fitted})[old]
    if fitted is not new:
        fitted.meta["before_restoring"] = new


def before_restoring(node: Node) -> Node:
    """The same values, without the copy that gave them the strides of the stock model."""
    found: Node = node.meta.get("before_restoring", node)
    return node if found._erased else found  # A later pattern may have replaced it.
