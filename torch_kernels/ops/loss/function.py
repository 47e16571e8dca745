"""A language model's output head and its cross entropy, without ever holding all the logits."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, always, differentiate_reference
from torch_kernels.ops._core._batching import batch_first, is_any_mapped, map_reference, mapped_rows
from torch_kernels.ops._core._registration import Cast, register, register_backward
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import map_shards, pointwise_rule, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.gemm._layer import is_transposed
from torch_kernels.ops.loss._chunked import chunked_gradients, chunked_loss
from torch_kernels.ops.loss._cross_entropy import (
    MEAN,
    NO_REDUCTION,
    SUM,
    gradients_reference,
    is_counted,
    loss_reference,
    wide_dtype,
)

Reduction = Literal["none", "mean", "sum"]

_REDUCTIONS = {"none": NO_REDUCTION, "mean": MEAN, "sum": SUM}


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The cross entropy of the logits `x @ weight.T + bias`, whose last dimension is the classes.

    Args:
        x: The input, `(..., in_features)`. The weight and the bias have its dtype.
        weight: `(classes, in_features)`.
        target: Each row's class, `(...)`, as int64, int32 or uint8.
        bias: `(classes,)`.
        ignore_index: Rows with this target add nothing to the loss, the count or the gradients.
        reduction: `"mean"` or `"sum"`, which form the gradients in the forward pass if any are
            required, or `"none"`, which gives each row's loss and computes the logits twice.
        label_smoothing: From 0 to 1, as for `torch.nn.functional.cross_entropy`.
        out_dtype: x's dtype or float32. By default x's, and under autocast float32.
    """
    code = reduction_code("linear_cross_entropy", reduction)
    out: Tensor = _loss.op(x, weight, target, bias, ignore_index, code, label_smoothing, out_dtype)
    return out


def reduction_code(op_name: str, reduction: Reduction) -> int:
    """The integer that schemas take for a reduction's name."""
    if reduction not in _REDUCTIONS:
        choices = ", ".join(map(repr, _REDUCTIONS))
        raise ValueError(f"{op_name}: reduction is {reduction!r}, but must be one of {choices}")
    return _REDUCTIONS[reduction]


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Any:
    operands = x, weight, target, bias
    ctx.options = options = ignore_index, reduction, label_smoothing, out_dtype
    if reduction == NO_REDUCTION:
        ctx.save_for_backward(*operands)
        return _loss.redispatch(keyset, *operands, *options)

    # A scalar's incoming gradient only scales the others, so they are formed while the logits last.
    needs = ctx.needs_input_grad
    wanted = needs[1], needs[2], bias is not None and needs[4]
    loss, *gradients = _gradients.redispatch(
        keyset, *operands, None, *options, *wanted, is_transposed(weight.stride())
    )
    ctx.save_for_backward(*operands, *gradients)
    return loss


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    x, weight, target, bias, *gradients = ctx.saved_tensors
    if torch.is_grad_enabled():
        args = x, weight, target, bias, *ctx.options
        return differentiate_reference(loss_reference, args, needs, grad)

    ignore_index, reduction, label_smoothing, _ = ctx.options
    wanted = needs[0], needs[1], needs[3]
    scale = None
    if reduction == NO_REDUCTION:
        options = ignore_index, SUM, label_smoothing, None
        _, *gradients = _gradients.op(
            x, weight, target, bias, grad, *options, *wanted, is_transposed(weight.stride())
        )
    else:
        # Rounding only after scaling keeps small float16 gradients under a loss scale.
        scale = grad.to(wide_dtype(x))
        if reduction == MEAN:
            scale = scale / is_counted(target, ignore_index).sum().clamp(min=1)

    grad_x, grad_weight, grad_bias = (
        _finish(gradient, scale, x.dtype) if need else None
        for gradient, need in zip(gradients, wanted, strict=True)
    )
    return grad_x, grad_weight, None, grad_bias


def _finish(gradient: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is not None or gradient.dtype != dtype:
        gradient = _scale_and_round.op(gradient, scale, dtype)
    return gradient


def _autocast(
    cast: Cast,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    options = ignore_index, reduction, label_smoothing, out_dtype or wide_dtype(x)
    return cast(x), cast(weight), target, cast(bias), *options


def _vmap(
    info: Any,
    dims: Sequence[int | None],
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Any, int]:
    x_dim, weight_dim, target_dim, bias_dim = operand_dims = (*dims, None)[:4]
    if is_any_mapped((weight_dim, bias_dim)):
        options = ignore_index, reduction, label_smoothing, out_dtype
        dims = *operand_dims, *[None] * len(options)
        return map_reference(_loss, info, dims, x, weight, target, bias, *options)

    x = mapped_rows("linear_cross_entropy", x, x_dim, info.batch_size)
    target = batch_first(target, target_dim, info.batch_size)
    options = ignore_index, NO_REDUCTION, label_smoothing, wide_dtype(x)
    losses = _loss.op(x, weight, target, bias, *options)
    if reduction != NO_REDUCTION:
        losses = losses.unsqueeze(-1).flatten(1).sum(1)
    if reduction == MEAN:
        losses = losses / is_counted(target, ignore_index).unsqueeze(-1).flatten(1).sum(1)
    return losses.to(out_dtype or x.dtype), 0


def _scale_reference(values: Tensor, scale: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    return (values * (1 if scale is None else scale)).to(dtype or values.dtype)


_loss = NativeRow("linear_cross_entropy", loss_reference, chunked_loss, is_opaque=True)
register(_loss, derivative=Derivative(_forward, _backward, always), autocast=_autocast, vmap=_vmap)

_gradients = NativeRow("_linear_cross_entropy_gradients", gradients_reference, chunked_gradients)
register_backward(_gradients)

_scale_and_round = NativeRow("_scale_and_round", _scale_reference)
register_backward(_scale_and_round)


@sharding_rule("linear_cross_entropy")
def _loss_rule(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Rule:
    def mean_of_sums() -> Tensor:
        options = ignore_index, SUM, label_smoothing, wide_dtype(x)
        total = torch.ops.Kernels.linear_cross_entropy(x, weight, target, bias, *options)
        count = is_counted(target, ignore_index).sum()
        return map_shards(torch.div, total, count).to(out_dtype or x.dtype)

    if reduction == MEAN:  # Ranks count different numbers of targets.
        return Rule(unfused=mean_of_sums)
    rows = row_labels(x)
    return Rule([(*rows, None), (), rows], [rows if reduction == NO_REDUCTION else ()], rows, rows)


@sharding_rule("_linear_cross_entropy_gradients")
def _loss_gradients_rule(x: Tensor, *args: Any) -> Rule:
    reduction, (needs_x, needs_weight, needs_bias, _) = args[5], args[-4:]
    rows = row_labels(x)
    outputs = [
        rows if reduction == NO_REDUCTION else (),
        (*rows, None) if needs_x else None,
        () if needs_weight else None,
        () if needs_bias else None,
    ]
    return Rule([(*rows, None), (), rows, (), rows], outputs, rows * (reduction != MEAN), rows)


sharding_rule("_scale_and_round")(pointwise_rule)
