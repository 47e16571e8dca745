"""Every path of the quantisation kernels gives the reference's bits, between sentinels."""

import pytest
import torch

from tests.support import c_api

pytestmark = pytest.mark.gpu

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
every_dtype = pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
both_scales = pytest.mark.parametrize("per_row", [False, True])


def random(*shape, dtype=BF16):
    """Its rows differ in size."""
    sizes = torch.randn(*shape[:-1], 1, device="cuda").exp()
    return (torch.randn(shape, device="cuda") * sizes).to(dtype)


def pytorch(x, per_row):
    x = x.float()
    peak = x.abs().amax(-1, keepdim=True) if per_row else x.abs().max()
    scale = torch.where(peak == 0, 1, (peak * (1 / 448)).clamp(min=2**-126))
    return (x * scale.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def assert_same_bits(ours, theirs):
    """Any NaN will do for another."""
    for got, expected in zip(ours, theirs, strict=True):
        assert got.dtype == expected.dtype
        words = [x.float().view(torch.int32) for x in (got, expected)]
        assert torch.equal(*(x.masked_fill(x.view(FP32).isnan(), -1) for x in words))


def check(x, per_row, kernel="", **options):
    assert_same_bits(c_api.run("quantize", x, per_row, **options), pytorch(x, per_row))
    assert c_api.last_kernel().startswith(f"quantize {kernel}")


ROWS = {
    (300, 1): "one_pass scalar",
    (300, 7): "one_pass scalar",
    (5, 4095): "one_pass scalar",
    (70001, 8): "one_pass vectorised",
    (37, 136): "one_pass vectorised",
    (3, 7, 768): "one_pass vectorised",
    (19, 1032): "one_pass vectorised",
    (5, 14336): "one_pass vectorised",
    (3, 16384): "one_pass vectorised",
    (3, 4097): "two_passes scalar",
    (600, 4099): "two_passes scalar",  # Each row is one block's.
    (3, 32776): "two_passes vectorised",
    (2, 5000000): "two_passes vectorised",  # Each block takes several turns.
}


@every_dtype
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_a_scale_for_each_row(shape, dtype):
    check(random(*shape, dtype=dtype), True, ROWS[shape])


TENSORS = {
    (3, 5): "one_pass scalar",
    (64, 256): "one_pass vectorised",
    (301, 303): "two_passes scalar",
    (1500, 3000): "two_passes vectorised",
}


@every_dtype
@pytest.mark.parametrize("shape", TENSORS, ids=str)
def test_one_scale(shape, dtype):
    x = random(*shape, dtype=dtype)
    check(x, False, TENSORS[shape])
    x[-1, -1] = -1000
    check(x, False)


def test_a_scalar():
    check(random(1)[0], False)


@both_scales
def test_strided_and_misaligned_tensors(per_row):
    x = random(6, 10, 72)
    views = x[..., 8:], x[..., 1:65], x[..., ::2], x[:, :7], x.mT, x[:, :1].expand(-1, 5, -1)
    for view in (*views, x[..., :1].expand(-1, -1, 16), x[..., :1]):
        check(view, per_row)
    check(x, per_row, "one_pass vectorised", output_offset=8)
    check(x, per_row, output_offset=1)


@both_scales
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_nothing_has_the_scale_one(shape, per_row):
    q, scale = c_api.run("quantize", random(*shape), per_row)
    assert q.shape == shape
    assert torch.equal(scale, torch.ones((shape[0], 1) if per_row else (), device="cuda"))


@every_dtype
@both_scales
@pytest.mark.parametrize("columns", [13, 2048, 40000])
def test_extreme_rows(columns, per_row, dtype):
    info = torch.finfo(dtype)
    x = random(7, columns, dtype=dtype).clamp(-1, 1)
    x[0] *= 0
    x[1] *= info.smallest_normal
    x[2] *= info.max
    x[3, -1], x[4, 0], x[5, columns // 2] = torch.nan, torch.inf, -torch.inf
    for part in [x] if per_row else x:
        check(part, per_row)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_every_value_rounds_as_in_pytorch(dtype):
    values = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(dtype)
    x = values.where(values.abs() <= 448, 0)
    check(x, False)
    check(x[1:], False)


@both_scales
def test_a_graph_replays_with_new_values(per_row):
    x = random(64, 4096)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = torch.ops.Kernels.quantize(x, per_row)
    for size in (100, 1):  # A stale peak would outlast the smaller one.
        x.copy_(random(64, 4096) * size)
        graph.replay()
        assert_same_bits(captured, pytorch(x, per_row))


@pytest.mark.large
@both_scales
def test_more_than_two_billion_elements(per_row):
    x = torch.zeros(2**19 + 3, 4096, dtype=BF16, device="cuda")
    x[-2:] = random(2, 4096)
    q, scale = c_api.run("quantize", x, per_row)
    assert_same_bits((q[-3:], scale[-3:] if per_row else scale), pytorch(x[-3:], per_row))
    assert not q[:-2].view(torch.uint8).any()
