"""Two linear layers around an activation, which saves only that activation's input."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import (
    Derivative,
    Gradients,
    always,
    differentiate_reference,
    release_saved_tensors,
)
from torch_kernels.ops._core._batching import (
    broadcastable,
    is_any_mapped,
    map_reference,
    mapped_rows,
)
from torch_kernels.ops._core._registration import Cast, register, register_backward
from torch_kernels.ops._core._row import NativeRow, Row
from torch_kernels.ops._core._sharding import map_shards, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Labels, Rule
from torch_kernels.ops.activation import GELU, Activation, activate, activation_code
from torch_kernels.ops.gemm._layer import (
    absent,
    is_transposed,
    parameter_gradients,
    through_activation,
    two_layers_rule,
    with_residual,
)
from torch_kernels.ops.gemm.matmul import gemm_row


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    activation: Activation | None = "gelu",
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w1.T + b1) @ w2.T + b2 + residual`.

    Args:
        x: The input, `(..., in_features)`. The weights and biases have its dtype.
        w1: `(hidden_features, in_features)`.
        b1: `(hidden_features,)` or None.
        w2: `(out_features, hidden_features)`.
        b2: `(out_features,)` or None.
        activation: One of those of `linear`.
        residual: Broadcast to the output, whose dtype is the promotion of x's and this one's.
    """
    out: Tensor = _mlp.op(x, w1, b1, w2, b2, residual, activation_code("mlp", activation))
    return out


def _forward_reference(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None = None,
    activation: int = GELU,
) -> tuple[Tensor, Tensor]:
    preactivation = F.linear(x, w1, b1).contiguous()
    out = F.linear(activate(preactivation, activation), w2, b2)
    return with_residual(out, residual), preactivation


def _reference(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None = None,
    activation: int = GELU,
) -> Tensor:
    return with_residual(F.linear(activate(F.linear(x, w1, b1), activation), w2, b2), residual)


def _backward_reference(
    grad: Tensor, preactivation: Tensor, w2: Tensor, activation: int, needs_hidden: bool
) -> tuple[Tensor, Tensor]:
    grad_preactivation = through_activation(grad @ w2, preactivation, activation)
    if not needs_hidden:
        return grad_preactivation, absent(grad)
    hidden = activate(preactivation, activation)
    # An op's output may not alias its input.
    return grad_preactivation, (hidden.clone() if hidden is preactivation else hidden).contiguous()


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None = None,
    activation: int = GELU,
) -> Any:
    needs = ctx.needs_input_grad
    ctx.problem = x.dtype, is_transposed(w2.stride()), activation
    if not any(needs[1:5]):
        return _mlp.redispatch(keyset, x, w1, b1, w2, b2, residual, activation)
    out, preactivation = _mlp_forward.redispatch(keyset, x, w1, b1, w2, b2, residual, activation)
    ctx.save_for_backward(preactivation, *((x, w1, b1, w2) if any(needs[1:4]) else ()))
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    needs_x, needs_w1, needs_b1, needs_w2, needs_b2, needs_residual, _ = needs
    dtype, w2_is_transposed, activation = ctx.problem
    grad_residual = grad if needs_residual else None
    if not any(needs[:5]):
        return None, None, None, None, None, grad_residual

    grad = grad.to(dtype)
    if not (needs_x or needs_w1 or needs_b1):
        hidden = activate(ctx.saved_tensors[0], activation) if needs_w2 else None
        second = parameter_gradients(grad, hidden, w2_is_transposed, needs_b2)
        return None, None, None, *second, grad_residual

    preactivation, x, w1, b1, w2 = ctx.saved_tensors
    if torch.is_grad_enabled():
        args = x, w1, b1, w2, None, None, activation
        grads = differentiate_reference(_reference, args, (*needs[:4], False, False, False), grad)
        return *grads[:4], grad if needs_b2 else None, grad_residual

    # Each tensor of the hidden size is freed as soon as it has been read.
    release_saved_tensors(ctx)
    grad_first, hidden = _mlp_backward.op(grad, preactivation, w2, activation, needs_w2)
    del preactivation
    second = parameter_gradients(grad, hidden if needs_w2 else None, w2_is_transposed, needs_b2)
    del hidden
    grad_x = gemm_row.op(grad_first, w1) if needs_x else None
    first = parameter_gradients(
        grad_first, x if needs_w1 else None, is_transposed(w1.stride()), needs_b1
    )
    return grad_x, *first, *second, grad_residual


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    # The residual keeps its dtype, as it does in `F.linear(...) + residual`.
    return *map(cast, args[:5]), *args[5:]


def _vmap(row: Row, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
    if is_any_mapped(dims[1:5]):
        return map_reference(row, info, dims, *args)
    x, rest = mapped_rows("mlp", args[0], dims[0], info.batch_size), list(args[5:])
    if rest and rest[0] is not None:
        rest[0] = broadcastable(rest[0], dims[5], x.dim() - 1)
    return row.op(x, *args[1:5], *rest), 0


_mlp = NativeRow("mlp", _reference)
register(
    _mlp,
    derivative=Derivative(_forward, _backward, always),
    autocast=_autocast,
    vmap=functools.partial(_vmap, _mlp),
)

_mlp_forward = NativeRow("_mlp_forward", _forward_reference)
register(_mlp_forward, autocast=_autocast, vmap=functools.partial(_vmap, _mlp_forward))

_mlp_backward = NativeRow("_mlp_backward", _backward_reference)
register_backward(_mlp_backward)


@sharding_rule("mlp")
def _mlp_rule(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    residual: Tensor | None = None,
    activation: int = GELU,
) -> Rule:
    def unfused() -> Any:
        if residual is not None:
            return map_shards(
                with_residual, torch.ops.Kernels.mlp(x, w1, b1, w2, b2, None, activation), residual
            )
        return torch.ops.Kernels.linear(
            torch.ops.Kernels.linear(x, w1, b1, None, activation), w2, b2
        )

    parameters: list[Labels] = [("hidden", None), ("hidden",), ("n", "hidden"), ("n",)]
    return two_layers_rule(x, parameters, residual, unfused)._replace(addends=[4, 5])


sharding_rule("_mlp_forward")(lambda *args: _mlp_rule(*args)._replace(unfused=None))


@sharding_rule("_mlp_backward", "_gated_mlp_backward")
def _mlp_backward_rule(
    grad: Tensor, preactivation: Tensor, weight: Tensor, activation: int, needs_hidden: bool
) -> Rule:
    rows = row_labels(grad)
    hidden = *rows, "hidden"
    inputs = [(*rows, None), hidden, (None, "hidden")]
    return Rule(inputs, [hidden, hidden if needs_hidden else None], ["hidden", *rows])
