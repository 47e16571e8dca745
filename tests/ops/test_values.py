"""Every sample of the op table gives the right values, from the right kernel."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.op_table import (
    HALF_DTYPES,
    NATIVE_OPS,
    OPS,
    dtypes,
    every_case,
    native_cases,
    typical_cases,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import as_tuple, tensors
from torch_kernels.ops._core._registration import ROWS


def test_the_table_covers_every_native_op():
    assert sorted(op.name for op in NATIVE_OPS) == sorted(c_api.op_names())


def test_the_table_covers_every_public_op():
    public = {op.name().removeprefix("Kernels::") for op in ROWS if "::_" not in op.name()}
    assert public <= {op.name for op in OPS}


@every_case
@dtypes(*HALF_DTYPES, torch.float32)
def test_value(case, dtype, device):
    args = case.args(device, dtype)
    before = [tensor.clone() for tensor in tensors(args)]
    assert_matches(case.ours, case.pytorch, *args)
    assert all(map(torch.equal, before, tensors(args))), "an input was overwritten"


@typical_cases
def test_float64_value(case, device):
    args = case.args(device, torch.float64)
    torch.testing.assert_close(case.ours(*args), case.pytorch(*args))


@typical_cases
@dtypes(torch.bfloat16, torch.float32)
def test_grad_modes_give_the_same_bits(case, dtype, device):
    args = case.args(device, dtype)
    expected = case.ours(*args)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(case.ours(*args), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@every_case
def test_our_kernel_runs(case, device, on_hopper):
    args = case.args(device, torch.bfloat16)
    launched = c_api.kernel_launched_by(lambda: case.ours(*args))
    if case.op.name == "deform_conv2d" and not on_hopper and args[0].numel():
        assert launched == "sample_points", "only the product is PyTorch's"
    elif case.sample in case.op.unserved or (case.op.needs_hopper and not on_hopper):
        assert launched == "", "PyTorch's own product is the fallback"
    elif all(tensor.numel() for tensor in tensors(args)):
        assert launched.startswith(case.op.kernel)
    else:  # There may be nothing to launch. The core takes such a call; Triton and cuTile do not.
        assert ROWS[case.ours].check(*args) == (case.op.backend is None)


@pytest.mark.gpu
@every_case
def test_the_gpu_gives_the_layout_of_the_cpu(case):
    on_cpu, on_gpu = (case.ours(*case.args(device, torch.bfloat16)) for device in ("cpu", "cuda"))
    assert [*map(c_api.layout_of, as_tuple(on_gpu))] == [*map(c_api.layout_of, as_tuple(on_cpu))]


@pytest.mark.gpu
@native_cases
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, 0), (torch.float16, 1)], ids=["aligned", "unaligned"]
)
def test_kernels_fill_their_outputs_and_write_nowhere_else(case, dtype, offset):
    args = case.args("cuda", dtype)
    if c_api.plan(case.op.name, *args).route != c_api.Route.KERNEL:
        pytest.skip("none of our kernels serves this call on this GPU")
    if offset and case.op.name.startswith("_fp8") and case.op.name != "_fp8_gemm":
        pytest.skip("blocks of FP8 are always aligned")
    outputs = c_api.run(case.op.name, *args, output_offset=offset)
    assert_accurate(outputs, case.pytorch(*args), case.pytorch(*map(to_float64, args)))


@every_case
@pytest.mark.parametrize("fake_device", ["cpu", "cuda"])
def test_kernel_reference_and_fake_agree_on_layout(case, fake_device):
    args = case.args("cpu", torch.bfloat16)
    planned = [c_api.layout_of(out) for out in as_tuple(case.ours(*args))]
    if case.op.backend is None:
        outputs = c_api.plan(case.op.name, *args).outputs
        assert [c_api.layout(*output) for output in outputs] == planned

    if fake_device == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of PyTorch")
    with FakeTensorMode():
        fake_args = [
            torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device=fake_device)
            if isinstance(arg, torch.Tensor)
            else arg
            for arg in args
        ]
        fake = as_tuple(case.ours(*fake_args))
    assert [c_api.layout_of(out) for out in fake] == planned
