"""Shapes, layouts and bounds."""

import math

import pytest
import torch

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import c_api
from tests.support.attention_checks import (
    Problem,
    assert_right,
    run_forward,
    run_training,
)
from tests.support.attention_problems import (
    BF16,
    DEVICE,
    FP16,
    between,
    cases,
    causal_or_not,
    coin,
    integers,
    main_head_sizes,
    make,
)
from tests.support.memory import peak_bytes
from torch_kernels._tuning import forced

pytestmark = pytest.mark.hopper


class TestShapes:
    @dtypes(*HALF_DTYPES)
    def test_one_tile(self, tile_head_size, dtype, check):
        check(make(128, 128, tile_head_size, batch=1, heads=1, dtype=dtype))

    @dtypes(*HALF_DTYPES)
    @causal_or_not
    def test_whole_tiles(self, tile_head_size, dtype, causal, check):
        check(make(384, 384, tile_head_size, dtype=dtype).but(causal=causal))

    @cases(
        "head_sizes",
        [
            *((n, n) for n in (8, 32, 40, 72, 80, 88, 96, 120, 136, 200)),
            (32, 128),
            (128, 24),
            (192, 128),
            (16, 256),
        ],
    )
    @cases("queries", [5, 250])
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

    @main_head_sizes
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
    @main_head_sizes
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

    @main_head_sizes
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
