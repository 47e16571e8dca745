"""Resampling as gathers, one dimension at a time, for the runtimes that an op is exported to.

The positions are those that PyTorch's kernels compute, which ONNX's and TVM's own operators miss.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels.ops.vision._images import Sliding, widened

aten = torch.ops.aten

# Resamples the last dimension, given each output's number, the scale and `align_corners`.
Method = Callable[[Tensor, Tensor, Any, bool], Tensor]


def _take(x: Tensor, positions: Tensor) -> Tensor:
    inside = positions.long().clamp(0, x.shape[-1] - 1)
    taken: Tensor = aten._unsafe_index(x, [*[None] * (x.dim() - 1), inside])
    return taken


def nearest(x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    is_doubled = statically_known_true(steps.shape[0] == 2 * x.shape[-1])
    return _take(x, steps * (0.5 if is_doubled else scale))


def nearest_exact(x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    return _take(x, (steps + 0.5) * scale)


def _centres(steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres: Tensor = steps * scale if aligns_corners else (steps + 0.5) * scale - 0.5
    return centres


def linear(x: Tensor, steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres = _centres(steps, scale, aligns_corners).clamp(min=0)
    left = centres.floor()
    share = centres - left
    return _take(x, left) * (1 - share) + _take(x, left + 1) * share


def _cubic_filter(distance: Tensor, sharpness: float) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, far.where(distance < 2, 0))


def cubic(x: Tensor, steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres = _centres(steps, scale, aligns_corners)
    taps = centres.floor() + torch.arange(-1, 3, device=x.device).unsqueeze(1)
    weights = _cubic_filter((taps - centres).abs(), -0.75)
    return functools.reduce(torch.add, (_take(x, taps[i]) * weights[i] for i in range(4)))


def _antialiased(radius: int, x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    """The filter is stretched over all the elements that one output stands for."""
    if isinstance(scale, Tensor):
        stretch: Any = scale.clamp(min=1)
        widest = x.shape[-1] // torch.sym_max(steps.shape[0] - 1, 1) + 1
    else:
        stretch, widest = max(scale, 1), math.ceil(scale or 1)
    centres, support = ((steps + 0.5) * scale).unsqueeze(1), radius * stretch
    first = (centres - support + 0.5).floor().clamp(min=0)
    taps = first + torch.arange(2 * radius * widest + 1, device=x.device)
    is_used = (taps < (centres + support + 0.5).floor()) & (taps < x.shape[-1])
    distance = ((taps - centres + 0.5) / stretch).abs()
    weights = (1 - distance).clamp(min=0) if radius == 1 else _cubic_filter(distance, -0.5)
    weights = weights.where(is_used, 0)
    total = weights.sum(1, keepdim=True)
    return (_take(x, taps) * (weights / total.where(total != 0, 1))).where(is_used, 0).sum(-1)


smooth_linear, smooth_cubic = (functools.partial(_antialiased, radius) for radius in (1, 2))


def adaptive(x: Tensor, steps: Tensor, *_: Any) -> Tensor:
    length, size, outputs = x.shape[-1], steps.shape[0], steps.long().unsqueeze(1)
    first, end = outputs * length // size, ((outputs + 1) * length + size - 1) // size
    taps = first + torch.arange(length // size + 2, device=x.device)
    return _take(x, taps).where(taps < end, 0).sum(-1) / (end - first).squeeze(1)


def _windows(x: Tensor, window: Sliding) -> tuple[Tensor, Tensor]:
    """The taps of each output, and whether they are inside."""
    count = window.positions(x.shape[-1])
    if statically_known_true(count < 1):
        raise RuntimeError(f"a side of {x.shape[-1]} has no room for the window {window}")
    firsts = torch.arange(count, device=x.device) * window.stride
    taps = torch.arange(window.size, device=x.device) * window.dilation - window.padding
    taps = firsts.unsqueeze(1) + taps
    return taps, (taps >= 0) & (taps < x.shape[-1])


def box(x: Tensor, window: Sliding, counts_padding: bool, divisor: int) -> Tensor:
    taps, is_inside = _windows(x, window)
    counted = taps < x.shape[-1] + window.padding if counts_padding else is_inside
    return _take(x, taps).where(is_inside, 0).sum(-1) / (divisor or counted.sum(1))


def peaks(x: Tensor, window: Sliding) -> Tensor:
    taps, is_inside = _windows(x, window)
    return _take(x, taps).where(is_inside, -math.inf).amax(-1)


def sample(x: Tensor, grid: Tensor, mode: str, padding: str, aligns_corners: bool) -> Tensor:
    """`grid_sample`, also at points that are huge or NaN."""

    def padded(at: Tensor, size: Tensor) -> Tensor:
        if padding == "reflection":
            low, length = (0.0, size - 1) if aligns_corners else (-0.5, size)
            folded = (at - low).abs().fmod(2 * length)
            at = folded.minimum(2 * length - folded) + low
        return at if padding == "zeros" else at.where(at > 0, 0).minimum(size - 1)

    def taps(side: int) -> tuple[Tensor, Tensor, Tensor]:
        """Pixels, whether they are inside, and weights, as `(batch, taps, points)`."""
        size, at = x.new_full((), x.shape[2 + side]), grid[..., 1 - side].flatten(1).unsqueeze(1)
        at = (at + 1) / 2 * (size - 1) if aligns_corners else ((at + 1) * size - 1) / 2
        steps = torch.arange(4 if mode == "bicubic" else 2, device=x.device).unsqueeze(1)
        if mode == "bicubic":
            pixels = padded(at.floor() + (steps - 1), size)
            distance = (at - at.floor() - (steps - 1)).abs()
            weights = _cubic_filter(distance, -0.75).where(distance >= 0, math.nan)
        elif mode == "bilinear":
            at = padded(at, size)
            pixels, share = at.floor() + steps, at - at.floor()
            weights = share.where(steps == 1, 1 - share).where(share >= 0, 0)
        else:
            pixels, weights = padded(at, size).round(), torch.ones_like(at)
        is_inside = (pixels >= 0) & (pixels < size)
        return pixels.where(is_inside, 0).long(), is_inside, weights

    down, across = ([each.unsqueeze(2 - side) for each in taps(side)] for side in (0, 1))
    index, is_inside, weights = (
        each.flatten(1, 2).unsqueeze(1)
        for each in (down[0] * x.shape[3] + across[0], down[1] & across[1], down[2] * across[2])
    )
    values = x.flatten(2).gather(2, index.flatten(2).expand(-1, x.shape[1], -1))
    values = values.reshape(*x.shape[:2], *index.shape[2:]).where(is_inside, 0)
    return (values * weights).sum(2).reshape(*x.shape[:2], *grid.shape[1:3])


def resample(
    method: Method,
    x: Tensor,
    sizes: Sequence[int],
    steps: Sequence[float | None] = (None, None),
    aligns_corners: bool = False,
) -> Tensor:
    """A step is the inverse of a scale factor."""
    is_mixing = method not in (nearest, nearest_exact)
    out = widened(x) if is_mixing else x
    dtype = out.dtype if is_mixing else torch.float32
    for dim in reversed(range(2, x.dim())):
        length, size = x.shape[dim], sizes[dim - 2]
        if statically_known_true(length == size) and method in (nearest, linear):
            continue
        if aligns_corners:
            scale = _ratio(length - 1, torch.sym_max(size - 1, 1), out, dtype)
            scale = 0.0 if statically_known_true(size == 1) else scale
        else:
            scale = steps[dim - 2] or _ratio(length, size, out, dtype)
        outputs = torch.arange(size, dtype=dtype, device=x.device)
        out = method(out.transpose(dim, -1), outputs, scale, aligns_corners).transpose(dim, -1)
    return out.to(x.dtype).clone(memory_format=torch.contiguous_format)


def _ratio(length: Any, size: Any, like: Tensor, dtype: torch.dtype) -> Any:
    is_static = isinstance(length, int) and isinstance(size, int)
    return (length if is_static else like.new_full((), length, dtype=dtype)) / size
