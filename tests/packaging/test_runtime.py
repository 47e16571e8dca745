"""Streams, CUDA graphs, devices and threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.op_table import Maker, pytorch_linear, typical_cases, typical_gradient_cases
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import tensors, values_and_gradients

K = torch.ops.Kernels


@pytest.mark.gpu
@typical_cases
def test_work_is_queued_on_the_current_stream(case):
    args, new_args = (case.args("cuda", torch.bfloat16, seed) for seed in (0, 1))
    expected = case.ours(*new_args)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would overtake this wait and read the old values.
        torch.cuda._sleep(20_000_000)
        torch._foreach_copy_(tensors(args), tensors(new_args))
        out = case.ours(*args)
    torch.cuda.synchronize()
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


@pytest.mark.gpu
@typical_gradient_cases
@torch.backends.cudnn.flags(enabled=True, deterministic=True)  # For conv2d's gradients.
def test_forward_and_backward_replay_in_a_cuda_graph(case):
    args, new_args = (case.args("cuda", torch.bfloat16, seed) for seed in (0, 1))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # cuBLAS, which serves other GPUs, cannot start up during a capture.
        expected, grads = values_and_gradients(case.ours, new_args)
    torch.cuda.synchronize()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured, _ = values_and_gradients(case.ours, args, grads)
    torch._foreach_copy_(tensors(args), tensors(new_args))
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.gpu
@typical_cases
def test_tensors_on_a_gpu_that_is_not_current(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        assert_matches(case.ours, case.pytorch, *case.args("cuda:1", torch.bfloat16))
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("on_cpu", ["x", "weight", "bias", "residual"])
def test_mixed_devices_are_an_error(on_cpu):
    make = Maker("cuda", torch.bfloat16)
    args = {"x": make(8, 8), "weight": make(8, 8), "bias": make(8), "residual": make(8, 8)}
    args[on_cpu] = args[on_cpu].cpu()
    with pytest.raises(RuntimeError, match=r"(?i)linear.*(device|cpu)"):
        K.linear(**args)


def test_eight_threads_at_once(device):
    make = Maker(device, torch.bfloat16)
    problems = [(make(5 + 37 * i, 67), make.weight(45, 67), make(45)) for i in range(8)]
    start = threading.Barrier(len(problems))

    def call(args):
        start.wait()
        return [K.linear(*args) for _ in range(10)]

    with ThreadPoolExecutor(len(problems)) as pool:
        results = list(pool.map(call, problems))
    for args, outputs in zip(problems, results, strict=True):
        assert_accurate(outputs[0], pytorch_linear(*args), pytorch_linear(*map(to_float64, args)))
        assert all(torch.equal(out, outputs[0]) for out in outputs)


@pytest.mark.gpu
def test_a_split_reduction_gives_the_same_bits_every_time():
    make = Maker("cuda", torch.bfloat16)
    a, b = make(16, 16384), make(16384, 256)
    first, *others = (K.gemm(a, b, out_dtype=torch.float32) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
