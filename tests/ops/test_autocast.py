"""Under autocast, the ops give the dtypes and the accuracy of the unfused PyTorch code."""

import pytest
import torch

from tests.op_table import GELU, HALF_DTYPES, OPS, Case, Maker, dtypes, pytorch_linear
from tests.support.differentiation import assert_trains_alike, our_backward, with_grad

K = torch.ops.Kernels
OP = {op.name: op for op in OPS}


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("gemm", "mm"),
        ("gemm", "addmm"),
        ("gemm", "bmm"),
        ("linear", "bias"),
        ("linear", "gelu"),
        ("linear", "everything"),
        ("_linear_forward", "gelu"),
        ("gelu", "transposed"),
        ("mlp", "everything"),
        ("gated_mlp", "everything"),
        ("multi_linear_3", "some_biases"),
        ("linear_cross_entropy", "per_row"),
        ("gemm_triton", "addmm"),
        ("gemm_cutile", "addmm"),
        ("flash_attention", "grouped"),
        ("attention", "padded"),
        ("attention", "bias"),
        ("multi_head_attention", "padded"),
        ("grouped_gemm", "experts"),
        ("moe", "swiglu"),
        ("gated_mlp", "biases"),
        ("conv2d", "everything"),
        ("conv2d", "residual_then_silu"),
    ],
)
@dtypes(*HALF_DTYPES)
def test_float32_arguments(name, sample, dtype, device):
    case, autocast = Case(OP[name], sample), torch.autocast(device, dtype)
    with our_backward(device):
        assert_trains_alike(
            autocast(case.ours), autocast(case.pytorch), *case.args(device, torch.float32)
        )


@dtypes(*HALF_DTYPES, torch.float32)
def test_the_residual_keeps_its_dtype(dtype, device):
    make, autocast = Maker(device, torch.float32), torch.autocast(device, torch.bfloat16)
    args = make(18, 24), make.weight(40, 24), make(40), make(18, 40, dtype=dtype), GELU
    with our_backward(device):
        assert_trains_alike(autocast(K.linear), autocast(pytorch_linear), *args)


def test_a_float32_output_reads_c_at_full_precision(device):
    make = Maker(device, torch.float32)
    zeros, c = 0 * make(8, 8), make(8, 8)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(K.gemm(zeros, zeros, c, out_dtype=torch.float32), c)
        assert torch.equal(K.gemm(zeros, zeros, c), c.bfloat16())


def test_float64_and_disabled_regions_are_left_alone(device):
    x = Maker(device, torch.float32)(8, 8)
    with torch.autocast(device, torch.bfloat16):
        assert K.linear(x.double(), x.double()).dtype == torch.float64
        with torch.autocast(device, enabled=False):
            assert K.linear(x, x).dtype == torch.float32


def test_weights_get_float32_gradients_as_the_active_dtype_changes(device):
    make = Maker(device, torch.float32)
    x, weight = with_grad((make(8, 16), make(24, 16)))
    for dtype in HALF_DTYPES:
        with torch.autocast(device, dtype):
            out = K.linear(x, weight)
        assert out.dtype == dtype
        assert torch.autograd.grad(out.sum(), weight)[0].dtype == torch.float32


def test_a_gather_keeps_its_dtype(device):
    x, index = torch.ones(2, 3, device=device).half(), torch.tensor([1, -1], device=device)
    with torch.autocast(device, torch.bfloat16):
        out = torch.ops.Kernels.gather_rows(x, index)
    torch.testing.assert_close(out, x * (index >= 0).unsqueeze(1))
