"""What the pass adds to a graph, in plain PyTorch.

`needed` is `(batch, length)`, and says which tokens a result depends on.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops.padding import gather_rows, unpad_indices
from torch_kernels.rewrite.padding._layouts import Axis, Extents, Layout, axes_in, packed_shape
from torch_kernels.rewrite.padding._take_rows import rows_at, take_rows
from torch_kernels.rewrite.patterns._masks import HIDDEN_SCORE


class Rows(NamedTuple):
    """The tokens that are computed.

    Attributes:
        needed: They include these.
        tokens: For each row, the index of its token among all.
        slots: `(batch, length)`: the row of each token that is needed, and else -1.
        offsets: Where each sequence's rows start. Any past the last hold padding.
    """

    needed: Any
    tokens: Any
    slots: Any
    offsets: Any


def seen_keys(mask: Tensor, is_banded: bool) -> Tensor:
    """`(batch, keys)`: those that have a weight for some query."""
    if mask.dtype != torch.bool:
        # A query for which all keys are faint attends to them. Under a band, we cannot tell.
        is_clear = mask > HIDDEN_SCORE
        is_faint = (mask != -math.inf) & (is_banded | ~is_clear.any(-1, keepdim=True))
        mask = is_clear | is_faint | mask.isnan()
    rows = mask.reshape(mask.shape[0] if mask.dim() == 4 else 1, -1, mask.shape[-1])
    return rows.squeeze(1) if rows.shape[1] == 1 else rows.any(1)


def shown_tokens(mask: Tensor, real: Tensor, layout: Layout, hides: bool) -> Tensor:
    """`mask` has one value for each token, in the order of `layout`."""
    shown = mask == 0 if hides else mask != 0
    if next(x for x in itertools.chain(*layout) if isinstance(x, Axis)) is Axis.BATCH:
        return shown.reshape(real.shape)
    return shown.reshape(real.shape[::-1]).T


def token_numbers(real: Tensor, layout: Layout) -> Tensor:
    numbers = torch.arange(real.numel(), device=real.device)
    return numbers.view(Extents(*real.shape).shape(layout))


def gathered(numbers: Tensor, dim: int, index: Tensor) -> Tensor:
    features = index.shape[numbers.dim() :]
    return (
        numbers[(..., *[None] * len(features))].expand(*numbers.shape, *features).gather(dim, index)
    )


def counted(numbers: Tensor, target: Tensor, ignore_index: int, real: Tensor) -> Tensor:
    """The ignored rows get a number past all tokens."""
    return torch.where(target.long() != ignore_index, numbers, real.numel())


def among(numbers: Tensor, real: Tensor) -> Tensor:
    # Not zeros and `index_fill`, whose operators ONNX Runtime may not keep on the GPU.
    flags, numbers = torch.arange(real.numel() + 1, device=real.device) < 0, numbers.flatten()
    return flags.scatter(0, numbers, numbers >= 0)[:-1].view(real.shape)


def one_of_each(numbers: Tensor, real: Tensor) -> Tensor:
    """`among` without its scatter, for a token of each sequence, as a pooler takes them."""
    return torch.arange(real.numel(), device=real.device).view(real.shape) == numbers.unsqueeze(1)


def without_holes(needed: Tensor) -> Tensor:
    """So that packing keeps the distances, which a window counts."""
    seen = needed.cumsum(1)
    return needed | ((seen > 0) & (seen < seen[:, -1:]))


def choose_rows(needed: Tensor, count: int, trains: bool) -> tuple[Tensor, ...]:
    """The last three of `Rows`. The first padded tokens make up the `count`."""
    chosen = needed
    if trains:
        # Past the last offset they would see no key. A NaN made of those zeros would reach the
        # weights' gradients, so they stay in their sequences.
        passed = (~needed).flatten().cumsum(0).view(needed.shape)
        chosen = needed | (passed <= count - needed.sum())
    tokens, slots, offsets = unpad_indices(chosen)
    return tokens[:count], slots.where(needed, -1) if trains else slots, offsets


def packed_keys(mask: Tensor, rows: Rows) -> Tensor:
    keys = mask.reshape(-1, mask.shape[-1]).expand(rows.needed.shape)
    return keys.reshape(-1).index_select(0, rows.tokens)


def pack(x: Tensor, rows: Rows, layout: Layout, trains: bool, fuses: bool) -> Tensor:
    """Unless a compiler `fuses` the copy, our kernel makes it where that is faster."""
    extents, (factors, axes) = Extents(*rows.needed.shape), _factors(layout)
    sizes = [extents.size((each,)) for each in factors]
    x, tokens = x.expand(extents.shape(layout)), rows.tokens
    if Axis.BATCH not in axes_in(layout) and not trains:
        # All sequences share it, and only Inductor would spare the copy for each.
        positions = torch.arange(extents.length, device=x.device).expand(extents)
        sizes[0], tokens = 1, positions.flatten().index_select(0, tokens)
    elif Axis.BATCH not in axes_in(layout):
        x = x.reshape(1, *sizes[1:]).expand(sizes)
    x = x.reshape(sizes).movedim(axes, (0, 1)).flatten(0, 1)
    if trains:
        x = take_rows(x, tokens, rows.slots.flatten(), 0.0)
    elif not fuses and Axis.BATCH not in axes_in(layout) and x.is_floating_point():
        x = gather_rows(x, tokens)
    else:
        x = x.index_select(0, tokens)
    return x.unsqueeze(0).movedim((0, 1), axes).reshape(packed_shape(layout))


def spread(
    x: Tensor, rows: Rows, layout: Layout, trains: bool, shown: Tensor, fill: Any, fuses: bool
) -> Tensor:
    """The inverse of `pack`, with `fill` for the tokens that are not `shown`."""
    factors, axes = _factors(layout)
    x = x.reshape(packed_shape(tuple((each,) for each in factors))).movedim(axes, (0, 1)).squeeze(0)
    slots = torch.where(shown, rows.slots, -1)
    if trains:
        inverse = torch.where(shown.flatten()[rows.tokens], rows.tokens, -1)
        x = take_rows(x, slots.flatten(), inverse, fill).unflatten(0, shown.shape)
    elif not fuses and fill == 0 and x.is_floating_point():
        x = gather_rows(x, slots)
    else:
        x = rows_at(x, slots.flatten(), fill).unflatten(0, shown.shape)
    return x.movedim((0, 1), axes).reshape(Extents(*shown.shape).shape(layout))


def slots_of(numbers: Tensor, rows: Rows) -> Tensor:
    slots: Tensor = rows.slots.flatten().index_select(0, numbers.flatten())
    return slots.view(numbers.shape)


def pick(x: Tensor, slots: Tensor, layout: Layout) -> Tensor:
    """Some rows of a packed tensor whose tokens are its first dimensions."""
    last = max(dim for dim, each in enumerate(layout) if axes_in((each,)))
    return (
        x.flatten(0, last).index_select(0, slots.flatten()).view(*slots.shape, *x.shape[last + 1 :])
    )


def _factors(layout: Layout) -> tuple[list[Axis | int], list[int]]:
    """Always with a batch; and where the two axes are among them."""
    factors = list(itertools.chain(*layout))
    factors = factors if Axis.BATCH in factors else [Axis.BATCH, *factors]
    return factors, [factors.index(axis) for axis in Axis]


def in_order(x: Tensor, order: list[int]) -> Tensor:
    """With its dimensions in that order in memory, on which a later view may rely."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def document_starts(numbers: Tensor) -> Tensor:
    """`numbers` says for each token of a batch which of its row's documents it is in."""
    return F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0), value=True)


def document_offsets(starts: Tensor, count: int) -> Tensor:
    """Those of `count` documents, of which the last may be empty."""
    wanted = torch.arange(1, count + 2, device=starts.device)
    return torch.searchsorted(starts.flatten().cumsum(0), wanted)


def as_one_row(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2)


def as_batch(x: Tensor, starts: Tensor) -> Tensor:
    return torch.unflatten(x.squeeze(0).transpose(0, 1), 0, starts.shape).transpose(1, 2)
