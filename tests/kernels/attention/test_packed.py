"""Packed sequences."""

import itertools
import math

import pytest
import torch

from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support.attention_checks import (
    Problem,
    assert_right,
    run_training,
)
from tests.support.attention_problems import (
    BF16,
    DEVICE,
    cases,
    causal_or_not,
    coin,
    integers,
    main_head_sizes,
    make,
    positions,
)

pytestmark = pytest.mark.hopper


def packed(lengths, head_size=64, key_lengths=None, **options):
    offsets, of_keys = (
        integers(0, *itertools.accumulate(x)) for x in (lengths, key_lengths or lengths)
    )
    problem = make(sum(lengths), sum(key_lengths or lengths), head_size, batch=1, **options)
    return problem.but(offsets=offsets, key_offsets=of_keys if key_lengths else None)


RAGGED = [130, 1, 0, 128, 63, 700, 257, 5]


class TestPackedSequences:
    @dtypes(*HALF_DTYPES)
    @causal_or_not
    def test_ragged(self, tile_head_size, dtype, causal, check):
        check(packed(RAGGED, tile_head_size, heads=4, key_heads=2, dtype=dtype).but(causal=causal))

    @cases("lengths", {"one row": [1], "one": [300], "more than a block lists": [3, 0, 1] * 400})
    def test_counts(self, lengths, check):
        check(packed(lengths).but(causal=True))

    @main_head_sizes
    @cases("lower_right", [False, True])
    def test_keys_of_their_own(self, head_size, lower_right, check):
        problem = packed(RAGGED, head_size, key_lengths=[9, 300, 140, 0, 63, 200, 400, 1])
        check(problem.but(window=(150, 3), lower_right=lower_right))

    @main_head_sizes
    @causal_or_not
    @cases("chance", [0.0, 0.7, 0.995, 1.0])
    def test_a_mask_of_the_keys(self, head_size, causal, chance, check):
        check(packed(RAGGED, head_size).but(mask=coin(sum(RAGGED), chance=chance), causal=causal))

    @cases("offsets", [(7,), (70, 200, 330), (-5, 140, 20, 300, 2**40)])
    def test_rows_outside_the_offsets_are_zeros(self, offsets, check):
        check(packed([400]).but(offsets=integers(*offsets, dtype=torch.int64)))

    def test_views_of_one_projection(self, check):
        q, k, v = Maker(DEVICE, BF16)(1, sum(RAGGED), 3, 2, 64).permute(2, 0, 3, 1, 4)
        check(packed(RAGGED).but(q=q, k=k, v=v))

    @main_head_sizes
    def test_a_nan_stays_in_its_sequence(self, head_size):
        clean = packed([100, 60, 100], head_size)
        grad = clean.incoming_gradient()
        is_spoilt = ((positions(260) >= 100) & (positions(260) < 160)).unsqueeze(1)
        *spoilt, spoilt_grad = (x.masked_fill(is_spoilt, math.nan) for x in (*clean[:3], grad))
        found = run_training(Problem(*spoilt, *clean[3:]), spoilt_grad, deterministic=True)
        for ours, theirs in zip(found, run_training(clean, grad, deterministic=True), strict=True):
            assert torch.equal(ours.masked_fill(is_spoilt, 0), theirs.masked_fill(is_spoilt, 0))

    @main_head_sizes
    def test_the_ordered_backward_pass(self, head_size):
        problem = packed(RAGGED, head_size, heads=8).but(causal=True)
        grad = problem.incoming_gradient()
        first, second = (run_training(problem, grad, deterministic=True) for _ in range(2))
        assert_right(first, problem, grad)
        assert all(map(torch.equal, first, second))
