"""Models that change their inputs."""

import pytest
import torch
from torch.export import Dim

import tvm_bridge
from tests.support import c_api
from tests.support.cached_attention import Step, assert_decodes, step_inputs
from tests.support.tvm_models import HOPPER, TARGETS, Function
from torch_kernels import write_cache_
from tvm_bridge.importing import lower

pytestmark = pytest.mark.slow

LENGTH = {2: Dim("length", max=512)}
SHAPES = None, None, None, LENGTH, LENGTH, None


def test_a_saved_step_updates_its_caches(device, tmp_path):
    tvm_bridge.compile(Step(), step_inputs(device), TARGETS[device], SHAPES).save(tmp_path / "a.so")
    step = tvm_bridge.load(tmp_path / "a.so")
    assert list(step.signature.written) == [3, 4]
    assert_decodes(step, device, length=9)


def test_the_library_writes_into_the_inputs():
    mod, params = tvm_bridge.convert_to_relax(Step(), step_inputs("cpu"), dynamic_shapes=SHAPES)
    script = lower(mod, params, HOPPER)["main"].script()
    assert script.count('call_pure_packed("torch_kernels.write_cache"') == 2
    assert tvm_bridge.compile(mod, target=HOPPER, params=params).signature.written == [3, 4]


def write_and_read_the_old(cache, values, starts):
    old = cache.clone()
    return write_cache_(cache, values, starts) - old


def test_a_cache_whose_old_value_is_read_is_not_overwritten_early(device):
    _, values, _, cache, _, starts = step_inputs(device)
    model, eager = Function(write_and_read_the_old), cache.clone()
    compiled = tvm_bridge.compile(model, (cache, values, starts), TARGETS[device])
    assert torch.equal(compiled(cache, values, starts), model(eager, values, starts))
    assert torch.equal(cache, eager)


@pytest.mark.gpu
def test_the_kernel_runs_in_place():
    _, values, _, cache, _, starts = step_inputs("cuda")
    compiled = tvm_bridge.compile(Function(write_cache_), (cache, values, starts), "cuda")
    assert c_api.kernel_launched_by(lambda: compiled(cache, values, starts)).endswith("in place")
    # TVM gets a copy of this one.
    strided = torch.zeros_like(cache.mT, memory_format=torch.contiguous_format).mT
    compiled(strided, values, starts)
    assert torch.equal(strided[:, :, :1], values)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


@pytest.mark.parametrize(
    "convert", [lambda x: x, lambda x: x.T.contiguous().T, torch.Tensor.numpy, tvm_bridge.to_tvm]
)
def test_pytorchs_own_writes_reach_inputs_of_every_kind(convert):
    old_a, old_b = torch.randn(2, 4, 4)
    a, b = convert(old_a.clone()), convert(old_b.clone())
    out = tvm_bridge.compile(Function(swap), (old_a, old_b), "llvm")(a, b)
    for found, expected in (out, old_a), (a, old_b), (b, old_a):
        assert torch.equal(torch.from_dlpack(found), expected)
