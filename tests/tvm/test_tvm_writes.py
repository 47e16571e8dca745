"""Models that change their inputs."""

import pytest
import torch
import tvm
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


def test_later_kernels_read_what_the_library_wrote():
    """On the CPU, with a stand-in that has the library's calling convention."""

    def stand_in(cache, values, starts, out):
        assert out.same_as(cache)
        write_cache_(*map(tvm_bridge.to_torch, (cache, values, starts)))
        return out

    model, (_, values, _, cache, _, starts) = Function(write_and_double), step_inputs("cpu")
    mod, _ = tvm_bridge.convert_to_relax(
        model, (cache, values, starts), dynamic_shapes=((LENGTH, None, None),)
    )
    mod["main"] = mod["main_with_kernels"].with_attr("global_symbol", "main")
    compiled, name = tvm_bridge.compile(mod, target="llvm"), "torch_kernels.write_cache"
    tvm_bridge.load_library()
    native, eager = tvm.get_global_func(name), cache.clone()
    tvm.register_global_func(name, stand_in, override=True)
    try:
        assert torch.equal(compiled(cache, values, starts), model(eager, values, starts))
    finally:
        tvm.register_global_func(name, native, override=True)
    assert torch.equal(cache, eager)


def write_and_double(cache, values, starts):
    return 2 * write_cache_(cache, values, starts)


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
