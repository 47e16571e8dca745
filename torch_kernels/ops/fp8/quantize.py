"""Rounding to FP8, with the scale that brings the largest magnitude to the top of its range."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_kernels.ops._core._batching import batch_first, mapped_rows
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# The reciprocal of a smaller scale could overflow.
_SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal


def quantize(x: Tensor, *, per_row: bool = True) -> tuple[Tensor, Tensor]:
    """`(q, scale)` such that `q.float() * scale` is near `x`. It has no derivative.

    `q` is contiguous float8_e4m3fn. `scale` is float32, with the shape `(..., 1)` for x of
    `(..., K)`, or without `per_row` a scalar for all of x.
    """
    q, scale = _quantize.op(x, per_row)
    return q, scale


def _reference(x: Tensor, per_row: bool = True) -> tuple[Tensor, Tensor]:
    if (torch.is_grad_enabled() and x.requires_grad) or forward_ad.unpack_dual(x)[1] is not None:
        raise RuntimeError(
            "quantize: x is being differentiated, but rounding has no useful derivative. "
            "Detach it, or call the op under torch.no_grad()"
        )
    x = x.float().contiguous()
    if x.numel() == 0:
        peak = x.new_zeros((*x.shape[:-1], 1) if per_row else ())
    else:
        peak = x.abs().amax(-1, keepdim=True) if per_row else x.abs().amax(tuple(range(x.dim())))
    # Not `== 0`: in an exported graph, the maximum of no elements is minus infinity.
    scale = torch.where(peak <= 0, 1.0, (peak * (1 / _LARGEST)).clamp(min=_SMALLEST_SCALE))
    return (x * scale.reciprocal()).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn), scale


def _vmap(
    info: Any, dims: Sequence[int | None], x: Tensor, per_row: bool = True
) -> tuple[tuple[Tensor, Tensor], int]:
    if per_row:
        return _quantize.op(mapped_rows("quantize", x, dims[0], info.batch_size)), 0
    x = batch_first(x, dims[0], info.batch_size)
    q, scale = _quantize.op(x.unsqueeze(-1).flatten(1))
    return (q.view(x.shape), scale.squeeze(1)), 0


_quantize = NativeRow("quantize", _reference, is_opaque=True)
register(_quantize, vmap=_vmap)


@sharding_rule("quantize")
def _quantize_rule(x: Tensor, per_row: bool = True) -> Rule:
    labels = *row_labels(x), None
    return Rule([labels], [labels, labels], row_labels(x)) if per_row else Rule()
