"""A diffusion block's norm, whose scale and shift are the sample's own, and its gated residual."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.norm._backward import compute_dtype


def modulated_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    *,
    scale_offset: float = 1.0,
    centered: bool = True,
) -> Tensor:
    """`norm(x) * (scale_offset + scale) + shift`, over the last dimension and in x's dtype.

    `scale` and `shift` broadcast to x: they are `(batch, 1, features)`, usually. The norm is a
    LayerNorm, or without `centered` an RMSNorm.
    """
    out: Tensor = _plain.op(x, scale, shift, eps, scale_offset, centered)
    return out


def add_modulated_norm(
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    *,
    scale_offset: float = 1.0,
    centered: bool = True,
) -> tuple[Tensor, Tensor]:
    """`modulated_norm` of `residual + gate * x`, and that sum. Both broadcast to x.

    The results have the promotion of x's dtype and the residual's.
    """
    modulation = scale, shift, eps, scale_offset, centered
    out: tuple[Tensor, Tensor] = _adding.op(x, residual, gate, *modulation)
    return out


def _reference(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    scale_offset: float = 1.0,
    centered: bool = True,
) -> Tensor:
    wide = compute_dtype(x, scale, shift)
    out = (F.layer_norm if centered else F.rms_norm)(x.to(wide), list(x.shape[-1:]), eps=eps)
    if scale is not None:
        out = out * (scale.to(wide) + scale_offset).expand_as(x)
    if shift is not None:
        out = out + shift.to(wide).expand_as(x)
    return out.to(x.dtype).contiguous()


def _adding_reference(
    x: Tensor, residual: Tensor, gate: Tensor | None, *modulation: Any
) -> tuple[Tensor, Tensor]:
    dtype, wide = x.dtype if x.dtype == residual.dtype else None, compute_dtype(x, residual, gate)
    term = x.to(wide) if gate is None else x.to(wide) * gate.to(wide).expand_as(x)
    total = (term + residual.to(wide).expand_as(x)).to(dtype or compute_dtype(x, residual))
    return _reference(total, *modulation), total.contiguous()


def _forward(ctx: Any, keyset: DispatchKeySet, x: Tensor, *modulation: Any) -> Any:
    ctx.save_for_backward(x, *modulation[:2])
    ctx.options = modulation[2:]
    return _plain.redispatch(keyset, x, *modulation)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    """In PyTorch's ops, which Inductor fuses with their neighbours."""
    args = *ctx.saved_tensors, *ctx.options
    return differentiate_reference(_reference, args, needs[: len(args)], grad)


def _adding_forward(
    ctx: Any, keyset: DispatchKeySet, x: Tensor, residual: Tensor, gate: Tensor | None, *rest: Any
) -> Any:
    out, total = _adding.redispatch(keyset, x, residual, gate, *rest)
    needs_gate = gate is not None and ctx.needs_input_grad[3]
    ctx.save_for_backward(x if needs_gate else None, gate, total, *rest[:2])
    ctx.options = rest[2:]
    return out, total


def _adding_backward(ctx: Any, needs: Sequence[bool], grad: Tensor, grad_sum: Tensor) -> Gradients:
    x, gate, *tensors = ctx.saved_tensors
    args = *tensors, *ctx.options
    through, *modulation = differentiate_reference(
        _reference, args, (True, *needs[3:])[: len(args)], grad
    )
    assert through is not None
    total = through + grad_sum
    grad_x = total if gate is None else total * gate
    terms = (
        grad_x if needs[0] else None,
        total if needs[1] else None,
        total.to(compute_dtype(total)) * x if needs[2] else None,
    )
    return *terms, *modulation


_plain = NativeRow("modulated_norm", _reference)
_adding = NativeRow("add_modulated_norm", _adding_reference)
for _row, _derivative in (
    (_plain, Derivative(_forward, _backward)),
    (_adding, Derivative(_adding_forward, _adding_backward)),
):
    register(
        _row,
        derivative=_derivative,
        autocast=lambda cast, *args: args,
        vmap=functools.partial(map_reference, _row),
    )


@sharding_rule("modulated_norm", "add_modulated_norm")
def _rule(*args: Any) -> Rule:
    labels = *row_labels(args[0]), None
    inputs = [broadcast_labels(x if isinstance(x, Tensor) else None, labels) for x in args[1:]]
    return Rule([labels, *inputs], [labels, labels], labels[:-1])
