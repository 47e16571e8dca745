"""What the loss and its gradients mean. These references hold all the logits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops.gemm._layer import absent, weight_backward_reference

# Schemas take integers because the stable ABI leaks strings.
NO_REDUCTION, MEAN, SUM = range(3)
TARGET_DTYPES = torch.int64, torch.int32, torch.uint8


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def is_counted(target: Tensor, ignore_index: int) -> Tensor:
    # Compared with narrow targets, a larger ignore_index would wrap around.
    return target.long() != ignore_index


def log_probabilities(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).to(wide_dtype(x)).log_softmax(-1)


def target_columns(target: Tensor, counted: Tensor) -> Tensor:
    """An index into the last dimension, which is 0 for the ignored rows."""
    return torch.where(counted, target.long(), 0).unsqueeze(-1)


def row_losses(log_probs: Tensor, target: Tensor, counted: Tensor, smoothing: float) -> Tensor:
    picked = log_probs.gather(-1, target_columns(target, counted)).squeeze(-1)
    if smoothing != 0:
        picked = (1 - smoothing) * picked + smoothing * log_probs.mean(-1)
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
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: int = MEAN,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    check_target(x, target)
    counted = is_counted(target, ignore_index)
    losses = row_losses(log_probabilities(x, weight, bias), target, counted, label_smoothing)
    return reduce_losses(losses, counted, reduction, out_dtype or x.dtype)


def gradients_reference(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    grad_losses: Tensor | None,
    ignore_index: int,
    reduction: int,
    label_smoothing: float,
    out_dtype: torch.dtype | None,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    transposed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the unrounded gradients of the rows' losses, weighted and summed."""
    check_target(x, target)
    counted, log_probs = is_counted(target, ignore_index), log_probabilities(x, weight, bias)
    losses = row_losses(log_probs, target, counted, label_smoothing)

    wide, classes = log_probs.dtype, weight.shape[0]
    is_target = torch.arange(classes, device=x.device) == target.unsqueeze(-1)
    wanted = (1 - label_smoothing) * is_target.to(wide)
    if label_smoothing != 0:
        wanted = wanted + torch.full_like(wanted, label_smoothing) / classes
    grad = (log_probs.exp() - wanted) * row_weights(counted, grad_losses, wide)
    grad_weight, grad_bias = weight_backward_reference(grad, x.to(wide), transposed)
    return (
        reduce_losses(losses, counted, reduction, out_dtype or x.dtype),
        (grad @ weight.to(wide)).contiguous() if needs_x else absent(grad),
        grad_weight if needs_weight else absent(grad),
        grad_bias if needs_bias else absent(grad),
    )
