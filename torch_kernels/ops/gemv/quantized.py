"""A linear layer, or one for each expert, over weights that are stored in 4 or 8 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, always, is_differentiating
from torch_kernels.ops._core._batching import is_any_mapped, map_reference, mapped_rows
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.activation import NONE, Activation, activate, activation_code
from torch_kernels.ops.gemm._layer import with_residual
from torch_kernels.ops.gemm.linear import linear_row
from torch_kernels.ops.gemm.matmul import gemm_row
from torch_kernels.ops.gemv.dequantize import GROUP_SIZE, cast_scale, dequantize_row
from torch_kernels.ops.moe.grouped_gemm import grouped_row

# The row's kMostUnpackedRows. Past these, a product first writes the weight out in x's dtype.
MOST_UNPACKED_ROWS = 256
# The positions of the op's parameters.
_X, _SCALE, _BIAS, _RESIDUAL, _OFFSETS, _ACTIVATION = 0, 2, 5, 6, 7, 8
_DEFAULTS = None, None, None, None, GROUP_SIZE, None, None, None, NONE


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    group_size: int = GROUP_SIZE,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """`linear` over `dequantize(weight, scale, zero_point)`, which it keeps for no gradient.

    Args:
        x: `(..., in)`, or with `offsets` `(tokens, in)`.
        weight: As for `dequantize`.
        scale: Likewise, with x's dtype as the result's.
        zero_point: Likewise.
        group_size: Likewise.
        bias: `(out,)`, or with `offsets` also `(experts, out)`.
        activation: As in `linear`.
        residual: As in `linear`. Experts take none.
        offsets: The end row of each expert, as in `grouped_gemm`.
    """
    code = activation_code("quantized_linear", activation)
    out: Tensor = _row.op(x, weight, scale, zero_point, group_size, bias, residual, offsets, code)
    return out


def _over_plain_weights(
    dense: Callable[..., Tensor], grouped: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    def product(*args: Any) -> Tensor:
        x, *stored, bias, residual, offsets, activation = _complete(args)
        weight = dequantize_row.reference(*stored, x.dtype)
        if offsets is None:
            return dense(x, weight, bias, residual, activation)
        return grouped(x, weight.mT, offsets, bias, activation)

    return product


def _complete(args: Sequence[Any]) -> tuple[Any, ...]:
    return *args, *_DEFAULTS[len(args) :]


def _fake(*args: Any) -> Tensor:
    x, weight, *_, residual, _, _ = _complete(args)
    depth = weight.shape[-1] * (2 if weight.dtype == torch.uint8 else 1)
    if x.shape[-1:] != (depth,):
        raise RuntimeError(
            f"quantized_linear: x has shape {list(x.shape)}, but the weight has {depth} inputs"
        )
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    out: Tensor = x.new_empty(*x.shape[:-1], weight.shape[-2], dtype=dtype)
    return out


def _divert(keyset: DispatchKeySet, *given: Any) -> Tensor | None:
    """Leaves to the derivative a product with frozen scales, and no activation."""
    if not is_differentiating(*given):
        return None
    args = _complete(given)
    trains_experts = args[_OFFSETS] is not None and is_differentiating(args[_BIAS])
    if args[_SCALE].requires_grad or trains_experts:
        return _over_plain_weights(linear_row.op, grouped_row.op)(*args)
    if args[_ACTIVATION] == NONE:
        return None
    product = _row.op(*args[:_RESIDUAL], None, args[_OFFSETS])
    return with_residual(activate(product, args[_ACTIVATION]), args[_RESIDUAL])


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    x, weight, scale, zero_point, group_size, _, _, offsets, _ = _complete(args)
    ctx.save_for_backward(weight, scale, zero_point, offsets)
    ctx.problem = group_size, x.dtype
    return _row.redispatch(keyset, *args)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    grad_x = None
    if needs[_X]:
        *stored, offsets = ctx.saved_tensors
        weight = dequantize_row.op(*stored, *ctx.problem)
        operands = grad.to(weight.dtype), weight
        grad_x = gemm_row.op(*operands) if offsets is None else grouped_row.op(*operands, offsets)
    added = (grad if needs[position] else None for position in (_BIAS, _RESIDUAL))
    return grad_x, None, None, None, None, *added


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    x, weight, scale, zero_point, group_size, bias, *rest = _complete(args)
    scale = cast_scale(cast, weight, scale)
    return cast(x), weight, scale, zero_point, group_size, cast(bias), *rest


def _vmap(info: Any, dims: Sequence[int | None], x: Tensor, *rest: Any) -> tuple[Any, Any]:
    if is_any_mapped(dims[1:]) or _complete((x, *rest))[_OFFSETS] is not None:
        return map_reference(_row, info, dims, x, *rest)
    return _row.op(mapped_rows("quantized_linear", x, dims[0], info.batch_size), *rest), 0


_row = NativeRow(
    "quantized_linear",
    _over_plain_weights(linear_row.reference, grouped_row.reference),
    _over_plain_weights(linear_row.fallback, grouped_row.fallback),
    # Inductor would keep the dequantised weights for the backward pass.
    is_opaque=True,
)
register(
    _row,
    derivative=Derivative(_forward, _backward, always),
    autocast=_autocast,
    vmap=_vmap,
    fake=_fake,
    divert=_divert,
)


@sharding_rule("quantized_linear")
def _quantized_linear_rule(*args: Any) -> Rule:
    args = _complete(args)
    if args[_OFFSETS] is not None:
        return Rule()
    out = *row_labels(args[_X]), None
    inputs = [out, *[()] * (_RESIDUAL - 1), broadcast_labels(args[_RESIDUAL], out)]
    return Rule(inputs, [out], row_labels(args[_X]))
