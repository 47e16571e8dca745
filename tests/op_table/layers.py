"""The MLPs, `multi_linear` and the loss."""

import functools
import itertools

import torch
import torch.nn.functional as F

from tests.op_table.base import (
    ACTIVATIONS,
    GELU,
    GELU_TANH,
    NONE,
    QUICK_GELU,
    RELU,
    SILU,
    SQUARED_RELU,
    Op,
)

NO_REDUCTION, MEAN, SUM = range(3)
REDUCTIONS = ("none", "mean", "sum")


def _plus(out, residual):
    return out if residual is None else out + residual.expand_as(out)


def _if_wanted(wanted, output):
    return output if wanted else output.new_empty(0)


def pytorch_mlp_forward(x, w1, b1, w2, b2, residual=None, activation=GELU):
    preactivation = F.linear(x, w1, b1)
    out = F.linear(ACTIVATIONS[activation](preactivation), w2, b2)
    return _plus(out, residual), preactivation


def pytorch_mlp(*args, **options):
    return pytorch_mlp_forward(*args, **options)[0]


@torch.enable_grad()  # Otherwise PyTorch picks a backward of SiLU that has no derivative.
def pytorch_mlp_backward(grad, preactivation, w2, activation, needs_hidden):
    hidden, pull_back = torch.func.vjp(ACTIVATIONS[activation], preactivation)
    return pull_back(grad @ w2)[0], _if_wanted(needs_hidden, hidden)


def pytorch_gated_mlp(*args, **options):
    return pytorch_gated_mlp_forward(*args, **options)[0]


def _gate(activation, both):
    return ACTIVATIONS[activation](both[0]) * both[1]


def pytorch_gated_mlp_forward(
    x, w_gate, w_up, w_down, residual=None, activation=SILU, b_gate=None, b_up=None, b_down=None
):
    both = torch.stack([F.linear(x, w_gate, b_gate), F.linear(x, w_up, b_up)])
    return _plus(F.linear(_gate(activation, both), w_down, b_down), residual), both


@torch.enable_grad()
def pytorch_gated_mlp_backward(grad, preactivations, w_down, activation, needs_hidden):
    hidden, pull_back = torch.func.vjp(functools.partial(_gate, activation), preactivations)
    return pull_back(grad @ w_down)[0], _if_wanted(needs_hidden, hidden)


def pytorch_weight_backward(grad, x, transposed):
    grad, x = (rows.unsqueeze(0).flatten(0, -2) for rows in (grad, x))
    return grad.T @ x, grad.sum(0)


def pytorch_multi_linear(count, x, *parameters):
    layers = itertools.zip_longest(parameters[:count], parameters[count:])
    return tuple(F.linear(x, weight, bias) for weight, bias in layers)


def pytorch_multi_linear_backward(*args):
    products = [grad @ weight for grad, weight in zip(args[::2], args[1::2], strict=True)]
    return sum(products[1:], products[0])


def pytorch_loss(
    x,
    weight,
    target,
    bias=None,
    ignore_index=-100,
    reduction=MEAN,
    smoothing=0.0,
    out_dtype=None,
    scale=1.0,
    softcap=0.0,
    z_loss=0.0,
):
    logits = F.linear(x, weight, bias)
    if out_dtype is not None:
        logits = logits.to(torch.promote_types(logits.dtype, out_dtype))
    logits = torch.tanh(logits * scale / softcap) * softcap if softcap else logits * scale
    # Under vmap, smoothing writes in place to a sum of logits, which must be mapped if target is.
    logits = logits + logits.new_zeros(()) * torch.zeros_like(target, dtype=torch.bool)[..., None]
    loss = F.cross_entropy(
        logits.unsqueeze(0).flatten(0, -2),
        target.flatten().long(),
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=smoothing,
    )
    if z_loss:
        counts = (target != ignore_index).flatten()
        terms = z_loss * logits.logsumexp(-1).flatten().square() * counts
        loss = loss + (terms, terms.sum() / counts.sum(), terms.sum())[reduction]
    return loss.reshape(target.shape) if reduction == NO_REDUCTION else loss


@torch.enable_grad()
def pytorch_loss_gradients(x, weight, target, bias, grad_losses, *options):
    (ignore_index, _, smoothing, _, *transform), needs = options[:7], options[7:10]

    def total(x, weight, bias):
        losses = pytorch_loss(
            x, weight, target, bias, ignore_index, NO_REDUCTION, smoothing, None, *transform
        )
        return (losses if grad_losses is None else losses * grad_losses).sum()

    zeros = weight.new_zeros(weight.shape[0])
    gradients = torch.func.grad(total, (0, 1, 2))(x, weight, zeros if bias is None else bias)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (
        pytorch_loss(x, weight, target, bias, *options[:7]),
        *(_if_wanted(need, grad.to(wide)) for need, grad in zip(needs, gradients, strict=True)),
    )


def pytorch_scale_and_round(values, scale, dtype):
    out = values * (1 if scale is None else scale)
    return out if values.dtype == torch.float64 else out.to(dtype or values.dtype)


def _transposed(t, out_features, in_features):
    """A weight as GPT-2 stores it."""
    return t(in_features, out_features, scale=in_features**-0.5).T


def _sequence_first(t, features):
    """Rows that no single stride reaches."""
    return t(9, 2, features).transpose(0, 1)


def _plain(t, in_features, hidden, out_features):
    return t.weight(hidden, in_features), t(hidden), t.weight(out_features, hidden), t(out_features)


def _gated(t, in_features, hidden, out_features):
    return *(t.weight(hidden, in_features) for _ in range(2)), t.weight(out_features, hidden)


MLP_SAMPLES = {
    "everything": lambda t: (t(2, 9, 24), *_plain(t, 24, 40, 16), t(2, 9, 16)),
    "odd": lambda t: (t(131, 46)[:, 1:], *_plain(t, 45, 67, 29), t(29, dtype=t.wide), SILU),
    "transposed": lambda t: (
        *(_sequence_first(t, 24), _transposed(t, 200, 24), t(200), _transposed(t, 16, 200), t(16)),
        *(None, GELU_TANH),
    ),
    "no_biases": lambda t: (t(18, 24), t.weight(40, 24), None, t.weight(16, 40), None, None, RELU),
    "quick_gelu": lambda t: (t(18, 24), *_plain(t, 24, 40, 16), None, QUICK_GELU),
    "squared_relu": lambda t: (t(18, 24), *_plain(t, 24, 40, 16), None, SQUARED_RELU),
    "vector_x": lambda t: (t(24), *_plain(t, 24, 40, 16), None, NONE),
    "empty_rows": lambda t: (t(0, 9, 24), *_plain(t, 24, 40, 16)),
    "empty_hidden": lambda t: (t(9, 24), *_plain(t, 24, 0, 16)),
}

MLP_BACKWARD_SAMPLES = {
    "odd": lambda t: (t(131, 29), t(131, 67), t.weight(29, 67), GELU, True),
    "no_hidden": lambda t: (
        _sequence_first(t, 16),
        t(2, 9, 40),
        _transposed(t, 16, 40),
        SILU,
        False,
    ),
}

GATED_MLP_SAMPLES = {
    "everything": lambda t: (t(2, 9, 24), *_gated(t, 24, 40, 16), t(2, 9, 16)),
    "odd": lambda t: (t(131, 46)[:, 1:], *_gated(t, 45, 67, 29), t(29, dtype=t.wide), GELU),
    "transposed": lambda t: (
        *(_sequence_first(t, 24), _transposed(t, 200, 24), _transposed(t, 200, 24)),
        *(_transposed(t, 16, 200), None, GELU_TANH),
    ),
    "mixed_layouts": lambda t: (
        *(t(18, 24), t.weight(40, 24), _transposed(t, 40, 24), t.weight(16, 40)),
        *(None, RELU),
    ),
    "biases": lambda t: (
        t(2, 9, 24),
        *_gated(t, 24, 72, 16),
        None,
        QUICK_GELU,
        *t(144).chunk(2),
        t(16),
    ),
    "one_bias": lambda t: (t(9, 24), *_gated(t, 24, 67, 16), t(16), SQUARED_RELU, None, t(68)[1:]),
    "vector_x": lambda t: (t(24), *t.weight(80, 24).chunk(2), t.weight(16, 40), None, NONE),
    "empty_rows": lambda t: (t(0, 9, 24), *_gated(t, 24, 40, 16)),
    "empty_hidden": lambda t: (t(9, 24), *_gated(t, 24, 0, 16)),
}

GATED_MLP_BACKWARD_SAMPLES = {
    "odd": lambda t: (t(131, 29), t(2, 131, 67), t.weight(29, 67), SILU, True),
    "no_hidden": lambda t: (t(2, 9, 16), t(2, 2, 9, 40), _transposed(t, 16, 40), GELU, False),
}

WEIGHT_BACKWARD_SAMPLES = {
    "odd": lambda t: (t(131, 259), t(131, 67), False),
    "transposed": lambda t: (_sequence_first(t, 40), t(2, 9, 24), True),
    "empty_rows": lambda t: (t(0, 40), t(0, 24), False),
}

MULTI_LINEAR_SAMPLES = {
    2: {
        "mixed_layouts": lambda t: (
            _sequence_first(t, 24),
            t.weight(40, 24),
            _transposed(t, 8, 24),
        ),
        "empty_rows": lambda t: (t(0, 24), t.weight(40, 24), t.weight(8, 24), t(40)),
    },
    3: {
        "some_biases": lambda t: (
            *(t(2, 9, 24), t.weight(40, 24), t.weight(8, 24), t.weight(16, 24)),
            *(t(40), None, t(16)),
        ),
    },
    4: {
        "odd": lambda t: (
            *(t(131, 46)[:, 1:], *(t.weight(size, 45) for size in (259, 1, 0, 67))),
            *(None, t(1), None, t(68)[1:]),
        ),
    },
}

MULTI_LINEAR_BACKWARD_SAMPLES = {
    "two": lambda t: (_sequence_first(t, 40), t.weight(40, 24), t(2, 9, 8), _transposed(t, 8, 24)),
    "four": lambda t: [x for n in (131, 1, 8, 67) for x in (t(70, n), t.weight(n, 45))],
}

LOSS_SAMPLES = {
    "plain": lambda t: (t(18, 24), t.weight(40, 24), t.targets(40, 18)),
    "everything": lambda t: (
        *(t(2, 9, 24), t.weight(67, 24), t.targets(67, 2, 9, ignored=5), t(67)),
        *(5, MEAN, 0.1),
    ),
    "per_row": lambda t: (
        *(_sequence_first(t, 24), t.weight(40, 24), t.targets(40, 9, 2).T, t(40)),
        *(-100, NO_REDUCTION),
    ),
    "odd": lambda t: (
        *(t(131, 46)[:, 1:], _transposed(t, 259, 45), t.targets(259, 131, dtype=torch.int32)),
        *(t(260)[1:], -100, SUM),
    ),
    # 156 is what -100 wraps around to.
    "byte_targets": lambda t: (
        *(t(18, 24), t.weight(300, 24), t.targets(256, 18, ignored=156, dtype=torch.uint8)),
    ),
    "wide_out": lambda t: (
        *(t(18, 24), _transposed(t, 40, 24), t.targets(40, 18), None),
        *(-100, NO_REDUCTION, 0.2, t.wide),
    ),
    "capped": lambda t: (
        *(t(18, 24), t.weight(67, 24), t.targets(67, 18), t(67)),
        *(-100, MEAN, 0.0, None, 1.5, 2.0),
    ),
    "scaled_with_z_loss": lambda t: (
        *(t(2, 9, 24), t.weight(40, 24), t.targets(40, 2, 9), t(40)),
        *(-100, SUM, 0.1, None, 6.0, 0.0, 0.2),
    ),
    "capped_per_row": lambda t: (
        *(t(18, 24), t.weight(40, 24), t.targets(40, 18), None),
        *(-100, NO_REDUCTION, 0.0, t.wide, 1.0, 30.0, 1e-2),
    ),
    "vector_x": lambda t: (t(24), t.weight(40, 24), t.targets(40)),
    "empty_rows": lambda t: (t(0, 24), t.weight(40, 24), t.targets(40, 0), t(40), -100, SUM),
}

LOSS_GRADIENTS_SAMPLES = {
    "odd": lambda t: (
        *(t(67, 45), t.weight(131, 45), t.targets(131, 67), t(131), None),
        *(-100, MEAN, 0.1, None, 2.0, 3.0, 0.05, True, True, True, False),
    ),
    "weighted": lambda t: (
        *(t(2, 9, 24), t.weight(40, 24), t.targets(40, 2, 9), None, t(9, 2, dtype=t.wide).T),
        *(-100, NO_REDUCTION, 0.0, None, 1.0, 0.0, 0.0, False, True, False, True),
    ),
    "only_bias": lambda t: (
        *(t(18, 24), t.weight(40, 24), t.targets(40, 18), t(40), None),
        *(-100, SUM, 0.0, None, 1.0, 0.0, 0.0, False, False, True, False),
    ),
}

SCALE_SAMPLES = {
    "odd": lambda t: (t(33, 131, dtype=t.wide), t(dtype=t.wide), t.dtype),
    "transposed": lambda t: (t(24, 9, dtype=t.wide).T, None, t.dtype),
}


def _private(name, pytorch, samples, kernel="gemm_sm90"):
    """The costly tests reach these rows through the public ones."""
    return Op(name, pytorch, kernel, samples, typical=())


OPS = (
    Op("mlp", pytorch_mlp, "gemm_sm90", MLP_SAMPLES, ("everything",), mapped_in_one_call=(0, 5)),
    _private("_mlp_forward", pytorch_mlp_forward, {"odd": MLP_SAMPLES["odd"]}),
    _private("_mlp_backward", pytorch_mlp_backward, MLP_BACKWARD_SAMPLES),
    Op(
        "gated_mlp",
        pytorch_gated_mlp,
        "gemm_sm90",
        GATED_MLP_SAMPLES,
        ("everything", "biases"),
        mapped_in_one_call=(0, 4),
    ),
    _private("_gated_mlp_forward", pytorch_gated_mlp_forward, {"odd": GATED_MLP_SAMPLES["odd"]}),
    _private("_gated_mlp_backward", pytorch_gated_mlp_backward, GATED_MLP_BACKWARD_SAMPLES),
    _private("_linear_weight_backward", pytorch_weight_backward, WEIGHT_BACKWARD_SAMPLES),
    *(
        Op(
            f"multi_linear_{count}",
            functools.partial(pytorch_multi_linear, count),
            "gemm_sm90",
            samples,
            ("some_biases",) if count == 3 else (),
            mapped_in_one_call=(0,),
        )
        for count, samples in MULTI_LINEAR_SAMPLES.items()
    ),
    _private(
        "_multi_linear_backward", pytorch_multi_linear_backward, MULTI_LINEAR_BACKWARD_SAMPLES
    ),
    Op(
        "linear_cross_entropy",
        pytorch_loss,
        "cross_entropy",
        LOSS_SAMPLES,
        ("everything", "per_row"),
        mapped_in_one_call=(0, 2),
    ),
    _private(
        "_linear_cross_entropy_gradients",
        pytorch_loss_gradients,
        LOSS_GRADIENTS_SAMPLES,
        kernel="cross_entropy",
    ),
    _private("_scale_and_round", pytorch_scale_and_round, SCALE_SAMPLES, kernel="scale"),
)
