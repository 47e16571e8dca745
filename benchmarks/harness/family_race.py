"""Races one case of `family.py` against its peers."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.ops.family import DTYPE, FamilyCase
from benchmarks.ops.layers import INDUCTOR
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
from torch_kernels.benchmark.workloads import Function, as_tuple


@dataclass(frozen=True)
class _FamilyWorkload(Workload):
    case: FamilyCase = field(kw_only=True)

    def make_inputs(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        return self.case.make_inputs(str(device))


def _step(case: FamilyCase, forward: Function) -> Function:
    """What is timed. It returns the output, then any gradients."""

    def forward_and_backward(*inputs: Tensor) -> tuple[Tensor, ...]:
        *args, grad = inputs
        # New ones for each call, because autograd ties a leaf to the stream that first used it.
        for index in case.trained:
            args[index] = args[index].detach().requires_grad_()
        # On this thread, so that last_kernel() sees the launches.
        with torch.autograd.set_multithreading_enabled(False):
            out = forward(*args)
            gradients = torch.autograd.grad(out, [args[index] for index in case.trained], grad)
        return out.detach(), *gradients

    return forward_and_backward if case.trained else forward


def _workload(group: str, case: FamilyCase) -> Workload:
    return _FamilyWorkload(
        group,
        case.label,
        [],
        _step(case, case.ours),
        _step(case, case.pytorch),
        oracle=_step(case, case.oracle or case.pytorch),
        sample=case.sample,
        sampled_inputs=case.sampled_inputs,
        flops=case.flops,
        output_elements=case.output_elements,
        case=case,
    )


def load_kernels(case: FamilyCase) -> None:
    """Runs a case's peers and its check, so that later races find PyTorch's kernels loaded."""
    workload, inputs = _workload("", case), case.make_inputs(default_device())
    make_check(workload, inputs)(workload.pytorch(*inputs))
    for peer in case.peers.values():
        _step(case, peer)(*inputs)


def _peers(case: FamilyCase) -> dict[str, Function]:
    peers = {name: _step(case, peer) for name, peer in case.peers.items()}
    if case.compiler:
        compiled = torch.compile(case.pytorch, backend=case.compiler, fullgraph=True, dynamic=False)
        peers[INDUCTOR] = _step(case, compiled)
        # Before the race takes its memory: other processes have the GPU while this one compiles.
        peers[INDUCTOR](*case.make_inputs(default_device()))
    return peers


def measure_case(group: str, case: FamilyCase) -> list[BenchmarkEntry]:
    """An entry for each variant, ours first. The baseline is the fastest of the peers."""
    device, config, workload = default_device(), load_benchmark_config(), _workload(group, case)
    peers = _peers(case)
    torch.manual_seed(0)
    input_sets = make_input_sets(workload, DTYPE, device)
    runners = {
        name: make_runner(step, workload, input_sets)
        for name, step in {OURS: workload.ours, **peers}.items()
    }
    kernel = _native.last_kernel() if device == "cuda" else ""
    # Only a timed call can put the result back.
    for output in as_tuple(runners[OURS].outputs[-1]):
        output.fill_(math.nan)
    round_ms = case.round_ms or config.round_ms
    times = race(runners, rounds=config.rounds, round_ms=round_ms, rivals=peers)
    make_check(workload, input_sets[-1])(runners[OURS].outputs[-1])

    times_ms = {name: round(time / 1000, 5) for name, time in times.items()}
    return [
        BenchmarkEntry(
            group,
            case.label,
            hardware_name(device),
            time,
            variant=name,
            dtype=dtype_name(DTYPE),
            kernel=kernel if name == OURS else "",
            baseline_ms=min(times_ms[peer] for peer in peers),
            flops=case.flops,
            bytes_moved=case.bytes_moved,
        )
        for name, time in times_ms.items()
    ]
