"""Operators that reduce whole dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tvm import relax

from tvm_bridge.importing._emitter import Emitter, dtype_name, dtype_of, is_empty, shape_of
from tvm_bridge.importing.primitives._ordering import from_key, to_key

aten = torch.ops.aten


def _accumulate(
    reduce: Callable[..., Any],
    of_nothing: float,
    emit: Emitter,
    out: Tensor,
    x: Any,
    dims: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
) -> Any:
    shape = shape_of(x)
    if is_empty(shape):
        return emit.full(out, of_nothing)
    x = emit.cast(x, dtype_name(out.dtype))
    if not shape:
        return x
    axes = list(dims or range(len(shape)))
    x = emit.widen_for_sum(x, math.prod(shape[axis] for axis in axes))
    return emit(reduce(x, axes, keepdim))


def _product(emit: Emitter, out: Tensor, x: Any, dim: int, *options: Any) -> Any:
    return _accumulate(relax.op.prod, 1, emit, out, x, [dim], *options)


def _extreme(
    is_largest: bool, emit: Emitter, out: Tensor, x: Any, dims: Sequence[int], keepdim: bool
) -> Any:
    """Of integer keys, because TVM's maximum of floats passes over NaN, and starts above -inf."""
    if not shape_of(x):
        return x
    x = emit.widen(x)
    keys = emit.map(functools.partial(to_key, is_nan_largest=is_largest), x)
    peak = emit((relax.op.max if is_largest else relax.op.min)(keys, list(dims) or None, keepdim))
    return emit.map(functools.partial(from_key, dtype=dtype_of(x)), peak)


def _softmax(op: Callable[..., Any], emit: Emitter, out: Tensor, x: Any, dim: int, _: bool) -> Any:
    return emit(op(emit.widen(x if shape_of(x) else emit.reshape(x, [1])), dim))


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten._log_softmax.default: functools.partial(_softmax, relax.op.nn.log_softmax),
    aten._softmax.default: functools.partial(_softmax, relax.op.nn.softmax),
    aten.amax.default: functools.partial(_extreme, True),
    aten.amin.default: functools.partial(_extreme, False),
    aten.mean.dim: functools.partial(_accumulate, relax.op.mean, math.nan),
    aten.prod.dim_int: _product,
    aten.sum.dim_IntList: functools.partial(_accumulate, relax.op.sum, 0),
}
