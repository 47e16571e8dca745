"""Connectionist temporal classification."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet, without_autocast
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._batching import map_samples
from torch_kernels.ops._core._operands import is_real
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow

aten = torch.ops.aten

_NO_REDUCTION = 0
_DEFAULTS: tuple[Any, ...] = 0, False, False
Lengths = Tensor | Sequence[int] | int

# For the exporters, each of which has its runtime's loop for it. The result starts with `first`.
# Each next row is the frame's emission plus the log-sum of three of the last row's states: the
# same, the one before it, and the one before that plus `skips`.
_library = torch.library.Library("Kernels", "FRAGMENT")
_library.define("_ctc_log_sums(Tensor first, Tensor skips, Tensor emissions) -> Tensor")
_library.impl("_ctc_log_sums", lambda *args: args[2].new_empty(args[2].shape), "Meta")
log_sums = torch.ops.Kernels._ctc_log_sums.default


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
) -> Tensor:
    """`torch.nn.functional.ctc_loss`, which never waits for the GPU.

    With `from_logits`, the first argument gets its log-softmax here. Half precision gives a float32
    loss. A sequence with a label, or a length on the GPU, that is out of range has a loss of NaN.
    """
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"ctc_loss: reduction is {reduction!r}, but needs 'none', 'mean' or 'sum'")
    if log_probs.dim() not in (2, 3) or targets.dim() == 0:
        raise RuntimeError(
            f"ctc_loss: log_probs and targets have shapes {list(log_probs.shape)} and "
            f"{list(targets.shape)}, but need 2 or 3 dimensions, and 1 or 2"
        )
    scores = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    frames = _on_device("input_lengths", input_lengths, scores, scores.shape[0])
    labels = _on_device("target_lengths", target_lengths, scores, targets.shape[-1])
    targets = targets.to(scores.device, non_blocking=scores.is_cuda)
    options = blank, zero_infinity, from_logits
    losses: Tensor = _row.op(scores, _as_indices(targets), frames, labels, *options)
    if reduction == "none":
        return losses if log_probs.dim() == 3 else losses.squeeze(0)
    return losses.sum() if reduction == "sum" else (losses / labels.clamp(min=1)).mean()


def _as_indices(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.int32 else tensor.long()


def _on_device(name: str, given: Lengths, scores: Tensor, most: int) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    if lengths.is_floating_point() and lengths.numel() > 0:
        raise RuntimeError(f"ctc_loss: {name} has dtype {lengths.dtype}, but needs integers")
    is_readable = lengths.is_cpu and not torch.compiler.is_compiling() and is_real(lengths)
    if is_readable and ((lengths < 0) | (lengths > most)).any():
        raise RuntimeError(
            f"ctc_loss: {name} is {lengths.tolist()}, but each needs to be 0 to {most}"
        )
    return _as_indices(lengths.reshape(-1)).to(scores.device, non_blocking=scores.is_cuda)


def _checked(
    tensors: Sequence[Tensor], from_logits: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Log-probabilities, padded targets and lengths that are safe to read by; and the bad rows."""
    scores, targets, frames, labels = tensors
    log_probs = scores.to(torch.promote_types(scores.dtype, torch.float32))
    width, frames, labels = targets.shape[-1], frames.long(), labels.long()
    is_bad, starts = (labels < 0) | (labels > width), torch.zeros_like(labels)
    labels = labels.where(~is_bad, 0)
    if targets.dim() == 1:
        is_bad, starts = is_bad.long().cumsum(0) > 0, labels.cumsum(0) - labels
    is_bad = is_bad | (starts + labels > width) | (frames < 0) | (frames > scores.shape[0])
    # One label more than there are frames is as impossible as any more.
    columns = torch.arange(torch.sym_min(width, scores.shape[0]) + 1, device=scores.device)
    labels = labels.minimum(columns[-1:]).where(~is_bad, 0)
    places = (starts.unsqueeze(1) + columns).where(columns < labels.unsqueeze(1), width)
    padded = F.pad(targets.long(), (0, 1)).expand(labels.shape[0], -1).gather(1, places)
    is_outside = (padded < 0) | (padded >= scores.shape[2])
    return (
        log_probs.log_softmax(2) if from_logits else log_probs,
        padded.where(~is_outside, 0),
        frames.where(~is_bad, 0),
        labels,
        is_bad | is_outside.any(1),
    )


def _reference(*args: Any) -> Tensor:
    blank, zero_infinity, from_logits = args[4:] + _DEFAULTS[len(args) - 4 :]
    *tensors, is_bad = _checked(args[:4], from_logits)
    with without_autocast():
        losses: Tensor = aten.ctc_loss.Tensor(*tensors, blank, _NO_REDUCTION, zero_infinity)
    return losses * losses.new_ones(()).where(~is_bad, math.nan)


def _backward_reference(*args: Any) -> Tensor:
    scores, grad = args[0], args[4]
    blank, zero_infinity, from_logits = args[5:] + _DEFAULTS[len(args) - 5 :]
    *tensors, is_bad = _checked(args[:4], from_logits)
    saved = aten._ctc_loss.Tensor(*tensors, blank, zero_infinity)
    # PyTorch's is already the gradient before the log-softmax.
    found = aten._ctc_loss_backward.Tensor(grad, *tensors, *saved, blank, zero_infinity)
    return torch.empty_like(scores).copy_(found.where(~is_bad.unsqueeze(1), math.nan))


def _portable(*args: Any) -> Tensor:
    blank, zero_infinity, from_logits = args[4:]
    log_probs, targets, frames, labels, is_bad = _checked(args[:4], from_logits)
    classes = torch.stack([torch.full_like(targets, blank), targets], 2).flatten(1)
    states = torch.arange(classes.shape[1], device=classes.device)
    may_skip = (classes != classes.index_select(1, (states - 2).clamp(min=0))) & (states % 2 == 1)
    emissions = log_probs.gather(2, classes.expand(log_probs.shape[0], -1, -1)).double()
    never = emissions.new_full((), -math.inf)
    first, skips = (never.where(~x, 0) for x in (states.expand_as(classes) == 0, may_skip))
    sums = log_sums(first, skips, F.pad(emissions, (0, 0, 0, 0, 0, 1)))
    final = sums.gather(0, frames.view(1, -1, 1).expand(1, -1, classes.shape[1]))[0]
    last = 2 * labels.unsqueeze(1)
    final = final.where((states == last) | (states == last - 1), never)
    peak = final.amax(1, keepdim=True).clamp(min=-1e300)
    losses: Tensor = -((final - peak).exp().sum(1).log() + peak.squeeze(1)).to(log_probs.dtype)
    losses = losses.where(losses != math.inf, 0) if zero_infinity else losses
    return losses.where(~is_bad, math.nan)


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    ctx.save_for_backward(*args[:4])
    ctx.options = args[4:]
    return _row.redispatch(keyset, *args)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    return (_gradient.op(*ctx.saved_tensors, grad, *ctx.options),)


def _describe(scores: Tensor, *others: Any) -> Tensor:
    return scores.new_empty(scores.shape[1], dtype=torch.promote_types(scores.dtype, torch.float32))


_row = NativeRow("ctc_loss", _reference, is_opaque=True, portable=_portable)
register(
    _row,
    derivative=Derivative(_forward, _backward),
    fake=_describe,
    vmap=functools.partial(map_samples, _row),
)

_gradient = NativeRow("_ctc_loss_backward", _backward_reference)
register(
    _gradient,
    fake=lambda scores, *others: torch.empty_like(scores),
    vmap=functools.partial(map_samples, _gradient),
)
