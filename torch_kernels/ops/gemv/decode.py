"""`decode_linear`: the layers of a decoding step, with what comes before and after them inside."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.activation import Activation, activate, activation_code
from torch_kernels.ops.gemv.dequantize import GROUP_SIZE, cast_scale, dequantize_row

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
    scales: Sequence[Tensor] = (),
    zero_points: Sequence[Tensor | None] = (),
    group_size: int = GROUP_SIZE,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`, in one kernel for a few rows.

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
        constant_weights: A promise that no kernel just before on the stream writes the weights,
            their scales or the norm's. Hopper then loads them while that kernel still runs.
        scales: One for each weight, if those are quantised as for `dequantize`, all to one dtype.
        zero_points: None at all, or one or None for each weight.
        group_size: Of the scales.
    """
    for name, given in (("biases", biases), ("scales", scales), ("zero_points", zero_points)):
        if not 1 <= len(weights) <= MAX_LAYERS or len(given) not in (0, len(weights)):
            raise ValueError(
                f"decode_linear: there are {len(weights)} weights and {len(given)} {name}, but it "
                f"needs 1 to {MAX_LAYERS} weights, and as many {name} or none"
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
        *padded(scales),
        *padded(zero_points),
        group_size,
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
    scale0: Tensor | None = None,
    scale1: Tensor | None = None,
    scale2: Tensor | None = None,
    zero_point0: Tensor | None = None,
    zero_point1: Tensor | None = None,
    zero_point2: Tensor | None = None,
    group_size: int = GROUP_SIZE,
) -> Tensor:
    if norm != NO_NORM:
        centred = widened(x) - widened(x).mean(-1, keepdim=True) if norm == LAYER_NORM else x
        scaled = normalised(centred, norm_weight, eps, weight_offset)
        x = (scaled if norm_bias is None else scaled + norm_bias).to(x.dtype)
    results = []
    for weight, bias, scale, zero_point in (
        (weight0, bias0, scale0, zero_point0),
        (weight1, bias1, scale1, zero_point1),
        (weight2, bias2, scale2, zero_point2),
    ):
        if weight is not None:
            stored = weight, scale, zero_point, group_size, x.dtype
            plain = weight if scale is None else dequantize_row.reference(*stored)
            results.append(F.linear(x, plain, bias))
    if gated:
        out = activate(results[0], activation) * results[1]
    else:
        out = activate(torch.cat(results, -1) if results[1:] else results[0], activation)
    return (out if residual is None else out + residual).contiguous()


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    def lowered(name: str, arg: Any) -> Any:
        if name.startswith("scale"):
            return cast_scale(cast, args[1], arg)
        return cast(arg) if isinstance(arg, Tensor) and arg.element_size() > 1 else arg

    return tuple(map(lowered, (each.name for each in _row.op._schema.arguments), args))


_row = NativeRow("decode_linear", _reference)
register(_row, vmap=functools.partial(map_reference, _row), autocast=_autocast)
