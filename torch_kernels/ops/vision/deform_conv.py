"""Deformable convolution: each window's samples are a row of a matrix, which meets the weight."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet, without_autocast
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.gemm._layer import absent
from torch_kernels.ops.gemm.matmul import gemm_row
from torch_kernels.ops.vision._images import (
    Sizes,
    in_format_of,
    pair,
    planes_rule,
    vmap_rule,
    widened,
)

_STEPS = 1, 1, 0, 0, 1, 1


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`, channels-last if the input is.

    `offset` and `mask` may have any floating dtype.
    """
    given = {"stride": stride, "padding": padding, "dilation": dilation}
    steps = (size for each in given.items() for size in pair("deform_conv2d", *each))
    out: Tensor = _row.op(input, offset, weight, bias, mask, *steps)
    return out


class _Corner(NamedTuple):
    """One of the four pixels around each point, as `(batch, parts, 1, taps * positions)`."""

    pixel: Tensor
    is_inside: Tensor
    weights: tuple[Tensor, Tensor]
    slopes: tuple[int, int]

    def values(self, planes: Tensor) -> Tensor:
        index = self.pixel.expand(-1, -1, planes.shape[2], -1)
        return planes.gather(3, index).where(self.is_inside, 0)


def _by_parts(tensor: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """Splits the channels among the offsets' groups, and flattens the rest."""
    parts = offset.shape[1] // (2 * weight.shape[2] * weight.shape[3])
    sizes = parts, tensor.shape[1] // parts, tensor.shape[2] * tensor.shape[3]
    return tensor.reshape(tensor.shape[0], *sizes)


def _corners(x: Tensor, offset: Tensor, weight: Tensor, *given: int) -> Iterator[_Corner]:
    steps, window = (*given, *_STEPS[len(given) :]), weight.shape[2:]
    parts = offset.shape[1] // (2 * window[0] * window[1])
    moves = offset.to(x.dtype).reshape(x.shape[0], parts, *window, 2, *offset.shape[2:])

    def taps(side: int) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
        stride, padding, dilation = steps[side::2]
        own, starts = (torch.arange(y.shape[2 + side], device=x.device) for y in (weight, offset))
        own = own.view(-1, *[1] * (3 - side)) * dilation
        places = own + (starts.view(-1, *[1] * (1 - side)) * stride - padding)
        position = (moves[:, :, :, :, side] + places).flatten(2).unsqueeze(2)
        left = position.floor()
        share = (position - left).where(~position.isinf(), 0)
        for pixel, factor, slope in (left, 1 - share, -1), (left + 1, share, 1):
            is_inside = (pixel >= 0) & (pixel < x.shape[2 + side])
            yield pixel.where(is_inside, 0).long(), is_inside, factor, slope

    for down, across in itertools.product(taps(0), taps(1)):
        index = down[0] * x.shape[3] + across[0]
        yield _Corner(index, down[1] & across[1], (down[2], across[2]), (down[3], across[3]))


def _factors(mask: Tensor | None, offset: Tensor, weight: Tensor, dtype: torch.dtype) -> Any:
    return 1 if mask is None else _by_parts(mask.to(dtype), offset, weight).flatten(2).unsqueeze(2)


def _columns_reference(
    x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, *steps: int
) -> Tensor:
    wide = widened(x)
    planes = _by_parts(wide, offset, weight)
    corners = _corners(wide, offset, weight, *steps)
    samples: Any = sum(each.values(planes) * each.weights[0] * each.weights[1] for each in corners)
    samples = samples * _factors(mask, offset, weight, wide.dtype)
    sizes = weight.shape[2] * weight.shape[3], offset.shape[2] * offset.shape[3]
    columns: Tensor = samples.reshape(*x.shape[:2], *sizes)
    return columns.permute(0, 3, 2, 1).to(x.dtype).contiguous()


def _columns_backward_reference(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    needs_x: bool,
    needs_points: bool,
    *steps: int,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = widened(x)
    planes, factors = _by_parts(wide, offset, weight), _factors(mask, offset, weight, wide.dtype)
    grad = _by_parts(widened(grad).permute(0, 3, 2, 1), offset, weight)
    of_x, of_points = torch.zeros_like(planes), grad.new_zeros(3, 1, 1, 1, 1)
    for corner in _corners(wide, offset, weight, *steps):
        (down, across), (slope_y, slope_x) = corner.weights, corner.slopes
        terms = (grad * (down * across * factors)).where(corner.is_inside, 0)
        of_x = of_x.scatter_add(3, corner.pixel.expand_as(terms), terms)
        shares = slope_y * across * factors, slope_x * down * factors, down * across
        products = (grad * corner.values(planes)).sum(2, keepdim=True)
        of_points = of_points + torch.stack(shares) * products
    of_points = of_points.reshape(3, x.shape[0], offset.shape[1] // 2, *offset.shape[2:])
    of_offset = of_points[:2].movedim(0, 2).reshape(offset.shape).to(offset.dtype).contiguous()
    return (
        in_format_of(x, of_x.reshape(x.shape)) if needs_x else absent(x),
        of_offset if needs_points else absent(x),
        of_points[2].to(mask.dtype, copy=True) if needs_points and mask is not None else absent(x),
    )


def _filters(weight: Tensor, groups: int) -> Tensor:
    """`(groups, filters, taps * channels)`."""
    return weight.movedim(1, -1).reshape(groups, weight.shape[0] // groups, -1)


def _by_groups(tensor: Tensor, groups: int) -> Tensor:
    """From `(..., taps, channels)` to `(groups, rows, taps * channels)`."""
    *outer, taps, channels = tensor.shape
    rows, width = math.prod(outer), channels // groups
    apart = tensor.reshape(rows, taps, groups, width).movedim(2, 0)
    return apart.reshape(groups, rows, taps * width)


def _convolve(
    columns: Any,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *steps: int,
) -> Tensor:
    groups = x.shape[1] // weight.shape[1]
    rows = _by_groups(columns(x, offset, weight, mask, *steps), groups)
    with without_autocast():
        sums = rows @ _filters(weight, groups).mT
    out = sums.movedim(0, 1).reshape(x.shape[0], *offset.shape[2:], weight.shape[0])
    return in_format_of(x, (out if bias is None else out + bias).movedim(-1, 1))


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    x, offset, weight, _, mask = (*args, None, None)[:5]
    ctx.save_for_backward(x, offset, weight, mask)
    ctx.steps = args[5:]
    return _row.redispatch(keyset, *args)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    x, offset, weight, _ = points = ctx.saved_tensors
    needs_x, needs_offset, needs_weight, needs_bias, needs_mask = needs[:5]
    groups, taps = x.shape[1] // weight.shape[1], weight.shape[2] * weight.shape[3]
    rows = _by_groups(grad.movedim(1, -1).unsqueeze(3), groups).contiguous()
    grads: list[Any] = [None, None, None, rows.sum(1).reshape(-1) if needs_bias else None, None]
    if needs_weight:
        sums = gemm_row.op(rows.mT, _by_groups(_columns.op(*points, *ctx.steps), groups))
        grads[2] = sums.reshape(-1, *weight.shape[2:], weight.shape[1]).movedim(-1, 1)
    if needs_x or needs_offset or needs_mask:
        of_rows = gemm_row.op(rows, _filters(weight, groups))
        of_rows = of_rows.reshape(*rows.shape[:2], taps, weight.shape[1])
        shape = x.shape[0], offset.shape[2] * offset.shape[3], taps, x.shape[1]
        of_columns, wants = (
            of_rows.movedim(0, 2).reshape(shape),
            (needs_x, needs_offset or needs_mask),
        )
        grads[0], grads[1], grads[4] = _columns_backward.op(*points, of_columns, *wants, *ctx.steps)
    return tuple(each if need else None for each, need in zip(grads, needs, strict=False))


def _autocast(cast: Cast, x: Tensor, offset: Tensor, *rest: Any) -> tuple[Any, ...]:
    # The result has the input's dtype, as torchvision's does.
    return x, offset, *(None if each is None else each.to(x.dtype) for each in rest[:2]), *rest[2:]


_columns = NativeRow("_deform_columns", _columns_reference)
register(_columns, vmap=vmap_rule(_columns, 0, 1, 3))

_columns_backward = NativeRow("_deform_columns_backward", _columns_backward_reference)
register(_columns_backward, vmap=vmap_rule(_columns_backward, 0, 1, 3, 4))

# Where our products do not serve, the sampling kernels still do.
_row = NativeRow(
    "deform_conv2d",
    lambda *args: _convolve(_columns_reference, *args),
    lambda *args: _convolve(_columns.op, *args),
    is_opaque=True,
)
register(
    _row,
    derivative=Derivative(_forward, _backward, lambda x, *args: x.is_cuda),
    autocast=_autocast,
    vmap=vmap_rule(_row, 0, 1, 4),
)


@sharding_rule("deform_conv2d")
def _rule(x: Tensor, *others: Any) -> Rule:
    images = "batch", None, None, None
    return Rule(
        [images, images, (), (), images], [images], ["batch"], layouts=planes_rule(x).layouts
    )
