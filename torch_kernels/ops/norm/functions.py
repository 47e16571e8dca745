"""LayerNorm and RMSNorm, alone or fused with the residual add that precedes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_kernels.ops.norm._rows import Norm

_layer_norm = Norm("layer_norm", centered=True)
_rms_norm = Norm("rms_norm", centered=False)
_add_layer_norm = Norm("add_layer_norm", centered=True, plain=_layer_norm)
_add_rms_norm = Norm("add_rms_norm", centered=False, plain=_rms_norm)

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. The output is contiguous and has x's dtype.

    Args:
        x: The input, whose last dimensions are `normalized_shape`.
        normalized_shape: The sizes of the dimensions to normalise over.
        weight: Of that shape and any floating dtype.
        bias: Of that shape and any floating dtype.
        eps: Added to the variance.
        weight_offset: Added to `weight`, if there is one, in float32. 1.0 scales by `1 + weight`.
    """
    dims = _count_dims("layer_norm", x, normalized_shape)
    out: Tensor = _layer_norm.op(x, weight, bias, dims, eps, weight_offset)
    return out


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the arguments of `layer_norm`.

    `eps` defaults to the machine epsilon of float32, or for a float64 input to that of float64.
    """
    dims = _count_dims("rms_norm", x, normalized_shape)
    if eps is None:
        eps = _FLOAT64_EPS if x.dtype == torch.float64 else _FLOAT32_EPS
    out: Tensor = _rms_norm.op(x, weight, dims, eps, weight_offset)
    return out


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(x + residual, ...)` and `x + residual`, from one kernel.

    `residual` broadcasts to x's shape. Both outputs have the promotion of the two dtypes.
    """
    dims = _count_dims("add_layer_norm", x, normalized_shape)
    out, total = _add_layer_norm.op(x, residual, weight, bias, dims, eps, weight_offset)
    return out, total


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, from one kernel.

    `residual` broadcasts to x's shape. Both outputs have the promotion of the two dtypes.
    """
    dims = _count_dims("add_rms_norm", x, normalized_shape)
    if eps is None:
        eps = _FLOAT64_EPS if torch.float64 in (x.dtype, residual.dtype) else _FLOAT32_EPS
    out, total = _add_rms_norm.op(x, residual, weight, dims, eps, weight_offset)
    return out, total


def _count_dims(op_name: str, x: Tensor, normalized_shape: int | Sequence[int]) -> int:
    """What the schemas take in place of `normalized_shape`."""
    is_size = isinstance(normalized_shape, (int, torch.SymInt))
    shape = (normalized_shape,) if is_size else tuple(normalized_shape)  # type: ignore[arg-type]
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"{op_name}: normalized_shape is {list(shape)}, but needs to be one or more of the "
            f"last sizes of x, which has shape {list(x.shape)}"
        )
    return len(shape)
