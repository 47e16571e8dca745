"""Operators that are a primitive or two under another name."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    wide = widened(x)
    below = (wide * input_scale).expm1() * (alpha * scale)
    return torch.where(wide > 0, wide * scale, below).to(x.dtype)


def _round(x: Tensor, *, decimals: int) -> Tensor:
    wide, power = widened(x), 10.0 ** abs(decimals)
    out = (wide / power).round() * power if decimals < 0 else (wide * power).round() / power
    return out.to(x.dtype)


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return x.clamp(low, high) if x.is_floating_point() else x.clamp(int(low), int(high))


def _is_inf(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


def _is_in(
    x: Tensor, among: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    is_found = (x.unsqueeze(-1) == among.flatten()).any(-1)
    return ~is_found if invert else is_found


def _bucketize(
    x: Tensor, bounds: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    is_before = x.unsqueeze(-1) < bounds if right else x.unsqueeze(-1) <= bounds
    return (~is_before).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    return aten.expand_copy(source.to(x.dtype), x.shape)


def _empty(shape: Sequence[int], *_: Any, memory_format: Any = None, **options: Any) -> Tensor:
    return torch.zeros(shape, **options)


def _select_scatter(x: Tensor, part: Tensor, dim: int, position: int) -> Tensor:
    start = position + x.shape[dim] if position < 0 else position
    return x.slice_scatter(part.unsqueeze(dim), dim, start, start + 1)


def _diagonal_scatter(x: Tensor, part: Tensor, *options: Any) -> Tensor:
    places = torch.arange(x.numel(), device=x.device).view(x.shape).diagonal(*options)
    return x.flatten().index_put([places], part).view(x.shape)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.bucketize.Tensor: _bucketize,
    aten.copy.default: _copy,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.elu.default: _elu,
    aten.empty.memory_format: _empty,
    aten.empty_permuted.default: _empty,
    aten.empty_strided.default: _empty,
    aten.floor_divide.default: lambda a, b: torch.div(a, b, rounding_mode="floor"),
    aten.hardtanh.default: _hardtanh,
    aten.isin.Tensor_Tensor: _is_in,
    aten.isinf.default: _is_inf,
    aten.lift_fresh_copy.default: torch.clone,
    aten.logical_xor.default: lambda a, b: a.bool() != b.bool(),
    aten.round.decimals: _round,
    aten.select_scatter.default: _select_scatter,
    torch.ops.prims.scalar_tensor.default: torch.scalar_tensor,
}
