"""Pooling, interpolation, sampling and deformable convolution."""

import torch
import torch.nn.functional as F

from tests.op_table.base import Op
from tests.op_table.convolution import channels_last

INTERPOLATIONS = "nearest", "nearest-exact", "bilinear", "bicubic"
SAMPLINGS = "bilinear", "nearest", "bicubic"
PADDINGS = "zeros", "border", "reflection"


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_defaults(given, *defaults):
    return *given, *defaults[len(given) :]


def _pull(function, x, grad):
    return torch.func.vjp(function, x)[1](grad)[0]


def _zeros_for(grad, size):
    return grad.new_zeros(*grad.shape[:2], *size.shape[-2:])


def pytorch_max_pool(x, *options, **more):
    o = _with_defaults(options, 0, 0, 0, 0, 0, 0, 1, 1, False)
    return F.max_pool2d(x, o[:2], o[2:4], o[4:6], o[6:8], o[8], **more)


def pytorch_max_pool_forward(x, kernel_h, kernel_w, *steps):
    """For windows without padding or dilation."""
    windows = x.unfold(2, kernel_h, steps[0]).unfold(3, kernel_w, steps[1]).flatten(4)
    return windows.amax(4), windows.argmax(4).to(torch.uint8)


def pytorch_max_pool_backward(grad, choices, size, kernel_h, kernel_w, *steps):
    def chosen(x):
        windows = x.unfold(2, kernel_h, steps[0]).unfold(3, kernel_w, steps[1]).flatten(4)
        return windows.gather(4, choices.long().unsqueeze(4)).squeeze(4)

    return _pull(chosen, _zeros_for(grad, size), grad)


def pytorch_avg_pool(x, *options):
    o = _with_defaults(options, 0, 0, 0, 0, 0, 0, False, True, 0)
    # On CUDA, PyTorch's gradient of a padded channels-last image is wrong.
    return F.avg_pool2d(x.contiguous(), o[:2], o[2:4], o[4:6], *o[6:8], o[8] or None)


def _sides(size, height, width):
    return (height, width) if size is None else size.shape[-2:]


def pytorch_adaptive_pool(x, size=None, height=0, width=0):
    return F.adaptive_avg_pool2d(x, _sides(size, height, width))


def pytorch_interpolate(x, *options):
    *sides, step_h, step_w, mode, aligns, antialias = _with_defaults(
        options, None, 0, 0, None, None, 0, False, False
    )
    given = (_sides(*sides), None) if step_h is None else (None, (1 / step_h, 1 / step_w))
    flags = {"align_corners": aligns, "antialias": antialias} if mode > 1 else {}
    source = wide(x) if antialias and x.is_cpu else x
    out = F.interpolate(source, *given, INTERPOLATIONS[mode], **flags)
    return out.to(x.dtype) if x.is_cpu else out


def _transposed(function):
    def backward(grad, size, _, *options):
        return _pull(lambda x: function(x, *options), _zeros_for(grad, size), grad)

    return backward


def pytorch_grid_sample(x, grid, *options):
    mode, padding, aligns = _with_defaults(options, 0, 0, False)
    # In half precision PyTorch rounds the positions on the CPU, and takes no wider grid.
    grid = grid.to(wide(x).dtype)
    return F.grid_sample(wide(x), grid, SAMPLINGS[mode], PADDINGS[padding], aligns).to(x.dtype)


def pytorch_warp_affine(x, theta, size, height, width, *options):
    shape = *x.shape[:2], *_sides(size, height, width)
    grid = F.affine_grid(theta.to(wide(x).dtype), shape, any(options[2:]))
    return pytorch_grid_sample(x, grid, *options)


def pytorch_grid_sample_backward(x, grid, grad, needs_x, needs_grid, *options):
    return torch.func.vjp(lambda *args: pytorch_grid_sample(*args, *options), x, grid)[1](grad)


def pytorch_columns(x, offset, weight, mask, *steps):
    """A linear interpolation weighs each pixel by a tent around the point."""
    steps, window = _with_defaults(steps, 1, 1, 0, 0, 1, 1), weight.shape[2:]
    moves = offset.to(wide(x).dtype).unflatten(1, (-1, *window, 2))

    def tents(side):
        stride, padding, dilation = steps[side::2]
        taps, starts, pixels = (
            torch.arange(each.shape[2 + side], device=x.device) for each in (weight, offset, x)
        )
        places = taps.view(-1, *[1] * (3 - side)) * dilation - padding
        position = moves[:, :, :, :, side] + (places + starts.view(-1, *[1] * (1 - side)) * stride)
        left, share = position.floor().unsqueeze(-1), (position - position.floor()).unsqueeze(-1)
        tent = (pixels == left) * (1 - share) + (pixels == left + 1) * share
        return tent.flatten(4, 5).flatten(2, 3)

    planes = wide(x).unflatten(1, (moves.shape[1], -1))
    columns = torch.einsum("ngchw,ngkph,ngkpw->npkgc", planes, tents(0), tents(1))
    if mask is not None:
        factors = mask.flatten(2).unflatten(1, (moves.shape[1], -1))
        columns = columns * factors.permute(0, 3, 2, 1).unsqueeze(-1)
    return columns.flatten(3).to(x.dtype)


def pytorch_columns_backward(x, offset, weight, mask, grad, needs_x, needs_points, *steps):
    def columns(x, offset, mask):
        return pytorch_columns(x, offset, weight, mask, *steps)

    return torch.func.vjp(columns, x, offset, mask)[1](grad)


def pytorch_deform_conv(x, offset, weight, bias=None, mask=None, *steps):
    columns = pytorch_columns(x, offset, weight, mask, *steps).permute(0, 3, 1, 2)
    out = F.conv2d(
        columns, weight.flatten(2).unsqueeze(2), bias, groups=x.shape[1] // weight.shape[1]
    )
    return out.reshape(*out.shape[:2], *offset.shape[2:])


def _distinct(t, *shape):
    """Ties would make the gradient depend on the dtype."""
    order = t(*shape, dtype=torch.float32).flatten(2).argsort(2).view(shape)
    return (order / 32 - 2).to(t.dtype)


def _size(t, height, width):
    return t(0, height, width, dtype=torch.float32).to(torch.uint8)


MAX_POOL = {
    "resnet": lambda t: (channels_last(_distinct(t, 2, 16, 9, 8)), 3, 3, 2, 2, 1, 1),
    "dilated": lambda t: (_distinct(t, 3, 5, 11, 10), 2, 4, 3, 1, 1, 2, 2, 2, True),
    "offset": lambda t: (channels_last(_distinct(t, 2, 9, 6, 12))[:, 1:, :, ::2], 2, 2, 2, 2),
    "empty": lambda t: (t(0, 3, 4, 4), 2, 2, 2, 2),
}
AVG_POOL = {
    "halving": lambda t: (channels_last(t(2, 16, 10, 8)), 2, 2, 2, 2),
    "padded": lambda t: (t(3, 5, 11, 10), 3, 4, 2, 3, 1, 2, True, False),
    "counted": lambda t: (channels_last(t(2, 3, 6, 7)), 3, 3, 2, 2, 1, 1, True),
    "gaps": lambda t: (t(1, 9, 12, 9)[:, 1:], 2, 1, 5, 3, 0, 0, False, True, 7),
}
ADAPTIVE_POOL = {
    "uneven": lambda t: (channels_last(t(2, 8, 10, 7)), None, 3, 5),
    "wide": lambda t: (t(2, 3, 4, 70), _size(t, 7, 2)),
}
INTERPOLATE = {
    "bilinear": lambda t: (channels_last(t(2, 16, 5, 4)), None, 10, 8, 0.5, 0.5, 2),
    "nearest": lambda t: (t(2, 3, 7, 10), None, 11, 7, 1 / 1.7, 1 / 0.7),
    "nearest_exact": lambda t: (t(2, 9, 7, 10), _size(t, 3, 13), 0, 0, None, None, 1),
    "bicubic_corners": lambda t: (t(2, 5, 3, 6), None, 13, 4, None, None, 3, True),
    "smooth_bilinear": lambda t: (t(1, 3, 40, 5), None, 3, 8, None, None, 2, False, True),
    "smooth_bicubic": lambda t: (
        channels_last(t(2, 8, 9, 50)),
        None,
        7,
        3,
        None,
        None,
        3,
        False,
        True,
    ),
    "empty": lambda t: (t(0, 3, 4, 4), None, 2, 7, None, None, 2),
}


def _grid(t, *sizes, dtype=None):
    return t(*sizes, 2, scale=0.8, dtype=dtype)


GRID_SAMPLE = {
    "channels_last": lambda t: (channels_last(t(2, 24, 5, 7)), _grid(t, 2, 6, 3)),
    "reflected": lambda t: (t(2, 11, 6, 5), _grid(t, 2, 4, 7, dtype=t.wide), 2, 2, True),
    "nearest_border": lambda t: (t(2, 3, 6, 5), _grid(t, 2, 7, 4).transpose(1, 2), 1, 1),
    "no_points": lambda t: (t(2, 3, 6, 5), _grid(t, 2, 0, 4)),
}
WARP_AFFINE = {
    "channels_last": lambda t: (channels_last(t(2, 8, 5, 7)), t(2, 2, 3, scale=0.6), None, 6, 4),
    "sized": lambda t: (t(2, 3, 6, 5), t(2, 2, 3, dtype=t.wide), _size(t, 3, 8), 0, 0, 2, 1, True),
}


def _deformed(t, channels, filters, groups, parts, sides, *steps):
    """With a window of 3 x 2 on images of 6 x 7."""
    weight = t.weight(filters, 6 * channels // groups).view(filters, -1, 3, 2)
    mask = t(2, 6 * parts, *sides).sigmoid()
    return t(2, channels, 6, 7), t(2, 12 * parts, *sides), weight, t(filters), mask, *steps


DEFORM_CONV = {
    "modulated": lambda t: _deformed(t, 16, 24, 1, 2, (6, 6), 1, 1, 1, 0),
    "grouped": lambda t: _deformed(t, 6, 9, 3, 2, (2, 7), 2, 1, 1, 1, 2, 2),
    "plain": lambda t: (channels_last(t(2, 8, 4, 5)), t(2, 8, 3, 4), t(16, 8, 2, 2, scale=0.2)),
}


def _for_columns(t):
    x, offset, weight, _, *rest = DEFORM_CONV["grouped"](t)
    return x, offset, weight, *rest


def _gradients(name, pytorch, kernel, sample):
    return Op(name, pytorch, kernel, {"one": sample}, (), differentiable=False)


def _choices(t):
    return t.targets(6, 2, 8, 4, 3, ignored=0, dtype=torch.uint8)


OPS = (
    Op("max_pool2d", pytorch_max_pool, "max_pool", MAX_POOL, ("resnet",)),
    Op("avg_pool2d", pytorch_avg_pool, "resample", AVG_POOL, ("padded",)),
    Op("adaptive_avg_pool2d", pytorch_adaptive_pool, "resample", ADAPTIVE_POOL, ("uneven",)),
    Op("interpolate", pytorch_interpolate, "resample", INTERPOLATE, ("bilinear",)),
    # PyTorch's has no second derivative and no tangent, so its gradients have tests of their own.
    *(
        Op(name, pytorch, "sample_points", samples, ("channels_last",), differentiable=False)
        for name, pytorch, samples in [
            ("grid_sample", pytorch_grid_sample, GRID_SAMPLE),
            ("warp_affine", pytorch_warp_affine, WARP_AFFINE),
        ]
    ),
    Op(
        "deform_conv2d",
        pytorch_deform_conv,
        "gemm_sm90",
        DEFORM_CONV,
        ("modulated",),
        mapped_in_one_call=(0, 1, 4),
    ),
    _gradients(
        "_max_pool2d_forward",
        pytorch_max_pool_forward,
        "max_pool",
        lambda t: (channels_last(_distinct(t, 2, 8, 9, 5)), 2, 3, 2, 1),
    ),
    _gradients(
        "_max_pool2d_backward",
        pytorch_max_pool_backward,
        "max_pool backward",
        lambda t: (t(2, 8, 4, 3), channels_last(_choices(t)), _size(t, 9, 5), 2, 3, 2, 1),
    ),
    _gradients(
        "_avg_pool2d_backward",
        _transposed(pytorch_avg_pool),
        "resample backward",
        lambda t: (t(2, 8, 4, 3), _size(t, 9, 5), True, 2, 3, 2, 1),
    ),
    _gradients(
        "_adaptive_avg_pool2d_backward",
        _transposed(pytorch_adaptive_pool),
        "resample backward",
        lambda t: (t(2, 3, 4, 3), _size(t, 9, 2), False, None, 4, 3),
    ),
    _gradients(
        "_interpolate_backward",
        _transposed(pytorch_interpolate),
        "resample backward",
        lambda t: (t(2, 3, 4, 9), _size(t, 9, 2), False, None, 4, 9, None, None, 3),
    ),
    _gradients(
        "_grid_sample_backward",
        pytorch_grid_sample_backward,
        "sample_points backward",
        lambda t: (*GRID_SAMPLE["channels_last"](t), t(2, 24, 6, 3), True, True),
    ),
    _gradients("_deform_columns", pytorch_columns, "sample_points", _for_columns),
    _gradients(
        "_deform_columns_backward",
        pytorch_columns_backward,
        "sample_points backward",
        lambda t: (*(args := _for_columns(t))[:4], t(2, 14, 6, 6), True, True, *args[4:]),
    ),
)
