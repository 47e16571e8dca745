"""Batch normalisation with a fused activation, for inference and for training."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import (
    DispatchKeySet,
    any_requires_grad,
    foreach_copy_,
    top_saved_tensors_default_hooks,
)
from torch_kernels.ops._core._autograd import (
    Derivative,
    Gradients,
    differentiate_reference,
    is_transformed,
)
from torch_kernels.ops._core._batching import batch_first, is_any_mapped, map_reference, sample_rank
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops._core._sharding_plan import Labels, Rule
from torch_kernels.ops.activation import NONE, Activation, activate, activation_code
from torch_kernels.ops.gemm._layer import absent
from torch_kernels.ops.vision._batch_norm_backward import (
    batch_norm_backward,
    like_input,
    wide_dtype,
)
from torch_kernels.ops.vision._channels import has_inner_channels


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation | None = None,
) -> Tensor:
    """`activation(F.batch_norm(...))`, channels-last if the input is.

    Args:
        input: `(batch, channels, ...)`.
        running_mean: `(channels,)`. It and the next three have the input's dtype, or float32
            beside a half-precision input. Training updates it in place, and may do without it.
        running_var: Likewise. Training updates it with the unbiased variance.
        weight: `(channels,)`.
        bias: `(channels,)`.
        training: Whether to normalise by the batch's statistics instead of the running ones.
        momentum: The batch's share in the updated running statistics.
        eps: Added to the variance.
        activation: One of those of `linear`.
    """
    code = activation_code("batch_norm", activation)
    if eps <= 0:
        raise ValueError(f"batch_norm: eps is {eps}, but must be positive")
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm: inference needs running_mean and running_var")
        out: Tensor = _inference.op(input, running_mean, running_var, weight, bias, eps, code)
        return out

    if input.dim() >= 2 and input.shape[0] * math.prod(input.shape[2:]) == 1:
        raise ValueError(
            f"batch_norm: input has shape {list(input.shape)}, but training needs more than 1 "
            "value per channel"
        )
    if running_mean is not None and is_transformed():
        # torch.func lets PyTorch's op write to buffers that it would not let us write to.
        out = F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
        return activate(out, code)
    outputs: tuple[Tensor, Tensor, Tensor, Tensor] = _training.op(
        input, running_mean, running_var, weight, bias, momentum, eps, code
    )
    out, _, new_mean, new_var = outputs
    if running_mean is not None and running_var is not None:
        _overwrite([running_mean, running_var], [new_mean, new_var])
    return out


def _overwrite(buffers: list[Tensor], values: list[Tensor]) -> None:
    """Updates the running statistics so that checkpointing treats them as it does PyTorch's."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager:
        # A checkpoint that took them as arguments would refuse a new version.
        buffers = [buffer.data for buffer in buffers]
    if is_eager and type(values[0]) is Tensor:  # DTensors lack this op, which takes one launch.
        foreach_copy_(buffers, values)
    else:
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)
    if is_eager and top_saved_tensors_default_hooks(False) is not None:
        # A recomputation stops at the last tensor that is saved, which must follow the update.
        torch.empty(0, device="cpu", requires_grad=True).exp()


def _widened(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if each is None else each.to(wide_dtype(x)) for each in (x, *vectors)]


def _inference_reference(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: int = NONE,
) -> Tensor:
    operands: list[Any] = [x, running_mean, running_var, weight, bias]
    if torch.is_grad_enabled() and any_requires_grad(*operands):
        _refuse_gradients(running_mean.requires_grad, running_var.requires_grad)
        # PyTorch saves them, and a training call may update them before the backward pass.
        operands[1:3] = running_mean.clone(), running_var.clone()
    if any(each is not None and each.dtype != x.dtype for each in operands):
        operands = _widened(*operands)  # PyTorch takes only some mixtures.
    wide, mean, variance, scale, shift = operands
    out = F.batch_norm(wide, mean, variance, scale, shift, eps=eps)
    return like_input(activate(out.to(x.dtype), activation), x)


def _training_reference(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    activation: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    old = running_mean, running_var
    if torch.is_grad_enabled():
        _refuse_gradients(*(each is not None and each.requires_grad for each in old))
    # In half precision PyTorch would round the batch's statistics.
    wide, *parameters = _widened(x, weight, bias)
    new = [None if each is None else each.to(wide.dtype, copy=True) for each in old]
    if x.numel() == 0:
        out = F.batch_norm(wide, new[0], new[1], parameters[0], parameters[1], True, momentum, eps)
        mean = wide.new_zeros(x.shape[1])
        scale = (mean + eps).rsqrt()
    else:
        out, mean, scale = torch.native_batch_norm(
            wide, parameters[0], parameters[1], new[0], new[1], True, momentum, eps
        )
    new_mean, new_var = (
        absent(x) if before is None or after is None else after.to(before.dtype).contiguous()
        for before, after in zip(old, new, strict=True)
    )
    out = like_input(activate(out.to(x.dtype), activation), x)
    return out, torch.stack([mean, scale]).detach(), new_mean, new_var


def _refuse_gradients(needs_mean: bool, needs_var: bool) -> None:
    if needs_mean or needs_var:
        name = "running_mean" if needs_mean else "running_var"
        raise RuntimeError(f"batch_norm: {name} requires a gradient, but needs to be a constant")


def _inference_forward(
    ctx: Any,
    keyset: DispatchKeySet,
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: int = NONE,
) -> Any:
    _refuse_gradients(*ctx.needs_input_grad[2:4])
    out = _inference.redispatch(keyset, x, running_mean, running_var, weight, bias, eps, activation)
    # With the forward kernel's bits, or the two could disagree on which side of ReLU a value is.
    scale = (running_var.to(wide_dtype(x)) + eps).rsqrt()
    ctx.save_for_backward(x, torch.stack([running_mean.to(scale.dtype), scale]), weight, bias)
    ctx.options = False, eps, activation
    return out


def _training_forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    x, _, _, weight, bias, _, eps, activation = args
    _refuse_gradients(*ctx.needs_input_grad[2:4])
    outputs = _training.redispatch(keyset, *args)
    ctx.save_for_backward(x, outputs[1], weight, bias)
    ctx.options = True, eps, activation
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    return outputs


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor | None, *_: None) -> Gradients:
    if grad is None:
        return ()
    x, statistics, weight, bias = ctx.saved_tensors
    training, eps, activation = ctx.options
    if training and torch.is_grad_enabled():
        args = x, None, None, weight, bias, 0.0, eps, activation
        return differentiate_reference(lambda *a: _training_reference(*a)[0], args, needs, grad)
    grad_x, grad_weight, grad_bias = batch_norm_backward.op(
        grad, x, statistics, weight, bias, activation, training, needs[0]
    )
    grads = grad_x, None, None, grad_weight, grad_bias
    return tuple(each if need else None for each, need in zip(grads, needs, strict=False))


def _inference_vmap(
    info: Any, dims: Sequence[int | None], x: Tensor, *rest: Any
) -> tuple[Any, Any]:
    if dims[0] is None or is_any_mapped(dims[1:]) or sample_rank(x, dims[0]) < 2:
        return map_reference(_inference, info, dims, x, *rest)
    x = x.movedim(dims[0], 0)
    return _inference.op(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0


def _training_vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """Each sample has statistics of its own, so the mapped dimension joins the channels."""
    x, *vectors = (
        None if tensor is None else batch_first(tensor, dim, info.batch_size)
        for tensor, dim in zip(args[:5], dims, strict=False)
    )
    if x is None or x.dim() < 3 or any(each is not None and each.dim() != 2 for each in vectors):
        raise RuntimeError("batch_norm: x needs a rank of at least 2, and the other tensors of 1")
    joined = (None if each is None else each.flatten() for each in vectors)
    out, statistics, *new = _training.op(x.transpose(0, 1).flatten(1, 2), *joined, *args[5:])
    sizes = info.batch_size, x.shape[2]
    new = [each.view(sizes[0], 0 if vectors[0] is None else sizes[1]) for each in new]
    return (out.unflatten(1, sizes), statistics.unflatten(1, sizes), *new), (1, 1, 0, 0)


_inference = NativeRow("batch_norm", _inference_reference)
register(_inference, derivative=Derivative(_inference_forward, _backward), vmap=_inference_vmap)

_training = NativeRow("_batch_norm_training", _training_reference)
register(_training, derivative=Derivative(_training_forward, _backward), vmap=_training_vmap)


def _batch_dims(x: Tensor) -> tuple[Labels, Tensor | None]:
    """The labels of a batch norm's input, and the layout of a tensor that is made from it."""
    labels = tuple("channels" if dim == 1 else dim for dim in range(x.dim()))
    return labels, x if has_inner_channels(x) else None


@sharding_rule("batch_norm")
def _batch_norm_rule(x: Tensor, *rest: Any) -> Rule:
    dims, like = _batch_dims(x)
    return Rule([dims, *[("channels",)] * 4], [dims], dims, layouts=[like])


@sharding_rule("_batch_norm_training")
def _batch_norm_training_rule(x: Tensor, running_mean: Tensor | None, *rest: Any) -> Rule:
    # Statistics are those of the whole batch, so only the channels are split.
    (dims, like), vector = _batch_dims(x), ("channels",)
    running = None if running_mean is None else vector
    outputs = [dims, vector, running, running]
    return Rule([dims, *[vector] * 4], outputs, vector, layouts=[like, None, None, None])


@sharding_rule("_batch_norm_backward")
def _batch_norm_backward_rule(
    grad: Tensor, x: Tensor, statistics: Tensor, weight: Any, bias: Any, *options: Any
) -> Rule:
    (dims, like), vector = _batch_dims(x), ("channels",)
    outputs = [
        dims if options[-1] else None,
        *(None if p is None else vector for p in (weight, bias)),
    ]
    return Rule([dims, dims, *[vector] * 3], outputs, vector, layouts=[like, None, None])
