"""Operators that reduce windows of the last dimensions."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tvm import te, tirx

from tvm_bridge.importing._emitter import Emitter, dtype_of, index, shape_of
from tvm_bridge.loops.codegen._scalars import convert, divide, like, maximum

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class _Sliding:
    """The windows along one dimension, which has `length` elements and `count` windows."""

    size: int
    stride: int
    padding: int
    dilation: int = 1

    def steps(self, length: Any, count: Any) -> Any:
        return index(self.size)

    def span(self, position: Any, length: Any, count: Any) -> tuple[Any, Any]:
        start = position * self.stride - self.padding
        return start, start + self.size * self.dilation


class _Adaptive:
    padding, dilation = 0, 1

    def steps(self, length: Any, count: Any) -> Any:
        return tirx.if_then_else(length % count == 0, length // count, length // count + 2)

    def span(self, position: Any, length: Any, count: Any) -> tuple[Any, Any]:
        return position * length // count, ((position + 1) * length + count - 1) // count


_Windows = Sequence[_Sliding | _Adaptive]


def per_dimension(values: Sequence[Any], rank: int) -> list[Any]:
    """One value may stand for all."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def _sliding(rank: int, size: Any, stride: Any, *others: Any) -> _Windows:
    options = (per_dimension(each, rank) for each in (size, stride or size, *others))
    return [_Sliding(*each) for each in zip(*options, strict=True)]


def _reduce(
    emit: Emitter, out: Tensor, x: Any, windows: _Windows, combine: Any, neutral: float
) -> Any:
    def element(at: list[Any], x: Any, *counts: Any) -> Any:
        axes: list[Any] = []
        inside = []
        for dim, (window, count) in enumerate(zip(windows, counts, strict=True), -len(windows)):
            length = x.shape[dim]
            axes.append(te.reduce_axis((index(0), window.steps(length, count)), f"k{len(axes)}"))
            start, end = window.span(at[dim], length, count)
            at[dim] = start + axes[-1].var * window.dilation
            inside += [at[dim] >= 0, at[dim] < end, at[dim] < length]
        padding = like(x(*at), neutral)
        reducer = te.comm_reducer(combine, lambda _: padding)
        return reducer(tirx.if_then_else(tirx.all(*inside), x(*at), padding), axis=axes)

    return emit.compute(out.shape, element, x, *emit.sizes(out.shape[-len(windows) :]))


def _max_pool(rank: int, emit: Emitter, outs: Sequence[Tensor], x: Any, *options: Any) -> list[Any]:
    x, windows = emit.widen(x), _sliding(rank, *options[:4])
    least = -math.inf if outs[0].is_floating_point() else torch.iinfo(outs[0].dtype).min
    return [_reduce(emit, outs[0], x, windows, maximum, least)]


def _average(
    emit: Emitter, out: Tensor, x: Any, windows: _Windows, counts_padding: bool, divisor: int | None
) -> Any:
    def element(at: list[Any], sums: Any, *lengths: Any) -> Any:
        terms = index(1)
        for dim, (window, length) in enumerate(zip(windows, lengths, strict=True), -len(windows)):
            start, end = window.span(at[dim], length, sums.shape[dim])
            margin = index(window.padding if counts_padding else 0)
            terms *= tirx.min(end, length + margin) - tirx.max(start, -margin)
        return divide(sums(*at), convert(index(divisor) if divisor else terms, dtype_of(wide)))

    wide = emit.widen(x)
    sums = _reduce(emit, out, wide, windows, lambda a, b: a + b, 0)
    return emit.compute(out.shape, element, sums, *shape_of(x)[-len(windows) :])


def _average_pool(rank: int, emit: Emitter, out: Tensor, x: Any, *options: Any) -> Any:
    size, stride, padding, _, counts_padding, divisor = options
    return _average(emit, out, x, _sliding(rank, size, stride, padding), counts_padding, divisor)


def _adaptive_pool(emit: Emitter, out: Tensor, x: Any, sizes: Sequence[Any]) -> Any:
    return _average(emit, out, x, [_Adaptive()] * len(sizes), False, None)


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten._adaptive_avg_pool2d.default: _adaptive_pool,
    aten._adaptive_avg_pool3d.default: _adaptive_pool,
    aten.avg_pool2d.default: functools.partial(_average_pool, 2),
    aten.avg_pool3d.default: functools.partial(_average_pool, 3),
    aten.max_pool2d_with_indices.default: functools.partial(_max_pool, 2),
    aten.max_pool3d_with_indices.default: functools.partial(_max_pool, 3),
}
