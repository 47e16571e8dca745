"""A linear layer with the norm that follows it, for inference."""

import functools

import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.gemm.linear import linear_row


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    centered: bool,
) -> Tensor:
    total = linear_row.reference(x, weight, bias, residual)
    if centered:
        return F.layer_norm(total, total.shape[-1:], norm_weight, norm_bias, eps)
    return F.rms_norm(total, [total.shape[-1]], norm_weight, eps)


linear_norm_row = NativeRow("linear_norm", _reference)
register(
    linear_norm_row,
    autocast=lambda cast, *args: (*map(cast, args[:6]), *args[6:]),
    vmap=functools.partial(map_reference, linear_norm_row),
)
