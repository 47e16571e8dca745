"""Matrix products and convolutions, as the Relax operators that TVM's schedules know."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tvm import relax

from tvm_bridge.importing._emitter import Emitter, accumulator, dtype_of, is_empty, shape_of
from tvm_bridge.importing.primitives._pooling import per_dimension
from tvm_bridge.loops.codegen._scalars import like, multiply

aten = torch.ops.aten


def _product(emit: Emitter, out: Tensor, a: Any, b: Any) -> Any:
    if is_empty(shape_of(b)):
        return emit.widen(emit.full(out, 0))
    return emit(relax.op.matmul(a, b, out_dtype=accumulator(dtype_of(a))))


def _scaled_product(
    emit: Emitter, out: Tensor, addend: Any, a: Any, b: Any, beta: float, alpha: float
) -> Any:
    def scale(value: Any, factor: float) -> Any:
        if factor == 1:
            return value
        factor = factor if out.is_floating_point() else int(factor)
        return emit.map(lambda x: multiply(x, like(x, factor)), value)

    product = scale(_product(emit, out, a, b), alpha)
    return emit(relax.op.add(product, scale(emit.widen(addend), beta))) if beta else product


def _convolution(emit: Emitter, out: Tensor, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = options
    rank, lists = out.dim() - 2, (stride, padding, dilation, output_padding)
    stride, padding, dilation, extra = (per_dimension(each, rank) for each in lists)
    if is_transposed:
        # As less padding at the end, because TVM wants `output_padding` below the stride.
        padding += [both - more for both, more in zip(padding, extra, strict=True)]
    convolve = getattr(relax.op.nn, f"conv{rank}d" + "_transpose" * is_transposed)
    dtype = accumulator(dtype_of(x))
    result = emit(
        convolve(x, weight, stride, padding, dilation=dilation, groups=groups, out_dtype=dtype)
    )
    if bias is None:
        return result
    return emit(relax.op.add(result, emit.reshape(emit.widen(bias), [1, -1, *[1] * rank])))


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: _scaled_product,
    aten.baddbmm.default: _scaled_product,
    aten.bmm.default: _product,
    aten.convolution.default: _convolution,
    aten.dot.default: _product,
    aten.mm.default: _product,
    aten.mv.default: _product,
}
