"""Every kernel configuration, forced, on every layout and epilogue."""

import itertools

import pytest
import torch

from tests.op_table import pytorch_gemm, pytorch_linear_forward
from tests.support import c_api
from tests.support.accuracy import assert_accurate
from tests.support.gemm_configs import (
    CONFIGS,
    FITTED_CONFIGS,
    check,
    operand,
    random,
)
from torch_kernels import _tuning

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", CONFIGS)
def test_layouts(config, dtype):
    m, n, k = 296, 456, 712
    for a_transposed, b_transposed in itertools.product([False, True], repeat=2):
        a, b = operand(m, k, a_transposed, dtype), operand(k, n, b_transposed, dtype)
        check(config, "gemm", pytorch_gemm, a, b)


@pytest.mark.parametrize("n", [328, 331], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("config", CONFIGS)
def test_epilogues(config, n):
    m, k = 203, 392
    x, weight, bias = operand(m, k, False), operand(n, k, False), random(n)
    for activation, residual in [
        (1, random(m, n)),
        (2, random(m, n, dtype=torch.float32)),
        (3, random(n, m).T),
        (4, None),
    ]:
        args = (x, weight, bias, residual, activation)
        check(config, "_linear_forward", pytorch_linear_forward, *args)
    check(config, "gemm", pytorch_gemm, x, weight.T, None, 0.5)
    check(config, "gemm", pytorch_gemm, x, weight.T, random(m, 1), -2.0, 0.25)
    check(config, "gemm", pytorch_gemm, x[:, :0], weight.T[:0], bias, 1.0, 3.0)


@pytest.mark.parametrize("config", CONFIGS)
def test_many_rounds_with_broadcast_batches(config):
    a, b, c = random(5, 1, 264, 328) / 4, random(15, 328, 200) / 4, random(15, 1, 200)
    check(config, "gemm", pytorch_gemm, a, b, c)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("config", CONFIGS)
def test_accumulating_in_place(config, dtype):
    # Edge tiles overlap their neighbours, and must not add `c` to the shared part again.
    a, b, c = operand(280, 136, False), operand(136, 328, True), random(280, 328, dtype=dtype)
    expected = pytorch_gemm(a, b, c, out_dtype=dtype)
    exact = torch.addmm(c.double(), a.double(), b.double())
    with _tuning.forced("gemm", config):
        c_api.run_into(c, "gemm", a, b, c, 1.0, 1.0, dtype)
    assert_accurate(c, expected, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", FITTED_CONFIGS)
def test_trimmed_and_transposed_tiles(config, dtype):
    for m, n, k in (203, 328, 392), (5, 24, 8), (2300, 1544, 136):
        x, weight = operand(m, k, False, dtype), operand(n, k, False, dtype)
        bias, c = random(n, dtype=dtype), random(m * n + 1, dtype=dtype)
        aligned, unaligned = c[:-1].view(m, n), c[1:].view(m, n)
        check(config, "_linear_forward", pytorch_linear_forward, x, weight, bias, aligned, 1)
        assert config.split()[-1] in c_api.last_kernel()
        check(config, "gemm", pytorch_gemm, x, weight.T, unaligned, -2.0, 0.25)
        expected = [pytorch_gemm(x.to(y), weight.T.to(y), aligned.to(y)) for y in (dtype, float)]
        with _tuning.forced("gemm", config):
            c_api.run_into(aligned, "gemm", x, weight.T, aligned, 1.0, 1.0, dtype)
        assert_accurate(aligned, *expected)
    if "transposed" not in config:
        check(config, "gemm", pytorch_gemm, x, weight.T, aligned.float())
        check(config, "gemm", pytorch_gemm, x, weight[1:].T)


@pytest.mark.parametrize("rows", [16, 128, 768])
def test_aligned_operands_need_no_allocator(rows):
    a, b = operand(rows, 4104, True), operand(4104, 768, True)
    out = c_api.run("gemm", a, b, with_allocator=False)
    assert_accurate(out, a @ b, a.double() @ b.double())


@pytest.mark.parametrize("shape", [(128, 4096, 4096), (512, 1024, 4096), (64, 3072, 11008)])
def test_saving_the_preactivation_keeps_the_bits(shape):
    m, n, k = shape
    args = (operand(m, k, False), operand(n, k, False), random(n), None, 1)
    assert torch.equal(torch.ops.Kernels.linear(*args), torch.ops.Kernels._linear_forward(*args)[0])


@pytest.mark.parametrize("config", [config for config in CONFIGS if "splits" in config])
def test_split_products_repeat_their_bits_in_a_graph(config):
    a, b = operand(264, 2048, False), operand(2048, 392, True)
    graph = torch.cuda.CUDAGraph()
    with _tuning.forced("gemm", config):
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            replayed = torch.ops.Kernels.gemm(a, b)
            graph.capture_end()
        for _ in range(3):
            a.normal_()
            graph.replay()
            assert torch.equal(replayed, torch.ops.Kernels.gemm(a, b))


@pytest.mark.parametrize("config", CONFIGS)
def test_overlapping_launches_wait_for_their_inputs(config):
    # Each product starts before the last one ends, and its output reuses an earlier one's memory.
    size = 1024
    shift = torch.eye(size, device="cuda", dtype=torch.bfloat16).roll(1, dims=1)
    x = start = random(size, size)
    graph = torch.cuda.CUDAGraph()
    with _tuning.forced("gemm", config), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(6):
            x = torch.ops.Kernels.gemm(shift, torch.ops.Kernels.gemm(x, shift))
        graph.capture_end()
    graph.replay()
    assert torch.equal(x, start.roll((-6, 6), dims=(0, 1)))
