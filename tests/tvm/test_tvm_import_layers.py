"""The fused layers in TVM: calls to the library on a GPU, and their references elsewhere."""

import pytest
import torch

import tvm_bridge
from tests.op_table import HALF_DTYPES, dtypes
from tests.support import hard_layers
from tests.support.bridge_table import FAMILIES, OPS_BY_NAME, few_cases, native_name
from tests.support.differentiation import as_tuple
from tests.support.transformer_blocks import Bert, Llama, every_block
from tests.support.tvm_models import HOPPER, Function, assert_cuda_compiles, library_calls
from tests.support.tvm_samples import Samples

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_call_the_library_on_a_gpu_and_are_accurate_on_llvm(family):
    samples = Samples.of_cases(few_cases(family), "cpu", torch.float16)
    mod, params = tvm_bridge.convert_to_relax(Function(samples.run), samples.tensors)
    # A call whose results are all empty is dropped.
    results = zip(samples.cases, map(as_tuple, samples.run(*samples.tensors)), strict=True)
    called = [
        native_name(case.op) for case, outputs in results if any(out.numel() for out in outputs)
    ]
    expected = [f"torch_kernels.{name}" for name in called]
    assert library_calls(mod, params, HOPPER) == expected
    samples.assert_accurate(samples.compile("llvm")(*samples.tensors))


def test_an_empty_result_beside_others_can_be_saved(tmp_path):
    samples = Samples.of(OPS_BY_NAME["multi_linear_4"], ["odd"], "cpu", torch.float32)
    samples.compile("llvm").save(tmp_path / "model.so")
    samples.assert_accurate(tvm_bridge.load(tmp_path / "model.so")(*samples.tensors))


def test_hard_calls():
    inputs = hard_layers.inputs()
    mod, params = tvm_bridge.convert_to_relax(Function(hard_layers.run), inputs)
    assert len(library_calls(mod, params, HOPPER)) == 7
    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    with pytest.raises(IndexError, match="out of bounds for size 5"):
        compiled(*inputs)
    inputs[-1][::2] = 0
    hard_layers.assert_right(compiled(*inputs))


@pytest.mark.parametrize(
    ("block_type", "dtype"),
    [(Llama, torch.bfloat16), (Bert, torch.float32)],
    ids=["llama-bfloat16", "bert-float32"],
)
def test_a_transformer_at_other_sizes(block_type, dtype):
    model = block_type("cpu", dtype)
    example, shapes = model.inputs(*model.example_sizes), model.dynamic_shapes()
    mod, params = tvm_bridge.convert_to_relax(model, example, dynamic_shapes=shapes)
    assert library_calls(mod, params, HOPPER) == [f"torch_kernels.{row}" for row in model.rows]
    if dtype == torch.bfloat16:
        assert_cuda_compiles(tvm_bridge.compile(mod, target=HOPPER, params=params))

    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    for sizes in (1, 37), (5, 131):
        inputs = model.inputs(*sizes)
        model.assert_accurate(compiled(*inputs), inputs)


@pytest.mark.gpu
@every_block
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("device", ["cuda"])
def test_a_transformer_runs_our_kernels(block_type, dtype, device, on_hopper):
    model = block_type(device, dtype)
    example = model.inputs(*model.example_sizes)
    compiled = tvm_bridge.compile(model, example, "cuda", model.dynamic_shapes())
    for sizes in (1, 37), (5, 131):
        inputs = model.inputs(*sizes)
        model.assert_accurate(compiled(*inputs), inputs)
    model.assert_our_kernels_ran(lambda: compiled(*inputs), on_hopper and dtype in HALF_DTYPES)
