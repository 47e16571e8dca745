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
    Options,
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
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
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
        logit_scale: Multiplies the logits.
        softcap: Then makes each `softcap * tanh(logit / softcap)`.
        z_loss: Adds this times `logsumexp(logits) ** 2` to the loss of each row that counts.
    """
    code = reduction_code("linear_cross_entropy", reduction)
    options = ignore_index, code, label_smoothing, out_dtype, logit_scale, softcap or 0.0, z_loss
    out: Tensor = _loss.op(x, weight, target, bias, *options)
    return out


def log_probabilities(
    x: Tensor,
    weight: Tensor,
    tokens: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`log_softmax(logits)` at each row's token, in float32 or wider; 0 where it is ignored.

    The arguments are those of `linear_cross_entropy`. A temperature is `1 / logit_scale`.
    """
    options = ignore_index, NO_REDUCTION, 0.0, wide_dtype(x) if x.element_size() < 4 else None
    losses: Tensor = _loss.op(x, weight, tokens, bias, *options, logit_scale, softcap or 0.0)
    return -losses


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
    *rest: Any,
) -> Any:
    operands = x, weight, target, bias
    ctx.options = options = Options(*rest)
    if options.reduction == NO_REDUCTION:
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

    ignore_index, reduction = ctx.options[:2]
    wanted = needs[0], needs[1], needs[3]
    scale = None
    if reduction == NO_REDUCTION:
        options = ctx.options._replace(reduction=SUM, out_dtype=None)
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
    *rest: Any,
) -> tuple[Any, ...]:
    options = Options(*rest)
    options = options._replace(out_dtype=options.out_dtype or wide_dtype(x))
    return cast(x), cast(weight), target, cast(bias), *options


def _vmap(
    info: Any,
    dims: Sequence[int | None],
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *rest: Any,
) -> tuple[Any, int]:
    x_dim, weight_dim, target_dim, bias_dim = operand_dims = (*dims, None)[:4]
    options = Options(*rest)
    ignore_index, reduction = options[:2]
    if is_any_mapped((weight_dim, bias_dim)):
        dims = *operand_dims, *[None] * len(options)
        return map_reference(_loss, info, dims, x, weight, target, bias, *options)

    x = mapped_rows("linear_cross_entropy", x, x_dim, info.batch_size)
    target = batch_first(target, target_dim, info.batch_size)
    per_row = options._replace(reduction=NO_REDUCTION, out_dtype=wide_dtype(x))
    losses = _loss.op(x, weight, target, bias, *per_row)
    if reduction != NO_REDUCTION:
        losses = losses.unsqueeze(-1).flatten(1).sum(1)
    if reduction == MEAN:
        losses = losses / is_counted(target, ignore_index).unsqueeze(-1).flatten(1).sum(1)
    return losses.to(options.out_dtype or x.dtype), 0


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
    *rest: Any,
) -> Rule:
    options = Options(*rest)
    reduction = options.reduction

    def mean_of_sums() -> Tensor:
        summed = options._replace(reduction=SUM, out_dtype=wide_dtype(x))
        total = torch.ops.Kernels.linear_cross_entropy(x, weight, target, bias, *summed)
        count = is_counted(target, options.ignore_index).sum()
        return map_shards(torch.div, total, count).to(options.out_dtype or x.dtype)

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
