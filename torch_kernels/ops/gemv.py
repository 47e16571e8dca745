"""`decode_linear`: the layers of a decoding step, with what comes before and after them inside."""

import functools
from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.activation import Activation, activate, activation_code

Operand = TypeVar("Operand")

NO_NORM, RMS_NORM, LAYER_NORM = range(3)
MAX_LAYERS = 3
_NORMS = {None: NO_NORM, "rms": RMS_NORM, "layer": LAYER_NORM}


def decode_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] = (),
    *,
    residual: Tensor | None = None,
    norm: Literal["rms", "layer"] | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: Activation | None = None,
    gated: bool = False,
    constant_weights: bool = False,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`, in one kernel for up to 64 rows.

    Args:
        x: (..., in).
        weights: One to three, each (out, in). Their results are concatenated.
        biases: None at all, or one or None for each weight.
        residual: Of the result's shape.
        norm: Over the last dimension. It scales by `norm_weight + weight_offset`.
        norm_weight: (in,).
        norm_bias: (in,).
        eps: Added to the variance.
        weight_offset: 1 for Gemma's norm.
        activation: As in `linear`.
        gated: There are two layers, and the second multiplies the activation of the first.
        constant_weights: A promise that no kernel just before on the stream writes `weights`,
            `norm_weight` or `norm_bias`. Hopper then loads them while that kernel still runs.
    """
    if not 1 <= len(weights) <= MAX_LAYERS or len(biases) not in (0, len(weights)):
        raise ValueError(
            f"decode_linear: there are {len(weights)} weights and {len(biases)} biases, but it "
            f"needs 1 to {MAX_LAYERS} weights, and as many biases or none"
        )
    if norm not in _NORMS:
        raise ValueError(f"decode_linear: norm is {norm!r}, but must be 'rms', 'layer' or None")
    out: Tensor = _row.op(
        x,
        *padded(weights),
        *padded(biases),
        residual,
        norm_weight,
        norm_bias,
        _NORMS[norm],
        eps,
        weight_offset,
        activation_code("decode_linear", activation),
        gated,
        constant_weights,
    )
    return out


def padded(operands: Sequence[Operand]) -> list[Operand | None]:
    return [*operands, *[None] * (MAX_LAYERS - len(operands))]


def normalised(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """RMSNorm, left in at least float32."""
    x = widened(x)
    x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    return x if weight is None else x * (widened(weight) + weight_offset)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reference(
    x: Tensor,
    weight0: Tensor,
    weight1: Tensor | None = None,
    weight2: Tensor | None = None,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm: int = NO_NORM,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    activation: int = 0,
    gated: bool = False,
    constant_weights: bool = False,
) -> Tensor:
    if norm != NO_NORM:
        centred = widened(x) - widened(x).mean(-1, keepdim=True) if norm == LAYER_NORM else x
        scaled = normalised(centred, norm_weight, eps, weight_offset)
        x = (scaled if norm_bias is None else scaled + norm_bias).to(x.dtype)
    layers = zip((weight0, weight1, weight2), (bias0, bias1, bias2), strict=True)
    results = [F.linear(x, weight, bias) for weight, bias in layers if weight is not None]
    if gated:
        out = activate(results[0], activation) * results[1]
    else:
        out = activate(torch.cat(results, -1) if results[1:] else results[0], activation)
    return (out if residual is None else out + residual).contiguous()


_row = NativeRow("decode_linear", _reference)
register(
    _row,
    vmap=functools.partial(map_reference, _row),
    autocast=lambda cast, *args: tuple(cast(x) if isinstance(x, Tensor) else x for x in args),
)
