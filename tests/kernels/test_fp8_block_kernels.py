"""Every configuration of the products on blocks of FP8, and their producers at real sizes."""

import pytest
import torch

from tests.op_table import RELU, SILU, GpuMaker, dtypes
from tests.op_table import fp8_blocks as table
from tests.support import c_api
from tests.support.accuracy import assert_accurate
from tests.support.gemm_configs import configs
from torch_kernels import _tuning
from torch_kernels.ops.fp8 import _blocks
from torch_kernels.ops.norm._backward import norm_backward

pytestmark = pytest.mark.hopper

WIDE = "cooperative_128x256_4"
# Edge tiles; one block; several rounds; more scales than a cache line holds.
SHAPES = [(296, 456, 1160), (3, 128, 8), (4200, 1544, 136), (130, 136, 16520)]
ROWS = [(2100, 4104), (40000, 72), (3, 896), (300, 8192)]
t = GpuMaker("cuda", torch.bfloat16)


def run(config, name, *args):
    with _tuning.forced("gemm", config):
        outputs = c_api.run(f"_fp8_{name}", *args)
    assert config.split()[0] in c_api.last_kernel()
    return outputs


def check_product(config, dtype, *args, a_is_square=False):
    exact = table.exact_product(*args)
    assert_accurate(run(config, "gemm", *args, dtype, a_is_square), exact.to(dtype), exact)


def assert_nearly_equal(ours, expected):
    """An approximate function may round a rare value the other way."""
    for pair in zip(ours, expected, strict=True):
        assert pair[0].shape == pair[1].shape
        found, wanted = map(table.from_blocks, pair)
        assert (found - wanted).norm() <= 4e-3 * wanted.norm()


@dtypes(torch.bfloat16, torch.float16)
@configs(WIDE, "cooperative_128x128_6")
def test_product(config, dtype):
    for m, n, k in SHAPES:
        addends = t(n, dtype=dtype), t(m, n, dtype=dtype)
        check_product(config, dtype, *table.operands(t, m, n, k), *addends, None)


@configs(WIDE)
@pytest.mark.parametrize("is_gated", [False, True])
def test_hidden_layer(config, is_gated):
    for m, least, k in SHAPES:
        n = -(-least // 128) * 128 * (1 + is_gated)
        args = *table.operands(t, m, n, k), t(n, dtype=torch.float32).round(), RELU, is_gated, True
        assert_nearly_equal(run(config, "hidden", *args), table.pytorch_hidden(*args))


@configs(WIDE)
def test_groups(config):
    ends = torch.tensor([0, 640, 768, 768, 1664], device="cuda")
    squares = (table.integers(t, rows, 1800, height=128) for rows in (296, 456))
    check_product(config, torch.half, *squares, None, None, ends, a_is_square=True)
    operands = table.operands(t, 1800, 456, 648, 5)
    check_product(config, torch.bfloat16, *operands, t(5, 456), None, ends + 3)


@dtypes(torch.bfloat16, torch.float32)
def test_producers(dtype):
    x = t(2100, 4104, dtype=dtype) * t(2100, 1, dtype=dtype).exp()
    for args in (x, x[:, :8], None, None, False), (x, x[:8], None, None, True):
        found = c_api.run("_fp8_quantize", *args, True, True)
        assert_accurate(found, *[table.pytorch_quantize(*args, True, True)] * 2)
    rows = table.to_blocks(x)
    assert c_api.run("_fp8_transpose", rows, None).equal(table.pytorch_transpose(rows))
    args = t(2100, 1160), table.to_blocks(x[:, :2560]), SILU, True, True, True, True
    ours = c_api.run("_fp8_hidden_backward", *args)
    assert_nearly_equal(ours, table.pytorch_hidden_backward(*args))


@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("shape", [*ROWS, (129, 16384)])
def test_a_norm_writes_both_copies(shape, dtype):
    x = t(*shape, dtype=dtype) * t(shape[0], 1, dtype=dtype).exp()
    args = x, x.flip(0), x[0], x[1], 1e-5, 1.0, True, True
    rows, columns, total = c_api.run("_fp8_normalize", *args)
    expected = table.pytorch_normalize(*args)
    assert_nearly_equal([rows], expected[:1])
    assert columns.equal(table.pytorch_transpose(rows))
    assert total.equal(expected[2])


@dtypes(torch.bfloat16, torch.float16, torch.float32)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("shape", ROWS)
def test_a_norm_rounds_the_gradient_that_it_stores(shape, centered, dtype):
    grad, x, grad_sum = (t(*shape, dtype=dtype) for _ in range(3))
    grad[1, 5] = torch.nan
    args = grad, x, x[0], grad_sum if centered else None, 1, 1e-5, 1.0, centered, True
    wants = True, True, dtype if centered else None
    of_x, rows, columns, rest = c_api.run("_fp8_norm_backward", *args, *wants)
    expected = _blocks.quantize_blocks([of_x], transposed=True)
    assert rows.equal(expected[0][: len(x)])
    assert columns.equal(expected[1])
    wide = [x.double() if isinstance(x, torch.Tensor) else x for x in args]
    plain, exact = (
        norm_backward.reference(*each, None, True, each[0].dtype if centered else None)
        for each in (args, wide)
    )
    for index, found in zip((0, 2, 3)[: 2 + centered], (of_x, *rest), strict=True):
        assert_accurate(found, plain[index], exact[index])


def test_long_sums_keep_their_digits():
    a, b = (_blocks.quantize_blocks([t(256, 32768).abs()], is_weight=x)[0] for x in (False, True))
    exact = table.exact_product(a, b)
    found = _blocks.gemm(a, b, None, None, None, torch.float32, False)
    assert ((found - exact) / exact).abs().max() < 2e-3
