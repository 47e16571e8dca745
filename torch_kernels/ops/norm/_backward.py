"""The op that differentiates all four norms.

It recomputes the statistics from what was normalised. Nothing without a history is saved, so its
reference also gives the higher orders.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import batch_first, broadcastable
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype in which a norm of `tensors` does its arithmetic."""
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def _normalize(x: Tensor, dims: int, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The normalised rows, and the factor by which each was scaled."""
    columns = tuple(range(-dims, 0))
    if centered:
        x = x - x.mean(columns, keepdim=True)
        x = x - x.mean(columns, keepdim=True)  # The first mean's rounding error.
    scale = (x.square().mean(columns, keepdim=True) + eps).rsqrt()
    return x * scale, scale


def _sum_rows(terms: Tensor, first: int, dims: int) -> Tensor:
    """The sum over the dimensions, if any, from `first` up to the normalised ones."""
    return terms.unsqueeze(first).sum(tuple(range(first, terms.dim() + 1 - dims)))


def _dense(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _reference(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor | None,
    dims: int,
    eps: float,
    weight_offset: float,
    centered: bool,
    wants_x: bool,
    copy_dtype: torch.dtype | None,
    wants_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, ...]:
    wide, columns = compute_dtype(x, weight), tuple(range(-dims, 0))
    grad = grad.to(wide)
    normalized, scale = _normalize(x.to(wide), dims, eps, centered)
    outputs = [x.new_empty(0) for _ in range(4)]
    if wants_x or copy_dtype is not None:
        scaled = grad if weight is None else grad * (weight.to(wide) + weight_offset)
        projected = scaled - normalized * (scaled * normalized).mean(columns, keepdim=True)
        if centered:
            projected = projected - scaled.mean(columns, keepdim=True)
        grad_x = projected * scale if grad_sum is None else projected * scale + grad_sum
        if wants_x:
            outputs[0] = _dense(grad_x, x.dtype)
        if copy_dtype is not None:
            outputs[1] = _dense(grad_x, copy_dtype)
    if wants_weight and weight is not None:
        outputs[2] = _dense(_sum_rows(grad * normalized, 0, dims), weight.dtype)
    if bias_dtype is not None:
        outputs[3] = _dense(_sum_rows(grad, 0, dims), bias_dtype)
    return tuple(outputs)


def _vmap(
    info: Any,
    mapped: Sequence[int | None],
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor | None,
    dims: int,
    eps: float,
    weight_offset: float,
    centered: bool,
    wants_x: bool,
    copy_dtype: torch.dtype | None,
    wants_weight: bool,
    bias_dtype: torch.dtype | None,
) -> tuple[tuple[Tensor, ...], int]:
    # The op takes one weight and adds over all rows, so it is left with the input's gradient.
    dtype, wide, size = x.dtype, compute_dtype(x, weight), info.batch_size
    outputs = [x.new_empty(size, 0) for _ in range(4)]
    grad, x = batch_first(grad.to(wide), mapped[0], size), batch_first(x.to(wide), mapped[1], size)
    if wants_x or copy_dtype is not None:
        scaled = grad
        if weight is not None:
            scaled = grad * broadcastable(weight.to(wide) + weight_offset, mapped[2], x.dim() - 1)
        if grad_sum is not None:
            grad_sum = batch_first(grad_sum.to(wide), mapped[3], size)
        options = dims, eps, 0.0, centered, True, None, False, None
        grad_x = norm_backward.op(scaled, x, None, grad_sum, *options)[0]
        if wants_x:
            outputs[0] = grad_x.to(dtype)
        if copy_dtype is not None:
            outputs[1] = _dense(grad_x, copy_dtype)
    if wants_weight and weight is not None:
        normalized, _ = _normalize(x, dims, eps, centered)
        outputs[2] = _sum_rows(grad * normalized, 1, dims).to(weight.dtype)
    if bias_dtype is not None:
        outputs[3] = _sum_rows(grad, 1, dims).to(bias_dtype)
    return tuple(outputs), 0


norm_backward = NativeRow("_norm_backward", _reference)
register(norm_backward, vmap=_vmap)
