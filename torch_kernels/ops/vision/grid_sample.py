"""Reads images at the points of a grid, or of an affine map."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet, without_autocast
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.gemm._layer import absent
from torch_kernels.ops.vision import _taps
from torch_kernels.ops.vision._images import (
    IMAGES,
    code_of,
    given_sides,
    in_format_of,
    planes_rule,
    size_arguments,
    vmap_rule,
    widened,
)

aten = torch.ops.aten

_MODES = "bilinear", "nearest", "bicubic"
_PADDINGS = "zeros", "border", "reflection"
_DEFAULTS = 0, 0, False


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.grid_sample`, channels-last if the input is.

    The grid may have any floating dtype. Volumes go to PyTorch's kernels.
    """
    if input.dim() == 5:
        return F.grid_sample(input, grid, mode, padding_mode, bool(align_corners))
    out: Tensor = _grid.op(input, grid, *_options("grid_sample", mode, padding_mode, align_corners))
    return out


def warp_affine(
    input: Tensor,
    theta: Tensor,
    size: Sequence[int] | None = None,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`grid_sample(input, F.affine_grid(theta, ...))`, with the points computed in float32.

    Args:
        input: `(batch, channels, height, width)`.
        theta: `(batch, 2, 3)`, or `(2, 3)` for all images. It maps an output's `(x, y, 1)` to the
            input's `(x, y)`, where each runs from -1 to 1.
        size: Ends in the output's height and width, which are by default the input's.
        mode: As for `grid_sample`.
        padding_mode: Likewise.
        align_corners: Likewise.
    """
    sides = tuple(input.shape if size is None else size)[-2:]
    if len(sides) != 2:
        raise ValueError(f"warp_affine: size is {sides}, but needs to end in a height and a width")
    theta = theta.expand(input.shape[0], -1, -1) if theta.dim() == 2 else theta
    options = _options("warp_affine", mode, padding_mode, align_corners)
    out: Tensor = _affine.op(input, theta, *size_arguments(input, sides), *options)
    return out


def _options(name: str, mode: str, padding: str, align_corners: bool | None) -> tuple[Any, ...]:
    codes = code_of(name, "mode", mode, _MODES), code_of(name, "padding_mode", padding, _PADDINGS)
    return *codes, bool(align_corners)


def _centres(size: int, like: Tensor, align_corners: bool) -> Tensor:
    steps = 2 * torch.arange(size, dtype=like.dtype, device=like.device) + (1 - size)
    return steps.div(torch.sym_max(size - int(align_corners), 1))


def _affine_grid(theta: Tensor, sides: Sequence[int], align_corners: bool) -> Tensor:
    """Not `F.affine_grid`, whose product may be rounded to half precision or to TF32."""
    rows, columns = (_centres(side, theta, align_corners) for side in sides)
    of_x, of_y, shift = theta[:, None, None].unbind(-1)
    return of_x * columns[:, None] + of_y * rows[:, None, None] + shift


def _grid_reference(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    wide = widened(x)
    with without_autocast():
        out = torch.grid_sampler(wide, grid.to(wide.dtype), *options, *_DEFAULTS[len(options) :])
    return in_format_of(x, out)


def _grid_portable(x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool) -> Tensor:
    wide = widened(x)
    out = _taps.sample(wide, grid.to(wide.dtype), _MODES[mode], _PADDINGS[padding], aligns)
    return in_format_of(x, out)


def _warp(
    sample: Any,
    x: Tensor,
    theta: Tensor,
    size: Any = None,
    height: int = 0,
    width: int = 0,
    *options: Any,
) -> Any:
    theta = theta.to(torch.promote_types(x.dtype, torch.float32))
    grid = _affine_grid(theta, given_sides(size, height, width), any(options[2:]))
    return sample(x, grid, *options)


def _backward_reference(
    x: Tensor, positions: Tensor, grad: Tensor, needs_x: bool, needs_positions: bool, *given: Any
) -> tuple[Tensor, Tensor]:
    wide, options = widened(x), (*given, *_DEFAULTS[len(given) :])
    grid, dtype = positions.to(wide.dtype), positions.dtype
    if positions.dim() == 3:
        grid, dtype = _affine_grid(grid, grad.shape[2:], bool(options[2])), wide.dtype
    of_x, of_grid = aten.grid_sampler_2d_backward(
        widened(grad), wide, grid, *options, [needs_x, True]
    )
    return (
        in_format_of(x, of_x) if needs_x else absent(x),
        of_grid.to(dtype).contiguous() if needs_positions else absent(x),
    )


def _derivative(row: NativeRow, first_option: int) -> Derivative:
    def forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
        ctx.save_for_backward(*args[:2])
        ctx.options = args[first_option:]
        return row.redispatch(keyset, *args)

    return Derivative(forward, _backward)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    x, positions = ctx.saved_tensors
    of_x, of_positions = _gradients.op(x, positions, grad, *needs[:2], *ctx.options)
    if needs[1] and positions.dim() == 3:
        rows, columns = of_positions.sum(2), of_positions.sum(1)
        moments = (
            (each * _centres(each.shape[1], each, any(ctx.options[2:])).unsqueeze(1)).sum(1)
            for each in (columns, rows)
        )
        of_positions = torch.stack([*moments, rows.sum(1)], -1)
    return of_x if needs[0] else None, of_positions if needs[1] else None


def _autocast(cast: Cast, x: Tensor, positions: Tensor, *options: Any) -> tuple[Any, ...]:
    # PyTorch's promotes them on CUDA, and takes float32 on the CPU.
    is_kept = x.is_cuda and x.dtype == positions.dtype
    return x if is_kept else widened(x), positions, *options


_grid = NativeRow("grid_sample", _grid_reference, portable=_grid_portable)
register(_grid, derivative=_derivative(_grid, 2), autocast=_autocast, vmap=vmap_rule(_grid, 0, 1))

_affine = NativeRow(
    "warp_affine",
    functools.partial(_warp, _grid_reference),
    portable=functools.partial(_warp, _grid_portable),
)
register(_affine, derivative=_derivative(_affine, 5), vmap=vmap_rule(_affine, 0, 1))

_gradients = NativeRow("_grid_sample_backward", _backward_reference)
register(_gradients, autocast=lambda cast, *args: args, vmap=vmap_rule(_gradients, 0, 1, 2))


@sharding_rule("grid_sample", "warp_affine")
def _rule(x: Tensor, positions: Tensor, *options: Any) -> Rule:
    return planes_rule(x)._replace(inputs=[IMAGES, ("batch", *[None] * (positions.dim() - 1))])
