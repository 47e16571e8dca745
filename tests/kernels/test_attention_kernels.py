"""The Hopper attention kernels, one feature at a time.

A strip has 64 queries and a block 128 keys. A forward job takes one to three strips, and a call
of at most one strip runs the decoding kernel if it has many keys.
"""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import c_api
from tests.support.attention_checks import (
    KERNEL,
    Problem,
    assert_hidden_parts_are_zero,
    assert_right,
    run_forward,
    run_training,
)
from tests.support.differentiation import values_and_gradients, with_grad
from tests.support.memory import peak_bytes
from torch_kernels._tuning import forced

pytestmark = pytest.mark.hopper

DEVICE = "cuda"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def cases(name, values):
    """Parametrises over a dict's values, with its keys as ids; or over a list."""
    if not isinstance(values, dict):
        values = {str(value).replace(" ", "").replace("torch.", ""): value for value in values}
    return pytest.mark.parametrize(name, values.values(), ids=values.keys())


both_head_sizes = cases("head_size", {"d64": 64, "d128": 128})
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


@pytest.fixture(params=["forward", "backward"])
def check(request):
    """Judges the public row, or the two that train. `run_on` must give the same results."""

    def run(problem, *, run_on=None, has_fused_peer=True, **options):
        actual = run_on or problem
        if request.param == "forward":
            grad, results = None, (run_forward(actual, **options),)
        else:
            grad = problem.incoming_gradient()
            results = run_training(actual, grad, **options)
        assert_right(results, problem, grad, has_fused_peer=has_fused_peer)
        assert_hidden_parts_are_zero(results, problem)

    return run


@pytest.fixture(params=[(64, 1), (64, 3), (128, 2)], ids=["d64x1", "d64x3", "d128x2"])
def tile_head_size(request):
    """The head size, with each forward kernel that serves it forced."""
    head_size, consumers = request.param
    with forced("attention", consumers=consumers):
        yield head_size


@pytest.fixture
def _deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(before)


class TestShapes:
    @dtypes(*HALF_DTYPES)
    def test_one_tile(self, tile_head_size, dtype, check):
        check(make(128, 128, tile_head_size, batch=1, heads=1, dtype=dtype))

    @dtypes(*HALF_DTYPES)
    @causal_or_not
    def test_whole_tiles(self, tile_head_size, dtype, causal, check):
        check(make(384, 384, tile_head_size, dtype=dtype).but(causal=causal))

    @cases("head_sizes", [(8, 8), (40, 40), (72, 72), (80, 80), (120, 120), (32, 128), (128, 24)])
    @cases("queries", [5, 150])
    def test_head_sizes(self, head_sizes, queries, check):
        check(make(queries, 270, head_sizes[0], value_head_size=head_sizes[1]))

    @cases("sizes", [(2, 3), (63, 65), (65, 63), (127, 129), (129, 127), (191, 257), (193, 192)])
    def test_odd_lengths(self, tile_head_size, sizes, check):
        check(make(*sizes, tile_head_size))

    @causal_or_not
    def test_more_jobs_than_sms(self, tile_head_size, causal, check):
        check(make(400, 400, tile_head_size, batch=7, heads=11).but(causal=causal))

    @cases("feature", ["plain", "lower_right", "window", "mask"])
    def test_more_than_32_key_blocks(self, tile_head_size, feature, check):
        blocks = coin(1, 1, 1, 70, chance=0.4).repeat_interleave(128, 3)[..., :8900]
        options = {
            "plain": {},
            "lower_right": {"causal": True, "lower_right": True},
            "window": {"window": (4300, 0), "lower_right": True},
            "mask": {"mask": blocks},
        }
        check(make(200, 8900, tile_head_size, batch=1).but(**options[feature]))

    @both_head_sizes
    @causal_or_not
    def test_more_than_32_steps_of_queries(self, head_size, causal, check):
        check(make(4300, 260, head_size, batch=1).but(causal=causal))

    def test_several_sections_of_heads(self, check):
        check(make(1100, 1100, 128, batch=1, heads=31).but(causal=True))

    @cases("heads", [(6, 2), (5, 1)])
    @causal_or_not
    def test_grouped_heads(self, tile_head_size, heads, causal, check):
        check(make(200, 270, tile_head_size, heads=heads[0], key_heads=heads[1]).but(causal=causal))

    @cases("queries", [3, 66])
    def test_more_heads_than_a_grid_dimension(self, queries, check):
        q, k, v = (
            torch.randn(35000, 2, rows, 8, device=DEVICE, dtype=BF16) for rows in (queries, 5, 5)
        )
        check(Problem(q, k, v, coin(35000, 2, 1, 5)), has_fused_peer=False)

    @cases(
        "shape",
        [(32, 512, 0, 3), (64, 256, 0, 1), (16, 1024, 1, 1), (4, 4096, 1, 3), (1, 128, 0, 1)],
    )
    def test_short_jobs_get_one_warpgroup(self, shape):
        batch, length, causal, consumers = shape
        run_forward(make(length, length, batch=batch, heads=12).but(causal=bool(causal)))
        assert f"consumers={consumers}" in c_api.last_kernel()

    def test_the_forced_kernel_runs(self):
        for consumers in (1, 3):
            with forced("attention", consumers=consumers):
                run_forward(make(9, 9))
            assert f"consumers={consumers}" in c_api.last_kernel()
        with forced("attention", splits=3):
            run_forward(make(9, 900))
        assert "splits=3" in c_api.last_kernel()


class TestLayouts:
    @both_head_sizes
    @cases("rows", [7, 200])
    def test_a_packed_projection(self, head_size, rows, check):
        q, k, v = Maker(DEVICE, BF16)(2, rows, 8, head_size).transpose(1, 2).split([4, 2, 2], 1)
        check(Problem(q, k, v, causal=True))

    def test_merging_the_heads_is_a_view_and_nothing_is_copied(self):
        q, k, v = Maker(DEVICE, BF16)(2, 1024, 3, 8, 64).permute(2, 0, 3, 1, 4)
        assert torch_kernels.attention(q, k, v).transpose(1, 2).is_contiguous()
        assert peak_bytes(lambda: torch_kernels.attention(q, k, v), DEVICE) < 1.9 * q.nbytes

    @cases("operand", ["q", "k", "v"])
    @cases("dim", {"batch": 0, "head": 1})
    @cases("queries", [4, 150])
    def test_stride_0(self, operand, dim, queries, check):
        problem = make(queries, 140, heads=4, key_heads=2)
        x = getattr(problem, operand)
        check(problem.but(**{operand: x.narrow(dim, 0, 1).expand_as(x)}))

    def test_operands_and_results_that_need_a_copy(self, check):
        t = Maker(DEVICE, FP16)
        q, k = t(2, 2, 70, 65)[..., 1:], t(2, 2, 64, 140).mT
        check(Problem(q, k, t(2, 2, 140, 68)[..., :64]), output_offset=1)
        check(Problem(q[:, :, :1].expand_as(q), k, t(2, 2, 140, 128)[..., ::2]))

    @both_head_sizes
    @cases("queries", [9, 150])
    def test_nans_around_the_operands_are_not_read(self, head_size, queries, check):
        problem = make(queries, 150, head_size - 8)

        def fenced(x):
            fence = x.new_full((2, 2, 300, head_size + 8), math.nan)
            return fence[:, :, 1 : x.shape[2] + 1, 8:head_size].copy_(x)

        check(problem, run_on=Problem(*map(fenced, problem[:3])))

    @cases("layout", ["stride_0", "heads_inside", "transposed"])
    def test_strided_incoming_gradients(self, layout):
        problem = make(150, 140)
        grad = problem.incoming_gradient()
        grad = {
            "stride_0": grad[:1, :1, :1, :1].expand_as(grad),
            "heads_inside": grad.transpose(1, 2).contiguous().transpose(1, 2),
            "transposed": grad.mT.contiguous().mT,
        }[layout]
        assert_right(run_training(problem, grad), problem, grad)


class TestBounds:
    @cases("sizes", [(3, 7), (130, 400), (400, 130), (257, 257)])
    @cases("lower_right", {"upper_left": False, "lower_right": True})
    def test_causal(self, tile_head_size, sizes, lower_right, check):
        check(make(*sizes, tile_head_size).but(causal=True, lower_right=lower_right))

    @cases("window", [(1, 1), (128, 0), (200, 70), (-1, 63), (64, -1), (2**40, 2**40)])
    def test_windows(self, tile_head_size, window, check):
        check(make(600, 520, tile_head_size, batch=1).but(window=window))

    @cases("sizes", [(150, 700), (700, 150)])
    def test_a_causal_window_at_the_lower_right(self, tile_head_size, sizes, check):
        check(make(*sizes, tile_head_size).but(causal=True, window=(100, 30), lower_right=True))

    @cases(
        "options",
        {
            "alone": {},
            "causal": {"causal": True},
            "lower_right": {"causal": True, "lower_right": True},
            "window": {"window": (70, 10), "lower_right": True},
        },
    )
    def test_key_lengths(self, tile_head_size, options, check):
        lengths = integers(400, 0, 1, 127, 128, 129, 999, -5)
        check(make(200, 400, tile_head_size, batch=8).but(lengths=lengths, **options))

    def test_strided_key_lengths_of_64_bits(self, check):
        lengths = integers(2**32 + 3, 0, 130, 0, -(2**32) + 3, 0, dtype=torch.int64)[::2]
        check(make(150, 300, batch=3).but(lengths=lengths))

    @cases("hidden_by", ["lengths", "mask"])
    @cases("queries", [3, 200])
    def test_no_query_has_a_key(self, hidden_by, queries, check):
        hiding = {"lengths": integers(0, 0), "mask": between([0], [0], 300)}[hidden_by]
        check(make(queries, 300).but(**{hidden_by: hiding}))


def _block_sparse():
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
    "block_sparse": _block_sparse,
    "documents": _documents,
    "triangle": lambda: positions(400)[:, None] >= positions(600),
    "few_entries": lambda: coin(2, 2, 400, 600, chance=0.002),
    "few_gaps": lambda: coin(2, 2, 400, 600, chance=0.9999),
}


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
    @both_head_sizes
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


def with_nans(problem, keys):
    """`keys` broadcasts to (batch, heads, 1, keys)."""
    k, v = (x.masked_fill(keys.mT, math.nan) for x in problem[1:3])
    return problem.but(k=k, v=v)


class TestSkipping:
    @cases("form", ["bool", "square", "minus_infinity", "lowest", "lowest_float32"])
    @cases("queries", [2, 300])
    @both_head_sizes
    def test_blocks_that_a_mask_hides(self, form, queries, head_size, check):
        visible = between([130, 0], [500, 640], 640) & ~between([0, 128], [0, 384], 640)
        unread = ~visible.unflatten(3, (5, 128)).any(4).repeat_interleave(128, 3)
        mask = {
            "bool": visible,
            "square": visible.repeat(1, 1, queries, 1),
            "minus_infinity": as_mask(visible, BF16),
            "lowest": as_mask(visible.repeat(1, 1, queries, 1), BF16, torch.finfo(BF16).min),
            "lowest_float32": as_mask(visible, FP32, torch.finfo(FP32).min),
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
    @both_head_sizes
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


class TestDecoding:
    @cases("shape", [(1, 1, 1), (1, 8, 2), (5, 8, 2), (16, 8, 1), (11, 7, 1), (64, 2, 1)])
    @both_head_sizes
    @dtypes(*HALF_DTYPES)
    def test_heads_that_share_a_strip(self, shape, head_size, dtype, check):
        queries, heads, key_heads = shape
        problem = make(queries, 700, head_size, heads=heads, key_heads=key_heads, dtype=dtype)
        check(problem.but(causal=True, lower_right=True))

    @cases("splits", [0, 1, 3, 35])
    @cases("feature", ["plain", "lengths", "window", "padding", "rows", "per_head", "bias"])
    @both_head_sizes
    def test_splits(self, splits, feature, head_size):
        lengths = integers(8900, 0, 3000)
        options = {
            "plain": dict,
            "lengths": lambda: {"lengths": lengths, "causal": True, "lower_right": True},
            "window": lambda: {"lengths": lengths, "window": (700, 0), "lower_right": True},
            "padding": lambda: {"mask": between([8000, 0, 129], [8900, 0, 4000], 8900)},
            "rows": lambda: {"mask": coin(3, 1, 3, 8900, chance=0.01)},
            "per_head": lambda: {"mask": coin(1, 4, 1, 8900, chance=0.01)},
            "bias": lambda: {"mask": as_mask(coin(3, 1, 3, 8900), FP32, noise=3.0)},
        }[feature]()
        k, v = torch.randn(2, 3, 1, 8900, head_size, device=DEVICE, dtype=BF16)
        problem = make(3, 1, head_size, batch=3, heads=4).but(k=k, v=v, **options)
        with forced("attention", splits=splits):
            out = run_forward(problem)
        assert "decoding" in c_api.last_kernel()
        assert_right((out,), problem)
        assert_hidden_parts_are_zero((out,), problem)

    def test_more_jobs_than_sms(self, check):
        lengths = positions(40).int() * 17
        check(make(2, 640, batch=40, heads=8, key_heads=4).but(lengths=lengths))

    def test_a_part_of_a_longer_cache(self, check):
        problem = make(1, 900, 128, heads=8, key_heads=2)
        k, v = (x[:, :, :777] for x in with_nans(problem, between([777], [900], 900))[1:3])
        check(problem.but(k=k, v=v))


# Each gives the ordered backward pass other key blocks to wait for.
SPARSITIES = {
    "full": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (130, 70)},
    "lengths": lambda: {"lengths": integers(0, 300), "causal": True, "lower_right": True},
    "block_sparse": lambda: {"mask": _block_sparse()},
    "left_padding": lambda: {"mask": PATTERNS["left_padding"]()},
}


class TestTraining:
    @both_head_sizes
    def test_float16_probabilities_of_a_long_row_keep_their_bits(self, head_size):
        problem = make(32, 2**18, head_size, batch=1, heads=1, dtype=FP16)
        grad = 64 * problem.incoming_gradient()
        assert_right(run_training(problem, grad), problem, grad)

    @cases("wanted", ["q", "k", "v", "qk", "qv", "kv"])
    @both_head_sizes
    def test_some_of_the_gradients(self, wanted, head_size):
        problem = make(300, 300, head_size, heads=4, key_heads=2).but(causal=True)
        grad, needs = problem.incoming_gradient(), [name in wanted for name in "qkv"]
        out, *found = run_training(problem, grad, needs)
        assert [x.shape != (0,) for x in found] == needs
        assert_right((out, *(x if x.numel() else None for x in found)), problem, grad)

    @cases("sparsity", SPARSITIES)
    @both_head_sizes
    def test_the_ordered_backward_repeats_its_bits(self, sparsity, head_size):
        problem = make(400, 600, head_size, key_heads=1).but(**sparsity())
        grad = problem.incoming_gradient()
        first, *others = (run_training(problem, grad, deterministic=True) for _ in range(3))
        assert "ordered" in c_api.last_kernel()
        assert_right(first, problem, grad)
        assert all(all(map(torch.equal, first, other)) for other in others)

    @cases("shape", {"many_heads": (600, 600, 40), "many_blocks": (130, 18000, 1)})
    @causal_or_not
    def test_the_ordered_backward_with_more_jobs_than_sms(self, shape, causal):
        problem = make(*shape[:2], heads=shape[2]).but(causal=causal, lower_right=True)
        grad = problem.incoming_gradient()
        first, second = (run_training(problem, grad, deterministic=True) for _ in range(2))
        assert_right(first, problem, grad)
        assert all(map(torch.equal, first, second))

    @cases("sparsity", SPARSITIES)
    def test_autograd_runs_the_kernels(self, sparsity):
        problem = make(400, 600).but(**sparsity())
        grad, results = problem.incoming_gradient(), []

        def train():
            results.extend(values_and_gradients(ours(problem), problem[:3], [grad])[0])

        assert c_api.kernel_launched_by(train) == f"{KERNEL} backward"
        assert_right(results, problem, grad)

    @pytest.mark.usefixtures("_deterministic")
    def test_deterministic_mode_also_under_checkpointing(self):
        problem = make(400, 900).but(mask=coin(2, 1, 1, 900))
        grad, leaves = problem.incoming_gradient(), with_grad(problem[:3])
        out = ours(problem)(*leaves)
        expected = torch.autograd.grad(out, leaves, grad, retain_graph=True)
        assert "ordered" in c_api.kernel_launched_by(lambda: out.backward(grad))
        assert all(map(torch.equal, (leaf.grad for leaf in leaves), expected))
        assert torch.equal(grad, problem.incoming_gradient())
        for reentrant in (False, True):
            leaves = with_grad(problem[:3])
            checkpoint(ours(problem), *leaves, use_reentrant=reentrant).backward(grad)
            assert all(map(torch.equal, (leaf.grad for leaf in leaves), expected))


class TestRuntime:
    @cases("queries", [2, 300])
    @cases("kind", [torch.bool, BF16])
    def test_a_graph_replays_with_new_masks_and_lengths(self, queries, kind):
        """A capture also fails if anything in it waits for the GPU."""

        def masking(first, length):
            mask = as_mask(between([first, 0], [700, 700 - first], 700), kind)
            return {"mask": mask, "lengths": integers(700, length)}

        problem = make(queries, 700).but(**masking(600, 50))
        grad, graph = problem.incoming_gradient(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results, _ = values_and_gradients(ours(problem), problem[:3], [grad])
        for first, length in (0, 700), (300, 129), (300, 129), (700, 0), (1, 699):
            for name, values in masking(first, length).items():
                getattr(problem, name).copy_(values)
            problem.q.normal_()
            graph.replay()
            assert_right([x.detach() for x in results], problem, grad)

    @pytest.mark.usefixtures("_deterministic")
    @cases("queries", [8, 512])
    def test_launches_back_to_back_in_a_graph(self, queries):
        """Each may start before the last has ended, reads its output and reuses its scratch."""
        problem = make(queries, 512, batch=8, heads=12)
        masks = [None, *(between([64 * i], [512 - 32 * i], 512) for i in range(4))]

        def chain(pause):
            def layers(x, k, v):
                for mask in masks:
                    x = torch_kernels.attention(x, k, v, mask, scale=0.5)
                    pause()
                    if x.requires_grad:
                        x.register_hook(lambda _: pause())
                return x

            with torch.no_grad():
                out = layers(*problem[:3])
            return out, *values_and_gradients(layers, problem[:3], [problem.q])[0]

        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain(lambda: None)
        for _ in range(3):
            graph.replay()
            assert all(map(torch.equal, results, expected))

    def test_eight_threads_on_streams_of_their_own(self):
        problems = [make(5 + 60 * i, 500, heads=24).but(mask=coin(2, 1, 1, 500)) for i in range(8)]
        start = threading.Barrier(len(problems))
        torch.cuda.synchronize()

        def call(problem):
            with torch.cuda.stream(torch.cuda.Stream()):
                start.wait()
                outputs = [ours(problem)(*problem[:3]) for _ in range(5)]
                torch.cuda.current_stream().synchronize()
            return outputs

        with ThreadPoolExecutor(len(problems)) as pool:
            results = list(pool.map(call, problems))
        for problem, (first, *others) in zip(problems, results, strict=True):
            assert_right((first,), problem)
            assert all(torch.equal(first, other) for other in others)

    @cases("tokens", [4096, 65536])
    def test_memory_is_linear_in_the_sequence(self, tokens):
        q, k, v, grad = torch.randn(4, 1, 8, tokens, 128, device=DEVICE, dtype=BF16)
        problem = Problem(q, k, v, between([100], [tokens], tokens), causal=True)
        run = ours(problem)
        # Beside the results, only q's gradient in float32 is as large as an operand.
        assert peak_bytes(lambda: run(q, k, v), DEVICE) < 1.25 * q.nbytes
        training = peak_bytes(lambda: values_and_gradients(run, (q, k, v), [grad]), DEVICE)
        assert training < 7 * q.nbytes

        (out, grad_q, *_), _ = values_and_gradients(run, (q, k, v), [grad])
        last = slice(None), slice(-1, None), slice(-64, None)
        tail = problem.but(q=q[last], k=k[:, -1:], v=v[:, -1:], lower_right=True)
        assert_right((out[last].detach(), grad_q[last], None, None), tail, grad[last])


@pytest.mark.large
class TestMoreThan2ToThe31Elements:
    @pytest.fixture(autouse=True)
    def _room(self):
        if torch.cuda.mem_get_info()[0] < 36 * 2**30:
            pytest.skip("needs 36 GiB of free GPU memory")
        yield
        torch.cuda.empty_cache()

    def test_operands(self):
        x = torch.randn(2050, 64, 128, 128, device=DEVICE, dtype=BF16)
        problem = Problem(x, x, x, scale=0.01)
        results, _ = values_and_gradients(ours(problem), (x, x, x), [x])
        last = x[-1:]
        assert_right(
            [y[-1:].detach() for y in results], Problem(last, last, last, scale=0.01), last
        )

    def test_a_mask(self):
        problem = make(47000, 47000, 8, batch=1, heads=1)
        mask = torch.zeros(47000, 47000, dtype=torch.bool, device=DEVICE)
        mask[-100:] = coin(100, 47000, chance=0.01)
        grad = problem.incoming_gradient()
        out, grad_q, grad_k, grad_v = run_training(problem.but(mask=mask), grad)
        tail = problem.but(q=problem.q[:, :, -100:], mask=mask[-100:])
        assert_right(
            (out[:, :, -100:], grad_q[:, :, -100:], grad_k, grad_v), tail, grad[:, :, -100:]
        )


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

    @both_head_sizes
    @cases("lower_right", [False, True])
    def test_keys_of_their_own(self, head_size, lower_right, check):
        problem = packed(RAGGED, head_size, key_lengths=[9, 300, 140, 0, 63, 200, 400, 1])
        check(problem.but(window=(150, 3), lower_right=lower_right))

    @both_head_sizes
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

    @both_head_sizes
    def test_a_nan_stays_in_its_sequence(self, head_size):
        clean = packed([100, 60, 100], head_size)
        grad = clean.incoming_gradient()
        is_spoilt = ((positions(260) >= 100) & (positions(260) < 160)).unsqueeze(1)
        *spoilt, spoilt_grad = (x.masked_fill(is_spoilt, math.nan) for x in (*clean[:3], grad))
        found = run_training(Problem(*spoilt, *clean[3:]), spoilt_grad, deterministic=True)
        for ours, theirs in zip(found, run_training(clean, grad, deterministic=True), strict=True):
            assert torch.equal(ours.masked_fill(is_spoilt, 0), theirs.masked_fill(is_spoilt, 0))

    @both_head_sizes
    def test_the_ordered_backward_pass(self, head_size):
        problem = packed(RAGGED, head_size, heads=8).but(causal=True)
        grad = problem.incoming_gradient()
        first, second = (run_training(problem, grad, deterministic=True) for _ in range(2))
        assert_right(first, problem, grad)
        assert all(map(torch.equal, first, second))
