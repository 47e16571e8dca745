"""Sorts and scans. They work on the rows of a matrix, for which TVM has kernels at any size."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tvm import relax, tirx

from tvm_bridge.importing._emitter import Emitter, dtype_name, shape_of
from tvm_bridge.loops.codegen._scalars import is_float, is_nan, less, like, negate

aten = torch.ops.aten

# The usual NaN of each width. TVM rounds some others to a bfloat16 zero.
_NAN_BITS = {32: 0x7FC << 20, 64: 0x7FF8 << 48}


def to_key(x: Any, *, is_nan_largest: bool = True) -> Any:
    """An integer that is ordered as `x` is."""
    if not is_float(x):
        return x
    bits = x.ty.dtype.bits
    size = tirx.reinterpret(f"int{bits}", tirx.abs(x))
    nan = like(size, _NAN_BITS[bits] * (1 if is_nan_largest else -1))
    return tirx.Select(is_nan(x), nan, tirx.Select(less(x, like(x, 0)), negate(size), size))


def from_key(key: Any, dtype: str) -> Any:
    if "float" not in dtype:
        return key
    size = tirx.reinterpret(dtype, tirx.abs(key))
    return tirx.Select(key < 0, negate(size), size)


def _along_rows(emit: Emitter, x: Any, dim: int, function: Callable[[Any], Any]) -> Any:
    x = x if shape_of(x) else emit.reshape(x, [1])
    order = list(range(len(shape_of(x))))
    order[dim], order[-1] = order[-1], order[dim]
    x = emit(relax.op.permute_dims(x, order))
    *outer, length = shape = shape_of(x)
    rows = function(emit.reshape(x, [math.prod(outer), length]))
    return emit(relax.op.permute_dims(emit.reshape(rows, shape), order))


def _sort(
    emit: Emitter, out: Sequence[Tensor], x: Any, stable: bool, dim: int, descending: bool
) -> list[Any]:
    """Always stable."""

    def key(x: Any) -> Any:
        return -1 - to_key(x) if descending else to_key(x)

    def element(at: list[Any], x: Any, order: Any) -> Any:
        at[dim] = order(*at)
        return x(*at)

    keys = emit.map(key, emit.widen(x))
    order = _along_rows(emit, keys, dim, lambda x: emit(relax.op.argsort(x, 1, dtype="int64")))
    return [emit.compute(out[0].shape, element, x, order) if shape_of(x) else x, order]


def _scan(scan: Callable[..., Any], emit: Emitter, out: Tensor, x: Any, dim: int, _: Any) -> Any:
    def of_rows(rows: Any) -> Any:
        return emit(scan(emit.widen_for_sum(rows, shape_of(rows)[1]), 1))

    return _along_rows(emit, emit.cast(x, dtype_name(out.dtype)), dim, of_rows)


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten.cumprod.default: functools.partial(_scan, relax.op.cumprod),
    aten.cumsum.default: functools.partial(_scan, relax.op.cumsum),
    aten.sort.stable: _sort,
}
