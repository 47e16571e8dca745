"""A gather whose gradient is a gather too, where `index_select` has atomic additions."""

from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._registration import register_composite


def rows_at(x: Tensor, index: Tensor, fill: Any) -> Tensor:
    """A negative index gives `fill`."""
    x = x.index_select(0, index.clamp(min=0))
    return x.masked_fill((index < 0).view(-1, *[1] * (x.dim() - 1)), fill)


class _TakeRows(torch.autograd.Function):
    """Each row is taken at most once, and `inverse` leads back from those that get a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, fill: float) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows_at(x, index, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rows_at(grad, ctx.saved_tensors[0], 0), None, None, None


register_composite(
    "_take_rows(Tensor x, Tensor index, Tensor inverse, float fill) -> Tensor", _TakeRows.apply
)
take_rows = torch.ops.Kernels._take_rows.default
