"""Max pooling. A byte for each output says which tap won, so its gradient needs no input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops.vision import _taps
from torch_kernels.ops.vision._channels import laid_out
from torch_kernels.ops.vision._images import (
    Sizes,
    Sliding,
    in_format_of,
    is_channels_last,
    on_batch,
    pair,
    planes_rule,
    pooled_like,
    size_tensor,
    vmap_rule,
    widened,
)

MOST_CHOICES = 256


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`. The first of equal values wins, but the last NaN."""
    if return_indices or not input.is_floating_point():
        # PyTorch's own gradient of this form is a gather too.
        given: Any = kernel_size, stride, padding, dilation, ceil_mode, return_indices
        return F.max_pool2d(input, *given)
    window = window_of("max_pool2d", kernel_size, stride, padding)
    return on_batch(_row.op, input, *window, *pair("max_pool2d", "dilation", dilation), ceil_mode)


def window_of(name: str, kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> list[int]:
    stride = (
        kernel_size if stride is None or (isinstance(stride, Sequence) and not stride) else stride
    )
    given = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return [size for each in given.items() for size in pair(name, *each)]


class _Window(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int = 0
    padding_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    ceil_mode: bool = False

    @property
    def as_lists(self) -> list[Any]:
        return [*(list(self[i : i + 2]) for i in range(0, 8, 2)), self.ceil_mode]

    @property
    def sides(self) -> list[Sliding]:
        return [Sliding._make((*self[side:8:2], self.ceil_mode)) for side in (0, 1)]

    @property
    def choice_dtype(self) -> torch.dtype:
        return torch.uint8 if self.kernel_h * self.kernel_w <= MOST_CHOICES else torch.int64

    def corners(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column of each window's first tap."""
        rows, columns = (torch.arange(size, device=pooled.device) for size in pooled.shape[2:])
        top = rows * self.stride_h - self.padding_h
        return top.unsqueeze(1), columns * self.stride_w - self.padding_w


def _reference(x: Tensor, *window: Any) -> Tensor:
    return in_format_of(x, F.max_pool2d(x, *_Window(*window).as_lists))


def _forward_reference(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window = _Window(*options)
    out, indices = F.max_pool2d(x, *window.as_lists, return_indices=True)
    top, left = window.corners(out)
    rows = (indices // x.shape[3] - top) // window.dilation_h
    choices = rows * window.kernel_w + (indices % x.shape[3] - left) // window.dilation_w
    return in_format_of(x, out), laid_out(choices.to(window.choice_dtype), is_channels_last(x))


def _describe(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window = _Window(*options)
    return pooled_like(x, window.sides), pooled_like(x, window.sides, window.choice_dtype)


def _portable(x: Tensor, *options: Any) -> Tensor:
    down, across = _Window(*options).sides
    return in_format_of(x, _taps.peaks(_taps.peaks(widened(x), across).mT, down).mT)


def _backward_reference(grad: Tensor, choices: Tensor, input_size: Tensor, *options: Any) -> Tensor:
    window, (height, width) = _Window(*options), input_size.shape[-2:]
    top, left = window.corners(grad)
    rows = top + choices.long() // window.kernel_w * window.dilation_h
    columns = left + choices.long() % window.kernel_w * window.dilation_w
    # A dilated window may miss the image altogether.
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = (rows * width + columns).where(is_inside, 0).flatten(2)
    terms = widened(grad).where(is_inside, 0).flatten(2)
    sums = terms.new_zeros(*grad.shape[:2], height * width).scatter_add(2, indices, terms)
    return laid_out(sums.unflatten(2, (height, width)).to(grad.dtype), is_channels_last(choices))


def _forward(ctx: Any, keyset: DispatchKeySet, x: Tensor, *window: Any) -> Any:
    out, choices = _forward_row.redispatch(keyset, x, *_Window(*window))
    ctx.save_for_backward(choices, size_tensor(x, x.shape[2:]))
    ctx.window = window
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    return (_backward_row.op(grad, *ctx.saved_tensors, *ctx.window),)


_row = NativeRow("max_pool2d", _reference, portable=_portable)
register(
    _row,
    derivative=Derivative(_forward, _backward),
    vmap=vmap_rule(_row, 0),
    fake=lambda *args: _describe(*args)[0],
)

_forward_row = NativeRow("_max_pool2d_forward", _forward_reference)
register(_forward_row, vmap=vmap_rule(_forward_row, 0), fake=_describe)

_backward_row = NativeRow("_max_pool2d_backward", _backward_reference)
register(_backward_row, vmap=vmap_rule(_backward_row, 0, 1))

sharding_rule("max_pool2d")(planes_rule)
