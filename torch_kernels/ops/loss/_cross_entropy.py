"""What the loss and its gradients mean. These references hold all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops.gemm._layer import absent, weight_backward_reference

# Schemas take integers because the stable ABI leaks strings.
NO_REDUCTION, MEAN, SUM = range(3)
TARGET_DTYPES = torch.int64, torch.int32, torch.uint8


class Options(NamedTuple):
    """The arguments that follow the tensors."""

    ignore_index: int = -100
    reduction: int = MEAN
    label_smoothing: float = 0.0
    out_dtype: torch.dtype | None = None
    logit_scale: float = 1.0
    softcap: float = 0.0
    z_loss: float = 0.0

    def transformed(self, logits: Tensor) -> Tensor:
        """What the softmax takes."""
        if self.softcap:
            return self.softcap * torch.tanh(logits * (self.logit_scale / self.softcap))
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def slopes(self, transformed: Tensor) -> Tensor | float:
        """The derivative of that, without the scale."""
        return 1 - (transformed / self.softcap).square() if self.softcap else 1.0

    def log_sums(self, transformed: Tensor) -> Tensor | None:
        """Those of the rows' exponentials, if the loss has a term for them."""
        return transformed.logsumexp(-1) if self.z_loss else None


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def is_counted(target: Tensor, ignore_index: int) -> Tensor:
    # Compared with narrow targets, a larger ignore_index would wrap around.
    return target.long() != ignore_index


def target_columns(target: Tensor, counted: Tensor) -> Tensor:
    """An index into the last dimension, which is 0 for the ignored rows."""
    return torch.where(counted, target.long(), 0).unsqueeze(-1)


def row_losses(
    log_probs: Tensor, log_sums: Tensor | None, target: Tensor, counted: Tensor, options: Options
) -> Tensor:
    picked = log_probs.gather(-1, target_columns(target, counted)).squeeze(-1)
    if smoothing := options.label_smoothing:
        picked = (1 - smoothing) * picked + smoothing * log_probs.mean(-1)
    if log_sums is not None:
        picked = picked - options.z_loss * log_sums * log_sums
    return torch.where(counted, -picked, 0.0)


def row_weights(counted: Tensor, grad_losses: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What multiplies each row's gradient, as a column."""
    weights = counted if grad_losses is None else torch.where(counted, grad_losses, 0.0)
    return weights.to(dtype).unsqueeze(-1)


def reduce_losses(losses: Tensor, counted: Tensor, reduction: int, dtype: torch.dtype) -> Tensor:
    if reduction == NO_REDUCTION:
        return losses.to(dtype).contiguous()
    total = losses.sum()
    return (total / counted.to(torch.int64).sum() if reduction == MEAN else total).to(dtype)


def check_target(x: Tensor, target: Tensor) -> None:
    """For `torch.func` and shape inference, which do not pass through the core's checks."""
    if target.dtype not in TARGET_DTYPES or target.shape != x.shape[:-1]:
        raise RuntimeError(
            f"linear_cross_entropy: target is {target.dtype} of shape {list(target.shape)}, "
            f"but needs int64, int32 or uint8 and the shape {list(x.shape[:-1])}"
        )


def loss_reference(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *rest: Any
) -> Tensor:
    check_target(x, target)
    options = Options(*rest)
    counted = is_counted(target, options.ignore_index)
    logits = options.transformed(F.linear(x, weight, bias).to(wide_dtype(x)))
    losses = row_losses(logits.log_softmax(-1), options.log_sums(logits), target, counted, options)
    return reduce_losses(losses, counted, options.reduction, options.out_dtype or x.dtype)


def gradients_reference(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    grad_losses: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the unrounded gradients of the rows' losses, weighted and summed."""
    check_target(x, target)
    options, (needs_x, needs_weight, needs_bias, transposed) = Options(*rest[:-4]), rest[-4:]
    wide, classes, smoothing = wide_dtype(x), weight.shape[0], options.label_smoothing
    counted = is_counted(target, options.ignore_index)
    logits = options.transformed(F.linear(x, weight, bias).to(wide))
    log_probs, log_sums = logits.log_softmax(-1), options.log_sums(logits)
    losses = row_losses(log_probs, log_sums, target, counted, options)

    is_target = torch.arange(classes, device=x.device) == target.unsqueeze(-1)
    wanted = (1 - smoothing) * is_target.to(wide)
    if smoothing != 0:
        wanted = wanted + torch.full_like(wanted, smoothing) / classes
    gain = 1 if log_sums is None else 1 + 2 * options.z_loss * log_sums.unsqueeze(-1)
    factors = options.logit_scale * row_weights(counted, grad_losses, wide)
    grad = (gain * log_probs.exp() - wanted) * options.slopes(logits) * factors
    grad_weight, grad_bias = weight_backward_reference(grad, x.to(wide), transposed)
    return (
        reduce_losses(losses, counted, options.reduction, options.out_dtype or x.dtype),
        (grad @ weight.to(wide)).contiguous() if needs_x else absent(grad),
        grad_weight if needs_weight else absent(grad),
        grad_bias if needs_bias else absent(grad),
    )
