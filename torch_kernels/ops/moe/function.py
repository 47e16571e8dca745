"""A mixture of experts, from the router's choices to the weighted sum."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import (
    Derivative,
    Gradients,
    always,
    differentiate_reference,
    release_saved_tensors,
)
from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import Cast, register, register_backward
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.gemm._layer import is_transposed
from torch_kernels.ops.gemm.matmul import gemm_row
from torch_kernels.ops.moe import _mixture
from torch_kernels.ops.moe._mixture import HALVES, INTERLEAVED, NO_GATE
from torch_kernels.ops.moe.grouped_gemm import (
    group_sums,
    grouped_row,
    make_row,
    outer_products,
)
from torch_kernels.ops.padding import gather_rows

_PAIRINGS = {None: NO_GATE, "halves": HALVES, "interleaved": INTERLEAVED}


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    *,
    activation: Activation | None = "silu",
    gate: Literal["halves", "interleaved"] | None = "halves",
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    """For each token, the sum of its experts' MLPs, each times its weight.

    Args:
        x: `(tokens, features)`. The experts' parameters and the result have its dtype.
        experts: `(tokens, choices)`, int32 or int64. An index of no expert gives zeros.
        weights: `(tokens, choices)`, of any floating dtype.
        w_in: `(experts, 2 * hidden, features)`, or without a gate `(experts, hidden, features)`.
        w_out: `(experts, out_features, hidden)`. Either may be stored transposed.
        b_in: `(experts, 2 * hidden)`, or without a gate `(experts, hidden)`.
        b_out: `(experts, out_features)`.
        activation: One of those of `linear`.
        gate: Which outputs of `w_in` are the gate's: the first half, or the even ones. The hidden
            layer is `activation(gate) * (up + up_offset)`, or with None `activation(outputs)`.
        limit: First clamps the gate to at most this, and `up` to within it.
        up_offset: As above.
    """
    if gate not in _PAIRINGS:
        raise ValueError(f"moe: gate is {gate!r}, but must be 'halves', 'interleaved' or None")
    options = activation_code("moe", activation), _PAIRINGS[gate], limit, up_offset
    out: Tensor = _moe.op(x, experts, weights, w_in, w_out, b_in, b_out, *options)
    return out


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    out, *saved = _moe_forward.redispatch(keyset, *args)
    ctx.save_for_backward(*saved, *(*args, None, None)[:7])
    ctx.gate = _mixture.Gate(*args[7:])
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    needs_x, _, needs_weights, needs_in, needs_out, needs_b_in, needs_b_out = needs[:7]
    layer, routing, ends, *tensors = ctx.saved_tensors
    if torch.is_grad_enabled():
        return differentiate_reference(_moe.reference, (*tensors, *ctx.gate), needs, grad)
    x, experts, weights, w_in, w_out, _, b_out = tensors
    sources, places = routing[0].flatten(), routing[1]

    def of_matrices(grads: Tensor, inputs: Tensor, matrices: Tensor) -> Tensor:
        out: Tensor = outer_products.op(grads, inputs, ends, is_transposed(matrices.stride()[1:]))
        return out

    # Each tensor with a row for every choice is freed as soon as it has been read.
    release_saved_tensors(ctx)
    grads = gather_rows(grad, sources)
    of_layer, hidden, of_weights = gate_backward.op(
        grouped_row.op(grads, w_out, ends), layer, weights, places, needs_out, *ctx.gate
    )
    del layer
    of_w_out = of_matrices(grads, hidden, w_out) if needs_out else None
    of_b_out = group_sums(grads, ends, _mixture.by_row(weights, places)) if needs_b_out else None
    del grads, hidden
    return (
        sum_row.op(grouped_row.op(of_layer, w_in, ends), places) if needs_x else None,
        None,
        with_bias_term(of_weights, grad, experts, b_out) if needs_weights else None,
        of_matrices(of_layer, gather_rows(x, sources), w_in) if needs_in else None,
        of_w_out,
        group_sums(of_layer, ends) if needs_b_in else None,
        of_b_out,
    )


def with_bias_term(
    of_weights: Tensor, grad: Tensor, experts: Tensor, b_out: Tensor | None
) -> Tensor:
    """The gradient of the choices' weights, from its part that the hidden layer gives."""
    if b_out is None:
        return of_weights
    by_expert: Tensor = gemm_row.op(grad, b_out.mT, None, 1.0, 1.0, of_weights.dtype)
    exists = (experts >= 0) & (experts < b_out.shape[0])
    return of_weights + by_expert.gather(1, experts.long() * exists).where(exists, 0)


def _autocast(
    cast: Cast, x: Tensor, experts: Tensor, weights: Tensor, *rest: Any
) -> tuple[Any, ...]:
    return cast(x), experts, weights, *map(cast, rest[:4]), *rest[4:]


def _fake(
    x: Tensor, experts: Tensor, weights: Tensor, w_in: Tensor, w_out: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    _mixture.check_shapes(x, experts, weights, w_in, w_out)
    shapes = (2, *experts.shape), w_in.shape[0]
    return (
        x.new_empty(x.shape[0], w_out.shape[1]),
        x.new_empty(experts.numel(), w_in.shape[1]),
        *(x.new_empty(shape, dtype=torch.int32) for shape in shapes),
    )


_moe = make_row("moe", lambda *args: _mixture.forward(*args)[0])
register(
    _moe,
    derivative=Derivative(_forward, _backward, always),
    autocast=_autocast,
    vmap=functools.partial(map_reference, _moe),
    fake=lambda *args: _fake(*args)[0],
)

_moe_forward = make_row("_moe_forward", _mixture.forward)
register(
    _moe_forward,
    autocast=_autocast,
    vmap=functools.partial(map_reference, _moe_forward),
    fake=_fake,
)

gate_backward = NativeRow("_moe_gate_backward", _mixture.gate_backward)
register_backward(gate_backward)

sum_row = NativeRow("_moe_sum", _mixture.sum_of_choices)
register_backward(sum_row)


@sharding_rule("moe")
def _moe_rule(*args: Any) -> Rule:
    return Rule([(0, None)] * 3, [(0, None)], [0])
