"""Operators that create tensors, or move elements to places that the shapes decide."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax, tirx

from tvm_bridge.importing._emitter import (
    Emitter,
    accumulator,
    dtype_name,
    dtype_of,
    index,
    is_empty,
    shape_of,
)
from tvm_bridge.loops.codegen._arithmetic import number
from tvm_bridge.loops.codegen._scalars import convert, multiply

aten = torch.ops.aten


def _same(emit: Emitter, out: Tensor, x: Any, *_: Any) -> Any:
    return x


def _reshape(emit: Emitter, out: Tensor, x: Any, *_: Any) -> Any:
    return emit.reshape(x, out.shape)


def _unsqueeze(emit: Emitter, out: Tensor, x: Any, dim: int) -> Any:
    return emit(relax.op.expand_dims(x, dim))


def _expand(emit: Emitter, out: Tensor, x: Any, *_: Any) -> Any:
    shape = emit.sizes(out.shape)
    is_same = tvm_ffi.structural_equal(relax.ShapeExpr(shape), x.ty.shape)
    return x if is_same else emit(relax.op.broadcast_to(x, shape))


def _permute(emit: Emitter, out: Tensor, x: Any, dims: Sequence[int]) -> Any:
    return emit(relax.op.permute_dims(x, list(dims))) if dims else x


def _cat(emit: Emitter, out: Tensor, tensors: Sequence[Any], dim: int) -> Any:
    dtype = dtype_name(out.dtype) if "float8" not in str(out.dtype) else "float32"
    parts = [emit.cast(x, dtype) for x in tensors if not is_empty(shape_of(x))]
    return parts[0] if len(parts) == 1 else emit(relax.op.concat(parts, dim))


def _arange(emit: Emitter, out: Tensor, start: Any, end: Any, step: Any, *_: Any) -> Any:
    dtype = "float64" if isinstance(start, float) or isinstance(step, float) else "int64"

    def element(at: list[Any], *given: Any) -> Any:
        first, stride = (
            number(x, dtype) if isinstance(x, int | float) else convert(x, dtype) for x in given
        )
        return first + multiply(convert(at[0], dtype), stride)

    return emit.compute(out.shape, element, start, step)


def _from_the_front(emit: Emitter, position: Any, size: Any) -> Any:
    """A position that may count from the end."""
    if statically_known_true(position >= 0):
        return emit.size(position)
    position = emit.size(position)
    return tirx.if_then_else(position < 0, tirx.max(position + size, index(0)), position)


def _slice(emit: Emitter, out: Tensor, x: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    def element(at: list[Any], x: Any, first: Any, step: Any) -> Any:
        at[dim] = first + at[dim] * step
        return x(*at)

    first = _from_the_front(emit, 0 if start is None else start, shape_of(x)[dim])
    return emit.compute(out.shape, element, x, first, step)


def _select(emit: Emitter, out: Tensor, x: Any, dim: int, position: Any) -> Any:
    dim %= out.dim() + 1
    position = _from_the_front(emit, position, shape_of(x)[dim])
    return emit.compute(out.shape, lambda at, x, i: x(*at[:dim], i, *at[dim:]), x, position)


def _slice_scatter(
    emit: Emitter, out: Tensor, x: Any, part: Any, dim: int, start: Any, end: Any, step: int
) -> Any:
    def element(at: list[Any], x: Any, part: Any, first: Any) -> Any:
        offset, inner = at[dim] - first, list(at)
        inner[dim] = offset // step
        is_new = tirx.all(offset >= 0, offset < part.shape[dim] * step, offset % step == 0)
        return tirx.if_then_else(is_new, part(*inner), x(*at))

    if is_empty(shape_of(part)):
        return x
    first = _from_the_front(emit, 0 if start is None else start, shape_of(x)[dim])
    return emit.compute(out.shape, element, x, emit.cast(part, dtype_of(x)), first)


def _pad(emit: Emitter, out: Tensor, x: Any, pads: Sequence[Any], value: float) -> Any:
    dtype = accumulator(dtype_of(x))
    filling = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)

    def element(at: list[Any], x: Any, *leading: Any) -> Any:
        inside = [tirx.const(True, "bool")]
        for dim, before in enumerate(leading, 1):
            at[-dim] -= before
            inside += [at[-dim] >= 0, at[-dim] < x.shape[-dim]]
        outside = number(filling.to(out.dtype).item(), dtype)
        return tirx.if_then_else(tirx.all(*inside), convert(x(*at), dtype), outside)

    if is_empty(shape_of(x)):
        return emit.full(out, value)
    return emit.compute(out.shape, element, x, *pads[::2])


def _flip(emit: Emitter, out: Tensor, x: Any, dims: Sequence[int]) -> Any:
    def element(at: list[Any], x: Any) -> Any:
        for dim in dims if at else ():
            at[dim] = x.shape[dim] - 1 - at[dim]
        return x(*at)

    return emit.compute(out.shape, element, x)


def _repeat(emit: Emitter, out: Tensor, x: Any, counts: Sequence[Any]) -> Any:
    def element(at: list[Any], x: Any) -> Any:
        return x(*(i % size for i, size in zip(at[len(at) - x.ndim :], x.shape, strict=True)))

    return emit.compute(out.shape, element, x)


def _diagonal(emit: Emitter, out: Tensor, x: Any, offset: int, *dims: int) -> Any:
    def element(at: list[Any], x: Any) -> Any:
        *others, step = at
        places = step + max(-offset, 0), step + max(offset, 0)
        for dim, place in sorted(zip((dim % x.ndim for dim in dims), places, strict=True)):
            others.insert(dim, place)
        return x(*others)

    return emit.compute(out.shape, element, x)


def _unfold(emit: Emitter, out: Tensor, x: Any, dim: int, size: Any, step: Any) -> Any:
    def element(at: list[Any], x: Any, step: Any) -> Any:
        *outer, inner = at
        if outer:
            outer[dim] = outer[dim] * step + inner
        return x(*outer)

    return emit.compute(out.shape, element, x, step)


def _as_strided(
    emit: Emitter, out: Tensor, x: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any
) -> Any:
    """TVM's tensors have no strides, so the memory is laid out again as it was traced."""
    traced = emit.node.all_input_nodes[0].meta["val"]
    order = list(traced.dim_order())
    first = 0 if offset is None else offset - traced.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    is_inside = statically_known_true(first >= 0) and statically_known_true(last < traced.numel())
    if not is_inside or not traced.permute(order).is_contiguous():
        raise NotImplementedError("it may read memory that is not its input's")

    def element(at: list[Any], memory: Any, first: Any, *strides: Any) -> Any:
        return memory(sum(map(math.prod, zip(at, strides, strict=True)), first))

    memory = emit.reshape(_permute(emit, out, x, order), [traced.numel()])
    return emit.compute(out.shape, element, memory, *emit.sizes([first, *strides]))


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten._to_copy.default: _same,
    aten.alias.default: _same,
    aten.arange.start_step: _arange,
    aten.as_strided.default: _as_strided,
    aten.cat.default: _cat,
    aten.clone.default: _same,
    aten.constant_pad_nd.default: _pad,
    aten.diagonal.default: _diagonal,
    aten.expand.default: _expand,
    aten.flip.default: _flip,
    aten.full.default: lambda emit, out, shape, value, *_: emit.full(out, value),
    aten.full_like.default: lambda emit, out, x, value, *_: emit.full(out, value),
    aten.permute.default: _permute,
    aten.repeat.default: _repeat,
    aten.scalar_tensor.default: lambda emit, out, value, *_: emit.full(out, value),
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.slice_scatter.default: _slice_scatter,
    aten.squeeze.dims: _reshape,
    aten.unfold.default: _unfold,
    aten.unsqueeze.default: _unsqueeze,
    aten.view.default: _reshape,
}
