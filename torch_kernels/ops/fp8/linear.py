"""A linear layer whose product runs in FP8, for `nn.Linear` and the rewrite pass."""

from typing import Literal

import torch
from torch import Tensor

from torch_kernels.ops.activation import GELU, GELU_TANH, NONE, activate
from torch_kernels.ops.fp8.quantize import quantize
from torch_kernels.ops.fp8.scaled_gemm import scaled_gemm
from torch_kernels.ops.gemm._layer import with_residual

Precision = Literal["fp8"]


def check_precision(owner: str, precision: Precision | None) -> None:
    if precision not in (None, "fp8"):
        raise ValueError(f"{owner}: precision is {precision!r}, but must be 'fp8' or None")


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> Tensor:
    """`Kernels.linear` for inference, with a scale per row of x and per row of the 2-D weight.

    The weight is quantised in every call. A kept copy could go stale unnoticed: writes through
    `.data`, to inference tensors, or by a replayed CUDA graph leave no trace on the host.
    """
    rows, row_scales = quantize(x.unsqueeze(0) if x.dim() == 1 else x)
    columns, column_scales = quantize(weight)
    out = scaled_gemm(rows, columns.T, row_scales, column_scales.T, bias, _product_dtype(x))
    out = out.squeeze(0) if x.dim() == 1 else out
    if activation in (GELU, GELU_TANH):
        return with_residual(torch.ops.Kernels.gelu.default(out, activation == GELU_TANH), residual)
    return with_residual(activate(out, activation), residual)


def _product_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype
