"""Stock models are compiled by TVM onto our ops."""

import re

import pytest
import torch
from torch.export import Dim

import tvm_bridge
from tests.support.exported_models import LAYERS, MODELS
from tests.support.masked_attention import assert_our_kernels_ran
from tests.support.tvm_models import HOPPER, assert_cuda_compiles, library_calls
from tvm_bridge.importing import lower

pytestmark = pytest.mark.slow


def dynamic_shapes_of(model):
    return model.dynamic_shapes(Dim("batch"), Dim("length", max=511))


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
def test_a_stock_model_has_only_library_calls_in_its_layers_and_runs_at_other_sizes(name):
    model = MODELS[name].make()
    example, shapes = model.inputs(2, 9), dynamic_shapes_of(model)
    mod, params = tvm_bridge.convert_to_relax(model, example, dynamic_shapes=shapes)
    assert params.keys() <= {*model.state_dict(), *dict(model.named_buffers())}

    lowered = lower(mod, params, HOPPER)
    calls = re.findall(
        r'call_(?:tir\(|dps_packed\("torch_kernels\.)(\w+)', lowered["main"].script()
    )
    rows = list(MODELS[name].rows)
    first, last = calls.index(rows[1]), len(calls) - calls[::-1].index(rows[-2])
    assert calls[first:last] == rows[1:-1]
    assert_cuda_compiles(tvm_bridge.compile(lowered, target=HOPPER))

    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    for sizes in (1, 1), (3, 21):
        inputs = model.inputs(*sizes)
        model.assert_accurate(compiled(*inputs), inputs)


def test_optimize_can_be_turned_off():
    model, x = torch.nn.Linear(128, 128).half(), torch.randn(2, 128).half()
    for optimize in True, False:
        mod, params = tvm_bridge.convert_to_relax(model, x, optimize=optimize)
        assert library_calls(mod, params, HOPPER) == ["torch_kernels.linear"] * optimize
        compiled = tvm_bridge.compile(model, x, HOPPER, optimize=optimize)
        assert ("torch_kernels.linear" in compiled._module["as_text"]()) == optimize
    with pytest.raises(ValueError, match="give convert_to_relax optimize=False"):
        tvm_bridge.compile(mod, params=params, optimize=False)


def test_ops_in_an_autocast_region_become_calls_or_references():
    class Uncast(torch.nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x) + x

    model, x = Uncast(128, 128), torch.randn(2, 128)
    mod, params = tvm_bridge.convert_to_relax(model, x)
    assert library_calls(mod, params, HOPPER) == ["torch_kernels.linear"]
    torch.testing.assert_close(tvm_bridge.compile(mod, target="llvm", params=params)(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("device", ["cuda"])
def test_a_stock_model_runs_our_kernels(name, device, on_hopper):
    model = MODELS[name].make(device)
    compiled = tvm_bridge.compile(model, model.inputs(2, 9), device, dynamic_shapes_of(model))
    for sizes in (1, 5), (3, 150):
        inputs = model.inputs(*sizes)
        model.assert_accurate(compiled(*inputs), inputs)
    assert_our_kernels_ran(lambda: compiled(*inputs), LAYERS, is_fused=on_hopper)
