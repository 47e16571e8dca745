"""`ctc_loss`."""

import torch
import torch.nn.functional as F

from tests.op_table.base import Op


def pytorch_ctc(scores, targets, frames, labels, blank=0, zero_infinity=False, from_logits=False):
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    log_probs = wide.log_softmax(2) if from_logits else wide
    return F.ctc_loss(log_probs, targets.long(), frames, labels, blank, "none", zero_infinity)


def pytorch_backward(scores, targets, frames, labels, grad, *options):
    with torch.enable_grad():
        scores = scores.detach().requires_grad_()
        losses = pytorch_ctc(scores, targets, frames, labels, *options)
        return torch.autograd.grad(losses, scores, grad)[0]


def _lengths(t, *values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=t.device)


def _padded(t):
    targets = t.targets(4, 4, 6, ignored=0) + 1
    return t(4, 13, 5).transpose(0, 1), targets, _lengths(t, 13, 9, 3, 5), _lengths(t, 6, 2, 5, 0)


SAMPLES = {
    "padded_logits": lambda t: (*_padded(t), 0, True, True),
    "impossible": lambda t: (*_padded(t), 0, False, True),
    "concatenated": lambda t: (
        t(50, 3, 140).log_softmax(2),
        t.targets(139, 45, ignored=7, dtype=torch.int32),
        _lengths(t, 50, 49, 8, dtype=torch.int32),
        _lengths(t, 36, 8, 1),
        139,
    ),
}
BACKWARD_SAMPLES = {"padded": lambda t: (*_padded(t), t(4, dtype=t.wide), 0, True, True)}

# PyTorch's has no second derivative and no tangent, so its gradients have tests of their own.
OPS = (
    Op(
        "ctc_loss",
        pytorch_ctc,
        "ctc",
        SAMPLES,
        ("padded_logits",),
        mapped_in_one_call=(),
        differentiable=False,
    ),
    Op(
        "_ctc_loss_backward",
        pytorch_backward,
        "ctc backward",
        BACKWARD_SAMPLES,
        (),
        differentiable=False,
    ),
)
