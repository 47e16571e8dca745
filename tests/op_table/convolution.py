"""`conv2d`."""

import torch
import torch.nn.functional as F

from tests.op_table.base import ACTIVATIONS, GELU, NONE, RELU, SILU, Op

_DEFAULTS = 1, 1, 0, 0, 1, 1, 1, NONE, False


def pytorch_conv2d(x, weight, bias=None, residual=None, *options):
    *window, groups, activation, residual_first = *options, *_DEFAULTS[len(options) :]
    if bias is not None and bias.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
        sums = pytorch_conv2d(x, weight, None, None, *window, groups) + bias[:, None, None]
        return _epilogue(sums, residual, activation, residual_first).to(x.dtype)
    out = F.conv2d(x, weight, bias, window[:2], window[2:4], window[4:], groups)
    return _epilogue(out, residual, activation, residual_first)


def _epilogue(out, residual, activation, residual_first):
    if residual is None:
        return ACTIVATIONS[activation](out)
    if residual_first:
        return ACTIVATIONS[activation](out + residual)
    return ACTIVATIONS[activation](out) + residual


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def _filters(t, count, *shape):
    return t.weight(count, shape[0] * shape[1] * shape[2]).view(count, *shape)


def _options(
    stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, activation=NONE, first=False
):
    return *stride, *padding, *dilation, groups, activation, first


def _block(t, activation, first, bias_dtype=None):
    """These share their sizes, as cuDNN takes long to plan each."""
    x, weight = channels_last(t(2, 16, 6, 5)), channels_last(_filters(t, 24, 16, 3, 3))
    residual = channels_last(t(2, 24, 6, 5))
    options = _options(padding=(1, 1), activation=activation, first=first)
    return x, weight, t(24, dtype=bias_dtype), residual, *options


SAMPLES = {
    "everything": lambda t: _block(t, GELU, False),
    "resnet": lambda t: _block(t, RELU, True),
    "resnet_wide_bias": lambda t: _block(t, RELU, True, t.wide),
    "relu_residual": lambda t: _block(t, RELU, False),
    "residual_then_silu": lambda t: _block(t, SILU, True),
    "rgb_stem": lambda t: (
        *(t(2, 3, 18, 17), _filters(t, 16, 3, 7, 7), t(16), None),
        *_options((2, 2), (3, 3), activation=RELU),
    ),
    "pointwise": lambda t: (channels_last(t(3, 24, 5, 4)), _filters(t, 40, 24, 1, 1)),
    "strided_pointwise": lambda t: (
        *(channels_last(t(3, 24, 5, 8)), _filters(t, 40, 24, 1, 1), None, None),
        *_options((2, 3)),
    ),
    "pointwise_wide_bias": lambda t: (
        *(channels_last(t(3, 24, 5, 4)), _filters(t, 40, 24, 1, 1)),
        t(40, dtype=t.wide),
    ),
    "odd_dilated": lambda t: (
        *(t(2, 19, 11, 9), channels_last(_filters(t, 13, 19, 3, 2)), t(13), t(13, 1, 1)),
        *_options((2, 1), (1, 2), (2, 3)),
    ),
    "offset": lambda t: (
        channels_last(t(2, 17, 6, 7))[:, 1:, :, ::2],
        _filters(t, 9, 16, 2, 2)[1:],
        t(9)[1:],
    ),
    "grouped_wide_residual": lambda t: (
        *(t(2, 8, 5, 5), _filters(t, 12, 2, 3, 3), None, t(2, 12, 3, 3, dtype=t.wide)),
        *_options(groups=4, activation=SILU, first=True),
    ),
    "empty_batch": lambda t: (t(0, 8, 5, 5), _filters(t, 16, 8, 3, 3), t(16)),
}


def pytorch_conv2d_nhwc(x, weight, bias=None, residual=None, *options):
    x, weight, residual = (y if y is None else y.movedim(3, 1) for y in (x, weight, residual))
    return pytorch_conv2d(x, weight, bias, residual, *options).movedim(1, 3)


def _nhwc(sample):
    return lambda t: tuple(
        x.movedim(1, 3).contiguous() if torch.is_tensor(x) and x.dim() == 4 else x
        for x in SAMPLES[sample](t)
    )


NHWC_SAMPLES = {
    name: _nhwc(name) for name in ("everything", "resnet", "rgb_stem", "pointwise", "empty_batch")
}


def pytorch_pointwise_backward(grad, x, weight, stride_h, stride_w, needs_x, needs_weight):
    _, pull = torch.func.vjp(lambda x, w: F.conv2d(x, w, None, (stride_h, stride_w)), x, weight)
    pairs = zip(pull(grad), (needs_x, needs_weight), strict=True)
    return tuple(each if need else x.new_empty(0) for each, need in pairs)


BACKWARD_SAMPLES = {
    "strided": lambda t: (t(2, 9, 3, 2), t(2, 16, 5, 4), t(9, 16, 1, 1), 2, 3, True, True),
    "frozen": lambda t: (
        *(channels_last(t(2, 8, 5, 4)), t(2, 16, 5, 4), t(8, 16, 1, 1)),
        *(1, 1, True, False),
    ),
    "empty": lambda t: (t(0, 8, 5, 4), t(0, 16, 5, 4), t(8, 16, 1, 1), 1, 1, True, True),
}

OPS = (
    Op(
        "conv2d",
        pytorch_conv2d,
        "gemm_sm90",
        SAMPLES,
        ("everything",),
        ("grouped_wide_residual",),
        mapped_in_one_call=(0, 3),
    ),
    Op(
        "conv2d_nhwc",
        pytorch_conv2d_nhwc,
        "gemm_sm90",
        NHWC_SAMPLES,
        ("everything",),
        mapped_in_one_call=(),
    ),
    Op(
        "_conv2d_pointwise_backward",
        pytorch_pointwise_backward,
        "gemm_sm90",
        BACKWARD_SAMPLES,
        (),
        differentiable=False,
    ),
)
