"""Quantises one weight. Each 4-bit group takes the range that leaves the least error."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from torch_kernels.nn._quantized import QuantizedWeight
from torch_kernels.ops.gemv.dequantize import MIDDLE

Format = Literal["int4", "int8", "fp8"]
STORED_DTYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}

_BOUNDS = {"int4": (0, 15), "int8": (-128, 127), "fp8": (-448, 448)}
# The shares of a 4-bit group's whole range that are tried.
_SHARES = [1 - step / 100 for step in range(-2, 16)]
# Values at a time: on the CPU, what its caches hold.
_CHUNK_ON_CPU, _CHUNK = 1 << 18, 1 << 25


@torch.no_grad()
def quantize_matrices(
    weight: Tensor, form: Format, group_size: int, device: torch.device
) -> QuantizedWeight:
    """`weight` is `(..., out, in)`. The search runs on `device`, and its results come back."""
    *outer, depth = weight.shape
    # Neither transformers nor vLLM reads the zero points of experts.
    has_zero_points = form == "int4" and weight.dim() == 2
    groups = depth // group_size if form == "int4" else 1
    rows = weight.flatten(0, -2)
    values = rows.new_empty(len(rows), depth >> (form == "int4"), dtype=STORED_DTYPES[form])
    scale = rows.new_empty(len(rows), groups)
    zero_point = torch.empty_like(scale, dtype=torch.uint8)
    step = max(1, (_CHUNK_ON_CPU if device.type == "cpu" else _CHUNK) // depth)
    for part in (slice(first, first + step) for first in range(0, len(rows), step)):
        given = rows[part].to(device).float().reshape(-1, groups, depth // groups)
        found_scale, found_zero = _search(given, form, weight.dtype, has_zero_points)
        codes = _encode(given, found_scale, found_zero, form).flatten(1)
        values[part] = codes[:, ::2] + 16 * codes[:, 1::2] if form == "int4" else codes
        scale[part], zero_point[part] = found_scale[..., 0], found_zero[..., 0]
    scale, zero_point = (each.view(*outer, groups).mT for each in (scale, zero_point))
    return QuantizedWeight(
        values.view(*outer, -1), scale, zero_point if has_zero_points else None, group_size
    )


def _search(
    groups: Tensor, form: Format, dtype: torch.dtype, has_zero_points: bool
) -> tuple[Tensor, Tensor]:
    info = torch.finfo(dtype)
    least_scale = max(info.smallest_normal * info.eps, 1e-30)

    def stored(step: Tensor) -> Tensor:
        return (step + least_scale).to(dtype).float()  # Never 0, and subnormals round up.

    largest = groups.abs().amax(-1, keepdim=True)
    if form != "int4":
        # With 8 bits no other range was steadily better: perplexity moved either way.
        least, most = _BOUNDS[form]
        return stored(largest / ((most - least) / 2)), torch.zeros_like(largest)
    # So that the squares neither vanish nor overflow.
    unit = largest.clamp(min=least_scale)
    # The plain squared error would clip the large weights, which matter most.
    importance = (groups / unit).square_()
    importance += importance.mean(-1, keepdim=True) / 4
    best = torch.full_like(unit, torch.inf).expand(3, -1, -1, -1)
    for step, zero_point in _candidates(groups, has_zero_points):
        scale = stored(step)
        decoded = _encode(groups, scale, zero_point, form).sub_(zero_point).mul_(scale)
        error = decoded.sub_(groups).div_(unit).square_().mul_(importance).sum(-1, keepdim=True)
        best = torch.stack([error, scale, zero_point]).where(error < best[0], best)
    return best[1], best[2]


def _candidates(groups: Tensor, has_zero_points: bool) -> Iterator[tuple[Tensor, Tensor]]:
    least, most = _BOUNDS["int4"]
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    if not has_zero_points:
        step = torch.maximum(low / (least - MIDDLE), high / (most - MIDDLE))
        yield from ((step * share, torch.full_like(step, MIDDLE)) for share in _SHARES)
        return
    step = high / most - low / most
    middle = ((low / 2 + high / 2) / step).nan_to_num(0)
    for share in _SHARES:
        yield step * share, (most / 2 - middle / share).round().clamp(least, most)


def _encode(groups: Tensor, scale: Tensor, zero_point: Tensor, form: Format) -> Tensor:
    if form == "fp8":
        return (groups / scale).clamp_(*_BOUNDS[form]).to(STORED_DTYPES[form]).float()
    return (groups * scale.reciprocal()).round_().add_(zero_point).clamp_(*_BOUNDS[form])
