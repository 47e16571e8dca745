"""Every sample of the op table, imported into TVM."""

import pytest
import torch
import tvm

import tvm_bridge
from tests.op_table import HALF_DTYPES, OPS, dtypes
from tests.support.bridge_table import (
    BASIC_OPS,
    NATIVE_TWIN,
    OPS_BY_NAME,
    count_served,
    is_in_library,
    native_name,
)
from tests.support.tvm_models import HOPPER, Function, assert_cuda_compiles, library_calls
from tests.support.tvm_samples import Samples
from tvm_bridge.importing import lower

pytestmark = pytest.mark.slow

every_op = pytest.mark.parametrize("op", BASIC_OPS, ids=lambda op: op.name)


@every_op
def test_every_sample_on_llvm(op):
    # A twin is imported as the op that it stands for, so a few samples show that.
    samples = Samples.of(
        op, op.typical if op.name in NATIVE_TWIN else op.samples, "cpu", torch.float
    )
    samples.assert_accurate(samples.compile("llvm")(*samples.tensors))


@pytest.mark.parametrize(
    "op", [op for op in BASIC_OPS if op.name not in NATIVE_TWIN], ids=lambda op: op.name
)
def test_half_precision_on_llvm(op):
    deep = [name for name in ("deep_and_thin", "decode", "wide_out") if name in op.samples]
    samples = Samples.of(op, [op.typical[-1], *deep], "cpu", *HALF_DTYPES)
    samples.assert_accurate(samples.compile("llvm")(*samples.tensors))


@every_op
def test_only_public_native_ops_call_the_library(op):
    samples = Samples.of(op, op.typical, "cpu", torch.bfloat16)
    mod, params = tvm_bridge.convert_to_relax(Function(samples.run), samples.tensors)
    name = f"torch_kernels.{native_name(op)}"
    expected = [name] * len(op.typical) if is_in_library(op) else []
    assert library_calls(mod, params, HOPPER) == expected
    assert library_calls(mod, params, "llvm") == []


@pytest.mark.parametrize(
    "op", [op for op in BASIC_OPS if op.name in NATIVE_TWIN], ids=lambda op: op.name
)
@dtypes(torch.bfloat16, torch.float32)
def test_a_twin_is_imported_exactly_as_its_native_op(op, dtype):
    def lowered(op_to_call):
        samples = Samples.of(op_to_call, op.typical, "cpu", dtype)
        imported = tvm_bridge.convert_to_relax(Function(samples.run), samples.tensors)
        return lower(*imported, HOPPER)

    (native,) = (each for each in OPS if each.name == NATIVE_TWIN[op.name])
    tvm.ir.assert_structural_equal(lowered(op), lowered(native))


def test_every_kind_of_argument_compiles_into_a_library_call():
    samples = Samples.of(
        OPS_BY_NAME["gemm"], ["wide_out", "wide_out_batched"], "cpu", torch.bfloat16
    )
    mod, params = tvm_bridge.convert_to_relax(Function(samples.run), samples.tensors)
    assert library_calls(mod, params, HOPPER) == ["torch_kernels.gemm"] * 2
    assert tvm_bridge.compile(mod, target=HOPPER, params=params).signature.outputs


def test_references_compile_for_cuda():
    samples = Samples.of(OPS_BY_NAME["linear"], ["matrix_bias"], "cpu", *HALF_DTYPES)
    assert_cuda_compiles(samples.compile(tvm.target.Target(HOPPER)))


@pytest.mark.gpu
@pytest.mark.parametrize("op", [*filter(is_in_library, OPS)], ids=lambda op: op.name)
@dtypes(*HALF_DTYPES, torch.float32)
def test_our_kernels_on_the_gpu(op, dtype):
    samples = Samples.of(op, op.typical if op.name in NATIVE_TWIN else op.samples, "cuda", dtype)
    compiled = samples.compile("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = compiled(*samples.tensors)
        torch.cuda.synchronize()
    samples.assert_accurate(results)

    served = count_served(samples.cases, samples.arguments, results)
    assert len([event for event in profile.events() if "tk::" in event.name]) >= served


@pytest.mark.gpu
@pytest.mark.parametrize(
    "op", [op for op in BASIC_OPS if not is_in_library(op)], ids=lambda op: op.name
)
def test_references_on_the_gpu(op):
    samples = Samples.of(op, op.samples, "cuda", torch.bfloat16)
    samples.assert_accurate(samples.compile("cuda")(*samples.tensors))
