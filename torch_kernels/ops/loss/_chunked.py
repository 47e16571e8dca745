"""The loss and its gradients on PyTorch's kernels, holding the logits of a few rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import assert_async
from torch_kernels.ops._core._operands import can_read
from torch_kernels.ops.gemm._matmul_gradients import as_matrix
from torch_kernels.ops.loss._cross_entropy import (
    Options,
    is_counted,
    reduce_losses,
    row_losses,
    row_weights,
    target_columns,
    wide_dtype,
)

# Fewer logits than this are not worth another round of launches.
_FEW_LOGITS = 2**22
# Multiply-adds of one product that repay a wait for the counted rows: a millisecond on a GPU.
_WORTH_A_WAIT = 10**11
# In half precision, a row of 16 bytes and one of a cache line.
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 64
# A probability of 1e-5 would be subnormal in float16. The products undo the scale.
_FLOAT16_GRADIENT_SCALE = 2.0**14
# A z-loss takes a row's gradient past 1.
_Z_LOSS_HEADROOM = 2.0**6


def chunked_loss(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, *rest: Any
) -> Tensor:
    return chunked_gradients(x, weight, target, bias, None, *Options(*rest), *[False] * 4)[0]


def chunked_gradients(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    grad_losses: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    options, (needs_x, needs_weight, needs_bias, transposed) = Options(*rest[:-4]), rest[-4:]
    wide, classes = wide_dtype(x), weight.shape[0]
    rows, targets = as_matrix(x), target.reshape(-1).long()
    counted = is_counted(targets, options.ignore_index)
    _check_range(targets, counted, classes, options.ignore_index)
    finds_rows = can_read(counted) and (x.is_cpu or x.numel() * classes >= _WORTH_A_WAIT)

    weight, bias = _with_aligned_classes(weight, bias)
    stored = weight.mT if transposed else weight
    grad_stored = x.new_zeros(stored.shape if needs_weight else 0, dtype=wide)
    grad_bias = x.new_zeros(classes if needs_bias else 0, dtype=wide)

    # Only cuBLAS multiplies half operands into a float32 result.
    operand_dtype = x.dtype if x.is_cuda else wide
    weight_operand = weight.to(operand_dtype) if needs_x else weight
    # The caller's own weights already hold a loss scale, if one is needed.
    is_scaled = operand_dtype == torch.float16 and grad_losses is None
    scale = _FLOAT16_GRADIENT_SCALE if is_scaled else 1.0
    scale /= _Z_LOSS_HEADROOM if is_scaled and options.z_loss else 1
    alpha = options.logit_scale / scale
    factors = scale * row_weights(counted.view(target.shape), grad_losses, wide).reshape(-1, 1)

    step, is_kept = _rows_per_chunk(len(rows), classes), counted
    kept = counted.nonzero().squeeze(1) if finds_rows else None
    if kept is not None and len(kept) < len(rows):
        rows, targets, is_kept, factors = (each[kept] for each in (rows, targets, counted, factors))
    losses, columns = rows.new_empty(len(rows), dtype=wide), target_columns(targets, is_kept)
    grad_x = rows.new_zeros(rows.shape if needs_x else 0, dtype=wide)

    for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
        inputs = rows[chunk]
        values = options.transformed(F.linear(inputs, weight, bias)[:, :classes].to(wide))
        log_sums, slopes = options.log_sums(values), options.slopes(values)
        values = values.log_softmax(-1)
        losses[chunk] = row_losses(values, log_sums, targets[chunk], is_kept[chunk], options)
        if needs_x or needs_weight or needs_bias:
            _turn_into_gradient(values, log_sums, columns[chunk], options)
            if options.softcap:
                values.mul_(slopes)
            if needs_bias:
                grad_bias.add_(values.mul_(factors[chunk]).sum(0), alpha=alpha)
            remaining = 1.0 if needs_bias else factors[chunk]
            values = _weighted(values, remaining, operand_dtype, len(weight))
        if needs_x:
            _add_product(grad_x[chunk], values, weight_operand, alpha)
        if needs_weight and transposed:
            _add_product(grad_stored, inputs.to(operand_dtype).mT, values, alpha)
        elif needs_weight:
            _add_product(grad_stored, values.mT, inputs.to(operand_dtype), alpha)
        del values, slopes  # Before the next chunk's are allocated.

    losses = _spread(losses, kept, target.numel()).view(target.shape)
    grad_x = _spread(grad_x, kept, target.numel()).view(x.shape) if needs_x else grad_x
    if x.is_cpu or x.is_cuda:  # Where float64 exists, the mean is rounded only once.
        losses = losses.double()
    loss = reduce_losses(losses, counted, options.reduction, options.out_dtype or x.dtype)
    if needs_weight and transposed:
        return loss, grad_x, grad_stored[:, :classes].contiguous().t(), grad_bias
    return loss, grad_x, grad_stored[:classes], grad_bias


def _spread(rows: Tensor, kept: Tensor | None, count: int) -> Tensor:
    if kept is None or len(kept) == count:
        return rows
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, kept, rows)


def _with_aligned_classes(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Adds classes of zeros. cuBLAS takes five times as long on rows that are not aligned."""
    if not weight.is_cuda or weight.element_size() != 2 or len(weight) % _ALIGNED_CLASSES == 0:
        return weight, bias
    missing = -len(weight) % _PADDED_CLASSES
    return F.pad(weight, (0, 0, 0, missing)), None if bias is None else F.pad(bias, (0, missing))


def _weighted(values: Tensor, factors: Tensor | float, dtype: torch.dtype, width: int) -> Tensor:
    """`values * factors` as `dtype`, with zeros up to `width` columns."""
    classes = values.shape[1]
    if (dtype, width) == (values.dtype, classes):
        return values.mul_(factors)
    out = values.new_empty((len(values), width), dtype=dtype)
    out[:, classes:] = 0
    torch.mul(values, factors, out=out[:, :classes])
    return out


def _rows_per_chunk(rows: int, classes: int) -> int:
    # Each chunk reads and writes the whole weight gradient, which thin products cannot hide.
    return max(min(rows // 8, 1024), 256, _FEW_LOGITS // max(classes, 1))


def _check_range(targets: Tensor, counted: Tensor, classes: int, ignore_index: int) -> None:
    is_bad = counted & ((targets < 0) | (targets >= classes))
    need = f"needs to be from 0 to {classes - 1}, or ignore_index ({ignore_index})"
    if targets.is_cuda:
        assert_async(~is_bad.any(), f"linear_cross_entropy: each target {need}")
    elif is_bad.any():
        raise IndexError(f"linear_cross_entropy: a target is {int(targets[is_bad][0])}, but {need}")


def _turn_into_gradient(
    log_probs: Tensor, log_sums: Tensor | None, columns: Tensor, options: Options
) -> Tensor:
    probs, smoothing = log_probs.exp_(), options.label_smoothing
    if log_sums is not None:
        probs.mul_(1 + 2 * options.z_loss * log_sums.unsqueeze(1))
    probs.scatter_(1, columns, probs.gather(1, columns) - (1 - smoothing))
    return probs if smoothing == 0 else probs.sub_(smoothing / probs.shape[1])


def _add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b, alpha=alpha)
    elif total.numel() > 0:
        torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
