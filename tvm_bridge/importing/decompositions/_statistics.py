"""Reductions and selections, in terms of sums, extremes and the sort."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_bridge.importing.decompositions._spellings import widened

aten = torch.ops.aten


def _any(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    dtype, hits = torch.uint8 if x.dtype == torch.uint8 else torch.bool, x.bool().int()
    dims = list(range(x.dim())) if dim is None else [dim] if isinstance(dim, int) else list(dim)
    if dims:
        hits = hits.amax(dims, keepdim) if x.numel() else hits.sum(dims, keepdim)
    return hits.bool().to(dtype)


def _with_position(
    extreme: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The first position that has the extreme, or a NaN."""
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    peak, length = extreme(x, dim, True), x.shape[dim]
    positions = torch.arange(length, device=x.device).view(-1, *[1] * (~dim % x.dim()))
    first = positions.where((x == peak) | x.isnan(), length).amin(dim, keepdim)
    return peak if keepdim else peak.squeeze(dim), first


def _position(
    extreme: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is not None:
        return _with_position(extreme, x, dim, keepdim)[1]
    return _with_position(extreme, x.flatten(), 0)[1].view([1] * x.dim() if keepdim else [])


def _variance_and_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide, dims = widened(x), list(dim or range(x.dim()))
    count = math.prod(x.shape[each] for each in dims) if x.dim() else 1
    mean = wide.mean(dims, True)
    centred = wide - mean
    freedom = (wide.new_full((), count) - (1 if correction is None else correction)).clamp(min=0)
    variance = (centred * centred).sum(dims, keepdim) / freedom
    return variance.to(x.dtype), mean.view(variance.shape).to(x.dtype)


def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return torch.sort(x, stable=True, dim=dim, descending=descending)


def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> Any:
    return tuple(
        each.narrow(dim, 0, k).contiguous() if x.dim() else each for each in _sort(x, dim, largest)
    )


def _median_along(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    if x.dim() == 0:
        return _sort(x)
    middles = (each.narrow(dim, (x.shape[dim] - 1) // 2, 1) for each in _sort(x, dim))
    peaks = _with_position(torch.amax, x, dim, True)
    results = (a.where(peaks[0].isnan(), b) for a, b in zip(peaks, middles, strict=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in results)


def _median(x: Tensor) -> Tensor:
    return _median_along(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    aten.argmax.default: functools.partial(_position, torch.amax),
    aten.argmin.default: functools.partial(_position, torch.amin),
    aten.max.default: torch.amax,
    aten.max.dim: functools.partial(_with_position, torch.amax),
    aten.mean.default: lambda x, dtype=None: x.mean([], dtype=dtype),
    aten.median.default: _median,
    aten.median.dim: _median_along,
    aten.min.default: torch.amin,
    aten.min.dim: functools.partial(_with_position, torch.amin),
    aten.prod.default: lambda x, dtype=None: x.flatten().prod(0, dtype=dtype),
    aten.sort.default: _sort,
    aten.topk.default: _top,
    aten.var.correction: lambda *args, **options: _variance_and_mean(*args, **options)[0],
    aten.var_mean.correction: _variance_and_mean,
}
