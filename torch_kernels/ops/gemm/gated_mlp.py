"""SwiGLU and its kin, which save only the outputs of the gate and up projections."""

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
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import map_shards, sharding_rule
from torch_kernels.ops._core._sharding_plan import Labels, Rule
from torch_kernels.ops.activation import SILU, Activation, activate, activation_code
from torch_kernels.ops.gemm._layer import (
    absent,
    is_transposed,
    parameter_gradients,
    through_activation,
    two_layers_rule,
    weight_gradient,
    with_residual,
)
from torch_kernels.ops.gemm._matmul_gradients import as_matrix
from torch_kernels.ops.gemm.multi_linear import multi_linear_backward


def gated_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    activation: Activation | None = "silu",
    residual: Tensor | None = None,
    *,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Tensor:
    """`(activation(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T + residual`.

    Args:
        x: The input, `(..., in_features)`. The weights have its dtype.
        w_gate: `(hidden_features, in_features)`.
        w_up: `(hidden_features, in_features)`.
        w_down: `(out_features, hidden_features)`.
        activation: One of those of `linear`: `"silu"` for SwiGLU, and `"gelu"` for GeGLU.
        residual: Broadcast to the output, whose dtype is the promotion of x's and this one's.
        b_gate: The bias of the gate's layer.
        b_up: That of `up`.
        b_down: That of the last layer.
    """
    code = activation_code("gated_mlp", activation)
    out: Tensor = _gated_mlp.op(x, w_gate, w_up, w_down, residual, code, b_gate, b_up, b_down)
    return out


def _hidden(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return activate(gate, activation) * up


def _reference(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    residual: Tensor | None = None,
    activation: int = SILU,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Tensor:
    hidden = _hidden(F.linear(x, w_gate, b_gate), F.linear(x, w_up, b_up), activation)
    return with_residual(F.linear(hidden, w_down, b_down), residual)


def _forward_reference(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    residual: Tensor | None = None,
    activation: int = SILU,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    preactivations = torch.stack(
        (F.linear(x, w_gate, b_gate), F.linear(x, w_up, b_up))
    ).contiguous()
    out = F.linear(_hidden(preactivations[0], preactivations[1], activation), w_down, b_down)
    return with_residual(out, residual), preactivations


def _backward_reference(
    grad: Tensor, preactivations: Tensor, w_down: Tensor, activation: int, needs_hidden: bool
) -> tuple[Tensor, Tensor]:
    gate, up = preactivations.unbind()
    grad_hidden, activated = grad @ w_down, activate(gate, activation)
    grads = torch.stack(
        (through_activation(grad_hidden * up, gate, activation), grad_hidden * activated)
    )
    return grads.contiguous(), (activated * up).contiguous() if needs_hidden else absent(grad)


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    residual: Tensor | None = None,
    activation: int = SILU,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Any:
    needs, operands = ctx.needs_input_grad, (x, w_gate, w_up, w_down)
    args = *operands, residual, activation, b_gate, b_up, b_down
    ctx.problem = x.dtype, is_transposed(w_down.stride()), activation
    needs_first = any(needs[1:4]) or any(needs[7:9])
    if not needs_first and not needs[4]:
        return _gated_mlp.redispatch(keyset, *args)
    out, preactivations = _gated_mlp_forward.redispatch(keyset, *args)
    ctx.save_for_backward(preactivations, *(*operands, b_gate, b_up, b_down) * needs_first)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    needs_x, needs_gate, needs_up, needs_down, needs_residual, _, *needs_biases = needs
    dtype, down_is_transposed, activation = ctx.problem
    grad_residual, grad = grad if needs_residual else None, grad.to(dtype)
    if not (needs_x or needs_gate or needs_up or any(needs_biases[:2])):
        saved = ctx.saved_tensors
        hidden = _hidden(saved[0][0], saved[0][1], activation) if needs_down else None
        down = parameter_gradients(grad, hidden, down_is_transposed, needs_biases[2])
        return None, None, None, down[0], grad_residual, None, None, None, down[1]

    preactivations, x, w_gate, w_up, w_down, *biases = ctx.saved_tensors
    if torch.is_grad_enabled():
        args = x, w_gate, w_up, w_down, None, activation, *biases
        grads = differentiate_reference(_reference, args, (*needs[:4], False, *needs[5:]), grad)
        return *grads[:4], grad_residual, *grads[5:]

    # Each tensor of the hidden size is freed as soon as it has been read.
    release_saved_tensors(ctx)
    both, hidden = _gated_mlp_backward.op(grad, preactivations, w_down, activation, needs_down)
    del preactivations
    down = parameter_gradients(
        grad, hidden if needs_down else None, down_is_transposed, needs_biases[2]
    )
    del hidden
    grad_x = multi_linear_backward.op(both[0], w_gate, both[1], w_up) if needs_x else None

    layouts = [is_transposed(weight.stride()) for weight in (w_gate, w_up)]
    if needs_gate and needs_up and layouts[0] == layouts[1] and not any(needs_biases[:2]):
        rows = as_matrix(x).expand(2, -1, -1)
        pair = weight_gradient(both.view(2, rows.shape[1], both.shape[-1]), rows, layouts[0])
        return grad_x, pair[0], pair[1], down[0], grad_residual, None, None, None, down[1]
    gate, up = (
        parameter_gradients(both[i], x if needs[1 + i] else None, layouts[i], needs_biases[i])
        for i in range(2)
    )
    return grad_x, gate[0], up[0], down[0], grad_residual, None, gate[1], up[1], down[1]


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    # The residual keeps its dtype, as it does in `F.linear(...) + residual`.
    return *map(cast, args[:4]), *args[4:6], *map(cast, args[6:])


def _vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
    if is_any_mapped((*dims[1:4], *dims[6:])):
        return map_reference(_gated_mlp, info, dims, *args)
    x, rest = mapped_rows("gated_mlp", args[0], dims[0], info.batch_size), list(args[4:])
    if rest and rest[0] is not None:
        rest[0] = broadcastable(rest[0], dims[4], x.dim() - 1)
    return _gated_mlp.op(x, *args[1:4], *rest), 0


_gated_mlp = NativeRow("gated_mlp", _reference)
register(
    _gated_mlp, derivative=Derivative(_forward, _backward, always), autocast=_autocast, vmap=_vmap
)

_gated_mlp_forward = NativeRow("_gated_mlp_forward", _forward_reference)
register(
    _gated_mlp_forward,
    autocast=_autocast,
    vmap=functools.partial(map_reference, _gated_mlp_forward),
)

_gated_mlp_backward = NativeRow("_gated_mlp_backward", _backward_reference)
register_backward(_gated_mlp_backward)


@sharding_rule("gated_mlp")
def _gated_mlp_rule(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    residual: Tensor | None = None,
    activation: int = SILU,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
) -> Rule:
    def unfused() -> Any:
        if residual is not None:
            biases = b_gate, b_up, b_down
            out = torch.ops.Kernels.gated_mlp(x, w_gate, w_up, w_down, None, activation, *biases)
            return map_shards(with_residual, out, residual)
        both = torch.ops.Kernels.multi_linear_2(x, w_gate, w_up, b_gate, b_up)
        return torch.ops.Kernels.linear(
            map_shards(lambda gate, up: activate(gate, activation) * up, *both), w_down, b_down
        )

    parameters: list[Labels] = [("hidden", None), ("hidden", None), ("n", "hidden")]
    rule = two_layers_rule(x, parameters, residual, unfused)
    inputs = [*rule.inputs, (), ("hidden",), ("hidden",), ("n",)]
    rule = rule._replace(inputs=inputs, addends=[4, 8])
    return rule if w_gate.shape == w_up.shape else Rule()


sharding_rule("_gated_mlp_forward")(lambda *args: _gated_mlp_rule(*args)._replace(unfused=None))
