"""`sample`: the next token of each sequence, and whether that has ended."""

import functools

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.gemv.decode import widened

NO_TOKEN = -1


def sample(
    logits: Tensor,
    uniform: Tensor | None = None,
    finished: Tensor | None = None,
    end_tokens: Tensor | None = None,
    pad_token: int = 0,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Draws from `softmax(logits / temperature)` after top-k, top-p and min-p, in that order.

    Args:
        logits: (batch, vocabulary).
        uniform: (batch,), float32 in [0, 1). The token is the first whose cumulative probability
            exceeds it, or -1 if the largest logit is not finite. Without it, the token is `argmax`.
        finished: (batch,), boolean. These rows get `pad_token`.
        end_tokens: int64, of one dimension.
        pad_token: Any integer.
        temperature: Positive.
        top_k: Keeps the tokens that are as likely as the k-th. 0 keeps all.
        top_p: Keeps the fewest tokens that have this much probability; among equals, the last.
        min_p: Keeps the tokens that have this share of the largest probability.

    Returns:
        The tokens, and whether each row was finished or has drawn one of `end_tokens`.
    """
    out: tuple[Tensor, Tensor] = _row.op(
        logits, uniform, finished, end_tokens, pad_token, temperature, top_k, top_p, min_p
    )
    return out


def _draw(scores: Tensor, uniform: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    if 0 < top_k < scores.shape[1]:
        scores = torch.where(scores < scores.topk(top_k).values[:, -1:], -torch.inf, scores)
    odds = scores.exp()
    if top_p < 1:
        # ONNX has no stable sort, so equal tokens are told apart afterwards.
        rising = odds.sort().values
        below = rising.cumsum(1)
        dropped = (below[:, :-1] <= (1 - top_p) * below[:, -1:]).long().sum(1, keepdim=True)
        least = rising.gather(1, dropped)
        places = (odds < least).long().sum(1, keepdim=True) + (odds == least).long().cumsum(1)
        odds = torch.where((odds > least) | ((odds == least) & (places > dropped)), odds, 0)
    odds = torch.where(odds < min_p, 0, odds)
    sums = odds.cumsum(1)
    # A parallel sum is not monotonic, so it could step up at a token that was dropped.
    is_reached = (sums > uniform[:, None] * sums[:, -1:]) & (odds > 0)
    indices = torch.arange(odds.shape[1], device=odds.device)
    last = torch.where(odds > 0, indices, NO_TOKEN).amax(1, keepdim=True)
    return torch.where(is_reached, indices, last).amin(1)


def _reference(
    logits: Tensor,
    uniform: Tensor | None = None,
    finished: Tensor | None = None,
    end_tokens: Tensor | None = None,
    pad_token: int = 0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    if uniform is None:
        tokens = logits.argmax(1)
    else:
        largest = widened(logits).amax(1, keepdim=True)
        tokens = _draw((logits - largest) / temperature, uniform, top_k, top_p, min_p)
        tokens = torch.where(largest[:, 0].isfinite(), tokens, NO_TOKEN)
    if finished is None:
        finished = torch.zeros_like(tokens, dtype=torch.bool)
    tokens = torch.where(finished, pad_token, tokens)
    if end_tokens is None:
        return tokens, finished.clone()
    return tokens, finished | (tokens[:, None] == end_tokens).any(1)


_row = NativeRow("sample", _reference, is_opaque=True)
register(_row, vmap=functools.partial(map_reference, _row), autocast=lambda cast, *args: args)
