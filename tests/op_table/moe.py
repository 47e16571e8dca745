"""`moe`."""

import torch
import torch.nn.functional as F

from tests.op_table.base import ACTIVATIONS, GELU, QUICK_GELU, SILU, SQUARED_RELU, Op

NO_GATE, HALVES, INTERLEAVED = range(3)


def _hidden(layer, activation=SILU, pairing=HALVES, limit=None, offset=0.0):
    if pairing == NO_GATE:
        return ACTIVATIONS[activation](layer)
    gate, up = layer.chunk(2, -1) if pairing == HALVES else (layer[..., ::2], layer[..., 1::2])
    if limit is not None:
        # At the limit itself, the gradient of `clamp` depends on the version of torch.
        gate = gate.masked_fill(gate > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    return ACTIVATIONS[activation](gate) * (up + offset)


def _each_choice(x, experts, matrices, biases):
    """Every expert takes every row. Slices would read the choices, which vmap cannot."""
    out = 0.0
    for index, matrix in enumerate(matrices.unbind()):
        own = F.linear(x, matrix, None if biases is None else biases[index])
        out = torch.where(experts[..., None] == index, own, out)
    return out


def _layers(x, experts, weights, w_in, w_out, b_in=None, b_out=None, *gate):
    first = _each_choice(x[:, None], experts, w_in, b_in)
    second = _each_choice(_hidden(first, *gate), experts, w_out, b_out)
    return (second * weights[..., None]).sum(1).to(second.dtype), first


def pytorch_moe(*args):
    return _layers(*args)[0]


def pytorch_moe_forward(x, experts, weights, w_in, *rest):
    out, first = _layers(x, experts, weights, w_in, *rest)
    bins = experts.flatten().where((experts >= 0).flatten(), len(w_in)).clamp(max=len(w_in))
    order = bins.argsort(stable=True)
    ends = bins.bincount(minlength=len(w_in) + 1).cumsum(0)[:-1]
    routing = (
        torch.stack((order // experts.shape[1], order.argsort())).view(2, *experts.shape),
        ends,
    )
    return out, first.flatten(0, 1)[order], *(each.int() for each in routing)


@torch.enable_grad()
def pytorch_gate_backward(grad, layer, weights, places, needs_hidden, *gate):
    order = places.flatten().argsort()

    def weighted(layer, weights):
        return (_hidden(layer, *gate) * weights.flatten()[order, None]).to(layer.dtype)

    wide = torch.promote_types(grad.dtype, torch.float32)
    hidden, pull_back = torch.func.vjp(weighted, layer, weights.to(wide))
    of_layer, of_weights = pull_back(grad)
    return of_layer, hidden if needs_hidden else hidden.new_empty(0), of_weights


def routed(t, tokens, choices, count, *, unused=1, dtype=torch.int64):
    """The experts and the weights. Every fourth choice is `unused`."""
    return t.targets(count, tokens, choices, ignored=unused, dtype=dtype), t(tokens, choices)


def _places(t, tokens, choices):
    return (
        t(tokens * choices, dtype=torch.float32)
        .cpu()
        .argsort()
        .view(tokens, choices)
        .int()
        .to(t.device)
    )


def _stored_transposed(t, count, out_features, in_features):
    return t(count, in_features, out_features, scale=in_features**-0.5).mT


SAMPLES = {
    "swiglu": lambda t: (t(70, 24), *routed(t, 70, 2, 4), t.weight(4, 80, 24), t.weight(4, 24, 40)),
    "gpt_oss": lambda t: (
        *(t(21, 16), *routed(t, 21, 3, 5, unused=5), _stored_transposed(t, 5, 144, 16)),
        *(_stored_transposed(t, 5, 16, 72), t(5, 144), t(5, 16), QUICK_GELU, INTERLEAVED, 1.5, 1.0),
    ),
    "no_gate": lambda t: (
        *(t(9, 16), *routed(t, 9, 1, 3, unused=-1), t.weight(3, 136, 16), t.weight(3, 8, 136)),
        *(t(3, 136), None, SQUARED_RELU, NO_GATE),
    ),
    "odd": lambda t: (
        *(t(67, 46)[:, 1:], routed(t, 5, 67, 2, dtype=torch.int32)[0].T, t(67, 5, dtype=t.wide)),
        *(t.weight(2, 134, 45), t.weight(2, 29, 67), t(2, 134), t(2, 29), GELU),
    ),
    "empty": lambda t: (t(0, 16), *routed(t, 0, 2, 2), t.weight(2, 16, 16), t.weight(2, 16, 8)),
}

GATE_BACKWARD_SAMPLES = {
    "halves": lambda t: (t(18, 264), t(18, 528), t(9, 2), _places(t, 9, 2), True),
    "clamped": lambda t: (
        t(6, 16),
        t(6, 32),
        t(2, 3, dtype=t.wide),
        _places(t, 2, 3),
        True,
        QUICK_GELU,
        INTERLEAVED,
        1.0,
        1.0,
    ),
    "odd": lambda t: (t(13, 5).T, t(5, 13), t(5, 1), _places(t, 5, 1), False, GELU, NO_GATE),
}

SUM_SAMPLES = {
    "five": lambda t: (t(15, 1032), _places(t, 3, 5)),
    "odd": lambda t: (t(13, 4).T, _places(t, 2, 2)),
}

OPS = (
    Op("moe", pytorch_moe, "moe", SAMPLES, ("swiglu",), mapped_in_one_call=()),
    # The costly tests reach these through the first.
    Op(
        "_moe_forward",
        pytorch_moe_forward,
        "moe",
        {name: SAMPLES[name] for name in ("gpt_oss", "odd")},
        (),
        differentiable=False,
    ),
    Op(
        "_moe_gate_backward",
        pytorch_gate_backward,
        "moe gate",
        GATE_BACKWARD_SAMPLES,
        (),
        differentiable=False,
    ),
    Op(
        "_moe_sum",
        lambda rows, places: rows[places].sum(1),
        "moe weighted",
        SUM_SAMPLES,
        (),
        differentiable=False,
    ),
)
