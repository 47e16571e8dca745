"""A gather whose gradient is a gather too, where `index_select` has atomic additions."""

from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._registration import register_composite


def rows_at(x: Tensor, index: Tensor, shown: Tensor | None, fill: Any) -> Tensor:
    x = x.index_select(0, index)
    return x if shown is None else x.masked_fill(~shown.view(-1, *[1] * (x.dim() - 1)), fill)


class _TakeRows(torch.autograd.Function):
    """Each row that is shown is taken once, and `inverse` leads back from those that it shows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, shown: Tensor | None, *rest: Any) -> Tensor:
        *inverse, fill = rest
        ctx.save_for_backward(*inverse)
        return rows_at(x, index, shown, fill)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse, shown = ctx.saved_tensors
        return rows_at(grad, inverse, shown, 0), *[None] * 5


register_composite(
    "_take_rows(Tensor x, Tensor index, Tensor? shown, Tensor inverse, Tensor inverse_shown, "
    "float fill) -> Tensor",
    _TakeRows.apply,
)
take_rows = torch.ops.Kernels._take_rows.default
