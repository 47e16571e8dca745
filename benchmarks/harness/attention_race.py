"""Races our attention against each of SDPA's fused backends, and measures its memory."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.layer_race import DTYPE
from benchmarks.ops.attention import DETERMINISTIC, SDPA_BACKENDS, AttentionCase
from benchmarks.ops.layers import STREAM
from torch_kernels import _native
from torch_kernels.benchmark import (
    BenchmarkEntry,
    Workload,
    load_benchmark_config,
    make_check,
    make_input_sets,
    race,
)
from torch_kernels.benchmark._entry import OURS
from torch_kernels.benchmark._measure import default_device, dtype_name, hardware_name, make_runner
from torch_kernels.benchmark._race import Loop, Replay
from torch_kernels.benchmark.workloads import Function, as_tuple

# From here on two input sets overflow L2 many times, and more would only lengthen the turns.
_LONG_CALL_FLOPS = 2e11
# How SDPA's error begins when it declines a call, on the GPU and on the CPU.
_REFUSALS = ("No available kernel", "No viable backend")
# With it come a heading for every backend, and a warning for each that is switched off.
_NOT_REASONS = ("not used because", "runtime disabled")


def _deterministically(step: Function) -> Function:
    def run(*inputs: Tensor) -> Any:
        settings: Any = torch.utils.deterministic
        was_on = torch.are_deterministic_algorithms_enabled()
        filled = settings.fill_uninitialized_memory
        torch.use_deterministic_algorithms(True)
        # PyTorch would also fill every new tensor, which no kernel needs.
        settings.fill_uninitialized_memory = False
        try:
            return step(*inputs)
        finally:
            torch.use_deterministic_algorithms(was_on)
            settings.fill_uninitialized_memory = filled

    return run


def _our_steps(case: AttentionCase, workload: Workload) -> dict[str, Function]:
    steps = {OURS: workload.ours}
    if case.also_deterministic:
        steps[DETERMINISTIC] = _deterministically(workload.ours)
    return steps


def _with_kernel(action: Callable[[], Any]) -> tuple[Any, str]:
    """Its result, and the last of our kernels that it launched. A fallback leaves "none"."""
    _native.record_kernel("none")
    return action(), _native.last_kernel()


def _unless_refused(name: str, start: Callable[[], Replay | Loop]) -> Replay | Loop | None:
    """Prints SDPA's reason if it declines the call. Any other failure is raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return start()
        except RuntimeError as error:
            if not str(error).startswith(_REFUSALS):
                raise
            texts = (str(warning.message).split(" (Triggered")[0] for warning in caught)
            reasons = (text for text in texts if not any(part in text for part in _NOT_REASONS))
            _say_once(f"{name} refuses: {next(reasons, str(error)).split('. ')[0]}")
            return None


@functools.cache
def _say_once(line: str) -> None:
    print(line, flush=True)


def _entry(workload: Workload, variant: str, microseconds: float, **details: Any) -> BenchmarkEntry:
    return BenchmarkEntry(
        workload.name,
        workload.label,
        hardware_name(default_device()),
        round(microseconds / 1000, 5),
        variant=variant,
        dtype=dtype_name(DTYPE),
        **details,
    )


def measure_attention(group: str, case: AttentionCase) -> list[BenchmarkEntry]:
    """An entry for each variant that ran, ours first. The baseline is the fastest backend."""
    config, workload = load_benchmark_config(), case.workload(group)
    torch.manual_seed(0)
    input_sets = make_input_sets(workload, DTYPE)
    if case.flops >= _LONG_CALL_FLOPS:
        del input_sets[2:]

    def start(step: Function) -> Callable[[], Replay | Loop]:
        return functools.partial(make_runner, step, workload, input_sets)

    runners, kernels = {}, {}
    for name, step in _our_steps(case, workload).items():
        runners[name], kernels[name] = _with_kernel(start(step))
        # Only a timed call can put the result back.
        for output in as_tuple(runners[name].outputs[-1]):
            output.fill_(math.nan)
    peers = {
        name: runner
        for name in SDPA_BACKENDS
        if (runner := _unless_refused(name, start(case.peer(name))))
    }
    if not peers:
        raise RuntimeError(f"{group} {case.label}: every backend of SDPA refuses the call")
    if case.also_stream:
        # Reading and writing k moves as much as reading k and v.
        runners[STREAM] = start(lambda q, k, v: torch.neg(k))()
    times = race(runners | peers, rounds=config.rounds, round_ms=config.round_ms, rivals=peers)

    winner = min(peers, key=lambda name: times[name])
    check = make_check(replace(workload, pytorch=case.peer(winner)), input_sets[-1])
    for name in kernels:
        check(runners[name].outputs[-1])
    details = {
        "baseline_ms": round(times[winner] / 1000, 5),
        # Decoding is bound by memory, so its rate is in bytes.
        "flops": 0 if case.also_stream else case.flops,
        "bytes_moved": workload.bytes_moved(DTYPE),
    }
    return [
        _entry(workload, name, times[name], kernel=kernels.get(name, ""), **details)
        for name in times
    ]


def _extra_bytes(step: Function, inputs: list[Tensor]) -> int:
    """The most that one call holds on the GPU beyond its inputs and outputs."""
    torch.cuda.reset_peak_memory_stats()
    # What is asked for, because the allocator may hand out a larger block.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    outputs = as_tuple(step(*inputs))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    torch.cuda.synchronize()
    return int(peak - before - sum(output.nbytes for output in outputs))


def measure_memory(group: str, case: AttentionCase) -> list[BenchmarkEntry]:
    """An entry for each of our modes. Its time is that of one cold call, by the wall clock."""
    workload = case.workload(group)
    inputs = workload.make_inputs(DTYPE, default_device())
    entries = []
    for name, step in _our_steps(case, workload).items():
        started = time.perf_counter()
        extra, kernel = _with_kernel(functools.partial(_extra_bytes, step, inputs))
        microseconds = 1e6 * (time.perf_counter() - started)
        entries.append(_entry(workload, name, microseconds, memory_mb=extra / 1e6, kernel=kernel))
    return entries
