"""The timers, the race, and the check of what was timed."""

import math
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from torch_kernels.benchmark import (
    BenchmarkConfig,
    CUDATimer,
    Loop,
    TimingResult,
    WrongResultError,
    benchmark_cuda_function,
    benchmark_function,
    make_check,
    measure,
    measure_host_time,
    race,
    workloads,
)

QUICK = BenchmarkConfig(rounds=2, round_ms=1, seed=0)


class Clock:
    """A clock that only the timed functions advance."""

    def __init__(self):
        self.seconds = 0.0

    def spend(self, milliseconds):
        self.seconds += milliseconds / 1000


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    return clock


def test_the_statistics_leave_out_the_warm_up(clock):
    durations = iter([500, 500, 1000, 6000, 2000])
    result = benchmark_function(lambda: clock.spend(next(durations)), 2, 3)
    assert result == TimingResult(3000, pytest.approx(1000 * math.sqrt(7)), 1000, 6000, 3, 2000)
    assert benchmark_function(int, 0, 1).std_ms == 0


@pytest.mark.parametrize(("sync_cuda", "expected_ms"), [(True, 1000), (False, 0)])
def test_waiting_for_the_gpu_is_timed_on_request(clock, monkeypatch, sync_cuda, expected_ms):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: clock.spend(1000))
    assert benchmark_function(int, sync_cuda=sync_cuda).max_ms == expected_ms


@pytest.mark.parametrize("timer", [benchmark_function, benchmark_cuda_function])
def test_impossible_counts_are_refused(timer):
    with pytest.raises(ValueError, match="bench_iters is 0"):
        timer(int, bench_iters=0)
    with pytest.raises(ValueError, match="warmup_iters is -1"):
        timer(int, warmup_iters=-1)


def test_events_without_a_gpu_point_to_the_wall_clock(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for start in (CUDATimer, lambda: benchmark_cuda_function(int)):
        with pytest.raises(RuntimeError, match=r"need a GPU.*benchmark_function"):
            start()


@pytest.mark.gpu
def test_every_timer_sees_the_gpus_work():
    def spin():
        torch.cuda._sleep(4_000_000)  # cycles: over a millisecond at any clock rate

    assert benchmark_function(spin, 1, 3).min_ms > 1
    assert benchmark_cuda_function(spin, 1, 3).min_ms > 1
    with CUDATimer() as timer:
        spin()
        with pytest.raises(RuntimeError, match="until the timer's `with` block has ended"):
            timer.elapsed_ms()
    assert timer.elapsed_ms() > 1


def test_the_race_interleaves_and_takes_medians(clock):
    turns = []

    def variant(name, milliseconds):
        def call():
            turns.append(name)
            clock.spend(1000 if len(turns) == 5 else milliseconds)

        return Loop(call, [()])

    times = race({"a": variant("a", 2), "b": variant("b", 3)}, rounds=9, round_ms=1)
    assert times == pytest.approx({"a": 2000, "b": 3000})
    assert set(zip(turns[2::2], turns[3::2], strict=True)) == {("a", "b"), ("b", "a")}


CASES = {
    "gemm": workloads.gemm((300, 72, 40)),
    "dx": workloads.linear_gradients((300, 72, 40))[0],
    "dw": workloads.linear_gradients((300, 72, 40))[1],
    "linear": workloads.linear((300, 72, 40), bias=True, activation="gelu"),
    "gelu": workloads.gelu((300, 8, 5)),
    "gelu_backward": workloads.gelu_backward((3000,)),
    "attention": workloads.flash_attention((2, 2, 128, 64)),
    "training": workloads.flash_attention((2, 2, 128, 64), causal=True, backward=True),
}


@pytest.mark.parametrize("case", CASES)
def test_each_workload_is_measured(case, device):
    workload = CASES[case]
    ours, peer = measure(workload, torch.bfloat16, device, config=QUICK)
    assert (ours.variant, peer.variant, ours.dtype) == (
        "torch_kernels",
        "pytorch_eager",
        "bfloat16",
    )
    assert ours.speedup == peer.latency_ms / ours.latency_ms
    inputs = workload.make_inputs(torch.bfloat16, device)
    outputs = workloads.as_tuple(workload.pytorch(*inputs))
    assert ours.bytes_moved == sum(x.nbytes for x in (*inputs, *outputs))


def test_the_products_have_the_layouts_of_a_linear_layer():
    def strides(case):
        return [x.stride() for x in CASES[case].make_inputs(torch.float32, "cpu")]

    assert strides("gemm") == [(40, 1), (1, 40)]
    assert strides("dx") == [(72, 1), (40, 1)]
    assert strides("dw") == [(1, 72), (40, 1)]
    assert {CASES[case].flops for case in ("gemm", "dx", "dw")} == {2 * 300 * 72 * 40}
    assert CASES["attention"].flops == 4 * 2 * 2 * 128**2 * 64
    assert CASES["training"].flops == CASES["attention"].flops * 3.5 / 2


def test_a_wrong_backend_is_named_and_not_reported(device):
    def wrong_in_one_place(a, b):
        out = a @ b
        out[1, 1] += 100  # not among the rows that are checked in float64
        return out

    backends = {"good": torch.mm, "bad": wrong_in_one_place}
    workload = replace(workloads.gemm((1000, 64, 64)), backends=backends)
    assert measure(workload, torch.float32, device, backends=["good"], config=QUICK)[0].speedup > 0
    with pytest.raises(WrongResultError, match="bad is wrong in float32 on gemm 1000 x 64 x 64"):
        measure(workload, torch.float32, device, backends=["good", "bad"], config=QUICK)
    with pytest.raises(ValueError, match=r"not \['other'\]"):
        measure(workload, torch.float32, device, backends=["other"])


def test_a_result_from_before_the_timing_does_not_count(device):
    remembered = []

    def computes_once(x):
        if not remembered:
            remembered.append(F.gelu(x))
        torch.neg(x)  # a CUDA graph must not be empty
        return remembered[0]

    with pytest.raises(WrongResultError, match="is nan from float64"):
        measure(replace(CASES["gelu"], ours=computes_once), torch.float32, device, config=QUICK)


@pytest.mark.parametrize("output", range(4))
@pytest.mark.parametrize("head", [0, -1])
@pytest.mark.parametrize("error", [1, math.nan])
def test_every_output_and_head_of_attention_is_checked(output, head, error):
    workload = CASES["training"]
    inputs = workload.make_inputs(torch.bfloat16, "cpu")
    check, outputs = make_check(workload, inputs), workload.pytorch(*inputs)
    check(outputs)
    outputs[output][head, head, 5, 5] += error
    with pytest.raises(WrongResultError, match=f"output {output} is"):
        check(outputs)


@pytest.mark.parametrize("causal", [False, True])
def test_the_chunked_oracle_is_attention(causal, monkeypatch):
    monkeypatch.setattr(workloads, "_ORACLE_QUERIES", 16)
    workload = workloads.flash_attention((1, 2, 37, 8), causal=causal, backward=True)
    inputs = workload.make_inputs(torch.float64, "cpu")
    torch.testing.assert_close(workload.oracle(*inputs), workload.pytorch(*inputs))


@pytest.mark.hopper
def test_host_time_is_measured_in_each_grad_mode():
    entries = measure_host_time(torch.bfloat16)
    assert [entry.test_name for entry in entries] == ["inference_mode", "no_grad", "with grad"]
    assert all(entry.speedup > 0 and entry.kernel.startswith("gemm_sm90") for entry in entries)


def test_a_rival_that_cannot_win_takes_only_two_turns():
    times = {"ours": 9.0, "fast": 1.0, "close": 1.2, "hopeless": 2.0}
    turns = dict.fromkeys(times, 0)

    class Fixed:
        def __init__(self, name):
            self.name = name

        def run_for(self, milliseconds):
            turns[self.name] += 1
            return times[self.name]

    variants = {name: Fixed(name) for name in times}
    assert race(variants, rivals=["fast", "close", "hopeless"]) == times
    assert turns == {"ours": 9, "fast": 9, "close": 9, "hopeless": 2}
