"""Masks, the tiles that they spare, and extreme scores."""

import itertools
import math

import pytest
import torch

from tests.op_table import HALF_DTYPES, dtypes
from tests.support.attention_checks import (
    Problem,
    assert_right,
    run_forward,
    run_training,
)
from tests.support.attention_problems import (
    BF16,
    FP16,
    FP32,
    PATTERNS,
    as_mask,
    between,
    cases,
    causal_or_not,
    coin,
    integers,
    main_head_sizes,
    make,
    mask_kinds,
    positions,
    with_nans,
)

pytestmark = pytest.mark.hopper


class TestMasks:
    @cases("pattern", PATTERNS)
    @cases("kind", [torch.bool, BF16])
    def test_patterns(self, tile_head_size, pattern, kind, check):
        check(make(400, 600, tile_head_size).but(mask=as_mask(pattern(), kind)))

    @cases("shape", [*itertools.product((1, 2), (1, 4), (1, 150), (1, 272)), (150, 272), (272,)])
    @mask_kinds
    def test_broadcasts(self, shape, kind, check):
        mask = as_mask(coin(*shape), kind, noise=1.0)
        check(make(150, 272, heads=4, key_heads=2).but(mask=mask))

    @cases("kind", [torch.bool, FP16, FP32])
    @cases("rows", [1, 200])
    def test_random_masks_in_float16(self, tile_head_size, kind, rows, check):
        mask = as_mask(coin(2, 1, rows, 272), kind, noise=1.0)
        check(make(200, 272, tile_head_size, dtype=FP16).but(mask=mask, scale=0.2))

    @mask_kinds
    def test_an_expanded_mask(self, kind, check):
        mask = as_mask(between([0, 140], [100, 300], 300), kind).expand(2, 2, 150, 300)
        check(make(150, 300).but(mask=mask))

    @cases("columns", {"odd_rows": (0, 271, 271), "offset": (1, 273, 288), "tail": (0, 267, 288)})
    @mask_kinds
    @main_head_sizes
    def test_misaligned_masks(self, columns, kind, head_size, check):
        first, end, pitch = columns
        mask = as_mask(coin(2, 1, 150, pitch), kind, noise=1.0)[..., first:end]
        check(make(150, end - first, head_size).but(mask=mask))

    @mask_kinds
    @cases("rows", [1, 300])
    def test_a_mask_with_every_bound(self, tile_head_size, kind, rows, check):
        bounds = {"causal": True, "window": (200, -1), "lower_right": True}
        mask = as_mask(coin(1, 1, rows, 520), kind, noise=1.0)
        check(make(300, 520, tile_head_size).but(mask=mask, lengths=integers(520, 250), **bounds))

    @cases("kind", [BF16, FP32])
    @causal_or_not
    def test_a_bias_like_alibis(self, tile_head_size, kind, causal, check):
        slopes = 0.25 ** positions(4).view(4, 1, 1)
        bias = -slopes * (positions(400)[:, None] - positions(400)).abs()
        check(make(400, 400, tile_head_size, heads=4).but(mask=bias.to(kind), causal=causal))

    @cases("kinds", [(BF16, BF16), (FP16, FP16), (FP16, FP32)])
    @cases("case", ["padding", "rows_without_more", "entry_without_more", "causal", "lengths"])
    @cases("queries", [40, 300])
    def test_the_lowest_finite_value(self, kinds, case, queries, check):
        """It hides a key only from a query that sees something higher."""
        left_padding = between([260, 20], [400, 400], 400)
        visible, options = {
            "padding": (left_padding, {}),
            "rows_without_more": (left_padding & (positions(queries)[:, None] % 37 != 5), {}),
            "entry_without_more": (between([0, 0], [0, 100], 400), {}),
            "causal": (left_padding, {"causal": True}),
            "lengths": (left_padding[:1], {"lengths": integers(400, 250)}),
        }[case]
        dtype, kind = kinds
        mask = as_mask(visible, kind, torch.finfo(kind).min)
        # SDPA's kernels lose such a row's sum, or overflow when they scale it.
        check(make(queries, 400, dtype=dtype).but(mask=mask, **options), has_fused_peer=False)

    def test_the_lowest_finite_value_beside_minus_infinity(self, tile_head_size, check):
        mask = as_mask(between([0, 0], [0, 0], 400), BF16, torch.finfo(BF16).min)
        mask = mask.masked_fill(between([0, 100], [128, 400], 400), -math.inf)
        check(make(200, 400, tile_head_size).but(mask=mask), has_fused_peer=False)


class TestSkipping:
    @cases("form", ["bool", "square", "minus_infinity", "lowest", "lowest_float32", "lowest_times"])
    @cases("queries", [2, 300])
    @main_head_sizes
    def test_blocks_that_a_mask_hides(self, form, queries, head_size, check):
        visible = between([130, 0], [500, 640], 640) & ~between([0, 128], [0, 384], 640)
        unread = ~visible.unflatten(3, (5, 128)).any(4).repeat_interleave(128, 3)
        mask = {
            "bool": visible,
            "square": visible.repeat(1, 1, queries, 1),
            "minus_infinity": as_mask(visible, BF16),
            "lowest": as_mask(visible.repeat(1, 1, queries, 1), BF16, torch.finfo(BF16).min),
            "lowest_float32": as_mask(visible, FP32, torch.finfo(FP32).min),
            "lowest_times": (1 - visible.float()) * torch.finfo(FP32).min,
        }[form]
        problem = make(queries, 640, head_size).but(mask=mask)
        check(problem, run_on=with_nans(problem, unread), has_fused_peer="lowest" not in form)

    @cases("queries", [2, 300])
    def test_blocks_past_the_key_lengths(self, queries, check):
        problem = make(queries, 640).but(lengths=integers(128, 200))
        check(problem, run_on=with_nans(problem, between([128, 256], [640, 640], 640)))

    @cases("queries", [2, 200])
    def test_blocks_before_the_window(self, queries, check):
        problem = make(queries, 900).but(window=(100, 0), lower_right=True)
        check(problem, run_on=with_nans(problem, between([0], [512], 900)))

    @cases("bound", ["flag", "mask"])
    def test_tiles_above_the_diagonal(self, tile_head_size, bound):
        triangle = positions(640)[:, None] >= positions(640)
        options = {"causal": True} if bound == "flag" else {"mask": triangle}
        problem = make(640, 640, tile_head_size).but(**options)
        grad = problem.incoming_gradient()
        out, grad_q, *_ = run_training(with_nans(problem, between([384], [640], 640)), grad)
        early = Problem(*(x[:, :, :384] for x in problem[:3]), causal=True)
        assert_right((out[:, :, :384], grad_q[:, :, :384], None, None), early, grad[:, :, :384])
        assert out[:, :, 384:].isnan().all(), "a NaN that a query sees must reach it"


class TestNumbers:
    @cases("queries", [5, 130])
    @cases("hidden_by", ["size", "lengths", "mask"])
    def test_one_key_gives_its_value_and_no_gradient_for_the_scores(self, queries, hidden_by):
        problem = {
            "size": make(queries, 1).but(mask=coin(2, 1, queries, 1, chance=1)),
            "lengths": make(queries, 300).but(lengths=integers(1, 1)),
            "mask": make(queries, 300).but(mask=between([0], [1], 300)),
        }[hidden_by]
        # With whole numbers, every sum is exact.
        problem, grad = problem.but(v=problem.v.round()), problem.incoming_gradient().round()
        out, grad_q, grad_k, grad_v = run_training(problem, grad)
        assert torch.equal(out, problem.v[:, :, :1].expand_as(out))
        assert torch.equal(grad_v[:, :, 0], grad.sum(2))
        assert not any(x.any() for x in (grad_q, grad_k, grad_v[:, :, 1:]))

    @cases("queries", [9, 200])
    @main_head_sizes
    def test_huge_scores_pick_one_value(self, queries, head_size):
        q, k, v = make(queries, 700, head_size, dtype=FP16)[:3]
        problem = Problem(q * 1e4, k * 1e4, v.round())
        grad = problem.incoming_gradient().round()
        out, grad_q, grad_k, grad_v = run_training(problem, grad)
        weights = (problem.q.double() @ problem.k.double().mT).softmax(-1)
        assert torch.equal(out, (weights @ problem.v.double()).half())
        assert torch.equal(grad_v, (weights.mT @ grad.double()).half())
        assert not any(x.any() for x in (grad_q, grad_k))

    @cases("sign", [1, -1])
    @cases("queries", [9, 200])
    def test_scores_far_from_zero(self, sign, queries, check):
        q, k, v = make(queries, 600, dtype=FP16)[:3]
        check(Problem(q + 6, k + 6 * sign, v))

    @cases("per_block", [2, 5, 40, -40])
    @dtypes(*HALF_DTYPES)
    def test_scores_that_change_along_the_keys(self, tile_head_size, per_block, dtype, check):
        """Odd rows stay level, so that the rows of one warp disagree on when to rescale."""
        q, k, v = make(200, 768, tile_head_size, batch=1, dtype=dtype)[:3]
        q[..., 0] = 16 * (positions(200) % 2 == 0)
        k[..., 0] = (positions(768) // 128 - 2.5) * per_block / 2
        check(Problem(q, k, v, scale=1 / 8))

    @cases("scale", [1e-6, 0.5])
    def test_scales(self, scale, check):
        check(make(150, 300).but(scale=scale))

    @cases("queries", [9, 200])
    def test_the_first_keys_may_all_score_minus_infinity(self, queries):
        q, k, v = make(queries, 600)[:3]
        q, k[:, :, :256, 0] = q.abs() + 1, -math.inf
        assert_right((run_forward(Problem(q, k, v)),), Problem(q, k[:, :, 256:], v[:, :, 256:]))
