"""Converters for the ATen operators that TVM lacks, or imports with another meaning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from tvm import relax

from tvm_bridge.importing._emitter import Emitter, accumulator, dtype_name, dtype_of, is_empty

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
_SCALED_PRODUCTS = (aten.addmm.default, aten.baddbmm.default)


def _product(emitter: Emitter, node: fx.Node) -> Any:
    a, b = emitter.importer.retrieve_args(node)[-2:]
    dtype = accumulator(dtype_of(a))
    if is_empty(node.all_input_nodes[-1].meta["val"]):
        return emitter.emit(relax.op.zeros(list(map(emitter.size, node.meta["val"].shape)), dtype))
    return emitter.emit(relax.op.matmul(a, b, out_dtype=dtype))


def _scaled_product(emitter: Emitter, node: fx.Node) -> Any:
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    out = emitter.scale(_product(emitter, node), alpha)
    if beta == 0:
        return out
    addend = emitter.cast(emitter.first_argument(node), dtype_of(out))
    return emitter.emit(relax.op.add(out, emitter.scale(addend, beta)))


def _convolution(emitter: Emitter, node: fx.Node) -> Any:
    """TVM's converter accumulates in float32 whatever the operands, so the bias must match."""
    bias = node.args[2]
    if not isinstance(bias, fx.Node):
        return emitter.convert_with_tvm(node)
    original = emitter.values[bias]
    emitter.values[bias] = emitter.cast(original, accumulator(dtype_of(original)))
    out = emitter.convert_with_tvm(node)
    emitter.values[bias] = original
    return out


def _embedding(emitter: Emitter, node: fx.Node) -> Any:
    """A bad index gives NaNs if the table can hold them, where TVM would read out of bounds."""
    table, indices = emitter.importer.retrieve_args(node)[:2]
    rows = emitter.emit(relax.op.take(table, indices, 0, mode="clip"))
    if not node.meta["val"].is_floating_point():
        return rows
    is_valid = _is_in_range(emitter, indices, node.all_input_nodes[0].meta["val"].shape[0])
    return _nan_unless(emitter, emitter.emit(relax.op.expand_dims(is_valid, -1)), rows)


def _gather(emitter: Emitter, node: fx.Node) -> Any:
    """Likewise, among floating values."""
    traced = node.all_input_nodes[0].meta["val"]
    if not traced.is_floating_point() or traced.dim() == 0:
        return emitter.convert_with_tvm(node)
    x, dim, indices = emitter.importer.retrieve_args(node)[:3]
    is_valid = _is_in_range(emitter, indices, traced.shape[dim])
    safe = emitter.emit(relax.op.where(is_valid, indices, relax.const(0, dtype_of(indices))))
    values = emitter.emit(relax.op.gather_elements(x, safe, dim % traced.dim()))
    return _nan_unless(emitter, is_valid, values)


def _is_in_range(emitter: Emitter, indices: Any, size: int | torch.SymInt) -> Any:
    indices, end = emitter.cast(indices, "int64"), emitter.scalar(emitter.size(size))
    return emitter.emit(relax.op.logical_and(indices >= emitter.scalar(0), indices < end))


def _nan_unless(emitter: Emitter, condition: Any, values: Any) -> Any:
    """In float32 at least: TVM's CUDA source for a bfloat16 NaN does not compile."""
    values = emitter.cast(values, accumulator(dtype_of(values)))
    nan = relax.const(math.nan, dtype_of(values))
    return emitter.emit(relax.op.where(condition, values, nan))


def _amax(emitter: Emitter, node: fx.Node) -> Any:
    """TVM has no converter for it. Its maximum passes over NaNs, and starts above -inf."""
    given = list(emitter.importer.retrieve_args(node))
    x, dims, keepdim = given + [None, [], False][len(given) :]
    x, axes = emitter.cast(x, accumulator(dtype_of(x))), list(dims) or None
    peak = emitter.emit(relax.op.max(x, axes, keepdim))
    if not node.meta["val"].is_floating_point():
        return peak

    def is_any(condition: Any) -> Any:
        return emitter.cast(
            emitter.emit(
                relax.op.max(emitter.cast(emitter.emit(condition), "int32"), axes, keepdim)
            ),
            "bool",
        )

    lowest = relax.const(-math.inf, dtype_of(x))
    peak = emitter.emit(relax.op.where(is_any(x > lowest), peak, lowest))
    return _nan_unless(emitter, emitter.emit(relax.op.logical_not(is_any(relax.op.isnan(x)))), peak)


def _clamp(emitter: Emitter, node: fx.Node) -> Any:
    """TVM's converter drops NaNs, and makes an infinity of an absent or dynamic bound."""
    if node.meta["val"].is_floating_point():
        x, out = emitter.first_argument(node), emitter.convert_with_tvm(node)
        x = emitter.cast(x, dtype_of(out))
        return emitter.emit(relax.op.where(emitter.emit(relax.op.isnan(x)), x, out))
    x, *bounds = emitter.importer.retrieve_args(node)
    x = emitter.cast(x, "int64")
    for limit, bound in zip((relax.op.maximum, relax.op.minimum), bounds, strict=False):
        if bound is not None:
            x = emitter.emit(limit(x, emitter.scalar(bound)))
    return x


def _divide(emitter: Emitter, node: fx.Node) -> Any:
    """TVM's converter gives a number its own dtype, which then does not match the tensor's."""
    dtype = accumulator(dtype_name(node.meta["val"].dtype))
    left, right = (
        emitter.cast(emitter.widen(emitter.values[x], x, node), dtype)
        if isinstance(x, fx.Node)
        else relax.const(x, dtype)
        for x in node.args
    )
    mode = node.kwargs.get("rounding_mode")
    if mode == "floor":
        return emitter.emit(relax.op.floor_divide(left, right))
    quotient = emitter.emit(relax.op.divide(left, right))  # Of integers, it is truncated.
    is_whole = mode is None or not node.meta["val"].is_floating_point()
    return quotient if is_whole else emitter.emit(relax.op.trunc(quotient))


def _slice(emitter: Emitter, node: fx.Node) -> Any:
    """A slice of dynamic length, which tracing has shown to be in bounds, needs no clamping."""
    given = list(emitter.importer.retrieve_args(node))
    defaults: list[Any] = [None, 0, 0, None, 1]
    x, dim, start, _, step = given + defaults[len(given) :]
    length, start = node.meta["val"].shape[dim], 0 if start is None else start
    if isinstance(length, int) or not isinstance(start, int) or start < 0 or step != 1:
        return emitter.convert_with_tvm(node)
    end = start + emitter.size(length)
    return emitter.emit(relax.op.strided_slice(x, [dim], [start], [end], assume_inbound=True))


def _select(emitter: Emitter, node: fx.Node) -> Any:
    x, dim, index = emitter.importer.retrieve_args(node)
    if isinstance(index, int):
        index = relax.const(index, "int64")
    elif not isinstance(index.ty, relax.TensorType):
        index = emitter.scalar(index)
    return emitter.emit(relax.op.take(x, index, dim, mode="wrap"))


def _index(emitter: Emitter, node: fx.Node) -> Any:
    """TVM's converter does not count negative indices from the end."""
    x, indices = emitter.importer.retrieve_args(node)
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if any(dtype_of(index) == "bool" for _, index in given):
        raise NotImplementedError("a mask as an index gives a size that depends on data")
    if len(given) > 1:
        return emitter.convert_with_tvm(node)
    ((dim, index),) = given
    return emitter.emit(relax.op.take(x, index, dim, mode="wrap"))


def _silu_backward(emitter: Emitter, node: fx.Node) -> Any:
    """TVM has no converter for it, and torch.export will not decompose it."""
    arguments = emitter.importer.retrieve_args(node)
    grad, x = (emitter.cast(each, accumulator(dtype_of(each))) for each in arguments)
    one, sigmoid = relax.const(1, dtype_of(x)), emitter.emit(relax.op.sigmoid(x))
    return emitter.emit(grad * sigmoid * (one + x * (one - sigmoid)))


def _scalar_tensor(emitter: Emitter, node: fx.Node) -> Any:
    """TVM's converter takes no dynamic size."""
    if isinstance(node.args[0], fx.Node):
        return emitter.scalar(emitter.first_argument(node))
    return emitter.convert_with_tvm(node)


CONVERTERS: dict[Any, Callable[[Emitter, fx.Node], Any]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(_SCALED_PRODUCTS, _scaled_product),
    aten.convolution.default: _convolution,
    aten.silu_backward.default: _silu_backward,
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    aten.amax.default: _amax,
    aten.scalar_tensor.default: _scalar_tensor,
    aten.clamp.default: _clamp,
    aten.div.Tensor_mode: _divide,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.index_select.default: _select,
    aten.index.Tensor: _index,
    # Every result is cast to its traced dtype.
    aten._to_copy.default: Emitter.first_argument,
    aten.clone.default: Emitter.first_argument,
}
