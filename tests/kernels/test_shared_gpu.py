"""Calls that get only a part of the GPU: in a green context, or beside a kernel that holds SMs."""

import pytest
import torch

from benchmarks.harness.held_sms import held_sms
from tests.op_table import Maker, typical_cases
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.differentiation import values_and_gradients
from torch_kernels import _gpu, _tuning
from torch_kernels.benchmark._race import Replay

K = torch.ops.Kernels
GREEN_SMS = 16


@pytest.fixture(scope="module")
def green_stream():
    torch.zeros((), device="cuda")
    context = torch.cuda.GreenContext.create(GREEN_SMS)
    yield context.Stream()
    torch.cuda.synchronize()


@pytest.mark.gpu
@typical_cases
def test_every_op_in_a_green_context(case, green_stream):
    def ours(*args):
        torch.cuda.synchronize()
        with torch.cuda.stream(green_stream):
            out = case.ours(*args)
        green_stream.synchronize()
        return out

    assert_matches(ours, case.pytorch, *case.args("cuda", torch.bfloat16))


@pytest.mark.gpu
def test_the_plan_is_for_the_sms_of_the_stream(green_stream):
    device = torch.device("cuda")
    x, weight = torch.ones(4096, 1024, device=device), torch.ones(1024, device=device)

    def blocks():
        with torch.autograd.set_multithreading_enabled(False):
            values_and_gradients(lambda x, w: K.rms_norm(x, w, 1, 1e-5), (x, weight))
        return int(c_api.last_kernel().rpartition("blocks=")[2])

    torch.cuda.synchronize()
    with torch.cuda.stream(green_stream):
        assert blocks() == _gpu.usable_sms(device) == GREEN_SMS
    assert blocks() == _gpu.usable_sms(device) == _gpu.describe(device).sm_count


@pytest.mark.hopper
@pytest.mark.parametrize("tile", ["cooperative_128x128_6", "pingpong_128x128_6"])
@pytest.mark.parametrize(
    "settings",
    ["", "cluster=2x1 splits=3", "cluster=2x2 splits=2 remainders=2", "splits=1 remainders=4"],
)
def test_a_graph_gives_the_same_bits_on_whichever_sms_are_free(tile, settings):
    t = Maker("cuda", torch.bfloat16)
    x, weight, bias = t(2304, 2048), t.weight(2048, 2048), t(2048)
    with (
        _tuning.forced("gemm", f"{tile} {settings}"),
        torch.autograd.set_multithreading_enabled(False),
    ):
        grads = [t(2304, 2048)]
        graph = Replay(lambda: values_and_gradients(K.linear, (x, weight, bias), grads)[0], [()])
    (results,) = graph.outputs
    expected = [each.clone() for each in results]
    for count in 1, 16, 100:
        torch._foreach_zero_([each.detach() for each in results])
        with held_sms(count):
            graph.run_for(0)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
