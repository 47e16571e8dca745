"""`interpolate`, with the positions that PyTorch's kernels compute."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import upsample_compute_output_size
from torch_kernels.ops.vision import _taps

aten = torch.ops.aten


def _resample(method: _taps.Method, x: Tensor, sizes: Any, *options: Any) -> Tensor:
    *flags, factors = options
    if flags and not x.is_floating_point():
        raise NotImplementedError(f"TVM cannot import an interpolation that mixes {x.dtype} values")
    sizes = upsample_compute_output_size(x.shape, sizes, factors)
    steps = [1 / each for each in factors] if factors else [None] * len(sizes)
    return _taps.resample(method, x, sizes, steps, any(flags))


_METHODS: dict[_taps.Method, Sequence[str]] = {
    _taps.nearest: [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    _taps.nearest_exact: [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    _taps.linear: ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
    _taps.cubic: ["upsample_bicubic2d"],
    _taps.smooth_linear: ["_upsample_bilinear2d_aa"],
    _taps.smooth_cubic: ["_upsample_bicubic2d_aa"],
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).vec: functools.partial(_resample, method)
    for method, names in _METHODS.items()
    for name in names
}
