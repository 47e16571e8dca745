"""QK-norm with the rotary embedding that follows it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.norm._backward import compute_dtype, norm_backward
from torch_kernels.ops.rope import describe_rotated, in_layout_of, rope_backward, rope_row


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope` of `q` and `k` after an RMSNorm of each head, in one pass.

    The weights are `(features,)`. The other arguments and the results are those of `rope` and
    `rms_norm`.
    """
    norm = q_weight, k_weight, eps, weight_offset
    out: tuple[Tensor, Tensor] = _row.op(q, k, cos, sin, interleaved, *norm)
    return out


def _reference(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    def normalized(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.to(compute_dtype(x, weight))
        x = x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
        if weight is not None and weight.shape != x.shape[-1:]:
            raise RuntimeError(
                f"rms_norm_rope: a weight has shape {list(weight.shape)}, but needs the head size"
            )
        return x if weight is None else x * (weight.to(x.dtype) + weight_offset)

    pair = normalized(q, q_weight), normalized(k, k_weight)
    new_q, new_k = rope_row.reference(*pair, cos, sin, interleaved)
    return in_layout_of(q, new_q.to(q.dtype)), in_layout_of(k, new_k.to(k.dtype))


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> Any:
    ctx.save_for_backward(q, k, cos, sin, q_weight, k_weight)
    ctx.options = interleaved, eps, weight_offset
    norm = q_weight, k_weight, eps, weight_offset
    return _row.redispatch(keyset, q, k, cos, sin, interleaved, *norm)


def _backward(ctx: Any, needs: Sequence[bool], *grads: Tensor) -> Gradients:
    q, k, cos, sin, *weights = ctx.saved_tensors
    interleaved, *options = ctx.options
    if needs[2] or needs[3]:
        args = q, k, cos, sin, interleaved, *weights, *options
        return differentiate_reference(_reference, args, needs, *grads)

    def through_norm(index: int, x: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        needs_x, needs_weight = needs[index], needs[5 + index]
        if not needs_x and not needs_weight:
            return None, None
        # In the order of memory, the rows are evenly spaced.
        order = [*(dim for dim in x.dim_order() if dim != x.dim() - 1), x.dim() - 1]
        tensors = grad.permute(order), x.permute(order), weights[index], None
        found = norm_backward.op(*tensors, 1, *options, False, needs_x, None, needs_weight, None)
        grad_x = found[0].movedim(list(range(x.dim())), order) if needs_x else None
        return grad_x, found[2] if needs_weight else None

    turned = rope_backward.op(*grads, cos, sin, interleaved)
    of_q, of_k = through_norm(0, q, turned[0]), through_norm(1, k, turned[1])
    return of_q[0], of_k[0], None, None, None, of_q[1], of_k[1]


_row = NativeRow("rms_norm_rope", _reference)
register(
    _row,
    derivative=Derivative(_forward, _backward),
    autocast=lambda cast, *args: args,
    vmap=functools.partial(map_reference, _row),
    fake=lambda *args: describe_rotated(*args[:4]),
)
