"""`interpolate`, one dimension at a time, with the positions that PyTorch's kernels compute."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels._torch_compat import upsample_compute_output_size
from tvm_bridge.importing.decompositions._spellings import widened

aten = torch.ops.aten

# Resamples the last dimension, given each output's number, the scale and `align_corners`.
Method = Callable[[Tensor, Tensor, Any, bool], Tensor]


def _take(x: Tensor, positions: Tensor) -> Tensor:
    inside = positions.long().clamp(0, x.shape[-1] - 1)
    taken: Tensor = aten._unsafe_index(x, [*[None] * (x.dim() - 1), inside])
    return taken


def _nearest(x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    is_doubled = statically_known_true(steps.shape[0] == 2 * x.shape[-1])
    return _take(x, steps * (0.5 if is_doubled else scale))


def _nearest_exact(x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    return _take(x, (steps + 0.5) * scale)


def _centres(steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres: Tensor = steps * scale if aligns_corners else (steps + 0.5) * scale - 0.5
    return centres


def _linear(x: Tensor, steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres = _centres(steps, scale, aligns_corners).clamp(min=0)
    left = centres.floor()
    share = centres - left
    return _take(x, left) * (1 - share) + _take(x, left + 1) * share


def _cubic_filter(distance: Tensor, sharpness: float) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, far.where(distance < 2, 0))


def _cubic(x: Tensor, steps: Tensor, scale: Any, aligns_corners: bool) -> Tensor:
    centres = _centres(steps, scale, aligns_corners)
    taps = centres.floor() + torch.arange(-1, 3, device=x.device).unsqueeze(1)
    weights = _cubic_filter((taps - centres).abs(), -0.75)
    return functools.reduce(torch.add, (_take(x, taps[i]) * weights[i] for i in range(4)))


def _antialiased(radius: int, x: Tensor, steps: Tensor, scale: Any, _: bool) -> Tensor:
    """The filter is stretched over all the elements that one output stands for."""
    if isinstance(scale, Tensor):
        raise NotImplementedError("TVM cannot import antialiasing at a dynamic scale")
    stretch, centres = max(scale, 1), ((steps + 0.5) * scale).unsqueeze(1)
    support = radius * stretch
    first = (centres - support + 0.5).floor().clamp(min=0)
    taps = first + torch.arange(2 * math.ceil(support) + 1, device=x.device)
    is_used = taps < (centres + support + 0.5).floor().clamp(max=x.shape[-1])
    distance = ((taps - centres + 0.5) / stretch).abs()
    weights = (1 - distance).clamp(min=0) if radius == 1 else _cubic_filter(distance, -0.5)
    weights = weights.where(is_used, 0)
    total = weights.sum(1, keepdim=True)
    return (_take(x, taps) * (weights / total.where(total != 0, 1))).where(is_used, 0).sum(-1)


def _resample(method: Method, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    *flags, factors = options
    is_mixing, aligns_corners = bool(flags), any(flags)
    if is_mixing and not x.is_floating_point():
        raise NotImplementedError(f"TVM cannot import an interpolation that mixes {x.dtype} values")
    sizes = upsample_compute_output_size(x.shape, sizes, factors)
    out = widened(x) if is_mixing else x
    dtype = out.dtype if is_mixing else torch.float32
    for dim in reversed(range(2, x.dim())):
        length, size = x.shape[dim], sizes[dim - 2]
        if statically_known_true(length == size) and method in (_nearest, _linear):
            continue
        if aligns_corners:
            scale = _ratio(length - 1, torch.sym_max(size - 1, 1), out, dtype)
            scale = 0.0 if statically_known_true(size == 1) else scale
        else:
            scale = 1 / factors[dim - 2] if factors else _ratio(length, size, out, dtype)
        steps = torch.arange(size, dtype=dtype, device=x.device)
        out = method(out.transpose(dim, -1), steps, scale, aligns_corners).transpose(dim, -1)
    return out.to(x.dtype).clone(memory_format=torch.contiguous_format)


def _ratio(length: Any, size: Any, like: Tensor, dtype: torch.dtype) -> Any:
    is_static = isinstance(length, int) and isinstance(size, int)
    return (length if is_static else like.new_full((), length, dtype=dtype)) / size


_METHODS: dict[Method, Sequence[str]] = {
    _nearest: [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    _nearest_exact: [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    _linear: ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    _cubic: ["upsample_bicubic2d"],
    functools.partial(_antialiased, 1): ["_upsample_bilinear2d_aa"],
    functools.partial(_antialiased, 2): ["_upsample_bicubic2d_aa"],
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).vec: functools.partial(_resample, method)
    for method, names in _METHODS.items()
    for name in names
}
