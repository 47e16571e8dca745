"""What the tensors of a quantised weight stand for."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow

GROUP_SIZE = 128
# The zero point of a 4-bit weight that has none.
MIDDLE = 8


def dequantize(
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    group_size: int = GROUP_SIZE,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(weight - zero_point) * scale`, of shape `(out, in)` or `(experts, out, in)`.

    Args:
        weight: `(out, in)` in int8 or float8_e4m3fn. Or `(out, in / 2)` in uint8, with two 4-bit
            values in a byte and the first in its low bits. All three tensors may have a first
            dimension of experts.
        scale: A row for each group of `in`, or one. A column for each of `out`, for each group of
            them, or one. Of the result's dtype, or with 8 bits of float32.
        zero_point: For 4 bits: uint8 from 0 to 15, of the scale's shape. Without it, all are 8.
        group_size: 64 or 128, or with 4 bits 32. A last group may be shorter.
        out_dtype: By default the scale's.
    """
    out: Tensor = dequantize_row.op(weight, scale, zero_point, group_size, out_dtype)
    return out


def cast_scale(cast: Cast, weight: Tensor | None, scale: Tensor | None) -> Tensor | None:
    """For autocast. 8-bit weights keep a float32 scale."""
    is_wide = scale is not None and scale.dtype == torch.float32
    return scale if is_wide and weight is not None and weight.dtype != torch.uint8 else cast(scale)


def _reference(
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    group_size: int = GROUP_SIZE,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = out_dtype or scale.dtype
    wide = torch.promote_types(dtype, torch.float32)
    values = weight.to(wide)
    if weight.dtype == torch.uint8:
        values = torch.stack(_nibbles(values), -1).flatten(-2)
    *outer, depth = values.shape
    groups = scale.shape[-2]
    length = depth if groups == 1 else group_size
    if groups * length != depth:
        values = F.pad(values, (0, groups * length - depth))
    values = values.reshape(*outer, groups, length)

    def per_group(given: Tensor) -> Tensor:
        rows = given.to(wide).mT
        if rows.shape[-2] not in (1, outer[-1]):
            blocks = torch.arange(outer[-1], device=given.device) // group_size
            rows = rows.index_select(rows.dim() - 2, blocks)
        return rows[..., None]

    if weight.dtype == torch.uint8:
        values = values - (MIDDLE if zero_point is None else _nibbles(per_group(zero_point))[0])
    values = (values * per_group(scale)).flatten(-2)
    return values[..., :depth].to(dtype).contiguous()


def _nibbles(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Of bytes in a floating dtype, for which every runtime has the operators."""
    high = (codes * (1 / 16)).floor()
    return codes - 16 * high, high


dequantize_row = NativeRow("dequantize", _reference)
register(dequantize_row, vmap=functools.partial(map_reference, dequantize_row))
