"""Pooling, resampling and deformable convolution, where ours beats what Inductor makes of them."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_kernels.ops._core._operands import typical
from torch_kernels.ops.vision.max_pool import MOST_CHOICES, window_of
from torch_kernels.ops.vision.resample import MODES, UPSAMPLINGS
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    needs_gradient,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite.patterns._formats import is_channels_last, replace_images

_KINDS = {getattr(aten, name).vec: kind for kind, name in enumerate(UPSAMPLINGS)}
# Sorting the taps costs as much for one channel as for many.
_LEAST_SAMPLED_CHANNELS = 8
# A thread samples all the channels of a pixel, unless those are contiguous.
_LEAST_SAMPLED_PIXELS = 2**18
# Below this, the launch that Inductor saves by fusing counts for more.
_LEAST_ELEMENTS = 2**20


def _is_candidate(graph: Graph, node: Node) -> bool:
    """The exporters' runtimes have kernels of their own."""
    return graph.target.has_inductor and rank(node) == 4 and dtype(node).is_floating_point


def _require_gain(graph: Graph, op_name: str, node: Node, x: Node, loss: str | None) -> None:
    """`loss` says why Inductor is faster. In deterministic mode, its gradients are not."""
    graph.require(op_name, node)
    if graph.target.minds_sizes and max(_count(shape(y)) for y in (node, x)) < _LEAST_ELEMENTS:
        loss = loss or "its images are so small that Inductor's fusion is faster"
    if loss and not (needs_gradient(node) and torch.are_deterministic_algorithms_enabled()):
        raise Declined(loss)


def _count(sizes: Sequence[Any]) -> int:
    return math.prod(map(typical, sizes))


def _unless_trained(node: Node) -> str | None:
    fused = "without a gradient, Inductor fuses it with the work beside it"
    return None if needs_gradient(node) else fused


def max_pool(graph: Graph, node: Node) -> None:
    if not calls(node, aten.max_pool2d) or not _is_candidate(graph, node):
        return
    _require_gain(graph, "max_pool2d", node, source(node), _unless_trained(node))
    x, *lists, dilation, ceil_mode = operands(node)
    window = *window_of("max_pool2d", *lists), dilation[0], dilation[-1]
    if not all(isinstance(each, int) for each in window) or window[0] * window[1] > MOST_CHOICES:
        raise Declined(f"its window is not a constant of up to {MOST_CHOICES} pixels")
    if window[0] <= window[2] and window[1] <= window[3]:
        raise Declined("its windows do not overlap, so Inductor fuses its gradient")
    replace_images(graph, node, graph.call(ours.max_pool2d.default, x, *window, ceil_mode))


def adaptive_pool(graph: Graph, node: Node) -> None:
    if not calls(node, aten.adaptive_avg_pool2d) or not _is_candidate(graph, node):
        return
    if not equal(shape(node)[2:], (1, 1)):  # That is a mean.
        (x, sizes), loss = operands(node), _unless_trained(node)
        sides = zip(shape(x)[2:], shape(node)[2:], strict=True)
        if is_channels_last(x) and all(typical(y) and equal(side % y, 0) for side, y in sides):
            loss = loss or "it is an average pooling, which Inductor fuses"
        _require_gain(graph, "adaptive_avg_pool2d", node, x, loss)
        size = _size(graph, node, x, sizes)
        replace_images(graph, node, graph.call(ours.adaptive_avg_pool2d.default, x, *size))


def interpolation(graph: Graph, node: Node) -> None:
    if node.target in _KINDS:
        (x, sizes, *flags, factors), kind = operands(node), _KINDS[node.target]
    elif found := _ordered_bilinear(node):
        (x, sizes, *flags, factors), kind = found, MODES.index("bilinear")
    else:
        return
    if not _is_candidate(graph, node):
        return
    is_smooth = kind >= len(MODES)
    loss = None if is_smooth else _unless_trained(node)
    if not is_smooth and MODES[kind].startswith("nearest") and not is_channels_last(x):
        loss = loss or "Inductor is faster on contiguous images"
    _require_gain(graph, "interpolate", node, x, loss)
    if not all(isinstance(each, int | float) for each in factors or ()):
        raise Declined("its scale factor is not a constant")
    steps = [1 / each for each in factors] if factors else [None] * 2
    options = *steps, kind - 2 * is_smooth, any(flags), is_smooth
    size = _size(graph, node, x, sizes, factors)
    replace_images(graph, node, graph.call(ours.interpolate.default, x, *size, *options))


def _ordered_bilinear(node: Node) -> tuple[Any, ...] | None:
    """In deterministic mode `F.interpolate` spells it out, and so is no single operator."""
    if node.target is not F.interpolate:
        return None
    given = inspect.signature(F.interpolate).bind(*node.args, **node.kwargs).arguments
    if (
        given.get("mode") != "bilinear"
        or given.get("antialias")
        or given.get("recompute_scale_factor")
    ):
        return None
    sizes, factors = (
        x if x is None or isinstance(x, Sequence) else [x, x]
        for x in map(given.get, ("size", "scale_factor"))
    )
    return given["input"], sizes, bool(given.get("align_corners")), factors


def _size(graph: Graph, node: Node, x: Node, sizes: Any, factors: Any = None) -> tuple[Any, ...]:
    """The op's `size`, `height` and `width`."""
    if all(isinstance(side, int) for side in shape(node)[2:]):
        return None, *shape(node)[2:]
    no_images = graph.call(aten.slice.Tensor, graph.call(aten.detach.default, x), 0, 0, 0)
    return graph.call(aten.upsample_nearest2d.vec, no_images, sizes, factors), 0, 0


def grid_sample(graph: Graph, node: Node) -> None:
    if not calls(node, aten.grid_sampler) or not _is_candidate(graph, node):
        return
    (x, grid, *options), loss = operands(node), None
    if typical(shape(x)[1]) < _LEAST_SAMPLED_CHANNELS:
        loss = f"it has fewer than {_LEAST_SAMPLED_CHANNELS} channels"
    elif not is_channels_last(x) and _count(shape(grid)[:3]) < _LEAST_SAMPLED_PIXELS:
        loss = _unless_trained(node)
    _require_gain(graph, "grid_sample", node, x, loss)
    is_affine = calls(grid, aten.affine_grid_generator) and sole_user(grid)
    if is_affine and arguments(grid)["align_corners"] == options[2] and dtype(x) == dtype(node):
        size = _size(graph, node, x, arguments(grid)["size"][2:])
        out = graph.call(ours.warp_affine.default, x, source(grid), *size, *options)
    else:
        out = graph.call(ours.grid_sample.default, x, grid, *options)
    replace_images(graph, node, out)


def deformable_convolution(graph: Graph, node: Node) -> None:
    if str(node.target) != "torchvision.deform_conv2d.default":
        return
    graph.require("_deform_columns", node)
    x, weight, offset, mask, bias, *steps, _, _, has_mask = operands(node)
    if not all(isinstance(each, int) for each in steps):
        raise Declined("its window is not a constant")
    args = x, offset, weight, bias, mask if has_mask else None, *steps
    replace_images(graph, node, graph.call(ours.deform_conv2d.default, *args))
