"""`batch_norm`."""

import functools

import torch
import torch.nn.functional as F

import torch_kernels
from tests.op_table.base import ACTIVATIONS, GELU, NONE, RELU, SILU, Op
from tests.op_table.convolution import channels_last

_NAMES = dict(
    zip(
        ACTIVATIONS,
        (None, "gelu", "gelu_tanh", "relu", "silu", "quick_gelu", "squared_relu"),
        strict=True,
    )
)


def pytorch_batch_norm(x, mean, var, weight=None, bias=None, eps=1e-5, activation=NONE):
    return ACTIVATIONS[activation](F.batch_norm(x, mean, var, weight, bias, eps=eps))


def pytorch_training(x, mean, var, weight, bias, momentum, eps, activation):
    running = [None if old is None else old.clone() for old in (mean, var)]
    out = ACTIVATIONS[activation](F.batch_norm(x, *running, weight, bias, True, momentum, eps))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    statistics = torch.native_batch_norm(wide, None, None, None, None, True, 0.0, eps)[1:]
    return out, torch.stack(statistics), *(x.new_empty(0) if r is None else r for r in running)


def pytorch_backward(grad, x, statistics, weight, bias, activation, training, needs_x):
    """For calls with constant statistics that want every output."""
    mean, scale = statistics.reshape(2, -1, *[1] * (x.dim() - 2))

    def norm(x, weight, bias):
        out = (x - mean) * scale * weight.view_as(mean) + bias.view_as(mean)
        return ACTIVATIONS[activation](out.to(x.dtype))

    return torch.func.vjp(norm, x, weight, bias)[1](grad)


def _spreads(t, count, dtype=None):
    return t(count, dtype=dtype).abs() + 0.5


def _vectors(t, count, dtype=None):
    """The running mean and variance, the weight and the bias."""
    mean, weight, bias = (t(count, dtype=dtype) for _ in range(3))
    return mean, _spreads(t, count, dtype), weight, bias


def _inner_channels(t, batch, channels, *sizes):
    return t(batch, *sizes, channels).movedim(-1, 1)


SAMPLES = {
    "channels_last": lambda t: (channels_last(t(3, 40, 5, 4)), *_vectors(t, 40), 1e-3, SILU),
    "wide_parameters": lambda t: (t(3, 5, 4, 6), *_vectors(t, 5, t.wide), 1e-5, RELU),
    "plain": lambda t: (t(9, 20)[:, 1:], *_vectors(t, 19)[:2]),
    "odd_volume": lambda t: (_inner_channels(t, 2, 7, 3, 1, 5)[..., ::2], *_vectors(t, 7)),
    "empty": lambda t: (t(0, 8, 3), *_vectors(t, 8)),
}

TRAINING_SAMPLES = {
    "channels_last": lambda t: (channels_last(t(3, 40, 5, 4)), *_vectors(t, 40), 0.1, 1e-5, RELU),
    "wide_parameters": lambda t: (t(3, 37, 7), *_vectors(t, 37, t.wide), 0.3, 1e-3, GELU),
    "plain": lambda t: (t(19, 36)[:, 1:], None, None, None, None, 0.1, 1e-5, NONE),
}

BACKWARD_SAMPLES = {
    "inference": lambda t: (
        *(t(3, 40, 5), _inner_channels(t, 3, 40, 5)),
        torch.stack([t(40, dtype=t.wide), _spreads(t, 40, t.wide)]),
        *(t(40), t(40), RELU, False, True),
    ),
}

OPS = (
    Op(
        "batch_norm",
        pytorch_batch_norm,
        "batch_norm inference",
        SAMPLES,
        ("channels_last",),
        mapped_in_one_call=(0,),
        differentiable=False,
    ),
    # The costly tests reach these through the public function.
    Op(
        "_batch_norm_training",
        pytorch_training,
        "batch_norm training",
        TRAINING_SAMPLES,
        (),
        differentiable=False,
    ),
    Op(
        "_batch_norm_backward",
        pytorch_backward,
        "batch_norm backward",
        BACKWARD_SAMPLES,
        (),
        differentiable=False,
    ),
)


def _ours(*args, activation):
    return torch_kernels.batch_norm(*args, activation=_NAMES[activation])


def _pytorch(x, mean, variance, weight, bias, training, *, activation):
    # On a GPU, `F.batch_norm` fails under vmap if it takes cuDNN, and else gives a half-precision
    # output a float32 tangent.
    wide = torch.promote_types(x.dtype, torch.float32)
    operands = (None if t is None else t.to(wide) for t in (x, weight, bias, mean, variance))
    y, *_ = torch.native_batch_norm(*operands, training, 0.1, 1e-5)
    return ACTIVATIONS[activation](y.to(x.dtype))


def _with_constants(norm, training, x, weight, bias, activation):
    like, running = x if weight is None else weight, (None, None)
    if not training:
        # Every dtype holds these exactly.
        steps = (torch.arange(x.shape[1], device=x.device) % 8 / 4).to(like.dtype)
        running = steps - 1, steps + 0.5
    return norm(x, *running, weight, bias, training, activation=activation)


GRADIENT_SAMPLES = {
    "channels_last": lambda t: (channels_last(t(3, 40, 5, 4)), t(40), t(40), SILU),
    "wide_parameters": lambda t: (t(3, 37, 4, 6), t(37, dtype=t.wide), t(37, dtype=t.wide), RELU),
    "plain": lambda t: (t(19, 36)[:, 1:], None, None, NONE),
}

# Running statistics take no gradients, so the gradient tests get functions that supply their own.
FUNCTIONS = tuple(
    Op(
        f"batch_norm_in_{mode}",
        functools.partial(_with_constants, _pytorch, mode == "training"),
        "batch_norm",
        GRADIENT_SAMPLES,
        ("channels_last",),
        function=functools.partial(_with_constants, _ours, mode == "training"),
    )
    for mode in ("inference", "training")
)
