"""The op that differentiates batch norm. It recomputes the activation's input from x."""

import torch
from torch import Tensor

from torch_kernels.ops._core._registration import register_backward
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.activation import NONE, activation_backward
from torch_kernels.ops.gemm._layer import absent
from torch_kernels.ops.vision._channels import has_inner_channels, laid_out, per_channel


def wide_dtype(x: Tensor) -> torch.dtype:
    """The dtype of the statistics of `x`."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def like_input(out: Tensor, x: Tensor) -> Tensor:
    """`out` in the layout that the kernels choose for the input `x`."""
    return laid_out(out, has_inner_channels(x))


def _reference(
    grad: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: int,
    training: bool,
    needs_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    wide, rank, others = wide_dtype(x), x.dim(), (0, *range(2, x.dim()))
    mean, scale = per_channel(statistics[0], rank), per_channel(statistics[1], rank)
    grad, normalized = grad.to(wide), (x.to(wide) - mean) * scale
    gain = 1.0 if weight is None else per_channel(weight.to(wide), rank)
    if activation != NONE:
        shift = 0.0 if bias is None else per_channel(bias.to(wide), rank)
        preactivation = (normalized * gain + shift).to(x.dtype).to(wide)
        grad = activation_backward.reference(grad, preactivation, activation)

    grad_x, products = absent(x), grad * normalized
    if needs_x:
        projected = grad
        if training:
            projected = grad - grad.mean(others, keepdim=True)
            projected = projected - normalized * products.mean(others, keepdim=True)
        grad_x = like_input((projected * (scale * gain)).to(x.dtype), x)
    return (
        grad_x,
        absent(x) if weight is None else products.sum(others).to(weight.dtype),
        absent(x) if bias is None else grad.sum(others).to(bias.dtype),
    )


batch_norm_backward = NativeRow("_batch_norm_backward", _reference)
register_backward(batch_norm_backward)
