"""The norms."""

import torch
import torch.nn.functional as F

from tests.op_table.base import Op


def _unfused(norm, x, parameters, dims, eps, weight_offset):
    """Mixed dtypes and `1 + weight` are computed in float32, as models that have them do."""
    shape, (weight, *others) = x.shape[-dims:], parameters
    if weight_offset == 0 and all(p is None or p.dtype == x.dtype for p in parameters):
        return norm(x, shape, *parameters, eps)
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = None if weight is None else weight.to(wide) + weight_offset
    others = [None if other is None else other.to(wide) for other in others]
    return norm(x.to(wide), shape, weight, *others, eps).to(x.dtype)


def pytorch_layer_norm(x, weight=None, bias=None, dims=1, eps=1e-5, weight_offset=0.0):
    return _unfused(F.layer_norm, x, (weight, bias), dims, eps, weight_offset)


def pytorch_rms_norm(x, weight, dims, eps, weight_offset=0.0):
    return _unfused(F.rms_norm, x, (weight,), dims, eps, weight_offset)


def pytorch_add_layer_norm(x, residual, *args):
    total = x + residual
    return pytorch_layer_norm(total, *args), total


def pytorch_add_rms_norm(x, residual, *args):
    total = x + residual
    return pytorch_rms_norm(total, *args), total


def pytorch_modulated_norm(x, scale=None, shift=None, eps=1e-6, offset=1.0, centered=True):
    norm = F.layer_norm if centered else F.rms_norm
    # On a GPU, the tangent of a layer norm in half precision would be float32.
    out = norm(x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[-1:], eps=eps).to(x.dtype)
    out = out if scale is None else out * (offset + scale)
    return (out if shift is None else out + shift).to(x.dtype)


def pytorch_add_modulated_norm(x, residual, gate, *args):
    total = residual + (x if gate is None else gate * x)
    return pytorch_modulated_norm(total, *args), total


def pytorch_norm_backward(grad, x, weight, grad_sum, dims, eps, weight_offset, centered, *wanted):
    """For calls that want every output. It is spelled out: PyTorch's has no third derivative."""
    _, copy_dtype, _, bias_dtype = wanted
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)

    def norm(x, weight, bias):
        columns = tuple(range(-dims, 0))
        x = x - x.mean(columns, keepdim=True) if centered else x
        return x / (x.square().mean(columns, keepdim=True) + eps).sqrt() * weight + bias

    scale = weight.to(wide) + weight_offset
    _, pull_back = torch.func.vjp(norm, x.to(wide), scale, torch.zeros_like(scale))
    grad_x, grad_weight, grad_bias = pull_back(grad.to(wide))
    grad_x = grad_x if grad_sum is None else grad_x + grad_sum
    if dtype == torch.float64:
        copy_dtype = bias_dtype = dtype
    return (
        grad_x.to(dtype),
        grad_x.to(copy_dtype, copy=True),
        grad_weight.to(weight.dtype),
        grad_bias.to(bias_dtype),
    )


EPS = 1e-6

LAYER_NORM_SAMPLES = {
    "affine": lambda t: (t(2, 9, 40), t(40), t(40)),
    "plain": lambda t: (t(9, 72),),
    "two_dims": lambda t: (t(6, 5, 8).mT, t(8, 5), t(5, 8).T, 2, 1e-3),
    "odd_wide_parameters": lambda t: (t(7, 132)[:, 1:], t(131, dtype=t.wide), t(131, dtype=t.wide)),
    "empty": lambda t: (t(0, 24), t(24), t(24)),
}

RMS_NORM_SAMPLES = {
    "weight": lambda t: (t(2, 9, 40), t(40), 1, EPS),
    "one_plus_weight": lambda t: (t(9, 264), t(264, scale=0.1), 1, EPS, 1.0),
    "transposed": lambda t: (t(33, 9).T, None, 1, EPS),
    "vector": lambda t: (t(72), t(72, dtype=t.wide), 1, EPS),
}

ADD_LAYER_NORM_SAMPLES = {
    "affine": lambda t: (t(2, 9, 40), t(2, 9, 40), t(40), t(40)),
    "broadcast_residual": lambda t: (t(9, 2, 24).transpose(0, 1), t(9, 24), t(24)),
}

ADD_RMS_NORM_SAMPLES = {
    "weight": lambda t: (t(2, 9, 40), t(2, 9, 40), t(40), 1, EPS),
    "wide_residual": lambda t: (t(9, 72), t(9, 72, dtype=t.wide), t(72, dtype=t.wide), 1, EPS),
}


def _backward_sample(t, dtype, grad_sum, centered):
    options = 1, 1e-5, 1.0, centered, True, t.dtype, True, t.dtype
    return t(9, 40, dtype=dtype), t(9, 40, dtype=dtype), t(40), grad_sum, *options


NORM_BACKWARD_SAMPLES = {
    "rms": lambda t: _backward_sample(t, t.dtype, None, False),
    "wide_sum": lambda t: _backward_sample(t, t.wide, t(9, 40, dtype=t.wide), True),
}

MODULATED_SAMPLES = {
    "per_sample": lambda t: (t(3, 7, 40), *t(3, 1, 80).chunk(2, -1)),
    "per_token_rms": lambda t: (t(2, 5, 1032), t(2, 5, 1032), t(1032), 1e-3, 0.0, False),
    "strided": lambda t: (t(2, 16, 5).mT, t(5, 16), t(2, 1, 1)),
    "no_scale": lambda t: (t(9, 24), None, t(25)[1:]),
    "odd": lambda t: (t(2, 5, 13), t(2, 1, 13)),
    "empty": lambda t: (t(2, 0, 16), t(2, 1, 16), t(2, 1, 16)),
}

ADD_MODULATED_SAMPLES = {
    "per_sample": lambda t: (t(3, 7, 40), t(3, 7, 40), *t(3, 1, 120).chunk(3, -1)),
    "layer_scale": lambda t: (t(9, 72), t(9, 72), t(72), t(72), t(72), 1e-5, 0.0),
    "wide_residual": lambda t: (
        t(2, 5, 24),
        t(5, 24, dtype=t.wide),
        None,
        t(2, 1, 24, dtype=t.wide),
    ),
}

OPS = (
    Op(
        "modulated_norm",
        pytorch_modulated_norm,
        "norm modulated",
        MODULATED_SAMPLES,
        ("per_sample",),
        unserved=("odd",),
        mapped_in_one_call=(),
    ),
    Op(
        "add_modulated_norm",
        pytorch_add_modulated_norm,
        "norm modulated",
        ADD_MODULATED_SAMPLES,
        ("per_sample",),
        mapped_in_one_call=(),
    ),
    Op("layer_norm", pytorch_layer_norm, "norm forward", LAYER_NORM_SAMPLES, ("affine",)),
    Op("rms_norm", pytorch_rms_norm, "norm forward", RMS_NORM_SAMPLES, ("weight",)),
    Op(
        "add_layer_norm",
        pytorch_add_layer_norm,
        "norm forward",
        ADD_LAYER_NORM_SAMPLES,
        ("affine",),
    ),
    Op("add_rms_norm", pytorch_add_rms_norm, "norm forward", ADD_RMS_NORM_SAMPLES, ("weight",)),
    # The costly tests reach it through the other four.
    Op("_norm_backward", pytorch_norm_backward, "norm backward", NORM_BACKWARD_SAMPLES, ()),
)
