"""Average pooling and interpolation: linear maps whose gradients are gathers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops.vision import _taps
from torch_kernels.ops.vision._channels import laid_out
from torch_kernels.ops.vision._images import (
    Sizes,
    Sliding,
    given_sides,
    in_format_of,
    is_channels_last,
    on_batch,
    planes_rule,
    pooled_like,
    size_arguments,
    size_tensor,
    vmap_rule,
    widened,
)
from torch_kernels.ops.vision.max_pool import window_of

aten = torch.ops.aten

# By the op's `mode`, and then with `antialias`.
MODES = "nearest", "nearest-exact", "bilinear", "bicubic"
UPSAMPLINGS = (
    *("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d"),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
_METHODS: Sequence[_taps.Method] = (
    *(_taps.nearest, _taps.nearest_exact, _taps.linear),
    *(_taps.cubic, _taps.smooth_linear, _taps.smooth_cubic),
)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`."""
    options = ceil_mode, count_include_pad
    if not input.is_floating_point() or divisor_override == 0:
        given: Any = kernel_size, stride or (), padding, *options, divisor_override
        return F.avg_pool2d(input, *given)
    window = window_of("avg_pool2d", kernel_size, stride, padding)
    return on_batch(_average.op, input, *window, *options, divisor_override or 0)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`."""
    wanted: Any = output_size if isinstance(output_size, Sequence) else [output_size] * 2
    if input.is_floating_point() and input.dim() in (3, 4) and len(wanted) == 2:
        sides = [own if x is None else x for x, own in zip(wanted, input.shape[-2:], strict=True)]
        # PyTorch takes the mean of a whole image, and that is as fast.
        if sides != [1, 1] and 0 not in sides:
            return on_batch(_adaptive.op, input, *size_arguments(input, sides))
    return F.adaptive_avg_pool2d(input, wanted)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`. Volumes and integers go to PyTorch's kernels."""
    dims, given = input.dim() - 2, scale_factor if size is None else size
    values: Any = given if isinstance(given, Sequence) else [given] * dims
    mixing = {1: ("linear",), 2: MODES[2:]}.get(dims, ())
    is_plain = mode in (*MODES[:2], "area") and align_corners is None
    is_served = (
        input.is_floating_point()
        and (mode in mixing or (mixing and is_plain))
        and (not antialias or mode in MODES[2:])
        and (size is None) != (scale_factor is None)
        and (size is None or not recompute_scale_factor)
        and len(values) == dims
        and not any(isinstance(each, Tensor) for each in values)
    )
    if not is_served:  # PyTorch also says what is wrong with a bad call.
        options = mode, align_corners, recompute_scale_factor, antialias
        out: Tensor = F.interpolate(input, size, scale_factor, *options)
        return out

    x, values = (input, values) if dims == 2 else (input.unsqueeze(2), [1, *values])
    sides, steps = values, [None, None]
    if size is None:
        sides = [scaled_side(*each) for each in zip(x.shape[2:], values, strict=True)]
        steps = steps if recompute_scale_factor else [1 / each for each in values]
    if mode == "area":
        out = adaptive_avg_pool2d(x, sides)
    else:
        code = MODES.index("bilinear" if mode == "linear" else mode)
        flags = bool(align_corners), antialias
        out = _interpolation.op(x, *size_arguments(x, sides), *steps, code, *flags)
    return out if dims == 2 else out.squeeze(2)


def scaled_side(side: int, factor: float) -> int:
    """In integers where it can be, which a traced size stays simple in."""
    if factor == int(factor):
        return side * int(factor)
    numerator, denominator = float(factor).as_integer_ratio()
    return side * numerator // denominator if denominator <= 1024 else torch.sym_int(side * factor)


class _Average(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int = 0
    padding_w: int = 0
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int = 0

    @property
    def _as_lists(self) -> list[Any]:
        return [*(list(self[i : i + 2]) for i in (0, 2, 4)), *self[6:8], self[8] or None]

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, *self._as_lists)

    @property
    def sides(self) -> list[Sliding]:
        return [Sliding._make((*self[side:6:2], 1, self.ceil_mode)) for side in (0, 1)]

    def portable(self, x: Tensor) -> Tensor:
        (down, across), counts, divisor = self.sides, self.count_include_pad, self.divisor_override
        return _taps.box(_taps.box(x, across, counts, divisor).mT, down, counts, divisor and 1).mT

    def backward(self, grad: Tensor, x: Tensor) -> Any:
        return aten.avg_pool2d_backward(grad, x, *self._as_lists)


class _Adaptive(NamedTuple):
    size: Tensor | None = None
    height: int = 0
    width: int = 0

    def forward(self, x: Tensor) -> Any:
        return aten._adaptive_avg_pool2d(x, given_sides(*self))

    def portable(self, x: Tensor) -> Tensor:
        return _taps.resample(_taps.adaptive, x, given_sides(*self))

    def backward(self, grad: Tensor, x: Tensor) -> Any:
        return aten._adaptive_avg_pool2d_backward(grad, x)


class _Interpolation(NamedTuple):
    size: Tensor | None = None
    height: int = 0
    width: int = 0
    step_h: float | None = None
    step_w: float | None = None
    mode: int = 0
    align_corners: bool = False
    antialias: bool = False

    @property
    def _kind(self) -> int:
        return self.mode + 2 * self.antialias

    def _call(self, suffix: str, x: Tensor, *sizes: Any) -> Any:
        op = getattr(aten, UPSAMPLINGS[self._kind] + suffix).default
        scales = (None if step is None else 1 / step for step in self[3:5])
        flags = [self.align_corners] * (MODES[self.mode] in MODES[2:])
        return op(x, given_sides(*self[:3]), *sizes, *flags, *scales)

    def forward(self, x: Tensor) -> Any:
        return self._call("", x)

    def portable(self, x: Tensor) -> Tensor:
        sides = given_sides(*self[:3])
        return _taps.resample(_METHODS[self._kind], x, sides, self[3:5], self.align_corners)

    def backward(self, grad: Tensor, x: Tensor) -> Any:
        return self._call("_backward", grad, x.shape)


def _in_float32_on_cuda(cast: Cast, x: Tensor, *options: Any) -> tuple[Any, ...]:
    return widened(x) if x.is_cuda else x, *options


def _register(name: str, kind: Any, **rules: Any) -> NativeRow:
    """`kind` is made from the op's options, and computes with PyTorch's ops."""

    def reference(x: Tensor, *options: Any) -> Tensor:
        return in_format_of(x, kind(*options).forward(widened(x)))

    def portable(x: Tensor, *options: Any) -> Tensor:
        return in_format_of(x, kind(*options).portable(widened(x)))

    def backward_reference(
        grad: Tensor, size: Tensor, channels_last: bool, *options: Any
    ) -> Tensor:
        wide = widened(grad)
        x = wide.new_empty(()).expand(*grad.shape[:2], *size.shape[-2:])
        return laid_out(kind(*options).backward(wide, x).to(grad.dtype), channels_last)

    def describe_gradient(grad: Tensor, size: Tensor, channels_last: bool, *_: Any) -> Tensor:
        return laid_out(grad.new_empty(*grad.shape[:2], *size.shape[-2:]), channels_last)

    def forward(ctx: Any, keyset: DispatchKeySet, x: Tensor, *options: Any) -> Any:
        _save(ctx, size_tensor(x, x.shape[2:]), is_channels_last(x), *options)
        return row.redispatch(keyset, x, *options)

    def backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
        return (transposed.op(grad, *_saved(ctx)),)

    def forward_of_backward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
        _save(ctx, *args[3:])
        return transposed.redispatch(keyset, *args)

    def backward_of_backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
        return (row.op(grad, *_saved(ctx)),)

    row = NativeRow(name, reference, portable=portable)
    register(row, derivative=Derivative(forward, backward), vmap=vmap_rule(row, 0), **rules)
    transposed = NativeRow(f"_{name}_backward", backward_reference)
    derivative = Derivative(forward_of_backward, backward_of_backward)
    register(
        transposed, derivative=derivative, vmap=vmap_rule(transposed, 0), fake=describe_gradient
    )
    sharding_rule(row.name)(planes_rule)
    return row


def _save(ctx: Any, *args: Any) -> None:
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in args))
    ctx.numbers = [None if isinstance(each, Tensor) else each for each in args]


def _saved(ctx: Any) -> list[Any]:
    return [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.numbers, strict=True)]


_average = _register(
    "avg_pool2d", _Average, fake=lambda x, *rest: pooled_like(x, _Average(*rest).sides)
)
_adaptive = _register("adaptive_avg_pool2d", _Adaptive)
_interpolation = _register("interpolate", _Interpolation, autocast=_in_float32_on_cuda)
