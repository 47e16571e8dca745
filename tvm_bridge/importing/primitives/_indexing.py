"""Operators that read where a tensor says. A bad index is reported, and the nearest one is read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tvm import relax, tirx

from torch_kernels.rewrite.padding._own_counts import prefix
from tvm_bridge.importing._emitter import Emitter, broadcast, dtype_of, index, is_empty, shape_of
from tvm_bridge.loops.codegen._scalars import convert
from tvm_bridge.runtime._checks import PREFIX_SHAPE

aten = torch.ops.aten


def _check(emit: Emitter, indices: Any, size: Any, *, wraps: bool = False) -> None:
    if is_empty([size]):
        raise IndexError("it indexes an empty dimension")
    emit.require(
        indices,
        lambda x, size: tirx.all(x >= (-size if wraps else 0), x < size),
        IndexError,
        "index {value} is out of bounds for size {size}",
        size,
    )


def _inside(position: Any, size: Any, *, wraps: bool = False) -> Any:
    position = convert(position, "int64")
    position = tirx.Select(position < 0, position + size, position) if wraps else position
    return tirx.min(tirx.max(position, index(0)), size - 1)


def _index(is_checked: bool, emit: Emitter, out: Tensor, x: Any, indices: Sequence[Any]) -> Any:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    if any(dtype_of(each) in ("bool", "uint8") for each in given.values()):
        raise NotImplementedError("a mask as an index gives a size that depends on data")
    for dim, each in given.items() if is_checked else ():
        _check(emit, each, shape_of(x)[dim], wraps=True)
    # The indices' common shape stands in their place if they are adjacent, and otherwise first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    common = slice(first, first + max(len(shape_of(each)) for each in given.values()))

    def element(at: list[Any], x: Any, *tensors: Any) -> Any:
        source = at[:first] + at[common.stop :]
        for dim, each in zip(given, tensors, strict=True):
            position = broadcast(each, at[common], list(out.shape[common]))
            source.insert(dim, _inside(position, x.shape[dim], wraps=True))
        return x(*source)

    return emit.compute(out.shape, element, x, *given.values())


def _take(emit: Emitter, x: Any, dim: int, indices: Any) -> Any:
    shape, count = shape_of(x), len(shape_of(indices))
    _check(emit, indices, shape[dim])

    def element(at: list[Any], x: Any, indices: Any) -> Any:
        position = _inside(indices(*at[dim : dim + count]), x.shape[dim])
        return x(*at[:dim], position, *at[dim + count :])

    return emit.compute([*shape[:dim], *shape_of(indices), *shape[dim + 1 :]], element, x, indices)


def _at_least_1d(emit: Emitter, x: Any) -> Any:
    return x if shape_of(x) else emit.reshape(x, [1])


def _index_select(emit: Emitter, out: Tensor, x: Any, dim: int, indices: Any) -> Any:
    return _take(emit, _at_least_1d(emit, x), dim % max(out.dim(), 1), indices)


def _gather(emit: Emitter, out: Tensor, x: Any, dim: int, indices: Any, *_: Any) -> Any:
    def element(at: list[Any], x: Any, indices: Any) -> Any:
        at[dim] = _inside(indices(*at), x.shape[dim])
        return x(*at)

    x, indices = _at_least_1d(emit, x), _at_least_1d(emit, indices)
    _check(emit, indices, shape_of(x)[dim])
    return emit.compute(shape_of(indices), element, x, indices)


def _assert(emit: Emitter, out: None, condition: Any, message: str = "an assertion failed") -> None:
    if isinstance(condition, torch.SymBool):
        condition = emit.compute([], lambda _, holds: holds, emit.size(condition))
    text = message.replace("{", "{{").replace("}", "}}")
    emit.require(emit.cast(condition, "bool"), lambda x, _: x != 0, RuntimeError, text)


def _prefix(emit: Emitter, out: Tensor, x: Any, count: Any) -> Any:
    vector = relax.TensorType(ndim=1, dtype=dtype_of(x))
    sizes = emit(relax.call_pure_packed(PREFIX_SHAPE, x, count, ty_args=relax.ShapeType(ndim=1)))
    # TVM's plan of memory knows that this function gives a view, and would not of any other.
    view = relax.call_pure_packed("vm.builtin.reshape", x, sizes, ty_args=vector)
    return emit.builder.match_cast(view, emit.type_of(out))


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten._assert_async: _assert,
    aten._assert_scalar.default: _assert,
    # What decompositions use for indices that they have computed.
    aten._unsafe_index.Tensor: functools.partial(_index, False),
    aten.embedding.default: lambda emit, out, table, indices, *_: _take(emit, table, 0, indices),
    aten.gather.default: _gather,
    aten.index.Tensor: functools.partial(_index, True),
    aten.index_select.default: _index_select,
    prefix: _prefix,
}
