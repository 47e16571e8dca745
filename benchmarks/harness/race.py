"""Races a case against all its peers, and checks the output of the calls that it times."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.case import DTYPE, STREAM, Case
from benchmarks.harness.memory import memory_mb
from torch_kernels import _native
from torch_kernels.benchmark import (
    BenchmarkEntry,
    Workload,
    load_benchmark_config,
    make_check,
    make_input_sets,
    race,
)
from torch_kernels.benchmark._measure import default_device, dtype_name, hardware_name, make_runner
from torch_kernels.benchmark._race import Loop, Replay
from torch_kernels.benchmark.workloads import Function, as_tuple

# PyTorch's cheapest kernels, by how many tensors they read.
_STREAMS: dict[int, Function] = {1: torch.neg, 2: torch.add, 3: torch.addcmul}
# How SDPA's error begins when it declines a call, on the GPU and on the CPU.
_REFUSALS = ("No available kernel", "No viable backend")
# With it come a heading for every backend, and a warning for each that is switched off.
_NOT_REASONS = ("not used because", "runtime disabled")


@dataclass(frozen=True)
class _CaseWorkload(Workload):
    case: Case = field(kw_only=True)

    def make_inputs(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        return self.case.make_inputs(str(device))


def as_workload(group: str, case: Case, bar: Function | None = None) -> Workload:
    """`bar` is the forward pass whose error is allowed, for a case without its own."""
    return _CaseWorkload(
        group,
        case.label,
        [],
        case.step(case.ours),
        case.step(case.pytorch or bar),
        oracle=case.oracle,
        sample=case.sample,
        sampled_inputs=case.sampled_inputs,
        flops=case.flops,
        output_elements=case.output_elements,
        case=case,
    )


def measure_case(group: str, case: Case) -> list[BenchmarkEntry]:
    """An entry for each variant that ran, ours first. The baseline is the fastest of the peers."""
    if not case.peers:
        return _measure_memory(group, case)
    config, workload = load_benchmark_config(), as_workload(group, case)
    ours, peers = case.our_steps(), _peer_steps(case)
    torch.manual_seed(0)
    input_sets = make_input_sets(workload, DTYPE)[: case.most_input_sets]

    runners, kernels = {}, {}
    for name, step in ours.items():
        runners[name], kernels[name] = _with_kernel(make_runner, step, workload, input_sets)
        # Only a timed call can put the result back.
        for output in as_tuple(runners[name].outputs[-1]):
            output.fill_(math.nan)
    for name, step in list(peers.items()):
        if runner := _unless_refused(name, step, workload, input_sets):
            runners[name] = runner
        else:
            del peers[name]
    if not peers:
        raise RuntimeError(f"{group} {case.label}: every peer refuses the call")
    if case.stream:
        runners[STREAM] = make_runner(_stream, workload, [_buffers(case) for _ in input_sets])
    round_ms = case.round_ms or config.round_ms
    times = race(runners, rounds=config.rounds, round_ms=round_ms, rivals=peers)

    outputs = [runners[name].outputs[-1] for name in ours]
    # The graphs' memory makes room for the oracle.
    runner = runners = None
    torch.cuda.empty_cache()
    winner = min(peers, key=times.get)
    check = make_check(as_workload(group, case, case.peers.get(winner)), input_sets[-1])
    for output in outputs:
        check(output)
    memory = {name: memory_mb(case, step, input_sets[0]) for name, step in (ours | peers).items()}
    return [
        _entry(
            group,
            case,
            name,
            times[name],
            baseline_ms=round(times[winner] / 1000, 5),
            memory_mb=memory.get(name),
            kernel=kernels.get(name, ""),
            flops=case.flops,
            bytes_moved=case.bytes_moved,
        )
        for name in times
    ]


def load_kernels(case: Case) -> None:
    """Runs a case's peers and its check, so that later races find PyTorch's kernels loaded."""
    workload, inputs = as_workload("", case), case.make_inputs(default_device())
    make_check(workload, inputs)(workload.pytorch(*inputs))
    for peer in case.peers.values():
        case.step(peer)(*inputs)


def _measure_memory(group: str, case: Case) -> list[BenchmarkEntry]:
    """An entry for each of our modes. Its time is that of one cold call, by the wall clock."""
    inputs, entries = case.make_inputs(default_device()), []
    for name, step in case.our_steps().items():
        started = time.perf_counter()
        megabytes, kernel = _with_kernel(memory_mb, case, step, inputs)
        microseconds = 1e6 * (time.perf_counter() - started)
        entries.append(_entry(group, case, name, microseconds, memory_mb=megabytes, kernel=kernel))
    return entries


def _peer_steps(case: Case) -> dict[str, Function]:
    steps = {name: case.step(peer) for name, peer in case.peers.items()}
    for name, function in case.compiled.items():
        compiled = torch.compile(function, backend=case.compiler, fullgraph=True, dynamic=False)
        steps[name] = case.step(compiled)
        # Before the race takes its memory: other processes have the GPU while this one compiles.
        steps[name](*case.make_inputs(default_device()))
    return steps


def _with_kernel(function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
    """Its result, and the last of our kernels that it launched. A fallback leaves "none"."""
    _native.record_kernel("none")
    return function(*args), _native.last_kernel()


def _unless_refused(name: str, *args: Any) -> Replay | Loop | None:
    """Prints SDPA's reason if it declines the call. Any other failure is raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return make_runner(*args)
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


def _buffers(case: Case) -> list[Tensor]:
    return [torch.randn(shape, dtype=DTYPE, device=default_device()) for shape in case.stream]


def _stream(*buffers: Tensor) -> list[Tensor]:
    return [_STREAMS[len(buffer)](*buffer) for buffer in buffers]


def _entry(
    group: str, case: Case, variant: str, microseconds: float, **details: Any
) -> BenchmarkEntry:
    return BenchmarkEntry(
        group,
        case.label,
        hardware_name(default_device()),
        round(microseconds / 1000, 5),
        variant=variant,
        dtype=dtype_name(DTYPE),
        **details,
    )
