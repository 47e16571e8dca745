"""Grouped and FP8 products, convolutions and batch norms in TVM."""

import pytest
import torch

import torch_kernels
import tvm_bridge
from tests.support.exported_layers import (
    FLOAT8,
    Experts,
    Float8,
    Images,
    assert_quantized,
    every_model,
    hard_rows,
)
from tests.support.tvm_models import HOPPER, Function, assert_cuda_compiles, library_calls

pytestmark = pytest.mark.slow

AMPERE = {"kind": "cuda", "arch": "sm_80"}
BLACKWELL = {"kind": "cuda", "arch": "sm_100"}


def convert(model):
    return tvm_bridge.convert_to_relax(model, model.inputs(), dynamic_shapes=model.dynamic_shapes())


def called_rows(mod, params, target):
    return [name.removeprefix("torch_kernels.") for name in library_calls(mod, params, target)]


def assert_runs(model, compiled, device="cpu"):
    for sizes in model.sizes:
        inputs = [tensor.to(device) for tensor in model.inputs(*sizes)]
        model.assert_accurate(compiled(*inputs), inputs)


@every_model
def test_each_target_gets_the_calls_that_it_serves(model_type, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_KERNELS_ARCH", raising=False)
    model = model_type(torch.bfloat16)
    mod, params = convert(model)
    assert called_rows(mod, params, HOPPER) == list(model.rows)
    on_any_gpu = [row for row in model.rows if row in ("quantize", "batch_norm")]
    assert called_rows(mod, params, AMPERE) == called_rows(mod, params, BLACKWELL) == on_any_gpu

    tvm_bridge.compile(mod, target="llvm", params=params).save(tmp_path / "model.so")
    assert_runs(model, tvm_bridge.load(tmp_path / "model.so"))


@every_model
@pytest.mark.parametrize("target", [HOPPER, AMPERE], ids=["sm_90", "sm_80"])
def test_what_tvm_generates_compiles_for_cuda(model_type, target):
    model = model_type(torch.float16)
    assert_cuda_compiles(tvm_bridge.compile(model, model.inputs(), target, model.dynamic_shapes()))


@pytest.mark.gpu
@every_model
def test_our_kernels_run_on_a_gpu(model_type):
    model = model_type(torch.float16)
    compiled = tvm_bridge.compile(model, model.inputs(), "cuda", model.dynamic_shapes())
    assert_runs(model, compiled, "cuda")


@pytest.mark.parametrize(("model_type", "kept"), [(Experts, set()), (Images, {"batch_norm"})])
def test_float32_products_are_references(model_type, kept):
    assert set(called_rows(*convert(model_type(torch.float32)), HOPPER)) == kept


def test_weights_are_stored_in_float8():
    _, params = convert(Float8(torch.float16))
    assert str(params["layer.quantized_weight"].dtype) == "float8_e4m3fn"
    assert "layer.weight" not in params


def test_quantizing_gives_pytorchs_bits():
    x = hard_rows()
    assert_quantized(tvm_bridge.compile(Function(torch_kernels.quantize), x, "llvm")(x), x)


def test_float8_is_converted_and_moved_exactly():
    every_code = torch.arange(256, dtype=torch.uint8).view(FLOAT8).view(16, 16)
    x = torch.tensor([1e-45, 2**-10, 2**-10 + 2**-30, 464, -torch.nan])
    model = Function(lambda q, x: [q.float(), q.T, x.to(FLOAT8)])
    outputs = tvm_bridge.compile(model, (every_code, x), "llvm")(every_code, x)
    for ours, expected in zip(outputs, model(every_code, x), strict=True):
        assert ours.dtype == expected.dtype
        torch.testing.assert_close(ours.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_a_batch_norm_that_updates_its_statistics_is_refused():
    with pytest.raises(NotImplementedError, match=r"running_mean.* call model.eval\(\) first"):
        tvm_bridge.convert_to_relax(torch_kernels.nn.BatchNorm2d(4), (2, 4, 3, 3))
