"""Operands and masks for the tests of the Hopper attention kernels."""

import math

import pytest
import torch

from tests.op_table import Maker
from tests.support.attention_checks import (
    Problem,
)

DEVICE = "cuda"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def cases(name, values):
    """Parametrises over a dict's values, with its keys as ids; or over a list."""
    if not isinstance(values, dict):
        values = {str(value).replace(" ", "").replace("torch.", ""): value for value in values}
    return pytest.mark.parametrize(name, values.values(), ids=values.keys())


main_head_sizes = cases("head_size", {"d64": 64, "d128": 128, "d256": 256})
causal_or_not = cases("causal", {"full": False, "causal": True})
mask_kinds = cases("kind", [torch.bool, BF16, FP32])


def make(
    queries,
    keys,
    head_size=64,
    *,
    batch=2,
    heads=2,
    key_heads=None,
    value_head_size=None,
    dtype=BF16,
    seed=0,
):
    t, key_shape = Maker(DEVICE, dtype, seed), (batch, key_heads or heads, keys)
    q = t(batch, heads, queries, head_size)
    return Problem(q, t(*key_shape, head_size), t(*key_shape, value_head_size or head_size))


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def positions(count):
    return torch.arange(count, device=DEVICE)


def coin(*shape, chance=0.7, seed=2):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < chance).to(DEVICE)


def between(starts, ends, keys):
    """A padding mask of shape (batch, 1, 1, keys)."""
    starts, ends = (integers(*values).view(-1, 1, 1, 1) for values in (starts, ends))
    return (positions(keys) >= starts) & (positions(keys) < ends)


def as_mask(visible, kind, hidden=-math.inf, noise=0.0):
    if kind == torch.bool:
        return visible
    return Maker(DEVICE, kind, seed=3)(*visible.shape, scale=noise).masked_fill(~visible, hidden)


def ours(problem):
    """The op as a function of q, k and v."""
    return lambda q, k, v: torch.ops.Kernels.attention(q, k, v, *problem.options)


def block_sparse():
    tiles = coin(2, 2, 7, 5, chance=0.4)
    return tiles.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :400, :600]


def _documents():
    document = torch.bucketize(positions(600), integers(70, 71, 256, 390, dtype=torch.int64))
    return document[:400, None] == document


# For 2 x 2 x 400 x 600 scores.
PATTERNS = {
    "all_visible": lambda: between([0], [600], 600),
    "right_padding": lambda: between([0, 0], [256, 77], 600),
    "left_padding": lambda: between([384, 131], [600, 600], 600),
    "padded_rows": lambda: (
        between([0, 300], [140, 600], 600) & between([0, 300], [140, 600], 400).mT
    ),
    "holes": lambda: ~between([128, 100], [384, 530], 600),
    "block_sparse": block_sparse,
    "documents": _documents,
    "triangle": lambda: positions(400)[:, None] >= positions(600),
    "few_entries": lambda: coin(2, 2, 400, 600, chance=0.002),
    "few_gaps": lambda: coin(2, 2, 400, 600, chance=0.9999),
}


def with_nans(problem, keys):
    """`keys` broadcasts to (batch, heads, 1, keys)."""
    k, v = (x.masked_fill(keys.mT, math.nan) for x in problem[1:3])
    return problem.but(k=k, v=v)
