"""Runs the attention rows between sentinels, and judges their results against float64."""

import math
from typing import NamedTuple

import torch

from tests.op_table import Maker
from tests.op_table.attention import (
    gradients_from_weights,
    per_query_head,
    pytorch_masked_attention,
    whole_bias,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.differentiation import values_and_gradients
from torch_kernels.ops.attention._meaning import Call, dropped

KERNEL = "attention_sm90"


class Problem(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None
    lengths: torch.Tensor | None = None
    window: tuple[int, int] = (-1, -1)
    lower_right: bool = False
    offsets: torch.Tensor | None = None
    key_offsets: torch.Tensor | None = None
    softcap: float = 0.0
    sinks: torch.Tensor | None = None
    dropout: float = 0.0
    seed: torch.Tensor | None = None

    @property
    def options(self):
        """The arguments of `attention` after q, k and v."""
        band = *self.window, self.lower_right, self.offsets, self.key_offsets
        scores = self.softcap, self.sinks, self.seed
        return self.mask, self.dropout, self.causal, self.scale, True, self.lengths, *band, *scores

    def but(self, **changes):
        return self._replace(**changes)

    def bias(self):
        band = *self.window, self.lower_right, self.offsets, self.key_offsets
        return whole_bias(self.q, self.k, self.mask, self.causal, self.lengths, *band)

    def incoming_gradient(self):
        return Maker(self.q.device, self.q.dtype, seed=1)(*self.q.shape[:3], self.v.shape[3])


def run_row(name, *args, **options):
    results = c_api.run(name, *args, **options)
    assert c_api.last_kernel().startswith(KERNEL)
    return results


def run_forward(problem, **options):
    return run_row("attention", *problem[:3], *problem.options, **options)


def run_training(problem, grad, needs=(True, True, True), deterministic=False, **options):
    """The output and a gradient for each of `needs`, whose fourth is of the mask."""
    results = run_row("_attention_forward", *problem[:3], *problem.options, **options)
    is_missing = results[1].isnan().any(3) & ~results[0].isnan().any(3)
    assert not is_missing.any(), "some statistics are NaN, or were not written"
    args = (
        grad,
        *results,
        sum(x << i for i, x in enumerate(needs)),
        deterministic,
        *problem[:3],
        *problem.options,
    )
    return results[0], *run_row("_attention_backward", *args, **options)[: len(needs)]


def _plain(problem, grad):
    """Attention that rounds where flash kernels do, which in float64 is nowhere."""
    q, k, v = problem[:3]
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = q.shape[3] ** -0.5 if problem.scale is None else problem.scale
    scores, slopes = q.to(wide) @ per_query_head(k, q).to(wide).mT * scale, 1
    if problem.softcap:
        # No fused kernel of PyTorch's has a cap, and its others round the scores.
        capped = (scores.to(q.dtype).to(wide) / problem.softcap).tanh()
        scores, slopes = capped * problem.softcap, 1 - capped.square()
    scores = scores + problem.bias().to(wide)
    sinks = -math.inf if problem.sinks is None else problem.sinks.to(wide)[:, None, None]
    largest = scores.amax(-1, keepdim=True).clamp(min=sinks)
    largest = largest.masked_fill(largest == -math.inf, 0)
    powers = (scores - largest).exp()
    sums = (powers.sum(-1, keepdim=True) + (sinks - largest).exp()).clamp(min=1)
    gains = dropped(torch.ones_like(scores), Call(q, k, v, *problem.options))
    weights = powers.to(q.dtype).to(wide) * gains
    out = (weights @ per_query_head(v, q).to(wide) / sums).to(q.dtype)
    if grad is None:
        return (out,)
    *found, of_scores = gradients_from_weights(
        grad, out, powers / sums, q, k, v, scale, gains, slopes
    )
    if problem.mask is None or problem.mask.dtype == torch.bool:
        return out, *found
    return out, *found, of_scores.to(q.dtype).to(wide).sum_to_size(problem.mask.shape)


def _fused(problem, grad):
    def sdpa(q, k, v):
        k, v = per_query_head(k, q), per_query_head(v, q)
        return pytorch_masked_attention(q, k, v, *problem.options)

    if grad is None:
        return (sdpa(*problem[:3]),)
    # The fused kernels fault on rows that are not aligned.
    grad = grad.clone(memory_format=torch.contiguous_format)
    return values_and_gradients(sdpa, problem[:3], [grad])[0]


def assert_right(results, problem, grad=None, *, has_fused_peer=True):
    """Judges the output, or with `grad` also the gradients. A result that is None is skipped.

    The yardstick is SDPA's fused kernel. Where that is wrong, or takes no mask of this dtype, it
    is plain attention with a flash kernel's roundings.
    """
    mask = problem.mask
    has_fused_peer &= not (problem.softcap or problem.dropout or problem.sinks is not None)
    is_fused = has_fused_peer and (mask is None or mask.dtype != torch.float32)
    theirs = (_fused if is_fused else _plain)(problem, grad)
    exact = _plain(Problem(*map(to_float64, problem)), to_float64(grad))
    names = "the output", "q's gradient", "k's gradient", "v's gradient", "the mask's gradient"
    assert len(results) >= min(len(exact), 4)
    for index, ours in enumerate(results):
        name, expected = names[index], (theirs[index], exact[index])
        if ours is not None:
            assert_accurate(ours, *expected, what=name)


def assert_hidden_parts_are_zero(results, problem):
    """Exactly: the rows without keys, and the gradients of the keys that no query sees."""
    q, k, _ = problem[:3]
    hidden = problem.bias().isneginf().expand(*q.shape[:3], k.shape[2])
    rows, keys = hidden.all(3), hidden.unflatten(1, (k.shape[1], -1)).all(3).all(2)
    for index, (result, where) in enumerate(zip(results, (rows, rows, keys, keys), strict=False)):
        assert not (result * where.unsqueeze(3)).any(), (
            f"result {index} is not 0 where it is masked"
        )
