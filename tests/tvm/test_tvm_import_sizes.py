"""Models whose inner sizes are formulas of a dynamic one, under the default schedules."""

import pytest
import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from torch.export import Dim

import tvm_bridge
from tests.support.tvm_models import HOPPER, Function, assert_cuda_compiles
from tvm_bridge.importing import lower, schedule_by_default
from tvm_bridge.importing._lowering import _LOWERED_FOR

pytestmark = pytest.mark.slow

EXAMPLE, DYNAMIC = (torch.zeros(8, 9, 16),), (({1: Dim.AUTO},),)
TAPS = torch.linspace(-1, 1, 64).view(16, 1, 4)
FUNCTIONS = {
    "padded": lambda x: F.pad(x, (0, 0, 1, 1)).sin(),
    "differences": lambda x: (x[:, 2:] - x[:, :-2]).relu(),
    "padded mean": lambda x: F.pad(x, (0, 0, 2, 2)).exp().mean(1),
    "padded product": lambda x: F.pad(x, (0, 0, 1, 1)) @ x.mT,
    "strided convolution": lambda x: F.conv1d(x.mT, x[:, :3].mT, stride=2).tanh(),
    "causal convolution": lambda x: F.conv1d(x.mT, TAPS, padding=3, groups=16)[..., :-3] + 1,
    "attention to a prefix": lambda x: F.scaled_dot_product_attention(
        *[torch.cat([x[:, :2], x], 1)[:, None]] * 3, is_causal=True
    ),
    "running sum": lambda x: x[:, 1:].cumsum(1),
}


def assert_runs(compiled, name, device):
    for length in 6, 77:
        x = torch.randn(8, length, 16)
        found = compiled(x.to(device)).cpu()
        torch.testing.assert_close(found, FUNCTIONS[name](x), rtol=1e-4, atol=1e-4)


def one_thread_at_a_time(mod):
    def in_order(loop):
        serial = tvm.tirx.ForKind.SERIAL
        return tvm.tirx.For(loop.loop_var, loop.min, loop.extent, serial, loop.body)

    for name, function in mod.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc):
            mod[name] = tvm_ffi.structural_map(function, (tvm.tirx.For, in_order))
    mod["main"] = mod["main"].with_attr(_LOWERED_FOR, "llvm")
    return mod


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_compiles(name):
    assert_cuda_compiles(tvm_bridge.compile(Function(FUNCTIONS[name]), EXAMPLE, HOPPER, DYNAMIC))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_the_cpu(name):
    compiled = tvm_bridge.compile(Function(FUNCTIONS[name]), EXAMPLE, "llvm", DYNAMIC)
    assert_runs(compiled, name, "cpu")


@pytest.mark.parametrize("name", ["padded", "differences", "padded mean", "causal convolution"])
def test_threads_that_share_nothing_give_the_result_one_by_one(name):
    model = Function(FUNCTIONS[name])
    mod, params = tvm_bridge.convert_to_relax(model, EXAMPLE, dynamic_shapes=DYNAMIC)
    scheduled = schedule_by_default(lower(mod, params, HOPPER), HOPPER)
    assert "threadIdx.x" in scheduled.script()
    assert_runs(tvm_bridge.compile(one_thread_at_a_time(scheduled), target="llvm"), name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_a_gpu(name):
    compiled = tvm_bridge.compile(Function(FUNCTIONS[name]), EXAMPLE, "cuda", DYNAMIC)
    assert_runs(compiled, name, "cuda")
