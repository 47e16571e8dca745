"""A linear layer with its bias, activation and residual in one kernel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import batch_first, broadcastable, sample_rank
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow, Row
from torch_kernels.ops._core._sharding import (
    broadcast_labels,
    map_shards,
    row_labels,
    sharding_rule,
)
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.activation import (
    NONE,
    RELU,
    Activation,
    activate,
    activation_backward,
    activation_code,
)
from torch_kernels.ops.gemm._layer import is_transposed, weight_backward, with_residual
from torch_kernels.ops.gemm._matmul_gradients import matmul_gradients
from torch_kernels.ops.gemm.matmul import gemm_row, gemm_vmap


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, with `torch.nn.functional.linear`'s shapes.

    Args:
        x: The input, `(..., in_features)`.
        weight: `(out_features, in_features)` or `(in_features,)`, of x's dtype.
        bias: Broadcast to the output, of x's dtype.
        activation: `"gelu"`, `"gelu_tanh"`, `"quick_gelu"`, `"relu"`, `"squared_relu"`, `"silu"` or
            None.
        residual: Broadcast to the output, whose dtype is the promotion of x's and this one's.
    """
    out: Tensor = linear_row.op(x, weight, bias, residual, activation_code("linear", activation))
    return out


def _is_per_column(bias: Tensor | None, weight: Tensor) -> bool:
    return bias is not None and weight.dim() == 2 and bias.shape == weight.shape[:1]


def _preactivation(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or _is_per_column(bias, weight):
        return F.linear(x, weight, bias)
    # F.linear takes these biases for some ranks of x only.
    product = F.linear(x, weight)
    return product + bias.expand_as(product)


def _epilogue(preactivation: Tensor, residual: Tensor | None, activation: int) -> Tensor:
    out = activate(preactivation, activation)
    return (out if residual is None else out + residual.expand_as(out)).contiguous()


def _with_epilogue(
    preactivation: Tensor, residual: Tensor | None, activation: int
) -> tuple[Tensor, Tensor]:
    out = _epilogue(preactivation, residual, activation)
    # An op's outputs may not alias each other.
    return out.clone() if out is preactivation else out, preactivation.contiguous()


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> Tensor:
    return _epilogue(_preactivation(x, weight, bias), residual, activation)


def _forward_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> tuple[Tensor, Tensor]:
    return _with_epilogue(_preactivation(x, weight, bias), residual, activation)


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> Any:
    needs = ctx.needs_input_grad
    if activation == NONE and needs[1] and needs[2] and (bias is None or bias.ndim == 1):
        # The usual call, whose tensors tell the rest. An attribute would cost 3% of its time.
        ctx.save_for_backward(x, weight)
        return linear_row.redispatch(keyset, x, weight, bias, residual)

    ctx.problem = x.dtype, x.stride(), weight.stride(), bias is not None and bias.ndim, activation
    if activation == NONE or not any(needs[1:4]):
        ctx.save_for_backward(x if needs[2] else None, weight if needs[1] else None)
        return linear_row.redispatch(keyset, x, weight, bias, residual, activation)

    if activation == RELU and residual is None:
        # ReLU's output tells its derivative as well as its input does.
        out = preactivation = linear_row.redispatch(keyset, x, weight, bias, None, RELU)
    else:
        out, preactivation = _linear_forward.redispatch(
            keyset, x, weight, bias, residual, activation
        )
    ctx.save_for_backward(x, weight, bias, preactivation)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    needs_x, needs_weight, needs_bias, needs_residual, _ = needs
    grad_residual = grad if needs_residual else None
    if not (needs_x or needs_weight or needs_bias):
        return None, None, None, grad_residual

    x, weight, *others = ctx.saved_tensors
    problem = getattr(ctx, "problem", None) or (x.dtype, x.stride(), weight.stride(), 1, NONE)
    dtype, x_strides, weight_strides, bias_rank, activation = problem
    grad = grad.to(dtype)
    if activation != NONE:
        bias, preactivation = others
        if torch.is_grad_enabled():
            args = x, weight, bias, None, activation
            grads = differentiate_reference(_reference, args, (*needs[:3], False, False), grad)
            return *grads[:3], grad_residual
        grad = activation_backward.op(grad, preactivation, activation)

    in_one_kernel = needs_weight and needs_bias and (bias_rank, len(weight_strides)) == (1, 2)
    grad_x, grad_transposed = matmul_gradients(
        gemm_row.op,
        grad,
        x if needs_weight and not in_one_kernel else None,
        weight.t() if needs_x else None,
        x_strides,
        weight_strides[::-1],
    )
    if in_one_kernel:
        return grad_x, *weight_backward.op(grad, x, is_transposed(weight_strides)), grad_residual
    grad_weight = None if grad_transposed is None else grad_transposed.t()
    return grad_x, grad_weight, grad if needs_bias else None, grad_residual


def _backward_has_own_kernel(
    x: Tensor, weight: Tensor, bias: Any = None, residual: Any = None, activation: int = NONE
) -> bool:
    # In wider types our derivatives agree with PyTorch's to far below any rounding that follows.
    return x.is_cuda and x.element_size() == 2 and activation not in (NONE, RELU)


def _autocast(
    cast: Cast, x: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any
) -> tuple[Any, ...]:
    # The residual keeps its dtype, as it does in `F.linear(...) + residual`.
    return cast(x), cast(weight), cast(bias), *rest


def _register_layer(row: Row, epilogue: Any, derivative: Derivative | None = None) -> None:
    def vmap(
        info: Any,
        dims: Sequence[int | None],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        activation: int = NONE,
    ) -> tuple[Any, int]:
        x_dim, weight_dim, bias_dim, residual_dim = (*dims, None, None)[:4]
        x_rank, weight_rank = sample_rank(x, x_dim), sample_rank(weight, weight_dim)
        if x_rank == 0 or weight_rank not in (1, 2):
            raise RuntimeError(
                f"linear: x and weight have ranks {x_rank} and {weight_rank}, "
                "but need at least 1, and 1 or 2"
            )
        rank = x_rank + weight_rank - 2
        if residual is not None:
            residual = broadcastable(residual, residual_dim, rank)

        if weight_dim is None:
            x = batch_first(x, x_dim, info.batch_size)
            bias = None if bias is None else broadcastable(bias, bias_dim, rank)
            return row.op(x, weight, bias, residual, activation), 0

        # The op takes one weight, so a batch of them is a batched gemm.
        transposed = weight.movedim(weight_dim, 0).transpose(1, -1)
        preactivation, _ = gemm_vmap(gemm_row, info, (x_dim, 0, bias_dim), x, transposed, bias)
        return epilogue(preactivation, residual, activation), 0

    register(row, derivative=derivative, autocast=_autocast, vmap=vmap)


linear_row = NativeRow("linear", _reference)
_register_layer(linear_row, _epilogue, Derivative(_forward, _backward, _backward_has_own_kernel))

_linear_forward = NativeRow("_linear_forward", _forward_reference)
_register_layer(_linear_forward, _with_epilogue)


@sharding_rule("linear")
def _linear_rule(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: int = NONE,
) -> Rule:
    def unfused() -> Tensor:
        out: Tensor = torch.ops.Kernels.linear(x, weight, bias)
        if activation != NONE:
            out = map_shards(lambda shard: activate(shard, activation), out)
        return out if residual is None else map_shards(with_residual, out, residual)

    rows, n = row_labels(x), ("n",) * (weight.dim() > 1)
    out = *rows, *n
    return Rule(
        [(*rows, "k"), (*n, "k"), broadcast_labels(bias, out), broadcast_labels(residual, out)],
        [out],
        # An activation needs the whole sum.
        ways=[*n, *["k"] * (activation == NONE), *rows],
        summed=["k"],
        addends=[2, 3],
        unfused=None if activation == NONE and residual is None else unfused,
    )


@sharding_rule("_linear_forward")
def _linear_forward_rule(*args: Any) -> Rule:
    rule = _linear_rule(*args)
    return rule._replace(outputs=[*rule.outputs] * 2, unfused=None)


@sharding_rule("_linear_weight_backward")
def _weight_backward_rule(grad: Tensor, x: Tensor, transposed: bool) -> Rule:
    rows = row_labels(x)
    return Rule([(*rows, "n"), (*rows, "k")], [("n", "k"), ("n",)], ["n", "k", *rows], summed=rows)
