"""Convolutions, with the batch norm, the activation and the residual after them.

In training Inductor fuses more around its own, so only those before a batch norm are taken.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels._torch_compat import suggest_memory_format
from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    both_orders,
    calls,
    dtype,
    equal,
    is_fusable,
    is_tensor,
    needs_gradient,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.patterns._formats import is_channels_last, replace_images
from torch_kernels.rewrite.patterns.activation import activation_of
from torch_kernels.rewrite.patterns.batch_norm import BatchNorm, batch_norm_of
from torch_kernels.rewrite.patterns.linear import check_unquantised

# The kernel copies an input with so few channels in any case, to join the pixels of a window.
FEW_CHANNELS = 16

_ALIGNED_CHANNELS = 8
_LARGEST_STRIDE = 8
_LARGEST_REACH = 127
# Triton's time to compile a list op grows with the square of its length.
_FOLDS_PER_KERNEL = 24


class Convolution(NamedTuple):
    """The arguments of our op `conv2d`."""

    x: Node
    weight: Node
    bias: Node | None
    residual: Node | None
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    activation: int = NONE
    residual_first: bool = False


def convolution_of(arg: Any) -> Convolution | None:
    """For PyTorch's op or ours on a batch, if the kernel takes its window."""
    if calls(arg, ours.conv2d):
        conv = Convolution(*operands(arg))
    elif calls(arg, aten.conv2d) and rank(arg) == 4:
        x, weight, bias, stride, padding, dilation, groups = operands(arg)
        if isinstance(padding, str):
            padding = _named_padding(padding, weight, dilation)
        if padding is None:
            return None
        window = stride[0], stride[-1], padding[0], padding[-1], dilation[0], dilation[-1]
        conv = Convolution(x, weight, bias, None, *window, groups)
    else:
        return None
    return conv if dtype(arg).is_floating_point and _has_served_window(conv) else None


def folded_batch_norm(graph: Graph, node: Node) -> None:
    """A batch norm with given statistics becomes part of the weight and the bias."""
    norm = batch_norm_of(node)
    conv = _private_convolution(norm.x) if norm and not norm.is_training else None
    if norm and conv and conv.residual is None and conv.activation == NONE:
        require_kernel(graph, norm.x, conv)
        weight, bias = _folded(graph, conv, norm)
        _fuse(graph, node, conv._replace(weight=weight, bias=bias, activation=norm.activation))


def activation(graph: Graph, node: Node) -> None:
    code = activation_of(node)
    conv = _private_convolution(source(node)) if code else None
    if code and conv and conv.activation == NONE:
        require_kernel(graph, source(node), conv)
        _fuse(graph, node, conv._replace(activation=code, residual_first=conv.residual is not None))


def residual(graph: Graph, node: Node) -> None:
    pairs = [pair for pair in both_orders(node, aten.add) if all(map(is_tensor, pair))]
    # The later convolution first, so that neither has to move past the other.
    for left, addend in sorted(pairs, reverse=True):
        conv = _private_convolution(left)
        if not conv or conv.residual is not None or not _is_addend(addend, left):
            continue
        if graph.target.has_inductor and is_fusable(addend) and sole_user(addend):
            return  # Inductor would never store the addend.
        if not why_left(graph, left, conv):
            _fuse(graph, node, conv._replace(residual=addend, residual_first=False))
            return


def bias(graph: Graph, node: Node) -> None:
    """A bias alone costs a pass only where another convolution reads the result."""
    conv = convolution_of(node) if calls(node, aten.conv2d) else None
    if (
        conv
        and conv.bias is not None
        and any(calls(u, aten.conv2d, ours.conv2d) for u in node.users)
    ):
        require_kernel(graph, node, conv)
        _fuse(graph, node, conv)


def trained(graph: Graph, node: Node) -> None:
    """Such networks wait for the host, where cuDNN takes several times as long as our launches."""
    conv = convolution_of(node) if calls(node, aten.conv2d) else None
    if not conv or not needs_gradient(node) or not graph.target.has_inductor:
        return
    if conv.bias is None and batch_norm_of(sole_user(node)) and is_channels_last(conv.x):
        _require_shape(graph, node, conv)
        replace_images(graph, node, graph.call(ours.conv2d.default, *conv))


def folds_together(graph: Graph, node: Node) -> None:
    """Inductor computes a list op's operands in its kernel. Else each layer would launch two."""
    if not graph.target.has_inductor or not _separate_folds(node):
        return
    later = (each for each in graph.module.graph.nodes if each >= node)
    folds = [
        fold for each in later for fold in _separate_folds(each) if graph.modes[fold] == graph.mode
    ][:_FOLDS_PER_KERNEL]
    again = [graph.call(fold.target, *fold.args, **fold.kwargs) for fold in folds]
    results = graph.unpack(graph.call(aten._foreach_mul.Scalar, again, 1))
    for result in results:
        result.meta["is_folded"] = True
    graph.replace(dict(zip(folds, results, strict=True)))


def left(graph: Graph, node: Node) -> None:
    """Gives the reason for a convolution that no pattern has taken."""
    if calls(node, aten.conv2d) and (conv := convolution_of(node)):
        require_kernel(graph, node, conv)
        raise Declined("nothing after it can be fused into it")


def require_kernel(graph: Graph, node: Node, conv: Convolution) -> None:
    """Declines unless the kernel serves the convolution at `node` well."""
    _require_shape(graph, node, conv)
    _check_inference(graph, node)


def _require_shape(graph: Graph, node: Node, conv: Convolution) -> None:
    graph.require("conv2d", node)
    check_unquantised(conv.weight)
    if conv.groups != 1:
        raise Declined("the kernel needs groups = 1")
    filters, channels = shape(conv.weight)[:2]
    is_unaligned = channels > FEW_CHANNELS and channels % _ALIGNED_CHANNELS
    if graph.target.minds_sizes and (is_unaligned or filters % _ALIGNED_CHANNELS):
        raise Declined(f"its channels are not a multiple of {_ALIGNED_CHANNELS}")


def why_left(graph: Graph, node: Node, conv: Convolution) -> str | None:
    try:
        require_kernel(graph, node, conv)
    except Declined as refusal:
        return refusal.reason
    return None


def _check_inference(graph: Graph, node: Node) -> None:
    if graph.target.may_train and needs_gradient(node):
        raise Declined("it needs gradients, and the kernel serves only the forward pass")


def _named_padding(name: str, weight: Node, dilation: list[int]) -> list[int] | None:
    """None if one side would get more than the other."""
    steps = dilation[0], dilation[-1]
    if name == "valid":
        return [0]
    if not all(isinstance(size, int) for size in (*steps, *shape(weight))):
        return None
    reaches = [step * (taps - 1) for step, taps in zip(steps, shape(weight)[2:], strict=True)]
    return None if any(reach % 2 for reach in reaches) else [reach // 2 for reach in reaches]


def _has_served_window(conv: Convolution) -> bool:
    sizes = shape(conv.weight)
    if not all(isinstance(size, int) for size in (*conv[4:11], *sizes)) or 0 in sizes:
        return False
    reaches = conv.dilation_h * (sizes[2] - 1), conv.dilation_w * (sizes[3] - 1)
    is_near = max(conv.padding_h, conv.padding_w, *reaches) <= _LARGEST_REACH
    return is_near and max(conv.stride_h, conv.stride_w) <= _LARGEST_STRIDE


def _private_convolution(node: Node) -> Convolution | None:
    return convolution_of(node) if sole_user(node) else None


def _separate_folds(node: Node) -> list[Node]:
    parameters = node.all_input_nodes if calls(node, ours.conv2d) else []
    ends = (each for each in parameters if calls(each, aten._to_copy, aten.clone))
    return [each for each in ends if each.meta.get("is_folded")]


def _is_addend(addend: Node, node: Node) -> bool:
    """The kernel would first expand any other shape."""
    per_channel = shape(node)[1], 1, 1
    fits = any(equal(shape(addend), each) for each in (shape(node), per_channel, (1, *per_channel)))
    return fits and addend is not node and dtype(addend) == dtype(node)


def _folded(graph: Graph, conv: Convolution, norm: BatchNorm) -> tuple[Node, Node]:
    """The weight and the bias, computed in float32 or wider and rounded at most once."""
    narrow = dtype(norm.x)
    wide = torch.promote_types(narrow, torch.float32)
    # A bias's rounding shifts a whole channel, so no pooling averages it out. But autocast would
    # round it anyway, and the convolutions that other runtimes fall back on take one dtype.
    keeps_wide_bias = graph.target.has_inductor and not any(graph.mode.autocast)

    def widened(node: Node) -> Node:
        return graph.call(aten.to.dtype, node, wide) if dtype(node) != wide else node

    def stored(node: Node, storage: torch.dtype, memory_format: torch.memory_format) -> Node:
        node = graph.call(aten._to_copy.default, node, dtype=storage, memory_format=memory_format)
        node.meta["is_folded"] = True
        return node

    assert norm.mean is not None
    assert norm.variance is not None
    variance = graph.call(aten.add.Tensor, widened(norm.variance), norm.eps)
    scale = graph.call(aten.rsqrt.default, variance)
    if norm.weight is not None:
        scale = graph.call(aten.mul.Tensor, scale, widened(norm.weight))
    shift = graph.call(aten.neg.default, widened(norm.mean))
    if conv.bias is not None:
        shift = graph.call(aten.add.Tensor, shift, widened(conv.bias))
    shift = graph.call(aten.mul.Tensor, shift, scale)
    if norm.bias is not None:
        shift = graph.call(aten.add.Tensor, shift, widened(norm.bias))
    scale = graph.call(aten.reshape.default, scale, [-1, 1, 1, 1])
    weight = graph.call(aten.mul.Tensor, widened(conv.weight), scale)
    return (
        stored(weight, narrow, suggest_memory_format(value(conv.weight))),
        stored(shift, wide if keeps_wide_bias else narrow, torch.contiguous_format),
    )


def _fuse(graph: Graph, node: Node, conv: Convolution) -> None:
    _check_inference(graph, node)
    replace_images(graph, node, graph.call(ours.conv2d.default, *conv))
