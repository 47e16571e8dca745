"""Operators that write where a tensor says, in terms of two kernels of our own.

Those take the writes along a dimension in order, so the last one wins, and sums are repeatable.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tvm_bridge.loops._kernel import kernel

aten = torch.ops.aten


@kernel
def _put(x: Any, places: Any, values: Any, out: Any) -> None:
    for outer in range(x.shape[0]):
        for place in range(x.shape[1]):
            for inner in range(x.shape[2]):
                out[outer, place, inner] = x[outer, place, inner]
    for outer in range(x.shape[0]):
        for inner in range(x.shape[2]):
            for step in range(places.shape[1]):
                out[outer, places[outer, step, inner], inner] = values[outer, step, inner]


@kernel
def _add(x: Any, places: Any, values: Any, out: Any) -> None:
    for outer in range(x.shape[0]):
        for place in range(x.shape[1]):
            for inner in range(x.shape[2]):
                out[outer, place, inner] = x[outer, place, inner]
    for outer in range(x.shape[0]):
        for inner in range(x.shape[2]):
            for step in range(places.shape[1]):
                out[outer, places[outer, step, inner], inner] += values[outer, step, inner]


_PUT = _put.as_op("tvm_bridge_importing::put", lambda x, places, values: x)
_ADD = _add.as_op("tvm_bridge_importing::add", lambda x, places, values: x)


def _checked(indices: Tensor, size: int, *, wraps: bool = False) -> Tensor:
    """The same indices, by a lookup that makes the model raise for a bad one."""
    valid = torch.arange(size, device=indices.device)
    return valid[indices] if wraps else valid.gather(0, indices.flatten()).view(indices.shape)


def _write(x: Tensor, dims: slice, places: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`places` count through `dims`, and have the shape of `values`."""
    if not values.numel():
        return x.clone()
    outer, inner = math.prod(x.shape[: dims.start]), math.prod(x.shape[dims.stop :])
    operands = (each.reshape(outer, -1, inner) for each in (x, places, values.to(x.dtype)))
    out: Tensor = (_ADD if accumulate else _PUT)(*operands)
    return out.view(x.shape)


def _scatter(x: Tensor, dim: int, indices: Tensor, source: Any, accumulate: bool = False) -> Tensor:
    if not indices.numel():
        return x.clone()
    source = source if isinstance(source, Tensor) else x.new_full(indices.shape, source)
    whole, indices, source = torch.atleast_1d(x, indices, source)
    dim, parts = dim % whole.dim(), {}
    for each, size in enumerate(indices.shape):
        source = source.narrow(each, 0, size)
        if each != dim and not statically_known_true(size == whole.shape[each]):
            parts[each], whole = whole, whole.narrow(each, 0, size)
    out = _write(
        whole, slice(dim, dim + 1), _checked(indices, whole.shape[dim]), source, accumulate
    )
    for each, around in reversed(parts.items()):
        out = around.slice_scatter(out, each, 0, indices.shape[each])
    return out.view(x.shape)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    dims = slice(min(given), max(given) + 1)
    if any(each.dtype in (torch.bool, torch.uint8) for each in given.values()):
        mask = given[dims.start].bool()
        rest = x.dim() - dims.start - mask.dim()
        if len(given) > 1 or (values.dim() > rest and values.numel() > 1):
            return NotImplemented  # The values' places depend on data.
        values = values.to(x.dtype).reshape(values.shape if values.dim() <= rest else [])
        mask = mask.view([*mask.shape, *[1] * rest])
        return torch.where(mask, x + values if accumulate else values, x)
    if dims.stop - dims.start > len(given):
        front = list(range(len(given)))
        moved = _index_put(x.movedim(list(given), front), [*given.values()], values, accumulate)
        return moved.movedim(front, list(given)).contiguous()
    places: Any = 0
    for dim, each in given.items():
        places = places * x.shape[dim] + _checked(each, x.shape[dim], wraps=True)
    shape = *x.shape[: dims.start], *places.shape, *x.shape[dims.stop :]
    places = places.view([*places.shape, *[1] * (x.dim() - dims.stop)]).expand(shape)
    values = values.view(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)
    return _write(x, dims, places, values, accumulate)


def _index_write(
    accumulate: bool, x: Tensor, dim: int, indices: Tensor, source: Tensor, *, alpha: Any = 1
) -> Tensor:
    """Unlike `index_put`, these refuse a negative index."""
    source = torch.atleast_1d(source if alpha == 1 else source * alpha)
    spread = indices.view(-1, *[1] * (~dim % source.dim())).expand(source.shape)
    return _scatter(x, dim, spread, source, accumulate)


def _one_hot(indices: Tensor, classes: int = -1) -> Tensor:
    if classes == -1:
        raise NotImplementedError("TVM cannot import aten.one_hot without num_classes")
    columns = torch.arange(classes, device=indices.device)
    return (_checked(indices, classes).unsqueeze(-1) == columns).long()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._unsafe_index_put.default: _index_put,
    aten.index_add.default: functools.partial(_index_write, True),
    aten.index_copy.default: functools.partial(_index_write, False),
    aten.index_put.default: _index_put,
    aten.one_hot.default: _one_hot,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.scatter_add.default: functools.partial(_scatter, accumulate=True),
}
